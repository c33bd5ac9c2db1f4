"""The JSON Schema of the config file, made from the same descriptors that the reader follows."""

import functools
import re
from importlib import resources
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from toolway.config_keys import fields
from toolway.v1.common_pb2 import Secret
from toolway.v1.resources_pb2 import Resources

Schema = dict[str, Any]

SCALAR: Schema = {"type": ["string", "number", "boolean"]}
# Descriptors have no comments, but the typed stubs keep each as the docstring of its class or field.
STUB_PART = re.compile(
    r'^class (?P<message>\w+)\(.*:\n(?:    """(?P<about>(?s:.*?))""")?'
    r'|^    (?:def )?(?P<field>\w+)(?::|\(self\)).*\n +"""(?P<comment>(?s:.*?))"""',
    re.MULTILINE,
)


def json_schema() -> Schema:
    definitions: Schema = {}
    root = _message(Resources.DESCRIPTOR, definitions)
    root["properties"]["$schema"] = {"type": "string"}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "toolway config file",
        **root,
        "patternProperties": {"^x-": {"description": "Free for YAML anchors."}},
        "definitions": dict(sorted(definitions.items())),
    }


def comment(message: Descriptor, field: str = "") -> str:
    return _comments(message.file.name).get((message.name, field), "")


@functools.cache
def _comments(proto: str) -> dict[tuple[str, str], str]:
    stub = resources.files("toolway.v1") / proto.rpartition("/")[2].replace(".proto", "_pb2.pyi")
    found, message = {}, ""
    for part in STUB_PART.finditer(stub.read_text("utf-8")):
        message = part["message"] or message
        found[message, part["field"] or ""] = " ".join((part["about"] or part["comment"] or "").split())
    return found


def _described(schema: Schema, text: str) -> Schema:
    # Draft 7 ignores whatever stands beside a `$ref`.
    return {"description": text} | ({"allOf": [schema]} if "$ref" in schema else schema) if text else schema


def _message(message: Descriptor, definitions: Schema) -> Schema:
    properties = {
        name: _described(_field(field, definitions), comment(message, name))
        for name, field in fields.keys(message).items()
    }
    schema: Schema = {"type": "object", "properties": properties, "additionalProperties": False}
    if any(field.message_type is message for field in Resources.DESCRIPTOR.fields):
        schema["required"] = ["name"]
    if any(len(choice.fields) == len(message.fields) > 1 for choice in message.oneofs):
        schema["maxProperties"] = 1
    return _described(schema, comment(message))


def _field(field: FieldDescriptor, definitions: Schema) -> Schema:
    if entry := fields.map_value(field):
        return {"type": "object", "additionalProperties": _single(entry, definitions)}
    single = _single(field, definitions)
    if not field.is_repeated:
        return single
    if field.message_type:
        return {"type": ["array", "null"], "items": single}
    return {"type": ["array", "string"], "items": single}


def _single(field: FieldDescriptor, definitions: Schema) -> Schema:
    message = Secret.DESCRIPTOR if field.full_name == fields.ISSUER_CA else field.message_type
    if field.full_name == fields.OVERLAYS:
        return {"type": ["string", "object"]}
    if message is None:
        if choices := fields.choices(field):
            return {"enum": choices, "default": choices[0]}
        if whole := fields.INTEGERS.get(field.cpp_type):
            return {"type": "integer", "minimum": whole.start}
        types = {FieldDescriptor.CPPTYPE_STRING: SCALAR, FieldDescriptor.CPPTYPE_BOOL: {"type": "boolean"}}
        return types.get(field.cpp_type, {"type": "number"})
    if message.full_name == fields.DURATION:
        return {"type": ["string", "number"], "examples": ["30s", "5m", "1h30m", 30]}
    if message.full_name == fields.STRUCT:
        return {"type": "object"}
    if message.name not in definitions:
        definitions[message.name] = _message(message, definitions)
        if message.full_name == fields.SECRET:
            definitions[message.name]["type"] = ["object", *SCALAR["type"]]
    return {"$ref": f"#/definitions/{message.name}"}
