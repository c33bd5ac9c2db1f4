"""Work that outlives the request that started it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

log = logging.getLogger(__name__)

# The loop holds tasks only weakly.
_tasks: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[Any]) -> None:
    _tasks.discard(task)
    if not task.cancelled() and (error := task.exception()):
        log.error("A background task failed", exc_info=error)


async def every(seconds: float, work: Callable[[], Awaitable[None] | None]) -> None:
    """Do some upkeep at an interval. A round that fails is logged, and the next one still comes."""
    while True:
        await asyncio.sleep(seconds)
        try:
            if pending := work():
                await pending
        except Exception:
            log.exception("A round of upkeep failed")
