import asyncio
import random
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataplane.errors import Overloaded
from dataplane.routing import buckets as module
from dataplane.routing.rate_limits import Limits, PartSpent, Shard
from tests.support.snapshots import Clock, snapshot, tool
from toolway.identity import Caller

ADA, BOB = Caller("identity:ada", groups=("ops",)), Caller("identity:bob")
READ, WRITE = tool("docs__read"), tool("docs__write")


def limiting(*limits, clock=None, workers=1, place=0, previous=None):
    config = snapshot(limits=[{"name": f"l{n}"} | limit for n, limit in enumerate(limits)])
    return Limits(config, previous, lambda: Shard(place, workers), clock or Clock(1e6))


def admitted(limits, tries=1, caller=ADA, one=READ):
    count = 0
    for _ in range(tries):
        try:
            limits.admit(caller, one)
            count += 1
        except Overloaded:
            pass
    return count


def test_a_refusal_gives_a_retry_time_that_is_long_enough():
    clock = Clock(1e6)
    limits = limiting({"rate": "7/minute"}, clock=clock)
    assert admitted(limits, 20) == 7
    with pytest.raises(Overloaded, match=r"l0 \(7/minute\) is reached") as caught:
        limits.admit(ADA, READ)
    assert caught.value.retry_after == 8.6
    clock.now += caught.value.retry_after - 0.1
    assert admitted(limits) == 0
    clock.now += 0.1
    assert admitted(limits, 5) == 1


@given(
    st.integers(1, 4),
    st.integers(1, 12),
    st.lists(st.tuples(st.sampled_from([0, 0, 0, 0.05, 0.3, 5]), st.integers(0, 3)), max_size=60),
)
def test_all_workers_together_never_pass_the_burst_and_the_rate(workers, burst, calls):
    clock = Clock(1e6)
    cluster = [
        limiting({"rate": "4/second", "burst": burst, "per": "all"}, clock=clock, workers=workers)
        for _ in range(workers)
    ]
    times = []
    for pause, worker in calls:
        clock.now += pause
        times += [clock.now] * admitted(cluster[worker % workers])
    for first, start in enumerate(times):
        for count, end in enumerate(times[first:], 1):
            assert count <= max(burst, workers) + 4 * (end - start) + 1e-3


@pytest.mark.parametrize(
    ("fields", "each"),
    [
        ({}, 12),
        ({"per": "caller-and-tool"}, 12),
        ({"across": "cluster"}, 4),
        ({"per": "tool"}, 4),
        ({"per": "all"}, 4),
        ({"per": "all", "across": "worker"}, 12),
    ],
)
def test_a_ceiling_is_split_with_workers_that_are_out_of_reach(fields, each):
    assert admitted(limiting({"rate": "12/hour"} | fields, workers=3), 20) == each


@pytest.mark.parametrize(("cap", "slots"), [(7, [2, 2, 2, 1]), (8, [2, 2, 2, 2]), (2, [1, 1, 1, 1])])
def test_the_workers_slots_add_up_to_the_cap_and_each_has_one(cap, slots):
    cluster = [limiting({"concurrency": cap, "per": "all"}, workers=4, place=place) for place in range(4)]
    assert [admitted(limits, 20) for limits in cluster] == slots


@pytest.mark.parametrize(
    ("per", "passing"),
    [("", [1, 0, 1, 0]), ("tool", [1, 1, 0, 0]), ("caller-and-tool", [1, 1, 1, 1]), ("all", [1, 0, 0, 0])],
)
def test_per_says_who_shares_an_allowance(per, passing):
    limits = limiting({"rate": "1/day", "per": per})
    assert [admitted(limits, 2, caller, one) for caller in (ADA, BOB) for one in (READ, WRITE)] == passing


def test_a_new_token_brings_no_new_allowance():
    limits = limiting({"rate": "1/day"})
    assert [admitted(limits, caller=Caller("jwt:corp/ada", token=token)) for token in "ab"] == [1, 0]


