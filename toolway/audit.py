"""The audit log: one JSON line for each call, refusal and admin change.

Recording only appends to a queue. A thread encodes and writes in batches, so a slow disk or pipe
never holds up a call. Several processes may share one file or pipe without mixing their lines.
"""

import contextlib
import json
import logging
import os
import stat
import threading
from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec

from toolway.errors import UserError
from toolway.identity import Caller

log = logging.getLogger(__name__)

# The longest that a line waits to be written, and so the most that a crash can lose.
FLUSH_SECONDS = 0.1
# Bounds memory while the log cannot be written. Past it lines are dropped, and a `lost` line counts them.
MAX_WAITING_LINES = 100_000
# Callers choose the names that they ask for. A longer one is cut.
MAX_NAME_CHARACTERS = 1024
# Arguments or a result larger than this are recorded by their size alone.
MAX_PAYLOAD_BYTES = 64 * 1024
# The most that one write to a pipe can hold without mixing with another process's (Linux's PIPE_BUF).
PIPE_BYTES = 4096
FILE_BYTES = 256 * 1024
_STDOUT = 1
_encoder = msgspec.json.Encoder(enc_hook=str)
_now = datetime.now


class _Call(msgspec.Struct, tag="call", tag_field="event", omit_defaults=True, gc=False):
    time: datetime
    subject: str | None
    method: str
    name: str
    policy: str | None
    outcome: str
    ms: float
    trial: bool = False
    arguments: Any = None
    result: Any = None


def _encode(value: object) -> bytes:
    try:
        return _encoder.encode(value)
    except UnicodeEncodeError:
        # A lone surrogate, which a token's claims can hold, must not keep a line out of the log.
        return json.dumps(msgspec.to_builtins(value)).encode()


def _payload(value: Any) -> Any:
    """A copy, since the line is written later."""
    if value is None:
        return None
    text = value if isinstance(value, bytes | msgspec.Raw) else _encode(value)
    if len(text) <= MAX_PAYLOAD_BYTES:
        with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
            return msgspec.json.decode(text)
    return {"omitted_bytes": len(text)}


class Audit:
    """`path` is a file to append to, "-" for standard output, or None to record nothing."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._path = path
        self._waiting: deque[object] = deque()
        self._unwritten = b""
        self._dropped = self._reported = 0
        self._closing = threading.Event()
        if path is None:
            return
        try:
            self._file = _STDOUT if path == "-" else self._open(path)
        except OSError as error:
            raise UserError(f"Cannot open the audit log {path}: {error.strerror}.") from None
        self._writer = threading.Thread(target=self._run, name="audit", daemon=True)
        self._writer.start()

    def call(
        self,
        caller: Caller | None,
        method: str,
        name: str,
        policy: str | None,
        outcome: str,
        seconds: float,
        arguments: Any = None,
        result: Any = None,
        trial: bool = False,
    ) -> None:
        """`caller` is None for a token that was refused. Payloads are values, or JSON as bytes.

        A `trial` is an admin's call in the caller's name.
        """
        if self._path is None:
            return
        if len(self._waiting) >= MAX_WAITING_LINES:
            self._dropped += 1
            return
        subject, ms = caller.subject if caller else None, int(seconds * 1e6) / 1e3
        line = _Call(_now(UTC), subject, method, name[:MAX_NAME_CHARACTERS], policy or None, outcome, ms)
        line.trial = trial
        if arguments is not None or result is not None:
            line.arguments, line.result = _payload(arguments), _payload(result)
        self._waiting.append(line)

    def admin(self, subject: str, method: str, name: str = "", outcome: str = "ok", **details: Any) -> None:
        """`subject` says which token was used, and `name` what was changed. `details` hold no secret."""
        if self._path is None:
            return
        if len(self._waiting) >= MAX_WAITING_LINES:
            self._dropped += 1
            return
        line = {"event": "admin", "time": _now(UTC), "subject": subject, "method": method}
        self._waiting.append(line | {"name": name[:MAX_NAME_CHARACTERS], "outcome": outcome} | details)

    def close(self) -> None:
        """Write what is waiting."""
        if self._path is not None and not self._closing.is_set():
            self._closing.set()
            self._writer.join()
            if self._file != _STDOUT:
                os.close(self._file)

    @staticmethod
    def _open(path: str | os.PathLike[str]) -> int:
        return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def _run(self) -> None:
        failing = closing = False
        while not closing:
            closing = self._closing.wait(FLUSH_SECONDS)
            try:
                if self._waiting or self._unwritten:
                    self._flush()
                failing = False
            except OSError as error:
                if not failing:
                    log.error("Cannot write the audit log %s: %s", self._path, error.strerror)
                failing = True

    def _flush(self) -> None:
        status = os.fstat(self._file)
        regular = stat.S_ISREG(status.st_mode)
        if regular and self._file != _STDOUT:
            self._follow_rotation(status)
        self._write()
        if lost := self._dropped - self._reported:
            self._reported += lost
            self._waiting.append({"event": "lost", "time": _now(UTC), "lines": lost})
        for batch in self._batches(FILE_BYTES if regular else PIPE_BYTES):
            self._unwritten = batch
            self._write()

    def _follow_rotation(self, status: os.stat_result) -> None:
        assert self._path is not None
        if not os.path.exists(self._path) or not os.path.samestat(status, os.stat(self._path)):
            old, self._file = self._file, self._open(self._path)
            os.close(old)

    def _batches(self, size: int) -> Iterator[bytes]:
        """Whole lines, up to `size` bytes at a time."""
        waiting = self._waiting
        lines: list[bytes] = []
        room = size
        for _ in range(len(waiting)):
            line = _encode(waiting[0])
            if lines and len(line) >= room:
                yield b"\n".join(lines) + b"\n"
                lines, room = [], size
            waiting.popleft()
            lines.append(line)
            room -= len(line) + 1
        if lines:
            yield b"\n".join(lines) + b"\n"

    def _write(self) -> None:
        while self._unwritten:
            self._unwritten = self._unwritten[os.write(self._file, self._unwritten) :]
