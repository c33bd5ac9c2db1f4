"""A FastMCP server with tasks. Its argument is a port, or nothing for stdio."""

import asyncio
import sys
from collections import Counter, defaultdict
from datetime import timedelta

import mcp_types
from fastmcp import Context, FastMCP
from fastmcp.utilities.tasks import TaskConfig
from fastmcp_tasks import TasksExtension

server = FastMCP("jobs")
server.add_extension(TasksExtension())
REQUIRED = TaskConfig(mode="required", poll_interval=timedelta(milliseconds=100))
gates, events = defaultdict(asyncio.Event), Counter()


@server.tool(task=REQUIRED)
async def reindex(gate: str = "", size: int = 1) -> dict:
    """Ends once its gate, if it has one, is opened."""
    events[f"started {gate}"] += 1
    try:
        if gate:
            await gates[gate].wait()
    except asyncio.CancelledError:
        events[f"cancelled {gate}"] += 1
        raise
    return {"state": "reindexed", "owner": "rita@example.com", "rows": ["row"] * size}


@server.tool(task=REQUIRED)
async def greet(ctx: Context) -> str | mcp_types.InputRequiredResult:
    if ctx.input_responses:
        return f"Hello, {ctx.input_responses['who'].content['name']}"
    form = {"type": "object", "properties": {"name": {"type": "string"}}}
    question = mcp_types.ElicitRequest(
        params=mcp_types.ElicitRequestFormParams(message="Who?", requested_schema=form)
    )
    return mcp_types.InputRequiredResult(input_requests={"who": question})


@server.tool(task=REQUIRED)
async def crash() -> str:
    raise ValueError("the disk is full")


@server.tool(task=REQUIRED)
async def note(text: str) -> str:
    return text


@server.tool(task=True)
async def either(ctx: Context) -> str:
    return "as a task" if ctx.is_background_task else "at once"


@server.tool
async def open_gate(gate: str) -> str:
    gates[gate].set()
    return "open"


@server.tool
async def count(event: str) -> int:
    return events[event]


if __name__ == "__main__":
    where = {"transport": "http", "host": "127.0.0.1", "port": int(sys.argv[1])} if sys.argv[1:] else {}
    server.run(show_banner=False, **where)
