"""The versions that are kept, and going back to one."""

import random
import time

import pytest

from controlplane.catalogs import collector
from controlplane.state import blobs, secret_fields, undo
from controlplane.state.version import KINDS
from tests.support.control import Follower, allow, control_plane, eventually, identity, mcp, refused, rest
from toolway.secrets.stand_ins import stand_in

pytestmark = pytest.mark.anyio

PAT = "the-api-key-of-pat"
TEAM = {"name": "payments", "subjects": ["identity:pat"], "role": "editor", "scope": ["pay-*"]}


def number(plane):
    return plane.config.state.version.number


def told(version):
    return [(change.verb, f"{change.kind}/{change.name}", *change.fields) for change in version.changes]


def content(plane):
    """All that a rollback restores."""
    state, found = plane.config.state, {}
    for kind in KINDS:
        for name, resource in state.tables[kind].items():
            plain = secret_fields.opened(resource, state.ring)
            plain.ClearField("etag")
            plain.ClearField("metadata")
            catalog = state.mount(name).catalog if kind == "backends" else ""
            found[kind, name] = plain, resource.metadata.source, catalog
    return found


async def test_versions_say_who_changed_which_fields_and_no_values(plane):
    await plane.apply(backends=[rest("shop", "list", credential={"bearer": {"value": "first-secret"}})])
    more = {"credential": {"bearer": {"value": "second-secret"}}, "tools": {"list": {"name": "browse"}}}
    changed = [rest("shop", "list", "buy", timeout="5s", **more)]
    expected = [("updated", "backends/shop", "credential.bearer", "timeout", "tools.list", "files")]
    assert told(await plane.apply(backends=changed, dry_run=True)) == expected
    await plane.apply(backends=changed)
    first = await plane.call("ListVersions", page_size=1)
    second = await plane.call("ListVersions", page_token=first.next_page_token)
    assert [(v.author, v.source, told(v)) for v in (*first.versions, *second.versions)] == [
        ("admin#1", "file", expected),
        ("admin#1", "file", [("created", "backends/shop")]),
    ]


async def test_every_kept_version_comes_back_whole(tmp_path, on_either):
    rng, seen = random.Random(3), {}
    async with control_plane(tmp_path, **on_either) as plane:
        for step in range(12):
            secret = {"bearer": {"value": f"secret-{rng.randrange(3)}"}}
            resources = {
                "backends": [rest(n, *rng.sample("abc", 2), credential=secret) for n in rng.sample("xyz", 2)],
                "identities": [identity(name, groups=[rng.choice("gh")]) for name in rng.sample("pqr", 2)],
                "policies": [allow(rng.choice("mn"), f"{rng.choice('xyz')}__*")],
            }
            await plane.apply(prune=True, **resources)
            if step == 6:
                await plane.call("RotateKeys")
            seen[number(plane)] = content(plane)
        await collector.collect(plane.config, time.time())
        await collector.collect(plane.config, time.time() + 2 * collector.GRACE_SECONDS)
        for wanted in rng.sample(sorted(seen), 6):
            await plane.call("Rollback", number=wanted, revive=True)
            assert content(plane) == seen[wanted]


async def test_a_rollback_shows_who_gains_and_revives_no_key_unasked(plane):
    policies = [allow("staff", subject="authenticated")]
    people = [identity("ann"), identity("bob"), identity("pat")]
    await plane.apply(backends=[rest("shop", "buy")], identities=people, policies=policies, admins=[TEAM])
    before = number(plane)
    await plane.call("DeleteIdentity", name="ann")
    await plane.call("UpdateIdentity", identity=identity("bob", suspended=True))
    await plane.call("DeleteAdminRole", name="payments")
    plan = await plane.call("Rollback", number=before, validate_only=True)
    assert plan.revived == ["a key of identity:ann", "a key of identity:bob", "the role admins/payments"]
    [change] = plan.result.access_changes
    assert (sorted(change.subjects), change.gained) == (["identity:ann", "identity:bob"], ["shop__buy"])
    with refused("FAILED_PRECONDITION", "identity:ann"):
        await plane.call("Rollback", number=before)
    await plane.call("DeleteIdentity", name="pat")
    with refused("ABORTED"):
        await plane.call("Rollback", number=before, revive=True, newest=plan.newest)
    with refused("NOT_FOUND"):
        await plane.call("Rollback", number=number(plane) + 1)


async def test_a_rollback_names_the_powers_that_it_gives_back_and_the_oversight_that_it_ends(plane):
    owners = {"name": "owners", "subjects": ["group:root"], "role": "owner"}
    refunds = {"name": "refunds", "by": ["group:finance"]}
    ann = identity("ann", groups=["root", "finance", "support"])
    await plane.apply(identities=[ann], admins=[owners], approvals=[refunds])
    before = number(plane)
    await plane.apply(
        identities=[identity("ann")],
        admins=[owners],
        approvals=[refunds, {"name": "wipes", "by": ["caller"]}],
        guards=[{"name": "private", "inspect": ["results"], "find": ["email"]}],
    )
    plan = await plane.call("Rollback", number=before, validate_only=True)
    assert plan.revived == ["the group finance of identity:ann", "the group root of identity:ann"]
    ended = [warning.split()[0] for warning in plan.result.warnings if "would be deleted" in warning]
    assert ended == ["approvals/wipes", "guards/private"]


