"""Real calls through `toolway up`, as `toolway calls` and `toolway usage` show them."""

import json
import os
import signal
import time

import pytest
import zstandard

from controlplane.history import blocks
from controlplane.history.database import Sqlite
from dataplane.calls.record import GATHER_SECONDS
from tests.support.control import identity
from tests.support.gateway import OPEN_TO_ALL, PATIENCE, Cluster, Gateway, wait_until
from tests.support.servers.authority import JsonServer
from tests.support.servers.scripted import Scripted
from tests.support.wire import Wire

PRIVATE, SOUGHT = "private-4711", "qqq zzz xylophone"


@pytest.fixture(scope="module")
def gateway():
    with Scripted(tools=["echo", "count", "sleep"]) as desk:
        config = {
            "backends": [{"name": "desk", "urls": [desk.url]}],
            "identities": [identity("ann", groups=["support"])],
            "policies": [
                {"name": "work", "subjects": ["identity:ann"], "allow": ["*"], "deny": ["*__count"]}
            ],
        }
        with Gateway(config, flags=["--audit-log", "audit.jsonl", "--audit-payloads"]) as up:
            ann = Wire(up.port, key="the-api-key-of-ann")
            ann.call("search_tools", {"query": f"{SOUGHT} {PRIVATE}"})
            ann.call("desk__echo", {"text": PRIVATE})
            ann.call("call_tool", {"name": "desk__echo", "arguments": {"text": PRIVATE}})
            Wire(up.port, key="the-api-key-of-ann", path="/mcp/desk").error("tools/call", name="count")
            # A worker that drains sends what it still has, and the history outlasts a restart.
            assert up.process.stop() == 0
            up.flags = ["--record-searches"]
            up.start()
            ann = Wire(up.port, key="the-api-key-of-ann")
            ann.call("search_tools", {"query": "desk__echo"})
            ann.call("search_tools", {"queries": [SOUGHT]})
            wait_until(lambda: len(calls(up)) == 6, seconds=30)
            yield up


def calls(gateway, *flags):
    return json.loads(gateway.run("calls", "--json", *flags).stdout)


def test_calls_are_the_audit_lines_without_payloads(gateway):
    audited = [json.loads(line) for line in (gateway.folder / "audit.jsonl").read_text().splitlines()]
    audited = [line for line in audited if line["event"] == "call"]
    assert PRIVATE in json.dumps(audited)
    plain = [{key: line[key] for key in line if key not in ("arguments", "result")} for line in audited]
    assert json.dumps(calls(gateway, "--since", "1h")[2:]) == json.dumps(plain[::-1])

    database = Sqlite(gateway.data / "history.db").connect()
    rows = database.execute("SELECT columns, frames FROM toolway_history_blocks").fetchall()
    database.close()
    frames = [zstandard.decompress(frame.data) for _, each in rows for frame in blocks.decode_frames(each)]
    stored = b"".join([*frames, *(columns for columns, _ in rows)])
    assert b"desk__echo" in stored and PRIVATE.encode() not in stored


class Quoting(JsonServer):
    """An MCP server whose tool `strict` answers 400 with the arguments, as web frameworks do."""

    def answer(self, method, path, headers, body):
        asked = json.loads(body or "{}")
        if asked.get("params", {}).get("name") == "strict":
            return 400, {"invalid": asked["params"]["arguments"]}
        result = {
            "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
            "tools/list": {"tools": [{"name": name, "inputSchema": {}} for name in ("strict", "sad")]},
            "tools/call": {"content": [], "isError": True},
        }.get(asked.get("method"))
        if result is None:
            return (400 if "id" in asked else 202 if body else 405), None
        return 200, {"jsonrpc": "2.0", "id": asked["id"], "result": result}


