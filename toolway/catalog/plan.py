"""How one operation's arguments become an HTTP request. Made at mount time, stored as MessagePack.

A plan is part of the stored format: add fields with defaults, and never rename or reuse one.
"""

from typing import Literal

import msgspec

BODY = "body"

Place = Literal["path", "query", "querystring", "header", "cookie"]
# OpenAPI's styles, Swagger's tab-separated arrays, and "json" for a value that is sent as JSON text.
Style = Literal[
    "simple",
    "label",
    "matrix",
    "form",
    "cookie",
    "spaceDelimited",
    "pipeDelimited",
    "tabDelimited",
    "deepObject",
    "json",
]
BodyKind = Literal["json", "lines", "form", "multipart", "text", "xml", "binary"]


class XmlNode(msgspec.Struct, omit_defaults=True):
    """How one schema is written as XML. Children are indexes into its list, since schemas have cycles."""

    name: str = ""
    prefix: str = ""
    namespace: str = ""
    # "none" has no element of its own, as an array that is not wrapped.
    kind: Literal["element", "attribute", "text", "none"] = "element"
    properties: dict[str, int] = {}
    items: int | None = None


class Field(msgspec.Struct, omit_defaults=True, frozen=True):
    """How one property of a form or multipart body is written."""

    # Without a style, an array repeats the name and an object is JSON.
    style: Style | None = None
    explode: bool = False
    allow_reserved: bool = False
    media_type: str = ""
    # The argument is base64, and its bytes are sent.
    binary: bool = False
    # For an object that is a part of its own in XML.
    xml: list[XmlNode] = []


class Parameter(msgspec.Struct, omit_defaults=True):
    # The key in the canonical arguments.
    argument: str
    name: str
    place: Place
    style: Style
    explode: bool = False
    # Reserved characters are sent as they are, unless they would end the value.
    allow_reserved: bool = False
    # In a path, a slash is sent as it is too.
    spans_segments: bool = False
    # For Swagger's arrays of arrays: the style of each level below the first.
    inner_styles: list[Style] = []
    # For a form that is the whole query string.
    fields: dict[str, Field] = {}


class Body(msgspec.Struct, omit_defaults=True):
    kind: BodyKind
    media_type: str
    # By name. Where the parts have none, by position, with "" for those that follow.
    fields: dict[str, Field] = {}
    # The root comes first.
    xml: list[XmlNode] = []


class KeyPlace(msgspec.Struct, frozen=True):
    """Where the document's security scheme wants an API key."""

    place: Literal["header", "query", "cookie", "bearer", "basic"]
    name: str = ""


class Plan(msgspec.Struct, omit_defaults=True):
    method: str
    # Encoded text at the even positions, and between them the names of path parameters.
    path: list[str]
    # The encoded query that the document's path holds itself.
    query: str = ""
    parameters: list[Parameter] = []
    body: Body | None = None
    accept: str = ""
    # The operation's own base URL, where it differs from the catalog's.
    server: str = ""
    # For the key in `credential`.
    key: KeyPlace | None = None
    # For those in `api_keys`, by the name of their scheme.
    named_keys: dict[str, KeyPlace] = {}
    # The reply headers that the document describes, in lower case.
    reply_headers: list[str] = []


decode_plan = msgspec.msgpack.Decoder(Plan).decode
