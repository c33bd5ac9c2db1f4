"""Sends what is written during one turn of the event loop at the end of that turn.

uvloop sends each write at once, and each send is a packet that wakes the other end. Waiting lets a response's
head and body, which uvicorn writes apart, leave in one system call. It also makes the system calls of a busy
worker come in a row. Between the steps of the calls, each would push Python's work out of the CPU's caches.
"""

import asyncio
from collections.abc import Callable
from functools import partial

# Past this, what waits is sent at once, so that each transport's own flow control sees it.
MAX_BATCH_BYTES = 64 * 1024


class Outbox:
    """The writes that wait, for any number of connections."""

    __slots__ = ("_size", "_waiting")

    def __init__(self) -> None:
        self._waiting: dict[asyncio.WriteTransport, list[bytes]] = {}
        self._size = 0

    def write(self, transport: asyncio.WriteTransport, data: bytes) -> None:
        waiting = self._waiting
        if transport in waiting:
            waiting[transport].append(data)
        else:
            if not waiting:
                asyncio.get_running_loop().call_soon(self.flush)
            waiting[transport] = [data]
        self._size += len(data)
        if self._size > MAX_BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._size = self._waiting, {}, 0
        for transport, parts in waiting.items():
            if not transport.is_closing():
                transport.writelines(parts)


class CoalescedWrites:
    """Stands for a transport, as far as uvicorn uses one. `close` stands in for the transport's own."""

    __slots__ = ("_close", "_outbox", "is_closing", "write")

    def __init__(self, transport: asyncio.WriteTransport, outbox: Outbox, close: Callable[[], None]) -> None:
        self._outbox, self._close = outbox, close
        self.write, self.is_closing = partial(outbox.write, transport), transport.is_closing

    def close(self) -> None:
        self._outbox.flush()
        self._close()
