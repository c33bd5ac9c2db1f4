"""Lets calls run in the middle of long work."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")

# Long work pauses this often, which is about the longest that it then delays a call.
WORK_SECONDS = 0.003
# A call takes several turns of the loop. After `sleep(0)` it would wait for more work at each of them.
PAUSE_SECONDS = 0.001


async def pause() -> None:
    await asyncio.sleep(PAUSE_SECONDS)


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """The items, with a pause whenever making and using them has taken a while."""
    resumed = perf_counter()
    for item in items:
        yield item
        if perf_counter() - resumed > WORK_SECONDS:
            await pause()
            resumed = perf_counter()
