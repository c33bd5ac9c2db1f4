"""Servers often take a token as an argument or in a URL, so only a resource's editors are shown those."""

from typing import Any

import msgspec

from controlplane.api.auth import RpcCall
from controlplane.api.roles import EDITOR
from controlplane.state import secret_fields
from controlplane.state.version import State
from toolway.catalog import decode_catalog, encode_catalog
from toolway.net import url_secrets
from toolway.net.url_secrets import HIDDEN
from toolway.v1.admin_pb2 import ListChangesResponse
from toolway.v1.backend_pb2 import Backend
from toolway.v1.oversight_pb2 import Guard


def resource(stored: Any, state: State, call: RpcCall) -> Any:
    shown = secret_fields.redacted(stored, state)
    if _edits(call, shown):
        return shown
    if isinstance(shown, Backend):
        shown.command[1:] = [HIDDEN for _ in shown.command[1:]]
        shown.urls[:] = map(_url, stored.urls)
        if "://" in shown.openapi:
            shown.openapi = _url(shown.openapi)
    elif isinstance(shown, Guard):
        shown.url = _url(shown.url)
    return shown


def changes(answer: ListChangesResponse, backend: Backend, call: RpcCall) -> ListChangesResponse:
    urls = () if _edits(call, backend) else secret_fields.urls_of(backend)
    for change in answer.changes if url_secrets.tokens_in(urls) else ():
        for definition in change.definitions:
            definition.diff = url_secrets.without_tokens(definition.diff, urls)
    return answer


def catalog(encoded: bytes, backend: Backend, call: RpcCall) -> bytes:
    """The plans of REST tools may hold a URL too, and only a worker has use for them."""
    if not encoded or _edits(call, backend) or not url_secrets.tokens_in(secret_fields.urls_of(backend)):
        return encoded
    whole = decode_catalog(encoded)
    whole.urls = [*map(_url, whole.urls)]
    whole.tools = [msgspec.structs.replace(tool, plan=b"") for tool in whole.tools]
    return encode_catalog(whole)


def _edits(call: RpcCall, stored: Any) -> bool:
    return stored.name in call.roles.scope(EDITOR)


def _url(url: str) -> str:
    return url_secrets.shown(url) + (f"?{HIDDEN}" if "?" in url else "")
