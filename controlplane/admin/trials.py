"""Hands an admin's trial call to one worker, down a stream that the worker keeps open.

If that stream ends at another control plane, the trial and its result travel as sealed notes in the store.
A trial names its worker and is sent once, so it never runs twice.

A request about one user's personal tools or accounts takes the same way.
"""

import asyncio
import contextlib
import dataclasses
import random
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable

import anyio

from controlplane.admin.resources import find
from controlplane.api.auth import CLUSTER, EDGE, Method, RpcCall
from controlplane.api.roles import OWNER
from controlplane.cluster.edge.claims import check_id
from controlplane.cluster.membership import Cluster
from controlplane.errors import Denied, FailedPrecondition, TimedOut
from controlplane.signals import Signal
from controlplane.state.repository import Repository
from controlplane.store import Unavailable
from toolway.cluster.limits import MAX_TRIAL_BYTES, TRIAL_SECONDS
from toolway.cluster.members import Placement
from toolway.errors import UserError
from toolway.identity import Caller
from toolway.identity.verified import as_message
from toolway.secrets.sealing import BadSeal
from toolway.v1.backend_pb2 import Backend
from toolway.v1.status_pb2 import Member
from toolway.v1.trial_pb2 import Trial, TrialResult, TryCallRequest, UserAction, UserReply, UserRequest

# For the way to the worker and back. Without a receipt by then, nobody waits for the result.
TRAVEL_SECONDS = 10
# A worker that has just joined opens its stream a moment later. A trial waits this long for that.
OPENING_SECONDS = 5
# For a worker's reply about a user. It may wait for the backend's tool list, or for its provider.
REPLY_SECONDS = 15
_ABOUT_TOOLS = (UserAction.USER_ACTION_LIST_TOOLS, UserAction.USER_ACTION_SEARCHED_TOOLS)
TRIAL, RESULT = "trial", "trial-result"


