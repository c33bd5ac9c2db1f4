"""MCP on the wire, for both sides of the worker. Nothing here does I/O."""
