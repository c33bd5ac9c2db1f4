"""The worker's calls to the control plane's SignIns service."""

from typing import Any

import grpc
from google.protobuf.message import Message

from toolway.cluster.link import ControlLink, ControlService, Unanswered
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


class Unavailable(Exception):
    """Trying again may help. The message is for the user."""


class Control:
    def __init__(self, link: ControlLink) -> None:
        self._service, self._in_flight = ControlService(link, SignInsStub, RPC_SECONDS, _REFUSALS), 0

    async def call(self, method: str, request: Message) -> Any:
        if self._in_flight >= MAX_IN_FLIGHT:
            raise Unavailable("Too many sign-ins are under way.")
        self._in_flight += 1
        try:
            return await self._service.call(method, request)
        except Unanswered as error:
            raise Unavailable(
                error if error.is_late else "The gateway's control plane cannot be reached."
            ) from None
        finally:
            self._in_flight -= 1
