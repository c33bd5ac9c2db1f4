"""What each role may do through the admin API, and that a team reaches nothing beyond its scope."""

import base64
import contextlib
import json
import random
from dataclasses import replace

import grpc
import pytest
from google.protobuf.json_format import MessageToJson

from controlplane.admin.inspector import Inspector
from controlplane.admin.teams import allowed
from controlplane.admin.teams.edits import BackendChecks
from controlplane.api.roles import Scope
from controlplane.catalogs.hints import Restriction
from controlplane.state.version import KINDS, Draft, State
from tests.support.control import TOKENS, Follower, allow, control_plane, identity, refused
from toolway import policy
from toolway.identity import Authenticator, Caller
from toolway.policy.patterns import Patterns, Target
from toolway.v1 import admin_pb2
from toolway.v1.backend_pb2 import Backend

pytestmark = pytest.mark.anyio

PAT, VAL, PIA, CI, NOBODY = (f"the-api-key-of-{name}" for name in ("pat", "val", "pia", "ci", "outsider"))
SECRET = {"bearer": {"value": "the-stored-secret"}}
KEPT = {"bearer": {"redacted": ""}}
DENIED = "PERMISSION_DENIED"


def api(name, port, operations=None, **more):
    """A REST backend. Its operations are given as the method and path of each name."""
    paths = {}
    for operation, route in (operations or {"read": "get /items", "wipe": "delete /items"}).items():
        method, path = route.split()
        paths.setdefault(path, {})[method] = {"operationId": operation, "responses": {}}
    servers = [{"url": f"http://127.0.0.1:{port}"}]
    document = {
        "openapi": "3.1.0",
        "info": {"title": "T", "version": "1"},
        "servers": servers,
        "paths": paths,
    }
    files = {"api.json": base64.b64encode(json.dumps(document).encode()).decode()}
    return {"name": name, "openapi": "api.json", "files": files} | more


def server(name, port, **more):
    return {"name": name, "urls": [f"http://127.0.0.1:{port}/mcp"]} | more


def deny(name, *patterns, **more):
    return {"name": name, "subjects": ["authenticated"], "deny": patterns} | more


def role(name, role, *scope):
    return {"name": name, "subjects": [f"identity:{name}"], "role": role, "scope": scope}


@pytest.fixture
async def company(tmp_path):
    """Every name outside the team's scope holds the word `secret`."""
    async with control_plane(tmp_path, audit_log=str(tmp_path / "audit")) as plane:
        people = ("pat", "val", "pia", "ci", "outsider")
        await plane.apply(
            "secret.yaml",
            backends=[api("secret-hr", 1, {"secret_salaries": "get /pay"})],
            identities=[*map(identity, people), identity("secret-bot", expires="2001-01-01")],
            policies=[
                allow("secret-staff", "secret-hr__*", "secret-typo__*", subject="identity:outsider"),
                deny("secret-wipes", "*__wipe"),
            ],
            admins=[
                role("pat", "editor", "pay-*"),
                role("val", "viewer", "pay-*"),
                role("pia", "planner", "pay-*"),
                role("ci", "planner"),
            ],
        )
        await plane.call("CreateBackend", backend=api("pay-api", 2, credential=SECRET))
        yield plane


async def apply(plane, token=PAT, source="", dry_run=False, **resources):
    return await plane.call("Apply", token=token, resources=resources, source=source, validate_only=dry_run)


async def test_a_team_runs_its_backend_and_is_audited_by_name(company, tmp_path):
    policies = [allow("pay-all", "pay-*", subject="identity:pat")]
    await apply(
        company, source="pay.yaml", backends=[api("pay-two", 3, credential=SECRET)], policies=policies
    )
    listed = await company.call("ListTools", token=PAT, subject="pat")
    assert [tool.name for tool in listed.tools] == ["pay-api__read", "pay-two__read"]
    backend = await company.call("GetBackend", token=PAT, name="pay-two")
    assert backend.metadata.delegated
    backend.description = "Refunds."
    await company.call("UpdateBackend", admin_pb2.WriteBackendRequest(backend=backend), PAT)
    await company.call("DeleteBackend", token=PAT, name="pay-two")
    await company.stop()
    lines = [json.loads(line) for line in (tmp_path / "audit").read_text().splitlines()]
    by_pat = [line["method"] for line in lines if line["subject"] == "identity:pat"]
    assert by_pat == ["Apply", "UpdateBackend", "DeleteBackend"]


