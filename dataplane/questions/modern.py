"""Asks modern clients on behalf of backends that wait for an answer.

A modern client takes a question only as the end of its request. So the call is parked: the client
gets `input_required` while the call's task goes on waiting. The retry hands that task the answers
and its own response to write to. The backend sees one call throughout.
"""

import asyncio
import itertools
from collections import deque
from typing import Any

from msgspec import Raw

from dataplane.calls.call import Call
from dataplane.errors import BACKEND_FAILED, INVALID_PARAMS, RpcError
from dataplane.protocol.exchange import Params
from dataplane.protocol.jsonrpc import read, success
from dataplane.protocol.questions import fit_question, input_required
from dataplane.questions.legacy import ANSWER_SECONDS, Unanswered
from dataplane.questions.state import RequestState, seal_state
from dataplane.sessions.ticket import Owner

# Progress and log messages that wait for the retry. Past this the oldest are dropped.
MAX_HELD_MESSAGES = 100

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
        self.held: deque[tuple[str, Params]] = deque(maxlen=MAX_HELD_MESSAGES)
        # Set while the call has a response to write to.
        self.attached = asyncio.Event()
        # Resolved when the call is done with the response of the current retry.
        self.released: asyncio.Future[None] | None = None
        self.timer: asyncio.TimerHandle | None = None

    def hold(self, method: str, params: Params) -> None:
        self.held.append((method, params))

    def release(self) -> None:
        if self.released and not self.released.done():
            self.released.set_result(None)


class ModernQuestions:
    def __init__(self, worker: Owner, unanswered: Unanswered) -> None:
        self._worker = worker
        self._numbers = itertools.count(1)
        self._parked: dict[int, Parked] = {}
        self._unanswered = unanswered

    async def ask(self, call: Call, method: str, params: Params) -> Any:
        params = fit_question(method, params, call.client)
        parked = call.parked or self._park(call)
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
        self._unanswered.add(call.caller.subject)
        parked = call.parked = Parked(next(self._numbers), call)
        self._parked[parked.number] = parked
        return parked

    async def _interrupt(self, parked: Parked) -> None:
        """End the current response, if there is one, with the open questions."""
        call = parked.call
        outlet, call.outlet = call.outlet, None
        if outlet is None:
            return
        parked.attached.clear()
        parked.timer = asyncio.get_running_loop().call_later(ANSWER_SECONDS, call.stop)
        state = RequestState(worker=self._worker, parked=parked.number, round=parked.round)
        released = parked.released
        try:
            await outlet.finish(success(call.id, input_required(parked.questions, seal_state(call, state))))
        finally:
            if released and not released.done():
                released.set_result(None)

    async def resume(self, retry: Call, state: RequestState) -> None:
        """Lend the retry's response to the parked call, until that call has ended it."""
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
        call.id, call.progress_token, call.log_level = retry.id, retry.progress_token, retry.log_level
        try:
            while parked.held:
                await retry.notify(*parked.held.popleft())
            call.outlet, retry.outlet = retry.outlet, None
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

    def forget(self, parked: Parked) -> None:
        del self._parked[parked.number]
        self._unanswered.remove(parked.call.caller.subject)
        if parked.timer:
            parked.timer.cancel()
        for answer in parked.answers.values():
            if not answer.done():
                answer.set_exception(LOST)
        parked.release()
