"""CEL conditions.

The evaluator copies all that it is given, which for large arguments would cost more than the call.
So a condition's text is read for the fields that it names, and it is given only those. That reading
may find too many fields, as in a string that mentions one, but never too few: any use that is not
plainly a field takes the whole value.
"""

import math
import re
import sys
from collections.abc import Mapping
from decimal import Decimal
from functools import cache
from types import ModuleType
from typing import Any

import msgspec

from toolway.catalog import Tool
from toolway.identity import Caller
from toolway.policy.ambiguities import PRESENCE, SIZE, WHOLE, Reads, other_case, other_type
from toolway.policy.patterns import PROMPT, RESOURCE, TOOL, Target

# The parser recurses, so a longer or deeper condition is refused before it can exhaust the stack.
MAX_CHARACTERS = 4096
# Protects the parser's stack from a short condition that nests deeply.
MAX_NESTING = 24
# The fields that a condition reads are kept as a tree, which is also walked by recursion.
MAX_FIELD_DEPTH = 100
# Work of up to this many steps takes milliseconds. A string counts as an item for so many characters.
MAX_LIGHT_STEPS, CHARACTERS_PER_ITEM = 100_000, 256
# The same without a loop, for `split`, and for a function that repeats one text for each part of another.
MAX_LIGHT_PARTS = 2000
FIELDS = {
    "caller": ("subject", "name", "issuer", "groups", "scopes", "claims"),
    "tool": ("kind", "backend", "name", "read_only", "destructive", "idempotent", "method", "path", "tags"),
    "args": None,
}
# Functions of CEL's string extension, which the evaluator has only in Python.
_EXTENSIONS = {
    "lowerAscii": "lower_ascii",
    "upperAscii": "upper_ascii",
    "trim": "trim",
    "split": "split",
    "join": "join",
    "replace": "replace",
    "substring": "substring",
    "indexOf": "index_of",
}
_TYPES = {"int", "uint", "double", "bool", "string", "bytes", "list", "map", "null_type", "type", "optional"}
_STEP = r"""\.([A-Za-z_]\w*)\b(?!\s*[(/])|\["([^"\\\n]*)"\]|\['([^'\\\n]*)'\]"""
_USE = re.compile(rf"(?:\b(has|size)\( *)?(?=\b(caller|tool|args)\b((?:{_STEP})*)( *\)|\.size\(\))?)\w")
_TEXT = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|//.*""")
_BRACKET = re.compile(r"\.\s*(?:all|exists|exists_one|existsOne|map|filter)\s*\(|[()]")
# After `_TEXT` is taken out: a call whose arguments are not all written in the condition.
_MULTIPLYING = re.compile(r"\b(?:replace|join|matches)\s*\((?!(?:''|[\s,\d-])*\))")
_BOUND = re.compile(r"\.\s*\w+\s*\(\s*(\w+)\s*,(?:\s*(\w+)\s*,)?")
_LITERAL = r"""(?:"[^"]*"|'[^']*')"""
# A comparison of `tool.method` or `tool.kind` with a text, or with a list of texts.
_COMPARED = re.compile(
    rf"(?<![\w.])tool\.(method|kind)\s*(?:[=!]=|in\b)\s*({_LITERAL}|\[(?:{_LITERAL}|[\s,])*\])(?!\s*[.+])"
)
# Wherever it stands: `.field`, `x['field']` or `'field' in`.
_FIELD = re.compile(r"""\.\s*(\w+)\b(?!\s*\()|[\w\])]\[['"]([^'"]+)|['"]([^'"]+)['"]\s*in\b""")


@cache
def _cel() -> Any:
    # The package imports its interactive shell, which takes over half a second and is never used here.
    sys.modules.setdefault("cel.cli", ModuleType("cel.cli"))
    import cel

    return cel


def _merge(reads: Reads | None, path: list[str], depth: int) -> Reads:
    if not path:
        if isinstance(reads, dict):
            return reads if depth == PRESENCE else WHOLE
        return max(reads or PRESENCE, depth)
    if reads in (SIZE, WHOLE):
        return WHOLE
    fields = reads if isinstance(reads, dict) else {}
    return fields | {path[0]: _merge(fields.get(path[0]), path[1:], depth)}


def _reads(source: str) -> dict[str, Reads]:
    reads: dict[str, Reads] = {}
    for use in _USE.finditer(source):
        function, variable, steps, *_, after = use.groups("")
        depth = WHOLE
        if after == ".size()":
            depth = SIZE
        elif function and after:
            depth = PRESENCE if function == "has" else SIZE
        path = ["".join(step) for step in re.findall(_STEP, steps)]
        if len(path) > MAX_FIELD_DEPTH:
            raise ValueError(f"its fields nest deeper than {MAX_FIELD_DEPTH} levels")
        reads[variable] = _merge(reads.get(variable), path, depth)
    return reads


