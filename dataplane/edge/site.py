"""The way from a central worker to one relayed backend: which link a call takes, and the call itself."""

import hashlib
from collections.abc import Mapping

from dataplane.backends.mcp.connections.pending import PendingRequest
from dataplane.backends.transport.deadline import Deadline, Timeouts
from dataplane.backends.transport.room import SMALL_REPLY_BYTES, ReplyRoom
from dataplane.edge.link import QUIET_BEATS
from dataplane.edge.messages import Answer, Order, SessionName, Work, identity_of
from dataplane.edge.sites import SiteLink, Sites
from dataplane.errors import BackendError
from dataplane.protocol.exchange import Exchange
from dataplane.protocol.jsonrpc import encode
from dataplane.protocol.repair import as_utf8
from toolway.caching import remember
from toolway.identity import Caller
from toolway.v1.backend_pb2 import Backend
from toolway.v1.status_pb2 import ERROR_KIND_NO_LINK

# Bounds the encoded identities that are kept for one backend. One that was dropped is encoded again.
MAX_IDENTITIES = 4096


def offline() -> BackendError:
    message = "The backend's site is offline: none of its edge workers is linked to this worker"
    return BackendError(message, sent=False, kind=ERROR_KIND_NO_LINK)


def _without_token(headers: Mapping[str, str], token: str | None) -> dict[str, str]:
    """A client or a proxy may repeat the caller's token in a header that the backend's config forwards."""
    return {name: value for name, value in headers.items() if not (token and token in value)}


class Site:
    def __init__(self, config: Backend, sites: Sites, timeouts: Timeouts) -> None:
        self._sites, self.timeouts = sites, timeouts
        self._identities: dict[Caller, bytes] = {}
        self._turn = 0
        self.select(config)

    def select(self, config: Backend) -> None:
        """Take the `workers` selector of a newer config."""
        self._config, self._name = config, config.name
        self._seen: dict[str, SiteLink] | None = None
        self._selected: list[SiteLink] = []

    def links(self) -> list[SiteLink]:
        """Those to the edge workers that serve the backend and want calls."""
        if self._seen is not self._sites.links:
            self._seen = self._sites.links
            self._selected = [link for link in self._seen.values() if link.placement.serves(self._config)]
        return [link for link in self._selected if not (link.is_leaving or link.is_closed)]

    def heard_links(self) -> list[SiteLink]:
        return [link for link in self.links() if link.silent_beats <= QUIET_BEATS]

    def pick(self, key: str | None = None) -> SiteLink:
        """The least loaded link or, for a `key`, that of the same edge worker on every central one."""
        links = self.heard_links()
        if not links:
            raise offline()
        if len(links) == 1:
            return links[0]
        if key is not None:
            return max(links, key=lambda link: hashlib.blake2b(f"{key} {link.worker}".encode()).digest())
        self._turn = turn = (self._turn + 1) % len(links)
        return min(links[turn:] + links[:turn], key=lambda link: len(link.calls))

    async def order(
        self,
        link: SiteLink,
        work: Work,
        exchange: Exchange,
        session: SessionName | None = None,
        deadline: Deadline | None = None,
    ) -> Answer:
        """The edge worker enforces `timeout`, since it hears the backend. `max_timeout` holds here too."""
        caller, call = exchange.caller, PendingRequest("", exchange)
        who = self._identities.get(caller) or remember(
            self._identities, caller, identity_of(caller), MAX_IDENTITIES
        )
        order = Order(
            call.id,
            self._name,
            work,
            session,
            who,
            encode(exchange.client),
            exchange.log_level,
            exchange.wants_progress,
            _without_token(exchange.headers, caller.token),
        )
        deadline = deadline or Deadline(self.timeouts)
        # A later round of a call, such as a poll of its task, may find that no time is left.
        deadline.resume()
        link.calls[call.id] = call
        try:
            with deadline, deadline.paused():
                answer = await link.request(order)
                if exchange.memory and len(answer.json) > SMALL_REPLY_BYTES:
                    await ReplyRoom(exchange.memory, deadline).fit(len(answer.json))
        except Exception:
            if call.relay:
                await call.relay
            raise
        else:
            if call.relay:
                await call.relay
        finally:
            del link.calls[call.id]
            if call.relay:
                call.relay.cancel()
        answer.json = bytes(as_utf8(answer.json))
        return answer
