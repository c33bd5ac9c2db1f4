"""The functions that a script can call, and the account of its calls that a failed script gives.

A call starts when the script makes it, as a task of the worker's own. It therefore ends, and is recorded,
whatever becomes of the script.
"""

import asyncio
import enum
from collections import Counter
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from dataplane.builtins.base import Services, named_tool
from dataplane.builtins.scripts.values import to_json
from dataplane.calls.call import ScriptTally
from dataplane.calls.failures import APPROVAL_ID_KEY, explain_failure
from dataplane.calls.record import Outcome, Record, Reply
from dataplane.errors import BackendError, Overloaded, Refused, RpcError
from dataplane.held.contents import Contents
from dataplane.http.asgi import HttpError
from dataplane.peers import Elsewhere
from dataplane.peers.frames import ReadHeld
from dataplane.pipeline.invocation import Invocation
from dataplane.protocol.results import EMPTY

# Ends a script that calls tools in an endless loop.
MAX_CALLS = 1_000
# A script may start hundreds of calls at once. This many are sent side by side, and the others wait.
MAX_PARALLEL_CALLS = 8
# The worker keeps the arguments of all calls until the script ends, to check them against a new policy.
MAX_ARGUMENT_BYTES = 32 * 1024 * 1024
# The worker keeps the result of a call that was started and never awaited, so the sum of results is bounded.
MAX_RESULT_BYTES = 256 * 1024 * 1024
# These keep the account short. The start of a write's reply often holds the id of what it made.
SHOWN_ARGUMENT_BYTES, SHOWN_REPLY_CHARACTERS = 200, 120
# An error's text goes into the script's exception, and from there to the model.
MAX_ERROR_CHARACTERS = 2_000
# Notes that the script did not ask for go to the model: the last ones of this many tools, cut to this length.
MAX_NOTED_TOOLS, SHOWN_NOTE_CHARACTERS = 5, 1_000


class _State(enum.StrEnum):
    """What became of a call, in the words of the account."""

    NOT_RUN = "did not run"
    UNCERTAIN = "may have run"
    ERROR = "got an error from the backend"
    RAN = "ran"


@dataclass(slots=True)
class _Entry:
    name: str
    arguments: bytes
    state: _State = _State.NOT_RUN
    read_only: bool = False
    reply: str = ""
    # The script asked for the gateway's notes on the reply. If it did not, they are kept for the model.
    takes_notes: bool = False
    unread_notes: str = ""

    def __str__(self) -> str:
        arguments = self.arguments[:SHOWN_ARGUMENT_BYTES].decode(errors="ignore")
        return f"{self.name} {arguments}{'…' * (len(self.arguments) > SHOWN_ARGUMENT_BYTES)}"


class _Stop(BaseException):
    """Ends the script. `except Exception` does not catch it, and no call starts after it."""


