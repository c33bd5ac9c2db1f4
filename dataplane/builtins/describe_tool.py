"""`describe_tool`: a tool's whole definition."""

from typing import Any

import msgspec
from msgspec import Raw

from dataplane.builtins.base import Arguments, Builtin, named_tool
from dataplane.guards.inspection import BLOCKED_DEFINITION, Blocked
from dataplane.pipeline.invocation import Invocation
from dataplane.protocol.jsonrpc import encode
from dataplane.protocol.results import Result, fit_definition, json_result


class _Arguments(Arguments):
    name: str


class DescribeTool(Builtin[_Arguments]):
    name = "describe_tool"
    description = "Get a tool's whole definition, and the shape of its reply."
    read_only = True
    arguments = _Arguments

    async def run(self, invocation: Invocation, asked: _Arguments) -> Result:
        tool = invocation.call.view.guards.shown(await named_tool(self.services, invocation, asked.name))
        if tool is None:
            raise Blocked(BLOCKED_DEFINITION)
        definition = fit_definition(tool.detail or tool.definition, invocation.call.client.revision)
        fields: dict[str, Any] = {"name": tool.listed} | msgspec.json.decode(definition, type=dict[str, Raw])
        if tool.reply_shape:
            fields["returns"] = tool.reply_shape
        if tool.select:
            fields["defaultSelect"] = f'{tool.select} (call_tool with select "@" keeps everything)'
        return Result(json_result(encode(fields)))
