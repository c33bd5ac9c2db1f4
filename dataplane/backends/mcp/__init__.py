"""An MCP server as a backend, whatever its transport and revision."""
