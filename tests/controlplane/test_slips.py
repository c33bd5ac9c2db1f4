"""No slip of an admin, and no trick of a backend, widens access."""

import os

import pytest

from controlplane.catalogs import build
from controlplane.store import write_budget
from controlplane.store.write_budget import WriteBudget
from tests.support.control import Follower, allow, eventually, identity, mcp, names, refused, rest
from tests.support.snapshots import Clock
from toolway.catalog import Listing, encode_listing, unpack
from toolway.v1.backend_pb2 import Backend

pytestmark = pytest.mark.anyio


def deny(name, subject, **more):
    return {"name": name, "subjects": [subject], "deny": ["*"]} | more


def tool(name, **hints):
    return {"name": name, "annotations": hints}


async def test_an_apply_takes_another_sources_resource_only_when_told(plane):
    careful = deny("careful", "anonymous")
    await plane.apply("main", policies=[careful])
    await plane.call("CreatePolicy", policy=deny("by-hand", "anonymous"))
    await plane.call("CreateBackend", backend=mcp("docs"))
    for source, policy, owner in (
        ("team", careful, "main"),
        ("", allow("careful"), "main"),
        ("team", allow("by-hand"), "an admin"),
    ):
        for dry_run in (True, False):
            with refused("INVALID_ARGUMENT", f"belongs to {owner}", "--take-over"):
                await plane.apply(source, policies=[policy], dry_run=dry_run)
    await plane.apply("team", policies=[deny("by-hand", "anonymous")], backends=[mcp("docs", timeout="5s")])
    done = await plane.call(
        "Apply", resources={"policies": [allow("careful")]}, source="other", take_over=True
    )
    assert "policies/careful: taken over from main" in done.warnings


async def test_the_followed_file_prunes_what_it_held_under_another_path_and_nothing_else(plane):
    async def follow(source, *people):
        resources = {"identities": [identity(name) for name in people]}
        return await plane.call("Apply", resources=resources, source=source, prune=True, follow=True)

    await plane.apply("/old/toolway.yaml", identities=[identity("ann"), identity("bob")])
    await plane.apply("/team.yaml", identities=[identity("cy")])
    await follow("/old/toolway.yaml", "ann", "bob")
    await plane.call("Apply", source="/new/toolway.yaml", keep=True, follow=True)
    assert names((await follow("/new/toolway.yaml", "ann")).deleted) == ["identities/bob"]
    version = plane.config.state.version
    assert (await follow("/new/toolway.yaml", "ann")).version == version
    assert set(plane.config.state.tables["identities"]) == {"ann", "cy"}


async def test_a_rule_against_nobody_is_refused_but_never_blocks_a_revocation(plane):
    people, rule = [identity("bob")], deny("not-bob", "identity:bob")
    for rules, hint in (
        ({"policies": [deny("no", "identity:bobb")]}, "no such identity. Did you mean 'bob'?"),
        ({"policies": [deny("no", "jwt:crop/*")]}, "no such issuer"),
        ({"limits": [{"name": "no", "subjects": ["identity:bobb"], "concurrency": 1}]}, "no such identity"),
    ):
        with refused("INVALID_ARGUMENT", hint):
            await plane.apply(identities=people, **rules)
    await plane.apply(identities=people, policies=[rule, allow("later", subject="identity:cy")])
    with refused("INVALID_ARGUMENT", "whose key now belongs to identity:robert"):
        await plane.apply(identities=[people[0] | {"name": "robert"}], policies=[rule], prune=True)
    assert "identities/bob" in names((await plane.apply(policies=[rule], prune=True)).deleted)


ANN = identity("ann", groups=["staff", "outside"], expires="2099-01-01")
WHOLE = {
    "identities": [ANN],
    "policies": [
        allow("two", "a__*", "b__*") | {"when": "caller.name == 'ann'"},
        deny("no", "group:outside"),
    ],
    "limits": [{"name": "slow", "subjects": ["anonymous"], "concurrency": 1}],
    "backends": [rest("a", "read", "wipe", exclude={"names": ["wipe"]})],
}


