"""Reads the MCP servers out of the config files of Claude, Cursor, VS Code and their like."""

import json
import os
import re
import shlex
from pathlib import Path
from typing import Any

from toolway import documents
from toolway.errors import UserError
from toolway_cli.mounting import names

# A string comes first in both, so that what only looks like a comment or a comma inside one is passed over.
STRING = r'"(?:[^"\\\n]|\\.)*+"'
FENCE = re.compile(r"^```\w*", re.MULTILINE)
COMMENT = re.compile(rf"({STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
TRAILING_COMMA = re.compile(rf"({STRING})|,(?=\s*+(?:[\]}}]|\Z))")
PLACEHOLDER = re.compile(r"\$\{(?:(env|input):)?([^}:]+)(:-[^}]*)?\}")
URL_KEYS = ("url", "serverUrl", "httpUrl")
READ_KEYS = {*URL_KEYS, "command", "args", "env", "envFile", "cwd", "headers", "description"}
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
        self._workspace = folder.parent if folder.name in (".vscode", ".cursor") else folder
        self._tree = _parse(data, str(path))
        # What was left out or renamed, for the user to read.
        self.notes: list[str] = []

    def backends(self) -> list[dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for title, server in self._servers().items():
            if not isinstance(server, dict):
                raise UserError(f"{self._path}: the server {title!r} must be an object.")
            if server.get("disabled") is True or server.get("enabled") is False:
                self.notes.append(f"Left out {title!r}, which is disabled.")
                continue
            name = names.valid(title, found)
            if name != title:
                self.notes.append(f"{title!r} is named {name!r}.")
            if ignored := sorted(server.keys() - READ_KEYS - CLIENT_KEYS):
                self.notes.append(f"Not carried over from {title!r}: {', '.join(ignored)}.")
            try:
                found[name] = {"name": name} | self._backend(server)
            except (ValueError, OSError) as error:
                raise UserError(f"{self._path}: the server {title!r}: {error}") from None
        return list(found.values())

    def _servers(self) -> dict[str, Any]:
        tree = self._tree if isinstance(self._tree, dict) else {}
        # Claude Code keeps a project's servers under that project's folder.
        holders = (tree, _within(tree, "mcp"), _within(_within(tree, "projects"), os.getcwd()))
        keys = ("mcpServers", "servers", "mcp.servers", "context_servers")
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
            raise UserError(f"{self._path} lists no MCP servers: it has nothing under mcpServers or servers.")
        return servers or bare

    def _backend(self, server: dict[str, Any]) -> dict[str, Any]:
        entry: dict[str, Any] = {}
        if url := next((server[key] for key in URL_KEYS if server.get(key)), None):
            entry = {"urls": [self._text(url)], "headers": self._pairs(server, "headers")}
        elif server.get("command"):
            env = self._env_file(server["envFile"]) if server.get("envFile") else {}
            entry = {"command": self._command(server), "env": env | self._pairs(server, "env")}
            # Editors start servers in the workspace.
            if server.get("cwd") or any(
                (self._workspace / word).is_file() for word in _relative(entry["command"])
            ):
                entry["cwd"] = os.path.normpath(
                    self._workspace / os.path.expanduser(self._text(server.get("cwd", "")))
                )
        else:
            raise ValueError("it has neither a command nor a url.")
        return {
            key: value for key, value in (entry | {"description": server.get("description")}).items() if value
        }

    def _command(self, server: dict[str, Any]) -> list[str]:
        command, arguments = server["command"], server.get("args") or []
        if isinstance(command, str):
            is_line = not arguments and "\\" not in command and not os.path.exists(command)
            command = shlex.split(command) if is_line else [command]
        arguments = shlex.split(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(command, list) or not isinstance(arguments, list):
            raise ValueError("its command must be text, and its args a list.")
        words = [self._text(word) for word in (*command, *arguments)]
        return words[2:] if [word.lower() for word in words[:2]] == ["cmd", "/c"] else words

    def _pairs(self, server: dict[str, Any], key: str) -> dict[str, str]:
        if not isinstance(server.get(key) or {}, dict):
            raise ValueError(f"its {key} must be an object.")
        return {name: self._text(value) for name, value in _within(server, key).items() if value is not None}

    def _env_file(self, name: str) -> dict[str, str]:
        lines = (self._workspace / self._text(name)).read_text("utf-8-sig").splitlines()
        found = (
            re.match(r"""\s*(?:export\s+)?(\w+)\s*=\s*(?:"(.*)"|'(.*)'|(.*?))\s*(?:\s#.*)?$""", line)
            for line in lines
        )
        return {each[1]: each[2] or each[3] or each[4] or "" for each in found if each}

    def _text(self, value: Any) -> str:
        if isinstance(value, dict | list) or value is None:
            raise ValueError("it has a list, an object or null where text belongs.")
        return PLACEHOLDER.sub(self._placeholder, value if isinstance(value, str) else json.dumps(value))

    def _placeholder(self, found: re.Match[str]) -> str:
        """Paths are filled in now. Variables stay references, so that no secret is copied."""
        kind, name, default = found.groups("")
        paths = {
            "workspaceFolder": self._workspace,
            "workspaceRoot": self._workspace,
            "userHome": Path.home(),
        }
        paths |= {
            "workspaceFolderBasename": Path(self._workspace.name),
            "pathSeparator": Path("/"),
            "/": Path("/"),
        }
        if not kind and name in paths:
            return str(paths[name])
        if kind == "input":
            variable = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).upper()
            self.notes.append(f"The input {name!r} is read from the variable {variable}.")
            name = variable
        return f"${{env:{name}{default}}}"


def _relative(words: list[str]) -> list[str]:
    return [word for word in words if not os.path.isabs(word) and len(word) < 255 and "\0" not in word]


def _within(holder: dict[str, Any], key: str) -> dict[str, Any]:
    inner = holder.get(key)
    return inner if isinstance(inner, dict) else {}


def _parse(data: bytes, name: str) -> Any:
    """JSON with comments and trailing commas, or a README's piece: fenced, or without outer braces."""
    documents.check_size(name, len(data))
    try:
        text = data.decode(json.detect_encoding(data))
        text = FENCE.sub("", text)
        text = COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
        text = TRAILING_COMMA.sub(lambda found: found[1] or "", text)
        return json.loads(text if text.lstrip().startswith(("{", "[")) else f"{{{text}}}")
    except json.JSONDecodeError as error:
        raise UserError(f"{name}:{error.lineno}: this is not JSON: {error.msg}.") from None
    except (ValueError, RecursionError):
        raise UserError(f"{name} is not JSON in UTF-8.") from None
