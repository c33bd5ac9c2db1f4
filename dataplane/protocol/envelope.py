"""Takes a client's request apart into the inner form: its params, and what it says of this hop."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from dataplane.errors import HEADER_MISMATCH, INVALID_PARAMS, UNSUPPORTED_VERSION, RpcError
from dataplane.protocol import revisions
from dataplane.protocol.exchange import ClientProfile, Params
from dataplane.protocol.jsonrpc import Message, encode, read
from dataplane.protocol.methods import NAMED_BY
from dataplane.protocol.mirrors import decode_header
from dataplane.protocol.profile import carried
from toolway.catalog.mirrors import Mirror

# Capabilities travel in the session id, which must fit the header limits of proxies (4 to 8 KB).
MAX_CAPABILITY_BYTES = 2048
MAX_INFO_CHARACTERS = 100

_Meta = dict[str, Raw] | None

_MODERN_HEADER, _MODERN_VERSION = revisions.MODERN.encode(), Raw(encode(revisions.MODERN))
_DECIDING = frozenset({"name", "arguments", "uri", "ref", "context", "requestState", "task", "_meta"})
_FOLDED = {key.casefold(): key for key in _DECIDING}


class Envelope(msgspec.Struct, gc=False):
    params: Params
    progress_token: Raw | None = None
    # The keys of `_meta` that a modern request must or may carry.
    version: Raw | None = None
    capabilities: Raw | None = None
    info: Raw | None = None
    log_level: Raw | None = None


def unwrap(message: Message) -> Envelope:
    params: Params = message.params or {}
    if not params.keys() <= _DECIDING:
        _refuse_respellings(params)
    if "_meta" not in params:
        return Envelope(params)
    meta = read(params.pop("_meta"), _Meta, "_meta") or {}
    envelope = Envelope(
        params,
        meta.pop("progressToken", None),
        meta.pop(revisions.VERSION_KEY, None),
        meta.pop(revisions.CAPABILITIES_KEY, None),
        meta.pop(revisions.CLIENT_INFO_KEY, None),
        meta.pop(revisions.LOG_LEVEL_KEY, None),
    )
    if meta:
        params["_meta"] = meta
    return envelope


def _refuse_respellings(keys: Iterable[str]) -> None:
    """Some backends match keys in any case, and would act on a `Name` that no policy has seen."""
    for key in keys:
        if key not in _DECIDING and key.casefold() in _FOLDED:
            raise RpcError(INVALID_PARAMS, f'"{key}" must be spelled "{_FOLDED[key.casefold()]}"')


def text_param(params: Params, key: str) -> str:
    if key not in params:
        raise RpcError(INVALID_PARAMS, f'"{key}" is missing from params')
    value: str = read(params[key], str, key)
    return value


def log_level_of(value: Any) -> str:
    level: str = read(value, str, "log level")
    if level not in revisions.LOG_LEVELS:
        raise RpcError(INVALID_PARAMS, f"The log level must be one of {', '.join(revisions.LOG_LEVELS)}")
    return level


def legacy_profile(params: Params) -> ClientProfile:
    """What an `initialize` request declares, with the revision that the gateway agrees to."""
    asked = text_param(params, "protocolVersion")
    revision = asked if asked in revisions.LEGACY else revisions.LATEST_LEGACY
    return _profile(revision, bytes(params.get("capabilities", b"{}")), bytes(params.get("clientInfo", b"")))


def modern_profile(method: str, envelope: Envelope, headers: Mapping[bytes, bytes]) -> ClientProfile:
    """What a modern request declares. Checks it in the order that decides which error a client gets."""
    if envelope.version is None or envelope.capabilities is None:
        key = revisions.VERSION_KEY if envelope.version is None else revisions.CAPABILITIES_KEY
        raise RpcError(INVALID_PARAMS, f'"{key}" is missing from params._meta')
    if headers.get(b"mcp-protocol-version") != _MODERN_HEADER or envelope.version != _MODERN_VERSION:
        revision = read(envelope.version, str, "protocol version")
        _check_header(headers, "MCP-Protocol-Version", revision)
        if revision != revisions.MODERN:
            data = {"supported": revisions.SUPPORTED, "requested": revision}
            raise RpcError(UNSUPPORTED_VERSION, "Unsupported protocol version", data)
    if headers.get(b"mcp-method") != method.encode():
        _check_header(headers, "Mcp-Method", method)
    if key := NAMED_BY.get(method, ""):
        _check_header(headers, "Mcp-Name", text_param(envelope.params, key))
    return _known_profile(revisions.MODERN, bytes(envelope.capabilities), bytes(envelope.info or b""))


def check_mirrors(mirrors: list[Mirror], arguments: Any, headers: Mapping[bytes, bytes]) -> None:
    """Hold a modern call's `Mcp-Param-*` headers to its arguments."""
    for mirror in mirrors:
        _check_header(headers, mirror.header, mirror.value(arguments))


def _check_header(headers: Mapping[bytes, bytes], name: str, expected: str | None) -> None:
    value = headers.get(name.lower().encode())
    try:
        found = None if value is None else decode_header(value.decode("ascii"))
    except ValueError:
        raise RpcError(HEADER_MISMATCH, f"The {name} header is not validly encoded") from None
    if found != expected:
        fault = "is missing" if found is None else "does not match the body"
        raise RpcError(HEADER_MISMATCH, f"The {name} header {fault}")


def _known_profile(revision: str, capabilities: bytes, info: bytes) -> ClientProfile:
    small = len(capabilities) + len(info) <= MAX_CAPABILITY_BYTES
    return (_cached_profile if small else _profile)(revision, capabilities, info)


def _profile(revision: str, capabilities: bytes, info: bytes) -> ClientProfile:
    declared = carried(read(capabilities, dict[str, Any], "client capabilities"))
    if len(encode(declared)) > MAX_CAPABILITY_BYTES:
        raise RpcError(INVALID_PARAMS, f"Client capabilities may take {MAX_CAPABILITY_BYTES} bytes at most")
    about = read(info, dict[str, Any] | None, "client info") if info else None
    brief = about and {key: str(about.get(key, ""))[:MAX_INFO_CHARACTERS] for key in ("name", "version")}
    return ClientProfile(revision, declared, brief or None)


_cached_profile = functools.lru_cache(maxsize=1024)(_profile)
