"""Hands tasks to the clients that take them, and serves those clients' requests about them.

The client's form of a task need not be its backend's (see `protocol/tasks.py`). The task stays at the
backend, and its sealed id says where, so any worker can serve each request. A result passes the pipeline's
result steps whenever it is read.
"""

from collections.abc import Awaitable
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Raw

from dataplane.backends.mount import Mount
from dataplane.backends.transport.deadline import Deadline
from dataplane.builtins.held_reader import HeldReader
from dataplane.calls.call import Call
from dataplane.calls.exchange import exchange_with
from dataplane.calls.failures import explain_failure, record_missing_tool
from dataplane.calls.record import Outcome
from dataplane.calls.task_id import (
    MAX_ID_CHARACTERS,
    FinishedTask,
    RunningTask,
    open_task,
    seal_task,
    unknown_task,
)
from dataplane.errors import (
    INVALID_PARAMS,
    MISSING_CAPABILITY,
    BackendError,
    Refused,
    RpcError,
)
from dataplane.guards.inspection import Blocked, Withheld
from dataplane.guards.rule import ARGUMENTS, RESULTS
from dataplane.held.store import HOLD_SECONDS, ResultStore
from dataplane.http.asgi import HttpError
from dataplane.methods.tools import Tools
from dataplane.peers import Elsewhere
from dataplane.peers.frames import ReadHeld
from dataplane.pipeline.admission import LacksScope, admit
from dataplane.pipeline.invocation import Invocation
from dataplane.pipeline.isolation import Isolation, release
from dataplane.pipeline.runner import Pipeline
from dataplane.pipeline.tasks import BackendTask, TaskStarted
from dataplane.protocol.envelope import text_param
from dataplane.protocol.exchange import Params
from dataplane.protocol.jsonrpc import encode, read
from dataplane.protocol.notes import with_notes
from dataplane.protocol.profile import TASKS, declares
from dataplane.protocol.results import EMPTY, Result, fit, shape_of, text_result
from dataplane.protocol.tasks import TaskState, creation, described, result_related_to, takes_task
from dataplane.questions.tasks import TaskQuestions
from dataplane.routing.user_catalogs import load_user_catalogs
from toolway.catalog import Tool
from toolway.policy import Decision, Rights
from toolway.policy.patterns import Target

T = TypeVar("T")


class _Found(NamedTuple):
    """A backend's task that the caller may still read."""

    id: str
    task: BackendTask
    invocation: Invocation
    notes: tuple[str, ...] = ()


