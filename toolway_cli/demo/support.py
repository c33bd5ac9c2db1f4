"""The demo's MCP server: a support desk with a handbook and tickets, on stdio."""

import json
import sys
from typing import Any

HANDBOOK = {
    "refunds": "Refund a delivered order within 30 days. A damaged item needs no return.",
    "shipping": "Orders ship on the next working day: by post up to 2 kg, and by courier above that.",
    "brewing": "Brew green tea for 2 minutes at 75 C, and black tea for 4 minutes at 95 C.",
}
TICKETS: list[dict[str, Any]] = [{"id": 1, "subject": "The teapot of ord_1001 arrived cracked", "open": True}]


def _tool(name: str, description: str, read_only: bool, **arguments: str) -> dict[str, Any]:
    properties = {argument: {"type": kind} for argument, kind in arguments.items()}
    return {
        "name": name,
        "description": description,
        "inputSchema": {"type": "object", "properties": properties, "required": list(arguments)},
        "annotations": {"readOnlyHint": read_only, "destructiveHint": False},
    }


TOOLS = [
    _tool("search_handbook", "Look up the shop's rules and advice in the handbook.", True, query="string"),
    _tool("list_tickets", "List customers' support tickets and complaints.", True),
    _tool("create_ticket", "Open a support ticket about a customer's problem.", False, subject="string"),
    _tool("close_ticket", "Mark a support ticket as solved.", False, ticket_id="integer"),
]


def _call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    match name, arguments:
        case "search_handbook", {"query": str(query)}:
            words = [word for word in query.lower().split() if len(word) > 2]
            pages = HANDBOOK.items()
            found: Any = {
                topic: text for topic, text in pages if any(w in f"{topic} {text.lower()}" for w in words)
            }
        case "list_tickets", _:
            found = {"tickets": TICKETS}
        case "create_ticket", {"subject": str(subject)}:
            TICKETS.append(found := {"id": len(TICKETS) + 1, "subject": subject, "open": True})
        case "close_ticket", {"ticket_id": int(number)} if 0 < number <= len(TICKETS):
            (found := TICKETS[number - 1])["open"] = False
        case _:
            return {
                "content": [{"type": "text", "text": "An argument is missing or wrong."}],
                "isError": True,
            }
    return {"content": [{"type": "text", "text": json.dumps(found)}], "structuredContent": found}


def _answer(method: str, params: dict[str, Any]) -> dict[str, Any] | None:
    match method:
        case "initialize":
            return {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}, "resources": {}},
                "serverInfo": {"name": "Support desk", "version": "1"},
            }
        case "ping":
            return {}
        case "tools/list":
            return {"tools": TOOLS}
        case "tools/call":
            return _call(params["name"], params.get("arguments") or {})
        case "resources/list":
            return {"resources": [{"uri": f"handbook://{topic}", "name": topic} for topic in HANDBOOK]}
        case "resources/templates/list":
            return {"resourceTemplates": []}
        case "resources/read" if text := HANDBOOK.get(params["uri"].removeprefix("handbook://")):
            return {"contents": [{"uri": params["uri"], "mimeType": "text/plain", "text": text}]}
    return None


def main() -> None:
    for message in map(json.loads, sys.stdin.buffer):
        if "id" in message and "method" in message:
            result = _answer(message["method"], message.get("params") or {})
            code = -32002 if message["method"] == "resources/read" else -32601
            outcome = (
                {"error": {"code": code, "message": "Not found"}} if result is None else {"result": result}
            )
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"]} | outcome), flush=True)


if __name__ == "__main__":
    main()
