"""How a link opens. Each end seals the other's random challenge under the keys of the edge worker's token.

An edge worker was sent those keys, and a central one derives them from the cluster's. So neither end needs
the control plane, the token itself never travels, and no greeting can be replayed.
"""

import asyncio
import os
from collections.abc import Callable
from typing import TypeVar

import msgspec

from dataplane.peers.frames import frame, next_frame
from toolway.secrets.sealing import KeyRing
from toolway.v1.status_pb2 import Member

# A stranger holds a connection to the relay port for this long at most.
GREETING_SECONDS = 10
# Before the other end has proved itself, nothing larger is read.
MAX_GREETING_BYTES = 512
CHALLENGE_BYTES = 16

T = TypeVar("T")


class Hello(msgspec.Struct):
    # The id of the worker token.
    edge: str
    worker: str
    allow_commands: bool
    challenge: bytes


class _Welcome(msgspec.Struct):
    worker: str
    challenge: bytes
    proof: bytes


async def _read(reader: asyncio.StreamReader, kind: type[T]) -> T:
    return msgspec.msgpack.decode(await next_frame(reader, MAX_GREETING_BYTES), type=kind)


async def greet(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    me: Member,
    keys: KeyRing,
    is_new: Callable[[str], bool],
) -> str | None:
    """The edge worker's side. Gives the central worker's id, or None if it has a link to that one already."""
    hello = Hello(me.edge, me.id, me.allow_commands, os.urandom(CHALLENGE_BYTES))
    writer.write(frame(hello))
    welcome = await _read(reader, _Welcome)
    keys.open(welcome.proof, b"relay centre " + hello.challenge)
    if not is_new(welcome.worker):
        return None
    writer.write(frame(keys.seal(b"", b"relay edge " + welcome.challenge)))
    return welcome.worker


async def welcome(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, me: str, keys_of: Callable[[str], KeyRing]
) -> Hello:
    """The central worker's side. `keys_of` raises ConnectionError for a token that does not stand."""
    hello = await _read(reader, Hello)
    keys, challenge = keys_of(hello.edge), os.urandom(CHALLENGE_BYTES)
    writer.write(frame(_Welcome(me, challenge, keys.seal(b"", b"relay centre " + hello.challenge))))
    keys.open(await _read(reader, bytes), b"relay edge " + challenge)
    return hello
