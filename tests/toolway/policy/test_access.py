import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack

from tests.support.policies import ARGUMENTS, GROUPS, POLICIES, TOOLS, expected
from tests.support.snapshots import snapshot, tool
from toolway.catalog import Outline
from toolway.identity import ANONYMOUS, Caller
from toolway.policy import Access, access
from toolway.policy.patterns import Pattern

ADA = Caller("identity:ada", groups=("ops",), claims={"team": "pets"})


def rights(tools, *policies, caller=ADA, **kinds):
    named = [{"name": f"p{n}", "subjects": ["identity:ada"]} | policy for n, policy in enumerate(policies)]
    return Access(snapshot(tools, policies=named, **kinds)).rights(caller)


def names(tools):
    return [one.listed for one in tools]


@settings(max_examples=200)
@given(st.lists(POLICIES, min_size=1, max_size=3))
def test_rights_match_a_plain_reading_of_the_policies_through_any_series_of_changes(versions):
    config, previous = snapshot([tool(name, destructive=hint) for name, hint in TOOLS.items()]), None
    callers = {name: Caller(f"identity:{name}", groups=groups) for name, groups in GROUPS.items()} | {
        "": ANONYMOUS
    }
    for policies in versions:
        before, config = config, snapshot(base=config, policies=policies)
        config.policies.update({n: p for n, p in before.policies.items() if config.policies.get(n) == p})
        previous = Access(config, previous)
        for who, caller in callers.items():
            held = previous.rights(caller)
            assert names(held.visible()) == [name for name in TOOLS if expected(policies, who, name, {})[0]]
            for name, one in config.tools.items():
                for arguments in ARGUMENTS:
                    shown = arguments if held.needs_arguments(one) else None
                    found = held.sees(one), held.decide(one, shown).allowed
                    assert found == expected(policies, who, name, arguments)


@given(st.text("ab_*", max_size=7), st.text("ab_", max_size=7), st.sampled_from(["a", "ab"]))
def test_a_star_is_any_run_of_characters(glob, name, backend):
    pattern, full = Pattern(glob), f"{backend}__{name}"
    assert pattern.matches(full) == bool(re.fullmatch(glob.replace("*", ".*"), full))
    assert pattern.touches(backend) or not pattern.matches(full)


def test_a_condition_tells_rest_tools_apart_by_method_path_and_tags():
    routes = {
        "git__comment": Outline("post", "/issues/{id}/comments", ["issue"]),
        "git__close": Outline("delete", "/issues/{id}", ["issue"]),
        "git__add_user": Outline("post", "/admin/users", ["admin"]),
    }
    tools = [*(tool(name, outline=msgpack.encode(route)) for name, route in routes.items()), "git__mcp"]
    for when, hidden in (
        ("tool.method == 'DELETE'", {"git__close"}),
        ("tool.path.startsWith('/admin/')", {"git__add_user"}),
        ("'issue' in tool.tags", {"git__comment", "git__close"}),
        ("tool.method == '' && tool.destructive", {"git__mcp"}),
    ):
        held = rights(tools, {"allow": ["*"]}, {"deny": ["*"], "when": when})
        assert {*routes, "git__mcp"} - set(names(held.visible())) == hidden


def test_a_deny_catches_every_spelling_and_an_allow_only_the_exact_ones():
    renamed = tool("pets__tidy.up", source="Delete.Pet", listed="pets__tidy_up")
    for pattern in ("pets__tidy.up", "pets__tidy_up", "pets__delete*", "PETS__Delete_Pet"):
        held = rights([renamed, "pets__feed"], {"allow": ["*"], "deny": [pattern]})
        assert (held.sees(renamed), names(held.visible())) == (False, ["pets__feed"])
    allowed = [
        rights([renamed], {"allow": [p]}).sees(renamed) for p in ("*.up", "*_up", "pets__Delete*", "*UP")
    ]
    assert allowed == [True, True, False, False]


def test_only_whole_backend_patterns_cover_prompts_and_resources():
    for pattern, covered in (
        ("*", True),
        ("docs__*", True),
        ("d*__*", True),
        ("docs__r*", False),
        ("*e*", False),
    ):
        held = rights(["docs__read"], {"allow": [pattern]})
        assert (held.sees_prompt("docs", "read"), held.sees_resource("docs", "read://x")) == (
            covered,
            covered,
        )
    held = rights(["docs__read"], {"allow": ["prompt:docs__r*"]})
    assert (held.sees_prompt("docs", "read"), held.visible(), held.reaches("docs")) == (True, [], True)


def test_a_rule_against_destructive_tools_spares_prompts_and_resources():
    held = rights(["docs__wipe"], {"allow": ["*"]}, {"deny": ["docs__*"], "when": "tool.destructive"})
    assert held.visible() == []
    assert held.decide_prompt("docs", "p").allowed
    assert held.decide_resource("docs", "file:///a").allowed


