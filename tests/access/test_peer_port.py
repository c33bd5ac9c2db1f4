"""The port on which workers pass requests to each other."""

import asyncio
import contextlib
import dataclasses
import socket
from types import SimpleNamespace

import pytest

from dataplane.peers import frames
from dataplane.peers.server import PeerServer
from tests.support.certificates import authority
from toolway.options import Tls
from toolway.secrets.sealing import KeyRing

pytestmark = pytest.mark.anyio

KEYS = KeyRing([b"k" * 32])
REQUEST = frames.frame(frames.Forwarded("POST", "/mcp", b"", {}, b"{}"))


def greeting(keys=KEYS, worker="me"):
    sealed = keys.seal(b"", frames.greeting_purpose(worker))
    return len(sealed).to_bytes(4) + sealed


async def is_served(first_bytes, tls=Tls(), client_tls=Tls()):  # noqa: B008
    served = []

    async def handle(request, response):
        served.append(request)
        await response.whole(200)

    port = PeerServer(SimpleNamespace(keys=KEYS, me=SimpleNamespace(id="me")), handle, read_held=None)
    listener = socket.create_server(("127.0.0.1", 0))
    await port.start(listener, tls)
    with contextlib.suppress(*frames.BROKEN):
        context = frames.tls_context(client_tls, server=False)
        reader, writer = await asyncio.open_connection(*listener.getsockname(), ssl=context)
        with contextlib.closing(writer):
            writer.write(first_bytes + REQUEST)
            for _ in range(2):
                await frames.next_frame(reader)
    await port.close()
    return bool(served)


async def test_only_a_greeting_sealed_for_this_worker_opens_the_peer_port():
    assert await is_served(greeting())
    for other in (b"", greeting(KeyRing([b"x" * 32])), greeting(worker="other"), b"\xff\xff\xff\xff"):
        assert not await is_served(other)


async def test_with_a_ca_a_peer_also_needs_a_certificate_from_it(tmp_path):
    ours, theirs = authority(tmp_path, "ours"), authority(tmp_path, "theirs")
    assert await is_served(greeting(), ours, ours)
    assert not await is_served(greeting(), ours, dataclasses.replace(theirs, ca=ours.ca))
    assert not await is_served(greeting(), ours)
