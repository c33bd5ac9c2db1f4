"""What the gateway does for each MCP method."""
