"""Guards inspect a call's arguments before any other step, and its result before any other step does."""

from collections.abc import Awaitable
from functools import partial

from dataplane.errors import BackendError, RpcError
from dataplane.guards.inspection import BLOCKED_DEFINITION, Blocked, Inspection, Withheld
from dataplane.guards.rule import ARGUMENTS
from dataplane.guards.selection import Guards
from dataplane.pipeline.invocation import Invocation, Route, Step
from toolway.policy.patterns import Target


def _guards_of(route: Route) -> Guards:
    """`connect` reaches no backend, and the codes and links that it passes must stay whole."""
    if route.mount is None or route.tool.connects:
        return Guards()
    return route.config.guards.on(Target.of(route.tool))


def on_arguments(route: Route) -> Step | None:
    tool = route.tool
    if route.mount is None:
        return _for_the_audit_log(route)
    if not (all_guards := _guards_of(route)):
        return None
    may_be_blocked = all_guards.shown(tool) is None
    reads_arguments = any(ARGUMENTS in rule.inspects for rule in all_guards.rules)

    def inspect(invocation: Invocation) -> Awaitable[None] | None:
        caller = invocation.call.view.caller
        guards = all_guards.of(caller)
        if may_be_blocked and guards.shown(tool) is None:
            raise Blocked(BLOCKED_DEFINITION)
        inspection = invocation.record.inspection = guards.inspection(caller, tool.listed)
        if inspection is None or not reads_arguments:
            return None
        if inspection.surely_passes(ARGUMENTS, json := bytes(invocation.raw or b"{}")):
            return None
        return inspect_closely(invocation, inspection, json)

    async def inspect_closely(invocation: Invocation, inspection: Inspection, json: bytes) -> None:
        if (inspected := await inspection.arguments(json)) is not json:
            invocation.raw, invocation.replaced = inspected, True

    return inspect


def _for_the_audit_log(route: Route) -> Step | None:
    """A script or a search reaches no backend itself, but its text may hold what guards look for."""
    guards = route.config.guards.by_owners()

    def conceal(invocation: Invocation) -> None:
        record, caller = invocation.record, invocation.call.view.caller
        # `call_tool` shares its record with the call that it passes on, which has guards of its own.
        if record.inspection is None and record.mount is None:
            record.inspection = guards.of(caller).inspection(caller, route.tool.listed)

    def conceal_at_the_end(invocation: Invocation) -> None:
        invocation.cleanups += (partial(conceal, invocation),)

    return conceal_at_the_end if guards else None


def around_backend(route: Route) -> Step:
    """The step that calls the backend. It is one with the guards' own, which must also see its errors."""
    call = route.backend.call

    async def call_and_inspect(invocation: Invocation) -> None:
        if (inspection := invocation.record.inspection) is None:
            return await call(invocation)
        if "inputResponses" in invocation.call.params:
            invocation.call.params = await inspection.answers(invocation.call.params)
        try:
            try:
                await call(invocation)
            except (RpcError, BackendError) as error:
                raise await inspection.error(error) from None
            result = await inspection.result(invocation.result)
        except Blocked as blocked:
            raise Withheld(blocked) from None
        for note in inspection.notes:
            result = result.noted(note)
        invocation.result = result
        return None

    return call_and_inspect if _guards_of(route) else call
