"""The worker's listener uses names of uvicorn that are not its public API. These fail when one goes away."""

import asyncio
import inspect

import pytest
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from dataplane.http.coalescing import CoalescedWrites
from toolway.net.asgi_server import EmbeddedServer
from toolway.options import Tls

pytestmark = pytest.mark.anyio


async def test_the_server_and_its_protocol_have_what_the_listener_reads_and_sets():
    server = EmbeddedServer(lambda scope, receive, send: None, Tls())
    protocol = HttpToolsProtocol(server.config, server.server_state, {}, asyncio.get_running_loop())
    assert {"cycle", "scope", "transport", "loop", "flow", "pipeline"} <= vars(protocol).keys()
    assert "scope" in inspect.signature(RequestResponseCycle).parameters
    assert {"timeout_lame_duck", "http_protocol_class", "ssl"} <= vars(server.config).keys()
    assert {"started", "should_exit"} <= vars(server).keys()
    assert server.server_state.tasks == set()


def test_the_stand_in_for_a_transport_has_each_method_that_uvicorn_calls():
    source = inspect.getsource(inspect.getmodule(HttpToolsProtocol))
    called = {piece.partition("(")[0] for piece in source.split("self.transport.")[1:]}
    # Only an upgrade to WebSocket asks for these, and the listener offers none.
    assert called - {"set_protocol", "get_protocol"} <= set(dir(CoalescedWrites))
    assert "write" in called
