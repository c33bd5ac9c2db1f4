"""What a caller without a token can make a service read, and how long it can stay."""

import asyncio
import contextlib

import anyio
import grpc
import pytest

from controlplane.console.web import serving
from tests.support.control import PATIENCE, TOKENS, refused
from tests.support.gateway import free_port
from toolway.net import rpc
from toolway.options import ControlOptions, Tls

pytestmark = pytest.mark.anyio

CHECK, WATCH = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
REFLECT = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
SERVING = b"\x08\x01"
# No parser takes this, so a method that reads it fails.
GARBAGE = b"\xff" * (8 << 20)
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"


async def is_closed_after(port, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with anyio.move_on_after(30) as waiting, contextlib.suppress(ConnectionError):
        writer.write(data)
        await reader.read()
    writer.close()
    return not waiting.cancelled_caught


async def test_the_control_plane_reads_no_request_of_a_stranger(plane):
    check = plane.channel.unary_unary(CHECK)
    assert await check(GARBAGE) == SERVING
    assert await plane.channel.unary_stream(WATCH)(GARBAGE[:9]).read() == SERVING
    with refused("UNAUTHENTICATED", "Reflection needs"):
        await plane.channel.unary_stream(REFLECT)(GARBAGE).read()
    assert await check(b"\n\x10toolway.v1.Admin", metadata=rpc.bearer(TOKENS.read_only)) == SERVING
    with refused("NOT_FOUND"):
        await check(b"\n\x05other", metadata=rpc.bearer(TOKENS.read_only))


async def test_a_server_that_reads_before_it_knows_takes_small_requests_and_does_not_wait_long():
    async def echo(request, context):
        await asyncio.sleep(0.4)
        return request

    server, port = rpc.server("127.0.0.1:0", Tls(), stranger_seconds=0.3)
    methods = {"Echo": grpc.unary_unary_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Slow", methods)])
    await server.start()
    try:
        async with rpc.channel(f"127.0.0.1:{port}", Tls()) as channel:
            assert await channel.unary_unary("/test.Slow/Echo")(b"hi", wait_for_ready=True) == b"hi"
            for method in ("/test.Slow/Echo", CHECK, WATCH, REFLECT):
                assert await channel.unary_stream(method)(GARBAGE).code() is not grpc.StatusCode.OK
                silent = channel.stream_stream(method)(timeout=PATIENCE)
                assert await silent.details() == "The call took over 0.3 s."
        assert await is_closed_after(port, b"")
        assert await is_closed_after(port, HTTP2_PREFACE)
    finally:
        await server.stop(None)


@pytest.mark.parametrize(
    ("seconds", "sent"),
    [
        (0.1, b""),
        (0.1, b"GET / HTTP/1.1\r\nHost: loc"),
        (0.1, b"POST /other HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n1"),
        (PATIENCE, b"GET / HTTP/1.1\r\nX: " + b"x" * (1 << 20)),
    ],
    ids=["silence", "half a head", "half a body", "an endless head"],
)
async def test_the_console_ends_a_connection_that_shows_no_token(tmp_path, seconds, sent):
    port = free_port()
    options = ControlOptions(listen="", data_dir=tmp_path, console_listen=f"127.0.0.1:{port}")
    async with serving(None, None, options, seconds):
        assert await is_closed_after(port, sent)
