"""A site's backends on the central URL, through two edge workers."""

import contextlib
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jwt
import pytest

from dataplane.edge.greeting import Hello
from dataplane.peers.frames import frame
from tests.edge.kit import AT_LAB, edge_worker, wait_for_links, worker_token
from tests.support.control import allow, document, identity, mcp
from tests.support.gateway import Cluster, free_port, wait_until
from tests.support.openapi import recorder
from tests.support.servers import small_mcp
from tests.support.servers.scripted import Scripted
from tests.support.wire import MODERN, Wire
from toolway.secrets.worker_tokens import edge_of

LEGACY = "2025-11-25"
ANN, BOB = "the-api-key-of-ann", "the-api-key-of-bob"
PICK = {"action": "accept", "content": {"pick": "red"}}
eras = pytest.mark.parametrize("revision", [LEGACY, MODERN])
servers = pytest.mark.parametrize("backend", ["old", "new"])


@pytest.fixture(scope="module")
def site():
    with contextlib.ExitStack() as stack:
        old, new = stack.enter_context(Scripted()), stack.enter_context(Scripted(modern=True))
        rest, relay_port = stack.enter_context(recorder()), free_port()
        flags = ["--relay-listen", f"127.0.0.1:{relay_port}"]
        centre = stack.enter_context(Cluster(workers=1, retrievals=0, worker_flags=flags))
        (centre.folder / "api.json").write_bytes(document("read", server=rest.url))
        config = {
            "backends": [
                {"name": "old", "urls": [old.url], "credential": {"bearer": {"value": "the-secret-of-old"}}},
                {"name": "new", "urls": [new.url], "assert_identity": True},
                {"name": "child", "command": small_mcp.command()},
                {"name": "api", "openapi": "api.json", "credential": {"user_secret": {}}},
                {"name": "own", "urls": [old.url], "credential": {"user_secret": {}}},
            ],
            "identities": [identity("ann"), identity("bob")],
            "policies": [allow("all", subject="authenticated")],
            "limits": [{"name": "few", "tools": ["new__numbers"], "rate": "4/day"}],
            "approvals": [{"name": "four-eyes", "tools": ["new__media"], "by": ["identity:bob"]}],
        }
        config["backends"] = [backend | AT_LAB for backend in config["backends"]]
        token = worker_token(centre)
        edges = [stack.enter_context(edge_worker(centre, token)) for _ in range(2)]
        centre.write(config)
        assert centre.run("apply", centre.file).returncode == 0
        (port,) = centre.workers
        wait_until(
            lambda: {"old__echo", "new__echo", "child__echo"} <= set(Wire(port, MODERN, key=ANN).tool_names())
        )
        for edge in edges:
            wait_for_links(edge)
        yield SimpleNamespace(**locals())


def client(site, revision=LEGACY, **more):
    return Wire(site.port, revision, **{"key": ANN} | more)


@eras
@servers
def test_progress_logs_and_large_payloads_pass(site, revision, backend):
    agent = client(site, revision)
    meta = {"progressToken": "mine", "io.modelcontextprotocol/logLevel": "error"}
    *told, reply = agent.start("tools/call", name=f"{backend}__chatter", _meta=meta)
    assert told[0]["params"] == {"progress": 1, "progressToken": "mine"}
    assert told[-1]["params"]["data"] == "error" or (revision, backend) == (LEGACY, "new")
    assert "result" in reply
    large = {"text": "é" * 500_000, "number": 2**70}
    assert json.loads(agent.text(f"{backend}__echo", large)) == large


@eras
@servers
def test_a_question_reaches_the_caller_and_its_answer_the_backend(site, revision, backend):
    agent = client(site, revision, capabilities={"elicitation": {}})
    if revision == MODERN:
        asked = agent.call(f"{backend}__ask")
        answers = dict.fromkeys(asked["inputRequests"], PICK)
        assert (
            agent.text(f"{backend}__ask", inputResponses=answers, requestState=asked["requestState"]) == "red"
        )
    else:
        stream = agent.start("tools/call", name=f"{backend}__ask")
        agent.send(id=next(stream)["id"], result=PICK)
        assert stream.reply()["result"]["content"][0]["text"] == "red"


@servers
def test_a_cancellation_reaches_the_backend(site, backend):
    agent, server = client(site), getattr(site, backend)
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: list(agent.start("tools/call", id="slow", name=f"{backend}__hang")))
        wait_until(lambda: server.runs["hang"])
        agent.send(method="notifications/cancelled", params={"requestId": "slow"})
        wait_until(lambda: server.runs["hang ended"])


def test_each_session_keeps_its_own_state(site):
    first, second = client(site), client(site)
    assert [agent.text("old__count") for agent in (first, first, second, first)] == ["1", "2", "1", "3"]
    ended = len(site.old.sessions)
    first.http("DELETE").close()
    wait_until(lambda: len(site.old.sessions) < ended)


def test_the_site_gets_the_callers_identity_and_both_of_its_workers_take_calls(site):
    agent, before = client(site, MODERN), len(site.new.requests)
    for _ in range(4):
        agent.call("new__echo")
    calls = [headers for message, headers in site.new.requests[before:] if message["method"] == "tools/call"]
    claims = [
        jwt.decode(headers["x-toolway-identity"], options={"verify_signature": False}) for headers in calls
    ]
    assert {one["sub"] for one in claims} == {"identity:ann"}
    assert {one["iss"] for one in claims} == {f"http://127.0.0.1:{edge.port}" for edge in site.edges}


