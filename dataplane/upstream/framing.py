"""Cuts incoming bytes into stdio lines and server-sent events, in time linear in their size."""

from typing import NamedTuple

from dataplane.upstream.errors import TooLarge
from dataplane.upstream.http import MAX_REPLY_BYTES

# A server that asks for a longer pause before a reconnection would look dead.
MAX_RETRY_SECONDS = 30.0

_BOM = b"\xef\xbb\xbf"


class Lines:
    """Splits at LF. A line over the limit is given once as None, and the rest of it is dropped."""

    def __init__(self, limit: int = MAX_REPLY_BYTES) -> None:
        self._limit = limit
        self._parts: list[bytes] = []
        self._size = 0

    def feed(self, data: bytes) -> list[bytes | None]:
        *ended, rest = data.split(b"\n")
        lines: list[bytes | None] = []
        for part in ended:
            if self._size <= self._limit:
                fits = self._size + len(part) <= self._limit
                lines.append(b"".join([*self._parts, part]) if fits else None)
            self._parts, self._size = [], 0
        if rest and self._size <= self._limit:
            self._parts.append(rest)
            self._size += len(rest)
            if self._size > self._limit:
                self._parts = []
                lines.append(None)
        return lines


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