@pytest.mark.parametrize(
    "uri",
    [
        "file:///public/../private/a",
        "file:///public/%2e%2e/private/a",
        "file:///public/%252e%252e%252fprivate/a",
        "file:///public/..\\private/a",
        "file:///public/.\t./private/a",
        "file:///public/x/../../private/a?x=/../../public/y",
        "file:////private/./a",
        "file:///%70rivate/a#x",
        "FILE:///Private/a",
        "file:///public/a%2fb/../../private/a",
        "file:///public/a\\b/../../private/a",
        "file:///public/..;/private/a",
        "file:/private/a",
        "file://localhost/private/a",
        "\x01file:///private/a",
        "file:///private/a/",
        "file:///private/a%00.txt",
    ],
)
def test_no_spelling_of_a_uri_gets_around_a_rule(uri):
    allowing = rights(["docs__x"], {"allow": ["resource:docs__file:///public/*"]})
    denying = rights(["docs__x"], {"allow": ["*"], "deny": ["resource:docs__file:///private/a"]})
    for held in (allowing, denying):
        assert not held.sees_resource("docs", uri)
        assert held.sees_resource("docs", "file:///public/a..b/c")


@pytest.mark.parametrize(
    "uri",
    [
        "https://wiki/../caf\u00e9/a",
        "https://wiki:443/caf%C3%A9/a",
        "https://me@wiki/caf\u00e9/a",
        "https:wiki/caf\u00e9/a",
        "https://wiki/cafe\u0301/a",
        "https://wiki/./caf\u00e9/",
    ],
)
def test_a_deny_knows_the_other_names_of_a_web_address(uri):
    held = rights(["docs__x"], {"allow": ["*"], "deny": ["resource:docs__https://wiki/caf\u00e9/*"]})
    assert not held.sees_resource("docs", uri)
    assert held.sees_resource("docs", "https://wiki:8443/caf\u00e9/a")


def test_a_query_or_fragment_cannot_supply_the_end_of_an_allow():
    held = rights(["docs__x"], {"allow": ["resource:docs__file:///*.md", "resource:docs__find://all?q=*"]})
    for joint in ("?", "#", "%00"):
        assert not held.sees_resource("docs", f"file:///id_rsa{joint}.md")
    assert held.sees_resource("docs", "file:///C%23.md")
    assert held.sees_resource("docs", "find://all?q=what?")


def test_a_condition_on_the_backend_keeps_the_others_out_of_reach():
    tools = [tool(f"{backend}__connect", connects=True) for backend in ("docs", "pets")]
    own = [{"allow": ["*"], "when": "tool.backend == caller.claims.team"}]
    others = [{"allow": ["*"]}, {"deny": ["*"], "when": "tool.backend != caller.claims.team"}]
    for policies in (own, others):
        held = rights(tools, *policies)
        assert names(held.visible()) == ["pets__connect"]
        assert [held.reaches(backend) for backend in ("docs", "pets")] == [False, True]


@pytest.mark.parametrize(
    ("when", "fine", "disguised"),
    [
        ("args.force == true", {"force": False}, {"force": "true"}),
        ("args.force == true", {"force": None}, {"force": 1}),
        ("args.id == 7", {"id": 8.0, "force": "unread"}, {"id": "7"}),
        ("7 in args.ids", {"ids": [8]}, {"ids": ["7"]}),
        ("args.ids == [7]", {"ids": []}, {"ids": "[7]"}),
        ("args.rows.exists(r, r.id == 7)", {"rows": [{"id": 8}]}, {"rows": [{"id": "7"}]}),
        ("args.rows.exists(r, r.id == 7)", {"rows": [{"id": 8, "Other": 7}]}, {"rows": [{"id": 8, "ID": 7}]}),
        ("'force' in args", {"id": 1}, {"Force": True}),
    ],
)
def test_a_value_that_a_server_would_convert_does_not_get_past_a_deny(when, fine, disguised):
    number = {"type": "integer"}
    properties = {
        "force": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "id": number,
        "ids": {"type": "array", "items": number},
        "rows": {"type": "array", "items": {"$ref": "#/$defs/Row"}},
    }
    schema = {"properties": properties, "$defs": {"Row": {"properties": {"id": number}}}}
    wipe = tool("docs__wipe", definition=json.dumps({"inputSchema": schema}).encode())
    held = rights([wipe], {"allow": ["*"]}, {"deny": ["*"], "when": when})
    assert held.decide(wipe, fine).allowed
    assert not held.decide(wipe, disguised).allowed


