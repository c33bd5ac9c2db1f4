"""Each era of client with each era of backend."""

import json

import pytest

from tests.support.gateway import wait_until
from tests.support.wire import META, MODERN

LEGACY = "2025-11-25"
ASKABLE = {"elicitation": {"form": {}, "url": {}}}
both_clients = pytest.mark.parametrize("revision", [LEGACY, MODERN])
both_backends = pytest.mark.parametrize("backend", ["old", "new"])


def pick(value):
    return {"action": "accept", "content": {"pick": value}}


def answer_all(client, name, arguments, picks):
    """Call a tool, and answer its questions in the way of the client's era."""
    picks = iter(picks)
    if client.revision == MODERN:
        result = client.call(name, arguments)
        while result["resultType"] == "input_required":
            answers = {key: pick(next(picks)) for key in result["inputRequests"]}
            result = client.call(name, arguments, inputResponses=answers, requestState=result["requestState"])
        return result
    for message in client.start("tools/call", name=name, arguments=arguments):
        if "method" in message:
            assert client.send(id=message["id"], result=pick(next(picks))) == 202
    return message["result"]


@both_clients
@both_backends
def test_questions_are_answered_and_the_tool_runs_once(site, revision, backend):
    server = getattr(site, backend)
    before = server.runs["ask"]
    result = answer_all(site.client(revision, capabilities=ASKABLE), f"{backend}__ask", {"times": 3}, "abc")
    assert (result["content"][0]["text"], server.runs["ask"] - before) == ("a,b,c", 1)


@both_clients
def test_a_question_passes_through_call_tool(site, revision):
    arguments = {"name": "old__ask", "arguments": {}}
    result = answer_all(site.client(revision, capabilities=ASKABLE), "call_tool", arguments, "a")
    assert result["content"][0]["text"] == "a"


@both_clients
def test_a_client_is_never_asked_what_it_did_not_offer(site, revision):
    assert site.client(revision).text("old__ask") == "refused"


def test_a_modern_backends_question_fails_clearly_for_a_client_that_cannot_answer(site):
    error = site.client("2025-03-26").error("tools/call", name="new__ask")
    assert "elicitation" in error["message"]


def test_a_parked_call_asks_again_until_answered_and_takes_each_state_once(site):
    client, before = site.client(MODERN, capabilities=ASKABLE), site.old.runs["ask"]
    first = client.call("old__ask")
    second = client.call("old__ask", requestState=first["requestState"])
    assert second["inputRequests"] == first["inputRequests"]
    answers = dict.fromkeys(first["inputRequests"], pick("a"))
    retry = {"name": "old__ask", "arguments": {}, "inputResponses": answers}
    assert (
        "not run again" in client.error("tools/call", **retry, requestState=first["requestState"])["message"]
    )
    assert (
        client.request("tools/call", **retry, requestState=second["requestState"])["content"][0]["text"]
        == "a"
    )
    assert (
        "not run again" in client.error("tools/call", **retry, requestState=second["requestState"])["message"]
    )
    assert site.old.runs["ask"] == before + 1


@both_backends
def test_a_state_serves_only_its_own_caller_and_request(site, backend):
    alice, name = site.client(MODERN, capabilities=ASKABLE), f"{backend}__ask"
    state = alice.call(name)["requestState"]
    attempts = [
        (site.client(MODERN, "bob", capabilities=ASKABLE), {}, state),
        (alice, {"times": 2}, state),
        (alice, {}, state[:-4] + "AAAA"),
    ]
    for client, arguments, token in attempts:
        assert (
            client.error("tools/call", name=name, arguments=arguments, requestState=token)["code"] == -32602
        )


def test_a_page_to_visit_becomes_a_question_for_a_modern_client(site):
    client = site.client(MODERN, capabilities=ASKABLE)
    asked = client.call("old__needs_url")
    [(key, question)] = asked["inputRequests"].items()
    assert question["params"] == {"mode": "url", "url": "https://example.com/", "message": "Go"}
    retry = {"requestState": asked["requestState"]}
    assert client.call("old__needs_url", **retry, inputResponses={key: {"action": "decline"}})["isError"]
    assert client.text("old__needs_url", **retry, inputResponses={key: {"action": "accept"}}) == "{}"