async def test_each_role_stops_where_the_next_begins(company):
    change = {"policies": [allow("pay-all", "pay-api__*", subject="authenticated")]}
    with refused(DENIED, "identity:outsider has no role"):
        await company.call("ListBackends", token=NOBODY)
    with refused("UNAUTHENTICATED"):
        await company.call("ListBackends", token="the-api-key-of-secret-bot")
    with refused(DENIED, "viewer of pay-*", "editor (planner for a dry run)"):
        await apply(company, VAL, dry_run=True, **change)
    assert (await apply(company, PIA, dry_run=True, **change)).access_changes
    for planner in (PIA, CI):
        with refused(DENIED, "only dry runs"):
            await apply(company, planner, **change)
        with refused(DENIED):
            await company.call("DeleteBackend", token=planner, name="pay-api")
    assert (await apply(company, CI, dry_run=True, identities=[identity("newcomer")])).created
    with refused(DENIED, "only an owner"):
        await apply(company, PIA, dry_run=True, identities=[identity("pay-bot")])
    for method in (
        "Export",
        "Restore",
        "RotateKeys",
        "Credentials.ListUserCredentials",
        "Sessions.GetSession",
    ):
        with pytest.raises(grpc.aio.AioRpcError) as error:
            await company.call(method, token=PAT)
        assert error.value.code().name in (DENIED, "UNAUTHENTICATED")
    with refused(DENIED, "as someone else"):
        await company.call("TryCall", token=PAT, tool="pay-api__read", subject="identity:outsider")
    await company.call("DeleteAdminRole", name="pat")
    with refused(DENIED):
        await apply(company, **change)


async def test_a_team_is_told_of_no_problem_that_an_owner_is_not(company):
    async with Follower(company):
        await company.settle(workers=1)
        team, owner = [await company.call("GetOverview", token=token) for token in (PAT, TOKENS.admin)]
    assert [each.about for each in team.problems] == [each.about for each in owner.problems] == ["search"]


async def test_the_overviews_scope_is_all_that_any_of_an_admins_roles_shows(company):
    assert (await company.call("GetOverview", token=PAT)).scope == ["pay-*"]
    await company.call("CreateAdminRole", admin=role("pat", "viewer") | {"name": "everyone-reads"})
    overview = await company.call("GetOverview", token=PAT)
    assert (overview.role, overview.scope) == ("editor", ["*"])


async def test_no_reply_or_error_tells_a_team_of_anything_else(company):
    await apply(company, policies=[allow("pay-all", "pay-api__*", subject="identity:pat")])
    typo = {"policies": [deny("pay-x", "pay-api__*", subjects=["identity:ecret-bot"])]}
    asked = [
        ("Explain", {"tool": "pay-api__wipe", "subject": "pat"}),
        ("Explain", {"tool": "ecret-hr__ecret_salaries"}),
        ("ListTools", {"backend": "ecret-hr"}),
        ("ListTools", {"subject": "outsider"}),
        ("Apply", {"resources": typo}),
        ("Apply", {"resources": {"backends": [api("pay-copy", 1)]}}),
        ("Apply", {"resources": {"backends": [api("pay-new", 5)]}, "validate_only": True}),
    ]
    for method in admin_pb2.DESCRIPTOR.services_by_name["Admin"].methods:
        names = ("ecret-hr", "ecret-staff", "ecret-bot", "ecret-hr__ecret_salaries", "pay-api")
        takes_name = "name" in method.input_type.fields_by_name and not method.name.startswith("Delete")
        asked += [(method.name, {"name": name}) for name in names] if takes_name else [(method.name, {})]
    answered = 0
    async with Follower(company):
        for method, fields in asked:
            try:
                text = MessageToJson(await company.call(method, token=PAT, **fields))
                answered += 1
            except grpc.aio.AioRpcError as error:
                text = error.details()
            assert "secret-" not in text and "secret." not in text and "secret_" not in text, (method, text)
    assert answered >= 20
    refusals = set()
    for name in ("secret-hr", "secret-no"):
        with refused(DENIED) as caught:
            await company.call("GetBackend", token=PAT, name=name)
        refusals.add(caught.value.details().replace(name, ""))
    assert len(refusals) == 1