class Trials:
    def __init__(self, config: Repository, cluster: Cluster) -> None:
        self._config, self._cluster = config, cluster
        # What waits to go down each stream that ends here, by worker.
        self._streams: dict[str, asyncio.Queue[Trial]] = {}
        # The trials that admins here wait for, by id: empty, a receipt, or the result.
        self._results: dict[str, TrialResult] = {}
        self._answered, self._opened = Signal(), Signal()
        self._listen(TRIAL, lambda data: self._hand_over(Trial.FromString(data)))
        self._listen(RESULT, lambda data: self._settle(TrialResult.FromString(data)))

    def methods(self) -> dict[str, Method]:
        return {"Take": Method(self._take, [CLUSTER, EDGE])}

    async def try_call(self, request: TryCallRequest, call: RpcCall) -> TrialResult:
        call.name = f"tools/{request.tool}"
        if not (request.subject or request.key):
            raise UserError("Say who calls: give a subject such as identity:NAME, or a key.")
        own = call.caller if request.subject == call.subject else None
        if request.subject and not own and call.role != OWNER:
            raise Denied("Only an owner may try a call as someone else. Give a key of your own.")
        if request.ByteSize() > MAX_TRIAL_BYTES:
            raise UserError(f"A trial call may have {MAX_TRIAL_BYTES:,} bytes. Send larger ones over MCP.")
        backend = find(await self._config.latest(), call.scope, "backends", request.tool.partition("__")[0])
        worker = random.choice(await self._workers_for(backend))
        if request.key and worker.edge:
            raise FailedPrecondition(
                "Only edge workers offer it, and no key is sent to one. Give a subject, or set `relay`."
            )
        call.details |= {"caller": request.subject[:200], "worker": worker.id}
        trial = Trial(call=request, caller=as_message(own) if own else None)
        result = await self._send(trial, worker, TRIAL_SECONDS + TRAVEL_SECONDS)
        if not result.outcome:
            raise TimedOut(f"The worker on {worker.host} gave no answer. The call may have run.")
        call.details |= {"caller": result.subject, "call_outcome": result.outcome}
        if result.policy not in call.scope:
            result.ClearField("policy")
        return result

    async def ask_about(self, backend: Backend, user: Caller, request: UserRequest) -> UserReply:
        return await self._ask(await self._worker_of(backend, user, request), [backend.name], user, request)

    async def ask_about_each(
        self, backends: Iterable[Backend], user: Caller, request: UserRequest
    ) -> list[UserReply]:
        """Asks each worker once. A backend for which none answers is in no reply's `backends`."""
        workers: dict[str, Member] = {}
        shares: defaultdict[str, list[str]] = defaultdict(list)

        async def assign(backend: Backend) -> None:
            with contextlib.suppress(FailedPrecondition):
                worker = await self._worker_of(backend, user, request)
                workers[worker.id] = worker
                shares[worker.id].append(backend.name)

        async def ask(worker: Member) -> UserReply:
            with contextlib.suppress(UserError):
                return await self._ask(worker, shares[worker.id], user, request)
            return UserReply()

        await asyncio.gather(*map(assign, backends))
        return await asyncio.gather(*map(ask, workers.values()))

    async def _ask(
        self, worker: Member, backends: list[str], user: Caller, request: UserRequest
    ) -> UserReply:
        if worker.edge:
            # No browser is signed in at an edge worker, so its links end with a code.
            user = dataclasses.replace(user, claims={}, sign_in="")
        trial = Trial(request=request, caller=as_message(user))
        trial.request.backends[:] = backends
        result = await self._send(trial, worker, REPLY_SECONDS)
        if not result.outcome:
            raise TimedOut(f"The worker on {worker.host} gave no answer.")
        if not result.HasField("reply"):
            raise FailedPrecondition(result.error)
        reply = result.reply
        about = {tool.backend for tool in reply.searched} | {account.backend for account in reply.accounts}
        if not about.union(reply.backends, reply.catalogs).issubset(backends):
            raise FailedPrecondition(f"The worker on {worker.host} answered for a backend of another.")
        return reply

    async def _send(self, trial: Trial, worker: Member, seconds: float) -> TrialResult:
        """The result has no outcome if the worker gave no answer in time."""
        trial.id, trial.worker = f"{worker.id}/{secrets.token_hex(8)}", worker.id
        self._results[trial.id] = TrialResult()
        try:
            if not self._hand_over(trial):
                await self._tell(TRIAL, trial)
            if await self._answered.until(lambda: self._results[trial.id].id, TRAVEL_SECONDS):
                await self._answered.until(lambda: self._results[trial.id].outcome, seconds)
            return self._results[trial.id]
        finally:
            del self._results[trial.id]

    async def _worker_of(self, backend: Backend, user: Caller, request: UserRequest) -> Member:
        """A user stays with one worker, which then has their catalogs at hand."""
        workers = await self._workers_for(backend, or_relaying=request.action in _ABOUT_TOOLS)
        return workers[hash(user.subject) % len(workers)]

    async def _workers_for(self, backend: Backend, *, or_relaying: bool = True) -> list[Member]:
        has = Placement.offers if or_relaying else Placement.serves
        members = self._cluster.members.values()
        able = [each for each in members if each.role == "worker" and has(Placement.of(each), backend)]
        # A relayed tool is tried where its callers reach it.
        able = [member for member in able if not member.edge] or able
        elsewhere = {member.id for members in self._cluster.others.values() for member in members}

        def nearest() -> list[Member]:
            here = [member for member in able if member.id in self._streams]
            return here or [member for member in able if member.id in elsewhere]

        if not (able and await self._opened.until(nearest, OPENING_SECONDS)):
            raise FailedPrecondition(f"No worker that serves {backend.name} is connected.")
        return nearest()

    async def _take(self, _: None, call: RpcCall) -> None:
        first = await call.context.read()
        if not isinstance(first, TrialResult):
            return
        check_id(first.worker, call.edge)
        waiting = self._streams[first.worker] = asyncio.Queue()
        self._opened.fire()

        async def send() -> None:
            while True:
                await call.context.write(await waiting.get())

        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(send)
                while isinstance(result := await call.context.read(), TrialResult):
                    if call.edge and not result.id.startswith(f"{first.worker}/"):
                        continue
                    if not self._settle(result):
                        # The admin who waits at another plane then learns that no answer came.
                        with contextlib.suppress(Unavailable):
                            await self._tell(RESULT, result)
                tasks.cancel_scope.cancel()
        finally:
            if self._streams.get(first.worker) is waiting:
                del self._streams[first.worker]

    def _hand_over(self, trial: Trial) -> bool:
        if stream := self._streams.get(trial.worker):
            stream.put_nowait(trial)
        return stream is not None

    def _settle(self, result: TrialResult) -> bool:
        if is_awaited := result.id in self._results:
            self._results[result.id] = result
            self._answered.fire()
        return is_awaited

    async def _tell(self, topic: str, message: Trial | TrialResult) -> None:
        sealed = self._config.state.ring.seal(message.SerializeToString(), topic.encode())
        if note := self._cluster.note(topic, sealed):
            await self._config.store.commit({}, note)

    def _listen(self, topic: str, receive: Callable[[bytes], object]) -> None:
        def listener(sealed: bytes) -> None:
            # Only in the instant of a key rotation.
            with contextlib.suppress(BadSeal):
                receive(self._config.state.ring.open(sealed, topic.encode()))

        self._cluster.listeners[topic] = listener
