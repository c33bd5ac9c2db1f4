"""What each MCP method is. Code that treats some methods differently from others asks this table."""

from typing import NamedTuple


class Method(NamedTuple):
    # The eras in which a client may send it.
    legacy: bool = True
    modern: bool = True
    # It runs a tool. Its failures are results, so that the model reads why, and no worker sends it again.
    runs_tool: bool = False
    # It changes nothing at a backend, so the backend may be sent it twice.
    safe: bool = False
    # A server may ask its caller a question while it runs.
    asks: bool = False
    # The parameter that the `Mcp-Name` header repeats.
    named_by: str = ""
    # A modern result must say for how long and by whom it may be cached.
    cacheable: bool = False
    # Its response is a stream that stays open, so nothing waits for it to end.
    endless: bool = False
    # A server is silent on it until other work is done, so only `max_timeout` bounds it.
    waits: bool = False


METHODS = {
    "tools/call": Method(runs_tool=True, asks=True, named_by="name"),
    "tools/list": Method(safe=True, cacheable=True),
    "prompts/get": Method(asks=True, named_by="name"),
    "prompts/list": Method(safe=True, cacheable=True),
    "resources/read": Method(asks=True, named_by="uri", cacheable=True),
    "resources/list": Method(safe=True, cacheable=True),
    "resources/templates/list": Method(safe=True, cacheable=True),
    "completion/complete": Method(safe=True),
    "tasks/get": Method(safe=True, named_by="taskId"),
    "tasks/result": Method(modern=False, safe=True, asks=True, waits=True),
    "tasks/update": Method(legacy=False, named_by="taskId"),
    "tasks/cancel": Method(named_by="taskId"),
    "ping": Method(modern=False, safe=True),
    "logging/setLevel": Method(modern=False),
    "resources/subscribe": Method(modern=False),
    "resources/unsubscribe": Method(modern=False),
    "server/discover": Method(legacy=False, cacheable=True),
    "subscriptions/listen": Method(legacy=False, endless=True),
}

# The table's columns, in the form that is quickest to ask on every call.
RUNS_TOOL = frozenset(name for name, method in METHODS.items() if method.runs_tool)
ABOUT_A_TASK = frozenset(name for name in METHODS if name.startswith("tasks/"))
SAFE = frozenset(name for name, method in METHODS.items() if method.safe)
ASKING = frozenset(name for name, method in METHODS.items() if method.asks)
CACHEABLE = frozenset(name for name, method in METHODS.items() if method.cacheable)
ENDLESS = frozenset(name for name, method in METHODS.items() if method.endless)
WAITING = frozenset(name for name, method in METHODS.items() if method.waits)
NAMED_BY = {name: method.named_by for name, method in METHODS.items() if method.named_by}
