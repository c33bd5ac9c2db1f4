"""What the gateway says of itself, and of its callers' capabilities, on either side."""

from typing import Any

from toolway.version import VERSION

GATEWAY_INFO = {"name": "toolway", "version": VERSION}
_TASKS_EXTENSION = "io.modelcontextprotocol/tasks"


def carried(capabilities: dict[str, Any]) -> dict[str, Any]:
    """A caller's capabilities, without tasks, which the gateway does not route."""
    extensions = capabilities.get("extensions")
    if isinstance(extensions, dict) and _TASKS_EXTENSION in extensions:
        extensions = {name: value for name, value in extensions.items() if name != _TASKS_EXTENSION}
        capabilities = capabilities | {"extensions": extensions}
    if "tasks" in capabilities:
        capabilities = {name: value for name, value in capabilities.items() if name != "tasks"}
    return capabilities
