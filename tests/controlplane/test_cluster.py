"""Several control planes on one real etcd, through its faults."""

import asyncio
import contextlib
import itertools
import secrets

import anyio.to_thread
import grpc
import pytest

from controlplane.cluster import membership
from controlplane.state.repository import ROOT
from controlplane.store import Conflict, Unavailable
from tests.support.control import Follower, allow, control_plane, eventually, mcp, refused, timed
from tests.support.gateway import free_port
from tests.support.servers.etcd import Etcd
from tests.support.servers.relay import Relay
from toolway.errors import UserError

pytestmark = pytest.mark.anyio

aside = anyio.to_thread.run_sync


@pytest.fixture
async def pair(tmp_path, on_etcd):
    async with control_plane(tmp_path, **on_etcd) as a, control_plane(tmp_path, **on_etcd) as b:
        yield a, b


@pytest.fixture(scope="module")
def three():
    with Etcd(3) as running:
        yield running


@contextlib.asynccontextmanager
async def deployed(tmp_path, etcd, first=0):
    """Two control planes that both start on the member `first`, each with a worker."""
    options = {"etcd": etcd.urls[first:] + etcd.urls[:first], "etcd_prefix": f"/{secrets.token_hex(4)}/"}
    async with (
        control_plane(tmp_path, **options) as a,
        control_plane(tmp_path, **options) as b,
        Follower(a) as one,
        Follower(b) as two,
    ):
        yield (a, b), (one, two)


async def write(plane, name):
    """Whether the write was acknowledged."""
    try:
        return bool(await plane.apply(name, policies=[allow(name)]))
    except grpc.aio.AioRpcError as error:
        assert error.code().name == "UNAVAILABLE", error.details()
        return False


def assert_never_went_back(*workers):
    for worker in workers:
        for earlier, later in itertools.pairwise(worker.history):
            assert earlier == later or earlier.is_behind(later)


async def test_control_planes_that_start_together_agree_on_one_store(tmp_path, on_etcd):
    async with contextlib.AsyncExitStack() as stack:
        planes = await asyncio.gather(
            *(stack.enter_async_context(control_plane(tmp_path, **on_etcd)) for _ in range(3))
        )
        assert len({(await plane.call("GetStatus")).version for plane in planes}) == 1


async def test_a_write_on_one_plane_is_read_at_once_on_another(pair):
    for n, (writer, reader) in enumerate([pair, pair[::-1]] * 5):
        created = await writer.call("CreatePolicy", policy=allow(f"p{n}"))
        assert await reader.call("GetPolicy", name=f"p{n}") == created


async def test_concurrent_applies_of_one_file_never_mix_and_other_writes_are_not_lost(pair):
    async with Follower(pair[0]) as worker:
        seen, take = [], worker.apply

        async def watch(snapshot):
            seen.append([name.partition("-")[0] for name in snapshot.policies if "-" in name])
            await take(snapshot)

        worker.apply = watch
        files = (
            pair[n % 2].apply(policies=[allow(f"v{n}-{k}") for k in range(5)], prune=True) for n in range(8)
        )
        singles = (pair[n % 2].call("CreatePolicy", policy=allow(f"single{n}")) for n in range(8))
        await asyncio.gather(*files, *singles)
        await pair[1].settle(workers=1)
    assert all(prefixes == prefixes[:1] * 5 for prefixes in seen)
    assert len(worker.snapshot.policies) == 5 + 8


async def test_a_write_whose_reply_was_lost_counts_once_and_as_done(pair, monkeypatch):
    a, b = pair
    commit = a.config.store.commit

    async def lose_reply(expect, put, delete=()):
        revision = await commit(expect, put, delete)
        if ROOT in put:
            await b.call("CreatePolicy", policy=allow("meanwhile"))
            raise Conflict(ROOT)
        return revision

    monkeypatch.setattr(a.config.store, "commit", lose_reply)
    assert (await a.call("CreatePolicy", policy=allow("once"))).name == "once"
    assert sorted(a.config.state.tables["policies"]) == ["meanwhile", "once"]


async def test_status_membership_and_discovery_span_control_planes(pair):
    a, b = pair
    async with Follower(a, offers={"docs": ["find"]}) as worker, Follower(b, role="retrieval") as service:
        worker.state.sessions = 3
        worker.subscriber.report_now()
        await b.apply(backends=[mcp("docs")])
        status = await b.settle(workers=1, retrieval_services=1)
        assert [(m.member.id, m.version) for m in status.members] == [
            (m.id, status.version) for m in (service, worker)
        ]
        assert (status.control_planes, status.members[1].report.sessions, status.backends[0].tools) == (
            2,
            3,
            1,
        )
        await eventually(lambda: len(worker.subscriber.members) == len(service.subscriber.members) == 2)
        worker.offers["docs"] = ["find", "read"]
        assert (await b.call("RefreshBackend", name="docs")).tools == 2


async def test_the_members_of_a_plane_that_died_without_a_word_leave_the_list(tmp_path, on_etcd, monkeypatch):
    on_etcd |= {"timings": timed(lease=2, vanish=0.1)}
    monkeypatch.setattr(membership.Cluster, "leave", lambda self: asyncio.sleep(0))
    async with control_plane(tmp_path, **on_etcd) as a, Follower(a) as worker:
        async with control_plane(tmp_path, **on_etcd) as b, Follower(b):
            await eventually(lambda: len(worker.subscriber.members) == 2)
            await b.stop()
        await eventually(lambda: len(worker.subscriber.members) == 1)
        assert (await a.call("GetStatus")).control_planes == 1


