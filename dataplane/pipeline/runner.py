"""Chooses each tool's steps, and runs a call through them."""

from collections.abc import Awaitable, Callable, Sequence

from dataplane.backends.mount import Mount
from dataplane.pipeline.invocation import Backend, Invocation, Route, StepChooser
from dataplane.protocol.results import Result
from dataplane.routing.config import Config
from toolway.caching import remember
from toolway.catalog import Tool

# Bounds the routes that are kept for one config. One that was dropped is chosen again.
MAX_ROUTES = 16_384


class _TaskOutcome(Backend):
    """Stands for the backend of a call that has been sent already."""

    def __init__(self, outcome: Awaitable[Result]) -> None:
        self._outcome = outcome

    async def call(self, invocation: Invocation) -> None:
        invocation.result = await self._outcome


class Pipeline:
    """`result_steps` are those of `steps` that work on a result, from the backend's own step on."""

    def __init__(
        self,
        steps: Sequence[StepChooser],
        result_steps: Sequence[StepChooser],
        backend_of: Callable[[Mount, Tool], Backend],
    ) -> None:
        self._steps, self._result_steps, self._backend_of = steps, result_steps, backend_of

    async def run(self, invocation: Invocation, built_in: Backend | None = None) -> None:
        """Every route to a tool ends here, once the caller is known to see the tool."""
        tool, config = invocation.tool, invocation.call.view.config
        invocation.record.name = tool.listed
        route: Route | None = config.routes.get(tool.listed)
        # Users' own catalogs may each hold another tool of the same name.
        if route is None or route.tool is not tool:
            route = remember(config.routes, tool.listed, self._route(config, tool, built_in), MAX_ROUTES)
        try:
            for step in route.steps:
                if pending := step(invocation):
                    await pending
        finally:
            for cleanup in invocation.cleanups:
                cleanup()

    async def finish(self, invocation: Invocation, outcome: Awaitable[Result]) -> None:
        """Take the result of a call that ran as a task through the steps that the call itself left out."""
        tool, config = invocation.tool, invocation.call.view.config
        invocation.record.name, mount = tool.listed, config.mounts[tool.backend]
        route = Route(tool, config, _TaskOutcome(outcome), mount)
        for choose in self._result_steps:
            if (step := choose(route)) and (pending := step(invocation)):
                await pending

    def _route(self, config: Config, tool: Tool, built_in: Backend | None) -> Route:
        if built_in:
            route = Route(tool, config, built_in, None)
        else:
            mount = config.mounts[tool.backend]
            route = Route(tool, config, self._backend_of(mount, tool), mount)
        route.steps = tuple(step for choose in self._steps if (step := choose(route)))
        return route