class Tasks:
    def __init__(
        self,
        tools: Tools,
        pipeline: Pipeline,
        isolation: Isolation,
        questions: TaskQuestions,
        store: ResultStore,
        held: HeldReader,
    ) -> None:
        self._tools, self._pipeline, self._isolation = tools, pipeline, isolation
        self._questions, self._store, self._held = questions, store, held

    def call_tool(self, call: Call) -> Awaitable[Result]:
        return self._start(call) if takes_task(call.client, call.params) else self._tools.call_tool(call)

    async def _start(self, call: Call) -> Result:
        try:
            try:
                result = await self._tools.call_tool(call)
            except TaskStarted as started:
                task_id = seal_task(call.view, _running(started))
                if len(task_id) <= MAX_ID_CHARACTERS:
                    return Result(creation(started.state, task_id, modern=call.modern))
                result = await self._finished(started.invocation, started.follow(), started.notes)
        except Exception as cause:
            if call.modern or isinstance(cause, RpcError | LacksScope | Elsewhere | HttpError):
                raise
            result = _failure(call, cause)
        return result if call.modern else await self._as_finished_task(call, result)

    async def _as_finished_task(self, call: Call, result: Result) -> Result:
        """A client of 2025-11-25 that asked for a task takes nothing else, so the result is held for it."""
        json, (number, held_id) = _fitted(call, result), self._store.new_id(call.view, repeatable=False)
        may_read = call.view.rights.may_use_built_in("read_result")
        if not (may_read and await self._store.put(call, number, json, b"", 0)):
            return result
        finished = FinishedTask(held_id, datetime.now(UTC).isoformat(timespec="milliseconds"))
        return Result(creation(_state_of_finished(finished), seal_task(call.view, finished), modern=False))

    async def get(self, call: Call) -> Result:
        found = await self._find(call)
        if isinstance(found, FinishedTask):
            task_id = text_param(call.params, "taskId")
            return Result(encode(described(_state_of_finished(found), task_id, modern=call.modern)))
        state = await _with_guarded_errors(call, found.task.state())
        if state.status_message:
            state.status_message = await _inspected_message(call, state.status_message)
        fields = described(state, found.id, modern=call.modern)
        if call.modern:
            fields |= await self._details(call, found, state)
        return Result(encode(fields))

    async def _details(self, call: Call, found: _Found, state: TaskState) -> dict[str, Any]:
        """What the extension adds to a task's status."""
        if state.status == "input_required":
            asked: Any = state.input_requests
            if not found.task.modern:
                asked = await self._questions.of(call, found.id, found.task.wait_for_result)
            if not asked:
                return {"status": "working"}
            return {"inputRequests": await _inspected(call, RESULTS, "question", dict(asked))}
        self._questions.close(found.id)
        if state.status in ("working", "cancelled"):
            return {}
        try:
            result = await self._finished(found.invocation, found.task.outcome(state), found.notes)
        except RpcError as error:
            explain_failure(call.record, error)
            data = {} if error.data is None else {"data": error.data}
            return {"status": "failed", "error": {"code": error.code, "message": error.message} | data}
        except (Refused, Withheld) as refusal:
            result = _failure(call, refusal)
        return {"status": "completed", "result": Raw(_fitted(call, result))}

    async def result(self, call: Call) -> Result:
        found = await self._find(call)
        if isinstance(found, FinishedTask):
            result = await self._held.read(call.view, ReadHeld(found.held_id, whole=True))
        else:
            deadline = Deadline(
                call.view.config.mounts[found.invocation.tool.backend].upstream.outbound.timeouts
            )
            state = await _with_guarded_errors(call, found.task.state())
            try:
                followed = found.task.follow(state, deadline, cancel_if_left=False)
                result = await self._finished(found.invocation, followed, found.notes)
            except (Refused, Withheld) as refusal:
                result = _failure(call, refusal)
        return result.replaced(result_related_to(result.json, text_param(call.params, "taskId")))

    async def update(self, call: Call) -> Result:
        found = await self._find(call)
        answers = read(call.params.get("inputResponses"), dict[str, dict[str, Raw]], "inputResponses")
        if isinstance(found, FinishedTask):
            return EMPTY
        answers = {key: await _inspected(call, ARGUMENTS, "answer", one) for key, one in answers.items()}
        if found.task.modern:
            await _with_guarded_errors(call, found.task.answer(answers))
        else:
            self._questions.answer(found.id, {key: Raw(encode(answer)) for key, answer in answers.items()})
        return EMPTY

    async def cancel(self, call: Call) -> Result:
        """The extension only acknowledges. 2025-11-25 gives the task, and refuses one that is over."""
        found = await self._find(call)
        state = await _with_guarded_errors(call, found.task.state()) if isinstance(found, _Found) else None
        if isinstance(found, _Found) and state and not state.is_over:
            call.record.name = found.invocation.tool.listed
            await _with_guarded_errors(call, found.task.cancel())
            state.status, state.status_message = "cancelled", None
            return EMPTY if call.modern else Result(encode(described(state, found.id, modern=False)))
        if call.modern:
            return EMPTY
        raise RpcError(INVALID_PARAMS, "The task is over, so it cannot be cancelled")

    async def _finished(
        self, invocation: Invocation, outcome: Awaitable[Result], notes: tuple[str, ...]
    ) -> Result:
        await self._pipeline.finish(invocation, outcome)
        for note in notes:
            invocation.result = invocation.result.noted(note)
        is_checked = invocation.direct and not invocation.call.view.may_break_output_schema(invocation.tool)
        return with_notes(invocation.result, invocation.tool.definition if is_checked else b"{}")

    async def _find(self, call: Call) -> _Found | FinishedTask:
        """May raise `Elsewhere`. The task of a tool that is now hidden answers as one that does not exist."""
        if call.modern and not declares(call.client, TASKS):
            needed: dict[str, Any] = {"requiredCapabilities": {"extensions": {TASKS: {}}}}
            raise RpcError(MISSING_CAPABILITY, "This request needs the tasks extension", needed)
        view, task_id = call.view, text_param(call.params, "taskId")
        sealed = open_task(view, task_id)
        if isinstance(sealed, FinishedTask):
            if call.modern:
                raise unknown_task()
            return sealed
        if call.modern and sealed.capabilities is not None:
            call.client = msgspec.structs.replace(call.client, capabilities=sealed.capabilities)
        tool, mount = await self._tool_of(call, sealed)
        decide = partial(_may_still_use, tool)
        decision = decide(view.rights)
        # Polls get no audit line, unless they are refused.
        call.record.name = "" if decision.allowed else tool.listed
        admit(call, call.record, mount, decision, decide)
        call.record.inspection = view.guards.on(Target.of(tool)).inspection(view.caller, tool.listed)
        handle = await self._isolation.modern_handle(call, mount) if sealed.modern else None
        handle = handle or await self._isolation.handle_for(call, mount.upstream)
        if not handle.lasting:
            release(handle)
            raise unknown_task()
        exchange, known_as = exchange_with(mount, call, call.record), None if call.modern else task_id
        task = BackendTask(
            exchange, handle, sealed.id, sealed.replica, modern=sealed.modern, known_as=known_as
        )
        invocation = Invocation(call, call.record, tool, None, sealed.direct, sealed.select)
        return _Found(task_id, task, invocation, sealed.notes)

    async def _tool_of(self, call: Call, sealed: RunningTask) -> tuple[Tool, Mount]:
        view = call.view
        if (tool := view.tool(sealed.tool, or_app_only=True)) is None:
            await self._isolation.find_additions(call)
            await load_user_catalogs(view)
            tool = view.tool(sealed.tool, or_app_only=True)
        if tool is None or tool.backend != sealed.backend:
            record_missing_tool(call.record, view, sealed.tool)
            raise unknown_task()
        return tool, view.config.mounts[tool.backend]


