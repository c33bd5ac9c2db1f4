"""Outgoing server-sent events."""

from dataplane.protocol.jsonrpc import one_line

KEEP_ALIVE = b": keep-alive\n\n"


def event(data: bytes, name: bytes = b"message") -> bytes:
    """No data gives a keep-alive."""
    if not data:
        return KEEP_ALIVE
    return b"event: %b\ndata: %b\n\n" % (name, one_line(data))
