"""Picks the engines that the options name. The optional ones are imported only when chosen."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from retrieval_svc.engines import DenseEngine, LexicalEngine
from retrieval_svc.engines.numpy import NumpyEngine
from retrieval_svc.engines.tantivy import TantivyEngine
from toolway.errors import UserError


def lexical_engine(lucene: str | None) -> LexicalEngine:
    if not lucene:
        return TantivyEngine()
    _require("jnius", "lucene")
    from retrieval_svc.engines.lucene import LuceneEngine

    return LuceneEngine(lucene)


def dense_engines(milvus: str | None, ca: Path | None = None) -> Callable[[str, int], DenseEngine]:
    """Makes an engine for a space of vectors, given a name for the space and their width."""
    if not milvus:
        return lambda space, width: NumpyEngine()
    _require("pymilvus", "milvus")
    from retrieval_svc.engines.milvus import MilvusEngine
    from retrieval_svc.engines.milvus_address import MilvusAddress

    address = MilvusAddress.parse(milvus, ca)
    return lambda space, width: MilvusEngine(address, space, width)


def _require(module: str, extra: str) -> None:
    if not find_spec(module):
        raise UserError(
            f"--{extra} needs the extra `{extra}`. In a clone, run `uv run --extra {extra} toolway ...` "
            f'or `pip install ".[{extra}]"`.'
        )
