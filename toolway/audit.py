"""The audit log: one JSON line for each call, refusal and admin change.

Recording encodes a line and appends it to a queue. A thread writes in batches, so a slow disk or pipe
never holds up a call. Several processes may share one file or pipe without mixing their lines.
"""

import contextlib
import json
import logging
import os
import stat
import threading
import time
from collections import deque
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec

from toolway.errors import UserError

log = logging.getLogger(__name__)

# The longest that a line waits to be written, and so the most that a crash can lose.
FLUSH_SECONDS = 0.1
# Bounds memory while the log cannot be written. Past it lines are dropped, and a `lost` line counts them.
MAX_WAITING_BYTES = 32 << 20
# A write that takes this long counts as a fault, and a process that is stopping gives up on it.
STUCK_SECONDS = 5
# Callers choose the names that they ask for. A longer one is cut.
MAX_NAME_CHARACTERS = 1024
# The same for the other texts that come from outside.
MAX_DETAIL_CHARACTERS = 300
# Arguments or a result larger than this are recorded by their size alone.
MAX_PAYLOAD_BYTES = 64 * 1024
# The most that one write to a pipe can hold without mixing with another process's (Linux's PIPE_BUF).
PIPE_BYTES = 4096
FILE_BYTES = 256 * 1024
_STDOUT = 1
_encoder = msgspec.json.Encoder(enc_hook=str, decimal_format="number")
now = partial(datetime.now, UTC)


class CallLine(msgspec.Struct, tag="call", tag_field="event", omit_defaults=True, gc=False):
    """One call or refusal. docs/operations/audit.md says what each field means."""

    # None for a token that was refused.
    subject: str | None
    method: str
    name: str
    policy: str | None
    outcome: str
    ms: float
    time: datetime = msgspec.field(default_factory=now)
    # An admin made the call, in the caller's name.
    trial: bool = False
    # The HTTP status that a REST backend, or the gateway itself, answered with.
    status: int = 0
    # Why the call failed. It quotes no argument and no result.
    reason: str = ""
    # The id of the call's request for approval.
    approval: str = ""
    email: str = ""
    client: str = ""
    address: str = ""
    forwarded_for: str = ""
    session: str = ""
    trace_id: str = ""
    request_bytes: int = 0
    result_bytes: int = 0
    # Nothing seemed to fit this search. Its text is there only if the admin asks for that.
    doubt: bool = False
    query: str = ""
    # The name of the worker token, if an edge worker told the history of the call. The control plane sets it.
    edge: str = ""
    # What guards masked, blocked or flagged. It quotes none of it.
    guards: tuple[str, ...] = ()
    # Each is None, or made by `payload`.
    arguments: Any = None
    result: Any = None


def _encode(value: object) -> bytes:
    try:
        return _encoder.encode(value)
    except UnicodeEncodeError:
        # A lone surrogate, which a token's claims can hold, must not keep a line out of the log.
        plain = msgspec.to_builtins(value, builtin_types=[msgspec.Raw], enc_hook=str)
        return json.dumps(plain, default=lambda raw: json.loads(bytes(raw))).encode()


def encode_lines(lines: Sequence[CallLine]) -> bytes:
    try:
        return _encoder.encode_lines(lines)
    except UnicodeEncodeError:
        # Strict readers refuse the escape of a lone surrogate, so it becomes a question mark.
        plain = (json.dumps(msgspec.to_builtins(line), ensure_ascii=False) + "\n" for line in lines)
        return "".join(plain).encode(errors="replace")


def payload(value: Any) -> Any:
    """Arguments or a result, given as a value or as JSON in bytes, in the form that a line holds."""
    if value is None:
        return None
    text = value if isinstance(value, bytes | msgspec.Raw) else _encode(value)
    if len(text) <= MAX_PAYLOAD_BYTES:
        with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
            return msgspec.Raw(msgspec.json.format(bytes(text).decode(), indent=-1))
    return {"omitted_bytes": len(text)}