OAUTH = {"token_url": "https://id.example.com/token", "client_id": "c"}
MOVED_SERVER = json.dumps(
    {
        "overlay": "1.0.0",
        "info": {"title": "T", "version": "1"},
        "actions": [{"target": "$.servers[0]", "update": {"url": "http://127.0.0.1:7"}}],
    }
)
REFUSED = [
    ("backends", {"name": "pay-x", "command": ["true"]}, "`command`"),
    ("backends", server("pay-x", 5, workers={"site": "lab"}), "`workers`"),
    ("backends", server("pay-x", 5, forward_headers=["X-Token"]), "`forward_headers`"),
    ("backends", server("pay-x", 5, credential={"token_exchange": OAUTH}), "token_exchange"),
    ("backends", server("pay-x", 5, credential={"aws": {"service": "s3", "region": "eu-west-1"}}), "aws"),
    ("backends", {"name": "pay-x", "urls": ["http://LOCALHOST:1/other"]}, "same server"),
    ("backends", api("pay-x", 1), "same server"),
    ("backends", api("pay-api", 7, credential=KEPT), "new address"),
    ("backends", api("pay-api", 2, credential=KEPT, urls=["http://127.0.0.1:7"]), "new address"),
    ("backends", api("pay-api", 2, credential=KEPT, overlays=[MOVED_SERVER]), "new address"),
    ("backends", api("pay-api", 2, {"clean": "delete /items"}), "would lift"),
    ("policies", allow("pay-x", "pay*", subject="authenticated"), "beyond your scope"),
    ("policies", allow("pay-x", "resource:*", subject="authenticated"), "beyond your scope"),
    ("policies", allow("pay-x", "pay-api__*"), "anonymous"),
    ("policies", deny("pay-x", "pay-api__*", built_ins={"deny": ["run_code"]}), "`built_ins`"),
    ("limits", {"name": "pay-x", "rate": "1/day"}, "needs `tools`"),
    ("prerequisites", {"name": "pay-x", "tool": "secret-hr__a", "requires": "pay-api__read"}, "beyond"),
    ("rewrite_rules", {"name": "pay-x", "pattern": ".", "words": "pay"}, "needs a `backend`"),
    ("approvals", {"name": "pay-x", "by": ["identity:pat"]}, "needs `tools`"),
    (
        "guards",
        {"name": "pay-x", "tools": ["pay-*"], "inspect": ["results"], "url": "http://127.0.0.1:7"},
        "`url`",
    ),
    ("admins", role("pay-x", "owner"), "only an owner"),
]


async def test_what_an_editor_may_not_write(company):
    version = company.config.state.version
    for kind, resource, reason in REFUSED:
        for dry_run in (False, True):
            with refused(DENIED, reason):
                await apply(company, dry_run=dry_run, **{kind: [resource]})
    with refused(DENIED, "another --source"):
        await company.call("Apply", token=PAT, source="secret.yaml", prune=True)
    assert company.config.state.version == version
    await apply(company, backends=[api("pay-api", 7, credential={"bearer": {"value": "the-teams-own"}})])


async def test_not_even_a_dry_run_sends_a_stored_secret_elsewhere(company):
    client = {"client_credentials": OAUTH | {"client_secret": {"value": "the-stored-secret"}}}
    await company.call("CreateBackend", backend=server("pay-mcp", 5, credential=client))
    kept = OAUTH | {"client_secret": {"redacted": ""}}
    for change in ({"token_url": "https://other.example.com/token"}, {"audience": "hr"}):
        backend = server("pay-mcp", 5, credential={"client_credentials": kept | change})
        with refused(DENIED, "new address"):
            await apply(company, backends=[backend])
    await apply(
        company, backends=[server("pay-mcp", 5, credential={"client_credentials": kept}, timeout="9s")]
    )
    stored = await company.call("GetBackend", token=CI, name="pay-api")
    moved = {"name": "pay-api", "openapi": "http://127.0.0.1:9/api.json"}
    by_reference = {"bearer": {"redacted": stored.credential.bearer.redacted}}
    with refused("INVALID_ARGUMENT", "no stored secret"):
        await apply(company, CI, dry_run=True, backends=[moved | {"openapi_credential": by_reference}])
    await company.call("UpdateBackend", backend=api("pay-api", 2, openapi_credential=SECRET))
    with refused(DENIED, "new address"):
        await apply(company, CI, dry_run=True, backends=[moved | {"openapi_credential": KEPT}])


