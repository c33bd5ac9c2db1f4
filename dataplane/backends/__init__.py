"""The backend side of a worker: connections, replicas, limits, and MCP as a client speaks it."""
