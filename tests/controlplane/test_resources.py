"""The standard methods and Apply."""

import asyncio
import json
import os
import threading

import anyio
import psutil
import pytest
from google.protobuf.json_format import MessageToDict

from controlplane.catalogs import compile_pool
from tests.support.control import (
    TOKENS,
    Follower,
    allow,
    control_plane,
    eventually,
    identity,
    mcp,
    names,
    refused,
    rest,
)
from tests.support.needs import program
from toolway.identity import hash_key

pytestmark = pytest.mark.anyio

SAMPLES = {
    ("Backend", "Backends", "backend"): (mcp("one"), {"description": "Changed"}),
    ("Identity", "Identities", "identity"): (identity("one"), {"groups": ["changed"]}),
    ("Policy", "Policies", "policy"): (allow("one"), {"allow": ["changed__*"]}),
    ("Issuer", "Issuers", "issuer"): ({"name": "one", "url": "https://id.test"}, {"audiences": ["changed"]}),
    ("Toolset", "Toolsets", "toolset"): ({"name": "one", "tools": ["*"]}, {"tools": ["changed__*"]}),
    ("Limit", "Limits", "limit"): ({"name": "one", "concurrency": 1}, {"concurrency": 2}),
    ("RewriteRule", "RewriteRules", "rewrite_rule"): (
        {"name": "one", "pattern": "a", "words": "b"},
        {"words": "c"},
    ),
    ("Prerequisite", "Prerequisites", "prerequisite"): (
        {"name": "one", "tool": "a__b", "requires": "a__c"},
        {"remove": True},
    ),
}


@pytest.mark.parametrize(("kind", "plural", "field"), SAMPLES)
async def test_each_kind_has_the_five_standard_methods(plane, kind, plural, field):
    resource, change = SAMPLES[kind, plural, field]
    await plane.call(f"Create{kind}", **{field: resource}, validate_only=True)
    with refused("NOT_FOUND"):
        await plane.call(f"Update{kind}", **{field: resource})
    created = await plane.call(f"Create{kind}", **{field: resource})
    with refused("ALREADY_EXISTS"):
        await plane.call(f"Create{kind}", **{field: resource})
    assert await plane.call(f"Get{kind}", name="one") == created

    edited = MessageToDict(created) | change
    updated = await plane.call(f"Update{kind}", **{field: edited})
    assert MessageToDict(updated).items() >= change.items()
    assert updated.metadata.create_time == created.metadata.create_time
    assert list((await plane.call(f"List{plural}")).ListFields()[0][1]) == [updated]
    with refused("ABORTED"):
        await plane.call(f"Update{kind}", **{field: edited})
    with refused("ABORTED"):
        await plane.call(f"Delete{kind}", name="one", etag=created.etag)

    await plane.call(f"Delete{kind}", name="one", validate_only=True)
    await plane.call(f"Delete{kind}", name="one", etag=updated.etag)
    with refused("NOT_FOUND"):
        await plane.call(f"Get{kind}", name="one")


async def test_pages_skip_nothing_when_resources_go_between_them(plane):
    await plane.apply(policies=[allow(f"p{n}") for n in range(7)])
    seen, token = [], ""
    while True:
        page = await plane.call("ListPolicies", page_size=3, page_token=token)
        seen += [policy.name for policy in page.policies]
        await plane.call("DeletePolicy", name=seen[-1])
        if not (token := page.next_page_token):
            break
    assert seen == [f"p{n}" for n in range(7)]
    for bad in ({"page_token": "made up"}, {"page_token": "é"}, {"page_size": -1}):
        with refused("INVALID_ARGUMENT"):
            await plane.call("ListPolicies", **bad)


async def test_an_apply_with_faults_names_each_and_changes_nothing(plane):
    before = plane.config.state
    with refused("INVALID_ARGUMENT", "backends/Bad: name", "policies/empty: "):
        await plane.apply(backends=[mcp("good"), mcp("Bad")], policies=[{"name": "empty"}])
    with refused("INVALID_ARGUMENT", "backends/broken: "):
        await plane.apply(backends=[rest("good", "a"), rest("broken", files={"api.json": "e30="})])
    with refused("INVALID_ARGUMENT", "two resources"):
        await plane.apply(policies=[allow("twice"), allow("twice")])
    assert await plane.config.latest() is before


