"""Notices clients that hang up before their response is complete."""

import asyncio
from collections.abc import Callable

from dataplane.background import spawn
from dataplane.http.asgi import Response

# Listening for a disconnect takes a task, which costs more than most calls. So only requests that
# are still open at the next tick get one, and a disconnect is noticed this late at most.
TICK_SECONDS = 0.05


class Disconnects:
    def __init__(self) -> None:
        self._young: dict[Response, Callable[[], object]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, response: Response, on_disconnect: Callable[[], object]) -> None:
        self._young[response] = on_disconnect
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(TICK_SECONDS, self._tick)

    def forget(self, response: Response) -> None:
        self._young.pop(response, None)

    def _tick(self) -> None:
        young, self._young, self._timer = self._young, {}, None
        for response, on_disconnect in young.items():
            spawn(_wait(response, on_disconnect))


async def _wait(response: Response, on_disconnect: Callable[[], object]) -> None:
    if await response.abandoned():
        on_disconnect()