@both_clients
@both_backends
def test_a_cancelled_call_ends_at_the_backend(site, revision, backend):
    server, client = getattr(site, backend), site.client(revision)
    started, ended = server.runs["hang"], server.runs["hang ended"]
    client.timeout = 0.3
    with pytest.raises(TimeoutError):
        client.start("tools/call", id="slow", name=f"{backend}__hang")
    client.timeout = 60
    if revision == LEGACY:
        wait_until(lambda: server.runs["hang"] > started)
        assert server.runs["hang ended"] == ended, "a legacy client's disconnect is no cancellation"
        client.send(method="notifications/cancelled", params={"requestId": "slow"})
    wait_until(lambda: server.runs["hang ended"] - ended == server.runs["hang"] - started)


@both_clients
@both_backends
def test_progress_and_logs_follow_what_the_client_asked_for(site, revision, backend):
    client, meta = site.client(revision), {"progressToken": 7}
    if revision == MODERN:
        assert not client.start("tools/call", name=f"{backend}__chatter").reply().get("error")
        meta[META + "logLevel"] = "warning"
    else:
        client.request("logging/setLevel", level="warning")
    *heard, reply = client.start("tools/call", name=f"{backend}__chatter", _meta=meta)
    assert [message["params"] for message in heard] == [
        {"progress": 1, "progressToken": 7},
        {"level": "error", "data": "error"},
    ]
    assert "result" in reply


def test_a_modern_client_gets_no_log_unasked_and_so_plain_json(site):
    assert not site.client(MODERN).start("tools/call", name="old__chatter").streams


@pytest.mark.parametrize(
    ("revision", "kinds"),
    [
        ("2024-11-05", ["text", "text"]),
        ("2025-03-26", ["audio", "text"]),
        ("2025-06-18", ["audio", "resource_link"]),
        (MODERN, ["audio", "resource_link"]),
    ],
)
def test_content_is_converted_down_and_unknown_fields_stay(site, revision, kinds):
    result = site.client(revision).call("new__media")
    assert [part["type"] for part in result["content"]] == kinds
    assert "new+note://one" in json.dumps(result["content"][1])
    assert result["x-extra"] == [2**70]


def test_structured_content_that_is_no_object_is_wrapped_for_legacy_clients(site):
    assert site.client().call("new__numbers")["structuredContent"] == {"result": [1, 2]}
    assert site.client(MODERN).call("new__numbers")["structuredContent"] == [1, 2]


@both_clients
@both_backends
def test_a_result_of_20_mb_passes(site, revision, backend):
    assert len(site.client(revision).text(f"{backend}__large", {"size": 20_000_000})) == 20_000_000


def test_only_the_headers_that_the_config_names_reach_a_backend(site):
    extra = {"X-Tenant": "north", "Cookie": "a=b"}
    site.client().call("old__echo", headers=extra, _meta={"com.example/kept": 1})
    message, headers = site.old.requests[-1]
    assert (headers["X-Tenant"], headers["Cookie"], headers["Authorization"]) == ("north", None, None)
    assert message["params"]["_meta"] == {"com.example/kept": 1}
    site.client().call("new__echo", headers=extra)
    assert site.new.requests[-1][1]["X-Tenant"] is None


def test_the_old_transport_carries_a_whole_session(site):
    client = site.client(None)
    stream = client.http("GET", path="/sse/old")
    client.path = next(stream)
    hello = {"protocolVersion": "2024-11-05", "capabilities": ASKABLE}
    assert client.start("initialize", **hello).status == 202
    assert next(stream)["result"]["instructions"] == "Be brief."
    client.start("tools/call", id="a", name="ask")
    client.send(id=next(stream)["id"], result=pick("z"))
    assert next(stream) == {
        "jsonrpc": "2.0",
        "id": "a",
        "result": {"content": [{"type": "text", "text": "z"}]},
    }
    client.start("tools/call", name="large", arguments={"size": 20_000_000})
    assert len(next(stream)["result"]["content"][0]["text"]) == 20_000_000
    stream.close()
    wait_until(lambda: client.send(method="notifications/initialized") == 404)