def test_a_limit_covers_only_its_subjects_and_tools():
    limits = limiting({"rate": "1/day", "subjects": ["group:ops"], "tools": ["*__write"]})
    assert [admitted(limits, 3, *call) for call in ((ADA, WRITE), (ADA, READ), (BOB, WRITE))] == [1, 3, 3]


def test_a_call_that_one_limit_refuses_uses_up_no_other():
    limits = limiting({"rate": "2/day"}, {"concurrency": 1})
    release = limits.admit(ADA, READ)
    assert admitted(limits, 5) == 0
    release()
    limits.admit(ADA, READ)()
    assert admitted(limits) == 0


def test_a_call_that_is_given_back_counts_no_more_and_adds_nothing_to_a_full_allowance():
    limits = limiting({"rate": "2/day"})
    assert admitted(limits, 3) == 2
    limits.give_back(ADA, READ)
    limits.give_back(BOB, READ)
    assert [admitted(limits, 3, caller) for caller in (ADA, BOB)] == [1, 2]


def test_a_config_push_resets_nothing():
    first = limiting({"rate": "2/day"}, {"concurrency": 1})
    release = first.admit(ADA, READ)
    second = limiting({"rate": "2/day"}, {"concurrency": 1}, previous=first)
    assert admitted(second) == 0
    release()
    second.admit(ADA, READ)()
    assert admitted(second) == 0


def test_forgetting_idle_callers_forgives_no_busy_one(monkeypatch):
    monkeypatch.setattr(module, "SWEEP_BUCKETS", 4)
    limits = limiting({"rate": "1/day"})
    assert admitted(limits) == 1
    assert sum(admitted(limits, caller=Caller(f"jwt:corp/{n}")) for n in range(50)) == 50
    assert admitted(limits) == 0


class Workers:
    """Several workers' limits, which borrow from each other."""

    def __init__(self, count, **limit):
        # A worker asks the others in a random order.
        random.seed(1)
        self.clock, self.loans, self.waits = Clock(1e6), 0, 0
        config = snapshot(limits=[{"name": "rate"} | limit])
        self.all = [
            Limits(config, None, partial(self.shard, place, count), self.clock) for place in range(count)
        ]

    def shard(self, place, count):
        return Shard(place, count, [partial(self.lend, other) for other in range(count) if other != place])

    async def lend(self, place, *asked):
        self.loans += 1
        await asyncio.sleep(0)
        lent = self.all[place].lend(*asked)
        await asyncio.sleep(0)
        return lent

    async def call(self, place):
        while True:
            try:
                self.all[place].admit(ADA, READ)
            except PartSpent as spent:
                self.waits += 1
                await asyncio.wait(spent.borrowing)
            except Overloaded:
                return 0
            else:
                return 1


@pytest.mark.anyio
@pytest.mark.parametrize("count", [2, 3, 16])
@pytest.mark.parametrize("calls", [1, 10, 200])
@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize("at_once", [False, True])
async def test_a_callers_burst_is_the_same_on_one_worker_as_on_all(count, calls, spread, at_once):
    workers, chance = Workers(count, rate=f"{calls}/hour"), random.Random(1)
    tries = [workers.call(chance.randrange(count) if spread else 0) for _ in range(calls * 3)]
    passed = sum(await asyncio.gather(*tries) if at_once else [await one for one in tries])
    # Workers that ask each other at the same moment can leave the last token in pieces for a moment.
    assert calls - (spread and at_once) * max(1, calls * 0.1) <= passed <= calls


@pytest.mark.anyio
@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize("per_second", [0.9, 1.5])
async def test_a_steady_caller_gets_their_rate_and_waits_only_at_the_limit(spread, per_second):
    workers, chance, passed = Workers(4, rate="60/minute"), random.Random(1), 0
    for _ in range(int(300 * per_second)):
        workers.clock.now += 1 / per_second
        passed += await workers.call(chance.randrange(4) if spread else 0)
        await asyncio.sleep(0)
    if per_second < 1:
        assert passed == 270
        # A run of calls at one worker can empty its part before a loan arrives. The usual call does not wait.
        assert workers.waits <= passed / 20
        assert workers.loans < 150
    else:
        assert 345 <= passed <= 360
