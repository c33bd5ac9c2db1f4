"""Counts a call against the rate and concurrency limits that cover it."""

from dataplane.pipeline.invocation import Invocation, Route, Step


def choose(route: Route) -> Step | None:
    if not (route.backend.counted and route.config.snapshot.limits):
        return None
    tool, admit = route.tool, route.config.limits.admit

    def count(invocation: Invocation) -> None:
        if release := admit(invocation.call.view.caller, tool):
            invocation.cleanups += (release,)

    return count
