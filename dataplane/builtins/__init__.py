"""The gateway's own tools, through which an agent finds and calls all the others."""

from typing import Any

from dataplane.builtins.base import Builtin
from dataplane.builtins.call_tool import CallReadOnlyTool, CallTool
from dataplane.builtins.describe_tool import DescribeTool
from dataplane.builtins.read_result import ReadResult
from dataplane.builtins.run_code import RunCode
from dataplane.builtins.search.tool import SearchTools

# In the order in which they are listed.
BUILT_IN_TOOLS: list[type[Builtin[Any]]] = [
    SearchTools,
    DescribeTool,
    CallTool,
    CallReadOnlyTool,
    ReadResult,
    RunCode,
]
