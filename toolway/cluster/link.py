"""A member's link to the control plane, for calls and streams beside the config stream."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import anyio
import grpc
from google.protobuf.message import Message

from toolway.errors import Refused

T = TypeVar("T")

# The pause before a stream that has ended starts again.
REWATCH_SECONDS = 0.2


class ControlLink(Protocol):
    metadata: tuple[tuple[str, str], ...]

    @property
    def channel(self) -> grpc.aio.Channel: ...

    async def link_ended(self) -> None: ...


class Unanswered(Exception):
    """The control plane failed or was not reached, so trying again may help."""

    def __init__(self, error: grpc.aio.AioRpcError) -> None:
        super().__init__(error.details())
        self.is_late = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED


@dataclass(frozen=True)
class ControlService:
    """The unary methods of one of the control plane's services."""

    link: ControlLink
    stub: Callable[[grpc.aio.Channel], Any]
    seconds: float
    # The codes with which the service says that trying again would not help.
    refusals: tuple[grpc.StatusCode, ...]

    async def call(self, method: str, request: Message) -> Any:
        """Raises Refused with the control plane's words, or Unanswered."""
        call = getattr(self.stub(self.link.channel), method)
        try:
            return await call(request, metadata=self.link.metadata, timeout=self.seconds)
        except grpc.aio.AioRpcError as error:
            raise (Refused(error.details()) if error.code() in self.refusals else Unanswered(error)) from None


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
