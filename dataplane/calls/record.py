"""What the audit log, the call history, the metrics and the traces say of a call."""

import asyncio
import enum
from datetime import datetime
from http.client import responses
from itertools import starmap
from time import perf_counter
from typing import Any

import msgspec

from dataplane.backends.mount import Mount
from dataplane.backends.tool_errors import ToolError
from dataplane.calls.history import HistorySender
from dataplane.calls.tracing import SpanName, Trace
from dataplane.errors import INTERNAL_ERROR, BackendError, RpcError
from dataplane.guards.inspection import Inspection
from dataplane.http.asgi import Request
from dataplane.protocol.exchange import ClientProfile
from dataplane.protocol.jsonrpc import Json, read
from dataplane.protocol.methods import ABOUT_A_TASK, RUNS_TOOL
from dataplane.protocol.pieces import JsonReply
from toolway.audit import MAX_DETAIL_CHARACTERS, MAX_NAME_CHARACTERS, Audit, CallLine, now, payload
from toolway.guards.scanner import Form
from toolway.identity import Caller
from toolway.policy import Decision
from toolway.policy.patterns import PROMPT, Target
from toolway.telemetry.metrics import durations
from toolway.v1.status_pb2 import ERROR_KIND_INTERNAL, ERROR_KIND_UNAVAILABLE

# Callers choose the URIs that they ask for. In a span, a longer one is cut.
MAX_SPAN_URI_CHARACTERS = 1024
# Guards read this much of a search before it is cut for its line, so that the cut splits no secret.
MAX_DOUBTED_CHARACTERS = 4096
# Making many lines in a row costs half as much as making each at its call's end. So, without an audit log,
# ended calls are gathered until there are so many, or for so long.
GATHER_CALLS, GATHER_SECONDS = 64, 0.5
# A call whose request is larger than this is not gathered, so that its memory is freed at once.
GATHER_BODY_BYTES = 8192
# The error codes of JSON-RPC and MCP. A backend may make up any other, and labels must stay few.
_RESERVED_CODES = frozenset((-32700, *range(-32603, -32599), *range(-32099, -31999)))

# What a call ended with.
Reply = Json | JsonReply | RpcError

_DURATIONS = durations(
    "mcp.server.operation.duration",
    "From a request's arrival to its reply.",
    "mcp.method.name",
    "toolway.backend",
    "toolway.outcome",
    "error.type",
)


class Outcome(enum.StrEnum):
    """How a call ended. Users read the values in audit lines and metrics."""

    OK = "ok"
    # The backend answered with an error.
    ERROR = "error"
    # The arguments were refused.
    INVALID = "invalid"
    DENIED = "denied"
    # The tool, prompt or resource does not exist at this endpoint.
    UNKNOWN = "unknown"
    LIMITED = "limited"
    # The call needs a person's approval, and has none yet.
    WAITING = "waiting"
    # The backend gave no answer, or the gateway itself failed.
    FAILED = "failed"
    CANCELLED = "cancelled"


_OK = Outcome.OK


