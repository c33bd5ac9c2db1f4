"""A worker with backends that freeze, clients that crowd or stall, and a config that changes."""

import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from dataplane.fairness.memory import CAPACITY_BYTES
from tests.support.gateway import OPEN_TO_ALL, Gateway, wait_until
from tests.support.servers.scripted import TOOLS, Scripted
from tests.support.wire import MODERN, Wire

ERAS = ("2025-11-25", MODERN)


@pytest.fixture(scope="module")
def site():
    with (
        Scripted() as well,
        Scripted() as ill,
        Scripted(modern=True, tools=map("t{}".format, range(2050))) as many,
    ):
        config = {
            "backends": [
                {"name": "well", "urls": [well.url]},
                {"name": "ill", "urls": [ill.url], "max_calls": 4, "max_queue": 4},
                {"name": "many", "urls": [many.url], "tools": {"t1": {"read_only": True}}},
            ],
            "policies": OPEN_TO_ALL,
        }
        with Gateway(config) as gateway:
            yield SimpleNamespace(gateway=gateway, port=gateway.port, config=config, well=well, ill=ill)
            assert "Traceback" not in gateway.output(), gateway.output()


def test_a_frozen_backend_delays_no_list_and_none_of_200_clients_of_another(site):
    def visit(number):
        client = Wire(site.port, ERAS[number % 2])
        return [client.text("well__echo", {"n": number, "call": call}) for call in range(3)]

    site.ill.running.clear()
    try:
        with ThreadPoolExecutor(220) as pool:
            stuck = [pool.submit(Wire(site.port).call, "ill__echo") for _ in range(20)]
            wait_until(lambda: sum(call.done() for call in stuck) == 12)
            refusal = next(call.result() for call in stuck if call.done())
            assert refusal["isError"] and refusal["_meta"]["dev.toolway/retryAfterSeconds"] > 0
            assert Wire(site.port, path="/mcp/ill").tool_names() == list(TOOLS)
            answers = list(pool.map(visit, range(200)))
            listed = Wire(site.port).request("resources/list")
            site.ill.running.set()
    finally:
        site.ill.running.set()
    assert answers == [[f'{{"n": {n}, "call": {call}}}' for call in range(3)] for n in range(200)]
    assert {one["uri"] for one in listed["resources"]} == {"well+note://one", "many+note://one"}
    assert listed["_meta"] == {"dev.toolway/unavailable": ["ill"]}
    assert Wire(site.port).text("ill__echo") == "{}"


def test_a_thousand_sessions_leave_nothing_behind(site):
    [worker] = site.gateway.services("worker")

    def visit(_):
        client = Wire(site.port)
        stream = client.http("GET")
        assert client.text("well__count") == "1"
        client.http("DELETE").close()
        stream.close()

    def come_and_go(count):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(visit, range(count)))

    come_and_go(200)
    sockets, memory, sessions = worker.num_fds(), worker.memory_info().rss, len(site.well.sessions)
    come_and_go(1000)
    wait_until(lambda: worker.num_fds() <= sockets + 16 and len(site.well.sessions) <= sessions)
    assert worker.memory_info().rss - memory < 4 * 2**20


def test_a_client_that_stops_reading_slows_nobody_else(site):
    stalled = Wire(site.port).start("tools/call", name="well__large", arguments={"size": 20_000_000})
    assert Wire(site.port).text("well__echo") == "{}"
    assert len(stalled.reply()["result"]["content"][0]["text"]) == 20_000_000


