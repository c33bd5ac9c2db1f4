"""What the commands print. Results go to standard output; notes and progress to standard error."""

import contextlib
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

# Backends write descriptions and errors. Their escape sequences must not reach a terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    return CONTROL_CHARACTERS.sub("\ufffd", text.replace("\r\n", "\n"))


def say(text: str = "") -> None:
    print(plain(text), flush=True)


def note(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def say_json(value: Any) -> None:
    say(json.dumps(value, indent=2, ensure_ascii=not sys.stdout.isatty()))


def say_result(text: str) -> None:
    """Exactly as it is for a pipe. On a terminal, JSON is indented."""
    if not sys.stdout.isatty():
        print(text)
        return
    import msgspec

    try:
        say(msgspec.json.format(text))
    except (ValueError, RecursionError):
        say(text)


def as_dict(message: Any, *, complete: bool = False) -> dict[str, Any]:
    """Protobuf's JSON form under the config file's keys; `complete` adds the fields at their defaults."""
    from google.protobuf.json_format import MessageToDict

    return MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=complete
    )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, cut: bool = True) -> None:
    """One line a row, so that grep works. On a terminal, the last column is cut at its edge."""
    import shutil

    lines = [[header.upper() for header in headers]]
    lines += [[" ".join(str(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    # Some of the last column always shows, even where the line has to wrap for it.
    room = max(shutil.get_terminal_size().columns - sum(widths[:-1]) - 2 * len(widths[:-1]), 24)
    for line in lines:
        if cut and sys.stdout.isatty() and len(line[-1]) > room:
            line[-1] = line[-1][: room - 1] + "…"
    say("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


@contextlib.contextmanager
def working(text: str) -> Iterator[None]:
    """A spinner, on a terminal only."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    with Live(
        Spinner("dots", Text(text)), console=Console(stderr=True), transient=True, refresh_per_second=8
    ):
        yield
