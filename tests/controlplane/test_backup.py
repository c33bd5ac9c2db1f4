"""Export, restore, the format version, and the collection of blobs."""

import contextlib
import dataclasses
import hashlib

import msgspec
import pytest

from controlplane.admin import backup
from controlplane.catalogs import collector
from controlplane.state import blobs, undo
from controlplane.state.repository import ROOT
from controlplane.state.version import FORMAT
from controlplane.store.etcd import EtcdStore
from controlplane.store.sqlite import SqliteStore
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
)
from tests.support.gateway import free_port
from toolway.cluster.config_version import ConfigVersion
from toolway.errors import UserError
from toolway.v1.stored_pb2 import Root

pytestmark = pytest.mark.anyio

FILE = {
    "backends": [rest("pets", "list", credential={"bearer": {"value": "the-token"}}), mcp("docs")],
    "identities": [identity("ann")],
    "policies": [allow("all")],
}
HOUR = collector.GRACE_SECONDS


async def test_everything_moves_from_sqlite_to_etcd_and_back(tmp_path, on_etcd):
    async with (
        control_plane(tmp_path / "first") as plane,
        Follower(plane, offers={"docs": ["find"]}) as worker,
    ):
        await plane.apply(**FILE)
        await plane.settle()
        session = await plane.call(
            "Sessions.PutSession", token=TOKENS.cluster, id="s", subject="identity:ann"
        )
        await plane.config.store.commit(
            {}, {"credentials/docs/ann": plane.config.state.ring.seal(b"grant", b"")}
        )
        original, file = worker.snapshot, await plane.export()
    for options in (on_etcd, {}):
        async with control_plane(tmp_path / "second", **options) as plane:
            assert (await plane.restore(file)).resources == 4
            file = await plane.export()
            assert await plane.call("Sessions.GetSession", token=TOKENS.cluster, id="s") == session
            grant = await plane.config.store.get("credentials/docs/ann")
            assert plane.config.state.ring.open(grant.value, b"") == b"grant"
            assert len((await plane.apply(**FILE)).unchanged) == 4
            async with Follower(plane, offers={"docs": ["find"]}) as worker:
                restored = dataclasses.replace(worker.snapshot, version=original.version)
                assert dataclasses.asdict(restored) == dataclasses.asdict(original)


async def test_a_restore_overwrites_only_when_told_and_workers_take_it_as_newer(plane):
    await plane.apply(policies=[allow("then")])
    file = await plane.export()
    await plane.apply(policies=[allow("now")], prune=True)
    await plane.call("Sessions.PutSession", token=TOKENS.cluster, id="since")
    async with Follower(plane) as worker:
        before = worker.snapshot.version
        with refused("FAILED_PRECONDITION", "replace"):
            await plane.restore(file)
        snapshot = await worker.holds((await plane.restore(file, replace=True)).version)
    assert list(snapshot.policies) == ["then"]
    assert ConfigVersion(before).is_behind(snapshot.version)
    with refused("NOT_FOUND"):
        await plane.call("Sessions.GetSession", token=TOKENS.cluster, id="since")


def edited(file, edit):
    content = msgspec.msgpack.decode(file[len(backup.MAGIC) + 32 :], type=backup.Backup)
    edit(content)
    body = msgspec.msgpack.encode(content)
    return backup.MAGIC + hashlib.sha256(body).digest() + body


async def test_a_backup_that_is_damaged_newer_or_under_another_key_changes_nothing(tmp_path, plane):
    await plane.apply(**FILE)
    file, newer = await plane.export(), Root(format=FORMAT + 1).SerializeToString()
    async with control_plane(tmp_path / "other", dataclasses.replace(TOKENS, secret_key="x" * 20)) as other:
        foreign = await other.export()
    before = await plane.config.store.scan("")
    for bad, code, words in [
        (b"backends: []", "INVALID_ARGUMENT", "not a toolway backup"),
        (file[:-10], "INVALID_ARGUMENT", "incomplete"),
        (edited(file, lambda content: content.blobs.popitem()), "INVALID_ARGUMENT", "missing"),
        (
            edited(file, lambda content: setattr(content, "root", newer)),
            "FAILED_PRECONDITION",
            "Upgrade toolway",
        ),
        (foreign, "FAILED_PRECONDITION", "not the key of this backup"),
    ]:
        with refused(code, words):
            await plane.restore(bad, replace=True)
    assert await plane.config.store.scan("") == before


