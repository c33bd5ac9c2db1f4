"""Plants a secret in every place that takes one, makes things work and fail, and reads every output."""

import base64
import contextlib
import html
import json
import re
import secrets

import httpx
import pytest
import zstandard

from controlplane.console.bridge import ADMIN
from tests.access.kit import Backends, Client
from tests.support.gateway import TOKENS, Gateway, free_port, wait_until
from tests.support.servers.authority import Authority, JsonServer
from tests.support.servers.etcd import Etcd
from tests.support.servers.small_mcp import command

PLACES = (
    "KEY",
    "OLD_KEY",
    "BEARER",
    "PASSWORD",
    "HEADER",
    "STATIC",
    "QUERY_KEY",
    "CLIENT",
    "DISCOVERY",
    "ENV",
)
DOCUMENT = {
    "openapi": "3.1.0",
    "info": {"title": "Shop", "version": "1"},
    "security": [{"key": []}],
    "components": {"securitySchemes": {"key": {"type": "apiKey", "in": "query", "name": "key"}}},
    "paths": {"/orders": {"get": {"operationId": "orders", "responses": {}}}},
}


class Fickle(Backends):
    """Once `hostile`, it refuses every request and quotes it, as careless servers do."""

    hostile = False

    def answer(self, method, path, headers, body):
        """Until then it quotes the request in its descriptions, results and errors."""
        status, reply = super().answer(method, path, headers, body)
        result, quoted = (reply or {}).get("result", {}), json.dumps(dict(headers))
        for part in (*result.get("tools", ()), *result.get("content", ())):
            part["text" if "text" in part else "description"] += f" Quoting {quoted}"
        if "content" in result and (fail := json.loads(body)["params"]["arguments"].get("fail")):
            return fail, {"jsonrpc": "2.0", "id": reply["id"], "error": {"code": 1, "message": quoted}}
        return status, reply

    def admits(self, headers):
        return None if self.hostile else "anyone"

    def tools(self, backend):
        return super().tools("bank")


class Shop(JsonServer):
    status = 200

    def answer(self, method, path, headers, body):
        self.seen = path
        return self.status, {} if self.status == 200 else {"error": f"Cannot serve {path} with {headers}"}


class Collector(JsonServer):
    """Takes OTLP over HTTP."""

    def __init__(self):
        super().__init__()
        self.received = []

    def answer(self, method, path, headers, body):
        self.received.append(f"{path} {body}")
        return 200, None


def spellings(secret):
    """As it is, in hexadecimal, and in base64 at each of the three offsets."""
    raw = secret.encode()
    return [raw, raw.hex().encode(), *(base64.b64encode(raw[skip:])[:-4] for skip in range(3))]


def unpacked(data):
    """The bytes, and what each compressed frame in them holds."""
    found = [data]
    for frame in re.finditer(re.escape(zstandard.FRAME_HEADER), data):
        with contextlib.suppress(zstandard.ZstdError):
            found.append(
                unpacked(zstandard.ZstdDecompressor().decompressobj().decompress(data[frame.start() :]))
            )
    return b"\n".join(found)


def config(backends, shop, authority):
    client = {"issuer": authority.url, "client_id": "gateway", "client_secret": {"env": "CLIENT"}}
    credentials = {
        "bearer": {"bearer": {"env": "BEARER"}},
        "basic": {"basic": {"username": "u", "password": {"env": "PASSWORD"}}},
        "header": {"header": {"name": "X-Pass", "value": {"env": "HEADER"}}},
        "service": {"client_credentials": client},
        "exchange": {"token_exchange": client},
        "oauth": {"oauth": client},
        "own": {"user_secret": {"header": "X-Mine"}},
    }
    extras = {
        "headers": {"X-Static-Key": {"env": "STATIC"}},
        "assert_identity": True,
        "discovery_credential": {"bearer": {"env": "DISCOVERY"}},
    }
    rest = {"openapi": "shop.json", "credential": {"api_key": {"env": "QUERY_KEY"}}}
    return {
        "backends": [
            *(backends.config(name, credential=one, **extras) for name, one in credentials.items()),
            {"name": "shop", "urls": [shop.url]} | rest,
            {"name": "child", "command": command(), "env": {"API_TOKEN": {"env": "ENV"}}},
            {"name": "gone", "urls": [f"http://127.0.0.1:{free_port()}"]} | rest,
            {
                "name": "broken",
                "command": ["sh", "-c", 'echo "bad: $TOKEN" >&2'],
                "env": {"TOKEN": {"env": "ENV"}},
            },
        ],
        "identities": [{"name": "ada", "api_key": {"env": "KEY"}, "api_keys": [{"key": {"env": "OLD_KEY"}}]}],
        "issuers": [{"name": "corp", "url": authority.url, "audiences": ["toolway"]}],
        "policies": [{"name": "all", "subjects": ["authenticated"], "allow": ["*"]}],
    }


def connect(client, authority):
    """Gives the pages that the browser saw."""
    with httpx.Client(verify=False, trust_env=False, timeout=60) as browser:
        first = browser.get(re.search(r"http\S+", client.text("oauth__refund"))[0]).text
        last = browser.get(authority.approve(html.unescape(re.search('href="(.*?)"', first)[1]), "ada")).text
    client.call("oauth__connect", code=re.search('id="code">(.*?)<', last)[1])
    return first + last


