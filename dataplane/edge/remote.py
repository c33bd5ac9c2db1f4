"""A central worker's stand-ins for a relayed MCP server and its sessions.

A session that may hold state has a home: the link to the edge worker that holds its twin. When the home is
gone the session takes another, and gives that worker its `Binding`. The twin there carries the backend's
session on, or reports that its state is lost, just as when a session moves between two workers.
"""

import asyncio
import contextlib
import itertools
from typing import Any

import msgspec

from dataplane.backends.mcp.connections.base import best_effort
from dataplane.backends.mcp.connections.pending import OwnExchange
from dataplane.backends.mcp.session import Reply
from dataplane.backends.transport.deadline import Deadline
from dataplane.background import spawn
from dataplane.edge import messages
from dataplane.edge.link import QUIET_BEATS
from dataplane.edge.messages import Answer, SessionName, SessionWork, Standing
from dataplane.edge.site import Site, offline
from dataplane.edge.sites import SiteLink
from dataplane.errors import BACKEND_FAULTS, BackendError, Overloaded, Refused, RpcError
from dataplane.protocol.exchange import Binding, ClientProfile, Exchange, Listener, Params
from dataplane.protocol.jsonrpc import encode, read
from dataplane.protocol.revisions import LATEST_LEGACY, is_modern
from toolway.backoff import Backoff
from toolway.catalog import Catalog, Listing, Tool
from toolway.identity import ANONYMOUS, Caller
from toolway.v1.backend_pb2 import Backend

# The longest pause before a session tries again to listen, and so how late it is when its site is back.
LAST_RELISTEN_SECONDS = 2.0
# Each twin counts the changes of its lists from zero, so each gets a range of numbers to itself.
_CHANGES_PER_TWIN = 2**32
_numbers = itertools.count(1)


class RemoteServer:
    def __init__(self, site: Site) -> None:
        self.site = site
        # Whether serving a caller takes a session, by whether the caller is modern.
        self._stateful: dict[bool, bool] = {}

    def session(
        self,
        key: str,
        caller: Caller,
        client: ClientProfile,
        listener: Listener,
        binding: Binding | None = None,
    ) -> "RemoteSession":
        pooled = self.known_stateful(client) is False and not binding
        name = SessionName(next(_numbers), key, encode(client), pooled, binding)
        return RemoteSession(self, name, caller, client, listener)

    def learn(self, client: ClientProfile, answer: Answer) -> None:
        if answer.stateful is not None:
            self._stateful[is_modern(client.revision)] = answer.stateful

    def known_stateful(self, client: ClientProfile) -> bool | None:
        return self._stateful.get(is_modern(client.revision))

    async def stateful(self, client: ClientProfile, caller: Caller | None = None) -> bool:
        if self.known_stateful(client) is None:
            own = OwnExchange(caller or ANONYMOUS, client)
            self.learn(client, await self.site.order(self.site.pick(), messages.Probe(), own))
        return self.known_stateful(client) is not False

    async def discover(
        self, caller: Caller | None = None, known: Catalog | None = None, session: Any = None
    ) -> Listing:
        """Only a user's own listing comes this way. The control plane itself asks for the stored one."""
        own = OwnExchange(caller or ANONYMOUS, ClientProfile(LATEST_LEGACY))
        answer = await self.site.order(self.site.pick(), messages.Discover(), own)
        listing: Listing = read(answer.json, Listing, "listing from the backend's site")
        return listing

    def set_limits(self, config: Backend) -> None:
        self.site.select(config)

    def retire(self) -> None:
        """Sessions end by idling at the edge worker, not here."""

    async def close(self) -> None:
        """It holds nothing beyond its sessions, which their handles end."""


