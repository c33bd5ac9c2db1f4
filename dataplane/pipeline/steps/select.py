"""Applies the call's `select`, or else the tool's default one, to the result."""

from collections.abc import Awaitable

from dataplane.pipeline.invocation import Invocation, Route, Step
from dataplane.pipeline.selecting import select_for


def choose(route: Route) -> Step | None:
    if not route.mount:
        return None
    return _keep_selected_or_default if route.tool.select else _keep_selected


def _keep_selected_or_default(invocation: Invocation) -> Awaitable[None] | None:
    # The default spares a model's context, which a script's results never enter.
    if not (invocation.select or invocation.call.script):
        invocation.select = invocation.tool.select
    return _keep_selected(invocation)


def _keep_selected(invocation: Invocation) -> Awaitable[None] | None:
    return _select_from(invocation, invocation.select) if invocation.select else None


async def _select_from(invocation: Invocation, expression: str) -> None:
    invocation.result = await select_for(invocation.call.view.caller.subject, invocation.result, expression)
