"""Calls a tool of an MCP server: in which backend session, as a task or not, and with apps or without."""

from functools import partial

from msgspec import Raw

from dataplane.backends.mcp.handle import SessionHandle
from dataplane.backends.mount import Mount
from dataplane.calls.exchange import CallExchange, exchange_with
from dataplane.errors import BackendError, RpcError
from dataplane.pipeline.invocation import Backend, Invocation
from dataplane.pipeline.isolation import Isolation, release
from dataplane.pipeline.relay import relay
from dataplane.pipeline.tasks import TaskStarted
from dataplane.protocol.exchange import ClientProfile, Params
from dataplane.protocol.profile import (
    APPS,
    TASK_RUNNER,
    TASKS,
    declares,
    extensions_in,
    with_extension,
    without_extension,
)
from dataplane.protocol.results import Result
from dataplane.protocol.revisions import MODERN
from dataplane.protocol.tasks import needs_tasks, takes_task
from dataplane.routing.apps import can_show, told_to

_MIRROR = b"mcp-param-"
_RESTARTED = (
    "The user's account at this backend has changed, which ended its session. "
    "Whatever calls had left in that session is lost."
)
_NO_MODERN_ERA = (
    f"The backend runs this tool only as a task of MCP {MODERN}, which the gateway does not speak with it. "
    f"An admin can set the backend's `revision` to {MODERN}"
)


class McpTool(Backend):
    def __init__(self, mount: Mount, isolation: Isolation) -> None:
        self._mount, self._isolation = mount, isolation

    async def locate(self, invocation: Invocation) -> None:
        call, upstream = invocation.call, self._mount.upstream
        handle = _use(invocation, await self._isolation.handle_for(call, upstream))
        if invocation.tool.view and _promises_views(handle) and not _shows_view(invocation):
            # A legacy session declares its capabilities once, so this call needs a session of its own.
            _use(
                invocation, upstream.passing_handle(call.view.caller, without_extension(handle.client, APPS))
            )

    async def call(self, invocation: Invocation) -> None:
        assert invocation.handle
        call, tool, arguments, raw = invocation.call, invocation.tool, invocation.arguments, invocation.raw
        exchange = exchange_with(self._mount, call, invocation.record)
        if invocation.has_mirrors and (headers := self._unknown_mirrors(invocation)):
            exchange.headers = {**exchange.headers, **headers}
        params = call.params | {"name": tool.source}
        params.pop("task", None)
        raw = invocation.large.json if invocation.large else raw
        params["arguments"] = arguments if arguments is not None else Raw(raw) if raw else {}
        if "extensions" in exchange.client.capabilities:
            exchange.client = _for_this_call(exchange.client, invocation)
        wants_task = not call.script and takes_task(call.client, call.params)
        if wants_task or tool.task_support == "required":
            await self._ask_for_task(invocation, exchange, params)
        try:
            try:
                invocation.result = await relay(exchange, invocation.handle, call.method, params, tool)
            except RpcError as refusal:
                if not needs_tasks(refusal):
                    raise
                invocation.result = await self._again_with_tasks(invocation, exchange, params)
        except TaskStarted as started:
            # A task can be read later only through a backend session that lasts.
            if wants_task and started.task.handle.lasting:
                started.invocation = invocation
                raise
            invocation.result = await started.follow()
        # A script may pass over a note, so this one waits for a call whose result the model reads.
        if (session := call.session) and self._mount.name in session.restarted and not call.script:
            session.restarted = tuple(name for name in session.restarted if name != self._mount.name)
            invocation.result = invocation.result.noted(_RESTARTED)

    async def _ask_for_task(self, invocation: Invocation, exchange: CallExchange, params: Params) -> None:
        """Asks in both forms, of which the connection keeps that of its own era."""
        call, mount = invocation.call, self._mount
        exchange.client = with_extension(exchange.client, TASKS)
        if invocation.tool.task_support:
            params["task"] = (
                call.params["task"] if takes_task(call.client, call.params) and not call.modern else {}
            )
        elif not call.modern and offers_extension(mount):
            # A server that speaks both eras has the extension only in the modern one.
            invocation.handle = await self._isolation.modern_handle(call, mount) or invocation.handle

    async def _again_with_tasks(
        self, invocation: Invocation, exchange: CallExchange, params: Params
    ) -> Result:
        """The backend runs the tool only as a task of the extension, and refused the call before it ran."""
        assert invocation.handle
        call, upstream, handle = invocation.call, self._mount.upstream, invocation.handle
        exchange.client = with_extension(exchange.client, TASKS)
        if not handle.session.is_modern:
            if stateless := await self._isolation.modern_handle(call, self._mount):
                handle = stateless
            # A shared child must not be started twice.
            elif upstream.isolation != "shared":
                handle = _use(invocation, upstream.passing_handle(call.view.caller, TASK_RUNNER))
        try:
            return await relay(exchange, handle, call.method, params, invocation.tool)
        except RpcError as refusal:
            if needs_tasks(refusal):
                raise BackendError(_NO_MODERN_ERA, sent=False) from None
            raise

    def _unknown_mirrors(self, invocation: Invocation) -> dict[str, str]:
        """`Mcp-Param-*` headers that the tool's schema does not explain go on to the backend as they are."""
        found = {}
        for key, value in invocation.call.request.headers.items():
            if key.startswith(_MIRROR) and value.isascii():
                name, known = key.decode("latin-1"), self._mount.prepared(invocation.tool).mirrors
                if not any(mirror.header.lower() == name for mirror in known):
                    found[name] = value.decode()
        return found


def _use(invocation: Invocation, handle: SessionHandle) -> SessionHandle:
    invocation.handle = handle
    if not handle.lasting:
        invocation.cleanups += (partial(release, handle),)
    return handle


def _promises_views(handle: SessionHandle) -> bool:
    return declares(handle.client, APPS) and not handle.session.is_modern


def _shows_view(invocation: Invocation) -> bool:
    """Whether a host could show a view for this call. One that names no view is its app's own, if direct."""
    return invocation.direct and (not invocation.tool.view or can_show(invocation.call.view, invocation.tool))


def _for_this_call(client: ClientProfile, invocation: Invocation) -> ClientProfile:
    """The backend is offered tasks only by `_ask_for_task`, and apps only where the view can appear."""
    client = without_extension(client, TASKS)
    if _shows_view(invocation):
        return told_to(invocation.tool.backend, invocation.call.view, client)
    return without_extension(client, APPS)


def offers_extension(mount: Mount) -> bool:
    """Whether the backend declared the tasks extension, under which any of its tools may become a task."""
    return mount.catalog is not None and TASKS in extensions_in(mount.catalog.capabilities)