def test_conditions_see_the_callers_claims_and_callers_who_differ_share_nothing():
    own_team = {"subjects": ["group:ops"], "allow": ["*"], "when": "tool.backend == caller.claims.team"}
    held = Access(snapshot(["docs__a", "pets__a"], policies=[{"name": "team"} | own_team]))
    claims = ({"team": "pets"}, {"team": "docs"}, {}, {"team": "pets", "other": 1})
    found = [held.rights(Caller(f"jwt:corp/{n}", ("ops",), claims=one)) for n, one in enumerate(claims)]
    assert [names(one.visible()) for one in found] == [["pets__a"], ["docs__a"], [], ["pets__a"]]
    assert found[0].key == found[3].key != found[1].key


def test_a_refusal_names_its_policy_and_says_what_would_pass():
    refund = tool("billing__refund")
    small = {"allow": ["*"], "when": "args.amount <= 100"}
    decision = rights([refund], small).decide(refund, {"amount": 101})
    assert (decision.policy, decision.reason) == (
        "p0",
        "The policy p0 allows it only when args.amount <= 100.",
    )
    assert "no field 'amount'" in rights([refund], small).decide(refund, {}).reason
    assert rights([refund], small | {"message": "Ask finance."}).decide(refund, {}).reason == "Ask finance."


def test_a_missing_scope_shows_the_tool_and_asks_for_all_that_the_call_needs():
    write = tool("docs__write")
    policy = {"subjects": ["jwt:corp/*"], "allow": ["*"], "scopes": ["read", "write"]}
    reader = rights([write], policy, caller=Caller("jwt:corp/a", scopes=("offline_access", "openid", "read")))
    assert reader.sees(write)
    assert (reader.decide(write, None).allowed, reader.decide(write, None).scopes) == (
        False,
        ("openid", "read", "write"),
    )
    assert (
        rights([write], policy, caller=Caller("jwt:corp/a", scopes=("read", "write")))
        .decide(write, None)
        .allowed
    )
    assert not rights([write], policy, caller=Caller("jwt:other/a", scopes=("read", "write"))).sees(write)


def test_toolsets_and_pins_never_widen_rights():
    toolset = {
        "name": "daily",
        "tools": ["pets__*", "docs__a"],
        "exclude": ["*__c"],
        "pinned_for": ["group:ops"],
    }
    tools = ["docs__a", "docs__b", "pets__a", "pets__b", "pets__c"]
    policy = {"subjects": ["authenticated"], "allow": ["*"], "deny": ["pets__b"]}
    assert names(rights(tools, policy, toolsets=[toolset]).pinned()) == ["docs__a", "pets__a"]
    assert rights(tools, policy, toolsets=[toolset], caller=Caller("identity:bob")).pinned() == []


def test_a_backend_with_nothing_for_the_caller_is_out_of_reach():
    tools = ["docs__read_a", "pets__feed", "vault__read_a"]
    held = rights(tools, {"allow": ["*__read_*", "vault__*"], "deny": ["vault__*"]})
    assert [held.reaches(backend) for backend in ("docs", "pets", "vault")] == [True, False, False]


def test_whoever_may_use_a_backend_may_connect_to_it():
    connect = tool("mail__connect", connects=True)
    tools = [connect, "mail__read", "pets__feed"]
    assert (
        rights(tools, {"allow": ["mail__read"]}, {"deny": ["*"], "when": "args.x > 1"})
        .decide(connect, {})
        .allowed
    )
    assert not rights(tools, {"allow": ["pets__*"]}).sees(connect)
    assert not rights(tools, {"allow": ["*"], "deny": ["mail__*"]}).sees(connect)


def test_a_tool_that_changes_is_ruled_on_again():
    policies = [{"name": "safe", "subjects": ["group:ops"], "allow": ["*"], "when": "!tool.destructive"}]
    before = snapshot([tool("pets__a", destructive=False)], policies=policies)
    first = Access(before)
    assert first.rights(ADA).sees(before.tools["pets__a"])
    assert first.rights(ADA).visible()
    after = snapshot([tool("pets__a", destructive=True)], base=before)
    held = Access(after, first).rights(ADA)
    assert (held.sees(after.tools["pets__a"]), held.visible()) == (False, [])


def test_answers_stay_right_once_the_caches_are_full(monkeypatch):
    for name in ("MAX_CALLERS", "MAX_VIEWS", "MAX_RULINGS", "MAX_LISTS"):
        monkeypatch.setattr(access, name, 3)
    policies = [{"name": f"p{n}", "subjects": [f"identity:{n}"], "allow": [f"b__t{n}"]} for n in range(10)]
    config = snapshot([f"b__t{n}" for n in range(10)], policies=policies)
    held = Access(config)
    for n in [*range(10)] * 2:
        own = held.rights(Caller(f"identity:{n}"))
        assert names(own.visible()) == names(filter(own.sees, config.tools.values())) == [f"b__t{n}"]
    assert len(held.lists) <= 3
