"""HTTP headers that more than one service must agree on. Names are in lower case."""

import base64
from collections.abc import Callable, Mapping

# Takes a request's method, URL, headers and body, and gives the headers that sign it.
Sign = Callable[[str, str, Mapping[str, str], bytes | None], Mapping[str, str]]

# The HTTP client writes these itself. Whoever set them could address another host or append a request.
CONNECTION_HEADERS = frozenset(
    {
        "connection",
        "content-length",
        "expect",
        "host",
        "keep-alive",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    }
)
# The gateway writes these for MCP, and another value would break the exchange.
MCP_HEADERS = frozenset({"last-event-id", "mcp-method", "mcp-name", "mcp-protocol-version", "mcp-session-id"})
# Only the config may give these a value. Neither a caller's header nor a tool's argument may.
CREDENTIAL_HEADERS = frozenset({"authorization", "proxy-authorization"})


def basic_authorization(pair: str) -> str:
    """The value of an `Authorization` header for `user:password`."""
    return f"Basic {base64.b64encode(pair.encode()).decode()}"
