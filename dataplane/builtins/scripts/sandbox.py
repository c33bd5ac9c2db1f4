"""The child processes in which scripts run. Only a worker's first script imports this module."""

import asyncio
import contextlib
import io
import math
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

import pydantic_monty as monty

from dataplane.builtins.scripts.ending import Ending
from dataplane.errors import Overloaded

# The time for which a script may compute. Waiting for a tool does not count.
MAX_COMPUTE_SECONDS = 10
# Enough to poll a job, and short enough that sleeping scripts do not keep the processes from others.
MAX_SLEEP_SECONDS = 60
# The memory of one script.
MAX_MEMORY_BYTES = 256 * 1024 * 1024
# What a script prints is collected in the worker's own memory.
MAX_PRINTED_CHARACTERS = 4_000_000
# Each time that a script turns to the worker costs the worker CPU. A call takes up to three turns.
MAX_TURNS = 10_000
# Scripts that run at once on one worker, and how many of them may be one caller's. More wait in line.
MAX_SCRIPTS = 16
MAX_SCRIPTS_PER_CALLER = 4
# A script that has waited this long for its turn is refused.
MAX_WAIT_SECONDS = 30

_LIMITS: monty.ResourceLimits = {
    "max_feed_duration_secs": MAX_COMPUTE_SECONDS,
    "max_total_sleep_secs": MAX_SLEEP_SECONDS,
    "max_memory": MAX_MEMORY_BYTES,
    "max_suspensions": MAX_TURNS,
}
# By default the sandbox would shorten a long sleep without saying so.
_OS_POLICY: monty.OSPolicy = {"sleep_system_max": math.inf}


class Sandbox:
    def __init__(self) -> None:
        self._pool: asyncio.Future[monty.AsyncMonty] | None = None
        self._places = asyncio.Semaphore(MAX_SCRIPTS)
        self._places_of: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, subject: str, code: str, functions: Iterable[Callable[..., Any]]) -> Ending:
        """Run a script in a new interpreter, where it can call `functions`. Cancelling kills its process."""
        by_name = {function.__name__: function for function in functions}
        printed, ending = io.StringIO(), Ending()

        def collect(stream: str, text: str) -> None:
            if printed.tell() <= MAX_PRINTED_CHARACTERS:
                printed.write(text)
                # The sandbox would run on after an exception from here, so the script is cancelled instead.
                if printed.tell() > MAX_PRINTED_CHARACTERS:
                    printing.reschedule(0)

        async with self._place(subject):
            pool = await self._started()
            try:
                async with (
                    asyncio.timeout(None) as printing,
                    pool.checkout(limits=_LIMITS, os_policy=_OS_POLICY) as session,
                ):
                    ending.value = await session.feed_run(
                        code, external_lookup=by_name, print_callback=collect
                    )
            except TimeoutError:
                pass
            except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
                ending.error = error.display("type-msg")
                ending.lines = tuple((frame.line, frame.source_line or "") for frame in error.traceback())
            except monty.MontyError as error:
                ending.error = f"The sandbox ended it: {error}"
        ending.printed = printed.getvalue()
        if len(ending.printed) > MAX_PRINTED_CHARACTERS:
            ending.error = f"A script may print {MAX_PRINTED_CHARACTERS:,} characters."
        return ending

    async def _started(self) -> monty.AsyncMonty:
        if self._pool is None:
            # The children end by themselves when the worker's end closes their pipes.
            pool = monty.AsyncMonty(min_processes=0, max_processes=MAX_SCRIPTS)
            self._pool = asyncio.ensure_future(pool.__aenter__())
        return await asyncio.shield(self._pool)

    @contextlib.asynccontextmanager
    async def _place(self, subject: str) -> AsyncIterator[None]:
        own = self._places_of.setdefault(subject, asyncio.Semaphore(MAX_SCRIPTS_PER_CALLER))
        async with contextlib.AsyncExitStack() as taken:
            try:
                async with asyncio.timeout(MAX_WAIT_SECONDS):
                    await taken.enter_async_context(own)
                    await taken.enter_async_context(self._places)
            except TimeoutError:
                raise Overloaded("Too many scripts are running.", MAX_COMPUTE_SECONDS) from None
            yield
