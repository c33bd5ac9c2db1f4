"""What an operation's successful replies look like."""

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote

import msgspec

from controlplane.openapi.operations import Operation
from controlplane.openapi.schemas.graph import Node, Schemas, Use
from controlplane.openapi.source.document import Document, Json, mapping, sequence, text
from toolway.catalog import OperationLink
from toolway.catalog.media_types import kind_of
from toolway.shapes import ListOf, write_shape

# An outline is a hint for search, held in memory for every tool.
MAX_FIELDS = 64
# Below the first level, only what could name a thing is kept.
_IDENTIFIER = re.compile(r"(?i:id|ids|arn|key|name|slug|login|number|token|sha|uri|code)$")
# The shape of a reply is held in memory for every kind of reply, and costs a model about 500 tokens at most.
SHAPE_BYTES = 2_000
# A field with no more values than this shows them, so that a filter need not guess one.
MAX_SHOWN_VALUES = 6
_SCALARS = {"string", "integer", "number", "boolean"}


class Reply(NamedTuple):
    accept: str
    headers: list[str]
    schema: Use | None
    # Every successful reply that the document lists is JSON of this schema.
    is_certain: bool
    links: list[Json]


class Replies:
    def __init__(self, document: Document) -> None:
        self._document, self.schemas = document, Schemas(document, replies=True)
        self._identifiers: dict[Node, list[str]] = {}
        self._shapes: dict[Node, str] = {}
        self._outlines: dict[Node, tuple[str, list[str]]] = {}

    def of(self, operation: Operation) -> Reply:
        optional = self._document.optional
        listed = optional(operation.spec.get("responses"))
        codes = sorted(code for code in listed if code[:1] == "2") or listed.keys() & {"default"}
        successes = [optional(listed[code]) for code in codes]
        produces = sequence(operation.spec.get("produces", self._document.root.get("produces")))
        media_types, schemas = dict.fromkeys(map(text, produces)), []
        for response in successes:
            content = mapping(response.get("content"))
            media_types |= dict.fromkeys(content)
            bodies = (body for name, body in content.items() if "json" in name or "*/*" in name)
            schemas.append(optional(next(bodies, response)).get("schema"))
        schema = next((self.schemas.use(each) for each in schemas if each), None)
        return Reply(
            accept=_accept([name for name in media_types if "/" in name and name.isprintable()]),
            headers=sorted({name.lower() for each in successes for name in mapping(each.get("headers"))}),
            schema=schema,
            is_certain=all(each and self.schemas.use(each).node is schema.node for each in schemas if schema),
            links=[optional(link) for each in successes for link in mapping(each.get("links")).values()],
        )

    def shape(self, schema: Use | None) -> str:
        """The shape of the result's structured content, where anything but an object lies under `result`."""
        if schema is None or schema.node.is_leaf:
            return ""
        if schema.node not in self._shapes:
            shape = write_shape(schema.node, _inspect, SHAPE_BYTES)
            self._shapes[schema.node] = f"{{result: {shape}}}" if shape.startswith("[") else shape
        return self._shapes[schema.node]

    def outline(self, schema: Use | None) -> tuple[str, list[str]]:
        """The name of what is returned, and its shallow fields."""
        if schema is None:
            return "", []
        if schema.node.items:
            schema = schema.node.items
        if schema.node not in self._outlines:
            self._outlines[schema.node] = self._outline(schema.node)
        wrapped, fields = self._outlines[schema.node]
        return schema.name or wrapped or text(schema.first("title")), fields

    def _outline(self, node: Node) -> tuple[str, list[str]]:
        """Also the name of what an envelope such as `{data: [...]}` holds."""
        fields: list[str] = []
        nested: list[str] = []
        held: list[str] = []
        for name, use in node.every_property().items():
            fields.append(name)
            path, use = (f"{name}[]", use.node.items) if use.node.items else (name, use)
            # A field that is an id or else the whole object, as in Stripe, counts as the id.
            if len(nested) < MAX_FIELDS and not use.node.is_leaf and not _may_be_scalar(use.node):
                if use.node not in self._identifiers:
                    self._identifiers[use.node] = list(filter(_IDENTIFIER.search, use.node.every_property()))
                nested += [f"{path}.{field}" for field in self._identifiers[use.node][:MAX_FIELDS]]
                held += [use.name] if use.name and self._identifiers[use.node] else []
        fields.sort(key=lambda name: not _IDENTIFIER.search(name))
        fields = fields[: max(MAX_FIELDS // 2, MAX_FIELDS - len(nested))]
        is_envelope = len(fields) <= 6 and "id" not in fields
        return held[0] if held and is_envelope else "", (fields + nested)[:MAX_FIELDS]


def _inspect(node: Node) -> str | ListOf[Node] | Mapping[str, Node]:
    alternatives = [node] if node.is_leaf else node.alternatives()
    if items := next((each.items for each in alternatives if each.items), None):
        return ListOf(items.node)
    # A field that is an id or else the whole object comes as the id unless the call asks for more.
    if not _may_be_scalar(node) and (fields := node.every_property()):
        return {name: use.node for name, use in fields.items()}
    # A lone value often tells one alternative from the others, whose fields are merged here.
    if 1 < len(node.values) <= MAX_SHOWN_VALUES:
        return "|".join(msgspec.json.encode(value).decode() for value in node.values)
    return "|".join(dict.fromkeys(kind for each in alternatives for kind in each.types)) or "any"


def _may_be_scalar(node: Node) -> bool:
    return any(_SCALARS.intersection(each.types) for each in node.alternatives())


def _accept(media_types: list[str]) -> str:
    """JSON where the operation offers it. Anything else is still better than a 406."""
    as_json = [name for name in media_types if kind_of(name) == "json" and "*" not in name]
    if as_json:
        return "application/json" if "application/json" in as_json else as_json[0]
    return ", ".join(media_types[:8]) or "application/json, */*;q=0.8"


def link_of(spec: Json, sources: dict[str, str]) -> OperationLink | None:
    """`sources` gives a tool's source name by its `operationId`, and by its method and path."""
    *_, path, method = ["", *unquote(text(spec.get("operationRef"))).split("/")]
    label = f"{method.upper()} {path.replace('~1', '/').replace('~0', '~')}"
    target = sources.get(text(spec.get("operationId"))) or sources.get(label)
    arguments = [
        re.sub(r"^(path|query|header|cookie)\.", "", name) for name in mapping(spec.get("parameters"))
    ]
    return OperationLink(target, arguments + ["body"] * ("requestBody" in spec)) if target else None
