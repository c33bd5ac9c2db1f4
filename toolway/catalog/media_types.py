"""What a media type says of its content, for requests and replies alike."""

from toolway.catalog.plan import BodyKind

FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"
OCTETS = "application/octet-stream"

_LINES = ("ndjson", "jsonl", "jsonlines", "json-seq")
# Text that is not filed under text/.
_TEXTS = (
    *("csv", "graphql", "javascript", "jwt", "pem-certificate-chain", "pem-file"),
    *("sdp", "sparql-query", "sql", "toml", "x-sh", "yaml"),
)


def essence(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()


def charset_of(media_type: str) -> str:
    return media_type.lower().partition("charset=")[2].partition(";")[0].strip("\"' ")


def kind_of(media_type: str) -> BodyKind:
    media_type = essence(media_type)
    if media_type.endswith(_LINES):
        return "lines"
    if media_type.endswith("json") or "json-" in media_type:
        return "json"
    if media_type == FORM:
        return "form"
    if media_type.startswith("multipart/"):
        return "multipart"
    if media_type.endswith(("/xml", "+xml")):
        return "xml"
    return "text" if media_type.startswith("text/") or media_type.endswith(_TEXTS) else "binary"
