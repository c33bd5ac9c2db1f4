"""Checks a call's arguments and makes them canonical, unless they can go to an MCP server as they came."""

from dataplane.pipeline.invocation import Invocation, Route, Step
from dataplane.protocol.envelope import check_mirrors


def choose(route: Route) -> Step | None:
    if route.mount is None:
        # A built-in tool reads its own arguments.
        return None
    tool = route.tool
    prepared = route.mount.prepared(tool)
    canonical, mirrors = prepared.arguments.canonical, prepared.mirrors
    may_stay_encoded = prepared.arguments.passes_raw and not (mirrors or tool.connects)

    def check_arguments(invocation: Invocation) -> None:
        call, raw = invocation.call, invocation.raw
        if may_stay_encoded and not call.view.rights.needs_arguments(tool):
            invocation.record.arguments = raw
            return
        arguments = invocation.arguments = canonical(raw)
        # The code that connects an account is a secret.
        if not tool.connects:
            invocation.record.arguments = arguments
        if mirrors and invocation.direct and call.modern:
            check_mirrors(mirrors, arguments, call.request.headers)

    return check_arguments