def _pruned(value: Any, reads: Reads) -> Any:
    if isinstance(reads, dict):
        if isinstance(value, dict):
            return {key: _pruned(value[key], inner) for key, inner in reads.items() if key in value}
    elif reads == PRESENCE:
        return True
    elif reads == SIZE and isinstance(value, list | dict):
        return bytes(len(value))
    return value


def _loop_depth(source: str) -> int:
    """How deeply loops such as `all` and `filter` nest."""
    brackets: list[bool] = []
    deepest = 0
    for token in _BRACKET.finditer(_TEXT.sub("''", source)):
        if token[0] != ")":
            brackets.append(token[0] != "(")
            deepest = max(deepest, sum(brackets))
        elif brackets:
            brackets.pop()
    return deepest


def _with_floats(value: Any) -> Any:
    """CEL has no exact numbers. One that rounds to a float is kept on its own side of that float."""
    if isinstance(value, dict):
        return {key: _with_floats(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_floats, value))
    if not isinstance(value, Decimal):
        return value
    nearest = float(value)
    written = Decimal(repr(nearest))
    return (
        nearest if written == value else math.nextafter(nearest, math.inf if value > written else -math.inf)
    )


def caller_facts(caller: Caller) -> dict[str, Any]:
    return {field: getattr(caller, field) for field in FIELDS["caller"] or ()}


class Route(msgspec.Struct, frozen=True):
    """The part of a REST tool's `Outline` that conditions read. It is empty for anything else."""

    method: str = ""
    path: str = ""
    tags: tuple[str, ...] = ()


_NO_ROUTE = Route()
_decode_route = msgspec.msgpack.Decoder(Route).decode


def route_of(tool: Tool | None) -> Route:
    if not (tool and tool.outline):
        return _NO_ROUTE
    route = _decode_route(tool.outline)
    return Route(route.method.upper(), route.path, route.tags)


def target_facts(target: Target) -> dict[str, Any]:
    """Prompts and resources count as read-only, so a rule against destructive tools spares them."""
    tool, route = target.tool, route_of(target.tool)
    hints = (tool.stated_hints or (tool.read_only, tool.destructive, tool.idempotent)) if tool else None
    read_only, destructive, idempotent = hints or (True, False, True)
    return {
        "kind": target.kind,
        "backend": target.backend,
        "name": target.name,
        "read_only": read_only,
        "destructive": destructive,
        "idempotent": idempotent,
        "method": route.method,
        "path": route.path,
        "tags": route.tags,
    }


