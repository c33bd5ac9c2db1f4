"""What each field of a `Backend` matters to, as its options in backend.proto say."""

from typing import Any

from toolway.v1 import common_pb2
from toolway.v1.backend_pb2 import Backend


def _values(option: Any) -> dict[str, Any]:
    """By the name of each field that has the option."""
    found = {field.name: field.GetOptions().Extensions[option] for field in Backend.DESCRIPTOR.fields}
    return {name: value for name, value in found.items() if value}


APPLIES_TO = {name: tuple(kinds) for name, kinds in _values(common_pb2.applies_to).items()}
KEEP_CATALOG = frozenset(_values(common_pb2.keeps_catalog))
KEEP_CONNECTIONS = frozenset(_values(common_pb2.keeps_connections))
