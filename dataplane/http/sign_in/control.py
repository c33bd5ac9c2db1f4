"""The worker's calls to the control plane's SignIns service."""

from typing import Any

import grpc
from google.protobuf.message import Message

from toolway.cluster.link import ControlLink
from toolway.v1.sign_in_pb2_grpc import SignInsStub

# The control plane may itself be waiting for a slow issuer. Clients give up after about a minute.
RPC_SECONDS = 50
# Anyone can cause these calls, so a worker has only so many in flight. Further ones get 503.
MAX_IN_FLIGHT = 200

_REFUSALS = (
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.NOT_FOUND,
)


class Refused(Exception):
    """Trying again would not help. The message is for the user."""


class Unavailable(Exception):
    """Trying again may help. The message is for the user."""


class Control:
    def __init__(self, link: ControlLink) -> None:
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