def test_a_failure_is_explained_without_the_backends_words_or_a_callers_invisible_characters():
    with Quoting() as server, Gateway({"backends": [{"name": "desk", "urls": [server.url]}]}) as up:
        agent = Wire(up.port, key=up.key)
        assert PRIVATE in agent.text("desk__strict", {"text": PRIVATE})
        agent.call("run_code", {"code": "await call_tool('desk__sad', {})"})
        agent.error("tools/call", name="desk__\u202eko")
        wait_until(lambda: len(calls(up, "--backend", "desk")) == 3)
        assert {call["name"]: call.get("reason") for call in calls(up, "--tool", "desk__s*")} == {
            "desk__strict": "The backend answered with HTTP status 400",
            "desk__sad": "The tool reported an error",
        }
        assert PRIVATE not in up.output() + up.run("status").stdout
        for words in (["calls"], ["usage", "--by", "tool"]):
            assert "desk__\\u202eko" in up.run(*words).stdout


def test_the_text_of_a_doubted_search_is_kept_only_if_the_admin_asks(gateway):
    assert [call.get("query") for call in calls(gateway, "--doubt")] == [SOUGHT, None]
    assert SOUGHT in gateway.run("calls", "--doubt", "--limit", "1").stdout


def test_a_refusal_is_listed_under_the_tools_full_name_with_its_policy(gateway):
    [_, row] = gateway.run("calls", "--backend", "desk", "--outcome", "denied").stdout.splitlines()
    assert row.split()[1:4] == ["identity:ann", "desk__count", "denied"] and "work" in row


def test_usage_sums_up_by_team_and_names_idle_tools(gateway):
    rows = gateway.run("usage", "--by", "group", "--backend", "desk").stdout.splitlines()
    assert [row.split()[:3] for row in rows[1:]] == [["support", "3", "1"], ["(all)", "3", "1"]]
    assert gateway.run("usage", "--unused").stdout.split() == ["desk__sleep"]


@pytest.mark.parametrize(("flag", "value"), [("--since", "yesterday"), ("--outcome", "refused")])
def test_a_wrong_flag_is_named(gateway, flag, value):
    done = gateway.run("calls", flag, value)
    assert done.returncode and flag in done.stderr and value in done.stderr


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name
)
def test_only_a_killed_gateway_leaves_a_warning_of_missing_calls(number):
    with Gateway({"policies": OPEN_TO_ALL}) as up:
        Wire(up.port).call("search_tools", {"query": "anything"})
        wait_until(lambda: calls(up), seconds=30)
        assert "missing" not in up.run("calls").stderr
        # Ctrl-C signals the terminal's group, and a service manager signals every process.
        if number == signal.SIGINT:
            os.killpg(up.process.child.pid, number)
        else:
            up.process.send(number)
        up.process.child.wait(PATIENCE)
        up.start()
        assert ("A worker was killed or cut off" in up.run("calls").stderr) == (number == signal.SIGKILL)


class SplitHistory(Cluster):
    """Each control plane holds a part of its own."""

    def control_flags(self, port):
        return ["--advertise", f"127.0.0.1:{port}", "--data-dir", self.folder / str(port)]


def test_a_worker_that_stops_while_its_former_control_plane_restarts_leaves_no_warning(etcd):
    config = {"policies": OPEN_TO_ALL}
    with SplitHistory(config, etcd=etcd.urls[0], controls=2, workers=1, retrievals=0) as cluster:
        [(port, worker)], (first, second) = cluster.workers.items(), cluster.controls
        cluster.controls[second].stop()
        Wire(port).call("search_tools", {"query": "anything"})
        wait_until(lambda: calls(cluster), seconds=30)
        cluster.start_control(second)
        cluster.controls[first].stop()
        cluster.control = f"127.0.0.1:{second}"
        # This returns once the worker has the change, so it has moved by then.
        cluster.apply(config | {"identities": [identity("ann")]})
        worker.stop()
        cluster.start_control(first)
        wait_until(lambda: not cluster.members("worker"))
        assert len(calls(cluster)) == 1
        assert cluster.run("calls").stderr == ""


def test_a_worker_that_is_killed_soon_after_its_first_call_leaves_a_warning():
    with Gateway({"policies": OPEN_TO_ALL}) as up:
        Wire(up.port).call("search_tools", {"query": "anything"})
        time.sleep(0.8 * GATHER_SECONDS)
        up.services("worker")[0].kill()
        wait_until(lambda: "A worker was killed" in up.run("calls").stderr, seconds=15)
