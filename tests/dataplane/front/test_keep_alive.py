import asyncio
from functools import partial

import pytest

from dataplane.fairness.memory import Memory
from dataplane.front.connection import Connection
from dataplane.http.asgi import ADMITTED, Response
from dataplane.http.coalescing import Outbox
from toolway.net.asgi_server import EmbeddedServer
from toolway.options import Tls

pytestmark = pytest.mark.anyio

KEEP_ALIVE_SECONDS = 0.1


async def slow_echo(scope, receive, send):
    scope["state"][ADMITTED]("identity:ada")
    await asyncio.sleep(2 * KEEP_ALIVE_SECONDS)
    await Response(receive, send).whole(200, scope["raw_path"])


@pytest.mark.parametrize("paths", [[b"/one"], [b"/one", b"/two"]], ids=["alone", "pipelined"])
async def test_a_connection_is_closed_when_idle_and_never_during_a_request(paths):
    server = EmbeddedServer(slow_echo, Tls(), timeout_keep_alive=KEEP_ALIVE_SECONDS)
    connection = partial(Connection, Memory(), Outbox(), server.config, server.server_state, {})
    async with await asyncio.get_running_loop().create_server(connection, "127.0.0.1", 0) as listener:
        reader, writer = await asyncio.open_connection(*listener.sockets[0].getsockname())
        writer.write(b"".join(b"GET %b HTTP/1.1\r\nHost: here\r\n\r\n" % path for path in paths))
        async with asyncio.timeout(30):
            responses = (await reader.read()).split(b"HTTP/1.1 200 OK")[1:]
        writer.close()
    assert [response.partition(b"\r\n\r\n")[2] for response in responses] == paths
