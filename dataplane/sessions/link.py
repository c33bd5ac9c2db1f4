"""One backend session, with whoever holds it and listens to it."""

import contextlib
from typing import Any, Protocol

from dataplane.errors import BACKEND_FAULTS, METHOD_NOT_FOUND, RpcError
from dataplane.exchange import Binding, ClientProfile, Params
from dataplane.protocol.jsonrpc import read
from dataplane.protocol.notifications import RESOURCE_UPDATED, RESOURCES_CHANGED
from dataplane.protocol.questions import ROOTS
from dataplane.upstream.mcp import McpBackend
from toolway.identity import Caller


class Audience(Protocol):
    def hear(self, backend: str, method: str, params: Params) -> None: ...


class Holder(Audience, Protocol):
    """The client session that a link belongs to."""

    async def ask(self, backend: str, method: str, params: Params) -> Any: ...

    async def bound(self, backend: str, binding: Binding | None) -> None: ...


def answer_for_nobody(method: str) -> Any:
    """The reply to a question that comes outside any call, where no client can be asked."""
    if method == ROOTS:
        return {"roots": []}
    raise RpcError(METHOD_NOT_FOUND, "The client can be asked only during a call")


class Link:
    """The `Listener` of its backend session. A link that is not `lasting` serves one call or stream."""

    __slots__ = ("_holder", "_registry", "_subscribers", "audience", "backend", "lasting", "mcp", "name")

    def __init__(
        self,
        name: str,
        mcp: McpBackend,
        registry: set["Link"],
        key: str,
        caller: Caller,
        client: ClientProfile,
        holder: Holder | None = None,
        binding: Binding | None = None,
        lasting: bool = True,
    ) -> None:
        self.name, self.mcp, self.lasting = name, mcp, lasting
        self.audience: set[Audience] = set()
        self._holder, self._registry = holder, registry
        self._subscribers: dict[str, set[Audience]] = {}
        self.backend = mcp.session(key, caller, client, self, binding)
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
        elif self._holder and not method.endswith("/list_changed"):
            # Tools and prompts come from the catalog, so their changes are announced when it has them.
            hearers = {self._holder}
        for hearer in hearers:
            hearer.hear(self.name, method, params)

    async def ask(self, method: str, params: Params) -> Any:
        return (
            await self._holder.ask(self.name, method, params) if self._holder else answer_for_nobody(method)
        )

    async def bound(self, binding: Binding | None) -> None:
        if self._holder:
            await self._holder.bound(self.name, binding)

    @property
    def ended(self) -> bool:
        return self not in self._registry

    def disown(self) -> None:
        """Another link holds its place now, so what becomes of this one is no longer the holder's affair."""
        self._holder = None

    def unlisten(self, who: Audience) -> None:
        """A backend session that nobody listens to may go idle."""
        self.audience.discard(who)
        if not self.audience:
            self.backend.unlisten()

    async def tell(self, method: str) -> None:
        with contextlib.suppress(*BACKEND_FAULTS):
            await self.backend.notify(method, {})

    async def subscribe(self, uri: str, who: Audience, *, insist: bool = False) -> None:
        """The backend hears only of the first subscriber to a resource, and of the last to leave."""
        if uri not in self._subscribers:
            await self.backend.subscribe(uri, insist=insist)
        self._subscribers.setdefault(uri, set()).add(who)

    async def unsubscribe(self, uri: str, who: Audience) -> None:
        subscribers = self._subscribers.get(uri, set())
        if who in subscribers:
            subscribers.remove(who)
            if not subscribers:
                del self._subscribers[uri]
                await self.backend.unsubscribe(uri)

    async def end(self, *, keep_state: bool = False) -> None:
        """With `keep_state` the backend's session stays, for a new link to carry on."""
        if not self.ended:
            self._registry.remove(self)
            self._holder = None
            self._subscribers.clear()
            await (self.backend.detach() if keep_state else self.backend.close())
