"""One client's connection, with the bounds that uvicorn lacks.

A connection has to earn its keep. Until the app admits a caller on it, it has `HEAD_SECONDS` to send a head
and `TOKENLESS_SECONDS` in all, and the app closes it after any response to a request without a caller.
What a client leaves unread counts towards the share of the caller who was last admitted.
"""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dataplane.fairness.memory import Hold, Memory
from dataplane.http.asgi import ADMITTED
from dataplane.http.bodies import STALL_SECONDS
from dataplane.http.coalescing import CoalescedWrites, Outbox

# Twice the longest token. A head that is still incomplete past this gets 431.
MAX_HEAD_BYTES = 64 * 1024
# Protects the worker's sockets from clients that say nothing, or send a head slowly.
HEAD_SECONDS = 10
# The same for a whole request that needs no token. It leaves time to ask an issuer.
TOKENLESS_SECONDS = 30
# A client whose caller is over their share loses its connection after reading nothing for this long.
PROGRESS_SECONDS = 5
# Closing while a body still arrives resets the connection, and the client may then lose the refusal.
# So the rest is discarded first, for this long and up to this size.
LINGER_SECONDS, MAX_LINGER_BYTES = 2, 4 << 20


class Connection(HttpToolsProtocol):
    def __init__(self, memory: Memory, outbox: Outbox, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._memory, self._outbox, self._subject = memory, outbox, ""
        self._answered = self.loop.time()
        self._head_bytes = 0
        # None until the connection is closing.
        self._discarded: int | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._unread: Hold | None = None
        self._stall: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = transport
        self.transport = CoalescedWrites(transport, self._outbox, self._close)  # type: ignore[assignment]
        self.app_state = {ADMITTED: self._admitted}
        self._set_deadline(HEAD_SECONDS)
        self._idle = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def data_received(self, data: bytes) -> None:
        if self._discarded is not None:
            self._discarded += len(data)
            if self._discarded > MAX_LINGER_BYTES:
                self._socket.close()
            return
        super().data_received(data)
        if not self._is_in_head():
            self._head_bytes = 0
            return
        self._head_bytes += len(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self.transport.write(b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\n\r\n")
            self.transport.close()
        elif self._deadline is None:
            self._set_deadline(HEAD_SECONDS)

    def on_response_complete(self) -> None:
        """uvicorn would start a keep-alive timer after each response. One for the connection costs less."""
        self._answered = self.loop.time()
        if self.pipeline:
            super().on_response_complete()
        elif self.flow.read_paused and not self._socket.is_closing():
            self.flow.resume_reading()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._forget_unread()
        hold = self._unread = self._memory.hold(self._subject)
        hold.resize(self._socket.get_write_buffer_size())
        self._stall = self.loop.call_later(PROGRESS_SECONDS, self._check_progress, hold, hold.size, 0)
        # Only replies that could not be made to wait get this far, such as those of a shared child process.
        if (
            self._memory.free < -self._memory.capacity // 4
            and self._memory.held_by(hold.subject) > self._memory.capacity
        ):
            self.loop.call_soon(self._socket.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._forget_unread()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._idle.cancel()
        self._admitted("")
        self._forget_unread()
        self.app_state = {}
        self.transport = self._socket

    def _is_in_head(self) -> bool:
        return self.cycle is None or self.cycle.scope is not self.scope

    def _admitted(self, subject: str) -> None:
        self._subject = subject
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _set_deadline(self, seconds: float) -> None:
        self._deadline = self.loop.call_later(seconds, self._head_is_due)

    def _head_is_due(self) -> None:
        rest = 0 if self._is_in_head() else TOKENLESS_SECONDS - HEAD_SECONDS
        self._deadline = self.loop.call_later(rest, self._socket.abort)

    def _close_if_idle(self) -> None:
        is_busy = self._is_in_head() or not self.cycle.response_complete
        left = self.timeout_keep_alive - (0 if is_busy else self.loop.time() - self._answered)
        if left > 0:
            self._idle = self.loop.call_later(left, self._close_if_idle)
        else:
            self.transport.close()

    def _close(self) -> None:
        if self.cycle is None or not self.cycle.more_body or self._socket.is_closing():
            self._socket.close()
        elif self._discarded is None:
            self._discarded = 0
            self.flow.resume_reading()
            self.loop.call_later(LINGER_SECONDS, self._socket.close)

    def _forget_unread(self) -> None:
        if self._unread and self._stall:
            self._unread.release()
            self._stall.cancel()
            self._unread = self._stall = None

    def _check_progress(self, hold: Hold, before: int, stalled: float) -> None:
        unread = self._socket.get_write_buffer_size()
        stalled = 0 if unread < before else stalled + PROGRESS_SECONDS
        # The transport frees a response only once it has sent all of it.
        hold.resize(max(hold.size, unread))
        if stalled >= STALL_SECONDS or (stalled and not self._memory.has_room(hold.subject, 0)):
            self._socket.abort()
        else:
            self._stall = self.loop.call_later(PROGRESS_SECONDS, self._check_progress, hold, unread, stalled)