class Condition:
    """One that does not compile has a `fault`, and fails whenever it is evaluated."""

    def __init__(self, source: str) -> None:
        self.fault = ""
        self._reads: dict[str, Reads] = {}
        self._functions: dict[str, Any] = {}
        self._loops = _loop_depth(source[:MAX_CHARACTERS])
        self._multiplies = bool(_MULTIPLYING.search(_TEXT.sub("''", source[:MAX_CHARACTERS])))
        self._words = frozenset(map("".join, _FIELD.findall(source)))
        try:
            self._compile(source)
        except ValueError as error:
            self.fault = str(error)
        self.on_caller, self.on_tool, self.on_args = (name in self._reads for name in FIELDS)

    def _compile(self, source: str) -> None:
        if len(source) > MAX_CHARACTERS:
            raise ValueError(f"it is longer than {MAX_CHARACTERS} characters")
        depth = 0
        for character in source:
            if (depth := depth + (character in "([{") - (character in ")]}")) > MAX_NESTING:
                raise ValueError(f"it nests deeper than {MAX_NESTING} levels")
        self._program = _cel().compile(source)
        variables = self._program.variables()
        self._reads = {name: reads for name, reads in _reads(source).items() if name in variables}
        for name in _EXTENSIONS.keys() & self._program.functions():
            self._functions[name] = getattr(_cel().stdlib, _EXTENSIONS[name])

    def mistake(self) -> str:
        """What would make it fail on every call, such as a misspelt name. Empty if nothing shows."""
        if self.fault:
            return self.fault
        bound = {name for names in _BOUND.findall(self._program.source) for name in names}
        for name in self._program.variables():
            if name not in {*FIELDS, *_TYPES, *bound} and name.isidentifier():
                return f"{name!r} is not defined; a condition sees {', '.join(FIELDS)}"
        for variable, reads in _reads(_TEXT.sub("''", self._program.source)).items():
            known = FIELDS[variable]
            for field in reads if known and isinstance(reads, dict) else ():
                if known and field and field not in known:
                    return f"{variable} has no field {field!r}; it has {', '.join(known)}"
        for name in self._program.functions():
            if name[0].isalpha() and name.isidentifier() and name not in _EXTENSIONS and not _defined(name):
                return f"there is no function {name!r}"
        return ""

    def futile_test(self) -> str:
        """A comparison with a value that its field never has, as with "delete". Empty if there is none."""
        for field, values in _COMPARED.findall(self._program.source):
            for value in (text[1:-1] for text in re.findall(_LITERAL, values)):
                if field == "method" and value != value.upper():
                    return f"tool.method is never {value!r}; write it in capitals, as {value.upper()!r}"
                if field == "kind" and value not in (TOOL, PROMPT, RESOURCE):
                    return f"tool.kind is never {value!r}; it is {TOOL!r}, {PROMPT!r} or {RESOURCE!r}"
        return ""

    @property
    def on_single_tools(self) -> bool:
        """It can tell apart two tools of a backend that have the same hints."""
        reads = self._reads.get("tool", {})
        return not isinstance(reads, dict) or not reads.keys().isdisjoint(("name", *Route.__struct_fields__))

    @property
    def on_hints(self) -> bool:
        reads = self._reads.get("tool", {})
        return not isinstance(reads, dict) or not reads.keys().isdisjoint(
            ("read_only", "destructive", "idempotent")
        )

    @property
    def on_backend_alone(self) -> bool:
        """For one caller, it comes out the same for everything of a backend."""
        reads = self._reads.get("tool", {})
        return not self.on_args and isinstance(reads, dict) and reads.keys() <= {"backend"}

    def reads_of(self, variable: str, value: Any) -> Any:
        """The part of a variable's value that can change the outcome."""
        return _pruned(value, self._reads[variable])

    def is_heavy(self, arguments: Mapping[str, Any]) -> bool:
        """Whether it could take more than some milliseconds on these arguments."""
        splits = "split" in self._functions
        if not (self.on_args and (self._loops or splits or self._multiplies)):
            return False
        # The evaluator copies a list for each item that it adds, so a loop can cost the square of its items.
        left = int(MAX_LIGHT_STEPS ** (1 / (self._loops + 1))) if self._loops else MAX_LIGHT_PARTS
        characters = 2 if splits or self._multiplies else CHARACTERS_PER_ITEM
        waiting = [_pruned(arguments, self._reads["args"])]
        while waiting and left >= 0:
            if isinstance(value := waiting.pop(), dict | list):
                left -= len(value)
                waiting += value.values() if isinstance(value, dict) else value
            elif isinstance(value, str):
                left -= len(value) // characters
        return left < 0

    def evaluate(
        self, facts: Mapping[str, Any], tool: Tool | None = None, *, bounded: bool = True
    ) -> bool | str:
        """True, False, or why it failed. Only a process that can be stopped may lift `bounded`."""
        if self.fault:
            return self.fault
        if self.on_args:
            arguments, read = facts["args"], self._reads["args"]
            if bounded and self.is_heavy(arguments):
                return "the arguments are too large for it"
            if field := other_case(arguments, read, self._words):
                return f"{field!r} must be written in just that case"
            # A REST tool's arguments were validated.
            if tool and not tool.plan and (field := other_type(tool, arguments, read)):
                return f"{field[:64]!r} is not of the type that the tool's schema gives"
        context = {name: _pruned(facts[name], reads) for name, reads in self._reads.items()}
        if self.on_args:
            context["args"] = _with_floats(context["args"])
        try:
            result = self._program.execute(context | self._functions)
        except KeyError as error:
            return f"there is no field {error}"
        except Exception as error:
            # The evaluator's own message may quote an argument's value.
            return "a value has the wrong type" if isinstance(error, TypeError) else type(error).__name__
        return result if isinstance(result, bool) else "its result is neither true nor false"


def _defined(function: str) -> bool:
    """The evaluator lists no functions, and looks one up by its arguments' types, so try the likely ones."""
    values = ("'a'", "1", "[1]", "timestamp('2000-01-01T00:00:00Z')", "optional.of(1)")
    calls = [f"{function}({value})" for value in values] + [f"optional.{function}({v})" for v in ("", "1")]
    calls += [f"({value}).{function}({argument})" for value in values for argument in ("", value)]
    for call in calls:
        try:
            _cel().evaluate(call)
        except Exception as error:
            if "Undefined" in str(error):
                continue
        return True
    return False