class Record(msgspec.Struct, gc=False):
    """Each step of a call fills in what it learns."""

    caller: Caller
    # An admin makes the call, in the caller's name.
    trial: bool = False
    # Only a method that the gateway knows, so that callers cannot choose the labels of metrics.
    method: str = "_OTHER"
    # What was asked for. A request that names nothing, such as a list, gets no audit line.
    name: str = ""
    # The prompt or resource that `name` stands for.
    target: Target | None = None
    arguments: Any = None
    # The policy that decided.
    policy: str = ""
    # The id of the call's request for approval.
    approval: str = ""
    # The backend of the tool, even if the call is refused before it gets there.
    meant_for: Mount | None = None
    # The backend, once the policy has let the call through to it.
    mount: Mount | None = None
    outcome: Outcome = Outcome.OK
    # Why the call failed, in words that quote no argument and no result.
    reason: str = ""
    # The HTTP status of a REST backend's reply.
    status: int = 0
    # The text of a search for which nothing seemed to fit.
    doubted: str = ""
    # The guards that the call passes, if there are any.
    inspection: Inspection | None = None
    request: Request | None = None
    client: ClientProfile | None = None
    session: str = ""
    trace: Trace | None = None
    started: float = msgspec.field(default_factory=perf_counter)

    def aim_at(self, target: Target) -> None:
        self.target, self.name = target, f"{target.kind}:{target.backend}__{target.name}"

    def fail(self, outcome: Outcome, reason: str = "") -> None:
        """The first failure counts, since the step that found it knows the cause best."""
        if outcome is Outcome.ERROR and not reason:
            said = f"HTTP {self.status} {responses.get(self.status, '')}".rstrip()
            reason = said if self.status else "The tool reported an error"
        if self.outcome is _OK:
            self.outcome, self.reason = outcome, reason

    def not_found(self, hiding: Decision | None) -> None:
        """The caller hears that there is no such thing. The auditor learns which decision is `hiding` it."""
        if hiding:
            self.policy = hiding.policy
            self.fail(Outcome.DENIED, hiding.reason)
        else:
            self.fail(Outcome.UNKNOWN)

    def span_name(self) -> SpanName:
        method, target = self.method, self.target
        if target and target.kind == PROMPT:
            name = f"{target.backend}__{target.name}"
            return SpanName(f"{method} {name}", {"gen_ai.prompt.name": name})
        if target:
            return SpanName(method, {"mcp.resource.uri": target.name[:MAX_SPAN_URI_CHARACTERS]})
        if method in RUNS_TOOL and self.name and self.outcome is not Outcome.UNKNOWN:
            attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": self.name}
            return SpanName(f"{method} {self.name}", attributes)
        return SpanName(method, {})


class Recorder:
    """With `payloads`, audit lines also hold arguments and results. The history never gets those.

    With `searches`, the lines of both hold the text of a search that met doubt.
    """

    def __init__(self, audit: Audit, history: HistorySender, *, payloads: bool, searches: bool) -> None:
        self._audit, self._history, self._payloads, self._searches = audit, history, payloads, searches
        self._ended: list[tuple[Record, int, float, datetime]] = []
        # The first call is not gathered, so that the history knows of this worker if it is killed.
        self._gather_calls = 1

    def write(self, record: Record, reply: Reply | None) -> None:
        seconds, mount, outcome = perf_counter() - record.started, record.mount, record.outcome
        error = "" if outcome is _OK and not isinstance(reply, RpcError) else _error_type(outcome, reply)
        _DURATIONS.record((record.method, mount.name if mount else "", outcome, error), seconds)
        if mount and outcome is _OK:
            mount.upstream.stats.answered(seconds)
        elif mount and outcome is not Outcome.WAITING:
            _count_failure(mount, record, reply, seconds)
        elif not mount and record.meant_for:
            record.meant_for.upstream.stats.refused()
        if record.trace:
            record.trace.end(record.span_name(), outcome.value, error, reply)
        if record.name and self._audit.is_on:
            self._write_now(record, None if isinstance(reply, RpcError) else reply, seconds)
        elif record.name and self._history.is_on and (record.method in RUNS_TOOL or _task_failed(record)):
            if not (ended := self._ended):
                asyncio.get_running_loop().call_later(GATHER_SECONDS, self.flush)
            size = len(reply) if reply and not isinstance(reply, RpcError) else 0
            ended.append((record, size, seconds, now()))
            # The arguments of a script's call can be far larger than its request.
            record.arguments, request = None, record.request
            if len(ended) >= self._gather_calls or (request and len(request.body) > GATHER_BODY_BYTES):
                self.flush()

    def flush(self) -> None:
        """Hand the calls that have ended to the history."""
        ended, self._ended = self._ended, []
        if ended:
            self._gather_calls = GATHER_CALLS
            self._history.add(list(starmap(self._line, ended)), {each[0].caller for each in ended})

    def _write_now(self, record: Record, result: Json | JsonReply | None, seconds: float) -> None:
        line = self._line(record, len(result) if result else 0, seconds, now())
        if self._history.is_on and (record.method in RUNS_TOOL or _task_failed(record)):
            self._history.add((line,), (record.caller,))
        if self._payloads and record.arguments is not None:
            line.arguments = _concealed(record, payload(record.arguments), Form.DATA)
            line.result = _concealed(record, payload(None if result is None else bytes(result)), Form.MESSAGE)
        self._audit.call(line)

    def _line(self, record: Record, result_bytes: int, seconds: float, time: datetime) -> CallLine:
        caller = record.caller
        line = CallLine(
            caller.subject,
            record.method,
            record.name[:MAX_NAME_CHARACTERS],
            record.policy or None,
            record.outcome,
            int(seconds * 1e6) / 1e3,
            time,
            trial=record.trial,
            status=record.status,
            reason=record.reason[:MAX_DETAIL_CHARACTERS],
            approval=record.approval,
            session=record.session,
            trace_id=record.trace.id if record.trace else "",
            result_bytes=result_bytes,
        )
        if caller.claims:
            line.email = _detail(caller.claims.get("email"))
        if record.client and record.client.info:
            line.client = _detail(record.client.info.get("name"))
        if record.request:
            add_origin(line, record.request)
        if record.doubted:
            line.doubt = True
            if self._searches:
                query = _concealed(record, payload(record.doubted[:MAX_DOUBTED_CHARACTERS]), Form.DATA)
                line.query = _detail(read(query, str))
        if record.inspection:
            line.guards = record.inspection.findings
        return line


