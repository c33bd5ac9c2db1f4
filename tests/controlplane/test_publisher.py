"""The Config stream, from a real control plane to real subscribers."""

import asyncio

import pytest

from tests.support.control import (
    TOKENS,
    Follower,
    allow,
    control_plane,
    eventually,
    identity,
    mcp,
    refused,
    rest,
    timed,
)
from tests.support.gateway import free_port
from tests.support.servers.relay import Relay
from toolway.cluster import snapshot_builder
from toolway.cluster.problems import problems
from toolway.errors import UserError
from toolway.identity import hash_key

pytestmark = pytest.mark.anyio


async def test_what_a_change_leaves_alone_is_the_same_object_in_the_next_snapshot(plane):
    file = {"backends": [rest("pets", "list")], "identities": [identity("ann")]}
    async with Follower(plane) as worker:
        before = await worker.holds((await plane.apply(**file, policies=[allow("a"), allow("b")])).version)
        after = await worker.holds((await plane.apply(**file, policies=[allow("a")], prune=True)).version)
    for part in ("backends", "identities", "catalogs", "tools", "sealing_keys"):
        assert getattr(after, part) is getattr(before, part)
    assert list(after.policies) == ["a"]
    assert after.policies["a"] is before.policies["a"]
    assert sorted(before.policies) == ["a", "b"]


async def test_a_deleted_backend_takes_its_tools_along(plane):
    await plane.apply(backends=[rest("b", "x"), rest("a", "z", "y")])
    async with Follower(plane) as worker:
        assert [name[0] for name in worker.snapshot.tools] == ["a", "a", "b"]
        snapshot = await worker.holds((await plane.apply(backends=[rest("b", "x")], prune=True)).version)
        assert [list(part) for part in (snapshot.backends, snapshot.catalogs, snapshot.tools)] == [
            ["b"],
            ["b"],
            ["b__x"],
        ]


async def test_labels_decide_which_workers_get_a_backend_and_its_secrets(plane):
    private = rest("private", "x", credential={"bearer": {"value": "eu-secret"}}, workers={"zone": "eu"})
    await plane.apply(backends=[private, {"name": "local", "command": ["server"]}])
    async with (
        Follower(plane, labels={"zone": "eu", "size": "l"}) as eu,
        Follower(plane, labels={"zone": "us"}, allow_commands=True) as us,
    ):
        assert (list(eu.snapshot.backends), list(us.snapshot.backends)) == (["private"], ["local"])
        assert not us.snapshot.tools
        await plane.call("UpdateBackend", backend=private | {"workers": {"zone": "us"}})
        await plane.settle()
        assert (dict(eu.snapshot.backends), dict(eu.snapshot.tools)) == ({}, {})
        assert us.snapshot.backends["private"].credential.bearer.value == "eu-secret"
        assert list(us.snapshot.tools) == ["private__x"]


async def test_status_and_explain_name_a_worker_that_should_run_a_command_and_may_not(plane):
    await plane.apply(backends=[{"name": "local", "command": ["server"], "workers": {"zone": "eu"}}])
    offers, zone = {"local": ["run"]}, {"zone": "eu"}
    async with (
        Follower(plane, offers=offers, labels=zone, allow_commands=True),
        Follower(plane, labels=zone, listen="unwilling:1"),
        Follower(plane, listen="elsewhere:1"),
    ):
        status = await plane.call("WaitForVersion", backends_tried=True)
        (problem,) = (each for each in problems(status) if each.about == "backend local")
        assert problem.serious
        assert problem.problem.endswith("without --allow-commands: unwilling:1")
        assert (await plane.call("Explain", tool="local__run")).unavailable == problem.problem


async def test_a_retrieval_service_gets_every_tool_and_key_hashes_but_no_secret(plane):
    pets = rest("pets", "list", credential={"bearer": {"value": "s3cret"}}, workers={"zone": "eu"})
    await plane.apply(
        backends=[pets, {"name": "c", "command": ["x", "--key=s3cret"]}], identities=[identity("ann")]
    )
    async with Follower(plane, role="retrieval") as service:
        snapshot = service.snapshot
    assert (list(snapshot.tools), snapshot.sealing_keys) == (["pets__list"], ())
    assert "s3cret" not in str(snapshot.backends)
    assert snapshot.identities["ann"].api_key.sealed == hash_key("the-api-key-of-ann")


@pytest.mark.parametrize("token", [TOKENS.retrieval, TOKENS.admin, "wrong"])
async def test_only_the_cluster_token_admits_a_worker(plane, token):
    with pytest.raises(UserError, match="refused this worker"):
        await Follower(plane, token=token).__aenter__()


async def test_a_member_that_refuses_a_version_keeps_the_last_says_why_and_takes_the_next(plane):
    async with Follower(plane) as worker:
        good = worker.snapshot.version
        worker.refuses = lambda snapshot: "bad" in snapshot.policies
        await plane.apply(policies=[allow("bad"), allow("fine")])
        (status,) = (await plane.settle()).members
        assert (status.version, status.rejection) == (good, "it does not suit me")
        await plane.call("DeletePolicy", name="bad")
        (status,) = (await plane.settle()).members
        assert (status.rejection, list(worker.snapshot.policies)) == ("", ["fine"])


