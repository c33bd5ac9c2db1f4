import asyncio
import contextlib
import time

import pytest

from controlplane.cluster import sessions
from controlplane.store.write_budget import Allowance
from tests.support.control import TOKENS, Follower, control_plane, eventually, refused

pytestmark = pytest.mark.anyio

DAY = 24 * 3600


def put(plane, id, revision=0, subject="identity:ann", owner="gone", **fields):
    fields |= {"id": id, "revision": revision, "subject": subject, "owner": owner}
    return plane.call("Sessions.PutSession", token=TOKENS.cluster, **fields)


def get(plane, id):
    return plane.call("Sessions.GetSession", token=TOKENS.cluster, id=id)


def renew(plane, owner, *ids):
    return plane.call("Sessions.RenewSessions", token=TOKENS.cluster, owner=owner, ids=ids)


def move_clock(plane, seconds):
    plane.sessions._clock = lambda: time.time() + seconds


async def stored(plane):
    return [entry.key.removeprefix("sessions/") for entry in (await plane.config.store.scan("sessions/"))[1]]


async def test_of_several_workers_that_claim_a_session_one_wins(tmp_path, on_either):
    async with control_plane(tmp_path, **on_either) as plane:
        with refused("NOT_FOUND"):
            await get(plane, "s")
        first = await put(plane, "s", state="c3RhdGU=")
        assert await get(plane, "s") == first
        claims = (put(plane, "s", first.revision, owner=f"w{n}", epoch=1) for n in range(8))
        results = await asyncio.gather(*claims, return_exceptions=True)
        (winner,) = (result for result in results if not isinstance(result, Exception))
        assert {result.code().name for result in results if result is not winner} == {"ABORTED"}
        assert await get(plane, "s") == winner
        for change in ({"epoch": 0}, {"epoch": 1, "subject": "identity:bob"}):
            with refused("FAILED_PRECONDITION"):
                await put(plane, "s", winner.revision, **change)


async def test_a_takeover_is_pushed_to_the_former_owner_and_named_when_it_renews(plane):
    async with Follower(plane) as old:
        record = await put(plane, "s", owner=old.id)
        await put(plane, "kept", owner=old.id)
        await put(plane, "s", record.revision, owner="new", owner_address="127.0.0.1:1", epoch=1)
        moved = (await eventually(lambda: old.moved))[0]
        assert (moved.id, moved.owner, moved.owner_address, moved.epoch) == ("s", "new", "127.0.0.1:1", 1)
        assert list((await renew(plane, old.id, "s", "kept", "unknown")).moved) == [moved]


@pytest.mark.parametrize("broken", ["nothing", "stream", "watch"])
async def test_a_takeover_reaches_a_former_owner_on_another_control_plane(tmp_path, on_etcd, broken):
    """A stall of a few seconds breaks a worker's stream, or a control plane's watch of the store."""
    async with (
        control_plane(tmp_path, **on_etcd) as a,
        control_plane(tmp_path, **on_etcd) as b,
        Follower(a) as old,
    ):
        await b.settle(workers=1)
        record = await put(a, "s", owner=old.id)
        if broken == "stream":
            await old.stop()
        elif broken == "watch":
            a.config.store._leave(0)
        await put(b, "s", record.revision, owner="new", epoch=1)
        async with Follower(a, id=old.id) if broken == "stream" else contextlib.nullcontext(old) as old:
            assert (await eventually(lambda: old.moved))[0].owner == "new"


async def test_a_session_moves_only_among_workers_with_the_same_labels(plane):
    async with Follower(plane, labels={"zone": "eu"}) as eu, Follower(plane, labels={"zone": "us"}) as us:
        await eventually(lambda: len(eu.subscriber.members) == 2)
        record = await put(plane, "s", owner=eu.id)
        await eu.stop()
        with refused("FAILED_PRECONDITION", "same labels"):
            await put(plane, "s", record.revision, owner=us.id, epoch=1)
        async with Follower(plane, labels={"zone": "eu"}) as heir:
            assert (await put(plane, "s", record.revision, owner=heir.id, epoch=1)).owner == heir.id


