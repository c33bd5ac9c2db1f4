"""The backend side of a worker: connections, replicas, limits, and MCP as a client speaks it.

`mount.py` holds a backend. `rest/` and `mcp/` turn a call into an operation of `outbound.py`, which runs it
on the parts in `transport/`.
"""
