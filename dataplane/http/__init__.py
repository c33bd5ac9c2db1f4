"""HTTP towards clients, below MCP: requests, responses, bodies and disconnects."""
