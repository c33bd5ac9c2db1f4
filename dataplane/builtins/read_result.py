"""`read_result`: a part of a result that was too large to show."""

from typing import Annotated

from msgspec import Meta

from dataplane.builtins.base import Arguments, Builtin
from dataplane.peers.frames import ReadHeld
from dataplane.pipeline import selecting
from dataplane.pipeline.invocation import Invocation
from dataplane.protocol.results import Result
from dataplane.routing.view import View


class _Arguments(Arguments):
    id: str
    select: Annotated[str | None, Meta(description="JMESPath")] = None
    offset: Annotated[int | None, Meta(description="In bytes. Negative counts from the end")] = None


class ReadResult(Builtin[_Arguments]):
    name = "read_result"
    description = "Read part of a held result."
    read_only = True
    arguments = _Arguments

    def is_offered(self, view: View) -> bool:
        return view.mount is None or (view.endpoint.results == "held" and view.holds_results())

    def is_listed(self, view: View) -> bool:
        return view.holds_results() and (view.searches() or view.endpoint.results == "held")

    async def run(self, invocation: Invocation, asked: _Arguments) -> Result:
        if asked.select:
            selecting.check(asked.select)
        wanted = ReadHeld(asked.id, asked.select, asked.offset)
        return await self.services.held.read(invocation.call.view, wanted)
