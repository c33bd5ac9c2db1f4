"""Nobody without a token keeps a connection, or has a large body read."""

import socket


def connect(site):
    return socket.create_connection(("127.0.0.1", site.gateway.port), 60)


def until_closed(link):
    with link, link.makefile("rb") as stream:
        try:
            return stream.read()
        except ConnectionResetError:
            return b""


def test_only_an_admitted_caller_keeps_a_connection(site):
    silent, slow, health, kept = (connect(site) for _ in range(4))
    slow.sendall(b"POST /mcp HTTP/1.1\r\nHost: 127.0.0.1\r\nX-Slow: ")
    health.sendall(b"GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
    request = f"PUT /mcp HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {site.keys['alice']}\r\n"
    kept.sendall(request.encode() + b"\r\n")
    assert until_closed(health).startswith(b"HTTP/1.1 200")
    assert (until_closed(silent), until_closed(slow)) == (b"", b"")
    kept.sendall(request.encode() + b"Connection: close\r\n\r\n")
    assert until_closed(kept).count(b"HTTP/1.1 405") == 2


def test_the_body_behind_a_bad_token_is_not_read(site):
    size, sent = 1 << 30, 0
    with connect(site) as link:
        head = "POST /mcp HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer no\r\n"
        link.sendall(f"{head}Content-Length: {size}\r\n\r\n".encode())
        assert link.recv(12) == b"HTTP/1.1 401"
        try:
            while sent < size:
                sent += link.send(bytes(1 << 20))
        except OSError:
            pass
    assert sent < 32 << 20


def test_very_many_values_are_refused_except_as_a_tools_arguments(site):
    client, many = site.client(), [0] * 600_000
    assert client.start("prompts/get", name="old__any", arguments={"a": many}).status == 413
    assert client.start("tools/call", name="old__count", _meta={"a": many}).status == 413
    assert client.http(body=many).status == 413
    assert client.text("old__count", {"a": many}) == "1"