async def test_a_dry_run_names_each_file_that_would_undo_the_rollback(plane):
    await plane.apply("untouched.yaml", identities=[identity("ann")])
    await plane.apply("pruned.yaml", identities=[identity("bob")])
    before = number(plane)
    await plane.apply("pruned.yaml", identities=[], prune=True)
    await plane.apply("added.yaml", identities=[identity("cy")])
    await plane.call("CreateIdentity", identity=identity("di"))
    plan = await plane.call("Rollback", number=before, validate_only=True)
    assert [warning for warning in plan.result.warnings if "next apply" in warning] == [
        f"Make the same change in {file}, or its next apply may undo this."
        for file in ("added.yaml", "pruned.yaml")
    ]


async def test_a_team_lists_and_undoes_only_its_own_scope(plane):
    with_secret = mcp("pay-api", credential={"bearer": {"value": "the-owners-secret"}})
    await plane.apply(identities=[identity("pat")], admins=[TEAM], backends=[with_secret])
    with_owners_secret = number(plane)
    await plane.call("UpdateBackend", backend=mcp("pay-api"))
    before = number(plane)
    await plane.call("CreatePolicy", token=PAT, policy=allow("pay-all", "pay-*", subject="authenticated"))
    await plane.call("CreatePolicy", policy=allow("others", "hr__*"))
    versions = (await plane.call("ListVersions", token=PAT)).versions
    assert [(v.author, v.source, v.changes[0].name, v.total_changes) for v in versions] == [
        ("identity:pat", "", "pay-all", 1),
        ("admin#1", "", "pay-api", 1),
        ("admin#1", "", "pay-api", 1),
    ]
    with refused("PERMISSION_DENIED", "only an owner may bring back"):
        await plane.call("Rollback", token=PAT, number=with_owners_secret, revive=True)
    await plane.call("Rollback", token=PAT, number=before)
    assert list(plane.config.state.tables["policies"]) == ["others"]


async def test_the_kept_versions_cannot_fill_the_store(plane, monkeypatch):
    monkeypatch.setattr(undo, "BYTES_KEPT", 100_000)
    rng = random.Random(1)
    for _ in range(30):
        await plane.apply(backends=[mcp("big", description=rng.randbytes(20_000).hex())])
    await collector.collect(plane.config, time.time())
    await collector.collect(plane.config, time.time() + 2 * collector.GRACE_SECONDS)
    _, chunks = await plane.config.store.scan(blobs.PREFIX)
    assert sum(len(chunk.value) for chunk in chunks) < 130_000
    versions = (await plane.call("ListVersions")).versions
    with refused("NOT_FOUND", "not kept"):
        await plane.call("Rollback", number=versions[-1].number - 2)
    assert (await plane.call("Rollback", number=versions[-1].number - 1)).result.updated


async def test_a_dry_run_takes_missing_secrets_to_be_the_stored_ones(plane):
    await plane.apply(backends=[mcp("crm", credential={"bearer": {"value": "the-stored-secret"}})])
    lacking = {"credential": {"bearer": {"value": stand_in()}}}
    backends = [mcp("crm", **lacking), mcp("new", tls={"ca": {"value": stand_in()}})]
    assert told(await plane.apply(backends=backends, dry_run=True)) == [("created", "backends/new")]
    with refused("INVALID_ARGUMENT", "only a dry run"):
        await plane.apply(backends=backends)


async def test_a_suspension_outlasts_an_apply_that_does_not_mention_it(plane):
    await plane.apply(identities=[identity("pat")], admins=[TEAM])
    await plane.call("UpdateIdentity", identity=identity("pat", suspended=True))
    applied = await plane.apply(identities=[identity("pat", groups=["new"])], admins=[TEAM])
    assert "stays suspended" in applied.warnings[0]
    with refused("UNAUTHENTICATED", "suspended"):
        await plane.call("GetStatus", token=PAT)
    await plane.apply(identities=[identity("pat", suspended=False)], admins=[TEAM])
    await plane.call("GetStatus", token=PAT)


async def test_a_policy_expires_on_a_worker_that_has_lost_its_control_plane(plane):
    async with Follower(plane) as worker:
        soon = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3))
        ends = {"lasting": "2999-01-01", "brief": soon, "over": "2001-01-01"}
        applied = await plane.apply(policies=[allow(name) | {"expires": end} for name, end in ends.items()])
        assert "The policy over has expired, and no longer applies." in applied.warnings
        assert "over" not in (await worker.holds(applied.version)).policies
        await plane.stop()
        await eventually(lambda: list(worker.snapshot.policies) == ["lasting"])
