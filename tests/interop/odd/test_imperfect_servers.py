"""What works when a client connects to a server directly works through the gateway."""

import json

import pytest

from tests.support.backend_side import Mounted
from tests.support.gateway import OPEN_TO_ALL, Gateway, wait_until
from tests.support.wire import MODERN, Wire


@pytest.mark.parametrize("backend", ["json", "stream", "sse"])
def test_each_session_returns_its_own_cookie_and_no_other(odd, backend):
    clients = [Wire(odd.port), Wire(odd.port)]
    assert [client.text(f"{backend}__echo") for client in clients * 2] == ["{}"] * 4


@pytest.mark.anyio
async def test_a_session_keeps_its_cookie_when_another_worker_carries_it_on(odd):
    async with Mounted(urls=[f"{odd.url}/json"]) as first, Mounted(urls=[f"{odd.url}/json"]) as second:
        session = await first.session()
        await session.call("echo")
        assert await (await second.session(binding=session.bindings[0])).call("echo") == "{}"


@pytest.mark.parametrize("backend", ["picky", "strict"])
@pytest.mark.parametrize("revision", ["2025-11-25", MODERN])
def test_a_server_that_refuses_new_revisions_is_asked_for_older_ones(odd, backend, revision):
    assert Wire(odd.port, revision).text(f"{backend}__echo") == "{}"


def test_a_list_that_fails_costs_no_other_and_status_says_so(odd):
    assert Wire(odd.port).text("partial__echo") == "{}"
    backends = json.loads(odd.gateway.run("status", "--json").stdout)["backends"]
    assert next(each["skipped"] for each in backends if each["name"] == "partial") == [
        "the tools after the first 3: The database is down",
        "the list of prompts: The database is down",
    ]


def test_a_shared_child_is_started_once_for_calls_and_discovery(odd):
    assert Wire(odd.port).text("locked__echo") == "{}"
    assert odd.gateway.run("refresh", "locked").returncode == 0
    assert odd.lock.read_text() == "started\n"


@pytest.mark.parametrize("backend", ["stdio", "json", "stream", "sse"])
@pytest.mark.parametrize("revision", ["2025-11-25", MODERN])
def test_a_tool_that_a_session_unlocks_appears_for_that_caller_alone(odd, backend, revision):
    ann, stranger = Wire(odd.port, revision, path="/mcp?tools=all", key=odd.key), Wire(odd.port)
    extra = f"{backend}__extra"
    stranger.call(f"{backend}__echo")
    assert extra not in ann.tool_names()
    ann.call(f"{backend}__unlock")
    assert ann.text("call_tool", {"name": extra}) == ann.text(extra) == "{}"
    assert ann.tool_names().count(extra) == 1
    assert extra in ann.text("search_tools", {"query": f"{backend} extra"})
    assert stranger.error("tools/call", name=extra)["message"] == f"Unknown tool: {extra}"


def test_a_client_that_listens_is_told_of_an_unlocked_tool(odd):
    client = Wire(odd.port, path="/mcp/stdio")
    stream = client.http("GET")
    client.call("unlock")
    assert next(stream)["method"] == "notifications/tools/list_changed"
    stream.close()
    assert "extra" in client.tool_names()


@pytest.mark.parametrize("backend", ["reviewed", "narrow"])
def test_an_unlocked_tool_gets_past_neither_review_nor_exclude(odd, backend):
    client = Wire(odd.port, path=f"/mcp/{backend}")
    client.call("unlock")
    assert "extra" not in client.tool_names()
    assert client.error("tools/call", name="extra")["code"] == -32602


def test_an_argument_is_sent_under_its_own_name(odd):
    assert json.loads(Wire(odd.port).text("catalog__odata", {"filter": "a"})) == {"$filter": "a"}


def test_a_listen_stream_that_the_gateway_ends_is_cancelled_and_then_answered():
    with Gateway({"backends": [], "policies": OPEN_TO_ALL}) as gateway:
        stream = Wire(gateway.port, MODERN).start("subscriptions/listen", id=7, notifications={})
        next(stream)
        gateway.process.stop()
        cancelled, result = stream
    assert (cancelled["method"], cancelled["params"]["requestId"]) == ("notifications/cancelled", 7)
    assert (result["id"], "result" in result) == (7, True)


def test_a_personal_tool_is_ranked_like_the_others_and_found_by_its_caller_alone(odd):
    ann, stranger = Wire(odd.port, key=odd.key), Wire(odd.port)
    ann.call("stream__unlock")

    def found(client, query):
        reply = client.call("search_tools", {"query": query})["structuredContent"]
        return "degraded" not in reply and [hit["name"] for hit in reply["tools"]]

    wait_until(lambda: found(ann, "stream extra"), "the index")
    assert found(ann, "stream extra")[0] == "stream__extra"
    assert found(ann, "rest export")[0] == "rest__export"
    assert "stream__extra" not in found(stranger, "stream extra")
