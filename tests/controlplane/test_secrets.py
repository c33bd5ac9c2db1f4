"""Tokens, encryption at rest, key rotation and the audit log."""

import base64
import dataclasses
import json
import logging

import anyio
import pytest
import zstandard
from google.protobuf.json_format import MessageToDict

from controlplane.admin.inspector import Inspector
from controlplane.server import serve
from controlplane.state import blobs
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
from toolway.errors import UserError
from toolway.options import ControlOptions
from toolway.secrets.cluster_tokens import VARIABLES
from toolway.secrets.sealing import KeyRing
from toolway.v1 import admin_pb2, sessions_pb2

pytestmark = pytest.mark.anyio

NEW_KEY = "another-secret-key-of-some-length"
READS = ("Get", "List", "Explain", "Summarize", "Wait")


def with_key(secret_key):
    return dataclasses.replace(TOKENS, secret_key=secret_key)


@pytest.mark.parametrize("service", [admin_pb2, sessions_pb2], ids=["admin", "sessions"])
async def test_each_method_takes_only_its_own_tokens(plane, service):
    (described,) = service.DESCRIPTOR.services_by_name.values()
    for method in described.methods:
        name = f"{described.name}.{method.name}"
        others = [TOKENS.retrieval, TOKENS.cluster if service is admin_pb2 else TOKENS.admin]
        if service is sessions_pb2 or not method.name.startswith(READS) or "ApprovalRequest" in name:
            others.append(TOKENS.read_only)
        for token in ("", "wrong", TOKENS.secret_key):
            with refused("UNAUTHENTICATED"):
                await plane.call(name, token=token)
        for token in others:
            with refused("PERMISSION_DENIED"):
                await plane.call(name, token=token)


async def test_a_read_only_token_reads_and_either_of_two_admin_tokens_writes(tmp_path):
    async with control_plane(tmp_path, dataclasses.replace(TOKENS, admin="new, old")) as plane:
        for token in ("new", "old"):
            await plane.call("CreatePolicy", token=token, policy=allow(token))
        assert len((await plane.call("ListPolicies", token=TOKENS.read_only)).policies) == 2


async def test_no_planted_secret_appears_in_any_reply_log_export_or_stored_byte(tmp_path, on_either, caplog):
    caplog.set_level(logging.DEBUG)
    planted = [
        f"planted-secret-{word}" for word in ("bearer", "header", "basic", "env", "oauth", "key", "second")
    ]
    bearer, header, basic, env, oauth, key, second = ({"value": secret} for secret in planted)
    client = {"token_url": "https://id.test/token", "client_id": "me", "client_secret": oauth}
    file = {
        "backends": [
            mcp("docs", credential={"bearer": bearer}, headers={"X-Key": header}),
            rest("pets", "list", credential={"basic": {"username": "me", "password": basic}}),
            rest("shop", "buy", credential={"client_credentials": client}),
            {"name": "local", "command": ["server"], "env": {"TOKEN": env}},
        ],
        "identities": [{"name": "ann", "api_key": key, "api_keys": [{"key": second}]}],
        "policies": [allow("all", subject="identity:ann")],
    }
    quoting = {"docs": OSError(f"401: the token {planted[0]} and the key {planted[1]} are wrong")}
    seen = []
    async with (
        control_plane(tmp_path, audit_log=str(tmp_path / "audit.log"), **on_either) as plane,
        Follower(plane, offers=quoting, allow_commands=True) as worker,
        Follower(plane, role="retrieval") as retrieval,
    ):
        seen += [await plane.apply(**file, dry_run=True), await plane.apply(**file), await plane.settle()]
        seen += [
            await plane.call("ListBackends"),
            await plane.call("ListIdentities"),
            await plane.call("ListTools"),
        ]
        seen += [
            await plane.call("UpdateBackend", backend=file["backends"][0]),
            await plane.call("RotateKeys"),
        ]
        seen += [await plane.call("Explain", tool="pets__list"), await plane.settle(), await plane.export()]
        with refused("INVALID_ARGUMENT") as caught:
            await plane.call("CreateBackend", backend=mcp("bad", headers={"X": {"value": planted[1] + "\n"}}))
        seen += [caught.value.details(), retrieval.snapshot, worker.snapshot.identities]
        assert "the token [secret]" in str(seen)
        assert planted[0] in str(worker.snapshot.backends)

        _, entries = await plane.config.store.scan("")
        seen += [entry.value for entry in entries]
        for digest in {blobs.digest_in(entry.key) for entry in entries if entry.key.startswith(blobs.PREFIX)}:
            blob = await blobs.read(plane.config.store, digest)
            seen.append(
                zstandard.ZstdDecompressor().stream_reader(blob).read()
                if blob.startswith(zstandard.FRAME_HEADER)
                else blob
            )
    seen += [caplog.text, *(path.read_bytes() for path in tmp_path.iterdir())]
    text = b"".join(item if isinstance(item, bytes) else str(item).encode() for item in seen)
    assert b"https://id.test/token" in text
    for secret in (*planted, *dataclasses.astuple(TOKENS)):
        assert secret.encode() not in text
        assert base64.b64encode(secret.encode())[:-4] not in text