async def test_users_own_secrets_reach_no_added_replica(company):
    backend = server("pay-mail", 5, credential={"user_secret": {}})
    await apply(company, backends=[backend])
    secret = {"backend": "pay-mail", "subject": "identity:outsider", "secret": {"value": "the-users-own"}}
    await company.call("Credentials.SetUserSecret", **secret)
    wider = backend | {"urls": [*backend["urls"], "http://127.0.0.1:7/mcp"]}
    with refused(DENIED, "users' stored credentials"):
        await apply(company, backends=[wider])
    await company.call("DeleteBackend", token=PAT, name="pay-mail")
    with refused(DENIED, "users' stored credentials"):
        await apply(company, backends=[wider])


async def test_a_wider_rule_is_not_lifted_by_hints_or_names(company):
    rules = [
        deny("careful", "*", when="tool.destructive"),
        deny("pay-freeze", "pay-api__read", "secret-hr__x"),
    ]
    await company.apply("more.yaml", policies=rules)
    for backend in (
        api("pay-api", 2, tools={"wipe": {"destructive": False}}),
        server("pay-undiscovered", 5, tools={"drop": {"read_only": True}}),
    ):
        with refused(DENIED, "would lift"):
            await apply(company, backends=[backend])
    with refused(DENIED, "a wider rule names it"):
        await apply(company, backends=[api("pay-twin", 2)])
    with refused(DENIED, "a wider rule names this backend"):
        await company.call("DeleteBackend", token=PAT, name="pay-api")
    with refused(DENIED, "only an owner may change it"):
        await company.call("DeletePolicy", token=PAT, name="pay-freeze")
    await apply(
        company, backends=[api("pay-api", 2, tools={"wipe": {"description": "Wipes.", "name": "rm"}})]
    )


async def test_an_editor_cannot_accept_hints_that_lift_a_wider_rule(company):
    await company.apply("more.yaml", policies=[deny("careful", "*", when="tool.destructive")])
    async with Follower(company, offers={"pay-mcp": ["drop"]}) as worker:
        await apply(company, backends=[server("pay-mcp", 5)])
        await company.call("WaitForVersion", token=PAT, backends_tried=True)
        worker.offers["pay-mcp"] = [{"name": "drop", "annotations": {"readOnlyHint": True}}]
        change = (await company.call("RefreshBackend", token=PAT, name="pay-mcp")).pending_change
        with refused(DENIED, "would lift"):
            await company.call("AcceptChange", token=PAT, name="pay-mcp", id=change)
        assert not (await company.call("AcceptChange", name="pay-mcp", id=change)).pending_change


async def test_a_teams_rule_on_a_group_shuts_nobody_out_of_other_tools(company):
    await company.apply("more.yaml", policies=[allow("everyone", subject="authenticated")])
    await apply(company, policies=[deny("pay-closed", "pay-*", subjects=["group:contractors"])])
    snapshot = await Inspector(company.config).snapshot(company.config.state)
    access = policy.Access(snapshot)
    for fault, backends in (
        ("", {"pay-api", "secret-hr"}),
        ("withheld", {"secret-hr"}),
        ("", {"pay-api", "secret-hr"}),
    ):
        caller = Authenticator(snapshot).after_expiry(Caller("identity:outsider", groups_fault=fault))
        assert {
            tool.backend for tool in access.rights(replace(caller, groups_fault=fault)).visible()
        } == backends


def test_an_editor_may_name_no_link_local_address():
    """It checks a draft alone, so nothing is connected to."""
    draft = Draft(State(), records={("backends", "pay-x"): Backend(name="pay-x", urls=["http://[fe80::1]/"])})
    [(_, reason)] = BackendChecks(draft, Scope(frozenset(["pay-*"]))).faults(["pay-x"])
    assert "link-local" in reason


def test_the_list_names_only_real_kinds_and_fields():
    assert allowed.TOOL_FIELDS.keys() <= KINDS.keys()
    for name, fields in allowed.FIELDS.items():
        message = admin_pb2.DESCRIPTOR.pool.FindMessageTypeByName(f"toolway.v1.{name}")
        assert fields - {"name", "etag", "metadata"} <= set(message.fields_by_name), name


def test_a_pattern_within_a_scope_touches_no_backend_outside_it():
    rng = random.Random(1)
    pieces = ["pay", "pay-", "PAY-", "a", "-", "_", "__", "*", "%2A", "tool:", "resource:", "hr"]
    scope, outside = Scope(frozenset(["pay-*", "hr"])), ["pay", "paya", "hra", "a", "a-pay-a", "tool"]
    texts = {"".join(rng.choices(pieces, k=rng.randint(1, 5))) for _ in range(20_000)}
    covered = [text for text in texts if scope.covers(text)]
    assert len(covered) > 200
    for loose in (False, True):
        for pattern in Patterns(covered, loose=loose).all:
            assert not any(map(pattern.touches, outside)), pattern.text


