"""Runs an agent framework with a scripted model, and prints as JSON what the model was given.

Usage: scripted_agent.py FRAMEWORK URL CALLS, where CALLS is a JSON list of tool names with their arguments.
It runs in the framework's own environment, and reaches no model provider.
"""

import asyncio
import json
import sys


async def pydantic_ai(url, calls):
    from pydantic_ai import Agent
    from pydantic_ai.mcp import MCPToolset
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    seen = {}

    def model(messages, info):
        if len(messages) == 1:
            seen["tools"] = {tool.name: tool.parameters_json_schema for tool in info.function_tools}
            return ModelResponse([ToolCallPart(name, arguments) for name, arguments in calls])
        seen["results"] = [part.model_response_str() for part in messages[-1].parts]
        return ModelResponse([TextPart("Done.")])

    await Agent(FunctionModel(model), toolsets=[MCPToolset(url)]).run("Go.")
    return seen


async def openai_agents(url, calls):
    from agents import Agent, RunConfig, Runner
    from agents.mcp import MCPServerStreamableHttp
    from agents.testing import ScriptedModel, assistant_message, function_call

    asked = [function_call(name, arguments, call_id=str(at)) for at, (name, arguments) in enumerate(calls)]
    model = ScriptedModel([asked, [assistant_message("Done.")]])
    async with MCPServerStreamableHttp({"url": url}, client_session_timeout_seconds=120) as server:
        agent = Agent(name="test", model=model, mcp_servers=[server])
        await Runner.run(agent, "Go.", run_config=RunConfig(tracing_disabled=True))
    last = model.calls[-1]
    return {
        "tools": {tool.name: tool.params_json_schema for tool in last.tools},
        "results": [json.dumps(item["output"]) for item in last.input if "output" in item],
    }


async def langchain(url, calls):
    from langchain.agents import create_agent
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langchain_mcp_adapters.client import MultiServerMCPClient

    seen = {}

    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **_):
            functions = (convert_to_openai_tool(tool)["function"] for tool in tools)
            seen["tools"] = {function["name"]: function["parameters"] for function in functions}
            return self

    asked = [{"name": name, "args": arguments, "id": str(at)} for at, (name, arguments) in enumerate(calls)]
    model = Model(messages=iter([AIMessage("", tool_calls=asked), AIMessage("Done.")]))
    tools = await MultiServerMCPClient({"toolway": {"transport": "streamable_http", "url": url}}).get_tools()
    state = await create_agent(model, tools).ainvoke({"messages": ["Go."]})
    return seen | {"results": [json.dumps(each.content) for each in state["messages"] if each.type == "tool"]}


if __name__ == "__main__":
    framework = {each.__name__: each for each in (pydantic_ai, openai_agents, langchain)}[sys.argv[1]]
    print(json.dumps(asyncio.run(framework(sys.argv[2], json.loads(sys.argv[3])))))