async def test_another_secret_key_is_refused_and_the_store_left_alone(tmp_path, on_either):
    async with control_plane(tmp_path, **on_either) as plane:
        version = (await plane.apply(policies=[allow("all")])).version
    with pytest.raises(UserError, match="not the key of this store"):
        async with control_plane(tmp_path, with_key(NEW_KEY), **on_either):
            pass
    async with control_plane(tmp_path, **on_either) as plane:
        assert plane.config.state.version == version


async def test_the_secret_key_is_rotated_by_starting_with_both(tmp_path, on_either):
    file = {
        "backends": [mcp("docs", credential={"bearer": {"value": "the-token"}})],
        "identities": [identity("ann")],
    }
    async with control_plane(tmp_path, **on_either) as plane, Follower(plane) as worker:
        await plane.apply(**file)
        read = MessageToDict(await plane.call("GetBackend", name="docs"))
        session_id = KeyRing(worker.snapshot.sealing_keys).seal(b"session", b"id")
        old_ring = plane.config.state.ring
    async with control_plane(tmp_path, with_key(f"{NEW_KEY},{TOKENS.secret_key}"), **on_either):
        pass
    async with control_plane(tmp_path, with_key(NEW_KEY), **on_either) as plane, Follower(plane) as worker:
        assert worker.snapshot.backends["docs"].credential.bearer.value == "the-token"
        assert not old_ring.is_current(plane.config.state.backends["docs"].credential.bearer.sealed)
        ring = KeyRing(worker.snapshot.sealing_keys)
        assert (ring.open(session_id, b"id"), ring.is_current(session_id)) == (b"session", False)
        assert (await plane.call("UpdateBackend", backend=read)).etag == read["etag"]
        assert len((await plane.apply(**file)).unchanged) == 2
    with pytest.raises(UserError, match="not the key"):
        async with control_plane(tmp_path, **on_either):
            pass


async def test_rotated_sealing_keys_reach_running_workers(plane):
    async with Follower(plane) as worker:
        (old,) = worker.snapshot.sealing_keys
        snapshot = await worker.holds((await plane.call("RotateKeys")).version)
        assert snapshot.sealing_keys[1:] == (old,)


@pytest.mark.parametrize(
    ("env", "etcd", "words"),
    [
        ({}, ("http://127.0.0.1:9",), "Set TOOLWAY_ADMIN_TOKEN, TOOLWAY_CLUSTER_TOKEN"),
        ({"TOOLWAY_ADMIN_TOKEN": "same", "TOOLWAY_CLUSTER_TOKEN": "same"}, (), "must differ"),
        ({"TOOLWAY_ADMIN_TOKEN": ","}, (), "Set TOOLWAY_ADMIN_TOKEN"),
        ({"TOOLWAY_SECRET_KEY": "short"}, (), "at least 16"),
    ],
)
async def test_a_control_plane_does_not_start_with_unsafe_tokens(tmp_path, monkeypatch, env, etcd, words):
    for variable in VARIABLES.values():
        monkeypatch.setenv(variable, env.get(variable, ""))
    with pytest.raises(UserError, match=words):
        await serve(ControlOptions(listen="127.0.0.1:0", data_dir=tmp_path, etcd=etcd))


async def test_each_admin_change_and_refusal_is_one_audit_line(tmp_path):
    log = tmp_path / "audit.log"
    async with control_plane(tmp_path, audit_log=str(log)) as plane:
        await plane.apply("a.yaml", policies=[allow("all")], dry_run=True)
        version = (await plane.apply("a.yaml", policies=[allow("all")])).version
        await plane.call("ListPolicies")
        with refused("PERMISSION_DENIED"):
            await plane.call("DeletePolicy", token=TOKENS.read_only, name="all")
        with refused("NOT_FOUND"):
            await plane.call("DeletePolicy", name="none")
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(line["subject"], line["method"], line["name"], line["outcome"]) for line in lines] == [
        ("admin#1", "Apply", "a.yaml", "ok"),
        ("read_only#1", "DeletePolicy", "", "permission_denied"),
        ("admin#1", "DeletePolicy", "policies/none", "not_found"),
    ]
    assert (lines[0]["created"], lines[0]["version"]) == (["policies/all"], version)


async def test_a_change_is_audited_although_its_caller_hung_up(tmp_path, monkeypatch):
    log = tmp_path / "audit.log"
    monkeypatch.setattr(Inspector, "warnings", lambda *_: anyio.sleep_forever())
    async with control_plane(tmp_path, audit_log=str(log)) as plane:
        call = plane.start("Apply", source="a.yaml", resources={"policies": [allow("all")]})
        await eventually(lambda: plane.config.state.tables["policies"])
        call.cancel()
        await eventually(log.read_text)
    line = json.loads(log.read_text())
    assert (line["name"], line["outcome"], line["created"]) == ("a.yaml", "cancelled", ["policies/all"])
