"""What a change of config, an ignored question or a client that stops reading leaves in a worker."""

import json
import select
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from dataplane.fairness.memory import CAPACITY_BYTES
from tests.support.gateway import Gateway, wait_until
from tests.support.servers.scripted import Scripted
from tests.support.wire import MODERN, Wire

KEY = "k" * 40
CHILD = """
import json, os, sys
def say(**message):
    print(json.dumps({"jsonrpc": "2.0"} | message), flush=True)
for message in map(json.loads, sys.stdin):
    method, result = message.get("method"), {}
    if method == "initialize":
        offers = {"tools": {}, "resources": {}}
        result = {"protocolVersion": "2025-11-25", "capabilities": offers, "serverInfo": {"name": "child"}}
    elif method == "tools/list":
        names = ("ask", "greet", "pid")
        result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names]}
    elif method == "tools/call" and message["params"]["name"] == "ask":
        say(id=f"q{message['id']}", method="sampling/createMessage", params={"messages": [], "maxTokens": 1})
        continue
    elif method == "tools/call" and message["params"]["name"] == "pid":
        result = {"content": [{"type": "text", "text": str(os.getpid())}]}
    elif method == "tools/call":
        result = {"content": [{"type": "text", "text": "hello"}]}
    if method and "id" in message:
        say(id=message["id"], result=result)
"""


@pytest.fixture(scope="module")
def site():
    with Scripted() as old:

        def config(**changes):
            return {
                "backends": [
                    {"name": "old", "urls": [old.url]} | changes,
                    {"name": "child", "command": [sys.executable, "-c", CHILD], "timeout": "15s"} | changes,
                ],
                "identities": [{"name": "agent", "api_key": {"env": "KEY"}}],
                "policies": [{"name": "all", "subjects": ["identity:agent"], "allow": ["*"]}],
            }

        with Gateway(config(), {"KEY": KEY}) as gateway:
            yield SimpleNamespace(
                gateway=gateway,
                old=old,
                change=lambda **changes: gateway.apply(config(**changes)),
                client=lambda *revision, **options: Wire(gateway.port, *revision, key=KEY, **options),
            )


def latest_call_session(site):
    calls = (
        headers for message, headers in reversed(site.old.requests) if message.get("method") == "tools/call"
    )
    return next(calls)["Mcp-Session-Id"]


def test_a_question_that_a_modern_client_ignores_blocks_none_of_its_later_calls(site):
    """Never coming back is such a client's only way to refuse sampling."""
    client = site.client(MODERN, capabilities={"sampling": {}})
    assert client.call("child__ask")["resultType"] == "input_required"
    assert client.text("child__greet") == "hello"


def test_no_state_is_reported_lost_where_no_tool_has_run(site):
    client = site.client(path="/mcp/child")
    client.request("resources/list")
    site.change(isolation="caller")
    assert client.text("greet") == "hello"


def test_a_change_of_limits_takes_hold_and_ends_no_child(site):
    site.change()
    client = site.client()
    pid = client.text("child__pid")
    site.change(timeout="4s", max_timeout="99s", idle_timeout="99s", max_calls=7, max_queue=7)
    assert "within 4 s (timeout)" in client.call("old__hang")["content"][0]["text"]
    assert client.text("child__pid") == pid


def test_deleting_a_session_ends_it_at_the_backend_after_a_change_of_config(site):
    client = site.client()
    client.call("old__count")
    session = latest_call_session(site)
    site.change(revision="2025-11-25")
    client.http("DELETE").close()
    wait_until(lambda: session not in site.old.sessions, "the end of the backend's session", 20)


def test_a_session_in_use_does_not_idle_out_under_a_config_that_was_replaced(site):
    site.change(idle_timeout="12s")
    client, other, began = site.client(), site.client(), site.old.runs["hang"]
    with ThreadPoolExecutor(2) as pool:
        # A running call keeps the old config's connections open.
        pool.submit(lambda: list(other.start("tools/call", id=9, name="old__hang")))
        try:
            wait_until(lambda: site.old.runs["hang"] > began)
            assert client.text("old__count") == "1"
            # This one falls idle after the change, so its end shows that the idle time is over.
            witness = site.client()
            witness.call("old__echo")
            idle = latest_call_session(site)
            change = pool.submit(site.change, idle_timeout="12s", isolation="caller")
            wait_until(lambda: client.call("old__echo") and witness.call("old__echo") and change.done())
            change.result()
            wait_until(lambda: client.call("old__echo") and idle not in site.old.sessions)
            assert client.text("old__count") == "2"
        finally:
            other.send(method="notifications/cancelled", params={"requestId": 9})


def test_results_that_nobody_reads_stay_within_the_workers_budget(site):
    [worker], size, client = site.gateway.services("worker"), 20_000_000, site.client()
    params = {"name": "old__large", "arguments": {"size": size}}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    headers = client.headers | {"Host": "127.0.0.1", "Content-Length": len(body)}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    before, links = worker.memory_info().rss, []
    try:
        for _ in range(CAPACITY_BYTES // size):
            links.append(socket.create_connection(("127.0.0.1", site.gateway.port), 60))
            links[-1].sendall(f"POST /mcp HTTP/1.1\r\n{head}\r\n{body}".encode())
        # The first replies are sent as far as the sockets take them. The others wait for room.
        wait_until(lambda: site.old.runs["large"] == len(links))
        wait_until(lambda: len(select.select(links, [], [], 0)[0]) >= CAPACITY_BYTES // 8 // size)
        assert worker.memory_info().rss - before < 1.5 * (CAPACITY_BYTES / 2)
        assert len(select.select(links, [], [], 0)[0]) < len(links)
    finally:
        for link in links:
            link.close()