def random_write(rng):
    """Mostly what a team may do, with something out of bounds in a fair share of the places."""

    def mostly(fair, unfair):
        return rng.choice(unfair if rng.random() < 0.12 else fair)

    def patterns():
        fair = ["pay-*", "pay-api__*", "pay-two__wipe", "pay-*__read", "prompt:pay-api__*"]
        unfair = ["*", "pa*", "*__read", "secret-hr__*", "*pay-*", "SECRET-HR__*", "tool:*"]
        return [mostly(fair, unfair) for _ in range(mostly([1, 2], [0]))]

    name = mostly(["pay-api", "pay-two", "pay-more"], ["secret-hr", "secret-wipes", "secret-staff", "pat"])
    subjects = [rng.choice(["authenticated", "anonymous", "identity:outsider", "identity:pat", "group:g"])]
    override = mostly([{"description": "d"}, {"name": "other"}], [{"read_only": True}, {"name": "read"}])
    tools = {"wipe": override} if rng.random() < 0.5 else {}
    kind, resource = mostly(
        [
            ("backends", api(name, mostly([2, 3], [1]), tools=tools)),
            ("policies", {"subjects": subjects, "allow": patterns()}),
            ("policies", {"subjects": subjects, "deny": patterns(), "when": rng.choice(["", "args.n > 1"])}),
            ("limits", {"subjects": subjects, "tools": patterns(), "rate": "1/day"}),
            ("approvals", {"subjects": subjects, "tools": patterns(), "by": ["identity:pat"]}),
            (
                "guards",
                {"subjects": subjects, "tools": patterns(), "inspect": ["results"], "find": ["email"]},
            ),
            ("toolsets", {"tools": patterns(), "pinned_for": subjects, "name": f"{name}-set"}),
        ],
        [
            ("identities", identity(name, groups=["g"])),
            ("admins", {"subjects": ["identity:pat"], "role": "editor"}),
            ("policies", {"subjects": subjects, "built_ins": {"deny": ["run_code"]}}),
        ],
    )
    resource = {"name": name} | resource
    if rng.random() < 0.2:
        return f"Delete{KINDS[kind].DESCRIPTOR.name}", {"name": resource["name"]}
    flags = {"source": mostly(["", "pay.yaml"], ["secret.yaml"]), "take_over": True}
    flags[rng.choice(["keep", "keep", "prune"])] = True
    return "Apply", {"resources": {kind: [resource]}} | flags


async def rights_outside(plane):
    state = plane.config.state
    snapshot = await Inspector(plane.config).snapshot(state)
    access, found = policy.Access(snapshot), {}
    for subject in ("identity:pat", "identity:outsider", "group:g", "anonymous"):
        rights = access.rights(policy.caller_named(snapshot, subject))
        found[subject] = rights.may_use_built_in("run_code"), rights.sees_prompt("secret-hr", "p")
        for tool in snapshot.tools.values():
            if not tool.backend.startswith("pay-"):
                rules = (*snapshot.limits.values(), *snapshot.approvals.values(), *snapshot.guards.values())
                is_held_back = any(Restriction(rule).patterns.match(Target.of(tool)) for rule in rules)
                is_pinned = tool in rights.pinned()
                found[subject, tool.listed] = rights.decide(tool, {"n": 2}).allowed, is_held_back, is_pinned
            elif tool.source == "wipe" and subject != "anonymous":
                assert not rights.sees(tool)
    records = ((kind, each) for kind in KINDS for each in state.tables[kind].values())
    return found, {(kind, each.name): each.etag for kind, each in records if not each.name.startswith("pay-")}


@pytest.mark.parametrize("seed", range(2))
async def test_no_series_of_scoped_edits_changes_rights_outside_the_scope(company, seed):
    rng, before, start = random.Random(seed), await rights_outside(company), company.config.state.version
    for _ in range(150):
        method, fields = random_write(rng)
        with contextlib.suppress(grpc.aio.AioRpcError):
            await company.call(method, token=PAT, **fields)
        assert await rights_outside(company) == before, (method, fields)
    assert company.config.state.version.number - start.number > 40
    assert (await company.call("GetOverview", token=TOKENS.admin)).role == "owner"
