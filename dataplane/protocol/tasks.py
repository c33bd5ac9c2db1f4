"""A task in both of its forms: that of 2025-11-25, and that of the extension to 2026-07-28.

In 2025-11-25 the client asks for a task with the `task` parameter. `tasks/get` gives only its status, and
`tasks/result` waits for the result and carries the server's questions. In the extension the server decides.
`tasks/get` then holds the questions and the result, and `tasks/update` takes the answers.
"""

from typing import Any, Literal

import msgspec
from msgspec import Raw

from dataplane.errors import MISSING_CAPABILITY, BackendError, RpcError
from dataplane.protocol.exchange import ClientProfile, Params
from dataplane.protocol.jsonrpc import ErrorObject, Json, encode, read
from dataplane.protocol.profile import TASKS, declares, extensions_in
from dataplane.protocol.questions import Question
from dataplane.protocol.revisions import LATEST_LEGACY, is_modern

# In 2025-11-25, this key of `_meta` names the task that a question or a result belongs to.
RELATED_KEY = "io.modelcontextprotocol/related-task"

Status = Literal["working", "input_required", "completed", "failed", "cancelled"]


class TaskState(msgspec.Struct, rename="camel"):
    """What a server says of a task, in either form."""

    task_id: str
    status: Status
    status_message: str | None = None
    created_at: str = ""
    last_updated_at: str = ""
    # Milliseconds, under the names of 2025-11-25.
    ttl: float | None = None
    poll_interval: float | None = None
    # The rest is the extension's alone.
    ttl_ms: float | None = None
    poll_interval_ms: float | None = None
    input_requests: dict[str, Question] | None = None
    result: Raw = Raw()
    error: ErrorObject | None = None

    @property
    def is_over(self) -> bool:
        return self.status not in ("working", "input_required")

    @property
    def interval_ms(self) -> float | None:
        return self.poll_interval_ms or self.poll_interval


def takes_task(client: ClientProfile, params: Params) -> bool:
    """Whether the reply to a tool call with these params may be a task. In 2025-11-25 it then must be."""
    if "task" in params and client.revision == LATEST_LEGACY:
        return read(params["task"], dict[str, Raw] | None, "task") is not None
    return "extensions" in client.capabilities and is_modern(client.revision) and declares(client, TASKS)


def needs_tasks(refusal: RpcError) -> bool:
    """Whether a server refused a call because its client did not declare the extension."""
    data = read(refusal.data, Any) if refusal.code == MISSING_CAPABILITY else None
    needed = data.get("requiredCapabilities") if isinstance(data, dict) else None
    return isinstance(needed, dict) and TASKS in extensions_in(needed)


def listed_as_task(definition: bytes) -> bytes:
    """A client of 2025-11-25 asks for a task only where the tool's definition allows one."""
    return encode(read(definition, dict[str, Raw]) | {"execution": {"taskSupport": "optional"}})


def state_of(json: Json) -> TaskState:
    try:
        state: TaskState = read(json, TaskState, "task")
    except RpcError as fault:
        raise BackendError(f"The backend's reply is not valid MCP. {fault}", sent=True) from None
    return state


def described(state: TaskState, task_id: str, *, modern: bool) -> dict[str, Any]:
    """The fields that describe a task to a client, which knows it by `task_id`."""
    ttl = state.ttl if state.ttl_ms is None else state.ttl_ms
    fields: dict[str, Any] = {
        "taskId": task_id,
        "status": state.status,
        "createdAt": state.created_at,
        "lastUpdatedAt": state.last_updated_at or state.created_at,
        "ttlMs" if modern else "ttl": None if ttl is None else round(ttl),
    }
    if state.status_message:
        fields["statusMessage"] = state.status_message
    if state.interval_ms:
        fields["pollIntervalMs" if modern else "pollInterval"] = round(state.interval_ms)
    return fields


def creation(state: TaskState, task_id: str, *, modern: bool) -> bytes:
    """The reply to a tool call that became a task. A client learns all that has happened since by asking."""
    seed = msgspec.structs.replace(state, status="working", status_message=None)
    fields = described(seed, task_id, modern=modern)
    return encode({"resultType": "task"} | fields if modern else {"task": fields})


def related_to(fields: Params, task_id: str | None) -> Params:
    """The fields of a question or a result, marked as those of this task or of none."""
    meta = read(fields.get("_meta"), dict[str, Raw] | None, "_meta from the backend") or {}
    meta.pop(RELATED_KEY, None)
    if task_id:
        meta[RELATED_KEY] = {"taskId": task_id}
    rest = {key: value for key, value in fields.items() if key != "_meta"}
    return rest | {"_meta": meta} if meta else rest


def result_related_to(result: Json, task_id: str | None) -> bytes:
    return encode(related_to(read(result, dict[str, Raw], "result from the backend"), task_id))
