import asyncio
import threading

import pytest

from retrieval_svc.turns import MAX_WAITING, THREADS, THREADS_PER_CALLER, OverShare, Turns

pytestmark = pytest.mark.anyio


async def flood(turns, gate, count):
    tasks = [asyncio.create_task(turns.run("ann", gate.wait)) for _ in range(count)]
    await asyncio.sleep(0)
    return tasks


async def test_a_flood_makes_only_its_own_caller_wait_and_be_refused():
    turns, gate = Turns(wait_seconds=60), threading.Event()
    try:
        tasks = await flood(turns, gate, THREADS_PER_CALLER + MAX_WAITING)
        assert await turns.run("bob", lambda: "found") == "found"
        with pytest.raises(OverShare):
            await turns.run("ann", str)
    finally:
        gate.set()
    assert all(await asyncio.gather(*tasks))
    turns.close()


async def test_a_caller_who_leaves_gains_no_threads_by_it():
    turns, gate = Turns(wait_seconds=0.01), threading.Event()
    try:
        for _ in range(THREADS):
            tasks = await flood(turns, gate, THREADS_PER_CALLER)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        with pytest.raises(OverShare):
            await turns.run("ann", str)
        assert await turns.run("bob", lambda: "found") == "found"
    finally:
        gate.set()
    turns.close()
