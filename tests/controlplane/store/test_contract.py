"""What both stores promise."""

import asyncio
import contextlib
import os
import socket
import sqlite3

import anyio
import grpc
import pytest

from controlplane.state import blobs
from controlplane.store import (
    MAX_OPERATIONS,
    Compacted,
    Conflict,
    Entry,
    Unavailable,
    batches,
    follow,
    sqlite,
)
from controlplane.store import etcd as etcd_store
from controlplane.store.etcd import EtcdStore
from controlplane.store.sqlite import SqliteStore
from tests.support.control import PATIENCE, eventually
from toolway.errors import UserError
from toolway.v1.etcd_pb2 import EtcdWatch, EtcdWatchReply

pytestmark = pytest.mark.anyio


@pytest.fixture
def reopen(on_either, tmp_path):
    return lambda: EtcdStore(*on_either.values()) if on_either else SqliteStore(tmp_path / "store.db")


@pytest.fixture
async def store(reopen):
    async with contextlib.aclosing(reopen()) as opened:
        yield opened


async def test_a_value_is_read_back_with_the_revision_of_its_write(store):
    first = await store.commit({}, {"a": b"\0\xff", "é": b""})
    second = await store.commit({}, {"b": b"2"})
    assert second > first
    assert await store.get("a") == Entry("a", b"\0\xff", first)
    assert await store.get("é") == Entry("é", b"", first)
    assert await store.get("c") is None


async def test_a_transaction_that_conflicts_writes_nothing(store):
    revision = await store.commit({"a": 0}, {"a": b"1"})
    for stale in ({"a": 0}, {"a": revision + 1}, {"a": revision, "b": revision}):
        with pytest.raises(Conflict):
            await store.commit(stale, {"c": b"x"}, ["a"])
    assert [entry.key for entry in (await store.scan(""))[1]] == ["a"]
    await store.commit({"a": revision, "b": 0}, {"c": b"x"}, ["a", "never there"])
    assert [entry.key for entry in (await store.scan(""))[1]] == ["c"]


async def test_of_many_swaps_from_one_revision_one_wins(store):
    revision = await store.commit({}, {"a": b""})
    swaps = (store.commit({"a": revision}, {"a": bytes([n])}) for n in range(20))
    results = await asyncio.gather(*swaps, return_exceptions=True)
    (winner,) = (n for n, result in enumerate(results) if not isinstance(result, Conflict))
    assert (await store.get("a")).value == bytes([winner])


async def test_a_scan_gives_its_prefix_in_order_across_pages(store, monkeypatch):
    monkeypatch.setattr(etcd_store, "PAGE_SIZE", 7)
    inside = {f"p/{n:03}": b"v" for n in reversed(range(30))} | {"p/\U0001f600": b"v"}
    written = await store.commit({}, inside | {"p": b"", "p0": b"", "o/1": b""})
    revision, entries = await store.scan("p/")
    assert revision >= written
    assert [(entry.key, entry.value) for entry in entries] == sorted(inside.items())
    assert (await store.scan("p/", keys_only=True))[1] == [entry._replace(value=b"") for entry in entries]


async def test_a_watch_gives_every_later_change_of_its_prefix_in_order(store):
    start = await store.commit({}, {"w/old": b""})
    put = await store.commit({}, {"w/a": b"1", "other": b""})
    seen = []
    async with contextlib.aclosing(store.watch("w/", start)) as changes:
        seen += await anext(changes)
        again = await store.commit({}, {"w/a": b"2"})
        gone = await store.commit({}, {}, ["w/a", "w/absent"])
        while len(seen) < 3:
            seen += await anext(changes)
    assert seen == [Entry("w/a", b"1", put), Entry("w/a", b"2", again), Entry("w/a", b"", gone, deleted=True)]


async def test_a_watch_from_a_compacted_revision_says_so(store, request, monkeypatch):
    monkeypatch.setattr(sqlite, "HISTORY_BYTES", 300)
    start = await store.commit({}, {"a": b""})
    for _ in range(3):
        await store.commit({}, {"a": b""})
    if store.shared:
        request.getfixturevalue("etcd").compact()
    with pytest.raises(Compacted):
        await anext(store.watch("a", start))


