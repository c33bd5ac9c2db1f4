"""Runs a task with a real client: FastMCP's of the extension, or the Python SDK's of 2025-11-25."""

import asyncio
import json
import sys


async def with_fastmcp(url, key, tool, arguments):
    from fastmcp import Client
    from fastmcp_tasks import call_tool_task

    async with Client(url, auth=key) as client:
        task = await call_tool_task(client, tool, arguments)
        return await task.result()


async def with_sdk(url, key, tool, arguments):
    import httpx
    from mcp import ClientSession
    from mcp.client.streamable_http import streamable_http_client
    from mcp.types import CallToolResult

    http = httpx.AsyncClient(headers={"Authorization": f"Bearer {key}"}, timeout=60)
    async with (
        streamable_http_client(url, http_client=http) as (read, write, _),
        ClientSession(read, write) as session,
    ):
        await session.initialize()
        task_id = (await session.experimental.call_tool_as_task(tool, arguments)).task.taskId
        async for _ in session.experimental.poll_task(task_id):
            pass
        return await session.experimental.get_task_result(task_id, CallToolResult)


if __name__ == "__main__":
    client, url, key, tool, arguments = sys.argv[1:]
    run = {"fastmcp": with_fastmcp, "sdk": with_sdk}[client]
    print(asyncio.run(run(url, key, tool, json.loads(arguments))).content[0].text)
