"""Keeps an edge worker linked to every central worker, for as long as it has a backend with `relay`.

The control plane names the central workers and their addresses. Several may share one address behind a
balancer, so the edge worker dials until it has reached each. A link outlasts the control plane.
"""

import asyncio
import contextlib
import functools
import logging
import ssl
from collections.abc import Callable

from dataplane.background import every, spawn
from dataplane.edge import greeting
from dataplane.edge.messages import Leaving, next_id
from dataplane.edge.serving import CentreLink
from dataplane.errors import BackendError
from dataplane.peers.frames import BROKEN
from dataplane.routing.state import ServingState
from toolway.cluster.subscriber import Subscriber
from toolway.net.ports import Address, is_loopback
from toolway.options import Tls
from toolway.secrets.sealing import BadSeal

log = logging.getLogger(__name__)

# How soon a central worker without a link is dialled, and the pause after an attempt that failed.
LOOK_SECONDS, RETRY_SECONDS = 0.25, 1.0


class Uplinks:
    def __init__(
        self,
        subscriber: Subscriber,
        state: ServingState,
        tls: Tls,
        link_on: Callable[[asyncio.StreamReader, asyncio.StreamWriter], CentreLink],
    ) -> None:
        self._subscriber, self._state, self._tls, self._link_on = subscriber, state, tls, link_on
        # Both by the id of the central worker.
        self.links: dict[str, CentreLink] = {}
        self._dialing: dict[str, asyncio.Task[None]] = {}
        self._is_wanted = self._is_leaving = False
        # The addresses whose failure has been logged.
        self._failing: set[str] = set()

    async def run(self) -> None:
        if self._subscriber.member.edge:
            await every(LOOK_SECONDS, self._dial_missing)

    def follow_config(self) -> None:
        assert self._state.config
        self._is_wanted = any(mount.config.relay for mount in self._state.config.mounts.values())
        for link in self.links.values():
            link.drop_replaced()

    @property
    def is_busy(self) -> bool:
        return any(link.running or link.waiting for link in self.links.values())

    def leave(self) -> None:
        """Tell the central workers to send their next calls to the site's other workers."""
        self._is_leaving = True
        for link in self.links.values():
            spawn(_take_leave(link))

    def close(self) -> None:
        for task in self._dialing.values():
            task.cancel()
        for link in self.links.values():
            link.close()

    def _is_new(self, worker: str) -> bool:
        return worker not in self.links and not self._is_leaving

    def _dial_missing(self) -> None:
        for worker, address in self._subscriber.membership.relays.items() if self._is_wanted else ():
            if self._is_new(worker) and worker not in self._dialing:
                self._dialing[worker] = spawn(self._dial(worker, address))

    async def _dial(self, wanted: str, address: str) -> None:
        try:
            await self._open(Address.parse(address))
            self._failing.discard(address)
        except (*BROKEN, BadSeal) as error:
            if address not in self._failing:
                self._failing.add(address)
                log.warning("No link to the central worker at %s, still trying: %s", address, _reason(error))
            await asyncio.sleep(RETRY_SECONDS)
        finally:
            del self._dialing[wanted]

    async def _open(self, address: Address) -> None:
        assert self._state.config
        me, keys = self._subscriber.member, self._state.config.keys
        async with asyncio.timeout(greeting.GREETING_SECONDS):
            reader, writer = await asyncio.open_connection(*address, ssl=self._tls_for(address.host))
            worker = None
            try:
                worker = await greeting.greet(reader, writer, me, keys, self._is_new)
            finally:
                if worker is None:
                    writer.transport.abort()
        if worker:
            self.links[worker] = self._link_on(reader, writer)
            spawn(self._keep(worker, address))

    async def _keep(self, worker: str, address: Address) -> None:
        log.info("Linked to the central worker %s at %s", worker, address)
        try:
            await self.links[worker].run()
        finally:
            del self.links[worker]
            log.info("The link to the central worker %s has ended", worker)

    def _tls_for(self, host: str) -> ssl.SSLContext | None:
        """As towards the control plane. The name is checked, since other sites share the CA."""
        tls = self._tls
        if not (tls.ca or tls.cert) and (tls.plaintext or is_loopback(host)):
            return None
        return _context(tls)


async def _take_leave(link: CentreLink) -> None:
    with contextlib.suppress(BackendError):
        await link.request(Leaving(next_id()))


@functools.cache
def _context(tls: Tls) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=tls.ca)
    if tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    return context


def _reason(error: BaseException) -> str:
    if isinstance(error, BadSeal):
        return "it does not hold this cluster's keys"
    if isinstance(error, asyncio.IncompleteReadError):
        return "it closed the connection. Do both ends use TLS, and does the token still stand?"
    return str(error) or "it does not answer"
