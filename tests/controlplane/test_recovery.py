"""Restores, names that are used again, and stores that are full or damaged."""

import asyncio
import contextlib
import os
import shlex
import sqlite3
import subprocess

import pytest

from controlplane.store import Full, follow
from controlplane.store.etcd import EtcdStore
from tests.support.control import TOKENS, Follower, control_plane, eventually, identity, mcp, names, refused
from tests.support.gateway import free_port, is_listening, wait_until
from tests.support.needs import program
from tests.support.servers.etcd import Etcd
from toolway.errors import UserError
from toolway.v1.admin_pb2 import RestoreRequest

pytestmark = pytest.mark.anyio

CRM = mcp("crm", credential={"user_secret": {}})


async def store_secret(plane, subject, value="a-secret"):
    await plane.call("Credentials.SetUserSecret", backend="crm", subject=subject, secret={"value": value})


async def has_secret(plane, subject):
    found = await plane.call(
        "Credentials.GetUserCredential", token=TOKENS.cluster, backend="crm", subject=subject
    )
    return bool(found.grant)


def with_key(name, key):
    return identity(name, api_key={"value": key * 20})


async def test_a_credential_follows_its_holder_and_not_the_name(plane):
    async def people(*identities):
        await plane.apply(backends=[CRM], identities=list(identities), prune=True)

    await people(with_key("bob", "a"))
    await store_secret(plane, "bob")
    await people()
    await people(with_key("bob", "b"))
    assert not await has_secret(plane, "identity:bob")
    await people()
    await people(with_key("bob", "a"))
    assert await has_secret(plane, "identity:bob")
    await store_secret(plane, "bob")
    await people(with_key("bob", "c"))
    assert await has_secret(plane, "identity:bob")


async def test_another_issuer_under_an_old_name_gets_no_credential_and_workers_are_told(plane):
    await plane.apply(backends=[CRM], issuers=[{"name": "corp", "url": "https://one.test"}])
    await store_secret(plane, "jwt:corp/7")
    watch = plane.start("Credentials.WatchUserCredentials", token=TOKENS.cluster)
    await watch.read()
    for url, is_held in (("https://two.test", False), ("https://one.test", True)):
        await plane.apply(backends=[CRM], issuers=[{"name": "corp", "url": url}])
        assert await has_secret(plane, "jwt:corp/7") == is_held
        while (await watch.read()).name.subject:
            pass


async def test_a_restore_shows_and_refuses_what_it_would_revive(plane, tmp_path):
    async def restore(onto, **flags):
        return await onto.call("Restore", iter([RestoreRequest(data=backup, replace=True, **flags)]))

    people = [identity(name) for name in ("ann", "bob", "cy", "dee")]
    await plane.apply(
        backends=[CRM], identities=people, issuers=[{"name": "corp", "url": "https://one.test"}]
    )
    for name in ("ann", "cy", "dee"):
        await store_secret(plane, name)
    backup = await plane.export()
    await plane.apply(
        backends=[CRM], identities=[people[0], people[2] | {"expires": "2001-01-01"}, people[3]], prune=True
    )
    await plane.call("Credentials.RevokeUserCredentials", subject="ann")
    await store_secret(plane, "cy", "a-new-secret")
    version = (await plane.call("RotateKeys")).version
    plan = await restore(plane, validate_only=True)
    assert (names(plan.created), names(plan.updated)) == (
        ["identities/bob", "issuers/corp"],
        ["identities/cy"],
    )
    assert plan.revived == [
        "a key of identity:bob",
        "a key of identity:cy",
        "the issuer corp",
        "the credential of identity:ann at crm",
        "the credential of identity:cy at crm",
    ]
    with refused("FAILED_PRECONDITION", "identity:bob"):
        await restore(plane)
    assert plane.config.state.version == version
    await restore(plane, revive=True)
    assert await has_secret(plane, "identity:ann")
    async with control_plane(tmp_path / "new") as new:
        assert not (await restore(new)).revived


async def test_a_restore_names_lifted_bans_and_former_secrets_and_undoes_no_rotation(plane):
    def backend(name, secret):
        return mcp(name, credential={"bearer": {"value": secret}})

    corp = [{"name": "corp", "url": "https://one.test"}]
    await plane.apply(backends=[backend("crm", "leaked"), backend("gone", "good")], issuers=corp)
    backup = await plane.export()
    ban = {"name": "left", "subjects": ["jwt:corp/7"], "deny": ["*"]}
    await plane.apply(backends=[backend("crm", "new")], issuers=corp, policies=[ban], prune=True)
    await plane.call("RotateKeys")
    keys = plane.config.state.keys
    done = await plane.call("Restore", iter([RestoreRequest(data=backup, replace=True, revive=True)]))
    assert done.revived == ["the access of jwt:corp/7", "a former secret of backends/crm"]
    async with Follower(plane) as worker:
        assert worker.snapshot.backends["gone"].credential.bearer.value == "good"
        assert list(worker.snapshot.sealing_keys) == list(keys.sealing)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("cut", "the file is empty"),
        ("removed", "empty, although it held a config"),
        ("garbled", "is damaged"),
        ("DELETE FROM entries", "empty, although it held a config"),
        ("DELETE FROM entries WHERE key = 'config/root'", "its config .* is gone"),
        (
            "INSERT INTO entries VALUES ('sessions/it''s', 1, x'ff')",
            "the record sessions/it's cannot be read",
        ),
        ("UPDATE entries SET value = x'ff' WHERE key LIKE 'cred%'", "the record credentials/crm/"),
    ],
)
async def test_an_emptied_or_damaged_store_is_refused_with_its_cause(tmp_path, damage, cause):
    async with control_plane(tmp_path) as plane:
        await plane.apply(backends=[CRM], identities=[identity("ann")])
        await store_secret(plane, "ann")
    file = tmp_path / "toolway.db"

    def execute(statement):
        with contextlib.closing(sqlite3.connect(file)) as db, db:
            db.execute(statement)

    if damage == "removed":
        file.unlink()
    elif damage in ("cut", "garbled"):
        data = file.read_bytes()
        file.write_bytes(b"" if damage == "cut" else data[:4096] + b"\xff" * (len(data) - 4096))
    else:
        execute(damage)
    with pytest.raises(UserError, match=cause) as refusal:
        async with control_plane(tmp_path):
            pass
    if advice := str(refusal.value).partition("run: ")[2]:
        execute(shlex.split(advice)[-1])
        async with control_plane(tmp_path) as plane:
            assert "ann" in plane.config.state.tables["identities"]


