"""The worker: an MCP server to clients, and a client to every backend."""
