"""Personal tools and accounts through the admin API, against what the user's agent gets."""

import json
import re

import httpx
import pytest

from tests.support.control import allow, document, identity
from tests.support.gateway import PATIENCE, Gateway, wait_until
from tests.support.servers.notebooks import Notebooks
from tests.support.wire import Wire

KEYS = {name: f"the-api-key-of-{name}" for name in ("ann", "bob", "cy", "dee", "vic", "pat")}


@pytest.fixture(scope="module")
def gateway():
    with Notebooks() as server:
        own = {"urls": [server.url], "credential": {"user_secret": {}}, "revision": "2025-06-18"}
        config = {
            "backends": [
                {"name": "books", **own},
                {"name": "vault", **own},
                {"name": "shop", "openapi": "s.json"},
            ],
            "identities": [identity(name, groups=["staff"]) for name in KEYS],
            "admins": [
                {"name": "viewers", "subjects": ["identity:vic"], "role": "viewer"},
                {"name": "editors", "subjects": ["identity:ann"], "role": "editor", "scope": ["books"]},
                {"name": "others", "subjects": ["identity:pat"], "role": "editor", "scope": ["shop"]},
            ],
            "policies": [
                allow("staff", "books__*", "shop__*", subject="group:staff"),
                {"name": "no-fire", "subjects": ["group:staff"], "deny": ["books__burn*"]},
                {"name": "no-links", "subjects": ["identity:dee"], "deny": ["books__connect"]},
            ],
        }
        gateway = Gateway(config, flags=["--audit-log", "audit.log"])
        (gateway.folder / "s.json").write_bytes(document("readOrder"))
        with gateway, httpx.Client(trust_env=False, timeout=PATIENCE) as gateway.http:
            for user in ("ann", "bob", "pat"):
                connect(gateway, user)
            yield gateway


def ask(gateway, method, user=None, **request):
    headers = {"authorization": f"Bearer {KEYS.get(user, gateway.admin_token)}"}
    url = f"http://127.0.0.1:{gateway.port + 3}/api/{method}"
    return gateway.http.post(url, json=request, headers=headers).json()


def code_for(gateway, user):
    link = ask(gateway, "ConnectAccount", user, backend="books")
    assert link["needsCode"]
    return re.search('id="code">(.*?)<', gateway.http.post(link["url"], content=f"secret={user}").text)[1]


def connect(gateway, user):
    return ask(gateway, "ConnectAccount", user, backend="books", code=code_for(gateway, user))["account"]


def names(reply):
    return [tool["name"] for tool in reply["tools"]]


def agent(gateway, user):
    return Wire(gateway.port, key=KEYS[user])


def test_a_user_and_an_owner_get_the_list_that_the_users_agent_gets(gateway):
    listed = sorted(names(agent(gateway, "bob").start("tools/list").reply()["result"]))
    assert "books__read_bob" in listed
    for reply in (ask(gateway, "ListOwnTools", "bob"), ask(gateway, "ListTools", subject="identity:bob")):
        assert (names(reply), reply["personalBackends"]) == (listed, [])
        assert [tool["name"] for tool in reply["tools"] if tool["personal"]] == ["books__read_bob"]
    shown = json.loads(gateway.run("get", "tools", "--subject", "identity:bob", "--json").stdout)
    assert [tool["name"] for tool in shown] == listed
    wait_until(lambda: "personal-tools/identity:bob" in (gateway.folder / "audit.log").read_text())


def test_search_ranks_personal_tools_as_it_does_for_the_agent(gateway):
    reply = agent(gateway, "bob").start(
        "tools/call", name="search_tools", arguments={"query": "read notebook"}
    )
    found = names(reply.reply()["result"]["structuredContent"])
    assert found[0] == "books__read_bob"
    assert names(ask(gateway, "ExplainSearch", query="read notebook", asSubject="identity:bob")) == found
    explained = gateway.run("search", "read notebook", "--as", "bob", "--explain", "--json")
    assert names(json.loads(explained.stdout)) == found


