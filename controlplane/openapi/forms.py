"""How the fields of a form, and the parts of a multipart body, are written."""

from typing import get_args

from controlplane.openapi.schemas.graph import Node, Schemas, Use
from controlplane.openapi.schemas.keywords import NO_VALUE
from controlplane.openapi.source.document import Json, flag, mapping, sequence, text
from controlplane.openapi.xml import xml_layout
from toolway.catalog.media_types import kind_of
from toolway.catalog.plan import Field, Style

BYTES: Json = {"type": "string", "format": "binary"}


def holds_files(node: Node) -> bool:
    """Whether a value is a file or a list of them, in any of its alternatives."""
    if node.is_leaf:
        return node.binary
    lists = [each.items.node for each in node.alternatives() if each.items]
    return any(each.binary for holder in (node, *lists) for each in holder.alternatives())


def implied_files(node: Node, encodings: Json, *, untyped: bool) -> Json:
    """A schema that marks the parts that are files although their own schemas do not say `binary`.

    With `untyped` a part of no type is one, as from OpenAPI 3.1 on.
    """
    files = {}
    for name, use in node.every_property().items():
        item = use.node.items
        if use is node.properties.get(name) and _is_implied_file(
            item or use, mapping(encodings.get(name)), untyped
        ):
            files[name] = {"items": BYTES} if item else BYTES
    return {"properties": files} if files else {}


def _is_implied_file(use: Use, encoding: Json, untyped: bool) -> bool:
    node, media_type = use.node, _content_type(encoding)
    says_text = node.values or not node.keywords.keys().isdisjoint(("format", "pattern", "contentEncoding"))
    if not node.is_leaf or node.loose or says_text:
        return False
    if "/" in media_type:
        return kind_of(media_type) == "binary" and set(node.types) <= {"string", "null"}
    return untyped and not node.types and use.default is use.example is NO_VALUE


def named_fields(node: Node, encodings: Json) -> dict[str, Field]:
    """The fields that are not written in the default way."""
    properties = node.every_property()
    names = dict.fromkeys((*properties, *encodings))
    fields = {name: _field(name, properties.get(name), mapping(encodings.get(name))) for name in names}
    return {name: field for name, field in fields.items() if field != Field()}


def positional_fields(schemas: Schemas, use: Use, content: Json) -> dict[str, Field]:
    """For a multipart body that is an array, whose parts have no names."""
    rest = use.node.items or schemas.use(content.get("itemSchema"))
    uses = {str(at): schemas.use(each) for at, each in enumerate(sequence(use.first("prefixItems")))}
    encodings = {str(at): each for at, each in enumerate(sequence(content.get("prefixEncoding")))}
    fields = {}
    for key in dict.fromkeys((*uses, *encodings, "")):
        item, encoding = uses.get(key, rest), mapping(encodings.get(key, content.get("itemEncoding")))
        is_file = _is_implied_file(item, encoding, untyped=True)
        fields[key] = _field("root", schemas.use(BYTES) if is_file else item, encoding)
    return fields


def _field(name: str, use: Use | None, encoding: Json) -> Field:
    media_type = _content_type(encoding)
    kind, binary = kind_of(media_type), use is not None and holds_files(use.node)
    style: Style | None = "json" if kind == "json" else None
    if not encoding.keys().isdisjoint(("style", "explode", "allowReserved")):
        style = encoding["style"] if encoding.get("style") in get_args(Style) else "form"
        media_type = media_type if binary else ""
    elif use and not media_type:
        # It says what a string already holds, so it labels the part and changes nothing in it.
        media_type = text(use.first("contentMediaType"))
    return Field(
        style=None if binary else style,
        explode=flag(encoding.get("explode", style == "form")),
        allow_reserved=flag(encoding.get("allowReserved")),
        media_type=media_type if media_type.isprintable() else "",
        binary=binary,
        xml=xml_layout(use.node.items or use, name) if use and kind == "xml" else [],
    )


def _content_type(encoding: Json) -> str:
    return text(encoding.get("contentType")).partition(",")[0].strip()