async def test_a_catalog_that_the_store_lost_disables_that_backend_alone_until_the_next_apply(tmp_path):
    file = {"backends": [rest("lost", "a"), rest("fine", "b")]}
    async with control_plane(tmp_path) as plane:
        await plane.apply(**file, policies=[allow("revoked")])
        await plane.config.store.commit(
            {}, {f"blobs/{plane.config.state.mount('lost').catalog}/000000": b"?"}
        )
    async with control_plane(tmp_path) as plane, Follower(plane) as worker:
        await plane.call("DeletePolicy", name="revoked")
        (status,) = (await plane.settle()).members
        assert "catalog of lost" in status.rejection
        assert (list(worker.snapshot.tools), dict(worker.snapshot.policies)) == (["fine__b"], {})
        assert len((await worker.holds((await plane.apply(**file)).version)).tools) == 2
    async with control_plane(tmp_path) as plane:
        assert (await plane.call("ListTools")).total_size == 2


async def test_a_stuck_member_holds_up_nobody_and_catches_up_in_one_step(plane):
    async with Follower(plane) as stuck, Follower(plane) as lively:
        released, take = asyncio.Event(), stuck.apply

        async def slowly(snapshot):
            await released.wait()
            await take(snapshot)

        stuck.apply = slowly
        for n in range(5):
            version = (await plane.apply(f"f{n}", policies=[allow(f"p{n}")])).version
            await lively.holds(version)
        with refused("DEADLINE_EXCEEDED", stuck.id):
            await plane.call("WaitForVersion", timeout="0.05s")
        released.set()
        assert len((await stuck.holds(version)).policies) == 5
        assert len(set(stuck.history)) == 3


async def test_a_member_outlasts_its_control_plane_and_loads_no_catalog_again(tmp_path, monkeypatch):
    listen = f"127.0.0.1:{free_port()}"
    async with control_plane(tmp_path, listen=listen) as plane:
        await plane.apply(backends=[rest("pets", "list")], policies=[allow("old")])
        async with Follower(plane) as worker:
            before = worker.snapshot
            await plane.stop()
            async with control_plane(tmp_path) as elsewhere:
                await elsewhere.call("DeletePolicy", name="old")
            monkeypatch.setattr(snapshot_builder, "load_in_steps", None)
            async with control_plane(tmp_path, listen=listen) as plane:
                after = await worker.holds(plane.config.state.version)
    assert not after.policies
    assert after.tools is before.tools
    assert after.backends is before.backends


async def test_members_learn_of_each_other_and_status_shows_their_reports(plane):
    async with Follower(plane) as worker:
        async with Follower(plane, role="retrieval", address="127.0.0.1:1") as service:
            await eventually(
                lambda: "127.0.0.1:1" in [member.address for member in worker.subscriber.members]
            )
            with refused("DEADLINE_EXCEEDED", "retrieval", "1 more of the role worker"):
                await plane.call("WaitForVersion", workers=2, indexed=True, timeout="0.05s")
            service.state.index.version, service.state.index.tools = service.snapshot.version, 7
            service.subscriber.report_now()
            status = await plane.settle(workers=1, retrieval_services=1, indexed=True)
            assert [member.report.index.tools for member in status.members] == [7, 0]
        await eventually(lambda: [member.id for member in worker.subscriber.members] == [worker.id])


async def test_waiting_for_a_version_that_the_store_never_had_fails_at_once(plane):
    await plane.apply(backends=[mcp("docs")])
    for version in ("other/1", "nonsense", *(plane.config.state.version + "0" * n for n in (1, 5000))):
        with refused("INVALID_ARGUMENT", "no version"):
            await plane.call("WaitForVersion", version=version)


async def test_a_config_that_takes_longer_to_arrive_than_a_member_bears_silence_still_arrives(plane):
    timings = timed(silence=(1.5, 1.5))
    await plane.apply(rewrite_rules=[{"name": "large", "pattern": "a", "words": "word " * 500_000}])
    async with Relay(plane, bytes_per_second=1_000_000) as wire, Follower(wire, timings=timings) as worker:
        assert len(worker.snapshot.rewrite_rules["large"].words) == 2_500_000


async def test_both_ends_give_up_on_a_link_that_falls_silent(tmp_path):
    timings = timed(beat=0.1, report=0.1, silence=(1.2, 30))
    async with (
        control_plane(tmp_path, timings=timings) as plane,
        Relay(plane) as wire,
        Follower(wire, timings=timings) as worker,
        Follower(plane, timings=timings) as frozen,
    ):
        wire.swallow_open_connections()
        frozen.subscriber._send_report = lambda: None
        await worker.holds((await plane.apply(policies=[allow("new")])).version)
        await eventually(lambda: frozen.history.count(frozen.history[-1]) > 1)
