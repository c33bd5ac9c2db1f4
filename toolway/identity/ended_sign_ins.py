"""A member's copy of the sign-ins that have ended while their access tokens could still be in use."""

import asyncio
import time
from collections.abc import Callable

from google.protobuf.empty_pb2 import Empty

from toolway.cluster.link import ControlLink, watch
from toolway.cluster.snapshot import Snapshot
from toolway.identity.authenticator import Authenticator
from toolway.v1 import sign_in_pb2 as pb
from toolway.v1.sign_in_pb2_grpc import SignInsStub


class EndedSignIns:
    """It asks the control plane nothing until an issuer has a `login`. `on_ended` is told of each change."""

    def __init__(
        self, on_ended: Callable[[], None] = lambda: None, clock: Callable[[], float] = time.time
    ) -> None:
        self._on_ended, self._clock = on_ended, clock
        # For each ended sign-in, when its last token expires.
        self._until: dict[str, int] = {}
        self._needed = asyncio.Event()

    def apply(self, snapshot: Snapshot, authenticator: Authenticator) -> None:
        authenticator.ended = self._until
        if any(issuer.HasField("login") for issuer in snapshot.issuers.values()):
            self._needed.set()

    async def follow(self, link: ControlLink) -> None:
        """Runs until cancelled."""
        await self._needed.wait()
        await watch(
            link,
            lambda: SignInsStub(link.channel).WatchEndedSignIns(Empty(), metadata=link.metadata),
            self._heard,
        )

    def _heard(self, ended: pb.EndedSignIns) -> None:
        now = self._clock()
        for sign_in in [sign_in for sign_in, until in self._until.items() if until < now]:
            del self._until[sign_in]
        self._until.update(ended.until)
        self._on_ended()