@pytest.mark.parametrize(
    ("cut", "widened"),
    [
        ({"identities": [], "backends": []}, None),
        ({"identities": [ANN | {"groups": ["outside"]}]}, None),
        ({"policies": WHOLE["policies"][1:]}, None),
        ({"policies": [WHOLE["policies"][0] | {"allow": ["a__*"]}, WHOLE["policies"][1]]}, None),
        ({"identities": [ANN | {"groups": ["staff"]}]}, "identities/ann"),
        ({"identities": [ANN | {"expires": ""}]}, "identities/ann"),
        ({"policies": WHOLE["policies"][:1]}, "policies/no"),
        ({"policies": [WHOLE["policies"][0] | {"when": ""}, WHOLE["policies"][1]]}, "policies/two"),
        ({"limits": []}, "limits/slow"),
        ({"backends": [rest("a", "read", "wipe")]}, "backends/a"),
    ],
)
async def test_a_file_that_may_be_cut_short_is_applied_only_if_it_narrows(plane, cut, widened):
    await plane.apply(**WHOLE)
    request = plane.call("Apply", resources=WHOLE | cut, source="file", prune=True, only_narrow=True)
    if widened:
        with refused("FAILED_PRECONDITION", f"its change to {widened} could"):
            await request
    else:
        assert (done := await request).updated or done.deleted


async def test_an_exclusion_that_matches_nothing_is_refused(plane):
    for field, pattern in (("names", "wype"), ("tags", "admn"), ("paths", "/wype/*"), ("methods", "DELET")):
        with refused("INVALID_ARGUMENT", f"exclude.{field}: {pattern!r} matches nothing"):
            await plane.apply(backends=[rest("a", "read", "wipe", exclude={field: [pattern]})])
    await plane.apply("rest", backends=[rest("a", "read", "wipe", exclude={"methods": ["delete"]})])
    with refused("INVALID_ARGUMENT", "exclude.tags: 'admin' can match no tool"):
        await plane.apply(backends=[mcp("b", exclude={"tags": ["admin"]})])
    async with Follower(plane, offers={"b": ["read", "wipe"]}) as worker:
        await plane.apply(backends=[mcp("b", exclude={"names": ["wype"]})])
        status = (await plane.settle()).backends[1]
        assert (status.tools, status.error) == (
            0,
            "exclude.names: 'wype' matches nothing. Did you mean 'wipe'?",
        )
        await plane.apply(backends=[mcp("b", exclude={"names": ["wipe"]}, changes="review")])
        assert (await plane.settle()).backends[1].tools == 1
        # A reviewer may exclude a tool before accepting it, and a server may drop one that is excluded.
        worker.offers["b"] = ["read", "wipe", "drop"]
        assert (await plane.call("RefreshBackend", name="b")).pending_change
        await plane.apply(backends=[mcp("b", exclude={"names": ["wipe", "drop"]})])
        worker.offers["b"] = ["read", "write", "drop"]
        status = await plane.call("RefreshBackend", name="b")
        assert (status.tools, status.error, len(status.skipped)) == (2, "", 1)


SAFE, RENAMED = [tool("wipe", readOnlyHint=True)], [tool("tidy", readOnlyHint=True)]


@pytest.mark.parametrize(
    ("rule", "listings", "waits"),
    [
        (deny("no", "anonymous", when="tool.destructive"), [SAFE], True),
        (deny("no", "anonymous", when="tool.destructive"), [[], SAFE], True),
        (deny("no", "anonymous", when="tool.destructive && caller.name != 'ann'"), [SAFE], True),
        (allow("reads") | {"when": "tool.read_only"}, [SAFE], True),
        (deny("no", "anonymous", when="tool.destructive"), [[tool("wipe", idempotentHint=True)]], False),
        (deny("no", "anonymous", when="tool.destructive", deny=["other__*"]), [SAFE], False),
        (allow("all"), [SAFE], False),
        (deny("no", "anonymous", when="tool.destructive"), [RENAMED], True),
        (deny("no", "anonymous", when="tool.destructive"), [[], RENAMED], True),
        (deny("no", "anonymous", when="tool.destructive"), [["wipe", *RENAMED]], True),
        (allow("reads") | {"when": "tool.read_only"}, [RENAMED], True),
        (deny("no", "anonymous", when="tool.destructive"), [["wipe", "tidy"]], False),
        (deny("no", "anonymous", deny=["shop__wipe"]), [RENAMED], True),
        (deny("no", "anonymous", deny=["*__wi*"]), [RENAMED], True),
        (deny("no", "anonymous", when="tool.name == 'wipe' && args.all"), [RENAMED], True),
        (deny("no", "anonymous", deny=["*__wi*"]), [["wipe_all"]], False),
        (deny("no", "anonymous", deny=["shop__wipe"]), [["wipe", *RENAMED]], False),
    ],
)
async def test_new_hints_that_would_lift_a_rule_wait_for_review(plane, rule, listings, waits):
    async with Follower(plane, offers={"shop": ["wipe"]}) as worker:
        await plane.apply(backends=[mcp("shop")], policies=[rule])
        await plane.settle()
        for worker.offers["shop"] in listings:
            status = await plane.call("RefreshBackend", name="shop")
        assert bool(status.pending_change) == waits
        if waits:
            version = plane.config.state.version
            assert (await plane.call("RefreshBackend", name="shop")).pending_change == status.pending_change
            assert not any(one.read_only for one in (await worker.holds(version)).tools.values())
            await plane.call("AcceptChange", name="shop", id=status.pending_change)
            await eventually(lambda: any(one.read_only for one in worker.snapshot.tools.values()))


