"""One rule must hold on every route to a tool."""

import base64
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings

from tests.access.kit import Admin, Backends, Client
from tests.support.gateway import Gateway, wait_until
from tests.support.policies import ARGUMENTS, GROUPS, POLICIES, TOOLS, expected
from tests.support.servers.authority import Authority, JsonServer
from toolway.v1.admin_pb2 import ExplainAccessRequest

KEYS = {name: f"the-key-of-{name}-" * 2 for name in GROUPS}
NOBODY = {"name": "nobody", "subjects": ["group:nobody"], "allow": ["*"]}
EVERYTHING = {"name": "all", "subjects": ["authenticated"], "allow": ["*"]}
PARAMETERS = [
    {"name": "page[size]", "in": "query", "schema": {"type": "integer"}},
    {"name": "tenant", "in": "query", "schema": {"type": "string"}},
]
SHOP = {
    "openapi": "3.1.0",
    "info": {"title": "Shop", "version": "1"},
    "paths": {"/orders": {"get": {"operationId": "orders", "parameters": PARAMETERS, "responses": {}}}},
}


class Shop(JsonServer):
    def answer(self, method, path, headers, body):
        return 200, {"path": path}


@pytest.fixture(scope="module")
def backends():
    with Backends() as server:
        yield server


@pytest.fixture(scope="module")
def gateway(backends):
    with Shop() as shop:
        rest = {"name": "shop", "openapi": "shop.json", "urls": [shop.url]}
        config = {
            "backends": [backends.config("bank"), backends.config("docs")],
            "identities": [{"name": n, "groups": GROUPS[n], "api_key": {"env": n}} for n in GROUPS],
            "policies": [NOBODY],
            "toolsets": [{"name": "everything", "tools": ["*"]}],
        }
        made = Gateway(config, KEYS, ["--audit-log", "audit.jsonl"])
        with made:
            made.admin = Admin(made)
            made.shop = rest | {"tools": {"orders": {"fixed": {"tenant": "north"}}}}
            yield made


@settings(max_examples=12)
@given(POLICIES)
def test_list_search_describe_call_and_explain_agree(gateway, backends, policies):
    gateway.admin.apply(policies=policies)
    for who in ("", *GROUPS):
        paths = ("", "/everything", "/bank", "/docs")
        main, toolset, *direct = (Client(gateway.url + path, KEYS.get(who)) for path in paths)
        direct = dict(zip(("bank", "docs"), direct, strict=True))
        visible = [name for name in TOOLS if expected(policies, who, name, {})[0]]
        assert main.names() == toolset.names() == visible
        assert [f"{backend}__{name}" for backend in direct for name in direct[backend].names()] == visible
        found = main.call("search_tools", query="ledger").get("structuredContent", {"tools": []})
        assert "degraded" not in found
        assert sorted(hit["name"] for hit in found["tools"]) == sorted(visible)
        for name in TOOLS:
            backend, _, own = name.partition("__")
            assert ("structuredContent" in main.call("describe_tool", name=name)) == (name in visible)
            if name not in visible:
                assert str(main.call(name)).replace(name, "") == str(main.call("x__y")).replace("x__y", "")
            for arguments in ARGUMENTS:
                backends.calls.clear()
                main.call(name, **arguments)
                main.call("call_tool", name=name, arguments=arguments)
                toolset.call(name, **arguments)
                direct[backend].call(own, **arguments)
                allowed = expected(policies, who, name, arguments)[1]
                assert backends.calls == [(name, arguments)] * 4 * allowed
                question = ExplainAccessRequest(
                    tool=name, subject=who or "anonymous", arguments=json.dumps(arguments)
                )
                (verdict,) = gateway.admin.call("Explain", question).verdicts
                assert (verdict.visible, verdict.allowed) == (name in visible, allowed)


def test_conditions_and_explain_see_the_arguments_that_the_backend_gets(gateway):
    small = EVERYTHING | {"when": "args['page[size]'] <= 10 && args.tenant == 'north'"}
    files = {"shop.json": base64.b64encode(json.dumps(SHOP).encode()).decode()}
    gateway.admin.apply(backends=[gateway.shop | {"files": files}], policies=[small])
    client = Client(gateway.url, KEYS["ada"])
    (alias,) = client.call("describe_tool", name="shop__orders")["structuredContent"]["inputSchema"][
        "properties"
    ]
    assert alias != "page[size]"
    for arguments, allowed in (
        ({alias: 5}, True),
        ({"page[size]": 5}, True),
        ({alias: 50}, False),
        ({alias: 5, "page[size]": 50}, False),
        ({alias: 5, "tenant": "south"}, False),
    ):
        assert ("tenant=north" in client.text("shop__orders", **arguments)) == allowed
        question = ExplainAccessRequest(tool="shop__orders", subject="ada", arguments=json.dumps(arguments))
        assert gateway.admin.call("Explain", question).verdicts[0].allowed == allowed


