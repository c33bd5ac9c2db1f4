"""`call_tool` and `call_read_only_tool`: the route to a tool that is not listed."""

from typing import Annotated

import msgspec
from msgspec import Meta, Raw

from dataplane.builtins.base import MAX_ARGUMENT_BYTES, Arguments, Builtin, named_tool
from dataplane.calls.record import Outcome
from dataplane.errors import Refused
from dataplane.pipeline import offload, selecting
from dataplane.pipeline.invocation import Invocation
from dataplane.protocol.repair import without_lone_surrogates
from dataplane.protocol.results import Result
from dataplane.routing.view import View

# Some model APIs close an object that does not say that it is open, and the model can then send only {}.
_OPEN_OBJECT = {"type": "object", "additionalProperties": True}


class _Arguments(Arguments):
    name: str
    arguments: Annotated[Raw, Meta(description="The tool's arguments", extra_json_schema=_OPEN_OBJECT)] = (
        msgspec.field(default_factory=Raw)
    )
    select: Annotated[str | None, Meta(description="JMESPath that keeps part of a JSON result")] = None


class CallTool(Builtin[_Arguments]):
    """The call of the named tool shares this tool's record, so that the two make one audit line."""

    name = "call_tool"
    description = "Call a tool that search_tools found."
    arguments = _Arguments
    takes_payload = True
    counted = False

    async def run(self, invocation: Invocation, asked: _Arguments) -> Result:
        tool, record = await named_tool(self.services, invocation, asked.name), invocation.record
        if self.read_only and not tool.trusted_read_only:
            record.name = tool.listed
            record.fail(Outcome.DENIED)
            raise Refused(f"{asked.name} is not marked read-only. Use call_tool.")
        if asked.select:
            selecting.check(asked.select)
        raw, subject = bytes(asked.arguments), invocation.call.view.caller.subject
        if raw.startswith(b'"') and len(raw) > MAX_ARGUMENT_BYTES:
            arguments = await offload.run(subject, _object, raw, size=len(raw))
        else:
            arguments = _object(raw)
        inner = Invocation(invocation.call, record, tool, arguments, select=asked.select)
        await self.services.pipeline.run(inner)
        return inner.result


class CallReadOnlyTool(CallTool):
    name = "call_read_only_tool"
    description = "As call_tool, for tools marked read-only."
    read_only = True

    def is_listed(self, view: View) -> bool:
        return view.searches() and any(tool.trusted_read_only for tool in view.tools())


def _object(arguments: bytes) -> bytes | None:
    """Some clients send an open object as a string of JSON."""
    try:
        if arguments.startswith(b'"'):
            text = without_lone_surrogates(msgspec.json.decode(arguments).strip().encode())
            arguments = bytes(msgspec.json.decode(text or b"{}", type=Raw))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        arguments = b"?"
    if arguments in (b"", b"null"):
        return None
    if not arguments.startswith(b"{"):
        raise Refused('"arguments" must be an object.')
    return arguments
