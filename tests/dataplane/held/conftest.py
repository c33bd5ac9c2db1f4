import base64
import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.support.gateway import Cluster
from tests.support.servers.scripted import Scripted
from tests.support.wire import MODERN, Wire

KEYS = {name: f"{name}-{'k' * 32}" for name in ("ann", "bob", "eve")}
ISSUES = [
    {"number": number, "title": f"Issue {number}", "owner": {"login": f"user{number % 3}"}, "body": "b" * 300}
    for number in range(1, 501)
]
LOG = "".join(f"{line} é 日本\n" for line in range(9000))
# Large enough to be sent in pieces and outlined in a helper. Some pieces end within a character.
EXPORT = json.dumps([{"n": n, "of": '日本 "é"\n'} for n in range(70_000)], indent=1, ensure_ascii=False)
ARCHIVE = random.Random(1).randbytes(200_000)
BALANCE = b'{"exact":[12345678901234567890.12,0.123456789012345678901],"plain":[0.10000000000000001,19.90]}'


class _Tracker(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.seen.append(f"{self.command} {self.path}")
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, media_type, link = 200, "application/json", ""
        match self.path.split("/")[1:]:
            case ["log"]:
                body, media_type = LOG.encode(), "text/plain; charset=utf-8"
            case ["archive"]:
                body, media_type = ARCHIVE, "application/zip"
            case ["picture"]:
                body, media_type = ARCHIVE, "image/png"
            case ["balance"]:
                body = sent or BALANCE
            case ["page"]:
                body, link = b"[1, 2]", '</page?after=2>; rel="next"'
            case ["export"]:
                body, link = EXPORT.encode(), '</export?after=2>; rel="next"'
            case ["meet"]:
                body = b"%d" % self.server.meeting.wait(60)
            case ["issues", "404"]:
                status, body = 404, b'{"message": "no such issue"}'
            case ["issues", number]:
                body = json.dumps(ISSUES[int(number) - 1]).encode()
            case _:
                body = json.dumps(ISSUES).encode()
        self.send_response(status)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(len(body)))
        if link:
            self.send_header("Link", link)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_DELETE = do_GET


def _document():
    def operation(name, schema=None, *parameters):
        reply = {"description": name} | (
            {"content": {"application/json": {"schema": schema}}} if schema else {}
        )
        return {"operationId": name, "parameters": parameters, "responses": {"200": reply}}

    number = {"name": "number", "in": "path", "required": True, "schema": {"type": "integer"}}
    owner = {"type": "object", "properties": {"login": {"type": "string"}}}
    issue = {"type": "object", "properties": {"number": {"type": "integer"}, "owner": owner}}
    anything = {"requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}}
    paths = {
        "/balance": {"get": operation("balance"), "post": operation("pay") | anything},
        "/issues": {"get": operation("list", {"type": "array", "items": issue}), "post": operation("import")},
        "/issues/{number}": {
            "get": operation("get", issue, number),
            "delete": operation("delete", None, number),
        },
    }
    for name in ("log", "archive", "picture", "meet", "page", "export"):
        paths[f"/{name}"] = {"get": operation(name)}
    return {"openapi": "3.0.3", "info": {"title": "Tracker", "version": "1"}, "paths": paths}


def _config(url, old, new):
    tracker = {"openapi": "tracker.json", "urls": [url], "output_schemas": True}
    return {
        "backends": [
            {"name": "tracker"} | tracker,
            {"name": "brief", "max_result": 4000, "tools": {"get": {"select": "owner"}}} | tracker,
            {"name": "old", "urls": [old.url]},
            {"name": "new", "urls": [new.url]},
        ],
        "identities": [{"name": name, "api_key": {"env": name.upper()}} for name in KEYS],
        "toolsets": [{"name": "logs", "tools": ["tracker__log"]}],
        "limits": [{"name": "one", "subjects": ["identity:bob"], "concurrency": 1}],
        "policies": [
            {"name": "ann", "subjects": ["identity:ann"], "allow": ["*"]},
            {
                "name": "few",
                "subjects": ["identity:ann"],
                "deny": ["tracker__delete"],
                "when": "args.number == 4",
            },
            {"name": "read", "subjects": ["authenticated"], "allow": ["tracker__get", "tracker__list"]},
            {
                "name": "plain",
                "subjects": ["identity:eve"],
                "built_ins": {"deny": ["run_code", "read_result"]},
            },
        ],
    }


@pytest.fixture(scope="session")
def site():
    """Two workers before a REST tracker, and before an MCP server of each era."""
    tools = ("echo", "count", "ask", "hang", "large", "waiting", "report")
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), _Tracker) as tracker,
        Scripted(tools=tools) as old,
        Scripted(modern=True, tools=tools) as new,
    ):
        tracker.seen, tracker.meeting = [], threading.Barrier(3)
        threading.Thread(target=tracker.serve_forever, daemon=True).start()
        config = _config(f"http://127.0.0.1:{tracker.server_port}", old, new)
        env = {name.upper(): key for name, key in KEYS.items()} | {"TOOLWAY_AUDIT_LOG": "audit.jsonl"}
        cluster = Cluster(config, env, retrievals=0)
        (cluster.folder / "tracker.json").write_text(json.dumps(_document()))

        def client(who="ann", worker=0, revision=MODERN, path="/mcp?tools=search", **options):
            return Wire([*cluster.workers][worker], revision, key=KEYS[who], path=path, **options)

        with cluster:
            yield SimpleNamespace(
                cluster=cluster,
                config=config,
                client=client,
                keys=KEYS,
                seen=tracker.seen,
                old=old,
                new=new,
                issues=ISSUES,
                log=LOG,
                export=EXPORT,
                archive=base64.b64encode(ARCHIVE).decode(),
            )
            for worker in cluster.workers.values():
                assert "Traceback" not in worker.output(), worker.output()
        tracker.shutdown()
