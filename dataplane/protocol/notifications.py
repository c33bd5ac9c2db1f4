"""The notifications that a worker acts on, on either side."""

from collections import deque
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


def dropped_logs(count: int) -> Params:
    """The log message that stands in for others."""
    said = f"The gateway dropped {count:,} log messages, which came faster than it could pass them on."
    return {"level": "warning", "logger": "toolway", "data": said}


class Backlog:
    """The newest notifications for a client. Later progress makes up for earlier, but lost logs are told."""

    def __init__(self, limit: int) -> None:
        self._waiting: deque[tuple[str, Params]] = deque(maxlen=limit)
        self._dropped = 0

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, method: str, params: Params) -> None:
        if len(self._waiting) == self._waiting.maxlen:
            self._dropped += self._waiting[0][0] == LOG
        self._waiting.append((method, params))

    def take(self) -> tuple[str, Params]:
        dropped, self._dropped = self._dropped, 0
        return (LOG, dropped_logs(dropped)) if dropped else self._waiting.popleft()
