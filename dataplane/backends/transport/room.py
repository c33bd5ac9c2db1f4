"""Counts a large reply towards its caller's share of memory while it arrives."""

from dataplane.backends.transport.deadline import Deadline
from dataplane.errors import BackendError
from dataplane.fairness.memory import Hold

# A reply up to this size is not counted, which spares the usual call the work. `max_calls` bounds these.
SMALL_REPLY_BYTES = 64 << 10
# A reply becomes a result of up to twice its size, which holds it as text and as structured content.
COPIES = 2


class ReplyRoom:
    __slots__ = ("_deadline", "_size", "hold")

    def __init__(self, hold: Hold, deadline: Deadline) -> None:
        self.hold, self._deadline, self._size = hold, deadline, 0

    async def fit(self, size: int) -> None:
        """Wait until the caller has room for a reply of this size. The backend is not blamed for the wait."""
        more = COPIES * (size - self._size)
        if more <= 0:
            return
        self._size = size
        if not self.hold.can_ever_take(more):
            raise BackendError(
                "The replies to this request are larger than a caller's share of memory", sent=True
            )
        if not self.hold.take(more):
            with self._deadline.paused():
                await self.hold.wait_for(more)
