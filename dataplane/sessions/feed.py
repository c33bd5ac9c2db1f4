"""What a client hears outside its requests: on a legacy GET stream, or a modern `subscriptions/listen`."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable

from dataplane.backends.mcp.handle import SessionHandle
from dataplane.background import spawn
from dataplane.errors import BACKEND_FAULTS
from dataplane.guards.inspection import Blocked, Inspection
from dataplane.guards.rule import RESULTS
from dataplane.http.asgi import KEEP_ALIVE, Response, event
from dataplane.protocol.exchange import Params
from dataplane.protocol.jsonrpc import RequestId, notification, read
from dataplane.protocol.notifications import (
    LOG,
    PROMPTS_CHANGED,
    RESOURCE_UPDATED,
    RESOURCES_CHANGED,
    TOOLS_CHANGED,
    dropped_logs,
)
from dataplane.protocol.results import rename_field
from dataplane.protocol.revisions import SUBSCRIPTION_KEY
from dataplane.routing.view import View

log = logging.getLogger(__name__)

_CHANGES = TOOLS_CHANGED, PROMPTS_CHANGED, RESOURCES_CHANGED
# Events wait here while a client does not read. Past this its stream is ended, and it reconnects.
MAX_BACKLOG_BYTES = 1024 * 1024
# While this many events wait for guards, log messages are dropped and counted. At the second number the
# stream is ended, since a client that misses a change must look again.
MAX_INSPECTED = (1000, 10_000)


class Stream:
    """A response that stays open. `push` never waits, so one slow client holds up nobody else."""

    __slots__ = ("_backlog", "_bytes", "_ended", "_wake", "response")

    def __init__(self, response: Response) -> None:
        self.response = response
        self._backlog: deque[bytes] = deque()
        self._bytes = 0
        self._ended = False
        self._wake = asyncio.Event()

    def push(self, chunk: bytes) -> None:
        if self._bytes > MAX_BACKLOG_BYTES:
            self._backlog.clear()
            self.end()
        elif not self._ended:
            self._backlog.append(chunk)
            self._bytes += len(chunk)
            self._wake.set()

    def end(self) -> None:
        self._ended = True
        self._wake.set()

    async def run(self) -> None:
        """Write what is pushed until `end`, or until the client leaves. The response is left open."""
        watcher = spawn(self.response.abandoned())
        watcher.add_done_callback(lambda _: self.end())
        try:
            while self._backlog or not self._ended:
                await self._wake.wait()
                while self._backlog:
                    chunk = self._backlog.popleft()
                    await self.response.write(chunk)
                    self._bytes -= len(chunk)
                self._wake.clear()
        finally:
            watcher.cancel()


class Feed:
    """A legacy session has one for its whole life, with or without a stream."""

    __slots__ = (
        "_dropped",
        "_fingerprints",
        "_inspected",
        "_tag",
        "_wanted",
        "handles",
        "on_look",
        "stream",
        "subscriptions",
        "view",
    )

    # Set only while there is a stream, so that an idle session keeps no old config in memory.
    view: View

    def __init__(self, wanted: set[str] | None = None, tag: RequestId | None = None) -> None:
        self.stream: Stream | None = None
        self.handles: dict[str, SessionHandle] = {}
        # Each is a backend's name and its own URI.
        self.subscriptions: set[tuple[str, str]] = set()
        # A modern client names the notifications that it wants, and each carries its request's id.
        self._wanted, self._tag = wanted, tag
        self._fingerprints: tuple[int, ...] | None = None
        self._inspected = self._dropped = 0
        # Joins the handles that a newer config calls for.
        self.on_look: Callable[[], None] | None = None

    def wants(self, method: str) -> bool:
        return self._wanted is None or method in self._wanted

    def send(self, method: str, params: Params | None = None) -> None:
        if self.stream and self.wants(method):
            if self._tag is not None:
                meta = read((params or {}).get("_meta", {}), dict[str, object])
                params = (params or {}) | {"_meta": meta | {SUBSCRIPTION_KEY: self._tag}}
            self.stream.push(event(notification(method, params or None)))

    def keep_alive(self) -> None:
        if self.stream:
            self.stream.push(KEEP_ALIVE)

    def hear(self, backend: str, method: str, params: Params) -> None:
        mount = self.view.config.mounts.get(backend) if self.stream else None
        if mount is None or not self.view.rights.reaches(backend):
            return
        if method in (TOOLS_CHANGED, PROMPTS_CHANGED) and not mount.takes_additions:
            # Such a change is announced when the stored catalog has it.
            return
        if method == RESOURCE_UPDATED:
            if not self.view.rights.sees_resource(backend, read(params.get("uri", ""), str)):
                return
            params = dict(params)
            rename_field(params, "uri", self.view.renamer(mount))
        if params and (inspection := self.view.inspection_at(backend)):
            if method == LOG and self._inspected >= MAX_INSPECTED[0]:
                self._dropped += 1
            elif self._inspected < MAX_INSPECTED[1]:
                self._inspected += 1
                spawn(self._send_inspected(inspection, method, params))
            elif self.stream:
                self.stream.end()
        else:
            self.send(method, params)

    async def _send_inspected(self, inspection: Inspection, method: str, params: Params) -> None:
        try:
            with contextlib.suppress(Blocked):
                self.send(method, await inspection.params(RESULTS, "log", params))
        finally:
            self._inspected -= 1
            if self._dropped and self._inspected <= MAX_INSPECTED[0] // 2:
                self.send(LOG, dropped_logs(self._dropped))
                self._dropped = 0

    def look(self, view: View, fingerprints: tuple[int, ...], *, missed_changes: bool) -> None:
        """Take a newer view, and tell the client which of its lists differ in it."""
        before = (0, 0, 0) if missed_changes else self._fingerprints
        self.view, self._fingerprints = view, fingerprints
        for method, old, new in zip(_CHANGES, before or fingerprints, fingerprints, strict=True):
            if old != new:
                self.send(method)
        if self.on_look:
            self.on_look()

    def rest(self) -> None:
        """The stream has ended."""
        self.stream = None
        del self.view
        for handle in self.handles.values():
            handle.unlisten(self)

    async def follow(self, handle: SessionHandle) -> None:
        """Hear this handle's events, and renew on it the subscriptions to its backend."""
        self.handles[handle.name] = handle
        handle.audience.add(self)
        for backend, uri in list(self.subscriptions):
            try:
                if backend == handle.name:
                    await handle.subscribe(uri, self, insist=True)
            except BACKEND_FAULTS as fault:
                log.info("%s refused a subscription: %s", handle.name, fault)
        await handle.session.listen()

    async def leave(self) -> None:
        """Stop listening to every handle. Those that others use stay open."""
        handles, self.handles = self.handles, {}
        await asyncio.gather(*map(self._leave, handles.values()))

    async def _leave(self, handle: SessionHandle) -> None:
        if not handle.lasting:
            await handle.end()
            return
        for backend, uri in list(self.subscriptions):
            with contextlib.suppress(*BACKEND_FAULTS):
                if backend == handle.name:
                    await handle.unsubscribe(uri, self)
        handle.unlisten(self)
