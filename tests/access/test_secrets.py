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

from tests.access.kit import Backends, Client
from tests.support.authority import Authority, JsonServer
from tests.support.etcd import Etcd
from tests.support.gateway import TOKENS, Gateway, free_port, wait_until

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

    def admits(self, headers):
        return None if self.hostile else "anyone"

    def tools(self, backend):
        return super().tools("bank")


class Shop(JsonServer):
    status = 200

    def answer(self, method, path, headers, body):
        self.seen = path
        return self.status, {} if self.status == 200 else {"error": f"Cannot serve {path} with {headers}"}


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
        "header": {"header": {"name": "X-Key", "value": {"env": "HEADER"}}},
        "service": {"client_credentials": client},
        "exchange": {"token_exchange": client},
        "oauth": {"oauth": client},
        "own": {"user_secret": {}},
    }
    extras = {
        "headers": {"X-Static": {"env": "STATIC"}},
        "discovery_credential": {"bearer": {"env": "DISCOVERY"}},
    }
    rest = {"openapi": "shop.json", "credential": {"api_key": {"env": "QUERY_KEY"}}}
    return {
        "backends": [
            *(backends.config(name, credential=one, **extras) for name, one in credentials.items()),
            {"name": "shop", "urls": [shop.url]} | rest,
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


@pytest.mark.parametrize("store", ["sqlite", "etcd"])
def test_no_planted_secret_shows_in_any_output_or_in_the_store(store):
    planted = {name: secrets.token_hex(16) for name in (*PLACES, *TOKENS, "OWN", "WRONG_KEY")}
    with contextlib.ExitStack() as stack:
        backends, shop, authority = (
            stack.enter_context(server) for server in (Fickle(), Shop(), Authority())
        )
        etcd = stack.enter_context(Etcd()) if store == "etcd" else None
        flags = ["--log-level", "debug", "--audit-log", "audit.jsonl", "--audit-payloads"]
        gateway = Gateway(
            config(backends, shop, authority), planted, flags + (["--etcd", etcd.urls[0]] if etcd else [])
        )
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

        assert run("credentials", "set", "own", "identity:ada", input=planted["OWN"]) == 0
        call_everything()
        reached = "".join(backends.heads) + shop.seen
        for name in ("BEARER", "HEADER", "STATIC", "QUERY_KEY", "DISCOVERY", "OWN"):
            assert planted[name] in reached
        assert not any(token in reached for token in tokens)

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
        gateway.process.stop()

        outputs |= {"log": gateway.output(), "replies": "".join(text for c in clients for text in c.heard)}
        places = {name: text.encode() for name, text in outputs.items()} | {"etcd": unpacked(stored)}
        places |= {
            path.name: unpacked(path.read_bytes()) for path in gateway.folder.rglob("*") if path.is_file()
        }
        assert b"credentials/own" in places["etcd"] + places.get("toolway.db", b"")
        assert b"X-Static" in places["etcd"] + places.get("toolway.db", b"")
        planted |= {"JWT": tokens[1]} | {
            f"issued token {n}": token for n, token in enumerate(authority.issued)
        }
        leaks = [
            (name, place)
            for name, secret in planted.items()
            for place, data in places.items()
            if any(spelling in data for spelling in spellings(secret))
        ]
        assert leaks == []
