"""Chooses each tool's steps, and runs a call through them."""

from collections.abc import Callable, Sequence

from dataplane.backends.mount import Mount
from dataplane.pipeline.invocation import Backend, Invocation, Route, StepChooser
from dataplane.routing.config import Config
from toolway.caching import remember
from toolway.catalog import Tool

# Bounds the routes that are kept for one config. One that was dropped is chosen again.
MAX_ROUTES = 16_384


class Pipeline:
    def __init__(self, steps: Sequence[StepChooser], backend_of: Callable[[Mount, Tool], Backend]) -> None:
        self._steps, self._backend_of = steps, backend_of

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

    def _route(self, config: Config, tool: Tool, built_in: Backend | None) -> Route:
        if built_in:
            route = Route(tool, config, built_in, None)
        else:
            mount = config.mounts[tool.backend]
            route = Route(tool, config, self._backend_of(mount, tool), mount)
        route.steps = tuple(step for choose in self._steps if (step := choose(route)))
        return route
