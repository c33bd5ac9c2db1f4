"""Reads the MCP servers out of the config files of Claude, Cursor, VS Code, Codex and Gemini CLI."""

import io
import json
import os
import re
import shlex
import tomllib
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from toolway import documents
from toolway.errors import UserError
from toolway_cli.config.reader import VARIABLE
from toolway_cli.mounting import names
from toolway_cli.mounting.placeholders import ONLY_A_VARIABLE, Client, Placeholders

# A string comes first in both, so that what only looks like a comment or a comma inside one is passed over.
STRING = r'"(?:[^"\\\n]|\\.)*+"'
FENCE = re.compile(r"^```\w*", re.MULTILINE)
COMMENT = re.compile(rf"({STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
TRAILING_COMMA = re.compile(rf"({STRING})|,(?=\s*+(?:[\]}}]|\Z))")
TOML_TABLE = re.compile(r"^\s*\[\s*mcp_servers\b", re.MULTILINE)
SHELL_FLAG = re.compile(r"-[a-z]{0,3}c")
# The folders in which clients keep a workspace's file.
CLIENT_FOLDERS = {
    ".vscode": Client.EDITOR,
    ".cursor": Client.EDITOR,
    ".gemini": Client.GEMINI,
    ".codex": Client.CODEX,
}
URL_KEYS = ("httpUrl", "url", "serverUrl")
INCLUDE_KEYS, EXCLUDE_KEYS = (
    ("includeTools", "enabled_tools"),
    ("excludeTools", "disabled_tools", "disabledTools"),
)
GEMINI_KEYS = {"httpUrl", "trust", "includeTools", "excludeTools"}
READ_KEYS = {
    *(*URL_KEYS, *INCLUDE_KEYS, *EXCLUDE_KEYS, "command", "args", "env", "envFile", "cwd", "headers"),
    *(
        "description",
        "env_vars",
        "http_headers",
        "env_http_headers",
        "bearer_token_env_var",
        "tool_timeout_sec",
    ),
}
# The client's own business, with no bearing on how the server is reached.
CLIENT_KEYS = {
    "type",
    "transport",
    "transportType",
    "disabled",
    "enabled",
    "name",
    "gallery",
    "version",
    "source",
}


class ClientFile:
    def __init__(self, path: Path, data: bytes) -> None:
        self._path = path
        folder = path.absolute().parent
        self._workspace = folder.parent if folder.name in CLIENT_FOLDERS else folder
        tree = _parse(data, path)
        self._tree = tree if isinstance(tree, dict) else {}
        # Claude Code keeps a project's servers and switches under that project's folder.
        self._project = _within(_within(self._tree, "projects"), os.getcwd())
        self._servers = self._find_servers()
        self._client = self._find_client(folder)
        # What was left out or renamed, for the user to read.
        self.notes: list[str] = []
        self._placeholders = Placeholders(self._client, self._workspace, self.notes)

    def backends(self) -> list[dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        switched_off = self._switched_off()
        read = READ_KEYS | ({"timeout"} if self._client is Client.GEMINI else set())
        for title, server in self._servers.items():
            if not isinstance(server, dict):
                raise UserError(f"{self._path}: the server {title!r} must be an object.")
            if title in switched_off or _is_disabled(server):
                self.notes.append(f"Left out {title!r}, which is disabled.")
                continue
            name = names.valid(title, found)
            if name != title:
                self.notes.append(f"{title!r} is named {name!r}.")
            if ignored := sorted(server.keys() - read - CLIENT_KEYS):
                self.notes.append(f"Not carried over from {title!r}: {', '.join(ignored)}.")
            try:
                found[name] = {"name": name} | self._backend(server)
            except (ValueError, OSError) as error:
                raise UserError(f"{self._path}: the server {title!r}: {error}") from None
        return list(found.values())

    def _find_servers(self) -> dict[str, Any]:
        tree = self._tree
        holders = (tree, _within(tree, "mcp"), self._project)
        keys = ("mcpServers", "servers", "mcp.servers", "context_servers", "mcp_servers")
        servers = {
            name: each for holder in holders for key in keys for name, each in _within(holder, key).items()
        }
        bare = {
            name: each
            for name in tree
            if _within(tree, name).keys() & {"command", *URL_KEYS}
            for each in [tree[name]]
        }
        if not servers and not bare:
            places = "mcpServers, servers or mcp_servers"
            raise UserError(f"{self._path} lists no MCP servers: it has nothing under {places}.")
        return servers or bare

    def _find_client(self, folder: Path) -> Client:
        tree = self._tree
        if "mcp_servers" in tree:
            return Client.CODEX
        if folder.name in CLIENT_FOLDERS:
            return CLIENT_FOLDERS[folder.name]
        if self._path.name == "claude_desktop_config.json":
            return Client.CLAUDE_DESKTOP
        if "mcpServers" not in tree:
            return Client.EDITOR if tree.keys() & {"servers", "mcp", "mcp.servers"} else Client.CLAUDE_CODE
        has_its_keys = any(_within(self._servers, title).keys() & GEMINI_KEYS for title in self._servers)
        is_gemini = has_its_keys or "mcp" in tree or self._path.name == "settings.json"
        return Client.GEMINI if is_gemini else Client.CLAUDE_CODE

    def _switched_off(self) -> set[str]:
        """The servers that a list outside their own entries turns off."""
        holders = [self._tree, self._project]
        if self._path.name == ".mcp.json":
            # Claude Code notes beside a project's file which of its servers the user has turned down.
            beside = (self._workspace / ".claude" / name for name in ("settings.json", "settings.local.json"))
            holders += [_parse(file.read_bytes(), file) for file in beside if file.is_file()]
        keys = ("disabledMcpServers", "disabledMcpjsonServers", "excludeMCPServers")
        gemini = _within(self._tree, "mcp")
        off = {*_listed(gemini, "excluded"), *(title for each in holders for title in _listed(each, *keys))}
        if allowed := _listed(gemini, "allowed") or _listed(self._tree, "allowMCPServers"):
            off |= self._servers.keys() - set(allowed)
        return off

    def _backend(self, server: dict[str, Any]) -> dict[str, Any]:
        if url := next((server[key] for key in URL_KEYS if server.get(key)), None):
            entry = self._remote(url, server)
        elif server.get("command"):
            entry = self._local(server)
        else:
            raise ValueError("it has neither a command nor a url.")
        for key, lists in (("include", INCLUDE_KEYS), ("exclude", EXCLUDE_KEYS)):
            # Gemini CLI lets a name be followed by its arguments.
            tools = [name.partition("(")[0] for name in _listed(server, *lists)]
            entry[key] = tools and {"names": tools}
        entry["timeout"] = server.get("tool_timeout_sec")
        if self._client is Client.GEMINI and server.get("timeout"):
            entry["timeout"] = f"{server['timeout']}ms"
        entry["description"] = server.get("description")
        return {key: value for key, value in entry.items() if value}

    def _remote(self, url: Any, server: dict[str, Any]) -> dict[str, Any]:
        headers = self._pairs(server, "headers") | self._pairs(server, "http_headers")
        headers |= {name: _optional(each) for name, each in _within(server, "env_http_headers").items()}
        token = server.get("bearer_token_env_var")
        return {
            "urls": [self._setting(url)],
            "headers": headers,
            "credential": token and {"bearer": {"env": token}},
        }

    def _local(self, server: dict[str, Any]) -> dict[str, Any]:
        env: dict[str, Any] = {name: _optional(name) for name in _listed(server, "env_vars")}
        env |= self._env_file(server["envFile"]) if server.get("envFile") else {}
        env |= self._pairs(server, "env")
        entry = {"command": (command := self._command(server, env)), "env": env}
        # Editors start servers in the workspace.
        if server.get("cwd") or any((self._workspace / word).is_file() for word in _relative(command)):
            folder = os.path.expanduser(self._setting(server.get("cwd") or ""))
            # A folder that starts with a variable may turn out to be absolute.
            return entry | {
                "cwd": folder if VARIABLE.match(folder) else os.path.normpath(self._workspace / folder)
            }
        return entry

    def _command(self, server: dict[str, Any], env: dict[str, Any]) -> list[str]:
        command, arguments = server["command"], server.get("args") or []
        if isinstance(command, str):
            is_line = not arguments and "\\" not in command and not os.path.exists(command)
            command = shlex.split(command) if is_line else [command]
        arguments = shlex.split(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(command, list) or not isinstance(arguments, list):
            raise ValueError("its command must be text, and its args a list.")
        words = [_text(word) for word in (*command, *arguments)]
        words = words[2:] if [word.lower() for word in words[:2]] == ["cmd", "/c"] else words
        return [
            self._placeholders.in_command(word, env, is_script=bool(SHELL_FLAG.fullmatch(before)))
            for before, word in zip(["", *words], words, strict=False)
        ]

    def _pairs(self, server: dict[str, Any], key: str) -> dict[str, Any]:
        if not isinstance(server.get(key) or {}, dict):
            raise ValueError(f"its {key} must be an object.")
        pairs = {
            name: self._setting(value) for name, value in _within(server, key).items() if value is not None
        }
        return (
            {name: _literal(text) for name, text in pairs.items()} if self._client is Client.CODEX else pairs
        )

    def _env_file(self, name: Any) -> dict[str, Any]:
        path = self._workspace / os.path.expanduser(
            os.path.expandvars(self._setting(name).replace("${env:", "${"))
        )
        text = io.StringIO(documents.decode(path.read_bytes(), str(path)), newline=None)
        values = dotenv_values(stream=text, interpolate=False)
        return {name: _literal(value) for name, value in values.items() if value is not None}

    def _setting(self, value: Any) -> str:
        return self._placeholders.in_setting(_text(value))


def _is_disabled(server: dict[str, Any]) -> bool:
    """An empty list of the tools to use turns a server off as well."""
    switches = str(server.get("disabled")).lower(), str(server.get("enabled")).lower()
    return (
        switches[0] == "true" or switches[1] == "false" or any(server.get(key) == [] for key in INCLUDE_KEYS)
    )


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError("it has a list, an object or null where text belongs.")
    return value if isinstance(value, str) else json.dumps(value)


def _literal(text: str) -> str | dict[str, str]:
    """A value in which the config's reader must find no variable."""
    return {"value": text} if VARIABLE.search(text) or ONLY_A_VARIABLE.fullmatch(text) else text


def _optional(variable: Any) -> str:
    """Codex passes on these variables only if they are set, so one that is not must not fail the config."""
    return f"${{env:{variable}:-}}"


def _listed(holder: Any, *keys: str) -> list[str]:
    """The names under these keys. Codex also writes one as a table with a `name`."""
    found = [holder.get(key) for key in keys] if isinstance(holder, dict) else []
    items = [item for each in found if each for item in (each if isinstance(each, list) else [each])]
    return [str(item.get("name") if isinstance(item, dict) else item) for item in items]


def _relative(words: list[str]) -> list[str]:
    return [word for word in words if not os.path.isabs(word) and len(word) < 255 and "\0" not in word]


def _within(holder: dict[str, Any], key: str) -> dict[str, Any]:
    inner = holder.get(key)
    return inner if isinstance(inner, dict) else {}


def _parse(data: bytes, path: Path) -> Any:
    """TOML, JSON with comments and trailing commas, or a README's piece: fenced, or without outer braces."""
    text = FENCE.sub("", documents.decode(data, str(path)))
    try:
        if path.suffix.lower() == ".toml" or TOML_TABLE.search(text):
            return tomllib.loads(text)
        text = COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
        text = TRAILING_COMMA.sub(lambda found: found[1] or "", text)
        return json.loads(text if text.lstrip().startswith(("{", "[")) else f"{{{text}}}")
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path}: this is not TOML: {error}.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: this is not JSON: {error.msg}.") from None
    except (ValueError, RecursionError):
        raise UserError(f"{path} holds a value that is too long or nested too deeply.") from None
