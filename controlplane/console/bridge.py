"""Runs an Admin method on JSON. It enters by the handler that gRPC uses, so roles and audit are the same."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar

import grpc
from google.protobuf import json_format
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from toolway.errors import UserError
from toolway.v1 import admin_pb2

ADMIN = admin_pb2.DESCRIPTOR.services_by_name["Admin"]
M = TypeVar("M", bound=Message)

_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


class Failed(Exception):
    def __init__(self, code: StatusCode, message: str) -> None:
        self.status = _STATUSES.get(code, 500)
        self.body = json.dumps({"code": code.name, "message": message}).encode()


class _Details(NamedTuple):
    method: str


@dataclass
class _Context:
    """The part of a gRPC context that unary methods use."""

    authorization: str
    address: str
    read_body: Callable[[], Awaitable[bytes]]
    request: Message

    def invocation_metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", self.authorization),)

    def peer(self) -> str:
        return f"console:{self.address}"

    async def read(self) -> Message:
        """Called only once the token is admitted."""
        return await asyncio.to_thread(parsed, await self.read_body(), self.request)

    async def abort(self, code: StatusCode, details: str) -> NoReturn:
        raise Failed(code, details)


async def call(
    admin: grpc.GenericRpcHandler,
    name: str,
    authorization: str,
    address: str,
    read_body: Callable[[], Awaitable[bytes]],
    as_in_file: bool,
) -> bytes:
    """The reply in protobuf's JSON form. Raises `Failed`.

    It has the fields that hold defaults too, unless it is to be `as_in_file`, with the config file's keys.
    """
    method = ADMIN.methods_by_name.get(name) if name.isidentifier() and name.isascii() else None
    if method is None or method.client_streaming or method.server_streaming:
        raise Failed(StatusCode.NOT_FOUND, f"Admin has no unary method {name[:100]!r}.")
    details: Any = _Details(f"/{ADMIN.full_name}/{name}")
    handler: Any = admin.service(details)
    context = _Context(authorization, address, read_body, GetMessageClass(method.input_type)())
    return await asyncio.to_thread(as_json, await handler.stream_unary(None, context), as_in_file)


def parsed(body: bytes, request: M) -> M:
    try:
        return json_format.Parse(body or b"{}", request)
    except (json_format.ParseError, UnicodeDecodeError) as error:
        raise UserError(f"The request does not fit {request.DESCRIPTOR.name}: {error}") from None


def as_json(reply: Message, as_in_file: bool = False) -> bytes:
    return json_format.MessageToJson(
        reply,
        indent=None,
        preserving_proto_field_name=as_in_file,
        always_print_fields_with_no_presence=not as_in_file,
    ).encode()
