"""Turns the placeholders of an MCP client's file into those of a config file.

Clients disagree on what a placeholder is, and whatever a client leaves alone is meant for the server's
own program. Paths are filled in now. Variables stay references, so that no secret is copied.
"""

import enum
import os
import re
from collections.abc import Mapping
from pathlib import Path

# `${NAME}`, `${NAME:-default}` and `${kind:name}`. The other forms of a shell, such as `${D%/*}`, are text.
BRACED = re.compile(
    r"\$\{(?:(?P<kind>env|input|config|command):(?!-))?(?P<name>(?(kind)[^}:]+|(?:[A-Za-z_]\w*|/)))"
    r"(?P<default>:-[^}]*)?\}"
)
BARE = re.compile(r"\$([A-Za-z_]\w*)")
# In any client's file, a value that is nothing but this means the variable, and is no secret itself.
ONLY_A_VARIABLE = re.compile(r"\$([A-Z_][A-Z0-9_]*)")


class Client(enum.Enum):
    """Whose file it is, as far as that changes its reading."""

    # It fills in `${NAME}`. A file of unknown origin is read in this way too.
    CLAUDE_CODE = enum.auto()
    # It fills in nothing in a command.
    CLAUDE_DESKTOP = enum.auto()
    # VS Code and Cursor fill in `${env:NAME}`.
    EDITOR = enum.auto()
    # It fills in `${NAME}` and `$NAME`, and leaves one that is not set as it is.
    GEMINI = enum.auto()
    # It fills in nothing at all.
    CODEX = enum.auto()


class Placeholders:
    def __init__(self, client: Client, workspace: Path, notes: list[str]) -> None:
        self._client, self._notes = client, notes
        self._paths = {
            **dict.fromkeys(("workspaceFolder", "workspaceRoot"), str(workspace)),
            **dict.fromkeys(("pathSeparator", "/"), "/"),
            "workspaceFolderBasename": workspace.name,
            "userHome": str(Path.home()),
        }

    def in_setting(self, text: str) -> str:
        """For a URL, a folder, or the value of a header or variable."""
        if self._client is Client.CODEX:
            return text
        if self._client is Client.GEMINI or ONLY_A_VARIABLE.fullmatch(text):
            text = BARE.sub(r"${\1}", text)
        return BRACED.sub(self._filled, text)

    def in_command(self, word: str, env: Mapping[str, object], *, is_script: bool) -> str:
        """`env` holds the variables that the server's own entry sets. A script is the text for `sh -c`."""
        if self._client is Client.CODEX:
            return word

        def fill(found: re.Match[str]) -> str:
            name = found["name"]
            if found["kind"] or name in self._paths:
                return self._filled(found)
            is_own = name in env and not re.search(rf"\$\{{env:{name}\b", str(env[name]))
            if is_own or _is_assigned(name, word) or self._client is Client.CLAUDE_DESKTOP:
                return found[0]
            is_expected = self._client is Client.CLAUDE_CODE and not is_script
            return self._filled(found) if name in os.environ or found["default"] or is_expected else found[0]

        def fill_bare(found: re.Match[str]) -> str:
            filled = BRACED.sub(fill, f"${{{found[1]}}}")
            return found[0] if filled == f"${{{found[1]}}}" else filled

        filled = BRACED.sub(fill, word)
        return BARE.sub(fill_bare, filled) if self._client is Client.GEMINI else filled

    def _filled(self, found: re.Match[str]) -> str:
        kind, name, default = found.groups("")
        if not kind and name in self._paths:
            return self._paths[name]
        if kind not in ("", "env"):
            variable = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).upper()
            self._notes.append(f"The {kind} {name!r} is read from the variable {variable}.")
            name = variable
        return f"${{env:{name}{default}}}"


def _is_assigned(name: str, script: str) -> bool:
    """Whether a shell script gives the variable its value. `NAME=${NAME}` only passes one on."""
    setting = rf"{name}=(?![\"']?\$\{{?{name}\b)|(?:for|read(?: -\w+)*) {name}\b"
    return bool(re.search(rf"(?:^|[\s;&|(])(?:{setting})", script))
