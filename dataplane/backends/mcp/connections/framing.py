"""Cuts incoming bytes into stdio lines and server-sent events, in time linear in their size."""

import io
from typing import NamedTuple

from dataplane.backends.transport.errors import TooLarge
from dataplane.backends.transport.http import MAX_REPLY_BYTES

# A server that asks for a longer pause before a reconnection would look dead.
MAX_RETRY_SECONDS = 30.0

_BOM = b"\xef\xbb\xbf"
_OPENING_LINES = (b"{", b"{\r")


class Lines:
    """Splits at LF. A line over the limit is given once as None, and the rest of it is dropped."""

    def __init__(self, limit: int = MAX_REPLY_BYTES) -> None:
        self._limit = limit
        # The unfinished line. It grows in place, so that a long one is not held twice.
        self._begun = io.BytesIO()
        self._size = 0

    @property
    def size(self) -> int:
        """Of the unfinished line."""
        return self._begun.tell()

    def feed(self, data: bytes) -> list[bytes | None]:
        # `in` scans many times as fast as `split`.
        *ended, rest = data.split(b"\n") if b"\n" in data else [data]
        lines: list[bytes | None] = []
        for part in ended:
            if self._size <= self._limit:
                lines.append(self._ending_with(part) if self._size + len(part) <= self._limit else None)
            if self._size:
                self._begun, self._size = io.BytesIO(), 0
        if rest and self._size <= self._limit:
            self._size += self._begun.write(rest)
            if self._size > self._limit:
                self._begun = io.BytesIO()
                lines.append(None)
        return lines

    def _ending_with(self, part: bytes) -> bytes:
        if not self._size:
            return part
        self._begun.write(part)
        return self._begun.getvalue()


class IndentedMessages:
    """Joins the lines of JSON that was written with indentation. Any other line passes as it is."""

    def __init__(self, limit: int = MAX_REPLY_BYTES) -> None:
        self._limit = limit
        self._begun = bytearray()

    @property
    def size(self) -> int:
        """Of the unfinished message."""
        return len(self._begun)

    def feed(self, line: bytes) -> list[bytes]:
        if not self._begun and line not in _OPENING_LINES:
            return [line]
        is_inside = not self._begun or line.startswith((b" ", b"\t"))
        belongs = (is_inside or line.startswith(b"}")) and len(self._begun) + len(line) <= self._limit
        if belongs:
            self._begun += line
            if is_inside:
                return []
        ended, self._begun = bytes(self._begun), bytearray()
        return [ended] if belongs else [ended, *self.feed(line)]


class Event(NamedTuple):
    name: bytes
    data: bytes


class Events:
    """The event stream format of the HTML standard. Raises `TooLarge` for an event over the limit."""

    def __init__(self, limit: int = MAX_REPLY_BYTES) -> None:
        self._limit = limit
        # These two outlast a connection, for the next one.
        self.last_id = ""
        self.retry_seconds: float | None = None
        self.restart()

    def restart(self) -> None:
        """Forget the unfinished event of a stream that broke."""
        self._lines = Lines(self._limit)
        self._after_cr = False
        self._id, self._name, self._size = self.last_id, b"", 0
        self._data: list[bytes] = []

    @property
    def size(self) -> int:
        """Of the unfinished event."""
        return self._size + self._lines.size

    def feed(self, chunk: bytes) -> list[Event]:
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        events = []
        for line in self._lines.feed(chunk):
            if line is None or self._size + len(line) > self._limit:
                raise TooLarge(self._limit)
            if line:
                field, _, value = line.partition(b":")
                self._take(field.removeprefix(_BOM), value.removeprefix(b" "))
                continue
            self.last_id = self._id
            if data := b"\n".join(self._data):
                events.append(Event(self._name or b"message", data))
            self._name, self._data, self._size = b"", [], 0
        return events

    def finish(self) -> list[Event]:
        """The last event of a stream that ended without its empty line, unless the stream can be resumed."""
        return [] if self.last_id else self.feed(b"\n\n")

    def _take(self, field: bytes, value: bytes) -> None:
        if field == b"data":
            self._data.append(value)
            self._size += len(value) + 1
        elif field == b"event":
            self._name = value
        elif field == b"id" and b"\0" not in value:
            self._id = value.decode(errors="replace")
        elif field == b"retry" and value.isdigit():
            self.retry_seconds = min(float(value) / 1000, MAX_RETRY_SECONDS)
