"""Shares a worker's memory among callers.

Whatever a caller makes the worker keep is a `Hold`: a request with its replies, a response that the client
has yet to read, a result that is kept for later. One rule says who may have more:

    A caller may hold as much as is then still free.

A lone caller thus gets half of the capacity, and N greedy callers get 1/(N+1) each. A part always stays free
for whoever comes next. Before anyone is refused, holds that can be dropped make room: the caller's own, or
those of a caller who holds more.

A reply that is being read cannot be refused, since its call has run. It waits for room instead. Replies that
are half read could wait for each other for ever, so one at a time may go on beyond its caller's share.
"""

import asyncio
from collections import Counter
from collections.abc import Callable

import msgspec

# Protects the worker's memory from all callers together. One caller alone gets half of it.
CAPACITY_BYTES = 512 << 20
# A caller who holds no more than this is served even when others have filled the capacity, up to half as
# much again.
MODEST_BYTES = 256 << 10


class Hold(msgspec.Struct, eq=False):
    """Some of one caller's share. `Memory.hold` makes one, and its owner must `release` it."""

    _memory: "Memory"
    subject: str
    size: int = 0

    def take(self, size: int) -> bool:
        """Hold `size` more bytes, unless that puts the caller over their share."""
        return self._memory.take(self, size)

    def can_ever_take(self, size: int) -> bool:
        return self.size + size <= self._memory.capacity // 2

    def another(self) -> "Hold":
        """A new, empty hold of the same caller."""
        return Hold(self._memory, self.subject)

    async def wait_for(self, size: int) -> None:
        """Hold `size` more bytes, as soon as there is room."""
        if not self._memory.take(self, size):
            await self._memory.wait(self, size)

    def resize(self, size: int) -> None:
        """Count memory that is in use already, whatever the caller's share."""
        self._memory.change(self, size - self.size)

    def release(self) -> None:
        self._memory.release(self)


class Memory:
    def __init__(self, capacity: int = CAPACITY_BYTES) -> None:
        self.capacity = self.free = capacity
        self._held: dict[str, int] = {}
        # By caller, oldest first: the holds that can be dropped, and what drops each.
        self._droppable: dict[str, dict[Hold, Callable[[], object]]] = {}
        self._waiting: dict[asyncio.Future[None], tuple[Hold, int]] = {}
        self._beyond_share: Hold | None = None
        self._will_wake = False

    def hold(self, subject: str, drop: Callable[[], object] | None = None) -> Hold:
        """A new, empty hold. One with `drop` is released when its room is needed, and `drop` then called."""
        hold = Hold(self, subject)
        if drop:
            self._droppable.setdefault(subject, {})[hold] = drop
        return hold

    def held_by(self, subject: str) -> int:
        return self._held.get(subject, 0)

    def has_room(self, subject: str, size: int) -> bool:
        own, free = self._held.get(subject, 0) + size, self.free - size
        return own <= free or (own <= MODEST_BYTES and free > -self.capacity // 2)

    def make_room(self, subject: str, size: int, spared: Hold | None = None) -> bool:
        """Drop what may be dropped until the caller has room for `size` more bytes. False if that fails."""
        while not self.has_room(subject, size):
            if size > self.capacity // 2 or not self._drop_one(subject, size, spared):
                return False
        return True

    def take(self, hold: Hold, size: int) -> bool:
        subject = hold.subject
        own = self._held.get(subject, 0) + size
        # Every request comes this way, and nearly always has room.
        if 0 < own <= self.free - size:
            self._held[subject] = own
            self.free -= size
            hold.size += size
        elif self.make_room(subject, size, hold):
            self.change(hold, size)
        else:
            return False
        return True

    def change(self, hold: Hold, size: int) -> None:
        hold.size += size
        self.free -= size
        if own := self._held.get(hold.subject, 0) + size:
            self._held[hold.subject] = own
        else:
            self._held.pop(hold.subject, None)
        if self._waiting and size < 0:
            self._wake_soon()

    def release(self, hold: Hold) -> None:
        if self._droppable and (own := self._droppable.get(hold.subject)) and own.pop(hold, None) and not own:
            del self._droppable[hold.subject]
        if hold is self._beyond_share:
            self._beyond_share = None
        if self._waiting:
            for turn in [turn for turn, (waiter, _) in self._waiting.items() if waiter is hold]:
                turn.cancel()
        self.change(hold, -hold.size)

    async def wait(self, hold: Hold, size: int) -> None:
        if hold is self._beyond_share:
            return self.change(hold, size)
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting[turn] = hold, size
        self._wake_soon()
        try:
            return await turn
        finally:
            self._waiting.pop(turn, None)

    def _drop_one(self, subject: str, size: int, spared: Hold | None) -> bool:
        wanted = self.held_by(subject) + size
        richer = [other for other in self._droppable if other != subject and self.held_by(other) > wanted]
        for owner in (*sorted(richer, key=self.held_by, reverse=True), subject):
            for hold, drop in self._droppable.get(owner, {}).items():
                if hold.size and hold is not spared:
                    self.release(hold)
                    drop()
                    return True
        return False

    def _wake_soon(self) -> None:
        if not self._will_wake:
            self._will_wake = True
            asyncio.get_running_loop().call_soon(self._wake)

    def _wake(self) -> None:
        """Serve those who wait, the caller who holds least first."""
        self._will_wake = False
        waiting = sorted(self._waiting.items(), key=lambda each: self.held_by(each[1][0].subject))
        for turn, (hold, size) in waiting:
            if not turn.done() and self.take(hold, size):
                turn.set_result(None)
        if self._beyond_share or self.free <= 0:
            return
        stuck: Counter[str] = Counter()
        for hold in {hold for turn, (hold, _) in waiting if not turn.done()}:
            stuck[hold.subject] += hold.size
        for turn, (hold, size) in waiting:
            # A caller who holds much else, such as responses to read, makes room by finishing with that.
            if not turn.done() and self.held_by(hold.subject) - stuck[hold.subject] <= self.capacity // 16:
                self._beyond_share = hold
                self.change(hold, size)
                turn.set_result(None)
                return
