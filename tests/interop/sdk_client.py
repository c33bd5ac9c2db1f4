"""An MCP client on whichever Python SDK runs it. It tries backends through a gateway, and prints what it saw.

Its argument is JSON: the gateway's `url`, the `command` of `toolway connect`, and `trials`, which maps
each transport to the backends to try over it and the kinds of question to ask of each.
"""

import asyncio
import contextlib
import inspect
import json
import secrets
import sys

import mcp
from mcp import types
from mcp.client import streamable_http
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client

PLAN = json.loads(sys.argv[1])


async def sample(context, params):
    answer = types.TextContent(type="text", text=params.messages[0].content.text.upper())
    return types.CreateMessageResult(role="assistant", content=answer, model="none")


async def elicit(context, params):
    return types.ElicitResult(action="accept", content={"word": params.message.upper()})


@contextlib.asynccontextmanager
async def connected(transport):
    url, callbacks = PLAN["url"] + "?tools=all", {"sampling_callback": sample}
    if hasattr(types, "ElicitResult"):
        callbacks["elicitation_callback"] = elicit
    program, *words = PLAN["command"]
    child = mcp.StdioServerParameters(command=program, args=[*words, url])
    if hasattr(mcp, "Client"):
        async with mcp.Client(child if transport == "stdio" else url, **callbacks) as client:
            yield client, client.protocol_version
        return
    if transport == "http":
        streams = streamable_http.streamablehttp_client(url)
    else:
        streams = stdio_client(child) if transport == "stdio" else sse_client(url.replace("/mcp", "/sse"))
    async with (
        streams as (incoming, outgoing, *_),
        mcp.ClientSession(incoming, outgoing, **callbacks) as session,
    ):
        yield session, (await session.initialize()).protocolVersion


async def trial(client, backend, kinds):
    async def call(name, **arguments):
        async def on_progress(*_):
            pass

        takes_progress = "progress_callback" in inspect.signature(client.call_tool).parameters
        extra = {"progress_callback": on_progress} if takes_progress else {}
        return (await client.call_tool(f"{backend}__{name}", arguments, **extra)).content[0].text

    seen = {"echo": await call("echo", text="héllo")}
    for kind in kinds:
        text = f"q{secrets.token_hex(4)}"
        seen[kind] = (await call("ask", kind=kind, text=text)).replace(text.upper(), "answer")
    prompt = await client.get_prompt(f"{backend}__review", {"code": "this"})
    return seen | {"prompt": prompt.messages[0].content.text}


async def main():
    report = {}
    for transport, backends in PLAN["trials"].items():
        async with connected(transport) as (client, revision):
            seen = report[transport] = {"revision": revision}
            seen["tools"] = [tool.name for tool in (await client.list_tools()).tools]
            for backend, kinds in backends.items():
                try:
                    seen[backend] = await asyncio.wait_for(trial(client, backend, kinds), 90)
                except Exception as error:
                    seen[backend] = repr(error)
    print(json.dumps(report))


asyncio.run(main())