async def test_a_clusters_control_plane_refuses_an_emptied_etcd(tmp_path):
    data = tmp_path / "data"
    with Etcd() as etcd:
        async with control_plane(data, etcd=etcd.urls) as plane:
            await plane.apply(identities=[identity("ann")])
        etcd.ctl("del", "--prefix", "")
        with pytest.raises(UserError, match=r"empty, although it held a config.*--etcd-prefix"):
            async with control_plane(data, etcd=etcd.urls):
                pass
        async with control_plane(data, etcd=etcd.urls, etcd_prefix="/anew/") as plane:
            assert not plane.config.state.tables["identities"]


async def test_a_full_etcd_takes_a_revocation_of_credentials_and_says_how_to_make_room(tmp_path):
    with Etcd(flags=["--quota-backend-bytes=2000000"]) as etcd:
        async with control_plane(tmp_path, etcd=etcd.urls) as plane, Follower(plane):
            await plane.apply(backends=[CRM], identities=[identity("ann"), identity("bob")])
            await store_secret(plane, "bob")
            await store_secret(plane, "ann")
            await plane.call("WorkerTokens.CreateWorkerToken", name="lab", labels={"site": "lab"})
            store, scans = plane.config.store, []
            watcher = asyncio.create_task(follow(store, "quiet/", lambda _, whole: scans.append(whole)))
            with pytest.raises(Full):
                while True:
                    await store.commit({}, {"filler": os.urandom(100_000)})
            with refused("RESOURCE_EXHAUSTED", "etcdctl alarm disarm"):
                await plane.call("DeleteIdentity", name="bob")
            assert (await plane.call("Credentials.RevokeUserCredentials", subject="bob")).revoked == 1
            assert not await has_secret(plane, "identity:bob")
            await plane.call("WorkerTokens.RevokeWorkerToken", name="lab")
            # A user who disconnects an account deletes it only if it has not changed.
            whose = {"backend": "crm", "subject": "identity:ann"}
            revision = (
                await plane.call("Credentials.GetUserCredential", token=TOKENS.cluster, **whose)
            ).revision
            with refused("ABORTED"):
                await plane.call(
                    "Credentials.PutUserCredential", token=TOKENS.cluster, name=whose, revision=1
                )
            await plane.call(
                "Credentials.PutUserCredential", token=TOKENS.cluster, name=whose, revision=revision
            )
            assert not await has_secret(plane, "identity:ann")
            overview = await plane.call("GetOverview")
            assert [each.problem for each in overview.problems if each.about == "store"] == ["it is full"]
            assert scans == [True]
            watcher.cancel()
            etcd.compact()
            etcd.ctl("defrag", "--cluster")
            etcd.ctl("alarm", "disarm")
            assert not (await plane.call("GetStatus")).store_full
            await plane.call("DeleteIdentity", name="bob")


async def test_watches_and_leases_work_through_etcds_grpc_proxy(etcd, on_etcd, tmp_path):
    port = free_port()
    flags = [f"--endpoints={etcd.urls[0]}", f"--listen-addr=127.0.0.1:{port}", f"--data-dir={tmp_path}"]
    with subprocess.Popen(
        [program("etcd"), "grpc-proxy", "start", *flags], stderr=subprocess.DEVNULL
    ) as proxy:
        try:
            wait_until(lambda: is_listening(port))
            async with (
                contextlib.aclosing(EtcdStore([f"http://127.0.0.1:{port}"], on_etcd["etcd_prefix"])) as store,
                contextlib.aclosing(EtcdStore(*on_etcd.values())) as direct,
            ):
                heard = []
                watcher = asyncio.create_task(follow(store, "k", lambda *news: heard.append(news)))
                await eventually(lambda: heard)
                await direct.commit({}, {"k": b"1"})
                await eventually(lambda: heard[-1][0])
                watcher.cancel()
                assert [whole for _, whole in heard] == [True, False]
                await store.beat()
                assert await store.beat()
                # The proxy must not answer a read from its cache.
                for value in (b"2", b"3"):
                    await direct.commit({}, {"k": value})
                    assert (await store.get("k")).value == value
        finally:
            proxy.kill()


async def test_an_etcd_user_can_be_given_before_authentication_is_turned_on():
    with Etcd(flags=["--bcrypt-cost=4"]) as etcd:
        async with contextlib.aclosing(EtcdStore(etcd.urls, user="root", password="pass")) as store:
            await store.commit({}, {"k": b"1"})
            etcd.ctl("user", "add", "root:pass")
            etcd.ctl("auth", "enable")
            assert (await store.get("k")).value == b"1"
            etcd.ctl("--user=root:pass", "auth", "disable")
            await store.commit({}, {"k": b"2"})
