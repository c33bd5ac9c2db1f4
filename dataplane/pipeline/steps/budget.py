"""The result budget: a result that is over it is held, and the model gets an outline in its place."""

from collections.abc import Awaitable

from dataplane.held import replies
from dataplane.held.store import ResultStore
from dataplane.pipeline.abridging import abridge
from dataplane.pipeline.invocation import Invocation, Route, Step
from dataplane.protocol.results import Result, fit, shape_of
from dataplane.protocol.revisions import LATEST_LEGACY

# About 8,000 tokens, which common clients pass to the model uncut. A backend's `max_result` replaces it.
DEFAULT_BUDGET_BYTES = 32_000

_NO_ROOM = (
    "The call ran, but its result is too large to hold in this caller's share of memory, "
    "so what is not shown here is lost. Ask for less at a time."
)


def choose(store: ResultStore, route: Route) -> Step | None:
    if not route.backend.budgeted:
        return None
    budget = (route.mount and route.mount.config.max_result) or DEFAULT_BUDGET_BYTES

    def hold_if_large(invocation: Invocation) -> Awaitable[None] | None:
        if len(invocation.result.body) > budget and _is_for_a_model(invocation, route):
            return _hold(budget, invocation, store)
        return None

    return hold_if_large


def _is_for_a_model(invocation: Invocation, route: Route) -> bool:
    """A script gets whole results, and so does a direct call unless the endpoint says otherwise."""
    call = invocation.call
    if route.mount and (call.script or (invocation.direct and call.view.endpoint.results != "held")):
        return False
    return call.view.holds_results()


async def _hold(budget: int, invocation: Invocation, store: ResultStore) -> None:
    result, call = invocation.result, invocation.call
    view = call.view
    if result.rename:
        # What is held has the URIs that the client knows, whichever worker reads it later.
        shape = result.shape or shape_of(result.body)
        result = Result(
            fit(result.json, shape, call.method, LATEST_LEGACY, result.rename), notes=result.notes
        )
    repeatable = not call.script.has_written if call.script else invocation.tool.read_only
    number, held_id = store.new_id(view, repeatable=repeatable)
    ways = replies.Ways(has_scripts=not view.mount and view.rights.may_use_built_in("run_code"))
    outcome = await abridge(view.caller.subject, result, budget, held_id, ways)
    if outcome and not await store.put(call, number, result.body, outcome[1], budget):
        outcome = await abridge(view.caller.subject, result.noted(_NO_ROOM), budget, None, ways)
    if outcome:
        invocation.result = outcome[0]
