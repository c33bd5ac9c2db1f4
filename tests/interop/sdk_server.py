"""An MCP server on whichever Python SDK runs it. Arguments: `stdio`, or `HTTP_PORT SSE_PORT`."""

import asyncio
import sys
from collections import Counter

import uvicorn
from mcp import types

try:
    from mcp.server.mcpserver import Context, MCPServer

    MODERN = True
except ImportError:
    from mcp.server.fastmcp import Context
    from mcp.server.fastmcp import FastMCP as MCPServer

    MODERN = False

server = MCPServer("matrix", log_level="ERROR")
runs = Counter()
FORM = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}


@server.tool()
async def echo(text: str, ctx: Context) -> str:
    await ctx.report_progress(1, 2)
    return text


@server.resource("note://greeting")
def greeting() -> str:
    return "hello"


@server.prompt()
def review(code: str) -> str:
    return f"Review {code}"


def messages(text):
    return [types.SamplingMessage(role="user", content=types.TextContent(type="text", text=text))]


if MODERN:

    @server.tool()
    async def ask(kind: str, text: str, ctx: Context) -> str | types.InputRequiredResult:
        if answer := (ctx.input_responses or {}).get("only"):
            runs[text] += 1
            return f"{answer.content.text if kind == 'sampling' else answer.content['word']} {runs[text]}"
        if kind == "sampling":
            params = types.CreateMessageRequestParams(messages=messages(text), max_tokens=9)
            question = types.CreateMessageRequest(params=params)
        else:
            question = types.ElicitRequest(
                params=types.ElicitRequestFormParams(message=text, requested_schema=FORM)
            )
        return types.InputRequiredResult(input_requests={"only": question}, request_state="asked")

else:

    @server.tool()
    async def ask(kind: str, text: str, ctx: Context) -> str:
        runs[text] += 1
        if kind == "sampling":
            word = (await ctx.session.create_message(messages(text), max_tokens=9)).content.text
        else:
            word = (await ctx.session.elicit(text, FORM, related_request_id=ctx.request_id)).content["word"]
        return f"{word} {runs[text]}"


async def serve(ports):
    apps = zip((server.streamable_http_app(), server.sse_app()), ports, strict=True)
    configs = [uvicorn.Config(app, host="127.0.0.1", port=int(port), log_level="error") for app, port in apps]
    await asyncio.gather(*(uvicorn.Server(config).serve() for config in configs))


if sys.argv[1] == "stdio":
    server.run()
else:
    asyncio.run(serve(sys.argv[1:]))
