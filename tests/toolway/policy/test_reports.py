from dataclasses import replace

import pytest
from hypothesis import given

from tests.support import policies
from tests.support.policies import GROUPS, POLICIES
from tests.support.snapshots import snapshot
from toolway.errors import UserError
from toolway.policy import Access, caller_named, changes, check, check_config, explain, rule_changes, warnings
from toolway.v1.admin_pb2 import AccessChange, ExplainAccessRequest
from toolway.v1.backend_pb2 import Backend

TOOLS = ["bank__read", "bank__refund", "bank__wipe"]
PEOPLE = [{"name": "ada", "groups": ["ops"]}, {"name": "bob", "groups": ["ops"]}, {"name": "cyd"}]
ISSUERS = [{"name": "corp", "url": "https://id.example.com"}]
OPS = {"name": "ops", "subjects": ["group:ops"], "allow": ["bank__read", "bank__wipe"]}
SMALL = {"name": "small", "subjects": ["group:ops"], "allow": ["bank__refund"], "when": "args.amount <= 100"}
NO_WIPE = {"name": "no-wipe", "subjects": ["identity:bob"], "deny": ["*__wipe"]}
CONFIG = snapshot(TOOLS, identities=PEOPLE, policies=[OPS, SMALL, NO_WIPE], issuers=ISSUERS)


@pytest.mark.parametrize(
    ("kind", "fields", "problem"),
    [
        ("policies", {"allow": ["*"]}, "needs `subjects`"),
        ("policies", {"subjects": ["anonymous"]}, "needs `allow` or `deny`"),
        ("policies", OPS | {"subjects": ["ops"]}, "'ops' is not a subject"),
        ("policies", OPS | {"subjects": ["group:*"]}, "is not a subject"),
        ("policies", OPS | {"deny": ["bank"]}, "as in bank__*"),
        ("policies", OPS | {"when": "args.amount <"}, "does not compile"),
        ("policies", OPS | {"scopes": ["read write"]}, "not a scope"),
        ("identities", {"api_key": {"value": "short"}}, "at least 16"),
        ("identities", {"api_keys": [{"key": {"value": "x" * 20 + "\n"}}]}, "line breaks"),
        ("identities", {"expires": "next week"}, "2030-01-31"),
        ("issuers", {"url": "http://id.example.com"}, "HTTPS"),
        ("issuers", ISSUERS[0] | {"algorithms": ["HS256"]}, "not one of"),
        ("issuers", ISSUERS[0] | {"ca": "ca.pem"}, "PEM"),
        ("toolsets", {}, "needs `tools`"),
        ("limits", {}, "needs `rate` or `concurrency`"),
        ("limits", {"rate": "100"}, "600/minute"),
        ("limits", {"rate": "5/100ms"}, "600/minute"),
    ],
)
def test_a_resource_that_could_not_work_is_refused_with_the_cause(kind, fields, problem):
    (resource,) = getattr(snapshot(**{kind: [fields]}), kind).values()
    with pytest.raises(UserError) as caught:
        check(resource)
    assert problem in str(caught.value)


def test_two_identities_cannot_share_a_key():
    key = {"api_key": {"value": "k" * 20}}
    with pytest.raises(UserError, match="a and b have the same API key"):
        check_config(snapshot(identities=[{"name": "a"} | key, {"name": "b"} | key]))


def test_what_matches_nothing_is_pointed_out():
    assert warnings(CONFIG) == []
    typos = {"name": "typos", "subjects": ["group:opps", "identity:dan"], "deny": ["bank__WIPE", "bnak__*"]}
    old = {"name": "old", "api_key": {"value": "k" * 20}, "expires": "2020-01-01"}
    found = warnings(snapshot(TOOLS, identities=[old], policies=[typos | {"allow": ["bank__WIPE"]}]))
    words = ("group:opps", "identity:dan", "bank__WIPE", "bnak__*", "old has expired")
    assert all(word in warning for word, warning in zip(words, found, strict=True))


def verdicts(tool, **fields):
    found = explain(CONFIG, ExplainAccessRequest(tool=tool, **fields)).verdicts
    return [(one.subject, one.visible, one.allowed, one.policy, one.depends_on_arguments) for one in found]


def test_explain_names_the_rule_that_decides():
    assert verdicts("bank__wipe", subject="bob") == [("identity:bob", False, False, "no-wipe", False)]
    assert verdicts("bank__wipe", subject="identity:cyd") == [("identity:cyd", False, False, "", False)]
    assert verdicts("bank__wipe", subject="jwt:corp/x", groups=["ops"]) == [
        ("jwt:corp/x", True, True, "ops", False)
    ]
    for amount in (5, 500):
        found = verdicts("bank__refund", subject="ada", arguments=f'{{"amount": {amount}}}')
        assert found == [("identity:ada", True, amount == 5, "small", True)]
    assert [one[0] for one in verdicts("bank__wipe")] == ["identity:ada", "group:ops"]


