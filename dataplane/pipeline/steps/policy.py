"""Asks the caller's policies whether the call may run, now and whenever the config changes under it."""

from functools import partial
from typing import Any

from dataplane.errors import Refused
from dataplane.pipeline.admission import admit
from dataplane.pipeline.invocation import Invocation, Route, Step
from dataplane.protocol.jsonrpc import Json
from toolway.policy import Decision, Rights


def choose(route: Route) -> Step | None:
    tool, mount = route.tool, route.mount
    if mount is None:
        # A built-in tool shows and calls only what its caller may use.
        return None

    def decide(raw: Json | None, arguments: dict[str, Any] | None, rights: Rights) -> Decision:
        # A policy that arrives during the call may read arguments that none did before.
        if arguments is None and rights.needs_arguments(tool):
            try:
                arguments = mount.prepared(tool).arguments.canonical(raw)
            except Refused as refusal:
                return Decision(False, "", str(refusal))
        return rights.decide(tool, arguments)

    def check_policy(invocation: Invocation) -> None:
        call, arguments = invocation.call, invocation.arguments
        decision = call.view.rights.decide(tool, arguments)
        admit(call, invocation.record, mount, decision, partial(decide, invocation.raw, arguments))

    return check_policy
