"""Resources. Their lists are never stored, so each is asked of the backends that have any."""

import asyncio
import base64
from collections.abc import Coroutine
from typing import Any

from msgspec import Raw

from dataplane.backends.mount import Mount
from dataplane.background import spawn
from dataplane.builtins.held_reader import HeldReader
from dataplane.calls.call import Call
from dataplane.errors import BACKEND_FAULTS, INVALID_PARAMS, METHOD_NOT_FOUND, RESOURCE_NOT_FOUND, RpcError
from dataplane.held.replies import FILE_URI
from dataplane.peers.frames import ReadHeld
from dataplane.pipeline.admission import admit
from dataplane.pipeline.forwarding import forward
from dataplane.pipeline.isolation import Isolation
from dataplane.protocol.envelope import text_param
from dataplane.protocol.jsonrpc import encode, read
from dataplane.protocol.profile import APPS, declares
from dataplane.protocol.results import Result, rename_field
from dataplane.routing.apps import app_resource
from toolway.catalog.definitions import repaired_resource
from toolway.policy import Decision, Rights
from toolway.policy.patterns import RESOURCE, Target

# A merged list waits this long for a backend, and then names it as missing in its `_meta`.
MERGE_SECONDS = 3
UNAVAILABLE_KEY = "dev.toolway/unavailable"
# By method: the field of the result that holds the list, and the field of each item that holds its URI.
_LISTS = {
    "resources/list": ("resources", "uri"),
    "resources/templates/list": ("resourceTemplates", "uriTemplate"),
}

_Page = dict[str, Any] | None


def _not_found(uri: str) -> RpcError:
    return RpcError(RESOURCE_NOT_FOUND, "Resource not found", {"uri": uri})


class Resources:
    def __init__(self, isolation: Isolation, held: HeldReader) -> None:
        self._isolation, self._held = isolation, held

    async def read_resource(self, call: Call) -> Result:
        asked = text_param(call.params, "uri")
        if file := FILE_URI.fullmatch(asked):
            call.record.name = "read_result"
            return await self._held.read(call.view, ReadHeld(file["id"], file=int(file["place"])))
        mount, uri = admit_resource(call, asked)
        try:
            return _without_denied(
                call, mount, await forward(self._isolation, call, mount, call.params | {"uri": uri})
            )
        except RpcError as error:
            # In the gateway's words, so that a missing resource cannot be told from a hidden one.
            if error.code in (RESOURCE_NOT_FOUND, INVALID_PARAMS) and "requestState" not in call.params:
                raise _not_found(asked) from None
            raise

    async def list_resources(self, call: Call) -> Result:
        """Lists resources or templates. The cursor holds that of each backend which has more."""
        field, _ = _LISTS[call.method]
        mounts = call.view.offering("resources")
        cursors = _cursors(call)
        if cursors is not None:
            mounts = [mount for mount in mounts if mount.name in cursors]
        merged = call.view.mount is None
        if merged and mounts:
            # Settled first, since the request must not move to another worker once a backend has it.
            await self._isolation.session_of(call)
        asks = [self._page(call, mount, (cursors or {}).get(mount.name), merged) for mount in mounts]
        pages = (
            await _in_time(asks, lasting=call.session is not None) if merged else [await ask for ask in asks]
        )
        result: dict[str, Any] = (pages[0] or {}).copy() if pages and not merged else {}
        result[field] = [item for page in pages if page for item in page[field]]
        named = list(zip((mount.name for mount in mounts), pages, strict=True))
        result.pop("nextCursor", None)
        if more := {
            name: page["nextCursor"] for name, page in named if page and page.get("nextCursor") is not None
        }:
            result["nextCursor"] = base64.urlsafe_b64encode(encode(more)).decode()
        if missing := [name for name, page in named if page is None]:
            result["_meta"] = {UNAVAILABLE_KEY: missing}
        return Result(encode(result))

    async def _page(self, call: Call, mount: Mount, cursor: str | None, merged: bool) -> _Page:
        """One backend's page, filtered and renamed. In a merged list, None if the backend fails."""
        field, key = _LISTS[call.method]
        params = {name: value for name, value in call.params.items() if name != "cursor"}
        try:
            asked = params if cursor is None else params | {"cursor": cursor}
            result = (await forward(self._isolation, call, mount, asked)).json
            page: dict[str, Any] = read(result, dict[str, Any], "result from the backend")
            items = read(page.get(field, []), list[dict[str, Any]], "result from the backend")
        except BACKEND_FAULTS as fault:
            if isinstance(fault, RpcError) and fault.code == METHOD_NOT_FOUND:
                return {field: []}
            if merged:
                return None
            raise
        sees = call.view.rights.sees_resource
        page[field] = [
            repaired_resource(item, item[key])
            for item in items
            if isinstance(item.get(key), str) and sees(mount.name, item[key])
        ]
        for item in page[field]:
            rename_field(item, key, call.view.renamer(mount))
        return page


def admit_resource(call: Call, uri: str) -> tuple[Mount, str]:
    """A resource that the caller may read, as its backend and its own URI there."""
    found = call.view.resource(uri)
    if found is None and declares(call.client, APPS):
        found = app_resource(call.view, uri)
    if found is None:
        call.record.name = uri
        call.record.not_found(call.view.hiding_resource(uri))
        raise _not_found(uri)
    mount, own = found

    def decide(rights: Rights) -> Decision:
        return rights.decide_resource(mount.name, own)

    call.record.aim_at(Target(RESOURCE, mount.name, own))
    admit(call, call.record, mount, decide(call.view.rights), decide)
    return found


def _without_denied(call: Call, mount: Mount, result: Result) -> Result:
    """Reading a folder may give what is in it, each under its own URI."""
    whole = read(result.json, dict[str, Raw], "result from the backend")
    contents = read(whole.get("contents", []), list[dict[str, Raw]], "result from the backend")

    def is_denied(part: dict[str, Raw]) -> bool:
        uri = read(part.get("uri", ""), str, "result from the backend")
        decision = call.view.rights.decide_resource(mount.name, uri)
        return bool(decision.policy) and not decision.allowed

    kept = [part for part in contents if not is_denied(part)]
    return result if len(kept) == len(contents) else result.replaced(encode(whole | {"contents": kept}))


async def _in_time(asks: list[Coroutine[Any, Any, _Page]], *, lasting: bool) -> list[_Page]:
    """In a session that lasts, a late request goes on: cancelling it would end a child that is starting."""
    tasks = list(map(spawn, asks))
    try:
        if tasks:
            await asyncio.wait(tasks, timeout=MERGE_SECONDS)
        return [task.result() if task.done() else None for task in tasks]
    finally:
        for task in () if lasting else tasks:
            task.cancel()


def _cursors(call: Call) -> dict[str, str] | None:
    cursor = read(call.params.get("cursor"), str | None, "cursor")
    try:
        return None if cursor is None else read(base64.urlsafe_b64decode(cursor), dict[str, str], "cursor")
    except ValueError:
        raise RpcError(INVALID_PARAMS, "The cursor is not valid") from None
