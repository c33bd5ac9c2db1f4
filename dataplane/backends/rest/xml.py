"""Writes a JSON value as the XML that its schema describes."""

import re
from typing import Any
from xml.sax.saxutils import escape, quoteattr

from dataplane.backends.rest.styles import scalar
from dataplane.errors import Refused
from toolway.catalog.plan import XmlNode

_NAME = re.compile(r"[^\W\d][\w.-]*(?::[^\W\d][\w.-]*)?")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_PLAIN = XmlNode()


def write(value: Any, layout: list[XmlNode]) -> bytes:
    text = _element(layout[0].name, value, layout[0], layout)
    if _NOT_IN_XML.search(text):
        raise Refused("The body is sent as XML, which cannot hold control characters.")
    return f'<?xml version="1.0" encoding="UTF-8"?>{text}'.encode()


def _element(default_name: str, value: Any, node: XmlNode, layout: list[XmlNode]) -> str:
    name = _qualified(default_name, node)
    attributes = _namespace(node)
    content = _content(node.name or default_name, value, node, layout, attributes)
    written = "".join(f" {key}={quoteattr(text)}" for key, text in attributes.items())
    return f"<{name}{written}>{content}</{name}>"


def _content(name: str, value: Any, node: XmlNode, layout: list[XmlNode], attributes: dict[str, str]) -> str:
    if type(value) is list:
        item = _PLAIN if node.items is None else layout[node.items]
        return "".join(_element(name, each, item, layout) for each in value if each is not None)
    if type(value) is not dict:
        # A parser would turn a bare carriage return into a line feed.
        return escape(scalar(value), {"\r": "&#13;"})
    parts = []
    # XML schemas fix the order of elements.
    for key in dict.fromkeys((*node.properties, *value)):
        if (inner := value.get(key)) is None:
            continue
        child = layout[node.properties[key]] if key in node.properties else _PLAIN
        if child.kind == "attribute":
            attributes |= (_namespace(child) if child.prefix else {}) | {
                _qualified(key, child): scalar(inner)
            }
        elif child.kind == "element" and (child is not _PLAIN or type(inner) is not list):
            parts.append(_element(key, inner, child, layout))
        else:
            parts.append(_content(child.name or key, inner, child, layout, attributes))
    return "".join(parts)


def _qualified(default_name: str, node: XmlNode) -> str:
    name = f"{node.prefix}:{node.name or default_name}".removeprefix(":")
    if not _NAME.fullmatch(name):
        raise Refused(f"The body is sent as XML, in which {name[:64]!r} cannot be a name.")
    return name


def _namespace(node: XmlNode) -> dict[str, str]:
    return {f"xmlns:{node.prefix}".removesuffix(":"): node.namespace} if node.namespace else {}
