"""Reads a file of labelled queries."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from retrieval_svc.ranking.query import MAX_QUERY_CHARS
from toolway import documents
from toolway.catalog import Tool
from toolway.errors import UserError, nearest

# Several hundred thousand queries, which would take hours. A larger file is most likely the wrong one.
MAX_FILE_BYTES = 64 << 20
# The headings of a table are looked for in this many rows.
MAX_HEADING_ROW = 50


@dataclass(frozen=True, slots=True)
class Labelled:
    query: str
    # The tools that a search should find.
    relevant: tuple[str, ...]
    # The file and line, for messages.
    place: str = ""


def read_queries(path: Path) -> list[Labelled]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise UserError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MB.")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    queries = [_labelled(row, place) for place, row in _rows(text, path)]
    if not queries:
        raise UserError(f"{path} holds no queries.")
    return queries


def resolve(queries: Sequence[Labelled], tools: Mapping[str, Tool]) -> list[Labelled]:
    """Gives each label as a listed name. It may be written as that, or as a name that one tool alone has."""
    others: dict[str, set[str]] = {}
    for tool in tools.values():
        for name in (tool.name, tool.source):
            others.setdefault(name, set()).add(tool.listed)
            others.setdefault(f"{tool.backend}__{name}", set()).add(tool.listed)

    def listed(name: str, place: str) -> str:
        matches = [name] if name in tools else sorted(others.get(name, ()))
        if len(matches) > 1:
            raise UserError(f"{place}: {name!r} could be {' or '.join(matches[:3])}.")
        if not matches:
            raise UserError(f"{place}: no tool is named {name!r}.{nearest(name[:200], [*tools, *others])}")
        return matches[0]

    return [
        replace(query, relevant=tuple(dict.fromkeys(listed(name, query.place) for name in query.relevant)))
        for query in queries
    ]


def _rows(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    if path.suffix.lower() in (".csv", ".tsv"):
        yield from _table_rows(text, path)
    elif text.lstrip().startswith("{"):
        for number, line in enumerate(text.split("\n"), 1):
            try:
                yield from [(f"{path}:{number}", json.loads(line))] if line.strip() else []
            except (ValueError, RecursionError):
                raise UserError(f"{path}:{number}: each line must be one JSON object.") from None
    elif text.strip():
        rows = documents.parse(text.encode(), str(path))
        if not isinstance(rows, list):
            raise UserError(f"{path} must be a list of queries.")
        yield from ((f"{path}, entry {number}", row) for number, row in enumerate(rows, 1))


def _table_rows(text: str, path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Whatever stands above the row of headings, such as a title or Excel's `sep=` line, is passed over."""
    # Spreadsheets separate with semicolons in many countries.
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        try:
            headings = ([name.strip().lower() for name in cells] for cells in islice(reader, MAX_HEADING_ROW))
            header = next((names for names in headings if {"query", "relevant"} <= set(names)), None)
            if not header:
                continue
            if header.count("query") > 1:
                raise UserError(f"{path}:{reader.line_num}: two columns have the heading `query`.")
            for cells in reader:
                if "".join(cells).strip():
                    # Further tools may spill into later columns without a heading.
                    named = list(zip_longest(header, cells, fillvalue=""))
                    later = named[header.index("relevant") :]
                    tools = " ".join(cell for name, cell in later if name in ("relevant", ""))
                    yield f"{path}:{reader.line_num}", dict(named) | {"relevant": tools}
            return
        except csv.Error as error:
            raise UserError(f"{path}:{reader.line_num}: {error}.") from None
    if text.strip():
        raise UserError(f"{path} needs a row of headings with the columns `query` and `relevant`.")


def _labelled(row: Any, place: str) -> Labelled:
    query, relevant = (row.get("query"), row.get("relevant")) if isinstance(row, dict) else (None, None)
    if not isinstance(query, str) or not query.strip():
        raise UserError(f"{place}: `query` must hold the text to search for.")
    if len(query) > MAX_QUERY_CHARS:
        raise UserError(f"{place}: a query has at most {MAX_QUERY_CHARS:,} characters.")
    if isinstance(relevant, str):
        relevant = re.findall(r"[^\s,;]+", relevant)
    if not isinstance(relevant, list) or not relevant or not all(isinstance(name, str) for name in relevant):
        raise UserError(f"{place}: `relevant` must name one or more tools.")
    return Labelled(query.strip().encode(errors="replace").decode(), tuple(relevant), place)
