"""The token buckets of one rate limit, of which each worker holds a part.

Each of N workers has an Nth of a bucket, which refills at an Nth of the rate. A call spends a token of its
own worker's part, and waits for nobody. Tokens move to where they are spent:

- A worker whose part is half empty borrows from the others in the background.
- A worker whose part is empty asks the others before it refuses a call. Only such a call waits.

A token is in one place at a time, so the workers together never allow more than the limit. A call is refused
only when all the parts together hold less than a token.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence

from dataplane.background import spawn

# Full buckets are forgotten once a limit has this many, and again whenever their number doubles.
SWEEP_BUCKETS = 4096
# After the others had too little to lend, they are left in peace for this long at most.
REST_SECONDS = 0.5
# A worker asks all others twice before it refuses, and up to this often while they are asking too.
# Between rounds it pauses for up to this long for each other worker.
MAX_ROUNDS, APART_SECONDS = 4, 0.002
# A smaller part is not topped up in the background, where its few tokens would be on the way too often.
MIN_PART_TO_TOP_UP = 4
# Rounding must not cost the last call of a burst.
ONE_TOKEN = 1 - 1e-6

# Takes a limit's name, a key, the tokens wanted and those that the lender may keep. Gives the tokens lent.
Lender = Callable[[str, str, float, float], Awaitable[float]]


class Bucket:
    __slots__ = ("borrowing", "claimed_until", "counted", "next_ask", "next_top_up", "times_asked", "tokens")

    def __init__(self, tokens: float, now: float) -> None:
        self.tokens, self.counted = tokens, now
        self.borrowing: asyncio.Task[None] | None = None
        self.next_ask = self.next_top_up = 0.0
        # Until then a token is kept for the call that waited for it, lest two workers pass it to and fro.
        self.claimed_until = 0.0
        self.times_asked = 0


class Buckets:
    def __init__(self, name: str, per_second: float, burst: int, clock: Callable[[], float]) -> None:
        self._name, self._per_second, self._burst, self._clock = name, per_second, burst, clock
        self._buckets: dict[str, Bucket] = {}
        self._sweep_at = SWEEP_BUCKETS
        self._part = float(burst)
        self.share(1, ())

    def share(self, parts: int, lenders: Sequence[Lender]) -> None:
        """This worker has one of `parts`, and can reach those of the `lenders`."""
        # The parts within reach must add up to a token.
        part = max(self._burst / parts, 1 / (len(lenders) + 1))
        if part != self._part:
            for bucket in self._buckets.values():
                bucket.tokens *= part / self._part
        self._part, self._refill, self._lenders = part, self._per_second / parts, lenders
        self._low = part / 2 if lenders and part >= MIN_PART_TO_TOP_UP else -1

    def get(self, key: str, now: float) -> Bucket:
        bucket = self._buckets.get(key)
        if bucket is None:
            if len(self._buckets) >= self._sweep_at:
                self._sweep(now)
            bucket = self._buckets[key] = Bucket(self._part, now)
        elif bucket.tokens < self._part:
            tokens = bucket.tokens + (now - bucket.counted) * self._refill
            bucket.tokens = tokens if tokens < self._part else self._part
        bucket.counted = now
        return bucket

    def spend(self, key: str, bucket: Bucket, now: float) -> None:
        bucket.tokens -= 1
        bucket.claimed_until = 0
        if bucket.tokens < self._low and now >= bucket.next_top_up and not bucket.borrowing:
            bucket.borrowing = spawn(self._borrow(key, bucket, urgent=False))

    def give_back(self, key: str, now: float) -> None:
        """Undoes `spend`, as far as the bucket has not refilled since."""
        bucket = self.get(key, now)
        bucket.tokens = max(bucket.tokens, min(bucket.tokens + 1, max(self._part, 1)))

    def wait(self, bucket: Bucket) -> float:
        """The seconds until an empty bucket has a token again."""
        return (1 - bucket.tokens) / (self._refill * (len(self._lenders) + 1))

    def ask(self, key: str, bucket: Bucket, now: float) -> asyncio.Task[None] | None:
        """For an empty bucket: the borrowing to wait for, or None if the others have nothing either."""
        if self._lenders and now >= bucket.next_ask and not bucket.borrowing:
            bucket.borrowing = spawn(self._borrow(key, bucket, urgent=True))
        return bucket.borrowing

    def lend(self, key: str, wanted: float, kept: float) -> float:
        bucket = self.get(key, now := self._clock())
        lent = max(0.0, min(wanted, bucket.tokens - max(kept, now < bucket.claimed_until)))
        bucket.tokens -= lent
        bucket.times_asked += 1
        return lent

    async def _borrow(self, key: str, bucket: Bucket, *, urgent: bool) -> None:
        try:
            for number in range(MAX_ROUNDS):
                asked = bucket.times_asked
                await self._go_round(key, bucket, urgent=urgent)
                if not urgent or bucket.tokens >= ONE_TOKEN or (number and bucket.times_asked == asked):
                    break
                # One round misses the tokens that are on their way between other workers.
                await asyncio.sleep(random.uniform(0, APART_SECONDS * len(self._lenders)))
            if urgent and bucket.tokens < ONE_TOKEN:
                bucket.next_ask = self._clock() + min(REST_SECONDS, self.wait(bucket))
            elif urgent:
                bucket.claimed_until = self._clock() + REST_SECONDS
        finally:
            bucket.borrowing = None

    async def _go_round(self, key: str, bucket: Bucket, *, urgent: bool) -> None:
        wanted = max(self._part, 1) - bucket.tokens
        for lender in random.sample(self._lenders, len(self._lenders)):
            lent = await lender(self._name, key, wanted, 0 if urgent else bucket.tokens)
            bucket.tokens += lent
            wanted -= lent
            if wanted <= 0 or (urgent and bucket.tokens >= 1):
                return
        bucket.next_top_up = self._clock() + REST_SECONDS

    def _sweep(self, now: float) -> None:
        for key in [key for key in self._buckets if self.get(key, now).tokens >= self._part]:
            del self._buckets[key]
        self._sweep_at = max(SWEEP_BUCKETS, 2 * len(self._buckets))
