"""A large result stays out of the model's context, and none of it is lost."""

import asyncio
import json

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support.wire import MODERN, Wire

ID, NEXT = "dev.toolway/resultId", "dev.toolway/nextOffset"
BUDGET = 32_000


def through(client, name, arguments=None, **more):
    return client.call("call_tool", {"name": name, "arguments": arguments or {}} | more)


def views(result):
    """What the model reads in a client that shows text, and in one that shows structured content."""
    text = "\n".join(block.get("text", "") for block in result["content"])
    return text, json.dumps(result.get("structuredContent", text), ensure_ascii=False)


def read_all(client, **arguments):
    parts, offset = [], 0
    while offset is not None:
        result = client.call("read_result", arguments | {"offset": offset})
        assert len(views(result)[0].encode()) <= BUDGET
        parts.append(result["content"][0]["text"])
        offset = result.get("_meta", {}).get(NEXT)
    return "".join(parts)


def test_the_model_gets_the_id_the_outline_and_the_start_in_any_client(site):
    result = through(site.client(), "tracker__list")
    for view in views(result):
        assert len(view) < 6000
        assert result["_meta"][ID] in view
        assert "{result: [500 of {number: integer, title: string, owner: {login: string}" in view
        assert "Issue 1" in view
    assert not result["isError"]


@pytest.mark.parametrize("revision", [MODERN, "2025-11-25"])
@pytest.mark.parametrize("worker", [0, 1])
def test_any_worker_reads_all_of_it_without_the_backend(site, worker, revision):
    issues, log = (through(site.client(), name)["_meta"][ID] for name in ("tracker__list", "tracker__log"))
    calls, client = len(site.seen), site.client(worker=worker, revision=revision)
    assert json.loads(read_all(client, id=issues)) == site.issues
    assert read_all(client, id=log) == site.log
    assert client.text("read_result", {"id": log, "offset": -15}) == "8999 é 日本\n"
    assert len(site.seen) == calls
    for select in ("[-1].title", "result[:2].{n: number}", "[0].missing"):
        expected = through(client, "tracker__list", select=select)
        assert views(client.call("read_result", {"id": issues, "select": select})) == views(expected)


@pytest.mark.parametrize("revision", [MODERN, "2025-11-25"])
def test_a_reply_of_megabytes_arrives_whole_through_any_worker(site, revision):
    client = site.client(revision=revision)
    # A legacy session stays with the worker that opened it, to which the other one passes the call.
    client.port = [*site.cluster.workers][1]
    result = client.call("tracker__export")
    text, note = (block["text"] for block in result["content"])
    assert text == site.export and "after=2" in note
    assert result["structuredContent"] == {"_gateway_notes": [note], "result": json.loads(site.export)}
    assert not result["isError"] and ("resultType" in result) == (revision == MODERN)


def test_a_reply_of_megabytes_is_held_and_outlined(site):
    client = site.client()
    summary = through(client, "tracker__export")["structuredContent"]
    assert summary["outline"] == "{result: [70000 of {n: integer, of: string}]}"
    assert summary["bytes"] == len(site.export.encode()) and site.export.startswith(summary["firstPart"])
    assert client.text("read_result", {"id": summary["id"], "select": "[-1].n"}) == "69999"
    assert client.text("read_result", {"id": summary["id"], "offset": -9}) == site.export[-9:]


def test_a_large_selection_is_read_in_parts(site):
    client = site.client()
    held = through(client, "tracker__list")["_meta"][ID]
    assert "same select and offset=" in client.text("read_result", {"id": held, "select": "[].body"})
    assert json.loads(read_all(client, id=held, select="[].body")) == ["b" * 300] * 500


def test_an_mcp_servers_text_is_held_too(site):
    client = site.client()
    assert read_all(client, id=through(client, "old__large", {"size": 70_000})["_meta"][ID]) == "x" * 70_000
    assert through(client, "old__large", {"size": BUDGET})["content"][0]["text"] == "x" * BUDGET


@pytest.mark.parametrize("worker", [0, 1])
def test_another_callers_id_answers_as_a_made_up_one(site, worker):
    held, bob = through(site.client(), "tracker__list")["_meta"][ID], site.client("bob", worker)
    assert bob.call("read_result", {"id": held}) == bob.call("read_result", {"id": "made-up"})


@pytest.mark.parametrize("worker", [0, 1])
def test_a_large_file_becomes_a_link_that_its_caller_can_fetch(site, worker):
    result = through(site.client(), "tracker__archive")
    [link] = [block for block in result["content"] if block["type"] == "resource_link"]
    assert (link["mimeType"], link["size"]) == ("application/zip", 200_000)
    assert link["uri"] in views(result)[0]
    [file] = site.client(worker=worker).request("resources/read", uri=link["uri"])["contents"]
    assert file == {"uri": link["uri"], "mimeType": "application/zip", "blob": site.archive}
    assert site.client("bob", worker).error("resources/read", uri=link["uri"])