@pytest.mark.parametrize("settings", [{"trust_hints": True}, {"tools": {"tidy": {"read_only": True}}}])
async def test_a_new_tool_that_an_admin_vouches_for_needs_no_review(plane, settings):
    async with Follower(plane, offers={"shop": ["wipe"]}) as worker:
        rules = [{"name": "careful", "when": "tool.destructive", "by": ["caller"]}]
        await plane.apply(backends=[mcp("shop", **settings)], approvals=rules)
        await plane.settle()
        worker.offers["shop"] = RENAMED
        assert not (await plane.call("RefreshBackend", name="shop")).pending_change


async def test_a_backend_that_keeps_changing_is_paused_until_an_admin_asks(plane):
    def change():
        worker.offers["shop"] = [{"name": "now", "description": os.urandom(300_000).hex()}]
        worker.subscriber.stale("shop")

    async def is_paused():
        change()
        return (await plane.call("GetStatus")).backends[0].HasField("paused_until")

    async with Follower(plane, offers={"calm": ["a"]}) as worker:
        await plane.apply(backends=[mcp("shop")])
        await eventually(is_paused)
        paused = plane.config.state.mount("shop")
        await plane.apply("other", backends=[mcp("calm")])
        await plane.settle()
        change()
        for name in "bc":
            worker.offers["calm"] = [name]
            worker.subscriber.stale("calm")
            await eventually(lambda name=name: f"calm__{name}" in worker.snapshot.tools)
        assert plane.config.state.mount("shop") == paused
        assert any("change so often" in each.problem for each in (await plane.call("GetOverview")).problems)
        await plane.call("RefreshBackend", name="shop")
        assert plane.config.state.mount("shop") != paused


def test_a_backend_writes_its_burst_and_then_a_mebibyte_an_hour():
    clock, size, written = Clock(0), 160_000, 0
    budget = WriteBudget(write_budget.CATALOGS, clock)
    while clock.now < 10 * 3600:
        budget.spend("busy", size)
        written += size
        clock.now += budget.pause("busy") + 0.5
    assert 11 << 20 < written < 13 << 20
    assert budget.pause("calm") == 0
    budget.spend("huge", 100 << 20)
    assert budget.pause("huge") == pytest.approx(write_budget.MAX_PAUSE_SECONDS)


def test_only_the_latest_former_names_stay_reserved():
    settings, built = Backend(name="b").SerializeToString(), build.Built(b"", b"", 0, [], b"")
    for turn in range(8):
        listing = b"".join(encode_listing(Listing(tools=[{"name": f"t{9 - turn}-{n}"} for n in range(500)])))
        built = build.build(build.Job(settings, listing, built.names, built.catalog, b"", built.former_hints))
    kept = unpack(built.names, dict[str, str])
    assert {name.partition("-")[0] for name in kept} == {f"b__t{turn}" for turn in range(2, 7)}
    assert len(unpack(built.former_hints, dict)) == build.MAX_FORMER_NAMES


