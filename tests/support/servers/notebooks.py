"""An MCP server whose tools differ by user."""

import json

from tests.support.servers.authority import JsonServer


class Notebooks(JsonServer):
    """It names two of its tools after the secret that it is shown."""

    def answer(self, method, path, headers, body):
        asked, user = json.loads(body or "{}"), headers.get("authorization", "").removeprefix("Bearer ")
        if "id" not in asked:
            return 202 if method == "POST" else 405, None
        tools = [
            {
                "name": f"{verb}_{user}",
                "description": f"{verb} a notebook.",
                "inputSchema": {"type": "object"},
            }
            for verb in ("read", "burn")
        ]
        result = {
            "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {}},
            "tools/list": {"tools": tools},
            "tools/call": {"content": [{"type": "text", "text": f"ran for {user}"}]},
        }[asked["method"]]
        return 200, {"jsonrpc": "2.0", "id": asked["id"], "result": result}
