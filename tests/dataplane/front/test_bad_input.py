import json

import pytest

from tests.support.wire import META, MODERN

PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"", -32700),
        (b'{"jsonrpc": "2.0", "id": 1,', -32700),
        (b'{"jsonrpc":"2.0","id":1,"method":\xff}', -32700),
        (b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"a":' + b"[" * 400_000 + b"}}", -32700),
        (b"7", -32600),
        (b"{}", -32600),
        (PING | {"jsonrpc": "1.0"}, -32600),
        (PING | {"id": None}, -32600),
        (PING | {"id": 1.5}, -32600),
        (PING | {"params": [1]}, -32600),
        ([PING], -32600),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_malformed_message_gets_the_error_that_json_rpc_names(site, body, code):
    answer = site.client().http(body=body)
    assert (answer.status, answer.reply()["error"]["code"]) == (400, code)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Content-Type": "text/plain"}, 415),
        ({"Mcp-Session-Id": None}, 400),
        ({"Mcp-Session-Id": "made-up"}, 404),
        ({"Mcp-Session-Id": "\xe9"}, 404),
        ({"MCP-Protocol-Version": "1999-01-01"}, 400),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": "Basic YTpi"}, 401),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "rebound.example"}, 403),
        ({"Content-Length": str(2**30)}, 413),
        ({"Origin": "http://localhost:6274"}, 200),
    ],
    ids=str,
)
def test_headers_decide_before_the_body_does(site, headers, status):
    assert site.client().http(body=PING, headers=headers).status == status


def test_an_allowed_origin_gets_cors_headers(site):
    headers = {"Origin": "https://app.example.com", "Access-Control-Request-Headers": "authorization"}
    answer = site.client(None, None).http("OPTIONS", headers=headers)
    assert answer.headers["Access-Control-Allow-Origin"] == "https://app.example.com"
    assert answer.headers["Access-Control-Allow-Headers"] == "authorization"


@pytest.mark.parametrize(
    ("headers", "meta", "code"),
    [
        ({"Mcp-Method": None}, {}, -32020),
        ({"Mcp-Method": "tools/list"}, {}, -32020),
        ({"Mcp-Name": "new__count"}, {}, -32020),
        ({"Mcp-Name": "=?base64?!?="}, {}, -32020),
        ({"MCP-Protocol-Version": "2025-11-25"}, {}, -32020),
        ({"MCP-Protocol-Version": "2030-01-01"}, {META + "protocolVersion": "2030-01-01"}, -32022),
        ({}, {META + "clientCapabilities": 3}, -32602),
        ({}, {META + "clientCapabilities": {"x": "y" * 5000}}, -32602),
        ({}, {META + "logLevel": "loud"}, -32602),
    ],
    ids=lambda value: repr(value)[:50],
)
def test_a_modern_request_must_agree_with_itself(site, headers, meta, code):
    before = site.new.runs["echo"]
    answer = site.client(MODERN).start("tools/call", id="x", name="new__echo", headers=headers, _meta=meta)
    reply = answer.reply()
    assert (answer.status, reply["id"], reply["error"]["code"]) == (400, "x", code)
    assert site.new.runs["echo"] == before


def test_an_unknown_method_is_404_only_where_that_cannot_end_a_session(site):
    statuses = [site.client(revision).start("tasks/list").status for revision in ("2025-11-25", MODERN)]
    assert statuses == [200, 404]


@pytest.mark.parametrize("params", [{}, {"name": 5}, {"name": "old__echo", "_meta": 1}])
def test_bad_params_name_the_cause(site, params):
    error = site.client().error("tools/call", **params)
    assert error["code"] == -32602
    assert "name" in error["message"] or "_meta" in error["message"]


def test_a_mirrored_argument_must_match_its_header_and_reaches_the_backend(site):
    client, call = site.client(MODERN), {"name": "new__zoned", "arguments": {"zone": "eu"}}
    assert client.error("tools/call", **call)["code"] == -32020
    assert client.error("tools/call", **call, headers={"Mcp-Param-Zone": "us"})["code"] == -32020
    client.request("tools/call", **call, headers={"Mcp-Param-Zone": "eu", "Mcp-Param-Other": "kept"})
    headers = site.new.requests[-1][1]
    assert (headers["Mcp-Param-Zone"], headers["Mcp-Param-Other"], headers["Mcp-Name"]) == (
        "eu",
        "kept",
        "zoned",
    )


def test_a_batch_is_split_and_joined_for_the_revision_that_has_them(site):
    call = {
        "jsonrpc": "2.0",
        "id": 2,
        "method": "tools/call",
        "params": {"name": "old__echo", "arguments": {"a": 1}},
    }
    note = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    client = site.client("2025-03-26")
    replies = {reply["id"]: reply for reply in client.http(body=[PING, call, note, 5]).reply()}
    assert json.loads(replies[2]["result"]["content"][0]["text"]) == {"a": 1}
    assert (replies[1]["result"], replies[None]["error"]["code"], len(replies)) == ({}, -32600, 3)
    assert [client.http(body=body).status for body in ([note], [], [PING] * 101)] == [202, 400, 400]
