"""Calls the gateway over MCP as an agent does, so that the same rights and limits apply."""

import asyncio
import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from yarl import URL

from dataplane.errors import INVALID_PARAMS
from dataplane.protocol import jsonrpc
from toolway.errors import UserError, nearest
from toolway.version import VERSION
from toolway_cli import locate
from toolway_cli.client.http import INITIALIZED, McpClient, parsed
from toolway_cli.client.sign_in import EndpointSignIn
from toolway_cli.exits import Exit, Failure
from toolway_cli.flags import MCP_ADDRESS, CallerFlags
from toolway_cli.output import note

# The last revision whose calls need no headers mirrored from a tool's schema.
REVISION = "2025-11-25"


@dataclasses.dataclass(frozen=True)
class GatewayAccess:
    url: str
    key: str | None = dataclasses.field(repr=False)
    # Known only for a local gateway.
    retrieval: str | None = None
    ca: Path | None = None


def resolve(flags: CallerFlags) -> GatewayAccess:
    """Fill in what the flags leave open from the local gateway. Its keys go to no other."""
    data_dir = locate.find_data_dir(flags.data_dir)
    gateway = locate.running(data_dir)
    url = flags.url or (gateway.url if gateway else f"http://{MCP_ADDRESS}/mcp")
    if not url.lower().startswith(("http://", "https://")):
        raise UserError(f"--url takes an MCP endpoint such as http://{MCP_ADDRESS}/mcp, not {url!r}.")
    if gateway and url != gateway.url and not url.startswith((f"{gateway.url}/", f"{gateway.url}?")):
        gateway = None
    key = flags.key
    if flags.identity and not (gateway and gateway.file):
        raise UserError("--as reads a key from the config file of a local `toolway up`. Give --key instead.")
    if gateway and (flags.identity or not key):
        key = None if flags.identity else locate.default_key(data_dir)
        if not key and gateway.file:
            key = _key_in_file(Path(gateway.file), flags.identity)
    if key and not (key.isascii() and key.isprintable()):
        raise UserError("The key must be printable ASCII on one line.")
    return GatewayAccess(url, key and key.strip(), gateway.retrieval if gateway else None, flags.ca)


def _key_in_file(path: Path, name: str | None) -> str | None:
    """The key of the identity named or, with no name, of the file's only identity."""
    from toolway_cli.config.file import ConfigFile

    file = ConfigFile(path)
    if name is None:
        with contextlib.suppress(UserError, ValueError):
            [only] = file.names("identities")
            return file.key_of(only)
        return None
    return file.key_of(name.removeprefix("identity:"))


class InvalidParams(Failure):
    """MCP answers so for an unknown tool, and a backend may for arguments that it dislikes."""


class McpSession:
    """One request at a time, for commands that are not asynchronous."""

    def __init__(self, runner: asyncio.Runner, client: McpClient) -> None:
        self._runner, self._client = runner, client
        self._requests = 0
        # The last reply as it came, in which each number has all its digits.
        self._reply = b""

    def call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        params = {"name": name, "arguments": arguments, "_meta": {"progressToken": 1}}
        return self.request("tools/call", params)

    def last_result(self) -> str:
        """As indented JSON."""
        return msgspec.json.format(msgspec.json.decode(self._reply, type=jsonrpc.Message).result).decode()

    def nearest(self, name: str) -> str:
        """What follows "Unknown tool": the closest that this caller may use."""
        found = self.call("search_tools", {"query": name.replace("_", " ")}).get("structuredContent", {})
        hint = nearest(name, [tool["name"] for tool in found.get("tools", [])])
        return hint.strip() or "`toolway search` finds the tools that this caller may use."

    def input_schema(self, name: str) -> Any:
        """None for an unknown tool, which the call will report."""
        with contextlib.suppress(Failure):
            return self.call("describe_tool", {"name": name}).get("structuredContent", {}).get("inputSchema")
        return None

    def request(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        self._requests += 1
        self._reply = self._send(jsonrpc.request(self._requests, method, params))
        match json.loads(self._reply):
            case {"result": dict(result)}:
                return result
            case {"error": {"code": code, "message": text}}:
                raise (InvalidParams if code == INVALID_PARAMS else Failure)(text, Exit.FAILED)
        raise Failure(f"The answer to {method} is not JSON-RPC.", Exit.UNREACHABLE)

    def notify(self, method: str) -> None:
        self._send(jsonrpc.notification(method))

    def _send(self, line: bytes) -> bytes:
        return self._runner.run(self._client.send(line, parsed(line) or jsonrpc.Message()))


def _show_progress(message: bytes) -> None:
    match json.loads(message or "{}"):
        case {"method": "notifications/progress", "params": step}:
            total = f"/{step['total']:g}" if step.get("total") else ""
            note(f"[{step['progress']:g}{total}] {step.get('message', '')}")


@contextlib.contextmanager
def session(caller: GatewayAccess) -> Iterator[McpSession]:
    try:
        url = URL(caller.url)
    except ValueError as error:
        raise UserError(f"Cannot call {caller.url}: {error}") from None
    # A terminal or a pipe takes a result of any size, unless the URL itself says otherwise.
    url = url.update_query(results=url.query.get("results", "whole"))
    sign_in = EndpointSignIn(caller.url, caller.ca, may_ask=sys.stderr.isatty())
    with asyncio.Runner() as runner:
        client = McpClient(str(url), caller.key, caller.ca, sign_in, _show_progress, listens=False)
        try:
            opened, about = McpSession(runner, client), {"name": "toolway", "version": VERSION}
            opened.request(
                "initialize", {"protocolVersion": REVISION, "capabilities": {}, "clientInfo": about}
            )
            opened.notify(INITIALIZED)
            yield opened
        finally:
            runner.run(client.close())


def text_of(result: dict[str, Any]) -> str:
    """A tool's result for a terminal. Binary parts are named; --json has their bytes."""
    parts = []
    for part in result.get("content", []):
        inner = part.get("resource", part)
        about = " ".join(filter(None, (part.get("type"), inner.get("mimeType"), inner.get("uri"))))
        parts.append(inner.get("text", f"[{about}]"))
    return "\n".join(parts)
