"""The notifications that a worker acts on, on either side."""

from typing import Any

from dataplane.protocol.exchange import Params
from dataplane.protocol.jsonrpc import read
from dataplane.protocol.revisions import LOG_LEVELS

CANCELLED = "notifications/cancelled"
PROGRESS = "notifications/progress"
LOG = "notifications/message"
ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
TOOLS_CHANGED = "notifications/tools/list_changed"
PROMPTS_CHANGED = "notifications/prompts/list_changed"
RESOURCES_CHANGED = "notifications/resources/list_changed"
RESOURCE_UPDATED = "notifications/resources/updated"
TASK_CHANGED = "notifications/tasks/status"
ROOTS_CHANGED = "notifications/roots/list_changed"


def is_loud_enough(params: Params, lowest: str | None) -> bool:
    """Whether a log message reaches the lowest level that its reader wants. An unknown level always does."""
    level = read(params.get("level"), Any)
    if lowest not in LOG_LEVELS or level not in LOG_LEVELS:
        return True
    return LOG_LEVELS.index(level) >= LOG_LEVELS.index(lowest)
