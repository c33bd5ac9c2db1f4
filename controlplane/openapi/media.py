"""Media types, and how the fields of a form are written."""

from typing import get_args

from controlplane.openapi.document import Json, flag, mapping, text
from controlplane.openapi.schemas import Node
from toolway.plan import BodyKind, Field, Style

FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"

_LINES = ("ndjson", "jsonl", "jsonlines", "json-seq")


def essence(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()


def is_json(media_type: str) -> bool:
    return media_type.endswith("json") and not media_type.endswith(_LINES)


def kind_of(media_type: str) -> BodyKind:
    """For a media type without parameters."""
    if media_type.endswith(_LINES):
        return "lines"
    if is_json(media_type) or "amz-json" in media_type:
        return "json"
    if media_type == FORM:
        return "form"
    if media_type.startswith("multipart/"):
        return "multipart"
    if media_type.endswith(("/xml", "+xml")):
        return "xml"
    is_text = media_type.endswith(
        ("yaml", "graphql", "sql", "javascript", "toml", "jwt", "sdp", "sparql-query")
    )
    return "text" if is_text or media_type.startswith("text/") else "binary"


def holds_files(node: Node) -> bool:
    """Whether a value is a file or a list of them, in any of its alternatives."""
    if node.is_leaf:
        return node.binary
    lists = [each.items.node for each in node.alternatives() if each.items]
    return any(each.binary for holder in (node, *lists) for each in holder.alternatives())


def form_fields(node: Node, encodings: Json, *, multipart: bool) -> dict[str, Field]:
    """The fields that are not written in the default way."""
    properties = {name: use for each in node.alternatives() for name, use in each.properties.items()}
    fields = {}
    for name in dict.fromkeys((*properties, *encodings)):
        encoding = mapping(encodings.get(name))
        media_type = text(encoding.get("contentType")).partition(",")[0].strip()
        style: Style | None = None
        if not encoding.keys().isdisjoint(("style", "explode", "allowReserved")):
            style = encoding["style"] if encoding.get("style") in get_args(Style) else "form"
        binary = name in properties and holds_files(properties[name].node)
        if name in properties and multipart:
            media_type = media_type or text(properties[name].first("contentMediaType"))
        field = Field(
            style=None if binary else style,
            explode=flag(encoding.get("explode", style == "form")),
            allow_reserved=flag(encoding.get("allowReserved")),
            media_type=media_type if media_type.isprintable() else "",
            binary=binary,
        )
        if field != Field():
            fields[name] = field
    return fields
