"""The revisions of MCP. Their names are dates, so comparing them as strings orders them."""

MODERN = "2026-07-28"
LATEST_LEGACY = "2025-11-25"
# Newest first.
LEGACY = (LATEST_LEGACY, "2025-06-18", "2025-03-26", "2024-11-05")
SUPPORTED = (MODERN, *LEGACY)

# The keys of `_meta` that a modern request or result carries for one hop.
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_INFO_KEY = "io.modelcontextprotocol/clientInfo"
SERVER_INFO_KEY = "io.modelcontextprotocol/serverInfo"
LOG_LEVEL_KEY = "io.modelcontextprotocol/logLevel"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"

# Lowest first.
LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")


def is_modern(revision: str) -> bool:
    return revision >= MODERN
