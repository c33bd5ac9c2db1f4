import socket

import pytest

from toolway.errors import UserError
from toolway.net import rpc
from toolway.options import Tls

pytestmark = pytest.mark.anyio


async def test_a_port_in_use_is_named_with_the_cause():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(
            UserError, match=f"Port {taken.getsockname()[1]} on 127.0.0.1, for gRPC, is in use"
        ):
            rpc.server(listen, Tls())


async def test_two_servers_never_share_a_port():
    first, port = rpc.server("127.0.0.1:0", Tls())
    await first.start()
    with pytest.raises(UserError, match="in use"):
        rpc.server(f"127.0.0.1:{port}", Tls())
    await first.stop(None)


@pytest.mark.parametrize("listen", ["0.0.0.0:0", "[::]:0", "gateway.test:0"])
async def test_a_port_beyond_loopback_needs_tls_or_consent(listen):
    with pytest.raises(UserError, match="--plaintext"):
        rpc.server(listen, Tls())
