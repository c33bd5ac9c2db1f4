"""A wake-up for any number of tasks."""

import asyncio
from collections.abc import Callable

import anyio


class Signal:
    def __init__(self) -> None:
        self._next = asyncio.Event()

    def fire(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    def next(self) -> asyncio.Event:
        """Set by the next `fire`. Take it before looking at the state, and no change is missed."""
        return self._next

    async def until(self, holds: Callable[[], object], timeout: float | None = None) -> bool:
        with anyio.move_on_after(timeout):
            while not holds():
                await self._next.wait()
        return bool(holds())
