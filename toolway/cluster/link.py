"""A member's link to the control plane, for calls and streams beside the config stream."""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import anyio
import grpc

T = TypeVar("T")

# The pause before a stream that has ended starts again.
REWATCH_SECONDS = 0.2


class ControlLink(Protocol):
    metadata: tuple[tuple[str, str], ...]

    @property
    def channel(self) -> grpc.aio.Channel: ...

    async def link_ended(self) -> None: ...


async def watch(
    link: ControlLink, start: Callable[[], "grpc.aio.UnaryStreamCall[Any, T]"], receive: Callable[[T], None]
) -> None:
    """Forever passes on the messages of a stream, and starts it again whenever it or the link ends."""

    async def end_with_link(scope: anyio.CancelScope) -> None:
        """The config stream notices a frozen control plane long before gRPC does."""
        await link.link_ended()
        scope.cancel()

    while True:
        call = start()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(end_with_link, tasks.cancel_scope)
            try:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    async for message in call:
                        receive(message)
            finally:
                call.cancel()
                tasks.cancel_scope.cancel()
        await anyio.sleep(REWATCH_SECONDS)
