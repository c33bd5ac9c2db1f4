"""Keeps each text's embedding on disk, so that no text is embedded twice."""

import hashlib
import sqlite3
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from retrieval_svc.embedding.models import Meaning, Model, Vectors
from toolway.errors import UserError

# A direction in 8 bits a dimension: a quarter of the memory, and cosines off by less than 0.001.
Packed = NDArray[np.int8]

# Embedded to learn whether a model answers, and how wide its vectors are.
PROBE = "tool"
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
        self._path = folder / f"{model.identity}.sqlite" if folder else None
        try:
            try:
                self._open()
            except sqlite3.DatabaseError as error:
                if not self._path or isinstance(error, sqlite3.OperationalError):
                    raise
                # It is damaged.
                self._db.close()
                self._path.unlink()
                self._open()
        except (OSError, sqlite3.Error) as error:
            raise UserError(f"cannot keep embeddings in {self._path}: {error}") from error

    def _open(self) -> None:
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        self._db = sqlite3.connect(self._path or ":memory:", timeout=30, check_same_thread=False)
        self._db.executescript(
            "pragma journal_mode = wal; pragma synchronous = normal;"
            "create table if not exists vectors (text_hash integer primary key, vector blob not null)"
        )
        self.width = 0
        self.width = self.get([PROBE]).shape[1]

    def read(self, texts: Sequence[str]) -> Meaning:
        """A query's vectors, which are not kept."""
        meaning = self.model.read(texts)
        self._check(meaning.texts)
        return meaning

    def _check(self, vectors: Vectors) -> Vectors:
        if self.width and vectors.shape[1] != self.width:
            raise UserError(f"another model now answers to this name: delete {self._path} and restart")
        return vectors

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
            found.update(zip(new, pack(self._check(self.model.embed(new))), strict=True))
            with self._db:
                rows = [(_key(text), found[text].tobytes()) for text in new]
                self._db.executemany("insert or replace into vectors values (?, ?)", rows)
        return np.array([found[text] for text in texts])


def _key(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)
