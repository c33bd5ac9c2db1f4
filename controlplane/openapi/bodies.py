"""An operation's request body: its plan, and the `body` argument."""

from typing import Any

from controlplane.openapi import media
from controlplane.openapi.document import Broken, Document, Json, flag, mapping, sequence, text
from controlplane.openapi.operations import Operation
from controlplane.openapi.parameters import Argument, own_schema, swagger_style
from controlplane.openapi.schemas import Node, Schemas, Use
from toolway.plan import Body, XmlNode

# The schemas of one XML body whose names and attributes are known. Those beyond are plain elements.
MAX_XML_NODES = 2_000

_PREFERENCE = ("json", "form", "multipart", "lines", "xml", "text", "binary")
_BYTES: Json = {"type": "string", "format": "binary"}
_TEXT: Json = {"type": "string"}
_OBJECT: Json = {"type": "object"}
_FILES = "A file is base64, or a data URL that gives its type and name: data:image/png;name=a.png;base64,…"


class Bodies:
    def __init__(self, document: Document, schemas: Schemas) -> None:
        self._document, self._schemas = document, schemas

    def of(self, operation: Operation, parameters: list[Json]) -> tuple[Body, Argument] | None:
        spec = self._document.resolve(operation.spec.get("requestBody")) or self._swagger(
            operation, parameters
        )
        offers = [self._offer(name, content) for name, content in mapping(spec.get("content")).items()]
        if not offers:
            return None
        media_type, content, use = min(offers, key=_rank)
        if use.broken:
            raise Broken(use.broken)
        node, required = use.node, flag(spec.get("required"))
        if not required and node.closed and not node.children:
            return None
        body = Body(media.kind_of(media.essence(media_type)), media_type)
        schema = self._fit(body, content, use)
        notes = [text(spec.get("description")) or use.description]
        if body.kind in ("form", "multipart"):
            encodings = mapping(content.get("encoding"))
            body.fields = media.form_fields(node, encodings, multipart=body.kind == "multipart")
            notes.insert(0, _FILES if any(field.binary for field in body.fields.values()) else "")
        elif body.kind == "binary":
            notes.insert(0, f"The {media_type} content, as base64.")
        elif body.kind == "xml":
            body.xml = _xml_layout(use)
        description = " ".join(filter(None, notes))
        return body, Argument(self._schemas.use({"description": description}, schema), required)

    def _offer(self, media_type: str, content: Any) -> tuple[str, Json, Use]:
        content = self._document.resolve(content)
        use = self._schemas.use(content.get("schema"))
        media_type = media_type.partition(",")[0].strip()
        essence = media.essence(media_type)
        is_unclear = "/" not in essence or not media_type.isprintable() or essence in ("*/*", "application/*")
        if essence.endswith("*+json") or (is_unclear and use.parts and not use.node.binary):
            media_type = "application/json"
        elif is_unclear:
            media_type = "application/octet-stream"
        elif essence in ("text/*", "multipart/*"):
            media_type = "text/plain" if essence == "text/*" else media.MULTIPART
        return media_type, content, use

    def _fit(self, body: Body, content: Json, use: Use) -> Any:
        """The schema of the argument. Where the document's does not suit the media type, one gives way."""
        schema, node = content.get("schema"), use.node
        is_structured = not node.is_leaf or any(kind in node.types for kind in ("object", "array"))
        if body.kind == "lines" and "itemSchema" in content:
            return {"type": "array", "items": content["itemSchema"]}
        if body.kind == "multipart":
            return schema if is_structured else _OBJECT
        if body.kind == "binary" and node.keywords.get("format") in ("byte", "base64"):
            return _BYTES
        if body.kind == "binary" and "contentEncoding" in node.keywords and not node.binary:
            body.kind = "text"
        elif body.kind == "binary" and node.properties:
            body.kind = "json"
        elif body.kind == "binary" or node.binary:
            body.kind = "binary"
            return _BYTES
        elif body.kind in ("text", "xml") and not node.types and not is_structured:
            return {"allOf": [_TEXT, schema]}
        return _OBJECT if body.kind == "form" and not use.parts else schema

    def _swagger(self, operation: Operation, parameters: list[Json]) -> Json:
        """Swagger's body or form parameters, as the request body that OpenAPI 3 would have."""
        given = sequence(operation.spec.get("consumes", self._document.root.get("consumes")))
        consumes = [name for name in map(text, given) if name]
        for spec in parameters:
            if spec["in"] == "body":
                content = {"schema": spec.get("schema", own_schema(spec) if "type" in spec else {})}
                return spec | {"content": dict.fromkeys(consumes or ["*/*"], content)}
        fields = {spec["name"]: spec for spec in parameters if spec["in"] == "formdata"}
        if not fields:
            return {}
        required = [name for name, spec in fields.items() if flag(spec.get("required"))]
        properties = {name: spec.get("schema") or own_schema(spec) for name, spec in fields.items()}
        schema = {"type": "object", "properties": properties, "required": required}
        styles = {name: swagger_style(spec, "form") for name, spec in fields.items() if "items" in spec}
        encoding = {name: {"style": style, "explode": explode} for name, (style, explode) in styles.items()}
        kinds = set(map(media.essence, consumes))
        is_multipart = _has_files(self._schemas.use(schema).node) or kinds & _FORMS == {media.MULTIPART}
        content = {"schema": schema, "encoding": encoding}
        return {
            "required": bool(required),
            "content": {media.MULTIPART if is_multipart else media.FORM: content},
        }


_FORMS = {media.FORM, media.MULTIPART}


def _has_files(node: Node) -> bool:
    return any(
        media.holds_files(use.node) for each in node.alternatives() for use in each.properties.values()
    )


def _rank(offer: tuple[str, Json, Use]) -> tuple[bool, int, bool, bool]:
    """Lowest for the media type that a model fills most easily and that can carry all of the schema."""
    media_type, content, use = offer
    essence = media.essence(media_type)
    kind = media.kind_of(essence)
    has_schema = bool(use.parts) or "itemSchema" in content
    unfit = (use.node.binary and kind != "binary") or (kind in ("json", "form") and _has_files(use.node))
    wrong_patch = "json-patch" in essence and "array" not in use.node.types
    place = _PREFERENCE.index(kind)
    return bool(use.broken) or unfit or not has_schema, place, wrong_patch, essence != "application/json"


def _xml_layout(root: Use) -> list[XmlNode]:
    uses, indexes = [root], {root: 0}

    def index(use: Use) -> int | None:
        if use not in indexes and len(uses) < MAX_XML_NODES:
            indexes[use] = len(uses)
            uses.append(use)
        return indexes.get(use)

    layout = []
    for use in uses:
        hints, node = mapping(use.first("xml")), use.node
        entry = XmlNode(text(hints.get("name")), text(hints.get("prefix")), text(hints.get("namespace")))
        given = hints.get("nodeType")
        if given == "attribute" or flag(hints.get("attribute")):
            entry.kind = "attribute"
        elif given in ("text", "cdata") or flag(hints.get("x-text")):
            entry.kind = "text"
        elif use is root:
            entry.name = entry.name or use.name or "root"
        elif given == "none" or (node.items and given != "element" and not flag(hints.get("wrapped"))):
            entry.kind = "none"
        for each in node.alternatives():
            found = {name: index(inner) for name, inner in each.properties.items()}
            entry.properties |= {name: at for name, at in found.items() if at is not None}
        entry.items = index(node.items) if node.items else None
        layout.append(entry)
    return layout