class RemoteSession:
    def __init__(
        self,
        server: RemoteServer,
        name: SessionName,
        caller: Caller,
        client: ClientProfile,
        listener: Listener,
    ) -> None:
        self._server, self._site, self._name = server, server.site, name
        self._caller, self._client, self.listener = caller, client, listener
        self._home: SiteLink | None = None
        # Those whose edge workers hold a twin. Only a pooled session has more than one for long.
        self._links: set[SiteLink] = set()
        self._standing, self._twins = Standing(), 0
        self._is_listening = self._is_closed = False
        self._uris: set[str] = set()
        self._relistening: asyncio.Task[None] | None = None

    async def request(
        self,
        method: str,
        params: Params,
        exchange: Exchange,
        *,
        tool: Tool | None = None,
        replica: str | None = None,
        deadline: Deadline | None = None,
    ) -> Reply:
        """The `replica` of a reply names the edge worker too, so that a later round goes the same way."""
        self._caller = exchange.caller
        worker, _, replica = (replica or "").partition(" ")
        if not self._name.pooled:
            link = self._at_home()
        else:
            same = worker and next((link for link in self._site.heard_links() if link.worker == worker), None)
            link = same or self._site.pick()
        deadline = deadline or Deadline(self._site.timeouts)
        work = messages.McpRequest(method, encode(params), tool.name if tool else None, replica or None)
        answer = await self._order(link, work, exchange, deadline)
        return Reply(msgspec.Raw(answer.json), f"{link.worker} {answer.replica}", deadline)

    async def read_list(self, kind: str) -> list[msgspec.Raw]:
        items: list[msgspec.Raw] = read((await self._tell(messages.ReadList(kind))).json, list[msgspec.Raw])
        return items

    async def notify(self, method: str, params: Params) -> None:
        if self.is_open:
            await best_effort(self._tell(messages.McpNotification(method, encode(params))))

    @property
    def is_open(self) -> bool:
        return self._standing.is_open

    @property
    def is_modern(self) -> bool:
        return self._standing.is_modern

    def list_changes(self, *, may_be_unheard: bool) -> int:
        changes = self._standing.list_changes[may_be_unheard]
        return changes and changes + self._twins * _CHANGES_PER_TWIN

    async def close(self, *, end_state: bool = True) -> None:
        self._is_closed = True
        if self._relistening:
            self._relistening.cancel()
        for link in self._links:
            del link.sessions[self._name.number]
            link.post(messages.Close(self._name.number, keep_state=not end_state))
        self._links.clear()

    async def detach(self) -> None:
        await self.close(end_state=False)

    def _at_home(self) -> SiteLink:
        if self._home is None or self._home not in self._site.links():
            former, self._home = self._home, self._site.pick(self._name.key)
            if former and former.sessions.pop(self._name.number, None):
                self._links.remove(former)
                former.post(messages.Close(self._name.number, keep_state=True))
                self._lose_twin()
        # A link that is only quiet may be back in a moment, with the state that it holds.
        if self._home.silent_beats > QUIET_BEATS:
            raise offline()
        return self._home

    async def _tell(self, work: SessionWork) -> Answer:
        return await self._order(self._at_home(), work, OwnExchange(self._caller, self._client))

    async def _order(
        self, link: SiteLink, work: SessionWork, exchange: Exchange, deadline: Deadline | None = None
    ) -> Answer:
        if self._is_closed:
            raise BackendError("The backend's session is closed", sent=False)
        link.sessions[self._name.number] = self
        self._links.add(link)
        answer = await self._site.order(link, work, exchange, self._name, deadline)
        self._server.learn(self._client, answer)
        self.stands(link, answer.standing or Standing())
        return answer

    # Change events.

    async def listen(self) -> None:
        self._is_listening = True
        try:
            await self._tell(messages.Listen())
        except BACKEND_FAULTS:
            self._relisten()

    def unlisten(self) -> None:
        self._is_listening = False
        if self._home:
            self._home.post(messages.Unlisten(self._name.number))

    async def subscribe(self, uri: str, *, insist: bool = False) -> None:
        try:
            await self._tell(messages.Subscribe(uri, insist))
        except (BackendError, Overloaded):
            if not insist:
                raise
            self._relisten()
        self._uris.add(uri)

    async def unsubscribe(self, uri: str) -> None:
        self._uris.discard(uri)
        if self._home:
            await self._tell(messages.Unsubscribe(uri))

    def _relisten(self) -> None:
        if self._relistening:
            self._relistening.cancel()
        if not self._is_closed:
            self._relistening = spawn(self._listen_again())

    async def _listen_again(self) -> None:
        backoff = Backoff(last=LAST_RELISTEN_SECONDS)
        while self._is_listening or self._uris:
            with contextlib.suppress(*BACKEND_FAULTS):
                if self._is_listening:
                    await self._tell(messages.Listen())
                for uri in list(self._uris):
                    with contextlib.suppress(RpcError, Refused):
                        await self._tell(messages.Subscribe(uri, insist=True))
                return
            await asyncio.sleep(backoff.next_pause())

    # What a link tells its sessions.

    def stands(self, link: SiteLink, standing: Standing) -> None:
        if link is self._home:
            self._standing = standing

    async def bound(self, link: SiteLink, binding: Binding | None) -> None:
        if link is self._home:
            self._name.binding = binding
            await self.listener.bound(binding)

    def left(self, link: SiteLink, *, keep_state: bool) -> None:
        self._links.discard(link)
        if link is self._home:
            self._home = None
            self._lose_twin()
            if not keep_state:
                self._name.binding = None
                spawn(self.listener.bound(None))

    def _lose_twin(self) -> None:
        self._standing, self._twins = Standing(), self._twins + 1
        if self._is_listening or self._uris:
            self._relisten()
