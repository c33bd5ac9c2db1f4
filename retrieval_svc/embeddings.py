"""Keeps each text's embedding on disk, so that no text is embedded twice."""

import hashlib
import sqlite3
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from retrieval_svc.models import Model, Vectors

# A direction in 8 bits a dimension: a quarter of the memory, and cosines off by less than 0.001.
Packed = NDArray[np.int8]

# Below the 32,766 variables that SQLite allows a statement.
KEYS_PER_SELECT = 10_000


def pack(vectors: Vectors) -> Packed:
    scale = 127 / (np.abs(vectors).max(axis=-1, keepdims=True) + 1e-12)
    packed: Packed = np.rint(vectors * scale).astype(np.int8)
    return packed


class Embeddings:
    """One file a model. It is only a cache: deleting it costs the time to embed again."""

    def __init__(self, model: Model, folder: Path | None) -> None:
        self.model = model
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{model.identity}.sqlite" if folder else ":memory:"
        self._db = sqlite3.connect(path, timeout=30, check_same_thread=False)
        self._db.executescript(
            "pragma journal_mode = wal; pragma synchronous = normal;"
            "create table if not exists vectors (text_hash integer primary key, vector blob not null)"
        )
        self.width: int = self.get(["tool"]).shape[1]

    def _stored(self, texts: Sequence[str]) -> dict[str, Packed]:
        by_key = {_key(text): text for text in texts}
        keys, found = list(by_key), {}
        for at in range(0, len(keys), KEYS_PER_SELECT):
            batch = keys[at : at + KEYS_PER_SELECT]
            select = f"select * from vectors where text_hash in ({','.join('?' * len(batch))})"
            for key, vector in self._db.execute(select, batch):
                found[by_key[key]] = np.frombuffer(vector, np.int8)
        return found

    def get(self, texts: Sequence[str]) -> Packed:
        """One row a text, embedding those that are new."""
        found = self._stored(texts)
        if new := [text for text in dict.fromkeys(texts) if text not in found]:
            found.update(zip(new, pack(self.model.embed(new)), strict=True))
            with self._db:
                rows = [(_key(text), found[text].tobytes()) for text in new]
                self._db.executemany("insert or replace into vectors values (?, ?)", rows)
        return np.array([found[text] for text in texts])

    def close(self) -> None:
        self._db.close()


def _key(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)
