"""Brings the mounted tools from the control plane, and indexes them in this process."""

import os
from pathlib import Path

from retrieval_svc.embedding.cache import Embeddings
from retrieval_svc.embedding.download import NO_MODEL, open_model
from retrieval_svc.index.outages import MODEL
from retrieval_svc.indexing.builder import Index
from retrieval_svc.search import Knowledge, about_backends
from toolway.catalog import decode_catalog
from toolway.cluster.snapshot import Snapshot
from toolway.cluster.snapshot_builder import index_tools
from toolway.errors import UserError
from toolway.v1.admin_pb2 import GetRequest
from toolway_cli import admin, locate
from toolway_cli.evaluate.flags import ModelFlags
from toolway_cli.evaluate.progress import bar
from toolway_cli.evaluate.recall import Bench
from toolway_cli.flags import Target


def mounted(target: Target) -> Snapshot:
    """The parts of the config that search reads, but for who may see what."""

    async def read(api: admin.AdminClient) -> Snapshot:
        backends, rules, edges = [
            {resource.name: resource for resource in await api.list(kind)}
            for kind in ("backends", "rewrite_rules", "prerequisites")
        ]
        blobs = {name: await api.call("GetCatalog", GetRequest(name=name)) for name in backends}
        catalogs = {name: decode_catalog(blob.data) for name, blob in blobs.items() if blob.data}
        tools = await index_tools(catalogs)
        return Snapshot(
            backends=backends, rewrite_rules=rules, prerequisites=edges, catalogs=catalogs, tools=tools
        )

    snapshot = admin.run(target, read)
    if not snapshot.tools:
        raise UserError("The gateway has no tools yet. `toolway status` says why.")
    return snapshot


def bench_of(snapshot: Snapshot, flags: ModelFlags, target: Target) -> Bench:
    """It shares the embeddings of a local gateway, and keeps those of any other in the user's cache."""
    embeddings = None
    if flags.model != NO_MODEL:
        folder = locate.find_data_dir(target.data_dir)
        if not folder.is_dir():
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "toolway")
        try:
            model = open_model(flags.model, flags.embedding_url, flags.embedding_key)
            embeddings = Embeddings(model, folder / "embeddings")
        except UserError as error:
            raise UserError(
                f"{str(error).rstrip('.')}. With --model none, only lexical search is scored."
            ) from error
    tools = list(snapshot.tools.values())
    with bar("Indexing", len(tools)) as advance:
        index = Index.of(tools, about_backends(snapshot), embeddings, advance)
    if MODEL in index.faults:
        raise UserError(f"Cannot embed the tools: {index.faults[MODEL]}.")
    return Bench(index.ranker, Knowledge.of(snapshot))
