"""The requests in flight to one backend session, and which of them an incoming message concerns."""

import asyncio
import enum
import itertools
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import UNSET

from dataplane.backends.transport.deadline import Deadline
from dataplane.background import spawn
from dataplane.fairness.memory import Hold
from dataplane.protocol.exchange import ClientProfile, Exchange, Params
from dataplane.protocol.jsonrpc import Message, read
from dataplane.protocol.methods import ASKING
from dataplane.protocol.notifications import ACKNOWLEDGED, CANCELLED, LOG, PROGRESS, Backlog, is_loud_enough
from dataplane.protocol.questions import answer_for_nobody
from dataplane.protocol.revisions import SUBSCRIPTION_KEY
from toolway.identity import Caller

# What a slow client may fall behind on a channel that other calls share. Past it the oldest progress
# and log messages are dropped, so the channel never waits.
MAX_BACKLOG = 1024

# Request ids are integers, as those of the official clients are, and fit the 32 bits that some servers read.
# They start at random, because another worker may take a session over while requests of this one still run
# in it. They start high, so that none is mistaken for an id of the server's own.
_LOWEST_ID, _ID_LIMIT = 2**20, 2**31
_ids = itertools.chain(
    range(_LOWEST_ID + secrets.randbelow(_ID_LIMIT // 2), _ID_LIMIT),
    itertools.chain.from_iterable(itertools.repeat(range(_LOWEST_ID, _ID_LIMIT))),
)


def own_id(given: Any) -> Any:
    """Some servers give an id back as a string, which the official clients accept."""
    return int(given) if type(given) is str and given.isdecimal() and len(given) <= 10 else given


class OwnExchange:
    """Stands for the caller in a request that the gateway makes by itself."""

    wants_progress = False
    log_level: str | None = None
    headers: Mapping[str, str] = {}
    memory: Hold | None = None

    def __init__(self, caller: Caller | None, client: ClientProfile) -> None:
        # None stands for discovery, and only reaches the credential source, which takes it.
        self.caller: Any = caller
        self.client = client
        self.notified = asyncio.Event()

    async def notify(self, method: str, params: Params) -> None:
        self.notified.set()

    async def ask(self, method: str, params: Params) -> Any:
        return answer_for_nobody(method)

    def give_way(self) -> None:
        """It waits for no client."""


class PendingRequest:
    __slots__ = ("_backlog", "deadline", "exchange", "id", "method", "questions", "relay", "reply")

    def __init__(self, method: str, exchange: Exchange, deadline: Deadline | None = None) -> None:
        self.id = next(_ids)
        self.method, self.exchange, self.deadline = method, exchange, deadline
        # Set where the reply comes on a channel that the calling task does not read itself.
        self.reply: asyncio.Future[Message] | None = None
        # For each open question that may be this call's, what to call when the call ends.
        self.questions: tuple[Callable[[], None], ...] = ()
        self.relay: asyncio.Task[None] | None = None

    def fail(self, error: Exception) -> None:
        """End the wait for a reply on a channel that other calls share."""
        if self.reply and not self.reply.done():
            self.reply.set_exception(error)

    def tell(self, method: str, params: Params) -> None:
        """Pass a notification to the caller, in order and without waiting. `relay` ends when all are out."""
        if self.relay is None or self.relay.done():
            self._backlog = Backlog(MAX_BACKLOG)
            self.relay = spawn(self._relay())
        self._backlog.add(method, params)

    async def _relay(self) -> None:
        while self._backlog:
            await self.exchange.notify(*self._backlog.take())


class Kind(enum.Enum):
    REPLY = enum.auto()
    # A reply without an id, on a channel that calls share.
    NAMELESS = enum.auto()
    PING = enum.auto()
    QUESTION = enum.auto()
    # The backend takes back a question, or ends a listen request.
    CANCEL = enum.auto()
    PROGRESS = enum.auto()
    NOTICE = enum.auto()
    NOTHING = enum.auto()


def sort(
    message: Message, calls: Mapping[Any, PendingRequest], carrier: PendingRequest | None
) -> tuple[Kind, PendingRequest | None, Params]:
    """What a message is, the call that it concerns, and its params in the inner form.

    `carrier` is the call on whose own response it came. Without a call, a question or notice is
    for the session's listener. Raises RpcError for params of the wrong shape.
    """
    method = message.method
    if not method:
        if message.id in (None, UNSET):
            return (Kind.REPLY if carrier else Kind.NAMELESS), carrier, {}
        call = calls.get(own_id(message.id))
        return (Kind.REPLY if call else Kind.NOTHING), call, {}
    params: Params = dict(message.params or ())
    if message.id not in (None, UNSET):
        if method == "ping":
            return Kind.PING, None, params
        return (
            Kind.QUESTION,
            carrier if carrier and carrier.method in ASKING else likely_cause(calls),
            params,
        )
    if method == PROGRESS:
        call = calls.get(own_id(read(params.pop("progressToken", None), str | int | float | None)))
        return (Kind.PROGRESS if call else Kind.NOTHING), call, params
    if method == CANCELLED:
        return Kind.CANCEL, calls.get(read(params.get("requestId"), str | int | None)), params
    if method == LOG:
        call = carrier or (next(iter(calls.values())) if len(calls) == 1 else None)
        if call is None or call.method not in ASKING:
            return Kind.NOTICE, None, params
        wanted = is_loud_enough(params, call.exchange.log_level)
        return (Kind.NOTICE if wanted else Kind.NOTHING), call, params
    meta = read(params.pop("_meta", None), dict[str, Any] | None) or {}
    subscription = read(meta.pop(SUBSCRIPTION_KEY, None), str | int | None)
    if method == ACKNOWLEDGED:
        call = carrier or calls.get(subscription)
        return (Kind.NOTICE if call else Kind.NOTHING), call, params
    return Kind.NOTICE, None, params | {"_meta": meta} if meta else params


def likely_cause(calls: Mapping[Any, PendingRequest]) -> PendingRequest | None:
    """The newest call that may ask; but none where such calls are of different callers."""
    asking = [call for call in calls.values() if call.method in ASKING]
    if len({call.exchange.caller.subject for call in asking}) != 1:
        return None
    return asking[-1]