async def test_resources_that_clash_are_refused_whichever_comes_second(plane):
    await plane.apply(backends=[mcp("docs")], identities=[identity("ann")])
    with refused("INVALID_ARGUMENT", "docs"):
        await plane.call("CreateToolset", toolset={"name": "docs", "tools": ["*"]}, validate_only=True)
    with refused("INVALID_ARGUMENT", "same API key"):
        await plane.call("CreateIdentity", identity=identity("ann") | {"name": "bob"})


async def test_an_unchanged_file_changes_and_compiles_nothing_even_after_a_restart(
    tmp_path, on_either, monkeypatch
):
    file = {
        "backends": [rest("pets", "list", credential={"bearer": {"value": "s3cret"}})],
        "identities": [identity("ann")],
        "policies": [allow("all")],
    }
    async with control_plane(tmp_path, **on_either) as plane:
        first = await plane.apply(**file)
    monkeypatch.setattr(compile_pool, "build", None)
    async with control_plane(tmp_path, **on_either) as plane:
        again = await plane.apply(**file)
        assert (again.version, names(again.unchanged)) == (first.version, names(first.created))
        file["backends"][0] |= {"timeout": "3s", "credential": {"bearer": {"value": "rotated"}}}
        assert names((await plane.apply(**file)).updated) == ["backends/pets"]


async def test_a_changed_document_alone_updates_its_backend(plane):
    await plane.apply(backends=[rest("pets", "list")])
    assert names((await plane.apply(backends=[rest("pets", "list", "add")])).updated) == ["backends/pets"]
    assert (await plane.call("ListTools")).total_size == 2


async def test_only_its_own_source_prunes_a_resource_and_only_when_told(plane):
    await plane.apply("a.yaml", policies=[allow("stays"), allow("goes")])
    await plane.apply("b.yaml", policies=[allow("other")])
    await plane.call("CreatePolicy", policy=allow("by-hand"))
    await plane.call("UpdatePolicy", policy=allow("goes", "edited__*"))
    with refused("FAILED_PRECONDITION", "policies/goes", "--prune", "--keep"):
        await plane.apply("a.yaml", policies=[allow("stays")])
    for way in ("dry_run", "keep"):
        assert names((await plane.apply("a.yaml", policies=[allow("stays")], **{way: True})).orphaned) == [
            "policies/goes"
        ]
    assert names((await plane.apply("a.yaml", policies=[allow("stays")], prune=True)).deleted) == [
        "policies/goes"
    ]
    assert not (await plane.apply("")).orphaned
    assert sorted(plane.config.state.tables["policies"]) == ["by-hand", "other", "stays"]


async def test_a_resource_that_moves_to_another_file_is_pointed_out_and_not_pruned_by_the_first(plane):
    await plane.apply("a.yaml", policies=[allow("moves")])
    moved = await plane.call(
        "Apply", resources={"policies": [allow("moves")]}, source="b.yaml", take_over=True
    )
    assert "taken over from a.yaml" in moved.warnings[0]
    assert not (await plane.apply("a.yaml", prune=True)).deleted


async def test_a_dry_run_shows_who_gains_and_loses_tools_and_stores_nothing(plane):
    file = {"backends": [rest("pets", "list", "drop")], "identities": [identity("ann")]}
    await plane.apply(**file, policies=[allow("p", "pets__list", subject="identity:ann")])
    before = await plane.config.store.scan("")
    policies = [allow("p", "pets__drop", "pets__typo", subject="identity:ann")]
    reply = await plane.apply(**file, policies=policies, dry_run=True)
    (change,) = reply.access_changes
    assert (change.subjects, change.gained, change.lost) == (["identity:ann"], ["pets__drop"], ["pets__list"])
    assert any("pets__typo" in warning for warning in reply.warnings)
    assert await plane.config.store.scan("") == before


