"""The results that one worker holds, and the ids that name them."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec
import zstandard

from dataplane.calls.call import Call, Permit
from dataplane.errors import Refused
from dataplane.fairness.memory import Hold, Memory
from dataplane.peers import Peer
from dataplane.protocol.jsonrpc import Json
from dataplane.protocol.pieces import JsonReply
from dataplane.protocol.results import Result
from dataplane.routing.view import View
from toolway.secrets.sealing import BadSeal, open_token, seal_token

# Long enough for an agent's task. A result goes sooner if its caller's share of memory is full.
HOLD_SECONDS = 15 * 60
# Larger than any id. A longer text is refused without being opened.
MAX_ID_CHARACTERS = 1024


class ResultId(msgspec.Struct, array_like=True, frozen=True):
    """What an id holds. The id is sealed for one caller."""

    worker: Peer
    number: int
    # The call changed nothing. This must be known even once the result is gone.
    repeatable: bool

    def gone(self, why: str) -> Refused:
        advice = (
            "The call only read, so it is safe to repeat."
            if self.repeatable
            else "The call has run and may have changed something, so it is not safe to repeat."
        )
        return Refused(f"The result is no longer held: {why}. {advice}")


@dataclass(frozen=True, slots=True)
class Held:
    # The whole result. Unless it is a `JsonReply` it is compressed, since it mostly holds its data twice.
    packed: bytes | JsonReply
    # The text that offsets count in.
    text: bytes
    budget: int
    # Each decides again on one of the calls that the result came from.
    permits: tuple[Permit, ...]
    expires: float
    hold: Hold

    async def result(self) -> Result:
        if isinstance(self.packed, JsonReply):
            return Result(self.packed)
        return Result(await asyncio.to_thread(zstandard.decompress, self.packed))


class ResultStore:
    def __init__(self, me: Peer, memory: Memory, clock: Callable[[], float] = time.monotonic) -> None:
        self.me, self._memory, self._clock = me, memory, clock
        self._numbers = itertools.count(1)
        # Oldest first.
        self._held: dict[int, Held] = {}

    def new_id(self, view: View, *, repeatable: bool) -> tuple[int, str]:
        """The number under which a result can be `put`, and the id that will then name it."""
        number = next(self._numbers)
        return number, seal_token(view.config.keys, ResultId(self.me, number, repeatable), _purpose(view))

    async def put(self, call: Call, number: int, result: Json | JsonReply, text: bytes, budget: int) -> bool:
        """False if the caller's share of memory has no room for the result."""
        packed: bytes | JsonReply
        if isinstance(result, JsonReply):
            packed, parts = result, [result.text, result.value, text]
        else:
            packed = await asyncio.to_thread(zstandard.compress, memoryview(result), level=1)
            parts = [packed, text]
        size = sum({id(part): len(part) for part in parts}.values())
        # The permits keep the arguments, both encoded and decoded.
        arguments = len(call.request.body) + (call.script.argument_bytes if call.script else 0)
        hold = self._memory.hold(call.view.caller.subject, drop=partial(self._held.pop, number))
        if not hold.take(size + 2 * arguments):
            hold.release()
            return False
        self._held[number] = Held(packed, text, budget, call.permits, self._clock() + HOLD_SECONDS, hold)
        return True

    def get(self, view: View, result_id: ResultId) -> Held:
        self.drop_expired()
        held = self._held.get(result_id.number)
        if held is None:
            raise result_id.gone(
                f"it was kept for {HOLD_SECONDS // 60} minutes, or until its room was needed"
            )
        if not all(permit(view.rights).allowed for permit in held.permits):
            raise Refused("The caller may no longer use the tool that gave this result.")
        return held

    def drop_expired(self) -> None:
        now = self._clock()
        for number in [*itertools.takewhile(lambda number: self._held[number].expires <= now, self._held)]:
            self._held.pop(number).hold.release()


def open_id(view: View, text: str) -> ResultId:
    """Another caller's id answers as one that was never given out."""
    try:
        token = text[:MAX_ID_CHARACTERS].strip().encode(errors="replace")
        return open_token(view.config.keys, token, _purpose(view), ResultId)
    except BadSeal:
        raise Refused("No result has this id. Copy the whole id from the reply that gave it.") from None


def _purpose(view: View) -> bytes:
    return b"held result " + view.caller.subject.encode()
