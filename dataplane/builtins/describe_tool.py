"""`describe_tool`: a tool's whole definition."""

import msgspec

from dataplane.builtins.base import Arguments, Builtin, named_tool
from dataplane.pipeline.invocation import Invocation
from dataplane.protocol.results import Result, fit_definition, json_result


class _Arguments(Arguments):
    name: str


class DescribeTool(Builtin[_Arguments]):
    name = "describe_tool"
    description = "Get a tool's whole definition."
    read_only = True
    arguments = _Arguments

    async def run(self, invocation: Invocation, asked: _Arguments) -> Result:
        tool = await named_tool(invocation, asked.name)
        definition = fit_definition(tool.detail or tool.definition, invocation.call.client.revision)
        return Result(json_result(msgspec.structs.replace(tool, definition=definition).named(tool.listed)))