async def test_a_resource_sent_back_as_it_was_read_keeps_its_secrets_and_document(plane):
    secrets = {"credential": {"bearer": {"value": "the-token"}}, "headers": {"X-Key": {"value": "the-key"}}}
    read = MessageToDict(await plane.call("CreateBackend", backend=rest("pets", "list", **secrets)))
    assert "files" not in read
    await plane.call("UpdateBackend", backend=read | {"trustHints": True})
    async with Follower(plane) as worker:
        backend = worker.snapshot.backends["pets"]
        assert (backend.credential.bearer.value, backend.headers["X-Key"].value) == ("the-token", "the-key")
        assert list(worker.snapshot.tools) == ["pets__list"]
    with refused("INVALID_ARGUMENT", "no stored secret"):
        await plane.call("CreateBackend", backend=mcp("thief", credential=read["credential"]))


async def test_removing_one_of_several_redacted_keys_removes_that_one(plane):
    keys = [{"key": {"value": word * 8}} for word in ("old", "new")]
    read = MessageToDict(await plane.call("CreateIdentity", identity={"name": "ann", "api_keys": keys}))
    await plane.call("UpdateIdentity", identity=read | {"apiKeys": read["apiKeys"][1:]})
    (kept,) = plane.config.state.tables["identities"]["ann"].api_keys
    assert kept.key.sealed == hash_key("new" * 8)


async def test_an_apply_far_larger_than_a_transaction_arrives_as_one_version(tmp_path, on_either):
    async with control_plane(tmp_path, **on_either) as plane, Follower(plane) as worker:
        padding = [{"name": f"r{n}", "pattern": "a", "words": os.urandom(200_000).hex()} for n in range(10)]
        reply = await plane.apply(identities=[identity(f"i{n}") for n in range(1000)], rewrite_rules=padding)
        snapshot = await worker.holds(reply.version)
        assert (len(set(worker.history)), len(snapshot.identities), len(snapshot.rewrite_rules)) == (
            2,
            1000,
            10,
        )


async def test_a_slow_compile_holds_up_no_revocation(plane, monkeypatch):
    compiling, may_finish, real = threading.Event(), threading.Event(), compile_pool.build

    def slow(job):
        assert not compiling.is_set(), "compiled twice"
        compiling.set()
        may_finish.wait(60)
        return real(job)

    monkeypatch.setattr(compile_pool, "build", slow)
    await plane.call("CreatePolicy", policy=allow("revoked"))
    async with Follower(plane) as worker:
        applying = asyncio.ensure_future(plane.apply(backends=[rest("pets", "list")]))
        await eventually(compiling.is_set)
        await plane.call("DeletePolicy", name="revoked")
        await eventually(lambda: not worker.snapshot.policies)
        may_finish.set()
        snapshot = await worker.holds((await applying).version)
        assert (list(snapshot.tools), dict(snapshot.policies)) == (["pets__list"], {})


async def test_a_large_document_compiles_in_another_process_and_its_faults_come_back(plane, monkeypatch):
    monkeypatch.setattr(compile_pool, "THREAD_BYTES", 0)
    await plane.apply(backends=[rest("pets", "list")])
    assert (await plane.call("GetTool", name="pets__list")).path == "/list"
    with refused("INVALID_ARGUMENT", "backends/pets: ", "nope"):
        await plane.apply(backends=[rest("pets", "list", tools={"list": {"hidden": ["nope"]}})])
    children = psutil.process_iter(["ppid", "cmdline"])
    assert compile_pool.__name__ not in str([c.info for c in children if c.info["ppid"] == os.getpid()])


async def test_grpcurl_needs_only_reflection_and_a_token(plane):
    command = [program("grpcurl"), "-plaintext", "-H", f"authorization: Bearer {TOKENS.admin}", "-d"]

    async def run(method, request):
        done = await anyio.run_process([*command, json.dumps(request), plane.address, method])
        return json.loads(done.stdout)

    assert (await run("toolway.v1.Admin/CreateBackend", {"backend": mcp("docs")}))["name"] == "docs"
    assert await run("grpc.health.v1.Health/Check", {"service": "toolway.v1.Admin"}) == {"status": "SERVING"}