class ScriptCalls:
    """The calls of one script. `script` is the invocation of `run_code` itself."""

    def __init__(self, services: Services, script: Invocation, *, may_catch: bool) -> None:
        """`may_catch` is false for a script without `except`, which ends at any failure that it awaits."""
        self._may_catch = may_catch
        self._services, self._script, self._call = services, script, script.call
        self._tally = script.call.script = ScriptTally()
        self._entries: list[_Entry] = []
        self._running: set[asyncio.Task[tuple[Any, str]]] = set()
        self._calls = 0
        self._places = asyncio.Semaphore(MAX_PARALLEL_CALLS)
        self._result_bytes = 0
        # Why the gateway stopped the script, if it did, and the `_meta` of the call that was the cause.
        self.stopped = ""
        self.meta: dict[str, Any] = {}
        # The first failure of a call, and the failure of one that the script cannot have seen.
        self._first_failure = self.unseen_failure = ""
        self._closed = False

    def call_tool(self, name: Any, arguments: Any = None, *, notes: Any = False) -> Coroutine[Any, Any, Any]:
        self._count_call()
        if not isinstance(name, str) or not isinstance(arguments, dict | None):
            raise TypeError("call_tool takes a tool's name and a dict of its arguments")
        try:
            encoded = to_json(arguments or {}, strict=True)
        except ValueError as error:
            # Finding that out took the worker's time, so the script may not try again.
            raise self._stop(f"A call's arguments cannot be sent: {error}.") from None
        self._tally.argument_bytes += len(encoded)
        if self._tally.argument_bytes > MAX_ARGUMENT_BYTES:
            raise self._stop(f"A script may send {MAX_ARGUMENT_BYTES >> 20} MiB of arguments in all.")
        tool = self._call.view.tool(name)
        entry = _Entry(name[:200], encoded, read_only=bool(tool and tool.read_only), takes_notes=bool(notes))
        self._entries.append(entry)
        return self._start(self._run(entry))

    def read_result(self, id: Any) -> Coroutine[Any, Any, Any]:
        self._count_call()
        if not isinstance(id, str):
            raise TypeError("read_result takes the id of a held result")
        return self._start(self._read(id))

    async def finish(self, *, failed: bool) -> None:
        """Wait for the calls under way, so that the account is certain. After a failure no other starts."""
        self._closed = failed
        if running := [*self._running]:
            await asyncio.wait(running)
        if not failed:
            unseen = [task.result()[1] for task in running] if self._may_catch else [self._first_failure]
            if failure := next(filter(None, unseen), ""):
                self.unseen_failure = f"The script did not await a call, and {failure}"

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await self.finish(failed=True)

    def account(self, *, with_replies: bool = True) -> str:
        """Reads are counted, and each other call is listed, since it must not be repeated blindly."""
        reads = Counter(entry.name for entry in self._entries if entry.read_only)
        others = [entry for entry in self._entries if not entry.read_only]
        if all(entry.state is _State.NOT_RUN for entry in others):
            lines = ["No call has changed anything, so it is safe to run the script again."]
        else:
            counts = Counter(entry.state for entry in others)
            states = ", ".join(f"{count} {state}" for state, count in counts.items())
            lines = [f"Of the calls that may change something, {states}. Do not repeat those that ran."]
        for number, entry in enumerate(others, 1):
            reply = f": {entry.reply}" if entry.reply and with_replies else ""
            lines.append(f"{number}. {entry} {entry.state}{reply}")
        if reads:
            lines.append(f"Read-only calls: {', '.join(f'{name} ({n})' for name, n in reads.items())}.")
        return "\n".join(lines)

    def unread_notes(self) -> tuple[str, ...]:
        """Without these, a script that took the first page for the whole list would seem to be right."""
        last = {entry.name: entry for entry in self._entries if entry.unread_notes}
        lines = [f"{entry}: {entry.unread_notes}" for entry in last.values()][-MAX_NOTED_TOOLS:]
        head = "Each tool's last notes (a script gets `result, notes` from call_tool with notes=True):"
        return ("\n".join([head, *lines]),) if lines else ()

    def _count_call(self) -> None:
        if self.stopped:
            raise _Stop(self.stopped)
        self._calls += 1
        if self._calls > MAX_CALLS:
            raise self._stop(f"A script may make {MAX_CALLS} calls.")

    def _stop(self, reason: str) -> _Stop:
        self.stopped, self._closed = self.stopped or reason, True
        return _Stop(self.stopped)

    def _start(self, work: Coroutine[Any, Any, tuple[Any, str]]) -> Coroutine[Any, Any, Any]:
        """`work` gives a value, or else the text of its failure."""
        self._running.add(task := asyncio.create_task(work))
        task.add_done_callback(self._running.discard)

        async def outcome() -> Any:
            value, failure = await asyncio.shield(task)
            if self.stopped:
                raise _Stop(self.stopped)
            if failure:
                raise RuntimeError(failure)
            return value

        return outcome()

    async def _run(self, entry: _Entry) -> tuple[Any, str]:
        async with self._places:
            if self._closed:
                return None, "The script has ended."
            call, outer = self._call, self._script.record
            # A script can outlast a config, and each of its calls is held to the one in force.
            call.view = call.renewed_view or call.view
            record = Record(call.view.caller, outer.trial, outer.method)
            record.request, record.client, record.session = outer.request, outer.client, outer.session
            record.trace = outer.trace.child() if outer.trace else None
            invocation = Invocation(call, record, self._script.tool, entry.arguments)
            reply: Reply | None = None
            try:
                contents = await self._invoke(invocation, entry)
                reply = invocation.result.body
                if not contents.is_error:
                    value, notes = self._value_of(contents, len(reply)), invocation.result.notes
                    if entry.takes_notes:
                        return (value, [*notes]), ""
                    text = "\n".join(notes)
                    entry.unread_notes = text[:SHOWN_NOTE_CHARACTERS] + "…" * (
                        len(text) > SHOWN_NOTE_CHARACTERS
                    )
                    return value, ""
                record.fail(Outcome.ERROR)
                return None, self._failed(entry, "\n".join(contents.texts), contents.meta)
            except asyncio.CancelledError:
                record.outcome = Outcome.CANCELLED
                raise
            except Exception as cause:
                reply = explain_failure(record, cause)
                if entry.state is _State.UNCERTAIN and invocation.result is EMPTY:
                    entry.state = _state_after(cause)
                return None, self._failed(entry, reply.message, reply.data)
            finally:
                self._tally.has_written |= not entry.read_only and entry.state is not _State.NOT_RUN
                self._services.recorder.write(record, reply)

    async def _invoke(self, invocation: Invocation, entry: _Entry) -> Contents:
        tool = invocation.tool = await named_tool(self._services, invocation, entry.name)
        entry.read_only = tool.read_only
        entry.state = _State.UNCERTAIN
        try:
            await self._services.pipeline.run(invocation)
        except (Elsewhere, HttpError):
            # To move the request now would run the script's earlier calls again.
            raise BackendError("The backend's session is on another worker", sent=False) from None
        contents = Contents(invocation.result.body)
        entry.state = _State.ERROR if contents.is_error else _State.RAN
        entry.reply = _brief(contents.texts[0]) if contents.texts and not tool.read_only else ""
        return contents

    async def _read(self, held_id: str) -> tuple[Any, str]:
        async with self._places:
            if self._closed:
                return None, "The script has ended."
            try:
                view = self._call.renewed_view or self._call.view
                result = await self._services.held.read(view, ReadHeld(held_id, whole=True))
                return self._value_of(Contents(result.body), len(result.body)), ""
            except Refused as refusal:
                return None, str(refusal)

    def _value_of(self, contents: Contents, size: int) -> Any:
        self._result_bytes += size
        if self._result_bytes > MAX_RESULT_BYTES:
            self._stop(f"A script may read {MAX_RESULT_BYTES >> 20} MiB of results in all.")
            return None
        return contents.for_script()

    def _failed(self, entry: _Entry, message: str, meta: Any) -> str:
        entry.reply = _brief(message)
        failure = f"{entry.name} failed: {message[:MAX_ERROR_CHARACTERS]}"
        self._first_failure = self._first_failure or failure
        # To go on past a call that waits for a person would run later steps ahead of it.
        if isinstance(meta, dict) and APPROVAL_ID_KEY in meta:
            entry.state = _State.NOT_RUN
            self.meta = self.meta or {APPROVAL_ID_KEY: meta[APPROVAL_ID_KEY]}
            self._stop(failure)
        return failure


def _state_after(cause: Exception) -> _State:
    match cause:
        case Refused() | Overloaded() | BackendError(sent=False):
            return _State.NOT_RUN
        case RpcError():
            return _State.ERROR
        case _:
            return _State.UNCERTAIN


def _brief(text: str) -> str:
    return " ".join(text[:SHOWN_REPLY_CHARACTERS].split()) + "…" * (len(text) > SHOWN_REPLY_CHARACTERS)