def test_a_key_given_twice_cannot_show_a_condition_one_value_and_the_backend_another(gateway, backends):
    gateway.admin.apply(policies=[EVERYTHING | {"when": "args.amount <= 100"}])
    client = Client(gateway.url, KEYS["ada"])
    assert client.text("bank__refund", amount=1) == "done for anyone"
    backends.calls.clear()
    for arguments in ('{"amount":500,"amount":1}', '{"amount":1,"\\u0061mount":500}'):
        params = f'{{"name":"bank__refund","arguments":{arguments}}}'
        body = f'{{"jsonrpc":"2.0","id":"x","method":"tools/call","params":{params}}}'
        assert client.http.post(client.url, content=body).json()["result"]["isError"]
    assert backends.calls == []


def test_a_session_lends_no_rights(gateway, backends):
    gateway.admin.apply(policies=[EVERYTHING | {"subjects": ["identity:ada"]}])
    client = Client(gateway.url, KEYS["ada"])
    assert client.names()
    backends.calls.clear()
    client.http.headers["authorization"] = f"Bearer {KEYS['bob']}"
    assert client.call("bank__refund")["isError"]
    assert backends.calls == []


def test_pinned_tools_are_listed_beside_the_search_tools(gateway):
    pins = {"name": "daily", "tools": ["*__read_*"], "pinned_for": ["identity:ada"]}
    gateway.admin.apply(policies=[EVERYTHING | {"deny": ["docs__*"]}], toolsets=[pins])
    ada, bob = (set(Client(gateway.url + "?tools=search", KEYS[name]).names()) for name in ("ada", "bob"))
    assert ada - bob == {"bank__read_balance"}
    assert "search_tools" in bob


def test_a_jwt_that_lacks_a_scope_is_challenged_and_one_that_has_it_passes(gateway):
    with Authority() as authority:
        issuer = {"name": "corp", "url": authority.url}
        gateway.admin.apply(issuers=[issuer], policies=[EVERYTHING | {"scopes": ["bank"]}])
        reply = Client(gateway.url, authority.jwt(aud=gateway.url)).post("tools/call", name="bank__refund")
        assert reply.status_code == 403
        assert (
            'error="insufficient_scope", scope="bank", resource_metadata='
            in reply.headers["www-authenticate"]
        )
        client = Client(gateway.url, authority.jwt(aud=gateway.url, scope="bank"))
        assert client.text("bank__refund") == "done for anyone"
        assert "degraded" not in client.call("search_tools", query="refund")["structuredContent"]


def test_a_limit_counts_every_route_and_each_outcome_is_audited(gateway):
    limit = {"name": "daily", "rate": "2/day", "subjects": ["identity:cyd"]}
    gateway.admin.apply(policies=[EVERYTHING | {"name": "audited", "when": "!has(args.no)"}], limits=[limit])
    client = Client(gateway.url, KEYS["cyd"])
    client.call("bank__refund", no="an argument")
    client.call("call_tool", name="bank__refund")
    Client(gateway.url + "/bank", KEYS["cyd"]).call("refund")
    assert "retry in 43" in str(client.call("bank__refund"))
    assert Client(gateway.url, "a-wrong-key").call("bank__refund")["status"] == 401

    def lines():
        return [json.loads(line) for line in (gateway.folder / "audit.jsonl").read_text().splitlines()]

    wait_until(lambda: any(line.get("outcome") == "limited" for line in lines()))
    wait_until(lambda: any(line.get("outcome") == "unauthenticated" for line in lines()))
    wait_until(lambda: any(line["event"] == "admin" and "audited" in str(line) for line in lines()))
    calls = [
        (one["subject"], one["name"], one["outcome"]) for one in lines() if one.get("policy") == "audited"
    ]
    assert calls == [
        ("identity:cyd", "bank__refund", outcome) for outcome in ("denied", "ok", "ok", "limited")
    ]
    assert "an argument" not in str(lines())


def test_the_auditor_learns_what_the_caller_may_not(gateway):
    hide = {"name": "careful", "subjects": ["identity:cyd"], "deny": ["bank__refund"]}
    gateway.admin.apply(policies=[EVERYTHING, hide], limits=[])
    log, client = gateway.folder / "audit.jsonl", Client(gateway.url, KEYS["cyd"])
    started = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}"
    assert "Unknown tool" in str(client.call("bank__refund"))
    assert "Unknown tool" in str(client.call("call_tool", name="bank__refund"))
    Client(gateway.url, "a-wrong-key").call("bank__refund")
    client.call("bank__refnud")

    def written():
        """Each worker writes its own lines, so the file is not in the order of time."""
        lines = sorted(map(json.loads, log.read_text().splitlines()), key=lambda line: line["time"])
        own = [line for line in lines if line["event"] == "call" and line["time"] >= started]
        return len(own) == 4 and own

    *hidden, stranger, typo = wait_until(written)
    assert [(line["outcome"], line["policy"]) for line in hidden] == [("denied", "careful")] * 2
    assert (typo["outcome"], typo["policy"]) == ("unknown", None)
    assert (stranger["status"], stranger["address"]) == (401, "127.0.0.1")
    assert stranger["reason"] == "The token is not valid."
