"""`toolway get`: the kinds that it takes, and how each is shown."""

from collections.abc import Callable, Sequence
from typing import Any

import yaml

from toolway.errors import UserError, nearest
from toolway.v1.resources_pb2 import Resources
from toolway.v1.status_pb2 import Status
from toolway_cli import output
from toolway_cli.admin import type_name

KINDS = tuple(field.name for field in Resources.DESCRIPTOR.fields)
# Beside the name and the source. A kind that is not here shows only those.
COLUMNS = {
    "backends": ("openapi", "urls", "command"),
    "identities": ("groups", "expires", "suspended"),
    "policies": ("subjects", "allow", "deny", "when", "expires"),
    "issuers": ("url", "audiences"),
    "admins": ("subjects", "role", "scope"),
    "toolsets": ("tools", "pinned_for"),
    "limits": ("subjects", "tools", "rate", "concurrency"),
    "approvals": ("subjects", "tools", "when", "by"),
    "guards": ("subjects", "tools", "inspect", "find", "action", "url"),
    "rewrite_rules": ("pattern", "words"),
    "prerequisites": ("tool", "requires", "argument", "remove"),
}
# Keeps one long list from pushing the other columns off the screen. `get KIND NAME` shows it whole.
CELL_WIDTH = 60


def kind_of(word: str, *others: str) -> str:
    """Takes the singular too, and hyphens."""
    spellings = {spelling: kind for kind in KINDS for spelling in (kind, type_name(kind).lower())}
    spellings |= {spelling: kind for kind in others for spelling in (kind, kind.removesuffix("s"))}
    squeezed = {spelling.replace("_", ""): kind for spelling, kind in spellings.items()}
    if kind := squeezed.get(word.lower().replace("-", "").replace("_", "")):
        return kind
    raise UserError(f"There is no kind {word!r}.{nearest(word, (*KINDS, *others), or_all=True)}")


def as_yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=1000)


def show_one(kind: str, resource: Any) -> None:
    """As it would stand in a config file."""
    entry = {key: value for key, value in output.as_dict(resource).items() if key not in ("etag", "metadata")}
    output.say(f"# From {resource.metadata.source or 'the admin API'}\n{as_yaml({kind: [entry]})}".rstrip())


def show_table(kind: str, resources: Sequence[Any], status: Status | None = None) -> None:
    """With the `status`, each backend also gets its state and its number of tools."""
    live = {each.name: (each.state, f"{each.tools:,}") for each in status.backends} if status else {}
    columns = [name for name in COLUMNS.get(kind, ()) if any(getattr(each, name) for each in resources)]
    rows = [
        (
            each.name,
            *(live.get(each.name, ("-", "-")) if status else ()),
            *(_cell(name, getattr(each, name)) for name in columns),
            each.metadata.source or "admin API",
        )
        for each in resources
    ]
    output.table(("name", *(("state", "tools") if status else ()), *columns, "source"), rows)


def _cell(column: str, value: Any) -> str:
    join: Callable[[Any], str] = " ".join if column == "command" else ",".join
    text = (str(value) if isinstance(value, str | int) else join(value)) if value else "-"
    return text if len(text) <= CELL_WIDTH else text[: CELL_WIDTH - 1] + "…"
