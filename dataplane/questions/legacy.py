"""Asks legacy clients, which take a question as a request and answer it in a POST of its own."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from dataplane.background import spawn
from dataplane.calls.call import Call
from dataplane.calls.request_state import ANSWER_SECONDS
from dataplane.errors import INVALID_REQUEST, OVERLOADED, RpcError
from dataplane.protocol import jsonrpc
from dataplane.protocol.exchange import Params
from dataplane.protocol.jsonrpc import Message
from dataplane.protocol.notifications import CANCELLED
from dataplane.protocol.questions import fit_question
from dataplane.sessions.session import Session

# A client may never answer, and each question keeps a call open at its backend.
MAX_UNANSWERED = 100


class Unanswered:
    """Counts each caller's open questions."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, subject: str) -> None:
        if self._counts[subject] >= MAX_UNANSWERED:
            raise RpcError(OVERLOADED, f"The caller has {MAX_UNANSWERED} unanswered questions already")
        self._counts[subject] += 1

    def remove(self, subject: str) -> None:
        self._counts[subject] -= 1
        if not self._counts[subject]:
            del self._counts[subject]


class LegacyQuestions:
    """A question's id names this worker, so that its answer finds it even after the session has moved."""

    def __init__(self, worker: str) -> None:
        self._prefix = f"{worker}:"
        self.unanswered = Unanswered()
        self._numbers = itertools.count(1)
        self._waiting: dict[tuple[str, Any], asyncio.Future[Message]] = {}

    @staticmethod
    def asked_by(reply: Message) -> str:
        """The id of the worker that waits for this reply."""
        return reply.id.rpartition(":")[0] if isinstance(reply.id, str) else ""

    async def ask(self, call: Call, method: str, params: Params) -> Any:
        assert call.session and call.channel
        call.channel.streams = True
        return await self.put(call.session, call.channel.outlet.emit, method, params)

    async def put(
        self,
        session: Session,
        emit: Callable[[bytes], Awaitable[bool]],
        method: str,
        params: Params,
    ) -> Any:
        params = fit_question(method, params, session.client)
        session_id, subject = session.id, session.caller.subject
        self.unanswered.add(subject)
        question = f"{self._prefix}{next(self._numbers)}"
        answer = self._waiting[session_id, question] = asyncio.get_running_loop().create_future()
        try:
            if not await emit(jsonrpc.request(question, method, params)):
                raise RpcError(INVALID_REQUEST, "The client accepts no event stream, so it cannot be asked")
            async with asyncio.timeout(ANSWER_SECONDS):
                reply = await answer
        except TimeoutError:
            raise RpcError(INVALID_REQUEST, f"The client did not answer within {ANSWER_SECONDS} s") from None
        finally:
            del self._waiting[session_id, question]
            self.unanswered.remove(subject)
            if answer.cancelled():
                spawn(_withdraw(emit, question))
        if reply.error:
            raise reply.error.exception()
        return reply.result

    def answer(self, session_id: str, reply: Message) -> None:
        waiting = self._waiting.get((session_id, reply.id))
        if waiting and not waiting.done():
            waiting.set_result(reply)


async def _withdraw(emit: Callable[[bytes], Awaitable[bool]], question: str) -> None:
    await emit(jsonrpc.notification(CANCELLED, {"requestId": question}))
