"""Counts a call against the rate and concurrency limits that cover it."""

import asyncio
from collections.abc import Awaitable

from dataplane.pipeline.invocation import Invocation, Route, Step
from dataplane.routing.rate_limits import PartSpent

# Calls that came earlier may spend what was borrowed. A call that loses this often is refused.
MAX_BORROWINGS = 64


def choose(route: Route) -> Step | None:
    if not (route.backend.counted and route.config.snapshot.limits):
        return None
    tool, admit = route.tool, route.config.limits.admit

    def count(invocation: Invocation) -> None:
        if release := admit(invocation.call.view.caller, tool):
            invocation.cleanups += (release,)

    def count_or_borrow(invocation: Invocation) -> Awaitable[None] | None:
        try:
            count(invocation)
        except PartSpent as spent:
            return count_after(spent.borrowing, invocation)
        return None

    async def count_after(borrowing: list[asyncio.Task[None]], invocation: Invocation) -> None:
        for _ in range(MAX_BORROWINGS):
            await asyncio.wait(borrowing)
            try:
                return count(invocation)
            except PartSpent as spent:
                borrowing = spent.borrowing
        return count(invocation)

    return count_or_borrow
