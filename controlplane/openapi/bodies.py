"""An operation's request body: its plan, and the `body` argument."""

from typing import Any

from controlplane.openapi import forms
from controlplane.openapi.forms import BYTES
from controlplane.openapi.operations import Operation
from controlplane.openapi.parameters import Argument, own_schema, swagger_style
from controlplane.openapi.schemas.graph import Node, Schemas, Use
from controlplane.openapi.source.document import Broken, Document, Json, flag, mapping, sequence, text
from controlplane.openapi.xml import xml_layout
from toolway.catalog import media_types
from toolway.catalog.plan import Body, Field

_PREFERENCE = ("json", "form", "multipart", "lines", "xml", "text", "binary")
_FORMS = {media_types.FORM, media_types.MULTIPART}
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
        body = Body(media_types.kind_of(media_type), media_type)
        schema = self._fit(body, content, use)
        notes = [text(spec.get("description")) or use.description]
        files: Json = {}
        if body.kind in ("form", "multipart"):
            body.fields, files = self._fields(body, content, use)
            notes.insert(0, _FILES if any(field.binary for field in body.fields.values()) else "")
        elif body.kind == "binary":
            notes.insert(0, f"The {media_type} content, as base64.")
        elif body.kind == "xml":
            body.xml = xml_layout(use)
        description = " ".join(filter(None, notes))
        return body, Argument(self._schemas.use({"description": description}, schema, files), required)

    def _fields(self, body: Body, content: Json, use: Use) -> tuple[dict[str, Field], Json]:
        """Also what the argument's schema must add, to ask for base64."""
        encodings = mapping(content.get("encoding"))
        if body.kind == "form":
            return forms.named_fields(use.node, encodings), {}
        if "array" in use.node.types or "itemSchema" in content:
            return forms.positional_fields(self._schemas, use, content), {}
        files = forms.implied_files(use.node, encodings, untyped=self._document.has_json_schema)
        node = self._schemas.use(content.get("schema"), files).node if files else use.node
        return forms.named_fields(node, encodings), files

    def _offer(self, media_type: str, content: Any) -> tuple[str, Json, Use]:
        content = self._document.resolve(content)
        use = self._schemas.use(content.get("schema"))
        media_type = media_type.partition(",")[0].strip()
        essence = media_types.essence(media_type)
        is_unclear = "/" not in essence or not media_type.isprintable() or essence in ("*/*", "application/*")
        if essence.endswith("*+json") or (is_unclear and use.parts and not use.node.binary):
            media_type = "application/json"
        elif is_unclear:
            media_type = media_types.OCTETS
        elif essence in ("text/*", "multipart/*"):
            media_type = "text/plain" if essence == "text/*" else media_types.MULTIPART
        return media_type, content, use

    def _fit(self, body: Body, content: Json, use: Use) -> Any:
        """The schema of the argument. Where the document's does not suit the media type, one gives way."""
        schema, node = content.get("schema"), use.node
        is_structured = not node.is_leaf or any(kind in node.types for kind in ("object", "array"))
        if body.kind in ("lines", "multipart") and "itemSchema" in content:
            return {"type": "array", "items": content["itemSchema"]}
        if body.kind == "multipart":
            return schema if is_structured else _OBJECT
        # `format: byte` is left out: it is what generators write for an array of raw bytes.
        is_encoded = "contentEncoding" in node.keywords or node.keywords.get("format") == "base64"
        if body.kind == "binary" and is_encoded and not node.binary:
            body.kind = "text"
        elif body.kind == "binary" and node.properties:
            body.kind = "json"
        elif body.kind == "binary" or node.binary:
            body.kind = "binary"
            return BYTES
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
        kinds = set(map(media_types.essence, consumes))
        is_multipart = _has_files(self._schemas.use(schema).node) or kinds & _FORMS == {media_types.MULTIPART}
        content = {"schema": schema, "encoding": encoding}
        return {
            "required": bool(required),
            "content": {media_types.MULTIPART if is_multipart else media_types.FORM: content},
        }


def _has_files(node: Node) -> bool:
    return any(forms.holds_files(use.node) for use in node.every_property().values())


def _rank(offer: tuple[str, Json, Use]) -> tuple[bool, int, bool, bool]:
    """Lowest for the media type that a model fills most easily and that can carry all of the schema."""
    media_type, content, use = offer
    essence = media_types.essence(media_type)
    kind = media_types.kind_of(essence)
    has_schema = bool(use.parts) or "itemSchema" in content
    unfit = (use.node.binary and kind != "binary") or (kind in ("json", "form") and _has_files(use.node))
    wrong_patch = "json-patch" in essence and "array" not in use.node.types
    place = _PREFERENCE.index(kind)
    return bool(use.broken) or unfit or not has_schema, place, wrong_patch, essence != "application/json"