class Audit:
    """`path` is a file to append to, "-" for standard output, or None to record nothing."""

    def __init__(self, path: str | os.PathLike[str] | None, max_bytes: int = MAX_WAITING_BYTES) -> None:
        self._path, self._max_bytes = path, max_bytes
        self.is_on = path is not None
        self._waiting: deque[bytes] = deque()
        # The lines that the writer has taken from the queue and not yet written.
        self._unwritten = b""
        # Each pair is counted up by the recording thread and by the writer, so neither needs a lock.
        self._queued_bytes = self._taken_bytes = 0
        self._dropped = self._reported = 0
        self._error = ""
        self._progress = time.monotonic()
        self._closing = threading.Event()
        if path is None:
            return
        try:
            self._file = _STDOUT if path == "-" else self._open(path)
        except OSError as error:
            raise UserError(f"Cannot open the audit log {path}: {error.strerror}.") from None
        self._writer = threading.Thread(target=self._run, name="audit", daemon=True)
        self._writer.start()

    def call(self, line: CallLine) -> None:
        if self.is_on:
            line.name = line.name[:MAX_NAME_CHARACTERS]
            self._append(line)

    def admin(self, subject: str, method: str, name: str = "", outcome: str = "ok", **details: Any) -> None:
        """`subject` says which token was used, and `name` what was changed. `details` hold no secret."""
        if self.is_on:
            line = {"event": "admin", "time": now(), "subject": subject, "method": method}
            self._append(line | {"name": name[:MAX_NAME_CHARACTERS], "outcome": outcome} | details)

    @property
    def fault(self) -> str:
        """Why the log is not being written, if it is not."""
        is_stuck = self._unwritten and time.monotonic() - self._progress > STUCK_SECONDS
        if not (cause := self._error or ("nothing is reading it" if is_stuck else "")):
            return ""
        lost = self._dropped - self._reported
        return f"the audit log {self._path} cannot be written: {cause}" + (
            f"; {lost:,} lines are lost so far" if lost else ""
        )

    def close(self) -> None:
        """Write what is waiting, or else say how much is lost."""
        if not self.is_on or self._closing.is_set():
            return
        self._closing.set()
        while self._writer.is_alive() and time.monotonic() - self._progress < STUCK_SECONDS:
            self._writer.join(FLUSH_SECONDS)
        if lost := len(self._waiting) + self._unwritten.count(b"\n") + self._dropped - self._reported:
            log.error("%s lines of the audit log %s could not be written, and are lost", lost, self._path)
        if self._file != _STDOUT and not self._writer.is_alive():
            os.close(self._file)

    def _append(self, line: object) -> None:
        text = _encode(line)
        if self._queued_bytes - self._taken_bytes + len(text) > self._max_bytes:
            self._dropped += 1
        else:
            self._queued_bytes += len(text)
            self._waiting.append(text)

    @staticmethod
    def _open(path: str | os.PathLike[str]) -> int:
        return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def _run(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(FLUSH_SECONDS)
            self._progress = time.monotonic()
            try:
                if self._waiting or self._unwritten or self._dropped > self._reported:
                    self._flush()
                self._error = ""
            except OSError as error:
                if not self._error:
                    log.error("Cannot write the audit log %s: %s", self._path, error.strerror)
                self._error = error.strerror or str(error)

    def _flush(self) -> None:
        status = os.fstat(self._file)
        regular = stat.S_ISREG(status.st_mode)
        if is_file := regular and self._file != _STDOUT:
            self._follow_rotation(status)
            if self._ends_in_half_a_line():
                os.write(self._file, b"\n")
        self._write(whole_lines=is_file)
        left = len(self._waiting)
        while left:
            left -= self._take_batch(left, FILE_BYTES if regular else PIPE_BYTES)
            self._write(whole_lines=is_file)
        if lost := self._dropped - self._reported:
            self._unwritten = _encode({"event": "lost", "time": now(), "lines": lost}) + b"\n"
            self._reported += lost
            self._write(whole_lines=is_file)

    def _follow_rotation(self, status: os.stat_result) -> None:
        assert self._path is not None
        if not os.path.exists(self._path) or not os.path.samestat(status, os.stat(self._path)):
            old, self._file = self._file, self._open(self._path)
            os.close(old)

    def _ends_in_half_a_line(self) -> bool:
        """A full disk or a crash leaves one, whichever process was writing."""
        assert self._path is not None
        with contextlib.suppress(PermissionError), open(self._path, "rb", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                # Another process may be in the middle of its write.
                time.sleep(FLUSH_SECONDS)
                return file.seek(0, os.SEEK_END) == size
        return False

    def _take_batch(self, most: int, room: int) -> int:
        """Move whole lines from the queue to `_unwritten`, and give their number."""
        lines: list[bytes] = []
        while len(lines) < most and (not lines or len(self._waiting[0]) < room):
            lines.append(line := self._waiting.popleft())
            self._taken_bytes += len(line)
            room -= len(line) + 1
        self._unwritten = b"\n".join(lines) + b"\n"
        return len(lines)

    def _write(self, *, whole_lines: bool) -> None:
        """With `whole_lines`, a line that a failure cuts short is written again from its start."""
        batch, done = self._unwritten, 0
        try:
            while done < len(batch):
                done += os.write(self._file, batch[done:])
                self._progress = time.monotonic()
        finally:
            self._unwritten = batch[batch.rfind(b"\n", 0, done) + 1 if whole_lines else done :]