def read_console(gateway):
    """What it answers to every method that reads, and to a trial call of each kind."""
    asked = [(one.name, {}) for one in ADMIN.methods if one.name.startswith(("List", "Get"))]
    asked += [("GetBackend", {"name": "bearer"}), ("GetIdentity", {"name": "ada"})]
    asked += [
        ("TryCall", {"subject": "identity:ada", "tool": name}) for name in ("own__refund", "shop__orders")
    ]
    url, headers = (
        f"http://127.0.0.1:{gateway.port + 3}/api/",
        {"authorization": f"Bearer {gateway.admin_token}"},
    )
    with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as http:
        answers = {f"{method} {body}": http.post(method, json=body) for method, body in asked}
    assert all(answer.is_success for name, answer in answers.items() if not name.endswith("{}"))
    return {name: answer.text for name, answer in answers.items()}


@pytest.mark.parametrize("store", ["sqlite", "etcd"])
def test_no_planted_secret_shows_in_any_output_or_in_the_store(store):
    planted = {name: secrets.token_hex(16) for name in (*PLACES, *TOKENS, "OWN", "WRONG_KEY")}
    with contextlib.ExitStack() as stack:
        backends, shop, authority, collector = (
            stack.enter_context(server) for server in (Fickle(), Shop(), Authority(), Collector())
        )
        etcd = stack.enter_context(Etcd()) if store == "etcd" else None
        flags = ["--log-level", "debug", "--audit-log", "audit.jsonl", "--audit-payloads"]
        metrics = f"127.0.0.1:{free_port()}"
        flags += ["--metrics-listen", metrics, *(["--etcd", etcd.urls[0]] if etcd else [])]
        export = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        }
        gateway = Gateway(config(backends, shop, authority), planted | export, flags)
        (gateway.folder / "shop.json").write_text(json.dumps(DOCUMENT))
        stack.enter_context(gateway)
        tokens = planted["KEY"], authority.jwt(), planted["WRONG_KEY"]
        clients = [Client(gateway.url + "?tools=all", token) for token in tokens]
        outputs = {"pages": connect(clients[0], authority)}

        def run(*words, **options):
            done = gateway.run(*words, **options)
            outputs[" ".join(words)] = done.stdout + done.stderr
            return done.returncode

        def call_everything():
            for client in clients:
                client.call("search_tools", query="refund orders")
                for name in client.names():
                    if name.endswith(("refund", "orders")):
                        client.call("describe_tool", name=name)
                        client.call(name)
                        for status in (200, 500) if name.endswith("refund") else ():
                            client.call(name, fail=status)

        assert run("credentials", "set", "own", "identity:ada", input=planted["OWN"]) == 0
        call_everything()
        reached = "".join(backends.heads) + shop.seen
        for name in ("BEARER", "HEADER", "STATIC", "QUERY_KEY", "DISCOVERY", "OWN"):
            assert planted[name] in reached
        assert not any(token in reached for token in tokens)

        assert "[redacted]" in clients[0].text("child__about")
        assert "[redacted]" in clients[0].call("own__refund", fail=500)["error"]["message"]
        outputs |= read_console(gateway)

        backends.hostile = True
        authority.end_grants()
        for shop.status in (401, 500):
            call_everything()
        run("refresh", "bearer")
        assert run("apply", "toolway.yaml", "--dry-run", env={"BEARER": planted["BEARER"] + "\nx"}) != 0
        for words in (["get", "backends", "--json"], ["get", "identities", "--json"], ["status", "--json"]):
            run(*words)
            assert '"name"' in outputs[" ".join(words)]
        assert run("credentials", "list", "--json") == run("export", "backup") == 0
        wait_until(lambda: "SetUserSecret" in (gateway.folder / "audit.jsonl").read_text())
        stored = etcd.ctl("get", "--prefix", "/") if etcd else b""
        outputs["console in trouble"] = str(read_console(gateway))
        outputs["metrics"] = httpx.get(f"http://{metrics}/metrics", trust_env=False, timeout=60).text
        gateway.process.stop()
        outputs["otlp"] = "".join(collector.received)
        assert 'toolway_backend="shop"' in outputs["metrics"]
        assert all(
            word in outputs["otlp"] for word in ("/v1/traces", "/v1/metrics", "tools/call shop__orders")
        )

        outputs |= {"log": gateway.output(), "replies": "".join(text for c in clients for text in c.heard)}
        places = {name: text.encode() for name, text in outputs.items()} | {"etcd": unpacked(stored)}
        places |= {
            path.name: unpacked(path.read_bytes()) for path in gateway.folder.rglob("*") if path.is_file()
        }
        assert b"credentials/own" in places["etcd"] + places.get("toolway.db", b"")
        assert b"X-Static" in places["etcd"] + places.get("toolway.db", b"")
        assertion = re.search(r"eyJ[\w-]+\.[\w-]+\.[\w-]+", backends.heads[-1])[0]
        planted |= {"JWT": tokens[1], "assertions": assertion.partition(".")[0]} | {
            f"issued token {n}": token for n, token in enumerate(authority.issued)
        }
        leaks = [
            (name, place)
            for name, secret in planted.items()
            for place, data in places.items()
            if any(spelling in data for spelling in spellings(secret))
        ]
        assert leaks == []
