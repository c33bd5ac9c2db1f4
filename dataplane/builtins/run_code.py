"""`run_code`: a script that makes many calls, and gives the model only what it needs of them."""

import asyncio
import textwrap
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from dataplane.builtins.base import Arguments, Builtin
from dataplane.builtins.scripts.calls import ScriptCalls
from dataplane.builtins.scripts.ending import Ending
from dataplane.builtins.scripts.values import to_json
from dataplane.errors import Refused, RpcError
from dataplane.pipeline.invocation import Invocation
from dataplane.protocol.jsonrpc import encode
from dataplane.protocol.results import Result, text_result

if TYPE_CHECKING:
    from dataplane.builtins.scripts.sandbox import Sandbox

# Far more than a model writes at once. It bounds the sandbox's parsing.
MAX_CODE_CHARACTERS = 1_000_000
# The whole of a script, with its calls and its questions to the user. Then its calls are cancelled.
MAX_SCRIPT_SECONDS = 15 * 60
# A note is never held, so what a script printed is cut here. So are an error and a line that it names.
SHOWN_PRINTED_CHARACTERS, SHOWN_ERROR_CHARACTERS, SHOWN_LINE_CHARACTERS = 8_000, 2_400, 160
# A protocol error is never held either, so the list of calls in one is cut here.
SHOWN_ACCOUNT_CHARACTERS = 30_000
# An error in deep recursion would otherwise name a thousand lines.
MAX_CALLING_LINES = 3

# What to do about the errors that ordinary Python meets here, by a part of their text.
_ADVICE = {
    "gather() does not yet support": "To go on past a failed call, catch its error in an async function.",
    "'coroutine' object": "Put `await` before call_tool and read_result.",
    "Decimal is not JSON serializable": "A very exact number is a Decimal. Return the value itself.",
}


class _Arguments(Arguments):
    code: str


class RunCode(Builtin[_Arguments]):
    name = "run_code"
    description = (
        "Run a Python script, to page, loop or filter without reading each result. Its last expression is "
        "the result. `await call_tool(name, arguments)` gives the whole JSON (a list comes as "
        '{"result": [...]}) or text, and raises on failure. `await read_result(id)` gives a held result. '
        "It has json, re, datetime, collections and asyncio.gather (without options), "
        "and no files, network or earlier state."
    )
    arguments = _Arguments
    takes_payload = True
    counted = False
    budgeted = True

    @cached_property
    def _sandbox(self) -> "Sandbox":
        from dataplane.builtins.scripts.sandbox import Sandbox

        return Sandbox()

    async def locate(self, invocation: Invocation) -> None:
        """A script cannot move once it has made a call, so it starts where its backend sessions are."""
        await self.services.isolation.settle(invocation.call)

    async def run(self, invocation: Invocation, asked: _Arguments) -> Result:
        invocation.record.arguments = invocation.raw
        if not asked.code.strip():
            raise Refused("The script is empty.")
        if len(asked.code) > MAX_CODE_CHARACTERS:
            raise Refused(f"A script may have {MAX_CODE_CHARACTERS:,} characters at most.")
        call, calls = (
            invocation.call,
            ScriptCalls(self.services, invocation, may_catch="except" in asked.code),
        )
        code = textwrap.dedent(asked.code) if asked.code.lstrip("\r\n")[0] in " \t" else asked.code
        functions = (calls.call_tool, calls.read_result)
        try:
            async with asyncio.timeout(MAX_SCRIPT_SECONDS):
                ending = await self._sandbox.run(call.view.caller.subject, code, functions)
                await calls.finish(failed=bool(ending.error or calls.stopped))
        except TimeoutError:
            ending = Ending(error=f"A script may take {MAX_SCRIPT_SECONDS // 60} minutes.")
        finally:
            await calls.cancel()
            # The gateway stopped the request, as it does when rights are revoked or the worker shuts down.
            if error := call.stop_error:
                account = _cut(calls.account(with_replies=False), SHOWN_ACCOUNT_CHARACTERS)
                call.stop_error = RpcError(error.code, f"{error.message}\n\n{account}")
        return _result_of(ending, calls)


def _result_of(ending: Ending, calls: ScriptCalls) -> Result:
    value, printed = ending.value, ending.printed
    # The script may have caught the exception that was to stop it.
    ending.error = calls.stopped or ending.error or calls.unseen_failure
    if not ending.error:
        # Models print what they want to see. As the value, a long text is held and not cut.
        if value is None and len(printed) > SHOWN_PRINTED_CHARACTERS:
            value, printed = printed, ""
        try:
            return Result(_value_result(value), notes=_printed(printed) + calls.unread_notes())
        except ValueError as error:
            ending.error = f"It ran to its end, but its value cannot be returned: {error}."
    report = f"{_failure(ending)}\n\n{calls.account()}"
    notes = _printed(printed) + calls.unread_notes()
    return Result(text_result(report, failed=True, meta=calls.meta), notes=notes)


def _value_result(value: Any) -> bytes:
    encoded = to_json(value)
    content = [{"type": "text", "text": value if isinstance(value, str) else encoded.decode()}]
    structured = Raw(encoded) if encoded.startswith(b"{") else {"result": Raw(encoded)}
    return encode({"content": content, "structuredContent": structured, "isError": False})


def _failure(ending: Ending) -> str:
    places = [f"line {number}: {text.strip()[:SHOWN_LINE_CHARACTERS]}" for number, text in ending.lines[::-1]]
    where = ["The script failed at " + places[0]] if places else ["The script failed."]
    callers = [f"  called from {place}" for place in places[1 : 1 + MAX_CALLING_LINES]]
    advice = [advice for part, advice in _ADVICE.items() if part in ending.error]
    return "\n".join([*where, *callers, _cut(ending.error, SHOWN_ERROR_CHARACTERS), *advice])


def _printed(printed: str) -> tuple[str, ...]:
    shown = _cut(printed.rstrip(), SHOWN_PRINTED_CHARACTERS)
    return (f"The script printed:\n{shown}",) if shown else ()


def _cut(text: str, room: int) -> str:
    """The end is kept too, since it says how far a script got."""
    if len(text) <= room:
        return text
    return f"{text[: room // 2]}\n… ({len(text) - room} characters left out) …\n{text[-room // 2 :]}"