def test_a_picture_stays_where_the_model_can_see_it(site):
    assert through(site.client(), "tracker__picture")["content"][0]["data"] == site.archive


def test_the_endpoint_says_which_calls_are_held(site):
    whole, held = site.client(path="/mcp?results=whole"), site.client(path="/mcp/tracker?results=held")
    assert site.client().call("tracker__list")["structuredContent"] == {"result": site.issues}
    assert through(whole, "tracker__list")["structuredContent"] == {"result": site.issues}
    assert "read_result" in held.tool_names()
    assert read_all(held, id=held.call("log")["_meta"][ID]) == site.log
    assert "read_result" not in site.client(path="/mcp/tracker").tool_names()
    assert site.client(path="/mcp?results=some").start("tools/list").status == 400


def test_the_official_client_takes_a_held_result_of_a_tool_with_an_output_schema(site):
    async def call():
        http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {site.keys['ann']}"})
        url = f"{site.cluster.url}/tracker?results=held"
        async with http, Client(streamable_http_client(url, http_client=http)) as client:
            await client.list_tools()
            return await client.call_tool("list", {})

    assert asyncio.run(call()).structured_content["bytes"] > BUDGET


def test_a_backend_sets_its_own_budget(site):
    client = site.client()
    held = through(client, "brief__list", select="[:20]")["_meta"][ID]
    assert 3000 < len(client.text("read_result", {"id": held})) <= 4000


def test_a_caller_who_is_denied_built_in_tools_lacks_them_and_gets_whole_results(site):
    eve = site.client("eve")
    assert {"run_code", "read_result"} & set(site.client().tool_names()) == {"run_code", "read_result"}
    assert {"run_code", "read_result"}.isdisjoint(eve.tool_names())
    assert (
        eve.error("tools/call", name="run_code", arguments={"code": "1"})["message"]
        == "Unknown tool: run_code"
    )
    assert through(eve, "tracker__list")["structuredContent"] == {"result": site.issues}


def test_describe_tool_shows_the_shape_of_the_reply(site):
    described = site.client().call("describe_tool", {"name": "tracker__list"})["structuredContent"]
    assert described["returns"] == "{result: [{number: integer, owner: {login: string}}]}"


def test_a_default_select_applies_unless_the_call_or_a_script_wants_more(site):
    client, number = site.client(), {"number": 1}
    assert client.call("brief__get", number)["structuredContent"] == {"login": "user1"}
    assert through(client, "brief__get", number)["structuredContent"] == {"login": "user1"}
    assert through(client, "brief__get", number, select="@")["structuredContent"] == site.issues[0]
    script = {"code": "await call_tool('brief__get', {'number': 1})"}
    assert client.call("run_code", script)["structuredContent"] == site.issues[0]
    described = client.call("describe_tool", {"name": "brief__get"})["structuredContent"]
    assert described["defaultSelect"].startswith("owner") and "outputSchema" not in described


def test_the_command_line_prints_whole_results(site):
    flags = ("--url", site.cluster.url, "--key", site.keys["ann"])
    done = site.cluster.run("call", "tracker__list", "--select", "[].body", *flags)
    assert json.loads(done.stdout) == ["b" * 300] * 500


def test_a_read_is_refused_once_the_tool_is_denied(site):
    held = through(site.client("bob"), "tracker__list")["_meta"][ID]
    denial = {"name": "stop", "subjects": ["identity:bob"], "deny": ["tracker__list"]}
    site.cluster.apply(site.config | {"policies": [*site.config["policies"], denial]})
    try:
        for worker in (0, 1):
            assert "may no longer use" in site.client("bob", worker).text("read_result", {"id": held})
    finally:
        site.cluster.apply(site.config)


def test_a_result_whose_worker_is_gone_says_whether_the_call_is_safe_to_repeat(site):
    port = site.cluster.start_worker()
    doomed = Wire(port, MODERN, key=site.keys["ann"])
    read, written = (through(doomed, name)["_meta"][ID] for name in ("tracker__list", "tracker__import"))
    assert site.cluster.workers.pop(port).stop() == 0
    assert site.client().text("read_result", {"id": read}).endswith("so it is safe to repeat.")
    assert site.client().text("read_result", {"id": written}).endswith("so it is not safe to repeat.")


def test_a_closed_output_schema_that_is_not_listed_keeps_no_note_out(site):
    result = site.client(path="/mcp/new?results=held").call("report")
    assert "toolway://results/" in result["structuredContent"]["_gateway_notes"][0]