def _running(started: TaskStarted) -> RunningTask:
    invocation, task = started.invocation, started.task
    call, tool, inspection = invocation.call, invocation.tool, invocation.record.inspection
    return RunningTask(
        call.view.name_of(tool),
        tool.backend,
        task.id,
        task.modern,
        task.replica,
        invocation.direct,
        invocation.select,
        call.client.capabilities if call.modern and call.session else None,
        (inspection.notes if inspection else ()) + started.notes,
    )


def _may_still_use(tool: Tool, rights: Rights) -> Decision:
    """The arguments are not kept, so a condition on them was decided once, when the task started."""
    if rights.sees(tool) and rights.needs_arguments(tool):
        return Decision(True, "", "")
    return rights.decide(tool, None)


async def _with_guarded_errors(call: Call, request: Awaitable[T]) -> T:
    """A backend's error about a task may quote the task's data, so the guards see it as they do a result."""
    try:
        return await request
    except (RpcError, BackendError) as error:
        if call.record.inspection is None:
            raise
        raise await call.record.inspection.error(error) from None


async def _inspected(call: Call, part: str, kind: str, fields: Params) -> Params:
    inspection = call.record.inspection
    return await inspection.params(part, kind, fields) if inspection else fields


async def _inspected_message(call: Call, message: str) -> str | None:
    """A message that a guard blocks is left out, so that the client can still follow its task."""
    try:
        fields = await _inspected(call, RESULTS, "progress", {"message": message})
    except Blocked:
        return None
    inspected: str | None = read(fields.get("message"), str | None, "message from a guard's checker")
    return inspected


def _state_of_finished(task: FinishedTask) -> TaskState:
    # Some clients sleep for the interval before their first poll.
    return TaskState("", "completed", created_at=task.created_at, ttl=HOLD_SECONDS * 1000, poll_interval=1)


def _failure(call: Call, cause: Exception) -> Result:
    """As for any tool call, the failure is a result, so that the model reads why."""
    error = explain_failure(call.record, cause)
    return Result(text_result(error.message, failed=True, meta=error.data))


def _fitted(call: Call, result: Result) -> bytes:
    """A tool's result that travels inside something else, and so is not fitted with the reply."""
    shape = result.shape or shape_of(result.json)
    if shape.is_error:
        call.record.fail(Outcome.ERROR)
    return bytes(fit(result.json, shape, "tools/call", call.client.revision, result.rename))
