"""Carries the questions of a 2025-11-25 task to a client of the tasks extension.

Such a backend asks only while a `tasks/result` request is open, but such a client only polls. So the worker
that owns the backend session keeps that request open. It shows the questions in each poll, and hands the
backend the answers of `tasks/update`.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from msgspec import Raw

from dataplane.backends.mcp.connections.pending import OwnExchange
from dataplane.background import spawn
from dataplane.calls.call import Call
from dataplane.calls.request_state import ANSWER_SECONDS
from dataplane.errors import BACKEND_FAULTS
from dataplane.protocol.exchange import Exchange, Params
from dataplane.protocol.questions import fit_question
from dataplane.protocol.tasks import related_to
from dataplane.questions.legacy import Unanswered

# The poll that opens the request waits this long for the first question, which spares the client a poll.
FIRST_QUESTION_SECONDS = 1


class _OpenRequest(OwnExchange):
    """One `tasks/result` at a backend, and the questions that have come on it."""

    running: asyncio.Task[None]

    def __init__(self, call: Call) -> None:
        super().__init__(call.view.caller, call.client)
        self.questions: dict[str, Params] = {}
        self.answers: dict[str, asyncio.Future[Raw]] = {}
        self.asked = asyncio.Event()

    async def ask(self, method: str, params: Params) -> Any:
        # A key must not come twice in a task's life, whichever workers its requests reach.
        key = secrets.token_hex(8)
        params = fit_question(method, related_to(params, None), self.client)
        self.questions[key] = {"method": method, "params": params}
        answer = self.answers[key] = asyncio.get_running_loop().create_future()
        self.asked.set()
        try:
            return await answer
        finally:
            self.questions.pop(key, None)
            del self.answers[key]

    def give_way(self) -> None:
        if not self.answers:
            self.running.cancel()


class TaskQuestions:
    """Tasks go by the sealed ids that their clients know."""

    def __init__(self, unanswered: Unanswered) -> None:
        self._unanswered = unanswered
        self._open: dict[str, _OpenRequest] = {}

    async def of(
        self, call: Call, task_id: str, wait_for_result: Callable[[Exchange], Awaitable[Raw]]
    ) -> Mapping[str, Params]:
        """The unanswered questions of a task that needs input."""
        request = self._open.get(task_id)
        if request is None:
            subject = call.view.caller.subject
            self._unanswered.add(subject)
            request = self._open[task_id] = _OpenRequest(call)
            request.running = spawn(_keep_open(wait_for_result(request)))
            request.running.add_done_callback(lambda _: self._forget(task_id, subject))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(request.asked.wait(), FIRST_QUESTION_SECONDS)
        return request.questions

    def answer(self, task_id: str, answers: Mapping[str, Raw]) -> None:
        """An answer to a question that is not open is ignored, as the specification asks."""
        if request := self._open.get(task_id):
            for key in answers.keys() & request.questions.keys():
                del request.questions[key]
                if not request.answers[key].done():
                    request.answers[key].set_result(answers[key])

    def close(self, task_id: str) -> None:
        """The task needs no input now."""
        if request := self._open.get(task_id):
            request.give_way()

    def _forget(self, task_id: str, subject: str) -> None:
        del self._open[task_id]
        self._unanswered.remove(subject)


async def _keep_open(request: Awaitable[Raw]) -> None:
    """The result is read again once the client polls, and so is any failure."""
    with contextlib.suppress(TimeoutError, *BACKEND_FAULTS):
        await asyncio.wait_for(request, ANSWER_SECONDS)
