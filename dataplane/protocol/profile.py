"""What the gateway says of itself, and of its callers' capabilities, on either side."""

from typing import Any

from dataplane.protocol.exchange import ClientProfile
from dataplane.protocol.revisions import MODERN
from toolway.version import VERSION

GATEWAY_INFO = {"name": "toolway", "version": VERSION}
# The extensions of MCP that the gateway acts on.
TASKS = "io.modelcontextprotocol/tasks"
APPS = "io.modelcontextprotocol/ui"
APP_SETTINGS = {"mimeTypes": ["text/html;profile=mcp-app"]}
# Opens a session in the modern era alone, for a tool that runs only as a task of the extension. No caller's
# profile is equal to it, since only the name and version of a caller's info are kept.
TASK_RUNNER = ClientProfile(MODERN, {"extensions": {TASKS: {}}}, GATEWAY_INFO | {"title": "toolway's tasks"})


def carried(capabilities: dict[str, Any]) -> dict[str, Any]:
    """A caller's capabilities, without its offer to run a server's questions as tasks of its own."""
    if "tasks" in capabilities:
        return {name: value for name, value in capabilities.items() if name != "tasks"}
    return capabilities


def extensions_in(capabilities: dict[str, Any]) -> dict[str, Any]:
    extensions = capabilities.get("extensions")
    return extensions if isinstance(extensions, dict) else {}


def declares(client: ClientProfile, extension: str) -> bool:
    return extension in extensions_in(client.capabilities)


def with_extension(client: ClientProfile, extension: str) -> ClientProfile:
    extensions: dict[str, Any] = {extension: {}} | extensions_in(client.capabilities)
    return ClientProfile(client.revision, client.capabilities | {"extensions": extensions}, client.info)


def without_extension(client: ClientProfile, extension: str) -> ClientProfile:
    if not declares(client, extension):
        return client
    others = {name: value for name, value in extensions_in(client.capabilities).items() if name != extension}
    return ClientProfile(client.revision, client.capabilities | {"extensions": others}, client.info)