def test_a_personal_tool_has_a_definition_a_verdict_and_a_chain(gateway):
    tool = ask(gateway, "GetTool", "ann", name="books__read_ann", subject="identity:ann")
    assert json.loads(tool["definition"])["description"] == "read a notebook."
    assert ask(gateway, "ExplainChain", "ann", tool=tool["name"], asSubject="identity:ann")["edges"] == []
    explained = gateway.run("explain", "books__burn_bob", "--subject", "bob")
    assert explained.returncode == 4 and re.search("identity:bob +hidden +no-fire", explained.stdout)


@pytest.mark.parametrize("user", ["vic", "ann", "cy"])
def test_nobody_else_learns_of_a_users_tools(gateway, user):
    assert "books__read_bob" in names(ask(gateway, "ListOwnTools", "bob"))
    bob, tool = "identity:bob", "books__read_bob"
    for method, request in (
        ("ListTools", {"subject": bob}),
        ("ListOwnTools", {"subject": bob}),
        ("ExplainSearch", {"asSubject": bob, "query": "read notebook", "backend": "books"}),
        ("GetTool", {"subject": bob, "name": "books__read_bo"}),
    ):
        assert tool not in json.dumps(ask(gateway, method, user, **request)), method
    for method, request in (
        ("GetTool", {"subject": bob, "name": tool}),
        ("Explain", {"subject": bob, "tool": tool}),
        ("ExplainChain", {"asSubject": bob, "tool": tool}),
    ):
        assert ask(gateway, method, user, **request)["code"], method


def test_whoever_is_not_shown_personal_tools_is_told_so(gateway):
    assert ask(gateway, "ListTools", "vic", subject="identity:bob")["personalBackends"] == ["books"]
    assert ask(gateway, "ListTools", subject="group:staff")["personalBackends"] == ["books"]
    assert "own account" in ask(gateway, "GetTool", name="books__read_bob")["message"]


def test_a_scope_holds_for_an_admins_own_tools_too(gateway):
    assert names(ask(gateway, "ListTools", "pat", subject="identity:pat")) == ["shop__readOrder"]
    assert "books__read_pat" in names(ask(gateway, "ListOwnTools", "pat"))


def test_a_trial_uses_the_admins_own_account_and_never_anothers(gateway):
    own = ask(gateway, "TryCall", "ann", tool="books__read_ann", subject="identity:ann")
    assert "ran for ann" in own["result"]
    other = ask(gateway, "TryCall", tool="books__read_ann", subject="identity:ann")
    assert other["outcome"] == "refused" and "the user's key" in other["error"]


def test_a_user_without_a_role_connects_and_disconnects(gateway):
    def states():
        return {each["backend"]: each["state"] for each in ask(gateway, "ListOwnAccounts", "cy")["accounts"]}

    assert states() == {"books": "Not connected"}
    assert "books__read_cy" not in names(ask(gateway, "ListOwnTools", "cy"))
    code = code_for(gateway, "cy")
    for user, given in (("bob", code), ("cy", "2222-2222-2222")):
        assert "code is wrong" in ask(gateway, "ConnectAccount", user, backend="books", code=given)["message"]
    assert ask(gateway, "ConnectAccount", "cy", backend="books", code=code)["account"]["connected"]
    assert states() == {"books": "Connected"}
    assert "books__read_cy" in names(ask(gateway, "ListOwnTools", "cy"))
    assert agent(gateway, "cy").text("books__read_cy") == "ran for cy"

    assert not ask(gateway, "DisconnectAccount", "cy", backend="books")["stored"]
    assert states() == {"books": "Not connected"}
    assert "books__read_cy" not in names(ask(gateway, "ListOwnTools", "cy"))
    assert agent(gateway, "bob").text("books__read_bob") == "ran for bob"


def test_a_backend_that_is_hidden_answers_as_one_that_is_missing(gateway):
    for method in ("ConnectAccount", "DisconnectAccount"):
        hidden, missing = (
            json.dumps(ask(gateway, method, "cy", backend=name)) for name in ("vault", "vaulx")
        )
        assert hidden == missing.replace("vaulx", "vault")
    assert ask(gateway, "ConnectAccount", "dee", backend="books")["code"] == "NOT_FOUND"
    assert ask(gateway, "ListOwnAccounts")["code"] == "PERMISSION_DENIED"
