"""The main job on real input: mount thousands of tools, search in plain words, and call what was found."""

import asyncio
import contextlib
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support.gateway import Cluster, Gateway
from tests.support.needs import ROOT, missing, shared
from tests.support.servers.etcd import Etcd
from toolway.options import Tls
from toolway.v1.admin_pb2 import WriteBackendRequest
from toolway_cli.admin import connect
from toolway_cli.views.applying import served

KEY = "agent-0123456789abcdef"
CONFIG = {
    "identities": [{"name": "agent", "api_key": {"value": KEY}}],
    "policies": [{"name": "agent", "subjects": ["identity:agent"], "allow": ["*"]}],
}
DOCUMENTS = ("twilio.json", "discord.json", "box.json", "asana.yaml", "netbox.yaml")
ACCOUNT = "AC" + "0" * 32
# What the agent asks for, the tool that does it, the arguments, and the request that the service must get.
TASKS = [
    (
        "send a text message to a phone number",
        "twilio__CreateMessage",
        {"AccountSid": ACCOUNT, "body": {"To": "+15555550100", "Body": "Tea & cake?"}},
        (
            "POST",
            f"/twilio/2010-04-01/Accounts/{ACCOUNT}/Messages.json",
            {"To": ["+15555550100"], "Body": ["Tea & cake?"]},
        ),
    ),
    (
        "ban a user from a Discord guild",
        "discord__ban_user_from_guild",
        {"guild_id": "11", "user_id": "22", "body": {"delete_message_days": 1}},
        ("PUT", "/discord/guilds/11/bans/22", {"delete_message_days": 1}),
    ),
    (
        "make a new folder in Box",
        "box__post_folders",
        {"body": {"name": "Reports", "parent": {"id": "0"}}},
        ("POST", "/box/folders", {"name": "Reports", "parent": {"id": "0"}}),
    ),
    (
        "create a task for the team",
        "asana__createTask",
        {"body": {"data": {"name": "Order tea", "workspace": "7"}}},
        ("POST", "/asana/tasks", {"data": {"name": "Order tea", "workspace": "7"}}),
    ),
    (
        "which IP addresses are available in a prefix",
        "netbox__ipam_prefixes_available_ips_list",
        {"id": 5},
        ("GET", "/netbox/api/ipam/prefixes/5/available-ips/", {}),
    ),
]


class Recorder(BaseHTTPRequestHandler):
    """Answers each request with a record of it."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        content = json.loads(body) if "json" in self.headers.get("Content-Type", "") else parse_qs(body)
        is_signed = self.headers["Authorization"] == f"Bearer {self.path.split('/')[1]}-token"
        record = {"request": [self.command, self.path, content], "signed": is_signed}
        reply = json.dumps(record).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def backends():
    node = ROOT / ".tools/node/bin/node"
    server = ROOT / ".tools/npm/node_modules/@modelcontextprotocol/server-everything/dist/index.js"
    if not server.exists():
        missing("server-everything is not installed: run scripts/install_test_tools.sh")
    found = [{"name": "everything", "command": [str(node), str(server), "stdio"]}]
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as recorder:
        for file in DOCUMENTS:
            name = file.partition(".")[0]
            found.append(
                {
                    "name": name,
                    "openapi": file,
                    "files": {file: gzip.decompress(shared(f"openapi/documents/{file}.gz").read_bytes())},
                    "urls": [f"http://127.0.0.1:{recorder.server_port}/{name}"],
                    "credential": {"bearer": {"value": f"{name}-token"}},
                }
            )
        threading.Thread(target=recorder.serve_forever, daemon=True).start()
        yield found
        recorder.shutdown()


@contextlib.contextmanager
def on_etcd():
    with Etcd() as etcd, Cluster(CONFIG, etcd=etcd.urls[0]) as cluster:
        yield cluster


async def mount(deployment, backends):
    async with connect([deployment.control], deployment.admin_token, Tls()) as admin:
        for backend in backends:
            await admin.call("CreateBackend", WriteBackendRequest(backend=backend))
        return await served(admin)


async def find_and_call(client, query, tool, arguments):
    hits = (await client.call_tool("search_tools", {"query": query})).structured_content["tools"]
    assert tool in [hit["name"] for hit in hits], query
    result = await client.call_tool("call_tool", {"name": tool, "arguments": arguments})
    assert not result.is_error, result.content
    return result


async def work(url, mode):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {KEY}"}, timeout=120) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        listed = {tool.name for tool in (await client.list_tools()).tools}
        assert listed == {"search_tools", "describe_tool", "call_tool", "read_result", "run_code"}
        for query, tool, arguments, request in TASKS:
            result = await find_and_call(client, query, tool, arguments)
            assert result.structured_content == {"request": list(request), "signed": True}
        result = await find_and_call(client, "add two numbers", "everything__get-sum", {"a": 19, "b": 23})
        assert "42" in result.content[0].text


@pytest.mark.timeout(600)
@pytest.mark.parametrize("deploy", [lambda: Gateway(CONFIG), on_etcd], ids=["up", "cluster on etcd"])
def test_an_agent_finds_and_calls_tools_among_thousands(deploy, backends):
    with deploy() as deployment:
        status = asyncio.run(mount(deployment, backends))
        assert sum(backend.tools for backend in status.backends if backend.kind == "openapi") == 2106
        urls = getattr(deployment, "urls", [deployment.url])
        asyncio.run(work(urls[0], "legacy"))
        asyncio.run(work(urls[-1], "2026-07-28"))
