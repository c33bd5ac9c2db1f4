"""A document's files, and what its `$ref`s point at."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from toolway.documents import check_size, parse
from toolway.documents.references import file_key, is_reference, mappings
from toolway.errors import UserError
from toolway.net.url_secrets import shown

Json = dict[str, Any]

# A `$ref` that leads only to another, as many times as this, is taken for a loop.
MAX_REFERENCE_HOPS = 64
# Bounds the time and memory of a small document whose `$ref`s multiply it. A step is one schema, value or
# parameter looked at, or 64 bytes of a tool. Real documents take under a fifth of what they are allowed.
BASE_STEPS, STEPS_PER_BYTE = 3_000_000, 1
# Bounds the memory of overlays that copy a part of the document into itself again and again.
MAX_OVERLAY_GROWTH = 32 * 1024 * 1024


class TooMuchExpansion(UserError):
    pass


class Broken(Exception):
    """Something that one operation needs is unusable. The rest of the document still mounts."""


# Real documents put anything anywhere. These three read a value of the wrong kind as an absent one.


def mapping(value: Any) -> Json:
    return value if type(value) is dict else {}


def sequence(value: Any) -> list[Any]:
    return value if type(value) is list else []


def text(value: Any) -> str:
    if type(value) is str:
        return value.strip()
    return str(value).lower() if type(value) in (int, float, bool) else ""


def flag(value: Any) -> bool:
    """Documents written for YAML 1.1 say `yes`, and some generators quote their booleans."""
    return value is True or (type(value) is str and value.lower() in ("true", "yes", "on"))


def is_web_page(content: bytes) -> bool:
    return content[:200].lstrip().lower().startswith((b"<!doctype html", b"<html"))


class Document:
    def __init__(self, root: str, files: Mapping[str, bytes], overlays: Sequence[str] = ()) -> None:
        if root not in files:
            raise UserError(f"openapi is {root!r}, which is neither a URL nor one of the backend's files")
        size = sum(map(len, files.values()))
        check_size(_name_of(root), size, len(files))
        self._steps = BASE_STEPS + STEPS_PER_BYTE * size
        self._overlay_room = MAX_OVERLAY_GROWTH
        self.location, self._files = root, files
        self.name = _name_of(root)
        if is_web_page(files[root]):
            advice = "Give the document that it shows, such as /openapi.json; `toolway add` looks for that"
            raise UserError(f"{self.name} is a web page, not an OpenAPI document. {advice}")
        self.root = mapping(parse(files[root], self.name, last_key_wins=True))
        # A remark on each action of an overlay that changed nothing.
        self.idle_actions: list[str] = []
        if overlays:
            from controlplane.openapi.source.overlays import overlaid

            self.root, self.idle_actions = overlaid(self.root, overlays, self._grow)
        self.version = text(self.root.get("openapi") or self.root.get("swagger"))
        if not self.version:
            raise UserError(f"{self.name} is not an OpenAPI document: it has no `openapi` or `swagger` key")
        if self.version.partition(".")[0] not in ("2", "3"):
            raise UserError(f"{self.name} has version {self.version}; toolway reads 2.0 and 3.0 to 3.2")
        self.is_swagger = self.version[0] == "2"
        # From 3.1 on, a schema is JSON Schema 2020-12, where the keywords beside a `$ref` count.
        self.has_json_schema = not self.is_swagger and self.version[:3] not in ("3", "3.0")
        self._trees: dict[str, Any] = {root: self.root}
        self._targets: dict[str, Any] = {}

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            advice = "pick fewer operations with `include`"
            raise TooMuchExpansion(f"the $refs of {self.name} expand past the limit for its size; {advice}")

    def _grow(self, size: int) -> None:
        self._overlay_room -= size
        if self._overlay_room < 0:
            raise UserError(f"overlays: they add more than the limit of {MAX_OVERLAY_GROWTH >> 20} MiB")

    @cached_property
    def schemas(self) -> Json:
        """The schemas that the document names, by name."""
        components = self.optional(mapping(self.root.get("components")).get("schemas"))
        return self.optional(self.root.get("definitions")) | components

    def target(self, reference: str) -> Any:
        """What a `$ref` points at. References are relative to the root file, whichever file they are in."""
        if reference not in self._targets:
            try:
                self._targets[reference] = self._find(reference)
            except Broken as error:
                self._targets[reference] = error
        if isinstance(found := self._targets[reference], Broken):
            raise Broken(str(found))
        return found

    def resolve(self, value: Any) -> Json:
        """An object other than a schema, with its `$ref`s followed. The keys beside one take precedence."""
        value = mapping(value)
        for _ in range(MAX_REFERENCE_HOPS):
            if type(reference := value.get("$ref")) is not str:
                return mapping(value)
            beside = {key: inner for key, inner in value.items() if key != "$ref"}
            target = mapping(self.target(reference))
            self.spend(len(target))
            value = target | beside if beside else target
        raise Broken(f"$ref {reference!r} leads back to itself")

    def optional(self, value: Any) -> Json:
        """The same, for an object without which a call can still be made."""
        try:
            return self.resolve(value)
        except Broken:
            return {}

    def _find(self, reference: str) -> Any:
        address, _, fragment = reference.partition("#")
        key = address if address in self._files else file_key(self.location, reference)
        if key in self._files:
            tree = self._tree(key)
        elif (tree := self._named.get(address.rpartition("/")[2])) is None:
            raise Broken(f"$ref {reference!r} names a file that is missing, or outside the document's folder")
        for pointer in (unquote(fragment), fragment):
            with suppress(LookupError, ValueError, TypeError):
                return _follow(tree, pointer)
        *folders, name = unquote(fragment).split("/")
        if folders[-1:] in ([], ["$defs"], ["definitions"]) and name in self._named:
            return self._named[name]
        raise Broken(f"$ref {reference!r} points at nothing")

    def _tree(self, key: str) -> Any:
        if key not in self._trees:
            try:
                self._trees[key] = tree = parse(self._files[key], _name_of(key), last_key_wins=True)
            except UserError as error:
                self._trees[key] = Broken(str(error))
            else:
                for each in mappings(tree):
                    if type(reference := each.get("$ref")) is str:
                        each["$ref"] = _from_root(key, reference)
                    targets = mapping(mapping(each.get("discriminator")).get("mapping"))
                    targets |= {
                        value: _from_root(key, to) for value, to in targets.items() if is_reference(to)
                    }
                self.__dict__.pop("_named", None)
        if isinstance(found := self._trees[key], Broken):
            raise Broken(str(found))
        return found

    @cached_property
    def _named(self) -> Json:
        """What is found by name: `$self`, `$id`s, anchors, and the `$defs` of a schema that was pasted in."""
        named = dict(mapping(mapping(self.root.get("components")).get("schemas")))
        for each in mappings(list(self._trees.values())):
            for keyword in ("$self", "$id", "$anchor", "$dynamicAnchor"):
                if type(name := each.get(keyword)) is str:
                    named[name.strip("#").rpartition("/")[2]] = each
            for keyword in ("$defs", "definitions"):
                if keyword in each:
                    named.update({k: v for k, v in mapping(each[keyword]).items() if k not in named})
        return named


def _name_of(key: str) -> str:
    """Messages reach people who may not see a token in a URL."""
    return shown(key) if "://" in key else key


def _from_root(key: str, reference: str) -> str:
    return f"{file_key(key, reference)}#{reference.partition('#')[2]}"


def _follow(value: Any, pointer: str) -> Any:
    for step in pointer.removeprefix("/").split("/") if pointer.strip("/") else ():
        value = value[int(step) if type(value) is list else step.replace("~1", "/").replace("~0", "~")]
    return value
