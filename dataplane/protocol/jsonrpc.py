"""JSON-RPC messages. Payloads stay `Raw`, so that they pass through without being rebuilt."""

import functools
from typing import Any

import msgspec
from msgspec import UNSET, Raw, UnsetType

from dataplane.errors import INVALID_PARAMS, INVALID_REQUEST, PARSE_ERROR, RpcError
from dataplane.protocol.repair import as_utf8, without_lone_surrogates
from toolway import numbers

RequestId = str | int
Json = bytes | Raw

encode = numbers.encode


class ErrorObject(msgspec.Struct, gc=False):
    code: int
    message: str = ""
    data: Raw = Raw()

    def exception(self) -> RpcError:
        return RpcError(self.code, self.message, self.data or None)


class Message(msgspec.Struct, gc=False):
    """A request has `method` and `id`, a notification `method` alone, and a reply `result` or `error`."""

    jsonrpc: str = ""
    id: RequestId | UnsetType | None = UNSET
    method: str = ""
    params: dict[str, Raw] | None = None
    result: Raw = Raw()
    error: ErrorObject | None = None


_decode = msgspec.json.Decoder(Message | list[Raw]).decode


def parse(data: bytes | bytearray | Raw) -> Message | list[Raw]:
    """One message, or the members of a batch. Raises the error that JSON-RPC gives to bad input.

    Text that is not Unicode gets U+FFFD in its place, so that every `Raw` is fit to be sent on.
    """
    if not isinstance(data, Raw):
        data = as_utf8(data)
    try:
        try:
            message: Message | list[Raw] = _decode(data)
        except msgspec.DecodeError:
            message = _decode(without_lone_surrogates(bytes(data)))
    except msgspec.ValidationError as fault:
        raise RpcError(INVALID_REQUEST, f"Not a JSON-RPC message: {fault}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as fault:
        raise RpcError(PARSE_ERROR, f"Not valid JSON: {fault}") from None
    except RecursionError:
        raise RpcError(PARSE_ERROR, "The JSON is nested too deeply") from None
    if isinstance(message, Message):
        if message.jsonrpc != "2.0":
            raise RpcError(INVALID_REQUEST, 'Not a JSON-RPC message: "jsonrpc" must be "2.0"')
        if not (message.method or message.result or message.error):
            raise RpcError(INVALID_REQUEST, "Not a JSON-RPC message: it has no method, result or error")
    return message


# Working out how to decode a type takes ten times as long as decoding a small value.
_decoder_of = functools.cache(functools.partial(msgspec.json.Decoder, float_hook=numbers.read_number))


def read(value: Any, kind: Any, what: str = "params") -> Any:
    """A `Raw` or plain value as `kind`. Raises INVALID_PARAMS naming `what` if it is something else."""
    try:
        if isinstance(value, Raw | bytes):
            return _decoder_of(kind).decode(value)
        return msgspec.convert(value, kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as fault:
        raise RpcError(INVALID_PARAMS, f"Invalid {what}: {fault}") from None


def request(request_id: RequestId, method: str, params: Any) -> bytes:
    return encode({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})


def notification(method: str, params: Any = None) -> bytes:
    if params is None:
        return encode({"jsonrpc": "2.0", "method": method})
    return encode({"jsonrpc": "2.0", "method": method, "params": params})


def success(request_id: RequestId, result: Json) -> bytes:
    return b"".join((b'{"jsonrpc":"2.0","id":', encode(request_id), b',"result":', result, b"}"))


def failure(request_id: RequestId | None, error: RpcError) -> bytes:
    body: dict[str, Any] = {"code": error.code, "message": error.message}
    if error.data is not None:
        body["data"] = error.data
    return encode({"jsonrpc": "2.0", "id": request_id, "error": body})


def most_values(json: bytes) -> int:
    """About how many values it holds at most. Commas and brackets in strings count too."""
    return sum(map(json.count, (b",", b"[", b"{")))


def one_line(message: bytes) -> bytes:
    """The same JSON without line breaks, which it can hold only as white space. For stdio and SSE."""
    return message.translate(None, b"\r\n") if b"\n" in message or b"\r" in message else message
