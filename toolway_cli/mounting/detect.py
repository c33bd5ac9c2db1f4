"""Works out whether `toolway add` was given a document, an MCP server's URL or a command.

It only ever sends GET, so that asking changes nothing at a service that turns out to be REST.
"""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx

from toolway import documents
from toolway.documents import references
from toolway.errors import UserError
from toolway_cli.exits import Exit, Failure
from toolway_cli.mounting import names

# Where frameworks publish their documents, below the service's URL.
DOCUMENT_PATHS = ("openapi.json", "openapi.yaml", "swagger.json", "v3/api-docs", "swagger/v1/swagger.json")
# What MCP servers answer to a GET that has no session.
MCP_STATUSES = (400, 401, 405, 406)
PROBE_SECONDS = 20
HOST_AND_PORT = re.compile(r"[\w.-]+:\d+(/.*)?")

Entry = dict[str, Any]


def is_location(word: str) -> bool:
    """A URL or a document, as opposed to a program."""
    is_data = os.path.isfile(word) and not os.access(word, os.X_OK)
    return documents.is_url(word) or is_data or word.lower().endswith((".json", ".yaml", ".yml"))


def detect(words: Sequence[str], kind: str | None, headers: Mapping[str, str]) -> Entry:
    """`headers` hold the credential. An entry whose document needed them has `openapi_credential: True`."""
    first = words[0]
    if kind != "command" and HOST_AND_PORT.fullmatch(first):
        raise UserError(f"A URL starts with http:// or https://, as in http://{first}")
    if kind == "command" or not (kind or is_location(first)):
        return _command(words)
    if len(words) > 1:
        raise UserError(f"Unexpected {words[1]!r} after {first}. For replicas, give --server.")
    if not documents.is_url(first):
        return _local_document(first)
    if kind:
        return {"name": names.of_url(first)} | (
            {"openapi": first} if kind == "openapi" else {"urls": [first]}
        )
    try:
        with httpx.Client(timeout=PROBE_SECONDS) as http:
            return _probe(http, first, headers)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        advice = "To add it unseen, say what it is with --kind mcp or --kind openapi."
        raise Failure(f"Cannot reach {first}: {error}. {advice}", Exit.UNREACHABLE) from None


def _command(words: Sequence[str]) -> Entry:
    try:
        command = list(words) if len(words) > 1 or shutil.which(words[0]) else shlex.split(words[0])
    except ValueError as error:
        raise UserError(f"Cannot read the command: {error}.") from None
    if not command:
        raise UserError("The command is empty.")
    return {"name": names.of_command(command), "command": command}


def _local_document(path: str) -> Entry:
    key, files = references.gather(Path(path))
    title = _title(files[key], path)
    if title is None:
        raise UserError(
            f"{path} is not an OpenAPI document. A config file goes to `toolway apply`, an MCP client's "
            "file to `toolway import`, and a script needs its interpreter: toolway add python server.py"
        )
    return {"name": names.telling(Path(path).name.partition(".")[0], title), "openapi": path}


def _title(data: bytes, name: str) -> str | None:
    """None unless this is an OpenAPI document."""
    match documents.parse(data, name, last_key_wins=True):
        case {"openapi": _, "info": {"title": str(title)}} | {"swagger": _, "info": {"title": str(title)}}:
            return title
        case {"openapi": _} | {"swagger": _}:
            return ""
    return None


def _probe(http: httpx.Client, url: str, headers: Mapping[str, str]) -> Entry:
    status, found = _look(http, url, headers)
    base = str(httpx.URL(url).copy_with(query=None, fragment=None)).rstrip("/")
    is_mcp = {"name": names.of_url(url), "urls": [url]}
    if found or base.endswith(("/mcp", "/sse")):
        return found or is_mcp
    if base.endswith((".json", ".yaml", ".yml")):
        raise UserError(f"{url} answered {status}, and not with an OpenAPI document.")
    for place in dict.fromkeys((base, base.removesuffix("/docs"))):
        for path in DOCUMENT_PATHS:
            if "openapi" in (found := _look(http, f"{place}/{path}", headers)[1]):
                return found
    below, found = _look(http, f"{base}/mcp", headers)
    if found or (below in MCP_STATUSES and below != status):
        return is_mcp | {"urls": [f"{base}/mcp"]}
    if status in MCP_STATUSES:
        return is_mcp
    raise UserError(
        f"{url} answered {status}, with neither an OpenAPI document nor MCP. "
        "Give the URL of the document or of the MCP endpoint, or say which it is with --kind."
    )


def _look(http: httpx.Client, url: str, credential: Mapping[str, str]) -> tuple[int, Entry]:
    """The status of a GET, and an entry if its body settles the matter."""
    status, found = _get(http, url, {})
    if status in (401, 403) and credential:
        status, found = _get(http, url, credential)
        if "openapi" in found:
            found["openapi_credential"] = True
    return status, found


def _get(http: httpx.Client, url: str, credential: Mapping[str, str]) -> tuple[int, Entry]:
    headers = {"Accept": "application/json, application/yaml, text/event-stream, */*", **credential}
    with http.stream("GET", url, headers=headers, follow_redirects=not credential) as reply:
        is_mcp = {"name": names.of_url(url), "urls": [url]}
        if reply.headers.get("Content-Type", "").startswith("text/event-stream"):
            return reply.status_code, is_mcp
        body = bytearray()
        for chunk in reply.iter_bytes():
            body += chunk
            documents.check_size(url, len(body))
    try:
        title = _title(bytes(body), url) if reply.is_success else None
    except UserError:
        title = None
    if title is not None:
        return reply.status_code, {"name": names.telling(title, names.of_url(url)), "openapi": url}
    return reply.status_code, is_mcp if b'"jsonrpc"' in body[:200] else {}
