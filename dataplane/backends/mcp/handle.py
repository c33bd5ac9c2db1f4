"""One backend session, with whoever holds it and listens to it."""

import contextlib
from typing import Any, Protocol

from dataplane.backends.mcp.interface import McpBackend
from dataplane.errors import BACKEND_FAULTS
from dataplane.protocol.exchange import Binding, ClientProfile, Params
from dataplane.protocol.jsonrpc import read
from dataplane.protocol.notifications import RESOURCE_UPDATED, RESOURCES_CHANGED, TASK_CHANGED
from dataplane.protocol.questions import answer_for_nobody
from toolway.identity import Caller


class Audience(Protocol):
    def hear(self, backend: str, method: str, params: Params) -> None: ...


class HandleOwner(Audience, Protocol):
    """The client session that a handle belongs to."""

    async def ask(self, backend: str, method: str, params: Params) -> Any: ...

    async def bound(self, backend: str, binding: Binding | None) -> None: ...


class SessionHandle:
    """The `Listener` of its backend session. A handle that is not `lasting` serves one call or stream."""

    __slots__ = (
        "__weakref__",
        "_owner",
        "_registry",
        "_subscribers",
        "audience",
        "client",
        "lasting",
        "mcp",
        "name",
        "session",
    )

    def __init__(
        self,
        name: str,
        mcp: McpBackend,
        registry: set["SessionHandle"],
        key: str,
        caller: Caller,
        client: ClientProfile,
        owner: HandleOwner | None = None,
        binding: Binding | None = None,
        lasting: bool = True,
    ) -> None:
        self.name, self.mcp, self.client, self.lasting = name, mcp, client, lasting
        self.audience: set[Audience] = set()
        self._owner, self._registry = owner, registry
        self._subscribers: dict[str, set[Audience]] = {}
        self.session = mcp.session(key, caller, client, self, binding)
        registry.add(self)

    def notify(self, method: str, params: Params) -> None:
        hearers: set[Audience] = set()
        if method == RESOURCE_UPDATED:
            # An update may name a part of the resource that was subscribed to.
            uri = str(read(params.get("uri"), Any))
            hearers = hearers.union(
                *(who for known, who in self._subscribers.items() if uri.startswith(known))
            )
        elif method == RESOURCES_CHANGED:
            hearers = self.audience
        # No client knows a task by its backend's id.
        elif self._owner and method != TASK_CHANGED:
            hearers = {self._owner}
        for hearer in hearers:
            hearer.hear(self.name, method, params)

    async def ask(self, method: str, params: Params) -> Any:
        return await self._owner.ask(self.name, method, params) if self._owner else answer_for_nobody(method)

    async def bound(self, binding: Binding | None) -> None:
        if self._owner:
            await self._owner.bound(self.name, binding)

    @property
    def ended(self) -> bool:
        return self not in self._registry

    def disown(self) -> None:
        """Another handle holds its place now, so what becomes of this one is no longer the owner's affair."""
        self._owner = None

    def unlisten(self, who: Audience) -> None:
        """A backend session that nobody listens to may go idle."""
        self.audience.discard(who)
        if not self.audience:
            self.session.unlisten()

    async def tell(self, method: str) -> None:
        with contextlib.suppress(*BACKEND_FAULTS):
            await self.session.notify(method, {})

    async def subscribe(self, uri: str, who: Audience, *, insist: bool = False) -> None:
        """The backend hears only of the first subscriber to a resource, and of the last to leave."""
        if uri not in self._subscribers:
            await self.session.subscribe(uri, insist=insist)
        self._subscribers.setdefault(uri, set()).add(who)

    async def unsubscribe(self, uri: str, who: Audience) -> None:
        subscribers = self._subscribers.get(uri, set())
        if who in subscribers:
            subscribers.remove(who)
            if not subscribers:
                del self._subscribers[uri]
                await self.session.unsubscribe(uri)

    async def end(self, *, keep_state: bool = False) -> None:
        """With `keep_state` the backend's session stays, for a new handle to carry on."""
        if not self.ended:
            self._registry.remove(self)
            self._owner = None
            self._subscribers.clear()
            await (self.session.detach() if keep_state else self.session.close())
