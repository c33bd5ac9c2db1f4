import asyncio
from collections import Counter

import pytest

from dataplane.backends.transport import replicas
from dataplane.backends.transport.concurrency import ConcurrencyLimit
from dataplane.backends.transport.deadline import Deadline, Timeouts
from dataplane.backends.transport.errors import TimedOut, Unreachable
from dataplane.backends.transport.replicas import Replicas
from dataplane.errors import Overloaded
from tests.support.manual_clock import ManualClock
from toolway import backoff
from toolway.v1.backend_pb2 import Backend

pytestmark = pytest.mark.anyio


def test_keys_spread_evenly_and_move_only_to_a_new_replica():
    before, after = Replicas("abc"), Replicas("dcba")
    moves = Counter((before.pick(str(key)).url, after.pick(str(key)).url) for key in range(2000))
    assert all(new in (old, "d") for old, new in moves)
    assert all(300 < moves[url, url] < 700 for url in "abc")


@pytest.mark.parametrize("urls", ["a", "ab"])
async def test_a_replica_is_ejected_and_probed_back_even_in_a_small_pool(urls):
    answers = []

    async def probe(url):
        answers.append(len(answers) == 1)
        return answers[-1]

    clock = ManualClock()
    pool = Replicas(urls, probe, clock)
    for _ in range(replicas.EJECT_AFTER):
        assert pool.healthy == len(urls)
        pool.failed(pool.all[0], Unreachable("broke", sent=True))
    assert (pool.healthy, pool.last_error) == (len(urls) - 1, "broke")
    assert {pool.pick().url for _ in range(4)} == {urls[-1]}
    await clock.advance(replicas.LAST_PROBE_SECONDS)
    assert (answers, pool.healthy) == ([False, True], len(urls))


def test_pauses_double_up_to_a_limit_and_start_over_after_a_stable_run():
    now, pauses = 1000.0, []
    waits = backoff.Backoff(lambda: now)
    for _ in range(10):
        pauses.append(waits.fail())
        now += pauses[-1] + 0.01
    assert pauses[:5] == sorted(pauses[:5])
    assert backoff.LAST_SECONDS * 0.8 <= pauses[-1] <= backoff.LAST_SECONDS
    now += backoff.STABLE_SECONDS
    assert waits.fail() <= backoff.FIRST_SECONDS


async def test_the_limit_queues_in_order_and_refuses_past_its_queue():
    limit, release, order = ConcurrencyLimit(Backend(max_calls=1, max_queue=3)), asyncio.Event(), []

    async def call(number):
        await limit.acquire("ann")
        order.append(number)
        await release.wait()
        limit.release("ann")

    calls = [asyncio.create_task(call(number)) for number in range(4)]
    await asyncio.sleep(0)
    with pytest.raises(Overloaded):
        await call(4)
    calls[1].cancel()
    release.set()
    await asyncio.wait(calls)
    await call(5)
    assert order == [0, 2, 3, 5]


async def test_a_slot_given_to_a_call_just_as_it_is_cancelled_is_not_lost():
    limit = ConcurrencyLimit(Backend(max_calls=1, timeout={"seconds": 5}))
    await limit.acquire("ann")
    waiting = asyncio.create_task(limit.acquire("ann"))
    await asyncio.sleep(0)
    limit.release("ann")
    waiting.cancel()
    await limit.acquire("ann")
    assert waiting.cancelled()


async def test_a_call_does_not_queue_for_longer_than_the_timeout():
    clock = ManualClock()
    limit = ConcurrencyLimit(Backend(max_calls=1, timeout={"seconds": 7}), clock)
    await limit.acquire("ann")
    waiting = asyncio.create_task(limit.acquire("ann"))
    await clock.wait_out(7)
    assert isinstance(waiting.exception(), Overloaded)


async def test_a_new_limit_lets_waiting_calls_in_or_holds_new_ones_back():
    clock = ManualClock()
    limit = ConcurrencyLimit(Backend(max_calls=1), clock)
    calls = [asyncio.create_task(limit.acquire("ann")) for _ in range(4)]

    async def admitted():
        await clock.advance(0)
        return sum(call.done() for call in calls)

    assert await admitted() == 1
    limit.set_limits(Backend(max_calls=3))
    assert await admitted() == 3
    limit.set_limits(Backend(max_calls=2))
    limit.release("ann")
    assert await admitted() == 3
    limit.release("ann")
    assert await admitted() == 4


async def test_a_deadline_leaves_its_task_usable():
    clock = ManualClock()
    passing = asyncio.create_task(clock.advance(61))
    with pytest.raises(TimedOut), Deadline(Timeouts(Backend(), clock)):
        await asyncio.Future()
    await passing
    assert asyncio.current_task().cancelling() == 0


async def test_a_stall_of_the_worker_is_no_silence_of_the_backend():
    clock = ManualClock()
    with Deadline(Timeouts(Backend(), clock)) as deadline:
        clock.stall(90)
        # The overdue tick comes first, and then the reply that arrived during the stall.
        await clock.advance(0)
        deadline.extend()
        await clock.advance(1)
    assert asyncio.current_task().cancelling() == 0


async def test_a_greedy_caller_leaves_slots_free_and_loses_its_place_in_a_full_queue():
    clock = ManualClock()
    limit = ConcurrencyLimit(Backend(max_calls=32, max_queue=10), clock)
    ann = [asyncio.create_task(limit.acquire("ann")) for _ in range(39)]
    await clock.advance(0)
    assert sum(call.done() for call in ann) == 29
    for name in ("bob", "cy", "dee"):
        await limit.acquire(name)
    eve = asyncio.create_task(limit.acquire("eve"))
    await clock.advance(0)
    assert isinstance(ann[-1].exception(), Overloaded)
    limit.release("ann")
    await eve
    assert sum(call.done() for call in ann) == 30
    for call in ann:
        call.cancel()
