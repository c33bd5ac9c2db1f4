"""A task that runs at an MCP backend, with one interface for both forms (see `protocol/tasks.py`).

A client that takes tasks is handed the task, and each of its requests becomes one of the methods here. For
any other client the gateway calls `follow`, which polls, reports progress and carries the task's questions.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable
from typing import Any

import msgspec
from msgspec import Raw

from dataplane.backends.mcp.connections.base import best_effort
from dataplane.backends.mcp.handle import SessionHandle
from dataplane.backends.transport.deadline import Deadline
from dataplane.background import spawn
from dataplane.calls.exchange import CallExchange
from dataplane.errors import BACKEND_FAILED, BACKEND_FAULTS, BackendError, Overloaded, Refused, RpcError
from dataplane.pipeline.invocation import Invocation
from dataplane.protocol.exchange import Exchange, Params
from dataplane.protocol.notifications import PROGRESS
from dataplane.protocol.profile import TASKS, with_extension
from dataplane.protocol.results import Result
from dataplane.protocol.tasks import TaskState, related_to, result_related_to, state_of

# The pause between polls doubles from this to the backend's own interval, so that a short task ends soon.
FIRST_POLL_SECONDS = 0.1
# The interval of a backend that names none.
DEFAULT_POLL_SECONDS = 1
# Each poll reports progress, which must come well within the minute that clients wait for it.
MAX_POLL_SECONDS = 15
# A call that ends waits this long for its task's cancellation, since the backend session may end with it.
CANCEL_SECONDS = 2


class _TaskExchange(CallExchange):
    """A question names its task by the id that the client knows, or not at all."""

    known_as: str | None = None

    async def ask(self, method: str, params: Params) -> Any:
        return await super().ask(method, related_to(params, self.known_as))


class BackendTask:
    """`known_as` is the task's id for a client that was handed it."""

    def __init__(
        self,
        exchange: CallExchange,
        handle: SessionHandle,
        task_id: str,
        replica: str,
        *,
        modern: bool,
        known_as: str | None = None,
    ) -> None:
        self.id, self.modern, self.replica, self.handle = task_id, modern, replica, handle
        self._exchange = _TaskExchange(**msgspec.structs.asdict(exchange), known_as=known_as)
        self._exchange.client = with_extension(exchange.client, TASKS)
        self._exchange.wants_progress = False
        self._upstream = exchange.mount.upstream
        self._is_over = False

    async def state(self, deadline: Deadline | None = None) -> TaskState:
        state = state_of(await self._request("tasks/get", {}, deadline))
        self._is_over = state.is_over
        return state

    async def answer(self, responses: Any, deadline: Deadline | None = None) -> None:
        """Only the extension takes answers this way."""
        await self._request("tasks/update", {"inputResponses": responses}, deadline)

    async def cancel(self) -> None:
        await self._request("tasks/cancel", {})

    async def _request(self, method: str, params: Params, deadline: Deadline | None = None) -> Raw:
        slots, subject = self._upstream.concurrency, self._exchange.caller.subject
        await slots.acquire(subject)
        try:
            return await self._send(method, params, self._exchange, deadline)
        finally:
            slots.release(subject)

    async def _send(self, method: str, params: Params, exchange: Exchange, deadline: Deadline | None) -> Raw:
        reply = await self.handle.session.request(
            method, {"taskId": self.id} | params, exchange, replica=self.replica, deadline=deadline
        )
        return reply.result

    async def wait_for_result(self, exchange: Exchange) -> Raw:
        """The `tasks/result` of 2025-11-25. It takes no slot, since it lasts as long as the task runs."""
        return await self._send("tasks/result", {}, exchange, None)

    async def outcome(self, state: TaskState) -> Result:
        """The result of a task that is over. It raises the error of one that failed."""
        if state.status == "cancelled":
            raise BackendError("The task was cancelled", sent=True)
        if not self.modern:
            return self._result(await self.wait_for_result(self._exchange))
        if state.error:
            raise state.error.exception()
        if bytes(state.result)[:1] != b"{":
            raise RpcError(BACKEND_FAILED, f"The task has {state.status} without a result")
        return self._result(state.result)

    def _result(self, json: Raw) -> Result:
        rename = self._exchange.call.view.renamer(self._exchange.mount)
        return Result(json if self.modern else result_related_to(json, None), None, rename)

    async def follow(self, state: TaskState, deadline: Deadline, *, cancel_if_left: bool) -> Result:
        """Wait for the task's result. `timeout` bounds each silence, and `max_timeout` the whole wait."""
        try:
            return await self._follow(state, deadline)
        except BaseException as failure:
            if cancel_if_left and not self._is_over:
                await asyncio.wait([spawn(best_effort(self.cancel()))], timeout=CANCEL_SECONDS)
            if isinstance(failure, Refused | Overloaded | BackendError):
                raise _lost(failure) from None
            raise

    async def _follow(self, state: TaskState, deadline: Deadline) -> Result:
        clock, pause = self._upstream.outbound.clock, FIRST_POLL_SECONDS
        answered: set[str] = set()
        waiting: asyncio.Task[Raw] | None = None
        polls = itertools.count(1)
        try:
            while True:
                if state.is_over and waiting is None:
                    # The reply that creates a task need not hold its result, though the task is over.
                    return await self.outcome(state if self._is_over else await self._poll(deadline))
                await self._report(next(polls), state)
                if self.modern:
                    await self._put_questions(state, answered, deadline)
                elif state.status == "input_required" and waiting is None:
                    waiting = asyncio.create_task(self.wait_for_result(self._exchange))
                interval = state.interval_ms / 1000 if state.interval_ms else DEFAULT_POLL_SECONDS
                pause = min(pause, max(interval, FIRST_POLL_SECONDS), MAX_POLL_SECONDS)
                if waiting is None:
                    await clock.sleep(pause)
                else:
                    with contextlib.suppress(TimeoutError):
                        async with clock.timeout(pause):
                            await asyncio.wait([waiting])
                    if waiting.done():
                        return self._result(waiting.result())
                state, pause = await self._poll(deadline), 2 * pause
        finally:
            if waiting:
                waiting.cancel()

    async def _report(self, polls: int, state: TaskState) -> None:
        if channel := self._exchange.call.channel:
            # A stream gets keep-alives, without which a balancer would cut a long wait.
            channel.streams = True
        await self._exchange.notify(
            PROGRESS, {"progress": polls, "message": state.status_message or "The task is running"}
        )

    async def _put_questions(self, state: TaskState, answered: set[str], deadline: Deadline) -> None:
        """A backend may go on listing a question for a while after its answer."""
        for key, question in (state.input_requests or {}).items():
            if key not in answered:
                with deadline, deadline.paused():
                    answer = await self._exchange.ask(question.method, question.params or {})
                answered.add(key)
                await self.answer({key: answer}, deadline)

    async def _poll(self, deadline: Deadline) -> TaskState:
        """A task may outlast a restart of its backend, so polls may fail for as long as `timeout`."""
        outbound = self._upstream.outbound
        last_try = outbound.clock.now() + outbound.timeouts.silence
        while True:
            try:
                return await self.state(deadline)
            except BACKEND_FAULTS as fault:
                may_pass = isinstance(fault, BackendError | Overloaded)
                if not may_pass or deadline.is_over or outbound.clock.now() >= last_try:
                    raise _lost(fault) from None
            await outbound.clock.sleep(DEFAULT_POLL_SECONDS)


def _lost(fault: Exception) -> BackendError:
    """Whatever became of a later request, the tool itself has started."""
    if isinstance(fault, BackendError):
        return BackendError(str(fault), sent=True, kind=fault.kind)
    cause = "The backend no longer reports on" if isinstance(fault, RpcError) else "The gateway cannot reach"
    return BackendError(f"{cause} the call's task:\n{fault}", sent=True)


class TaskStarted(Exception):
    """A tool call has become a task. If its client takes tasks, this ends the call's pipeline."""

    # Set once it is to reach the client.
    invocation: Invocation
    # For the task's result, from the steps that the call has passed.
    notes: tuple[str, ...] = ()

    def __init__(self, task: BackendTask, state: TaskState, deadline: Deadline) -> None:
        super().__init__()
        self.task, self.state, self.deadline = task, state, deadline

    def follow(self) -> Awaitable[Result]:
        """Wait for the task in the client's place."""
        return self.task.follow(self.state, self.deadline, cancel_if_left=True)
