"""Asks modern clients on behalf of backends that wait for an answer.

A modern client takes a question only as the end of its request. So the call is parked: the client
gets `input_required` while the call's task goes on waiting. The retry hands that task the answers
and its own response to write to. The backend sees one call throughout.
"""

import asyncio
import itertools
from typing import Any

from msgspec import Raw

from dataplane.calls.call import Call
from dataplane.calls.request_state import ANSWER_SECONDS, RequestState
from dataplane.errors import BACKEND_FAILED, INVALID_PARAMS, RpcError
from dataplane.peers import Elsewhere, Peer
from dataplane.protocol.exchange import Params
from dataplane.protocol.jsonrpc import read, success
from dataplane.protocol.questions import fit_question, input_required
from dataplane.questions.legacy import Unanswered

LOST = RpcError(
    BACKEND_FAILED,
    "The call that asked is no longer waiting: it was answered already, timed out or lost its worker. "
    "It was not run again.",
)


class Parked:
    def __init__(self, number: int, call: Call) -> None:
        self.number, self.call = number, call
        self.round = 0
        self.keys = map(str, itertools.count(1))
        self.questions: dict[str, tuple[str, Params]] = {}
        self.answers: dict[str, asyncio.Future[Any]] = {}
        # Set while the call has a response to write to.
        self.attached = asyncio.Event()
        # Resolved when the call is done with the response of the current retry.
        self.released: asyncio.Future[None] | None = None
        self.timer: asyncio.TimerHandle | None = None

    def release(self) -> None:
        if self.released and not self.released.done():
            self.released.set_result(None)


class ModernQuestions:
    def __init__(self, worker: Peer, unanswered: Unanswered) -> None:
        self._worker = worker
        self._numbers = itertools.count(1)
        self._parked: dict[int, Parked] = {}
        self._by_call: dict[Call, Parked] = {}
        self._unanswered = unanswered

    async def ask(self, call: Call, method: str, params: Params) -> Any:
        params = fit_question(method, params, call.client)
        parked = self._by_call.get(call) or self._park(call)
        key = next(parked.keys)
        parked.questions[key] = method, params
        answer = parked.answers[key] = asyncio.get_running_loop().create_future()
        try:
            await self._interrupt(parked)
            return await answer
        finally:
            parked.questions.pop(key, None)
            del parked.answers[key]

    def _park(self, call: Call) -> Parked:
        if call.task is None:
            raise LOST
        self._unanswered.add(call.view.caller.subject)
        parked = self._by_call[call] = Parked(next(self._numbers), call)
        self._parked[parked.number] = parked
        return parked

    async def _interrupt(self, parked: Parked) -> None:
        """End the current response, if there is one, with the open questions."""
        call = parked.call
        if (channel := call.park()) is None:
            return
        parked.attached.clear()
        parked.timer = asyncio.get_running_loop().call_later(ANSWER_SECONDS, call.stop)
        state = RequestState(worker=self._worker, parked=parked.number, round=parked.round)
        released = parked.released
        try:
            await channel.outlet.finish(
                success(channel.id, input_required(parked.questions, call.seal(state)))
            )
        finally:
            if released and not released.done():
                released.set_result(None)

    async def resume(self, retry: Call, state: RequestState) -> None:
        """Lend the retry's response to the parked call, until that call has ended it."""
        if state.worker and state.worker != self._worker:
            raise LOST if state.worker.id in retry.request.avoid else Elsewhere(state.worker)
        parked = self._parked.get(state.parked)
        if parked is None or parked.round != state.round:
            raise LOST
        answers = read(retry.params.get("inputResponses"), dict[str, Raw] | None, "inputResponses") or {}
        if any(memoryview(answer)[0] != ord("{") for answer in answers.values()):
            raise RpcError(INVALID_PARAMS, "Each of inputResponses must be an object")
        assert parked.timer
        parked.timer.cancel()
        parked.round += 1
        released = parked.released = asyncio.get_running_loop().create_future()
        call = parked.call
        try:
            await call.resume(retry)
            parked.attached.set()
            for key in answers.keys() & parked.questions.keys():
                del parked.questions[key]
                if not parked.answers[key].done():
                    parked.answers[key].set_result(answers[key])
            if parked.questions:
                await self._interrupt(parked)
            await released
        except asyncio.CancelledError:
            call.stop()
            raise

    async def wait_for_retry(self, call: Call) -> None:
        """A call that ends while it is parked needs the channel of a retry to reply on."""
        await self._by_call[call].attached.wait()

    def forget(self, call: Call) -> None:
        parked = self._by_call.pop(call)
        del self._parked[parked.number]
        self._unanswered.remove(call.view.caller.subject)
        if parked.timer:
            parked.timer.cancel()
        for answer in parked.answers.values():
            if not answer.done():
                answer.set_exception(LOST)
        parked.release()
