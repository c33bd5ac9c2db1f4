"""The call path: what happens to a tool call, in order."""

from msgspec import Raw

from dataplane.backends.mount import Mount, Prepared
from dataplane.calls.call import Call
from dataplane.errors import Refused
from dataplane.gateway import Gateway
from dataplane.pipeline.admission import admit, pass_unknown_mirrors
from dataplane.pipeline.isolation import handle_for
from dataplane.pipeline.relay import relay
from dataplane.protocol.envelope import check_mirrors
from dataplane.protocol.jsonrpc import Json
from dataplane.protocol.results import text_result
from dataplane.routing.user_catalogs import load_personal
from toolway.catalog import Tool
from toolway.policy import Decision, Rights


async def find_tool(call: Call, name: str) -> Tool | None:
    """For a name that `View.tool` does not know: it may be in a catalog of the caller's own."""
    await load_personal(call.view)
    return call.view.tool(name)


async def invoke(gateway: Gateway, call: Call, tool: Tool, raw: Raw | bytes | None, *, direct: bool) -> Json:
    """Every route to a tool ends here. `direct` says that the request itself named the tool."""
    view = call.view
    mount = view.config.mounts[tool.backend]
    prepared = mount.prepared(tool)
    call.name = tool.listed

    # 1. Canonical arguments, so that a condition sees exactly what the backend will get.
    untouched = prepared.arguments.passes_raw and not (prepared.mirrors or tool.connects)
    arguments = (
        None if untouched and not view.rights.needs_arguments(tool) else prepared.arguments.canonical(raw)
    )
    if not tool.connects:
        call.arguments = raw if arguments is None else arguments
    if direct and call.modern and not mount.rest:
        check_mirrors(prepared.mirrors, arguments, call.request.headers)
        pass_unknown_mirrors(call, prepared.mirrors)

    # 2. Policy.
    admit(call, mount, lambda rights: rights.decide(tool, arguments))
    if arguments is None:
        call.permit = lambda rights: _decide_again(rights, prepared, raw)
    if tool.connects:
        return await _connect(gateway, call, mount, arguments or {})

    # 3. The backend session. It may be another worker's, so nothing is counted before this.
    handle = None if mount.rest else await handle_for(gateway, call, mount.upstream)

    # 4. Rate limits, and then the backend, which has a queue and timeouts of its own.
    try:
        release = view.config.limits.admit(call.caller, tool)
    except BaseException:
        if handle and not handle.lasting:
            await handle.end()
        raise
    try:
        if handle:
            params = call.params | {"name": tool.source}
            params.pop("task", None)
            params["arguments"] = arguments if arguments is not None else Raw(raw) if raw else {}
            return await relay(call, mount, handle, params, tool)
        assert mount.rest and arguments is not None
        async with mount.upstream.concurrency:
            return call.fit(await mount.rest.call(tool, arguments, call))
    finally:
        if release:
            release()


def _decide_again(rights: Rights, prepared: Prepared, raw: Raw | bytes | None) -> Decision:
    """A policy that arrives during the call may read arguments that none did before."""
    tool = prepared.tool
    try:
        return rights.decide(
            tool, prepared.arguments.canonical(raw) if rights.needs_arguments(tool) else None
        )
    except Refused as refusal:
        return Decision(False, "", str(refusal))


async def _connect(gateway: Gateway, call: Call, mount: Mount, arguments: dict[str, object]) -> Json:
    _, text = await gateway.credentials.connect(mount.config, call.caller, arguments)
    if mount.personal.pop(call.caller.subject, None):
        await load_personal(call.view)
        gateway.review_soon()
    return call.fit(text_result(text))
