"""What one tool says of itself: its verb and noun, the arguments that may refer to things, what it returns.

A profile depends on nothing but its tool, so it is kept from one version of the catalog to the next.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, pairwise, takewhile
from typing import Any

import msgspec

from retrieval_svc.chains.routes import Route
from retrieval_svc.text import analysis
from retrieval_svc.text.grammar import (
    ARTICLES,
    CREATING,
    DELETING,
    IDS,
    MAYBE_CREATING,
    NAMES,
    ONES_OWN,
    PREPOSITIONS,
    READING,
    SEARCHING,
    VERBS,
    Words,
    singular,
    words_of,
)
from toolway.catalog import Outline, Tool

# These bound the work on one tool. Real references sit near the top of a schema and the start of a text.
MAX_FIELDS = 400
MAX_ARGUMENT_DEPTH = 3
MAX_REPLY_DEPTH = 3
MAX_TEXT = 2000
MAX_SENTENCE = 200
MAX_NOUN_WORDS = 8
MAX_CHOICES = 32

# Fields that only hold a page of things, and say nothing of what they are.
WRAPPERS = frozenset((word,) for word in ("item", "result", "data", "entry", "value"))

_WRITING = CREATING | DELETING | {"add", "insert", "send", "update"}
_VALUE_FORMATS = ("binary", "byte", "date", "date-time")
_KIND_WORDS = frozenset(("type", "kind", "resource", "object", "entity", "item"))
_SEARCH_ARGUMENTS = frozenset(("q", "query", "search", "keyword", "term"))


class Argument(msgspec.Struct, frozen=True, gc=False):
    """A string or integer, or a list of them."""

    path: str  # such as "body.owner_id"
    words: Words
    required: bool
    summary: str
    description: str


class Profile(msgspec.Struct, frozen=True, gc=False):
    tool: Tool
    description: str
    words: Words
    verb: str
    noun: Words
    # The name goes on after its noun, as in "add user to group".
    qualified: bool
    # Its noun is in the plural, or it lists or searches.
    many: bool
    reads: bool
    searches: bool
    # Its output schema is a page of a list.
    paged: bool
    arguments: tuple[Argument, ...]
    # The reply's fields, each as the words of its holder and of its own name: (("role",), ("arn",)).
    returns: tuple[tuple[Words, Words], ...]
    # For a search, the kinds of thing that an argument such as `type` can ask for.
    choices: tuple[Words, ...]
    outline: Outline | None
    route: Route | None

    @property
    def deprecated(self) -> bool:
        return self.description[:10].lower() == "deprecated"

    @property
    def makes(self) -> bool:
        return self.verb in CREATING or (self.verb in MAYBE_CREATING and not self.qualified)


def read_profiles(tools: Iterable[Tool], known: Mapping[str, Profile]) -> dict[str, Profile]:
    """By listed name, with the known profile of each tool that has not changed."""
    return {
        tool.listed: old if (old := known.get(tool.listed)) and old.tool == tool else _read(tool)
        for tool in tools
    }


def by_backend(profiles: Iterable[Profile]) -> dict[str, list[Profile]]:
    backends = defaultdict(list)
    for profile in profiles:
        backends[profile.tool.backend].append(profile)
    return dict(backends)


def same_objects(one: Mapping[str, object], other: Mapping[str, object]) -> bool:
    return len(one) == len(other) and all(other.get(name) is value for name, value in one.items())


def _read(tool: Tool) -> Profile:
    definition = msgspec.json.decode(tool.definition)
    description = _text(definition.get("description"))
    outline = msgspec.msgpack.decode(tool.outline, type=Outline) if tool.outline else None
    arguments = tuple(_arguments(definition.get("inputSchema")))
    spelled = [word for word in analysis.words(tool.name[:MAX_SENTENCE]) if word not in ARTICLES]
    verb, rest = _verb_and_rest(spelled, description)
    phrase = list(takewhile(lambda word: word not in PREPOSITIONS, rest))[-MAX_NOUN_WORDS:]
    qualified = len(phrase) < len(rest)
    returns = set(_returns(definition.get("outputSchema")))
    route = Route.of(outline.method, outline.path[:MAX_TEXT]) if outline else None
    if outline and route:
        if route.method == "POST" and verb not in VERBS and words_of(description[:40])[:1] == ("create",):
            verb = "create"
        verb, phrase = route.verb_and_noun(verb, phrase)
        phrase, qualified = phrase[-MAX_NOUN_WORDS:], False
        for field in outline.fields[:MAX_FIELDS]:
            *holders, leaf = field.split(".")
            returns.add((words_of(holders[-1]) if holders else (), words_of(leaf)))
    reads = _only_reads(tool, route, verb, spelled, "".join(words_of(description[:40])[:1]))
    noun = tuple(map(singular, phrase))
    words = tuple(map(singular, spelled))
    # What /users/me finds is one thing, whatever its name.
    is_one = route and not ONES_OWN.isdisjoint(route.segments[-1:])
    searches = (
        reads
        and not is_one
        and (
            verb in SEARCHING
            # A "query" that is not the verb is a thing, as in "list saved queries".
            or not (SEARCHING - {"query"}).isdisjoint(words)
            or any(argument.required and argument.path in _SEARCH_ARGUMENTS for argument in arguments)
        )
    )
    many = searches or "list" in (verb, *spelled[:2]) or (bool(noun) and noun[-1] != phrase[-1])
    if route and noun and not route.ends_in_parameter and words[-1:] != tuple(spelled[-1:]):
        # A path may have a collection in the singular, and then only the name tells.
        many = many or noun[-1].endswith(words[-1])
    return Profile(
        tool,
        description,
        words,
        verb,
        noun,
        qualified,
        many,
        reads,
        searches,
        _is_paged(definition.get("outputSchema")),
        arguments,
        tuple(sorted(returns)),
        tuple(_choices(definition.get("inputSchema"))) if searches else (),
        outline,
        route,
    )


def _only_reads(tool: Tool, route: Route | None, verb: str, name: list[str], said: str) -> bool:
    """A look-up is advised freely, so a name that may also mean a write does not make one.

    `said` is the first word of the description.
    """
    if route and (tool.read_only or route.method == "GET"):
        return verb not in DELETING and not (said == verb and verb in _WRITING)
    # "Get or create" has two verbs, and in "list create" the list is a thing.
    second_verbs = {*name[-1:], *(word for before, word in pairwise(name) if before in ("and", "or"))}
    reads = verb in READING and _WRITING.isdisjoint({said, *second_verbs})
    if route:
        # Some APIs search by POST, and their paths say so.
        last = analysis.words("".join(route.segments[-1:]))
        return (
            reads and route.method == "POST" and not (SEARCHING | {"list"}).isdisjoint(last[:1] + last[-1:])
        )
    return reads or tool.read_only


def _verb_and_rest(words: list[str], description: str) -> tuple[str, list[str]]:
    """Names come as "createIssue", "issueCreateComment" and "issues_create"."""
    if not words:
        return "", []
    at = 0
    if words[0] not in VERBS and words_of(description[:40].partition(" ")[0])[:1] != (words[0],):
        at = next((at for at, word in enumerate(words) if word in VERBS), 0)
    rest = words[at + 1 :] or words[:at]
    if words[at] in SEARCHING and rest[:1] == ["for"]:
        rest = rest[1:]
    if rest[:2] == ["list", "of"] or rest[:2] in (["or", "update"], ["or", "replace"]):
        rest = rest[2:]
    return words[at], rest


def _text(value: object) -> str:
    return value[:MAX_TEXT] if isinstance(value, str) else ""


def _forms(schema: Any, depth: int = 3) -> Iterator[dict[str, Any]]:
    """A schema, with its list items and its variants."""
    if not isinstance(schema, dict):
        return
    yield schema
    if depth:
        if "items" in schema:
            yield from _forms(schema["items"], depth - 1)
        for keyword in ("allOf", "anyOf", "oneOf"):
            if isinstance(variants := schema.get(keyword), list):
                for variant in variants[:8]:
                    yield from _forms(variant, depth - 1)


def _fields(schema: Any, root: Any) -> Iterator[tuple[str, dict[str, Any], bool]]:
    for form in _forms(schema):
        if isinstance(reference := form.get("$ref"), str) and isinstance(root.get("$defs"), dict):
            form = root["$defs"].get(reference.rpartition("/")[2])
        if isinstance(form, dict) and isinstance(properties := form.get("properties"), dict):
            listed = form.get("required")
            required = (
                {one for one in listed[:MAX_FIELDS] if isinstance(one, str)}
                if isinstance(listed, list)
                else ()
            )
            for name, field in islice(properties.items(), MAX_FIELDS):
                if isinstance(field, dict):
                    yield name[:MAX_SENTENCE], field, name in required


def _may_refer(field: dict[str, Any]) -> bool:
    """Whether a field holds free strings or integers, as a reference does."""
    scalar = False
    for form in _forms(field):
        if "enum" in form and form["enum"] != [""]:
            return False
        if form.get("format") in _VALUE_FORMATS or "contentEncoding" in form or "contentMediaType" in form:
            return False
        kind = form.get("type")
        kinds = kind if isinstance(kind, list) else (kind,)
        scalar = scalar or "string" in kinds or "integer" in kinds
    return scalar or field.keys() <= {"description", "title"}


def _arguments(schema: Any) -> Iterator[Argument]:
    """Optional objects stay closed, except a request body: its fields are a REST tool's real arguments."""
    seen: set[str] = set()
    pending = deque([(schema, "", 1)])
    while pending:
        holder, prefix, depth = pending.popleft()
        for name, field, required in islice(_fields(holder, schema), MAX_FIELDS):
            path = prefix + name
            if len(seen) >= MAX_FIELDS:
                return
            if path in seen:
                continue
            seen.add(path)
            if _may_refer(field):
                description = _text(field.get("description"))
                summary = "".join(analysis.sentences(description[:MAX_SENTENCE])[:1])
                words, holder_words = (
                    _key_last(words_of(name)),
                    words_of(prefix.rstrip(".").rpartition(".")[2]),
                )
                if len(words) == 1 and words[0] in IDS and holder_words not in WRAPPERS | {("body",)}:
                    # "owner.id" says what "owner_id" does.
                    words = holder_words + words
                if words:
                    yield Argument(path, words[-MAX_NOUN_WORDS:], required, summary, description)
            elif depth < MAX_ARGUMENT_DEPTH and (
                required or path == "body" or (prefix == "body." and words_of(name) in WRAPPERS)
            ):
                pending.append((field, f"{path}.", depth + 1))


