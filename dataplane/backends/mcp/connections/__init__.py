"""One conversation with an MCP server, on each transport, and how it is opened."""