def _task_failed(record: Record) -> bool:
    """The call that started the task has ended well, so only the read of its result shows the failure."""
    return record.outcome is Outcome.ERROR and record.method in ABOUT_A_TASK


def _count_failure(mount: Mount, record: Record, reply: Reply | None, seconds: float) -> None:
    """A call counts against its backend only if no other caller would have fared better."""
    stats, status = mount.upstream.stats, record.status
    is_internal = isinstance(reply, RpcError) and reply.code == INTERNAL_ERROR
    # An internal error with the outcome `failed` is the gateway's own.
    if record.outcome is Outcome.FAILED and not is_internal:
        stats.failed(seconds)
    elif record.outcome is not Outcome.ERROR:
        stats.refused()
    elif status >= 500 or is_internal:
        kind = ERROR_KIND_UNAVAILABLE if status in (502, 503, 504) else ERROR_KIND_INTERNAL
        said = f"HTTP {status}" if status else "with an internal error"
        mount.upstream.replicas.note(BackendError(f"The backend answered {said}.", sent=True, kind=kind))
        stats.failed(seconds)
    elif status == 401 and not mount.upstream.credentials.per_user:
        stats.failed(seconds)
    elif status or record.method not in RUNS_TOOL:
        stats.answered(seconds)
    else:
        error = ToolError.of(record.caller.subject, record.name, record.arguments, reply)
        if stats.erred(seconds, error, per_user=mount.upstream.credentials.per_user):
            message = "The backend's tools report an error for every call."
            mount.upstream.replicas.note(BackendError(message, sent=True, kind=ERROR_KIND_INTERNAL))


def _concealed(record: Record, kept: Any, form: Form) -> Any:
    """Takes what `payload` gives."""
    if record.inspection and isinstance(kept, msgspec.Raw):
        return msgspec.Raw(record.inspection.concealed(bytes(kept), form))
    return kept


def add_origin(line: CallLine, request: Request) -> None:
    """Say where the request came from. `X-Forwarded-For` is kept apart, since a client can write it."""
    line.address, line.request_bytes = request.address, len(request.body)
    if proxied := request.headers.get(b"x-forwarded-for"):
        line.forwarded_for = proxied[-MAX_DETAIL_CHARACTERS:].decode("latin-1")


def _detail(value: object) -> str:
    return value[:MAX_DETAIL_CHARACTERS] if isinstance(value, str) else ""


def _error_type(outcome: Outcome, reply: Reply | None) -> str:
    """The `error.type` of OpenTelemetry's conventions for MCP, for a call that failed."""
    if isinstance(reply, RpcError):
        return str(reply.code) if reply.code in _RESERVED_CODES else "_OTHER"
    return "tool_error" if outcome is Outcome.ERROR else outcome.value