def _key_last(words: Words) -> Words:
    """ "issueIdOrKey" and "idIssue" say what "issue_id" does."""
    if words[-2:-1] == ("or",) and not (IDS | NAMES).isdisjoint(words[-3:-2]):
        return words[:-2]
    # An "id_token" is a token.
    return (*words[1:], "id") if words[:1] == ("id",) and words[-1] != "token" else words


def _choices(schema: Any) -> Iterator[Words]:
    for name, field, _ in islice(_fields(schema, schema), MAX_FIELDS):
        for form in _forms(field) if _KIND_WORDS.issuperset(words_of(name)) else ():
            if isinstance(values := form.get("enum"), list):
                yield from (
                    words_of(one[:MAX_SENTENCE]) for one in values[:MAX_CHOICES] if isinstance(one, str)
                )


def _returns(schema: Any) -> Iterator[tuple[Words, Words]]:
    pending: deque[tuple[Any, Words, int]] = deque([(schema, (), 1)])
    count = 0
    while pending and count < MAX_FIELDS:
        holder, holder_words, depth = pending.popleft()
        for name, field, _ in islice(_fields(holder, schema), MAX_FIELDS):
            count += 1
            words = words_of(name)
            yield holder_words, words
            if depth < MAX_REPLY_DEPTH and field.get("type") not in ("string", "integer", "boolean"):
                pending.append((field, holder_words if words in WRAPPERS else words, depth + 1))


def _is_paged(schema: Any) -> bool:
    fields = islice(_fields(schema, schema), MAX_FIELDS)
    return any("items" in field and words_of(name) in WRAPPERS for name, field, _ in fields)
