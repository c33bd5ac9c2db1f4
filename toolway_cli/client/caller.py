"""Calls the gateway over MCP as an agent does, so that the same rights and limits apply."""

import contextlib
import dataclasses
import json
import ssl
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import httpx

from toolway.errors import UserError, nearest
from toolway.net import clients
from toolway_cli import locate
from toolway_cli.exits import Exit, Failure
from toolway_cli.flags import MCP_ADDRESS, CallerFlags
from toolway_cli.output import note

# The last revision whose calls need no headers mirrored from a tool's schema.
REVISION = "2025-11-25"
# A call has no time limit here: its backend's config sets one.
TIMEOUT = httpx.Timeout(10, read=None)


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


class UnknownTool(Failure):
    pass


class McpSession:
    def __init__(self, http: httpx.Client, caller: GatewayAccess) -> None:
        self._http = http
        self._caller = caller
        # A terminal or a pipe takes a result of any size, unless the URL itself says otherwise.
        url = httpx.URL(caller.url)
        self._url = url.copy_set_param("results", url.params.get("results", "whole"))
        self._requests = 0

    def call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        return self.request(
            "tools/call", {"name": name, "arguments": arguments, "_meta": {"progressToken": 1}}
        )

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
        for message in self._post({"id": self._requests, "method": method, "params": params}):
            match message:
                case {"result": dict(result)}:
                    return result
                case {"error": {"code": code, "message": text}}:
                    if code == -32602 and text.startswith("Unknown tool"):
                        raise UnknownTool(text, Exit.NOT_FOUND)
                    raise Failure(text, Exit.FAILED)
                case {"method": "notifications/progress", "params": step}:
                    total = f"/{step['total']:g}" if step.get("total") else ""
                    note(f"[{step['progress']:g}{total}] {step.get('message', '')}")
        raise Failure(f"{self._caller.url} did not answer {method}. The call may have run.", Exit.UNREACHABLE)

    def notify(self, method: str) -> None:
        list(self._post({"method": method}))

    def _post(self, message: dict[str, Any]) -> Iterator[Any]:
        with self._http.stream("POST", self._url, json={"jsonrpc": "2.0"} | message) as reply:
            if session := reply.headers.get("Mcp-Session-Id"):
                self._http.headers["Mcp-Session-Id"] = session
            kind = reply.headers.get("Content-Type", "")
            if reply.status_code == 401:
                cause = "does not accept this key" if self._caller.key else "needs a key"
                advice = "Give --key or TOOLWAY_KEY or, in the folder of `toolway up`, --as IDENTITY."
                raise Failure(f"The gateway {cause}. {advice}", Exit.DENIED)
            if kind.startswith("text/event-stream"):
                yield from _events(reply)
            elif kind.startswith("application/json") and b'"jsonrpc"' in reply.read():
                yield reply.json()
            elif reply.status_code != 202:
                reply.read()
                code = {403: Exit.DENIED, 404: Exit.NOT_FOUND}.get(reply.status_code, Exit.UNREACHABLE)
                raise Failure(f"{self._caller.url} answered {reply.status_code}: {reply.text[:300]}", code)


def _events(reply: httpx.Response) -> Iterator[Any]:
    """httpx's own line reader also splits at U+2028, which JSON strings may hold."""
    line: list[bytes] = []
    data: list[bytes] = []
    for chunk in reply.iter_bytes():
        for piece in chunk.splitlines(keepends=True):
            line.append(piece)
            if piece.endswith(b"\n"):
                text, line = b"".join(line).strip(), []
                if text.startswith(b"data:") and text[5:]:
                    data.append(text[5:])
                elif not text and data:
                    yield json.loads(b"\n".join(data))
                    data = []


@contextlib.contextmanager
def session(caller: GatewayAccess) -> Iterator[McpSession]:
    headers = {"Accept": "application/json, text/event-stream"}
    if caller.key:
        headers["Authorization"] = f"Bearer {caller.key}"
    try:
        address = httpx.URL(caller.url)
        trust = address.scheme == "https" and ssl.create_default_context(cafile=caller.ca)
        with clients.client(trust, headers=headers, timeout=TIMEOUT) as http:
            opened = McpSession(http, caller)
            about = {"name": "toolway", "version": version("toolway")}
            opened.request(
                "initialize", {"protocolVersion": REVISION, "capabilities": {}, "clientInfo": about}
            )
            http.headers["MCP-Protocol-Version"] = REVISION
            opened.notify("notifications/initialized")
            try:
                yield opened
            finally:
                with contextlib.suppress(httpx.HTTPError):
                    http.delete(caller.url, timeout=5)
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        advice = "Start `toolway up`, or give --url."
        raise Failure(f"No gateway answers at {caller.url} ({error}). {advice}", Exit.UNREACHABLE) from None
    except httpx.HTTPError as error:
        raise Failure(f"Lost {caller.url} ({error}). The call may have run.", Exit.UNREACHABLE) from None
    except (httpx.InvalidURL, ssl.SSLError) as error:
        raise UserError(f"Cannot call {caller.url}: {error}") from None


def text_of(result: dict[str, Any]) -> str:
    """A tool's result for a terminal. Binary parts are named; --json has their bytes."""
    parts = []
    for part in result.get("content", []):
        inner = part.get("resource", part)
        about = " ".join(filter(None, (part.get("type"), inner.get("mimeType"), inner.get("uri"))))
        parts.append(inner.get("text", f"[{about}]"))
    return "\n".join(parts)
