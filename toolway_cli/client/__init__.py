"""The commands that speak MCP to the gateway, as an agent does."""
