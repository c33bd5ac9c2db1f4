"""Works out whether `toolway add` was given a document, an MCP server's URL or a command.

It only ever sends GET, so that asking changes nothing at a service that turns out to be REST.
"""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from toolway import documents
from toolway.documents import references
from toolway.errors import UserError
from toolway.net import clients
from toolway.net.addresses import origin_of
from toolway_cli import output
from toolway_cli.config.reader import VARIABLE
from toolway_cli.exits import Exit, Failure
from toolway_cli.mounting import names

# Where frameworks publish their documents, below the service's URL.
DOCUMENT_PATHS = (
    *("openapi.json", "openapi.yaml", "swagger.json", "swagger.yaml", "api/openapi.json", "api/swagger.json"),
    *("v3/api-docs", "v2/api-docs"),  # Spring
    "swagger/v1/swagger.json",  # ASP.NET
    "openapi/v1.json",  # ASP.NET 9
    "swagger.v1.json",  # Gitea and Forgejo
    *("api/schema/", "schema/", "openapi"),  # Django REST Framework
    "api/spec.yaml",  # Jupyter
    "q/openapi",  # Quarkus
    "api-json",  # NestJS
    "swagger/doc.json",  # swag, for Go
)
# What people copy from a browser or a manual after the service's own URL.
BELOW_SERVICE = re.compile(r"/(api|v\d+|schema|docs|redoc|swagger(-ui)?(\.html)?|index\.html)$")
# What MCP servers answer to a GET that has no session.
MCP_STATUSES = (400, 401, 405, 406)
PROBE_SECONDS = 20
MAX_REDIRECTS = 5
HOST_AND_PORT = re.compile(r"[\w.-]+:\d+(/.*)?")

Entry = dict[str, Any]
PROTECTED = "If it needs a credential, give --bearer-env, --api-key-env or --header."


class Key(NamedTuple):
    """One way to present the user's credential when a document is asked for."""

    headers: dict[str, str]
    # The `openapi_credential` that sends those headers.
    setting: Entry


class _Answer(NamedTuple):
    status: int
    # Empty unless the body settles what the URL is.
    entry: Entry
    paths: int = 0


def is_location(word: str) -> bool:
    """A URL or a document, as opposed to a program."""
    is_data = os.path.isfile(word) and not os.access(word, os.X_OK)
    return documents.is_url(word) or is_data or word.lower().endswith((".json", ".yaml", ".yml"))


def detect(words: Sequence[str], kind: str | None, keys: Sequence[Key] = ()) -> Entry:
    """An entry whose document needed one of `keys` has it as its `openapi_credential`."""
    first = words[0]
    if kind != "command" and HOST_AND_PORT.fullmatch(first):
        raise UserError(f"A URL starts with http:// or https://, as in http://{first}")
    if kind == "command" or not (kind or is_location(first)):
        return _command(words)
    if len(words) > 1:
        raise UserError(f"Unexpected {words[1]!r} after {first}. For replicas, give --server.")
    if not documents.is_url(first):
        return _local_document(first)
    if kind == "mcp":
        return {"name": names.of_url(first), "urls": [first]}
    if kind and not keys:
        return {"name": names.of_url(first), "openapi": first}
    try:
        with clients.client(timeout=PROBE_SECONDS) as http:
            if not kind:
                return _probe(http, first, keys)
            if "openapi" in (found := _look(http, first, keys)[1]):
                return found | {"name": names.of_url(first)}
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        if not kind:
            advice = "To add it unseen, say what it is with --kind mcp or --kind openapi."
            raise Failure(f"Cannot reach {first}: {error}. {advice}", Exit.UNREACHABLE) from None
    output.note("The document could not be read from here. If it is protected, set `openapi_credential`.")
    return {"name": names.of_url(first), "openapi": first}


def keys_of(bearer_env: str | None, api_key_env: str | None, headers: dict[str, str]) -> list[Key]:
    """Only the document says where an API key goes, so the usual places are tried."""
    keys = []
    if variable := bearer_env or api_key_env:
        token = os.environ[variable].strip()
        keys.append(Key({"Authorization": f"Bearer {token}"}, {"bearer": {"env": variable}}))
    places = list(headers.items())
    if api_key_env:
        places += [
            ("Authorization", f"Token ${{env:{api_key_env}}}"),
            ("X-API-Key", f"${{env:{api_key_env}}}"),
        ]
    for name, value in places:
        sent = VARIABLE.sub(lambda found: os.environ.get(found[1], found[2] or "").strip(), value)
        keys.append(Key({name: sent}, {"header": {"name": name, "value": value}}))
    # httpx would quote a header that it cannot send.
    return [
        key
        for key in keys
        if all(
            text.isascii() and text.isprintable() and text == text.strip() for text in key.headers.values()
        )
    ]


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
    if (summary := _summary(files[key], path)) is None:
        raise UserError(
            f"{path} is not an OpenAPI document. A config file goes to `toolway apply`, an MCP client's "
            "file to `toolway import`, and a script needs its interpreter: toolway add python server.py"
        )
    return {"name": names.telling(Path(path).name.partition(".")[0], summary[0]), "openapi": path}