async def test_a_record_expires_by_idle_time_and_renewals_rarely_write(plane):
    used, _ = await put(plane, "used"), await put(plane, "idle")
    before = await plane.config.store.scan("sessions/")
    move_clock(plane, 3600)
    await renew(plane, "gone", "used")
    assert await plane.config.store.scan("sessions/") == before
    move_clock(plane, DAY - 60)
    await renew(plane, "gone", "used")
    await get(plane, "idle")
    move_clock(plane, 1.5 * DAY)
    with refused("NOT_FOUND"):
        await get(plane, "idle")
    await plane.sessions.sweep()
    assert await stored(plane) == ["used"]
    assert (await put(plane, "used", used.revision)).revision == used.revision + 1


async def test_a_caller_holds_a_bounded_number_of_open_sessions(tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS_PER_CALLER", 3)
    async with control_plane(tmp_path) as plane, Follower(plane) as worker:
        await eventually(lambda: worker.subscriber.members)
        results = await asyncio.gather(
            *(put(plane, f"s{n}", owner=worker.id) for n in range(6)), return_exceptions=True
        )
        made = [result for result in results if not isinstance(result, Exception)]
        assert len(made) == 3
        with refused("RESOURCE_EXHAUSTED", "identity:ann"):
            await put(plane, "more", owner=worker.id)
        await put(plane, "of-bob", subject="identity:bob", owner=worker.id)
        await put(plane, made[0].id, made[0].revision, owner=worker.id, closed=True)
        await put(plane, "more", owner=worker.id)
        assert (await get(plane, made[0].id)).closed


async def test_at_the_bound_the_oldest_session_of_a_dead_worker_makes_room(tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS_PER_CALLER", 2)
    async with control_plane(tmp_path) as plane:
        for id in ("first", "second", "third"):
            await put(plane, id)
        assert await stored(plane) == ["second", "third"]


async def test_closed_records_are_bounded_too(tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS_PER_CALLER", 1)
    async with control_plane(tmp_path) as plane:
        for n in range(13):
            await put(plane, f"s{n:02}", closed=True)
        await plane.sessions.sweep()
        assert await stored(plane) == [f"s{n:02}" for n in range(3, 13)]


async def test_a_callers_records_are_bounded_in_bytes(plane, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_CALLER_BYTES", 10_000)
    large = {"state": "AAAA" * 1000}
    first, *_ = [await put(plane, f"s{n}", **large) for n in range(3)]
    with refused("RESOURCE_EXHAUSTED", "identity:ann"):
        await put(plane, "more", **large)
    await put(plane, "of-bob", subject="identity:bob", **large)
    await put(plane, first.id, first.revision, closed=True)
    await put(plane, "more", **large)


async def test_a_caller_who_keeps_rewriting_a_record_cannot_fill_etcd(tmp_path, on_etcd, monkeypatch):
    monkeypatch.setattr(sessions, "RECORDS", Allowance(burst=10_000, per_hour=1, overhead=0))
    async with control_plane(tmp_path, **on_etcd) as plane:
        record = await put(plane, "s")
        with refused("RESOURCE_EXHAUSTED", "identity:ann writes too much"):
            for _ in range(5):
                record = await put(plane, "s", record.revision, state="AAAA" * 1000)
        await put(plane, "of-bob", subject="identity:bob")
        record = await put(plane, "s", record.revision, owner="heir", epoch=1)
        await put(plane, "s", record.revision, owner="heir", epoch=1, closed=True)


async def test_records_past_the_limits_are_refused(plane):
    for id, fields in (("", {}), ("x" * 2000, {}), ("s", {"state": "AAAA" * 100_000})):
        with refused("INVALID_ARGUMENT"):
            await put(plane, id, **fields)


async def test_a_write_to_one_record_costs_no_other_its_renewal(plane, monkeypatch):
    _, written = await put(plane, "quiet"), await put(plane, "written")
    move_clock(plane, DAY - 60)
    commit = plane.config.store.commit

    async def after_another_write(*arguments):
        monkeypatch.undo()
        await put(plane, "written", written.revision, state="bmV3")
        return await commit(*arguments)

    monkeypatch.setattr(plane.config.store, "commit", after_another_write)
    await renew(plane, "gone", "quiet", "written")
    move_clock(plane, 1.5 * DAY)
    assert [(await get(plane, id)).state for id in ("quiet", "written")] == [b"", b"new"]
