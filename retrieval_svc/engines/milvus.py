"""Milvus as the dense engine: a server, which replicas may share, or Milvus Lite in a local folder."""

import contextlib
import hashlib
import json
import logging
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import grpc

from retrieval_svc.embedding.models import Vectors
from retrieval_svc.engines import Filter
from retrieval_svc.engines.milvus_address import MilvusAddress
from toolway.errors import UserError

# A search waits this long, and then goes on without Milvus.
SEARCH_SECONDS = 2
# These bound other requests, so that a frozen Milvus is noticed and tried again.
READ_SECONDS = 10
WRITE_SECONDS = 30
# Milvus gives at most 16,384 rows at a time.
PAGE_ROWS = 16_000
# The vectors in one write. A server refuses a request over 64 MiB.
WRITE_BYTES = 16 * 1024 * 1024
# From this release on, a filter's values can travel beside its text, which spares the server their parsing.
TEMPLATES_RELEASE = (2, 5)


class MilvusEngine:
    """The writing thread connects, at first use and after any failure. Until then a search finds nothing."""

    def __init__(self, address: MilvusAddress, space: str, width: int) -> None:
        self._address, self._width = address, width
        self.collection = "toolway_" + hashlib.sha256(space.encode()).hexdigest()[:16]
        self._client: Any = None
        self._is_lite = self._has_templates = False

    def ids(self) -> set[int]:
        """Halves a range of ids until it fits one reply. Lite lacks a call that the iterator needs."""
        found: set[int] = set()
        ranges = [(0, 2**63 - 1)]
        with self._connected() as client:
            while ranges:
                low, high = ranges.pop()
                within = f"id >= {low} and id <= {high}"
                rows = client.query(self.collection, within, ["id"], READ_SECONDS, limit=PAGE_ROWS)
                if len(rows) < PAGE_ROWS:
                    found.update(row["id"] for row in rows)
                else:
                    ranges += [(low, (low + high) // 2), ((low + high) // 2 + 1, high)]
        return found

    def add(self, ids: Sequence[int], backends: Sequence[str], vectors: Vectors) -> None:
        rows = [
            {"id": id, "backend": b, "vector": v} for id, b, v in zip(ids, backends, vectors, strict=True)
        ]
        with self._connected() as client:
            # Not an insert, since another replica may have added the same tool.
            step = WRITE_BYTES // (self._width * vectors.itemsize)
            for at in range(0, len(rows), step):
                client.upsert(self.collection, rows[at : at + step], timeout=WRITE_SECONDS)
            # Lite searches rows that are not flushed thirty times slower. A server limits flushes instead.
            if self._is_lite:
                client.flush(self.collection, timeout=WRITE_SECONDS)

    def remove(self, ids: Collection[int]) -> None:
        with self._connected() as client:
            client.delete(self.collection, ids=list(ids), timeout=WRITE_SECONDS)

    def search(self, vectors: Vectors, limit: int, within: Filter | None) -> list[list[int]]:
        client = self._client
        if not client or (within and not within.ids and not within.backends):
            return [[] for _ in vectors]
        if within and self not in within.compiled:
            within.compiled[self] = self._filter(within)
        with self._failing():
            found = client.search(
                self.collection,
                list(vectors),
                limit=limit,
                output_fields=["id"],
                timeout=SEARCH_SECONDS,
                **(within.compiled[self] if within else {}),
            )
            return [list(hits.ids) for hits in found]

    def _filter(self, within: Filter) -> dict[str, Any]:
        """The arguments of a search that keep it within these tools."""
        parts = {"backend": list(within.backends), "id": list(within.ids)}
        parts = {field: values for field, values in parts.items() if values}
        if not self._has_templates:
            return {"filter": " or ".join(f"{field} in {json.dumps(each)}" for field, each in parts.items())}
        return {
            "filter": " or ".join(f"{field} in {{{field}s}}" for field in parts),
            "filter_params": {f"{field}s": values for field, values in parts.items()},
        }

    def close(self) -> None:
        client, self._client = self._client, None
        if client:
            client.close()

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        with self._failing():
            client = self._client = self._client or self._connect()
            yield client

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with contextlib.suppress(Exception):
                self.close()
            raise UserError(f"Milvus: {_cause(error)}") from error

    def _connect(self) -> Any:
        # pymilvus would read a .env file into this process.
        os.environ.setdefault("PYTHON_DOTENV_DISABLED", "1")
        from pymilvus import MilvusClient

        # They log each failed request with its stack, and the caller reports it once.
        for library in ("pymilvus", "faiss", "milvus_lite"):
            logging.getLogger(library).setLevel(logging.CRITICAL)
        client = MilvusClient(**self._address.arguments(), timeout=SEARCH_SECONDS, dedicated=True)
        try:
            self._prepare(client)
        except Exception:
            client.close()
            raise
        return client

    def _prepare(self, client: Any) -> None:
        from pymilvus import DataType

        version = client.get_server_version(timeout=READ_SECONDS).lower()
        release = tuple(map(int, re.findall(r"\d+", version)[:2]))
        self._is_lite = "lite" in version
        self._has_templates = not self._is_lite and release >= TEMPLATES_RELEASE
        if not client.has_collection(self.collection, timeout=WRITE_SECONDS):
            schema = client.create_schema()
            schema.add_field("id", DataType.INT64, is_primary=True)
            schema.add_field("backend", DataType.VARCHAR, max_length=64)
            schema.add_field("vector", DataType.FLOAT_VECTOR, dim=self._width)
            client.create_collection(
                self.collection, schema=schema, consistency_level="Session", timeout=WRITE_SECONDS
            )
        if not client.list_indexes(self.collection, timeout=WRITE_SECONDS):
            indexes = client.prepare_index_params()
            # Exact: under a narrow access filter, a graph index loses most of the best tools.
            indexes.add_index("vector", index_type="FLAT", metric_type="IP")
            # Loading waits for the index. Waiting here takes a call that Lite lacks.
            client.create_index(self.collection, indexes, timeout=WRITE_SECONDS, sync=False)
        client.load_collection(self.collection, timeout=WRITE_SECONDS)


def _cause(error: BaseException) -> str:
    """pymilvus wraps gRPC's errors, whose own text starts with a line that says nothing."""
    chain: list[BaseException] = []
    inner: BaseException | None = error
    # pymilvus makes some errors their own cause.
    while inner is not None and inner not in chain:
        chain.append(inner)
        inner = inner.__cause__ or inner.__context__
    details = (each.details() for each in chain if isinstance(each, grpc.Call))
    text = next(details, None) or getattr(error, "message", None) or str(error)
    return (text or type(error).__name__).splitlines()[0]
