"""Shares the threads that search among callers, so that one who sends many searches delays only their own."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")

# More than a machine has cores, since a search may wait for Milvus or an embedding endpoint.
THREADS = 16
# One caller's searches take at most this many threads. The others wait in that caller's own line.
THREADS_PER_CALLER = 3
# Bounds the memory of the requests that one caller keeps waiting.
MAX_WAITING = 256
# A worker waits 5 s. A search is refused before that, or the worker would take the service for unreachable.
WAIT_SECONDS = 3.0


class OverShare(Exception):
    """The caller has too many searches under way."""


@dataclass(slots=True)
class _Line:
    threads: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(THREADS_PER_CALLER))
    # The searches that run or wait.
    size: int = 0


class Turns:
    def __init__(self, wait_seconds: float = WAIT_SECONDS) -> None:
        self._wait_seconds = wait_seconds
        self._threads = ThreadPoolExecutor(THREADS, "search")
        self._lines: dict[str, _Line] = {}

    async def run(self, caller: str, work: Callable[[], T]) -> T:
        """Raises OverShare if the caller's own searches keep this one waiting for too long."""
        line = self._lines.setdefault(caller, _Line())
        if line.size >= THREADS_PER_CALLER + MAX_WAITING:
            raise OverShare
        line.size += 1
        try:
            async with asyncio.timeout(self._wait_seconds):
                await line.threads.acquire()
        except BaseException as error:
            self._leave(caller)
            if isinstance(error, TimeoutError):
                raise OverShare from None
            raise

        def finished(_: object) -> None:
            line.threads.release()
            self._leave(caller)

        # A thread cannot be stopped, so it counts as the caller's until it ends, even if the caller leaves.
        running = asyncio.get_running_loop().run_in_executor(self._threads, work)
        running.add_done_callback(finished)
        return await asyncio.shield(running)

    def _leave(self, caller: str) -> None:
        self._lines[caller].size -= 1
        if not self._lines[caller].size:
            del self._lines[caller]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
