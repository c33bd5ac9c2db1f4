"""Sends in one system call what is written to a connection in one turn of the event loop.

uvloop sends each write at once, and uvicorn writes a response's head and its body apart. Each send is
a packet, and wakes the other end.
"""

import asyncio
from collections.abc import Callable

# Past this, what waits is sent at once, so that the transport's own flow control sees it.
MAX_BATCH_BYTES = 64 * 1024


class CoalescedWrites:
    """Stands for a transport, as far as uvicorn uses one. `close` stands in for the transport's own."""

    __slots__ = ("_close", "_loop", "_parts", "_size", "_transport")

    def __init__(self, transport: asyncio.WriteTransport, close: Callable[[], None] | None = None) -> None:
        self._close = close or transport.close
        self._transport, self._loop = transport, asyncio.get_running_loop()
        self._parts: list[bytes] = []
        self._size = 0

    def write(self, data: bytes) -> None:
        if not self._parts:
            self._loop.call_soon(self.flush)
        self._parts.append(data)
        self._size += len(data)
        if self._size > MAX_BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        parts, self._parts, self._size = self._parts, [], 0
        if parts and not self._transport.is_closing():
            self._transport.writelines(parts)

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def close(self) -> None:
        self.flush()
        self._close()
