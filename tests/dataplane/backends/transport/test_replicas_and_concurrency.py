import asyncio
import time
from collections import Counter

import pytest

from dataplane.backends.transport import replicas
from dataplane.backends.transport.concurrency import ConcurrencyLimit
from dataplane.backends.transport.deadline import Deadline, Timeouts
from dataplane.backends.transport.errors import TimedOut, Unreachable
from dataplane.backends.transport.replicas import Replicas
from dataplane.errors import BackendError, Overloaded
from tests.support.servers.raw_http import until
from toolway import backoff
from toolway.v1.backend_pb2 import Backend

pytestmark = pytest.mark.anyio


async def attempts(pool, error, safe):
    tried = []

    async def attempt(replica):
        tried.append(replica.url)
        raise error

    with pytest.raises(BackendError):
        await pool.call(attempt, safe=safe)
    return tried


@pytest.mark.parametrize(
    ("urls", "error", "safe", "count"),
    [
        ("abc", Unreachable("refused", sent=False), False, 3),
        ("abc", Unreachable("broke", sent=True), False, 1),
        ("abc", Unreachable("broke", sent=True), True, 3),
        ("abc", BackendError("bad credential", sent=False), True, 1),
        ("a", Unreachable("broke", sent=True), True, 2),
        ("a", TimedOut("silent"), True, 1),
        ("a", Unreachable("refused", sent=False), True, 1),
    ],
)
async def test_a_request_is_retried_only_if_it_was_not_sent_or_is_safe(urls, error, safe, count):
    tried = await attempts(Replicas(urls), error, safe)
    assert (len(tried), len(set(tried))) == (count, min(count, len(urls)))


async def test_retries_stay_within_their_budget(monkeypatch):
    monkeypatch.setattr(replicas, "monotonic", lambda: 0)
    pool, refused = Replicas("ab"), Unreachable("refused", sent=False)
    retries = sum([len(await attempts(pool, refused, False)) - 1 for _ in range(5000)])
    assert retries == pytest.approx(replicas.RETRY_RESERVE + 5000 * replicas.RETRIES_PER_CALL, abs=2)


async def test_calls_go_to_the_least_loaded_replica():
    pool, release, served = Replicas("abc"), asyncio.Event(), Counter()

    async def attempt(replica):
        served[replica.url] += 1
        if replica.url == "a":
            await release.wait()

    calls = []
    for _ in range(30):
        calls.append(asyncio.create_task(pool.call(attempt, safe=False)))
        await asyncio.sleep(0)
    release.set()
    await asyncio.gather(*calls)
    assert served["a"] == 1
    assert min(served["b"], served["c"]) >= 9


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

    pool = Replicas(urls, probe)
    for _ in range(replicas.EJECT_AFTER):
        assert pool.healthy == len(urls)
        pool.failed(pool.all[0], "silent")
    assert (pool.healthy, pool.last_error) == (len(urls) - 1, "silent")
    assert {pool.pick().url for _ in range(4)} == {urls[-1]}
    await until(lambda: pool.healthy == len(urls))
    assert answers == [False, True]


async def test_an_unavailable_answer_is_retried_elsewhere_only_if_safe():
    async def attempt(replica):
        return 503 if replica.url == "a" else 200

    for safe, statuses in [(True, {200}), (False, {200, 503})]:
        pool = Replicas("ab")
        assert {await pool.call(attempt, safe=safe, unwell=(503).__eq__) for _ in range(4)} == statuses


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


async def test_the_gate_queues_in_order_and_refuses_past_its_queue():
    gate, release, order = ConcurrencyLimit(Backend(max_calls=1, max_queue=3)), asyncio.Event(), []

    async def call(number):
        async with gate:
            order.append(number)
            await release.wait()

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
    gate = ConcurrencyLimit(Backend(max_calls=1, timeout={"seconds": 5}))
    async with gate:
        waiting = asyncio.create_task(gate.__aenter__())
        await asyncio.sleep(0)
    waiting.cancel()
    await gate.__aenter__()
    assert waiting.cancelled()


async def test_a_call_does_not_queue_for_longer_than_the_timeout():
    gate = ConcurrencyLimit(Backend(max_calls=1, timeout={"nanos": 10_000_000}))
    async with gate:
        with pytest.raises(Overloaded):
            await gate.__aenter__()


async def test_a_deadline_leaves_its_task_usable():
    with pytest.raises(TimedOut), Deadline(Timeouts(Backend(timeout={"nanos": 10_000_000}))):
        await asyncio.Future()
    assert asyncio.current_task().cancelling() == 0


async def test_a_stall_of_the_worker_is_no_silence_of_the_backend():
    with Deadline(Timeouts(Backend(timeout={"nanos": 100_000_000}))) as deadline:
        time.sleep(0.15)
        # The overdue tick comes first, and then the reply that arrived during the stall.
        asyncio.get_running_loop().call_later(0.001, deadline.extend)
        await asyncio.sleep(0.002)
    assert asyncio.current_task().cancelling() == 0
