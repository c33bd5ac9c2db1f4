"""Plain `--help` pages whose commands and flags stand in groups."""

from collections import defaultdict
from fnmatch import fnmatch
from typing import Any

import typer.core

# A command with this many parameters or fewer lists its flags together.
FEW_PARAMETERS = 10
# A flag belongs to the first group with a pattern that matches its parameter's name.
FLAG_GROUPS = {
    "HTTPS and browsers": ("listen_*", "allowed_origin"),
    "Search": ("model", "embedding_*", "milvus*", "lucene"),
    "Storage": ("etcd*",),
    "History, audit and monitoring": ("history*", "audit_*", "record_*", "metrics_listen", "log_level"),
    "Cluster": ("control", "label", "advertise", "peer_listen", "relay_*", "tls_*", "plaintext"),
}


class Command(typer.core.TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = self.get_params(ctx)
        groups = FLAG_GROUPS if len(parameters) > FEW_PARAMETERS else {}
        sections: dict[str, list[tuple[str, str]]] = {
            title: [] for title in ("Arguments", "Options", *groups)
        }
        for parameter in parameters:
            name = parameter.name or ""
            titles = (title for title in groups if any(fnmatch(name, each) for each in groups[title]))
            title = "Arguments" if parameter.param_type_name == "argument" else next(titles, "Options")
            if row := parameter.get_help_record(ctx):
                sections[title].append(row)
        _write(formatter, sections)


class Root(typer.core.TyperGroup):
    """Lists each command under the title that it was registered with."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        room = formatter.width - 6 - max(map(len, self.commands))
        commands: dict[str, Any] = dict(self.commands)
        for name, command in commands.items():
            sections[command.rich_help_panel].append((name, command.get_short_help_str(room)))
        _write(formatter, sections)


def _write(formatter: Any, sections: dict[str, list[tuple[str, str]]]) -> None:
    for title, rows in sections.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows)
