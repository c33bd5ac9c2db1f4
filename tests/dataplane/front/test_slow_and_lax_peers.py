"""Backends that are slow, flaky or lax, and clients that take their time or send odd messages."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from dataplane.gateway import UPKEEP_SECONDS
from dataplane.methods.resources import MERGE_SECONDS
from tests.support.gateway import Gateway, wait_until
from tests.support.servers.scripted import FORM, TOOLS, Refusal, Scripted, _Handler, text
from tests.support.wire import MODERN, Wire

LEGACY = "2025-11-25"
KEYS = {name: f"{name}-" + "k" * 32 for name in ("alice", "bob", "carol")}
ASKABLE = {"elicitation": {}}
UPDATED = "notifications/resources/updated"

# Its tool `ask` asks whether or not the client offered to answer, as the Python SDK's servers do. It
# does so once another call has arrived.
CHILD = """
import json, sys, time
time.sleep(float(sys.argv[1]))
def say(**message):
    print(json.dumps({"jsonrpc": "2.0"} | message), flush=True)
held = []
for message in map(json.loads, sys.stdin):
    method, params, result = message.get("method"), message.get("params", {}), {}
    if method == "initialize":
        offers = {"tools": {}, "resources": {}}
        result = {"protocolVersion": "2025-11-25", "capabilities": offers, "serverInfo": {"name": "child"}}
    elif method == "tools/list":
        result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in ("ask", "wait")]}
    elif method == "resources/list":
        result = {"resources": [{"uri": "note://one", "name": "one"}]}
    elif method == "tools/call":
        held.append(message)
        if params["name"] == "ask":
            say(method="notifications/progress", params=params["_meta"] | {"progress": 0})
        else:
            form = {"message": held[0]["params"]["arguments"]["about"], "requestedSchema": {}}
            say(id="question", method="elicitation/create", params=form)
        continue
    elif method is None:
        while held:
            say(id=held.pop()["id"], result={"content": []})
    if method and "id" in message:
        say(id=message["id"], result=result)
"""


class Awkward(_Handler):
    def do_POST(self):
        if self.server.down:
            self.close_connection = True
            return self.answer(503)
        self.status = None
        return super().do_POST()

    def answer(self, status, message=None, **headers):
        if late := getattr(self, "status", None):
            status, message = late, None
        super().answer(status, message, **headers)

    def run(self, request_id, method, params):
        if method == "resources/subscribe" and params["uri"] == "note://missing":
            raise Refusal(-32002, "Resource not found")
        return super().run(request_id, method, params)

    def tool(self, request_id, name, arguments, params):
        if name == "late":
            self.status = arguments["status"]
        if name == "nulls":
            return text("the answer") | {"structuredContent": None, "isError": None}
        return super().tool(request_id, name, arguments, params)


def awkward(**options):
    server = Scripted(tools=(*TOOLS, "late", "nulls"), **options)
    server.RequestHandlerClass, server.down = Awkward, False
    return server


@pytest.fixture(scope="module")
def site():
    with awkward() as old, awkward(modern=True) as new:
        child = [sys.executable, "-c", CHILD]
        config = {
            "backends": [
                {"name": "old", "urls": [old.url]},
                {"name": "new", "urls": [new.url]},
                {"name": "narrow", "urls": [old.url], "max_calls": 2, "timeout": "3s"},
                {"name": "slow", "command": [*child, str(MERGE_SECONDS + 1)]},
                {"name": "common", "command": [*child, "0"], "isolation": "shared"},
            ],
            "identities": [{"name": name, "api_key": {"env": name.upper()}} for name in KEYS],
            "policies": [
                {"name": "all", "subjects": ["identity:alice", "identity:bob"], "allow": ["*"]},
                {"name": "carol", "subjects": ["identity:carol"], "allow": ["old__*", "new__echo"]},
                {"name": "open", "subjects": ["anonymous"], "allow": ["common__*"]},
            ],
        }
        with Gateway(config, {name.upper(): key for name, key in KEYS.items()}) as gateway:

            def client(revision=LEGACY, who="alice", **options):
                return Wire(gateway.port, revision, key=KEYS.get(who), **options)

            yield SimpleNamespace(gateway=gateway, config=config, client=client, old=old, new=new)
            assert "Traceback" not in gateway.output(), gateway.output()[-6000:]


def heard_while(stream, action):
    """The stream's next message, with `action` repeated until it comes."""
    with ThreadPoolExecutor(1) as pool:
        message = pool.submit(next, stream)
        try:
            wait_until(lambda: action() or message.done(), "a message", 20)
        finally:
            stream._response.fp.raw._sock.shutdown(socket.SHUT_RDWR)
        return message.result()


@pytest.mark.parametrize("status", [408, 424, 499])
def test_a_status_that_can_follow_a_run_does_not_repeat_the_call(site, status):
    before = site.new.runs["late"]
    said = site.client(MODERN).text("new__late", {"status": status})
    assert site.new.runs["late"] - before == 1
    assert "may have run" in said


@pytest.mark.parametrize("twin", ["Name", "Arguments", "argument\u017f"])
def test_a_second_spelling_of_a_param_never_reaches_a_backend(site, twin):
    """Go's JSON decoder matches keys in any case and takes the last, so it would run what no policy saw."""
    client = site.client(MODERN, "carol")
    client.start("tools/call", name="new__echo", arguments={}, **{twin: "count"}).reply()
    assert not [one for one in site.new.seen("tools/call") if twin in one["params"]]