async def test_following_starts_with_everything_and_goes_on_with_changes(store):
    await store.commit({}, {"f/1": b""})
    got = []
    task = asyncio.create_task(
        follow(store, "f/", lambda entries, whole: got.append((entries[0].key, whole)))
    )
    await eventually(lambda: got)
    await store.commit({}, {"f/2": b""})
    await eventually(lambda: len(got) > 1)
    task.cancel()
    assert got == [("f/1", True), ("f/2", False)]


async def test_transactions_have_the_limits_of_etcd(store):
    await store.commit({}, {str(n): b"" for n in range(MAX_OPERATIONS)})
    await store.commit({}, {"large": bytes(1_570_000)})
    for put in ({str(n): b"" for n in range(MAX_OPERATIONS + 1)}, {"large": bytes(1_600_000)}):
        with pytest.raises(ValueError, match="at most"):
            await store.commit({}, put)


async def test_batches_fit_those_limits_with_a_comparison_for_each_key(store):
    items = [(f"k/{n}", bytes(400_000 if n % 50 == 0 else 10)) for n in range(400)]
    for batch in batches(items):
        await store.commit(dict.fromkeys(batch, 0), batch)
    assert len((await store.scan("k/", keys_only=True))[1]) == 400


async def test_a_blob_larger_than_a_transaction_comes_back_whole_or_not_at_all(store):
    data = os.urandom(3_500_000)
    digest = blobs.digest_of(data)
    await blobs.write(store, {digest: data})
    assert await blobs.read(store, digest) == data
    await store.commit({}, {}, [f"blobs/{digest}/000003"])
    with pytest.raises(blobs.MissingBlob):
        await blobs.read(store, digest)


async def test_values_and_revisions_outlast_the_process(reopen):
    async with contextlib.aclosing(reopen()) as store:
        kept = await store.commit({}, {"a": b"1", "b": b""})
        last = await store.commit({}, {}, ["b"])
    async with contextlib.aclosing(reopen()) as store:
        assert await store.get("a") == Entry("a", b"1", kept)
        assert await store.commit({}, {"b": b""}) > last


async def test_prefixes_keep_two_stores_on_one_etcd_apart(etcd, on_etcd):
    prefix = on_etcd["etcd_prefix"].rstrip("/")
    async with (
        contextlib.aclosing(EtcdStore(etcd.urls, prefix)) as short,
        contextlib.aclosing(EtcdStore(etcd.urls, prefix + "x")) as long,
    ):
        await long.commit({}, {"a": b""})
        assert (await short.scan(""))[1] == []


async def test_a_stream_to_etcd_that_fails_leaves_no_task_behind(etcd):
    async with contextlib.aclosing(EtcdStore(etcd.urls)) as store:
        before = asyncio.all_tasks()
        call = store._stream(0, "Watch/Watch", EtcdWatch(), EtcdWatchReply, timeout=0.5)
        started = asyncio.all_tasks() - before
        with pytest.raises(grpc.RpcError):
            await call.read()
        assert started
        await eventually(lambda: all(task.done() for task in started))


async def test_a_sqlite_file_serves_one_control_plane(tmp_path):
    async with contextlib.aclosing(SqliteStore(tmp_path / "store.db")):
        with pytest.raises(UserError, match="Another control plane"):
            SqliteStore(tmp_path / "store.db")


async def test_a_file_that_is_no_database_is_refused_untouched(tmp_path):
    path = tmp_path / "store.db"
    path.write_bytes(b"my notes" * 100)
    with pytest.raises(UserError, match="not a database"):
        SqliteStore(path)
    assert path.read_bytes() == b"my notes" * 100


async def test_a_sqlite_file_with_newer_tables_is_refused_untouched(tmp_path):
    path = tmp_path / "store.db"
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript("CREATE TABLE later (key); PRAGMA user_version = 2;")
    before = path.read_bytes()
    with pytest.raises(UserError, match="Upgrade toolway"):
        SqliteStore(path)
    assert path.read_bytes() == before


async def test_a_watch_that_is_still_connecting_ends_when_its_member_is_given_up(etcd):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        urls = [f"http://127.0.0.1:{mute.getsockname()[1]}", *etcd.urls]
        async with contextlib.aclosing(EtcdStore(urls)) as store:
            with pytest.raises(Unavailable), anyio.fail_after(PATIENCE):
                await anext(store.watch("a", 1))
