"""A real gateway, with callers who take all that they can and one who asks for little."""

import contextlib
import json
import random
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import psutil
import pytest

from dataplane.fairness.memory import CAPACITY_BYTES
from tests.dataplane.backends.mcp.test_stdio import command
from tests.support.gateway import Gateway, wait_until
from tests.support.openapi import INTEGER, body, document
from tests.support.wire import Wire

MIB = 1 << 20
LARGE = b'{"text":"%b"}' % (b"x" * 20 * MIB)
ROWS = b"[%b]" % b",".join(b'{"id":%d,"price":19.90}' % number for number in range(30_000))
GREEDY = ("unread", "uploads", "slots", "children", "wrong", "conditions", "select")
KEYS = {name: f"{name}-" + "k" * 32 for name in (*GREEDY, "modest")}
OUTSIDE = "args.body.to.exists(a, !a.lowerAscii().endsWith('@corp.example'))"


class Api(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path == "/slow":
            self.server.slow.append(self)
            self.server.released.wait()
        self.reply({"/large": LARGE, "/rows": ROWS}.get(self.path, b"{}"))

    def do_POST(self):
        sent = self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(json.dumps({"end": sent[-30:].decode()}).encode())

    def reply(self, content):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class ApiServer(ThreadingHTTPServer):
    request_queue_size, daemon_threads = 256, True

    def handle_error(self, *_):
        """The gateway hangs up on the replies of callers who have left."""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    paths = {f"/{name}": {"get": {"operationId": name}} for name in ("ping", "slow", "large", "rows")}
    for name, schema in (("numbers", {"type": "array", "items": INTEGER}), ("mail", {"type": "object"})):
        paths[f"/{name}"] = {"post": {"operationId": name} | body(schema)}
    spec = tmp_path_factory.mktemp("api") / "api.json"
    spec.write_text(json.dumps(document(paths)))
    with ApiServer(("127.0.0.1", 0), Api) as api:
        api.slow, api.released = [], threading.Event()
        threading.Thread(target=api.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{api.server_port}"
        config = {
            "backends": [
                {"name": "api", "openapi": str(spec), "urls": [url], "max_calls": 64, "max_queue": 8},
                {"name": "child", "command": command(), "max_processes": 3},
            ],
            "identities": [{"name": name, "api_key": {"value": key}} for name, key in KEYS.items()],
            "policies": [
                {"name": "all", "subjects": ["authenticated"], "allow": ["*"]},
                {"name": "inside", "subjects": ["authenticated"], "deny": ["api__mail"], "when": OUTSIDE},
            ],
        }
        with Gateway(config, flags=["--audit-log", "audit.jsonl"]) as gateway:
            yield SimpleNamespace(
                gateway=gateway, api=api, config=config, client=lambda who: Wire(gateway.port, key=KEYS[who])
            )
            assert "Traceback" not in gateway.output(), gateway.output()
        api.shutdown()


def call_unread(client, links, name):
    message = json.dumps(
        {"jsonrpc": "2.0", "id": len(links), "method": "tools/call", "params": {"name": name}}
    )
    send_part(client, links, len(message), message.encode())


def send_part(client, links, declared, content):
    fields = client.headers | {"Host": "127.0.0.1", "Content-Length": declared}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    links.append(link := socket.create_connection(("127.0.0.1", client.port), 60))
    # A caller who is over their share is refused while they send.
    with contextlib.suppress(OSError):
        link.sendall(f"POST /mcp HTTP/1.1\r\n{head}\r\n".encode() + content)


def test_large_arguments_and_results_get_the_same_answers_as_small_ones(site):
    client = site.client("modest")
    assert client.call("api__numbers", {"body": [1] * 20_000 + [7.0]})["structuredContent"]["end"].endswith(
        ",7]"
    )
    assert "body[20000]" in client.text("api__numbers", {"body": [1] * 20_000 + ["x"]})
    for count in (3, 400):
        inside = ["A@corp.example"] * count
        assert not client.call("api__mail", {"body": {"to": inside}})["isError"]
        assert "policy inside denies" in client.text("api__mail", {"body": {"to": [*inside, "a@elsewhere"]}})
    assert client.text("call_tool", {"name": "api__rows", "select": "[?id==`5`].price"}) == "[19.90]"


def test_an_audit_line_says_where_a_call_came_from_and_how_it_ended(site):
    client, log = site.client("modest"), site.gateway.folder / "audit.jsonl"
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    client.call("api__ping", _meta={"traceparent": f"00-{trace}-00f067aa0ba902b7-01"})
    line = json.loads(wait_until(lambda: [one for one in log.read_text().splitlines() if trace in one])[0])
    assert (line["status"], line["client"], line["address"], line["trace_id"]) == (
        200,
        "wire",
        "127.0.0.1",
        trace,
    )
    assert line["session"] and line["request_bytes"] and line["result_bytes"]


def test_state_outlasts_its_policy_or_is_reported_lost(site):
    client = site.client("modest")
    assert client.text("child__count") == "1"
    site.gateway.apply(site.config | {"policies": site.config["policies"][1:]})
    assert "Unknown tool" in client.error("tools/call", name="child__count")["message"]
    site.gateway.apply(site.config)
    after = client.text("child__count")
    assert after == "2" or "is lost" in after


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_modest_caller_never_fails_beside_one_greedy_caller_of_each_kind(site):
    [worker], chance, links = site.gateway.services("worker"), random.Random(15), []
    cap = worker.memory_info().data + 2 * CAPACITY_BYTES
    worker.rlimit(psutil.RLIMIT_DATA, (cap, cap))
    ann = {name: site.client(name) for name in GREEDY}
    deeds = [
        *[lambda: call_unread(ann["unread"], links, "api__large")] * 40,
        *[lambda: send_part(ann["uploads"], links, 30 * MIB, bytes(29 * MIB))] * 10,
        *[lambda: call_unread(ann["slots"], links, "api__slow")] * 80,
        *[lambda: site.client("children").call("child__count")] * 5,
        *[lambda: ann["wrong"].call("api__numbers", {"body": ["x"] * 100_000})] * 2,
        *[lambda: ann["conditions"].call("api__mail", {"body": {"to": ["a@corp.example"] * 1000}})] * 2,
        *[lambda: ann["select"].call("call_tool", {"name": "api__rows", "select": "[].id | max(@)"})] * 2,
        *[lambda: links.append(socket.create_connection(("127.0.0.1", site.gateway.port)))] * 50,
    ]
    chance.shuffle(deeds)
    modest = site.client("modest")
    small_calls = [("api__ping", {}), ("api__mail", {"body": {"to": ["a@corp.example"]}})]
    try:
        with ThreadPoolExecutor(6) as pool:
            running = [pool.submit(deed) for deed in deeds]
            # The greedy callers' own calls may be waiting behind the slow ones.
            while sum(not deed.done() for deed in running) > 6 or len(site.api.slow) < 20:
                assert not modest.call(*chance.choice(small_calls))["isError"]
            for _ in range(20):
                assert not modest.call(*chance.choice(small_calls))["isError"]
            assert not site.client("modest").call("child__count").get("isError")
            site.api.released.set()
    finally:
        site.api.released.set()
        for link in links:
            link.close()
    assert worker.is_running()
    assert "MemoryError" not in site.gateway.output()
