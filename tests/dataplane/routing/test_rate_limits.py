import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataplane.errors import Overloaded
from dataplane.routing import rate_limits as module
from dataplane.routing.rate_limits import Limits
from tests.support.snapshots import Clock, snapshot, tool
from toolway.identity import Caller

ADA, BOB = Caller("identity:ada", groups=("ops",)), Caller("identity:bob")
READ, WRITE = tool("docs__read"), tool("docs__write")


def limiting(*limits, clock=None, workers=1, place=0, previous=None):
    config = snapshot(limits=[{"name": f"l{n}"} | limit for n, limit in enumerate(limits)])
    return Limits(config, previous, lambda: (place, workers), clock or Clock(1e6))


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
def test_workers_split_a_shared_allowance_and_not_a_callers_own(fields, each):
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
