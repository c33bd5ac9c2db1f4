"""The worker's calls to the control plane's SignIns service."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import anyio
import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from toolway.v1.sign_in_pb2_grpc import SignInsStub

# The control plane may itself be waiting for a slow issuer. Clients give up after about a minute.
RPC_SECONDS = 50
# Anyone can cause these calls, so a worker has only so many in flight. Further ones get 503.
MAX_IN_FLIGHT = 200
REWATCH_SECONDS = 0.2

_REFUSALS = (
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.NOT_FOUND,
)


class Link(Protocol):
    metadata: tuple[tuple[str, str], ...]

    @property
    def channel(self) -> grpc.aio.Channel: ...

    async def link_ended(self) -> None: ...


class Refused(Exception):
    """Trying again would not help. The message is for the user."""


class Unavailable(Exception):
    """Trying again may help. The message is for the user."""


class Control:
    def __init__(self, link: Link) -> None:
        self._link, self._in_flight = link, 0

    async def call(self, method: str, request: Message) -> Any:
        if self._in_flight >= MAX_IN_FLIGHT:
            raise Unavailable("Too many sign-ins are under way.")
        self._in_flight += 1
        try:
            call = getattr(SignInsStub(self._link.channel), method)
            return await call(request, metadata=self._link.metadata, timeout=RPC_SECONDS)
        except grpc.aio.AioRpcError as error:
            if error.code() in _REFUSALS:
                raise Refused(error.details()) from None
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise Unavailable(error.details()) from None
            raise Unavailable("The gateway's control plane cannot be reached.") from None
        finally:
            self._in_flight -= 1

    async def watch_ended(self, receive: Callable[[Mapping[str, int]], None]) -> None:
        """Forever passes on the sign-ins that end, each with the expiry of its last token."""
        while True:
            call = SignInsStub(self._link.channel).WatchEndedSignIns(Empty(), metadata=self._link.metadata)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._end_with_link, tasks.cancel_scope)
                try:
                    with contextlib.suppress(grpc.aio.AioRpcError):
                        async for ended in call:
                            receive(ended.until)
                finally:
                    call.cancel()
                    tasks.cancel_scope.cancel()
            await asyncio.sleep(REWATCH_SECONDS)

    async def _end_with_link(self, scope: anyio.CancelScope) -> None:
        """The config stream notices a frozen control plane long before gRPC does."""
        await self._link.link_ended()
        scope.cancel()
