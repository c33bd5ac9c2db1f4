"""What the protos say about the keys of the config file."""

import functools
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from toolway.v1 import common_pb2

SECRET = "toolway.v1.Secret"
DURATION = "google.protobuf.Duration"
STRUCT = "google.protobuf.Struct"
COMMAND = "toolway.v1.Backend.command"
# Text that may hold variables.
EXPANDED = {f"toolway.v1.Backend.{name}" for name in ("urls", "openapi", "command", "cwd")}
# Plain text in the API, but a file names it as it does any other certificate.
ISSUER_CA = "toolway.v1.Issuer.ca"
# Text in the API, but a file names each by its path, or holds it as keys and values.
OVERLAYS = "toolway.v1.Backend.overlays"
# Filled from `openapi` by the command line.
FILES = "toolway.v1.Backend.files"
INTEGERS = {
    FieldDescriptor.CPPTYPE_UINT32: range(2**32),
    FieldDescriptor.CPPTYPE_UINT64: range(2**64),
    FieldDescriptor.CPPTYPE_INT32: range(-(2**31), 2**31),
    FieldDescriptor.CPPTYPE_INT64: range(-(2**63), 2**63),
}


def _option(field: FieldDescriptor, extension: Any) -> Any:
    return field.GetOptions().Extensions[extension]


@functools.cache
def keys(message: Descriptor) -> dict[str, FieldDescriptor]:
    """The fields that a file may set, by name."""
    return {
        field.name: field
        for field in message.fields
        if not _option(field, common_pb2.output_only) and field.name != "etag" and field.full_name != FILES
    }


def choices(field: FieldDescriptor) -> list[str]:
    return list(_option(field, common_pb2.choices))


def map_value(field: FieldDescriptor) -> FieldDescriptor | None:
    """The field that describes the values, if this is a map."""
    entry = field.message_type
    return entry.fields_by_name["value"] if entry and entry.GetOptions().map_entry else None
