"""Loads a labelled data set: a folder with `queries.jsonl`, and `tools.jsonl.gz` or `documents.json`.

`documents.json` lists OpenAPI documents, which lie in `../openapi/documents` beside the folder of data sets.
Its queries have `steps`, each a list of the operations that would do, as "backend METHOD path".
A query without steps is one that no tool serves.
"""

import functools
import gzip
import hashlib
import json
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from controlplane.openapi import compile_document
from retrieval_svc.embedding.cache import Embeddings
from retrieval_svc.embedding.download import open_model
from retrieval_svc.indexing.builder import Index
from retrieval_svc.search import Knowledge, about_backends
from toolway.catalog import Catalog, Outline, Tool
from toolway.cluster.snapshot import Snapshot
from toolway.v1.backend_pb2 import Backend
from toolway_cli.evaluate.recall import Bench

# Embedding the data sets takes minutes, so all benchmarks share the vectors in this folder.
CACHE = Path(os.environ.get("TOOLWAY_BENCHMARK_CACHE", ".toolway/embeddings"))
# Model-labelled requests for APIs that the ranker's weights are not fitted on. Keep them out of the fit.
UNSEEN_QUERIES = Path(__file__).with_name("unseen.jsonl")
UNSEEN_DOCUMENTS = {"netbox": "netbox.yaml.gz", "petstore": "petstore.yaml.gz"}
UNSEEN_SETS = ("restbench-tmdb", "restbench-spotify")


@dataclass(frozen=True)
class DataSet:
    tools: list[Tool]
    # Each has `query`, and by listed name `relevant` and `steps`, each a list of the tools that would do.
    queries: list[dict[str, Any]]
    # The data set's name of a tool -> its listed name.
    listed: dict[str, str]
    catalogs: dict[str, Catalog] = field(default_factory=dict)
    unserved: list[str] = field(default_factory=list)


def load(folder: Path, queries: str = "queries.jsonl", *, hashed: bool = False) -> DataSet:
    """Names the tools as the gateway would. With `hashed`, a tool's name says nothing of it."""
    rows = _rows(folder / queries)
    if (folder / "documents.json").is_file():
        return _with_steps(_of_documents(folder.parent, _documents(folder)), rows)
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
    rows = [_labelled(row, [[name] for name in dict.fromkeys(row["relevant"])], listed) for row in rows]
    return DataSet(sorted(tools.values(), key=lambda tool: tool.backend), rows, listed)


def load_unseen(root: Path) -> DataSet:
    """Four more APIs among those of `company`. NetBox takes the place of Kubernetes, which is as large."""
    files = _documents(root / "company") | UNSEEN_DOCUMENTS
    del files["kubernetes"]
    data = _of_documents(root, files)
    for other in (load(root / name) for name in UNSEEN_SETS):
        data = replace(data, tools=data.tools + other.tools, listed=data.listed | other.listed)
    return _with_steps(data, _rows(UNSEEN_QUERIES))


def _rows(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def _documents(folder: Path) -> dict[str, str]:
    """The file of each backend."""
    return {entry["name"]: entry["file"] for entry in json.loads((folder / "documents.json").read_bytes())}


def _of_documents(root: Path, files: dict[str, str]) -> DataSet:
    """The tools, without queries."""
    catalogs, listed = {}, {}
    for backend, file in files.items():
        name = file.removesuffix(".gz")
        data = gzip.decompress((root.parent / "openapi" / "documents" / file).read_bytes())
        settings = Backend(name=backend, openapi=name, urls=["http://127.0.0.1:9"])
        catalogs[backend] = compile_document(settings, name, {name: data})
        for tool in catalogs[backend].tools:
            outline = msgspec.msgpack.decode(tool.outline, type=Outline)
            tool.listed = listed[f"{backend} {outline.method} {outline.path}"] = f"{backend}__{tool.name}"
    tools = [tool for catalog in catalogs.values() for tool in catalog.tools]
    return DataSet(tools, [], listed, catalogs)


def _with_steps(data: DataSet, rows: list[dict[str, Any]]) -> DataSet:
    served = [_labelled(row, row["steps"], data.listed) for row in rows if row["steps"]]
    return replace(data, queries=served, unserved=[row["query"] for row in rows if not row["steps"]])


def _labelled(row: dict[str, Any], steps: list[list[str]], listed: dict[str, str]) -> dict[str, Any]:
    steps = [[listed[name] for name in step] for step in steps]
    return row | {"steps": steps, "relevant": [name for step in steps for name in step]}


def halves_of(data: DataSet, query: dict[str, Any]) -> set[int]:
    """0, 1 or both. A set of documents is split by service, and any other by the tools that a query needs."""
    if data.catalogs:
        return {list(data.catalogs).index(name.partition("__")[0]) % 2 for name in query["relevant"]}
    return {int(_hash(" ".join(sorted(query["relevant"])), 8), 16) % 2}


def _cut(name: str, room: int) -> str:
    return name if len(name) <= room else f"{name[: room - 5]}-{_hash(name, 4)}"


def _hash(text: str, digits: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:digits]


def index_of(tools: list[Tool]) -> Index:
    return Index.of(tools, embeddings=embeddings())


@functools.cache
def embeddings() -> Embeddings:
    return Embeddings(open_model(os.environ.get("TOOLWAY_MODEL")), CACHE)


def bench_of(tools: list[Tool], catalogs: dict[str, Catalog] | None = None) -> Bench:
    snapshot = Snapshot(tools={tool.listed: tool for tool in tools}, catalogs=catalogs or {})
    return Bench(Index.of(tools, about_backends(snapshot), embeddings()).ranker, Knowledge.of(snapshot))
