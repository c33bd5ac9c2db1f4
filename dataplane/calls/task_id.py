"""The id by which a client knows a task.

The id holds all that a worker needs to reach the task, so no worker keeps anything of it. It is sealed, and
bound to the caller and the endpoint, so a client can neither forge one nor use another caller's.
"""

from typing import Any

import msgspec

from dataplane.errors import INVALID_PARAMS, RpcError
from dataplane.routing.view import View
from toolway.secrets.sealing import BadSeal, open_token, seal_token

# A modern client repeats the id in a header, which must fit the limits of proxies (4 to 8 KB).
MAX_ID_CHARACTERS = 3500


class RunningTask(msgspec.Struct, array_like=True, tag=0):
    """A task at a backend."""

    # The tool's name at the endpoint, and the backend that had it.
    tool: str
    backend: str
    # The backend's own id, whether it is of the extension's form, and the replica that gave it.
    id: str
    modern: bool
    replica: str
    # What the result steps need to know of the call.
    direct: bool
    select: str | None
    # A modern caller's capabilities choose their backend sessions, and may differ on a later request.
    capabilities: dict[str, Any] | None
    # What the steps before the backend have to tell the model, which reads only the task's result.
    notes: tuple[str, ...] = ()


class FinishedTask(msgspec.Struct, array_like=True, tag=1):
    """A call that its client asked to run as a task, and that gave its result at once."""

    held_id: str
    created_at: str


def unknown_task() -> RpcError:
    return RpcError(INVALID_PARAMS, "Task not found")


def seal_task(view: View, task: RunningTask | FinishedTask) -> str:
    return seal_token(view.config.keys, task, _purpose(view))


def open_task(view: View, task_id: str) -> RunningTask | FinishedTask:
    """Another caller's id answers as one that was never given out."""
    kind: Any = RunningTask | FinishedTask
    try:
        token = task_id[: MAX_ID_CHARACTERS + 1].encode()
        task: RunningTask | FinishedTask = open_token(view.config.keys, token, _purpose(view), kind)
    except BadSeal:
        raise unknown_task() from None
    return task


def _purpose(view: View) -> bytes:
    return b"task " + msgspec.json.encode([view.caller.subject, view.endpoint.name])