@pytest.mark.parametrize("fault", ["stops", "loses the store"])
async def test_a_worker_moves_to_another_plane_when_its_own(pair, fault, monkeypatch):
    async with Follower(*pair) as worker:
        own, other = pair if worker.subscriber.channel is worker.subscriber._channels[0] else pair[::-1]
        if fault == "stops":
            await own.stop()
        else:

            async def unreachable(*_):
                raise Unavailable("no route")

            monkeypatch.setattr(own.config.store, "_call", unreachable)
            assert "no route" in (await own.call("GetStatus")).degraded
        await worker.holds((await other.apply(policies=[allow("new")])).version)
        assert_never_went_back(worker)


async def test_a_worker_behind_one_balanced_address_leaves_a_plane_that_lost_the_store(pair, monkeypatch):
    async def unreachable(*_):
        raise Unavailable("no route")

    own, other = pair
    await own.apply(policies=[allow("revoked")])
    async with Relay(own) as balancer, Follower(balancer, timings=timed(cut_off=(0.1, 0.1))) as worker:
        balancer.plane = other
        monkeypatch.setattr(own.config.store, "_call", unreachable)
        own.config.store._leave(0)
        await other.call("DeletePolicy", name="revoked")
        await eventually(lambda: not worker.snapshot.policies)


@pytest.mark.parametrize(
    ("fault", "victim"), [("kill", "leader"), ("freeze", "leader"), ("freeze", "follower")]
)
async def test_no_acknowledged_write_is_lost_when_the_member_in_use_fails(tmp_path, three, fault, victim):
    member = (await aside(three.leader) + (victim == "follower")) % 3
    async with deployed(tmp_path, three, member) as (planes, workers):
        acknowledged, stop = [], asyncio.Event()

        async def keep_writing():
            for n in itertools.count():
                if stop.is_set():
                    return
                if await write(planes[0], f"p{n}"):
                    acknowledged.append(f"p{n}")
                await asyncio.sleep(0.03)

        writing = asyncio.create_task(keep_writing())
        await eventually(lambda: len(acknowledged) > 2)
        getattr(three, fault)(member)
        try:
            count = len(acknowledged)
            await eventually(lambda: len(acknowledged) > count + 3 or writing.done())
            stop.set()
            await writing
            # The second plane was asked nothing, so its watch had to notice by itself.
            await eventually(
                lambda: all(worker.snapshot.policies.keys() >= set(acknowledged) for worker in workers)
            )
        finally:
            (three.start if fault == "kill" else three.thaw)(member)
        assert_never_went_back(*workers)


async def test_a_plane_that_missed_compacted_history_catches_up(pair, etcd, monkeypatch):
    a, b = pair
    async with Follower(b) as worker:
        compacted, watch = asyncio.Event(), b.config.store.watch
        starts = []

        async def late(prefix, after):
            starts.append(prefix)
            await compacted.wait()
            async for changes in watch(prefix, after):
                yield changes

        monkeypatch.setattr(b.config.store, "watch", late)
        await eventually(lambda: b.config.store._leave(0) or ROOT in starts)
        for n in range(3):
            version = (await a.apply(f"f{n}", policies=[allow(f"p{n}")])).version
        await aside(etcd.compact)
        compacted.set()
        assert len((await worker.holds(version)).policies) == 3


async def test_a_restore_of_etcd_is_noticed_and_reaches_workers_as_a_newer_version(tmp_path, three):
    async with deployed(tmp_path, three) as (planes, workers):
        await eventually(lambda: write(planes[0], "saved"))
        snapshot = await aside(three.snapshot)
        await eventually(lambda: write(planes[1], "lost"))
        await eventually(lambda: all("lost" in worker.snapshot.policies for worker in workers))
        await aside(three.restore, snapshot)
        await eventually(lambda: all(list(worker.snapshot.policies) == ["saved"] for worker in workers))
        await eventually(lambda: write(planes[0], "after"))
        await eventually(
            lambda: all(sorted(worker.snapshot.policies) == ["after", "saved"] for worker in workers)
        )
        assert_never_went_back(*workers)


async def test_while_etcd_is_frozen_writes_fail_and_new_workers_still_get_config(tmp_path, etcd, on_etcd):
    async with control_plane(tmp_path, **on_etcd) as plane:
        await plane.apply(policies=[allow("before")])
        etcd.freeze(0)
        try:
            plane.config.store.timings = timed(store_deadline=0.3)
            with refused("UNAVAILABLE", "etcd at"):
                await plane.call("CreatePolicy", policy=allow("during"))
            plane.config.store.timings = timed()
            async with Follower(plane) as worker:
                assert list(worker.snapshot.policies) == ["before"]
                etcd.thaw(0)
                await eventually(lambda: write(plane, "after"))
                await eventually(lambda: "after" in worker.snapshot.policies)
        finally:
            etcd.thaw(0)


async def test_an_etcd_that_never_answers_ends_the_start_with_its_address(tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(UserError, match=f"Cannot use the store: etcd at {url}"):
        async with control_plane(tmp_path, etcd=(url,), timings=timed(store_deadline=0.2, store_wait=0)):
            pass
