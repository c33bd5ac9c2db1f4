"""Hands an admin's trial call to one worker, down a stream that the worker keeps open.

If that stream ends at another control plane, the trial and its result travel as sealed notes in the store.
A trial names its worker and is sent once, so it never runs twice.
"""

import asyncio
import contextlib
import random
import secrets
from collections.abc import Callable

import anyio

from controlplane.admin.resources import find
from controlplane.api.auth import CLUSTER, EDGE, Method, RpcCall
from controlplane.api.roles import OWNER, Scope
from controlplane.cluster.edge.claims import check_id
from controlplane.cluster.membership import Cluster
from controlplane.errors import Denied, FailedPrecondition, TimedOut
from controlplane.signals import Signal
from controlplane.state.repository import Repository
from controlplane.store import Unavailable
from toolway.cluster.limits import MAX_TRIAL_BYTES, TRIAL_SECONDS
from toolway.cluster.members import Placement
from toolway.errors import UserError
from toolway.secrets.sealing import BadSeal
from toolway.v1.status_pb2 import Member
from toolway.v1.trial_pb2 import Trial, TrialResult, TryCallRequest

# For the way to the worker and back. Without a receipt by then, nobody waits for the result.
TRAVEL_SECONDS = 10
TRIAL, RESULT = "trial", "trial-result"


class Trials:
    def __init__(self, config: Repository, cluster: Cluster) -> None:
        self._config, self._cluster = config, cluster
        # What waits to go down each stream that ends here, by worker.
        self._streams: dict[str, asyncio.Queue[Trial]] = {}
        # The trials that admins here wait for, by id: empty, a receipt, or the result.
        self._results: dict[str, TrialResult] = {}
        self._answered = Signal()
        self._listen(TRIAL, lambda data: self._hand_over(Trial.FromString(data)))
        self._listen(RESULT, lambda data: self._settle(TrialResult.FromString(data)))

    def methods(self) -> dict[str, Method]:
        return {"Take": Method(self._take, [CLUSTER, EDGE])}

    async def try_call(self, request: TryCallRequest, call: RpcCall) -> TrialResult:
        call.name = f"tools/{request.tool}"
        if not (request.subject or request.key):
            raise UserError("Say who calls: give a subject such as identity:NAME, or a key.")
        # A subject alone has the same groups as its bearer only where it is an identity.
        is_own = request.subject == call.subject and request.subject.startswith("identity:")
        if request.subject and not is_own and call.role != OWNER:
            raise Denied("Only an owner may try a call as someone else. Give a key of your own.")
        if request.ByteSize() > MAX_TRIAL_BYTES:
            raise UserError(f"A trial call may have {MAX_TRIAL_BYTES:,} bytes. Send larger ones over MCP.")
        worker = await self._worker_for(request.tool, call.scope)
        if request.key and worker.edge:
            raise FailedPrecondition(
                "Only edge workers offer it, and no key is sent to one. Give a subject, or set `relay`."
            )
        trial = Trial(id=f"{worker.id}/{secrets.token_hex(8)}", worker=worker.id, call=request)
        call.details |= {"caller": request.subject[:200], "worker": worker.id}
        self._results[trial.id] = TrialResult()
        try:
            if not self._hand_over(trial):
                await self._tell(TRIAL, trial)
            if await self._answered.until(lambda: self._results[trial.id].id, TRAVEL_SECONDS):
                await self._answered.until(
                    lambda: self._results[trial.id].outcome, TRIAL_SECONDS + TRAVEL_SECONDS
                )
        finally:
            result = self._results.pop(trial.id)
        if not result.outcome:
            raise TimedOut(f"The worker on {worker.host} gave no answer. The call may have run.")
        call.details |= {"caller": result.subject, "call_outcome": result.outcome}
        if result.policy not in call.scope:
            result.ClearField("policy")
        return result

    async def _worker_for(self, tool: str, scope: Scope) -> Member:
        backend = find(await self._config.latest(), scope, "backends", tool.partition("__")[0])
        able = [
            member
            for member in self._cluster.members.values()
            if member.role == "worker" and Placement.of(member).offers(backend)
        ]
        # A relayed tool is tried where its callers reach it.
        able = [member for member in able if not member.edge] or able
        elsewhere = {member.id for members in self._cluster.others.values() for member in members}
        for reached in (self._streams, elsewhere):
            if near := [member for member in able if member.id in reached]:
                return random.choice(near)
        raise FailedPrecondition(f"No worker that serves {backend.name} is connected.")

    async def _take(self, _: None, call: RpcCall) -> None:
        first = await call.context.read()
        if not isinstance(first, TrialResult):
            return
        check_id(first.worker, call.edge)
        waiting = self._streams[first.worker] = asyncio.Queue()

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
