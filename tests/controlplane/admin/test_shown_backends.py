"""What a running gateway says of backends that fail, and of the tokens in their URLs."""

import json
import sys

import grpc
import pytest

from tests.support.control import document
from tests.support.gateway import OPEN_TO_ALL, Gateway, wait_until
from tests.support.servers.authority import JsonServer
from tests.support.wire import Wire
from toolway.catalog import decode_catalog
from toolway.net import rpc
from toolway.v1.admin_pb2 import GetRequest
from toolway.v1.admin_pb2_grpc import AdminStub

TOKEN, VIEWER = "Zm9vYmFy7Qx2LmN4", "a-token-that-only-reads"
SERVER = """
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
server = MCPServer("Notes")

@server.tool()
def read(id: int) -> str:
    raise ToolError(f"Die Notiz {id} gibt es nicht")

@server.tool()
def recent() -> str:
    raise OSError("the disk is gone")

server.run()
"""


class Quoting(JsonServer):
    """Serves one document, and quotes the path of any other request in an error."""

    def answer(self, method, path, headers, body):
        if path.endswith("/openapi.json"):
            return 200, json.loads(document("list")) | {"servers": [{"url": "v1"}]}
        return 400, {
            "error": {"code": -32600, "message": f"Cannot {method} {path}"},
            "jsonrpc": "2.0",
            "id": None,
        }


@pytest.fixture(scope="module")
def gateway():
    with Quoting() as server:
        base = f"{server.url}/s/{TOKEN}"
        config = {
            "backends": [
                {"name": "rest", "openapi": f"{base}/openapi.json"},
                {"name": "hosted", "urls": [f"{base}/mcp"]},
                {"name": "notes", "command": [sys.executable, "-c", SERVER]},
            ],
            "guards": [
                {"name": "dlp", "tools": ["hosted__*"], "inspect": ["results"], "url": f"{base}/check"}
            ],
            "policies": OPEN_TO_ALL,
        }
        with Gateway(config, {"TOOLWAY_READ_ONLY_TOKEN": VIEWER}) as gateway:
            gateway.agent = Wire(gateway.port)
            wait_until(lambda: all(each["tried"] for each in backends(gateway).values()), "the backends")
            yield gateway


def backends(gateway):
    return {each["name"]: each for each in json.loads(gateway.run("status", "--json").stdout)["backends"]}


def test_a_token_in_a_path_is_shown_to_editors_alone(gateway):
    as_viewer = {"TOOLWAY_ADMIN_TOKEN": VIEWER}
    commands = ["get", "backends", "--json"], ["status", "--json"], ["get", "guards", "--json"]
    told = [gateway.run(*words, env=as_viewer).stdout for words in commands]
    told += [
        json.dumps(gateway.agent.call("rest__list")),
    ]
    with grpc.insecure_channel(gateway.control) as channel:
        blob = AdminStub(channel).GetCatalog(GetRequest(name="rest"), metadata=rpc.bearer(VIEWER))
    assert TOKEN not in "".join([*told, repr(decode_catalog(blob.data)), gateway.output()])
    assert told[0].count("/s/[hidden]/") == 2 and "/s/[hidden]/check" in told[2]
    assert "Cannot POST /s/[redacted]/mcp" in told[1] and "Cannot GET /s/[redacted]/v1" in told[3]
    assert gateway.run(*commands[0]).stdout.count(TOKEN) == 2


def test_a_server_whose_tools_all_fail_is_failing_but_not_for_a_callers_mistakes(gateway):
    def notes_after(calls):
        return wait_until(lambda: (seen := backends(gateway)["notes"])["traffic"]["calls"] == calls and seen)

    for number in [*range(6), "x", "y"]:
        assert gateway.agent.call("notes__read", {"id": number})["isError"]
    assert notes_after("8")["state"] == "ok"
    for _ in range(5):
        assert gateway.agent.call("notes__recent")["isError"]
    assert notes_after("13")["state"] == "failing"
    assert "report an error for every call" in gateway.run("status").stdout
