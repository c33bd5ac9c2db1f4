"""Loads a labelled data set: a folder with `tools.jsonl.gz` and `queries.jsonl`."""

import functools
import gzip
import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from retrieval_svc.embedding.cache import Embeddings
from retrieval_svc.embedding.download import open_model
from retrieval_svc.indexing.builder import Index
from retrieval_svc.search import Knowledge
from toolway.catalog import Tool
from toolway.cluster.snapshot import Snapshot
from toolway_cli.evaluate.recall import Bench

# Embedding the data sets takes minutes, so all benchmarks share the vectors in this folder.
CACHE = Path(os.environ.get("TOOLWAY_BENCHMARK_CACHE", ".toolway/embeddings"))


@dataclass(frozen=True)
class DataSet:
    tools: list[Tool]
    # Each has `query`, and `relevant` by listed name.
    queries: list[dict[str, Any]]
    # The data set's name of a tool -> its listed name.
    listed: dict[str, str]


def load(folder: Path, queries: str = "queries.jsonl", *, hashed: bool = False) -> DataSet:
    """Names the tools as the gateway would. With `hashed`, a tool's name says nothing of it."""
    tools: dict[str, Tool] = {}
    listed = {}
    for line in gzip.decompress((folder / "tools.jsonl.gz").read_bytes()).splitlines():
        definition = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
        label, source = (json.loads(bytes(definition.pop(key))) for key in ("name", "backend"))
        backend = "-".join(re.findall("[a-z0-9]+", source.lower()))
        backend = _cut(backend if backend[:1].isalpha() else f"x-{backend}", 32)
        name = re.sub("[^A-Za-z0-9_-]+", "_", label.removeprefix(f"{source}__"))
        name = "t" + _hash(label, 10) if hashed else _cut(name, 62 - len(backend))
        if f"{backend}__{name}" in tools:
            name = _cut(f"{name}-{_hash(label, 4)}", 62 - len(backend))
        full = listed[label] = f"{backend}__{name}"
        encoded = msgspec.json.encode(definition)
        tools[full] = Tool(backend=backend, name=name, source=name, listed=full, definition=encoded)
    rows = [json.loads(line) for line in (folder / queries).read_bytes().splitlines()]
    rows = [row | {"relevant": [listed[name] for name in row["relevant"]]} for row in rows]
    return DataSet(sorted(tools.values(), key=lambda tool: tool.backend), rows, listed)


def half_of(query: dict[str, Any]) -> int:
    """0 or 1. Queries for the same tools fall in the same half, in whichever set they are."""
    return int(_hash(" ".join(sorted(query["relevant"])), 8), 16) % 2


def _cut(name: str, room: int) -> str:
    return name if len(name) <= room else f"{name[: room - 5]}-{_hash(name, 4)}"


def _hash(text: str, digits: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:digits]


def index_of(tools: list[Tool]) -> Index:
    return Index.of(tools, embeddings=embeddings())


@functools.cache
def embeddings() -> Embeddings:
    return Embeddings(open_model(), CACHE)


def bench_of(tools: list[Tool]) -> Bench:
    snapshot = Snapshot(tools={tool.listed: tool for tool in tools})
    return Bench(index_of(tools).ranker, Knowledge.of(snapshot))
