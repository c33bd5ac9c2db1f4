"""A semaphore that is fair among callers, and whose size can change while slots are taken.

A slot that is taken cannot be taken back. So a caller who holds many leaves the last few free for others,
and a slot that comes free goes to the waiting caller who holds the fewest.
"""

import asyncio
from collections.abc import Iterator

# A caller gets a slot while they hold fewer than this many for each that is free. So one caller alone
# can have all of up to 8 slots, 29 of 32, and 228 of 256.
HELD_PER_FREE = 8

# Its result says whether the waiter got a slot, or was pushed out of the queue.
Turn = asyncio.Future[bool]


class Slots:
    def __init__(self, held_per_free: int = HELD_PER_FREE) -> None:
        self._held_per_free = held_per_free
        # `free` is negative while more slots are taken than there should be.
        self.size = self.free = self.waiting = 0
        self.held: dict[str, int] = {}
        # How many waiters have got a slot, which shows whether the queue moves.
        self.served = 0
        self._queues: dict[str, dict[Turn, None]] = {}

    def resize(self, size: int) -> None:
        self.free += size - self.size
        self.size = size
        self._serve()

    def take(self, subject: str) -> bool:
        """A caller who could take a slot is never in the queue, so this overtakes nobody who could."""
        held = self.held.get(subject, 0)
        if held >= self._held_per_free * self.free:
            return False
        self.held[subject] = held + 1
        self.free -= 1
        return True

    def take_anyway(self, subject: str) -> None:
        self.held[subject] = self.held.get(subject, 0) + 1
        self.free -= 1

    def release(self, subject: str) -> None:
        self.free += 1
        if held := self.held.pop(subject) - 1:
            self.held[subject] = held
        if self._queues:
            self._serve()

    def join(self, subject: str) -> Turn:
        """A place in the queue. Whoever stops waiting for it must `leave`."""
        turn: Turn = asyncio.get_running_loop().create_future()
        self._queues.setdefault(subject, {})[turn] = None
        self.waiting += 1
        return turn

    def leave(self, subject: str, turn: Turn) -> None:
        if turn in self._queues.get(subject, ()):
            self._remove(subject, turn)
        elif not turn.cancelled() and turn.result():
            self.release(subject)

    def push_out(self, subject: str) -> bool:
        """Make room in the queue for a caller, at the cost of one who has more waiting."""
        longest = max(self._queues, key=lambda other: len(self._queues[other]))
        if len(self._queues[longest]) <= len(self._queues.get(subject, ())) + 1:
            return False
        self._remove(longest, turn := next(reversed(self._queues[longest])))
        if not turn.done():
            turn.set_result(False)
        return True

    def claims(self) -> Iterator[tuple[int, str]]:
        """For each waiter: how many slots their caller will hold when their turn comes, and the caller."""
        for subject, queue in self._queues.items():
            held = self.held.get(subject, 0)
            yield from ((held + ahead, subject) for ahead in range(len(queue)))

    def _remove(self, subject: str, turn: Turn) -> None:
        queue = self._queues[subject]
        del queue[turn]
        self.waiting -= 1
        if not queue:
            del self._queues[subject]

    def _serve(self) -> None:
        while self._queues:
            subject = min(self._queues, key=lambda other: self.held.get(other, 0))
            turn = next(iter(self._queues[subject]))
            if not (turn.done() or self.take(subject)):
                return
            # Of callers who hold equally many, the one who was served last goes last.
            self._queues[subject] = self._queues.pop(subject)
            self._remove(subject, turn)
            if not turn.done():
                self.served += 1
                turn.set_result(True)