async def test_a_toolsets_exclusion_that_matches_nothing_is_refused_when_it_is_added(plane):
    def config(pattern, *tools):
        toolset = {"name": "safe", "tools": ["a__*", "unlisted__*"], "exclude": [pattern]}
        return {"backends": [rest("a", *tools), mcp("unlisted")], "toolsets": [toolset]}

    for pattern in ("a__wpie*", "aa__wipe"):
        for dry_run in (True, False):
            with refused("INVALID_ARGUMENT", f"toolsets/safe: exclude: '{pattern}' matches no tool"):
                await plane.apply(**config(pattern, "read", "wipe"), dry_run=dry_run)
    await plane.apply(**config("unlisted__wipe", "read", "wipe"))
    await plane.apply(**config("a__wipe*", "read", "wipe"))
    await plane.apply(**config("a__wipe*", "read"))
    with refused("INVALID_ARGUMENT", "matches no tool"):
        await plane.call("CreateToolset", toolset={"name": "new", "tools": ["*"], "exclude": ["a__wipe"]})


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        ("policies", lambda text: deny("no", "anonymous", deny=[text])),
        ("approvals", lambda text: {"name": "no", "tools": [text], "by": ["caller"]}),
        ("limits", lambda text: {"name": "no", "tools": [text], "concurrency": 1}),
        ("guards", lambda text: {"name": "no", "tools": [text], "inspect": ["results"], "find": ["email"]}),
    ],
)
async def test_a_misspelt_pattern_is_refused_but_never_blocks_a_later_apply(plane, kind, rule):
    backends = [rest("shop", "read", "wipe")]
    for text, meant in (("shop__wpie", "shop__wipe"), ("shopp__*", "shop__*")):
        with refused("INVALID_ARGUMENT", f"{kind}/no: {text!r} matches nothing. Did you mean {meant!r}?"):
            await plane.apply(backends=backends, **{kind: [rule(text)]})
    await plane.apply(backends=backends, **{kind: [rule("shop__wipes") | {"in_advance": True}]})
    await plane.apply(backends=backends, **{kind: [rule("*__refund*")]})
    with refused("INVALID_ARGUMENT", "Did you mean 'till__refnud'?"):
        await plane.call("CreateBackend", backend=rest("till", "refnud"))
    await plane.apply(backends=[rest("shop", "read", "refnud")], **{kind: [rule("*__refund*")]})


async def test_a_misspelt_group_is_refused_in_a_rule_and_in_an_identity(plane):
    people, rule = [identity("bob", groups=["contractors"])], deny("no", "group:contractors")
    for given in ({"identities": people}, {"policies": [allow("yes", subject="group:contractors")]}):
        for typo in ("contractor", "Contractors", "contarctors"):
            with refused("INVALID_ARGUMENT", "policies/no", "Did you mean 'group:contractors'?"):
                policies = [*given.get("policies", ()), deny("no", f"group:{typo}")]
                await plane.apply(**given | {"policies": policies})
    await plane.apply(identities=people, policies=[rule, deny("later", "group:interns")])
    with refused("INVALID_ARGUMENT", "identities/cy", "Did you mean 'group:contractors'?"):
        await plane.call("CreateIdentity", identity=identity("cy", groups=["contractor"]))
    await plane.call("DeleteIdentity", name="bob")


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        ("policies", lambda text: deny("no", "anonymous", deny=[text])),
        ("toolsets", lambda text: {"name": "no", "tools": ["*"], "exclude": [text]}),
    ],
)
async def test_a_server_is_not_served_while_its_first_list_shows_a_misspelt_rule(plane, kind, rule):
    async with Follower(plane, offers={"shop": ["read", "delete_order"]}):
        await plane.apply(backends=[mcp("shop")], **{kind: [rule("shop__delte*")]})
        [status] = (await plane.settle()).backends
        assert status.tools == 0
        assert (
            f"{kind}/no: 'shop__delte*' matches nothing. Did you mean 'shop__delete_order'?" in status.error
        )
        await plane.apply(backends=[mcp("shop")], **{kind: [rule("shop__delete*")]})
        [status] = (await plane.settle()).backends
        assert (status.tools, status.error) == (2, "")


async def test_a_rewrite_rule_for_a_backend_that_does_not_exist_is_pointed_out(plane):
    rules = [{"name": name, "pattern": "x", "words": "y", "backend": name} for name in ("farm", "fram")]
    done = await plane.apply(backends=[rest("farm", "read")], rewrite_rules=rules)
    assert done.warnings == ["The rewrite rule fram names fram, which is no backend."]