async def test_a_store_of_a_newer_format_is_refused_untouched(tmp_path, on_either):
    def opened():
        return EtcdStore(*on_either.values()) if on_either else SqliteStore(tmp_path / "toolway.db")

    async with contextlib.aclosing(opened()) as store:
        await store.commit({}, {ROOT: Root(format=FORMAT + 1).SerializeToString()})
        _, before = await store.scan("")
    with pytest.raises(UserError, match=f"has format {FORMAT + 1}"):
        async with control_plane(tmp_path, **on_either):
            pass
    async with contextlib.aclosing(opened()) as store:
        assert (await store.scan(""))[1] == before


async def test_a_store_that_was_emptied_serves_its_last_config_until_it_is_restored(tmp_path, etcd, on_etcd):
    async with control_plane(tmp_path, **on_etcd) as plane, Follower(plane) as worker:
        await worker.holds((await plane.apply(policies=[allow("all")])).version)
        file = await plane.export()
        etcd.ctl("del", "--prefix", on_etcd["etcd_prefix"])
        with refused("UNAVAILABLE", "lost its config"):
            await plane.call("ListPolicies")
        assert list(worker.snapshot.policies) == ["all"]
        assert list((await worker.holds((await plane.restore(file)).version)).policies) == ["all"]


async def test_a_sqlite_file_copied_back_is_noticed_by_a_worker_that_is_ahead(tmp_path):
    listen, database = f"127.0.0.1:{free_port()}", tmp_path / "toolway.db"
    async with control_plane(tmp_path) as plane:
        await plane.apply(policies=[allow("then")])
    copy = database.read_bytes()
    async with control_plane(tmp_path, listen=listen) as plane, Follower(plane) as worker:
        ahead = await worker.holds((await plane.apply(policies=[allow("now")], prune=True)).version)
        await plane.stop()
        database.write_bytes(copy)
        async with control_plane(tmp_path, listen=listen):
            await eventually(lambda: list(worker.snapshot.policies) == ["then"])
    assert ConfigVersion(ahead.version).is_behind(worker.snapshot.version)


async def test_blobs_are_collected_an_hour_after_their_last_use_and_not_before(
    tmp_path, on_either, monkeypatch
):
    monkeypatch.setattr(undo, "VERSIONS_KEPT", 0)
    async with control_plane(tmp_path, **on_either) as plane:

        async def left_at(hours):
            await collector.collect(plane.config, hours * HOUR)
            return {blobs.digest_in(entry.key) for entry in (await plane.config.store.scan(blobs.PREFIX))[1]}

        await plane.apply(backends=[rest("pets", "old")])
        old = plane.config.state.blobs
        await left_at(1)
        await plane.apply(backends=[rest("pets", "new")])
        unfinished = blobs.digest_of(b"of an apply under way")
        await blobs.write(plane.config.store, {unfinished: b"of an apply under way"})
        assert await left_at(1.9) >= old | {unfinished}
        assert await left_at(2) >= old | plane.config.state.blobs | {unfinished}
        assert await left_at(3) == plane.config.state.blobs
        await plane.apply(backends=[rest("pets", "old")])
        assert await left_at(4) >= plane.config.state.blobs


async def test_a_key_rotation_during_an_export_loses_no_credential(plane, monkeypatch):
    store = plane.config.store
    scan = store.scan

    async def after_a_rotation(prefix, **options):
        if prefix == "credentials/":
            monkeypatch.setattr(store, "scan", scan)
            await plane.call("RotateKeys")
            await store.commit({}, {"credentials/docs/ann": plane.config.state.ring.seal(b"grant", b"")})
        return await scan(prefix, **options)

    await plane.apply(**FILE)
    monkeypatch.setattr(store, "scan", after_a_rotation)
    await plane.restore(await plane.export(), replace=True)
    assert plane.config.state.ring.open((await store.get("credentials/docs/ann")).value, b"") == b"grant"


async def test_credentials_that_outlived_a_prune_are_overwritten_only_when_told(plane):
    file = await plane.export()
    await plane.config.store.commit({}, {"credentials/docs/ann": b""})
    with refused("FAILED_PRECONDITION", "credentials", "replace"):
        await plane.restore(file)
    assert await plane.config.store.get("credentials/docs/ann")