def test_a_legacy_backends_null_is_no_structured_content(site):
    assert site.client().call("old__nulls").get("structuredContent") is None


def test_a_stream_that_waits_for_a_person_is_kept_alive(site):
    client = site.client(capabilities=ASKABLE, timeout=3 * UPKEEP_SECONDS)
    asking = client.start("tools/call", name="old__ask")
    question = next(asking)
    try:
        assert next(line for line in asking._response if line.strip()).startswith(b":")
    finally:
        client.send(id=question["id"], result={"action": "accept", "content": {"pick": "a"}})


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
def test_unanswered_questions_keep_no_other_caller_from_the_backend(site, revision):
    alice = site.client(revision, capabilities=ASKABLE)
    questions = [next(alice.start("tools/call", name="narrow__ask")) for _ in range(2)]
    try:
        assert site.client(who="bob").text("narrow__echo") == "{}"
    finally:
        for question in questions:
            if revision == MODERN:
                declined = {key: {"content": {"pick": ""}} for key in question["result"]["inputRequests"]}
                state = question["result"]["requestState"]
                alice.request("tools/call", name="narrow__ask", requestState=state, inputResponses=declined)
            else:
                alice.send(id=question["id"], error={"code": -1, "message": "No"})


def test_a_child_that_starts_slowly_joins_the_merged_resource_list(site):
    client = site.client()

    def listed():
        return "slow+note://one" in [one["uri"] for one in client.request("resources/list")["resources"]]

    wait_until(listed, "the child's resources", 10 * MERGE_SECONDS)


def test_a_subscription_made_while_its_backend_is_down_starts_once_it_is_back(site):
    client, site.old.down = site.client(MODERN, capabilities={"experimental": {"down": {}}}), True
    try:
        stream = client.start(
            "subscriptions/listen", notifications={"resourceSubscriptions": ["old+note://one"]}
        )
        assert next(stream)["params"]["notifications"]["resourceSubscriptions"] == ["old+note://one"]
    finally:
        site.old.down = False
    assert heard_while(stream, lambda: site.old.announce(UPDATED, uri="note://one"))["method"] == UPDATED


def test_one_refused_subscription_costs_none_of_the_others(site):
    uris = [f"note://other-{number}" for number in range(30)]
    wanted = {"resourceSubscriptions": [f"old+{uri}" for uri in ("note://missing", *uris)]}
    stream = site.client(MODERN).start("subscriptions/listen", notifications=wanted)
    next(stream)

    def subscribed():
        return {one["params"]["uri"] for one in site.old.seen("resources/subscribe")}.issuperset(uris)

    wait_until(subscribed, "the other subscriptions", 20)
    stream.close()


def test_a_shared_childs_question_never_reaches_a_stranger(site):
    first, second = (site.client(who=None, capabilities=ASKABLE) for _ in range(2))
    private = {"about": "the first caller's business"}
    asking = first.start("tools/call", name="common__ask", arguments=private, _meta={"progressToken": 1})
    next(asking)
    message = next(second.start("tools/call", name="common__wait"))
    if "method" in message:
        second.send(id=message["id"], result={"action": "decline"})
    assert private["about"] not in json.dumps(message)


def test_a_head_without_end_is_refused(site):
    with socket.create_connection(("127.0.0.1", site.gateway.port), 60) as link:
        try:
            link.sendall(b"GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\nX-Long: " + b"x" * 2**23 + b"\r\n\r\n")
            assert not link.recv(100).startswith(b"HTTP/1.1 200")
        except ConnectionError:
            pass


@pytest.mark.parametrize("depth", range(940, 1000, 3))
def test_nesting_near_the_limit_is_refused_and_breaks_nothing(site, depth):
    def post(client, method, params):
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        answer = client.http(body=body.replace('"DEEP"', "[" * depth + "]" * depth).encode())
        return answer.status, answer._response.read()

    hello = {"protocolVersion": LEGACY, "capabilities": {"a": "DEEP"}}
    assert post(site.client(None), "initialize", hello)[0] in (200, 400)
    _, said = post(site.client(), "prompts/get", {"name": "old__greet", "arguments": {"a": "DEEP"}})
    assert b"The gateway failed" not in said


def test_a_backend_that_is_down_keeps_its_tools_in_the_list(site):
    client, site.old.down = site.client(path="/mcp/old"), True
    try:
        assert client.call("echo")["isError"]
        assert client.tool_names() == site.old.tools
    finally:
        site.old.down = False


def test_a_backend_that_the_caller_lost_can_ask_it_nothing(site):
    client, before = site.client(who="carol", capabilities=ASKABLE), list(site.old.streams)
    stream = client.http("GET")
    client.call("old__echo")
    backend = wait_until(lambda: [one for one in site.old.streams if one not in before])[0]
    everything, _, public = site.config["policies"]
    less = {"name": "carol", "subjects": ["identity:carol"], "allow": ["new__echo"]}
    site.gateway.apply(site.config | {"policies": [everything, less, public]})
    try:
        site.old.waiting["unasked"] = answers = type(backend)()
        backend.put({"id": "unasked", "method": "elicitation/create", "params": FORM})
        wait_until(lambda: not answers.empty() or backend not in site.old.streams, "a refusal", 20)
    finally:
        client.http("DELETE").close()
        asked = [message for message in stream if "id" in message]
        site.gateway.apply(site.config)
        assert not asked