def test_a_rest_call_goes_under_the_users_own_secret(site):
    agent = client(site)
    assert re.search(rf"127.0.0.1:({site.edges[0].port}|{site.edges[1].port})/", agent.text("api__connect"))
    # As Notepad saves it.
    done = site.centre.run("credentials", "set", "api", "ann", input="\ufeffthe-secret-of-ann\r\n")
    assert done.returncode == 0, done.stderr
    site.rest.replies["/read"] = 200, {"Content-Type": "application/json"}, b'{"size": 19.90}'
    wait_until(lambda: agent.call("api__read").get("structuredContent") == {"size": 19.9})
    assert site.rest.seen[-1].headers["authorization"] == "Bearer the-secret-of-ann"


def test_a_users_own_tools_come_and_go_with_their_account(site):
    agent = client(site)
    wait_until(lambda: "own__connect" in agent.tool_names())
    wait_until(lambda: "open this link" in agent.error("tools/call", name="own__count")["message"])
    events = agent.http("GET")
    with ThreadPoolExecutor() as pool:
        told = pool.submit(next, events)
        assert site.centre.run("credentials", "set", "own", "ann", input="her-own-secret").returncode == 0
    assert told.result()["method"] == "notifications/tools/list_changed"
    events.close()
    assert agent.text("own__count") == "1"
    assert "own__count" not in client(site, key=BOB).tool_names()
    assert site.centre.run("credentials", "revoke", "--backend=own", "--subject=ann").returncode == 0
    wait_until(lambda: "own__count" not in agent.tool_names())


def test_a_limit_an_approval_and_the_history_count_a_call_once(site):
    agent = client(site)
    assert [bool(agent.call("new__numbers").get("isError")) for _ in range(5)] == [False] * 4 + [True]
    request = agent.call("new__media")["_meta"]["dev.toolway/approvalId"]
    assert site.centre.run("approvals", "approve", request, "--key", BOB).returncode == 0
    assert [bool(agent.call("new__media").get("isError")) for _ in range(2)] == [False, True]
    assert site.new.runs["media"] == 1
    kept = wait_until(
        lambda: json.loads(site.centre.run("calls", "--tool=new__media", "--outcome=ok", "--json").stdout)
    )
    assert [line.get("edge") for line in kept] == [None]


def test_a_new_secret_reaches_the_site_and_costs_a_session_nothing(site):
    agent = client(site)
    assert agent.text("old__count") == "1"
    site.config["backends"][0]["credential"] = {"bearer": {"value": "the-next-secret-of-old"}}
    site.centre.apply(site.config)
    assert agent.text("old__count") == "2"
    _, headers = [seen for seen in site.old.requests if seen[0].get("method") == "tools/call"][-1]
    assert headers["authorization"] == "Bearer the-next-secret-of-old"


def test_a_child_process_keeps_its_state_and_its_loss_is_told(site):
    agent = client(site)
    assert [agent.text("child__count") for _ in range(2)] == ["1", "2"]
    site.config["backends"][2]["env"] = {"MODE": {"value": "another"}}
    site.centre.apply(site.config)
    assert "is lost" in agent.text("child__count")
    assert agent.text("child__count") == "1"


def test_relay_needs_a_selector_and_a_credential_without_the_callers_token(site):
    exchange = {"token_exchange": {"token_url": "https://id.test/token", "client_id": "me"}}
    for fault, words in (
        ({"workers": {}}, "it needs `workers`"),
        ({"credential": exchange}, "caller's token"),
    ):
        (site.centre.folder / "faulty.yaml").write_text(
            json.dumps({"backends": [mcp("faulty", **AT_LAB | fault)]})
        )
        assert words in site.centre.run("apply", "faulty.yaml", "--dry-run").stderr


def test_the_relay_port_takes_no_link_without_the_tokens_keys(site):
    edge = edge_of(site.token)
    with socket.create_connection(("127.0.0.1", site.relay_port), 60) as link:
        link.sendall(frame(Hello(edge, f"{edge}.stranger", True, b"challenge")) + frame(b"no proof"))
        with contextlib.suppress(ConnectionResetError):
            while link.recv(4096):
                pass
    assert "stranger" not in site.centre.workers[site.port].output()


def test_sessions_and_subscriptions_outlive_the_control_plane_and_then_the_site_goes_offline(site):
    """It comes last, since it takes the cluster apart."""
    agents = [client(site, path="/mcp/old") for _ in range(6)]
    assert {agent.text("count") for agent in agents} == {"1"}
    agents[0].request("resources/subscribe", uri="note://one")
    events = agents[0].http("GET")
    for control in site.centre.controls.values():
        control.kill()
    assert {agent.text("count") for agent in agents} == {"2"}

    assert site.edges[0].stop() == 0
    assert {agent.text("count") for agent in agents} == {"3"}
    with ThreadPoolExecutor() as pool:
        update = pool.submit(next, events)
        wait_until(
            lambda: site.old.announce("notifications/resources/updated", uri="note://one") or update.done()
        )
    assert update.result()["params"]["uri"] == "note://one"

    site.edges[1].kill()
    wait_until(lambda: re.search("site is offline.*did not run", agents[0].text("count")))
    assert "count" in agents[0].tool_names()
