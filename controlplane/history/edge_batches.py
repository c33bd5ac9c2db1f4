"""Cuts an edge worker's batch down to what it may say: calls of its own tools, each marked as its word."""

from collections.abc import Callable
from datetime import UTC, datetime

import msgspec
import zstandard

from controlplane.history.blocks import unpacked
from toolway.audit import CallLine, encode_lines
from toolway.errors import UserError
from toolway.secrets.worker_tokens import id_prefix
from toolway.v1.history_pb2 import CallBatch
from toolway.v1.worker_tokens_pb2 import WorkerToken

# A worker's own ids are shorter, and the history keeps each for two hours.
MAX_ID_CHARACTERS = 64

_read_lines = msgspec.json.Decoder(CallLine).decode_lines


def confine(batch: CallBatch, token: WorkerToken, is_own: Callable[[str], bool]) -> None:
    """`is_own` is asked about a backend's name. A built-in tool has no backend, and is any worker's."""
    now, kept = datetime.now(UTC), []
    try:
        for line in _read_lines(unpacked(batch.lines)):
            backend, has_backend, _ = line.name.partition("__")
            if not has_backend or is_own(backend):
                # A call dated in the future would head every list, and never expire.
                line.edge, line.time = token.name, min(line.time, now)
                kept.append(line)
    except (zstandard.ZstdError, msgspec.DecodeError, ValueError, TypeError) as error:
        raise UserError(f"The batch cannot be read: {error}.") from None
    batch.id = id_prefix(token.id) + batch.id[:MAX_ID_CHARACTERS]
    if not batch.worker.startswith(id_prefix(token.id)):
        batch.worker = ""
    batch.lines = zstandard.compress(encode_lines(kept))