def test_without_arguments_explain_gives_the_conditions():
    (verdict,) = explain(CONFIG, ExplainAccessRequest(tool="bank__refund", subject="ada")).verdicts
    assert "small allows it when args.amount <= 100" in verdict.reason


def test_explain_refuses_what_it_does_not_know():
    with pytest.raises(UserError, match="Did you mean 'bank__wipe'"):
        verdicts("bank__wip")
    with pytest.raises(UserError, match="names no identity"):
        verdicts("bank__wipe", subject="dan")


def test_a_dry_run_shows_who_gains_and_loses_which_tools():
    after = snapshot(base=CONFIG, identities=PEOPLE[1:], policies=[OPS | {"subjects": ["authenticated"]}])
    found = {tuple(one.subjects): (list(one.gained), list(one.lost)) for one in changes(CONFIG, after)}
    assert found == {
        ("identity:ada",): ([], TOOLS),
        ("identity:bob",): (["bank__wipe"], ["bank__refund"]),
        ("identity:cyd", "authenticated"): (["bank__read", "bank__wipe"], []),
        ("group:ops",): ([], ["bank__refund"]),
    }
    assert changes(CONFIG, CONFIG) == []


def test_a_dry_run_shows_a_condition_that_is_loosened():
    after = snapshot(base=CONFIG, policies=[OPS, SMALL | {"when": "args.amount <= 9000"}, NO_WIPE])
    (change,) = changes(CONFIG, after)
    assert (change.gained, change.lost, change.conditions_changed) == ([], [], ["bank__refund"])


def reached(before, after):
    return {(each.effect, *each.subjects): list(each.tools) for each in rule_changes(before, after)}


@pytest.mark.parametrize(
    ("kind", "terms", "stricter"),
    [
        ("limits", {"rate": "9/s"}, {"rate": "1/s"}),
        ("guards", {"inspect": ["results"], "find": ["card"]}, {"action": "block"}),
        ("approvals", {"by": ["group:ops"]}, {"by": ["identity:cyd"]}),
    ],
)
def test_a_dry_run_shows_whose_calls_a_rule_reaches_among_the_tools_they_may_use(kind, terms, stricter):
    def with_rule(**fields):
        return snapshot(base=CONFIG, **{kind: [{"name": "rule", "tools": ["*__wipe"], **terms, **fields}]})

    wipers = "identity:ada", "group:ops"
    assert reached(CONFIG, with_rule()) == {("added", *wipers): ["bank__wipe"]}
    assert reached(with_rule(), CONFIG) == {("removed", *wipers): ["bank__wipe"]}
    assert reached(with_rule(), with_rule(**stricter)) == {("changed", *wipers): ["bank__wipe"]}
    assert reached(with_rule(), with_rule(etag="other")) == {}
    assert reached(with_rule(), with_rule(subjects=["identity:ada"], tools=["bank__*"])) == {
        ("added", "identity:ada"): ["bank__read", "bank__refund"],
        ("removed", "group:ops"): ["bank__wipe"],
    }


def test_a_dry_run_counts_the_tools_that_it_does_not_name_and_knows_a_group_that_only_the_rule_names():
    everyone = {"name": "all", "subjects": ["authenticated"], "allow": ["*"]}
    before = snapshot([f"bank__op{n}" for n in range(150)], policies=[everyone], issuers=ISSUERS)
    after = snapshot(base=before, limits=[{"name": "slow", "subjects": ["group:temps"], "rate": "1/s"}])
    [change] = rule_changes(before, after)
    assert (change.subjects, len(change.tools), change.total_tools) == (["group:temps"], 100, 150)


def test_a_dry_run_shows_who_may_use_a_new_server_whose_tools_are_not_known_yet():
    before = snapshot(
        base=CONFIG, policies=[OPS, {"name": "all", "subjects": ["identity:cyd"], "allow": ["*"]}]
    )
    after = replace(before, backends={**before.backends, "wiki": Backend(name="wiki")})
    assert changes(before, after) == [AccessChange(subjects=["identity:cyd"], gained_backends=["wiki"])]


@given(POLICIES, POLICIES, POLICIES)
def test_a_dry_run_agrees_with_comparing_everything_that_each_caller_sees(kept, old, new):
    people = [{"name": name, "groups": groups} for name, groups in GROUPS.items()]
    kept = [policy | {"name": f"kept-{policy['name']}"} for policy in kept]
    before = snapshot(list(policies.TOOLS), identities=people, policies=kept + old)
    after = snapshot(base=before, policies=kept + new)
    found = {subject: change for change in changes(before, after) for subject in change.subjects}
    for name in GROUPS:
        had, has = (
            {tool.listed for tool in Access(config).rights(caller_named(config, name)).visible()}
            for config in (before, after)
        )
        change = found.get(f"identity:{name}", AccessChange())
        assert (set(change.gained), set(change.lost)) == (has - had, had - has)