def _summary(data: bytes, name: str) -> tuple[str, int] | None:
    """The title of an OpenAPI document and its number of paths. None for any other file."""
    tree = documents.parse(data, name, last_key_wins=True)
    if not isinstance(tree, dict) or not tree.keys() & {"openapi", "swagger"}:
        return None
    paths = len(tree["paths"]) if isinstance(tree.get("paths"), dict) else 0
    match tree:
        case {"info": {"title": str(title)}}:
            return title, paths
    return "", paths


def _probe(http: httpx.Client, url: str, keys: Sequence[Key]) -> Entry:
    status, found = _look(http, url, keys)
    base = str(httpx.URL(url).copy_with(query=None, fragment=None)).rstrip("/")
    is_mcp = {"name": names.of_url(url), "urls": [url]}
    if found or base.endswith(("/mcp", "/sse")):
        return found or is_mcp
    if base.endswith((".json", ".yaml", ".yml")):
        raise UserError(f"{url} answered {status}, and not with an OpenAPI document. {PROTECTED}")
    for place in _service_urls(base):
        for path in DOCUMENT_PATHS:
            if "openapi" in (found := _look(http, f"{place}/{path}", keys, is_guess=True)[1]):
                return found
    below, found = _look(http, f"{base}/mcp", keys, is_guess=True)
    if found or (below in MCP_STATUSES and below != status):
        return is_mcp | {"urls": [f"{base}/mcp"]}
    if status in MCP_STATUSES:
        return is_mcp
    raise UserError(
        f"{url} answered {status}, with neither an OpenAPI document nor MCP. "
        "Give the URL of the document or of the MCP endpoint, or say which it is with --kind. " + PROTECTED
    )


def _service_urls(base: str) -> list[str]:
    urls = [base]
    while BELOW_SERVICE.search(httpx.URL(urls[-1]).path):
        urls.append(urls[-1].rpartition("/")[0])
    return urls


def _look(http: httpx.Client, url: str, keys: Sequence[Key], *, is_guess: bool = False) -> tuple[int, Entry]:
    """The status of a GET, and an entry if its body settles the matter.

    Servers hide a document behind a 401, a redirect to a sign-in page or a 404, and some show a stranger
    only its public paths. So the keys are tried too, but a 404 for a guessed path is taken at its word.
    """
    status, found, paths = _get(http, url, {})
    for key in () if "urls" in found or (is_guess and status == 404) else keys:
        answer = _get(http, url, key.headers)
        status = answer.status if status in (401, 403) else status
        if answer.entry and (not found or answer.paths > paths):
            return status, answer.entry | (
                {"openapi_credential": key.setting} if "openapi" in answer.entry else {}
            )
    return status, found


def _get(http: httpx.Client, url: str, credential: dict[str, str]) -> _Answer:
    """The credential goes only to the origin of `url`."""
    accept = {"Accept": "application/json, application/yaml, text/event-stream, */*"}
    at, status = url, 0
    for _ in range(MAX_REDIRECTS + 1):
        try:
            headers = accept | (credential if origin_of(at) == origin_of(url) else {})
            with http.stream("GET", at, headers=headers) as reply:
                if not reply.next_request:
                    return _recognised(url, reply)
                at, status = str(reply.next_request.url), reply.status_code
        except (httpx.HTTPError, ValueError) as error:
            # The first server did answer. It may have named a sign-in page that is out of reach.
            if status:
                break
            raise error if isinstance(error, httpx.HTTPError) else httpx.InvalidURL(str(error)) from None
    return _Answer(status, {})


def _recognised(url: str, reply: httpx.Response) -> _Answer:
    status = reply.status_code
    is_mcp = _Answer(status, {"name": names.of_url(url), "urls": [url]})
    if reply.headers.get("Content-Type", "").startswith("text/event-stream"):
        return is_mcp
    body = bytearray()
    for chunk in reply.iter_bytes():
        body += chunk
        documents.check_size(url, len(body))
    try:
        summary = _summary(bytes(body), url) if reply.is_success else None
    except UserError:
        summary = None
    if summary:
        title, paths = summary
        return _Answer(status, {"name": names.telling(title, names.of_url(url)), "openapi": url}, paths)
    return is_mcp if b'"jsonrpc"' in body[:200] else _Answer(status, {})
