"""The private names of aiohttp that the HTTP client uses. A release that renames one must fail here."""

import ast
import asyncio
import inspect

import aiohttp
import pytest
from aiohttp.client_proto import ResponseHandler

from dataplane.backends.transport import dialer, http
from tests.support.servers.raw_http import RawServer
from toolway.v1.backend_pb2 import Backend

pytestmark = pytest.mark.anyio


def private_names(tree, holder):
    reads = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {node.attr for node in reads if ast.unparse(node.value) == holder and node.attr.startswith("_")}


async def test_every_private_name_that_the_client_uses_exists():
    handler, connector = ResponseHandler(asyncio.get_running_loop()), aiohttp.TCPConnector()
    try:
        for source, holder, instance in [
            (http, "protocol", handler),
            (dialer._Handler, "self", handler),
            (dialer, "connector", connector),
        ]:
            names = private_names(ast.parse(inspect.getsource(source)), holder)
            assert names
            assert [name for name in names if not hasattr(instance, name)] == []
    finally:
        await connector.close()


async def test_the_connector_makes_its_connections_with_our_handler():
    """Assigning to `_factory` would go on succeeding after aiohttp had stopped reading it."""
    async with RawServer(None) as server:
        ours = dialer.Dialer(Backend())
        connection = await ours.connect(ours.route(dialer.URL(server.url), None))
        protocol = connection.protocol
        connection.close()
        await ours.close()
    assert type(protocol) is dialer._Handler