def test_past_its_memory_budget_a_worker_refuses_with_a_retry_time_and_recovers(site):
    size, client = 30 * 2**20, Wire(site.port, MODERN)
    head = "POST /mcp HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {size}\r\n\r\n"
    uploads = [socket.create_connection(("127.0.0.1", site.port)) for _ in range(CAPACITY_BYTES // 2 // size)]
    for upload in uploads:
        upload.sendall(head.encode() + bytes(size - 1))
    refusal = wait_until(lambda: (answer := client.http(body=bytes(size))).status == 503 and answer)
    assert refusal.headers["Retry-After"] == "1"
    for upload in uploads:
        upload.close()
    wait_until(lambda: client.http(body=bytes(size)).status == 400)


def test_a_large_catalog_lists_the_search_tools_unless_asked_for_all(site):
    meta_tools = [
        "search_tools",
        "describe_tool",
        "call_tool",
        "call_read_only_tool",
        "read_result",
        "run_code",
    ]
    assert Wire(site.port).tool_names() == meta_tools
    client = Wire(site.port, path="/mcp?tools=all")
    first = client.request("tools/list")
    rest = client.request("tools/list", cursor=first["nextCursor"])
    names = {tool["name"] for tool in first["tools"] + rest["tools"]}
    assert (len(first["tools"]), len(names), "nextCursor" in rest) == (2000, 2050 + 2 * len(TOOLS), False)
    assert client.error("tools/list", cursor="")["code"] == -32602


def test_the_search_tools_find_describe_and_call(site):
    client = Wire(site.port)
    found = client.call("search_tools", {"query": "chatter", "limit": 3.0, "backend": "well"})
    assert found["structuredContent"]["tools"][0]["name"] == "well__chatter"
    assert client.call("describe_tool", {"name": "well__zoned"})["structuredContent"]["name"] == "well__zoned"
    selected = {"name": "well__echo", "arguments": '{"a": {"b": 2}}', "select": "a"}
    assert client.call("call_tool", selected)["structuredContent"] == {"b": 2}
    assert client.text("call_read_only_tool", {"name": "many__t1"}) == "{}"
    for name, arguments, cause in (
        ("call_read_only_tool", {"name": "many__t2"}, "not marked read-only"),
        ("call_tool", {"name": "well__echo", "a": 1}, "unknown field `a`"),
        ("call_tool", {"name": "well__echo", "arguments": [1]}, "must be an object"),
        ("call_tool", {"name": "call_tool"}, "Unknown tool"),
        ("search_tools", {"query": " "}, "query"),
    ):
        result = client.call(name, arguments)
        assert result["isError"] and cause in result["content"][0]["text"]


def test_without_the_retrieval_service_search_matches_names_and_says_so(site):
    [retrieval] = site.gateway.services("retrieval")
    retrieval.suspend()
    try:
        found = Wire(site.port).call("search_tools", {"query": "well chatter"})["structuredContent"]
    finally:
        retrieval.resume()
    assert found["tools"][0]["name"] == "well__chatter"
    assert "unreachable" in found["degraded"]


def test_a_change_of_config_is_announced_and_keeps_state_and_running_calls(site):
    legacy, modern = (Wire(site.port, revision, path="/mcp/well") for revision in ERAS)
    streams = [
        legacy.http("GET"),
        modern.start("subscriptions/listen", notifications={"toolsListChanged": True}),
    ]
    assert next(streams[1])["method"] == "notifications/subscriptions/acknowledged"
    asker = Wire(site.port, path="/mcp/well", capabilities={"elicitation": {}})
    asking = asker.start("tools/call", name="ask")
    assert legacy.text("count") == "1"
    with Scripted() as second:
        well = {"name": "well", "urls": [site.well.url, second.url], "exclude": {"names": ["media"]}}
        site.gateway.apply(site.config | {"backends": [well, *site.config["backends"][1:]]})
        assert [next(stream)["method"] for stream in streams] == ["notifications/tools/list_changed"] * 2
        assert legacy.text("count") == "2"
        asker.send(id=next(asking)["id"], result={"action": "accept", "content": {"pick": "a"}})
        assert asking.reply()["result"]["content"][0]["text"] == "a"
        assert legacy.text("count") == "3"
        site.gateway.apply(site.config)
