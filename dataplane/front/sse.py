"""The HTTP+SSE transport of 2024-11-05: one GET stream carries all replies, and is the session."""

from urllib.parse import parse_qs, quote, urlencode, urlsplit

from dataplane.front.legacy import LegacyMessages, check_batch, is_request
from dataplane.http.asgi import HttpError, Request, Response, event
from dataplane.methods.lifecycle import initialize_result
from dataplane.methods.subscriptions import Subscriptions
from dataplane.protocol import revisions
from dataplane.protocol.envelope import legacy_profile
from dataplane.protocol.exchange import ClientProfile
from dataplane.protocol.jsonrpc import parse, success
from dataplane.routing.view import View
from dataplane.sessions.directory import Directory, session_gone
from dataplane.sessions.feed import Stream


class _OnStream:
    """The outlet of every request of the session."""

    def __init__(self, stream: Stream) -> None:
        self._response = stream.response

    async def emit(self, message: bytes) -> bool:
        await self._response.write(event(message))
        return True

    async def finish(self, reply: bytes | None, status: int = 200) -> None:
        if reply:
            await self.emit(reply)


class HttpSse:
    def __init__(
        self, legacy: LegacyMessages, directory: Directory, subscriptions: Subscriptions, base_url: str
    ) -> None:
        self._legacy, self._directory, self._subscriptions = legacy, directory, subscriptions
        self._base_url = base_url

    async def serve(self, view: View, request: Request, response: Response) -> None:
        token = parse_qs(request.query).get(b"session")
        if request.method == "GET":
            await self._connect(view, request, response)
        elif request.method == "POST" and token:
            await self._post(view, request, token[0], response)
        else:
            raise HttpError(405, "Open this URL with GET. Streamable HTTP is at /mcp.", [(b"allow", b"GET")])

    async def _connect(self, view: View, request: Request, response: Response) -> None:
        session, token = self._directory.open(view, ClientProfile(revisions.LEGACY[-1]), connection=True)
        options = {"session": token, "tools": view.endpoint.mode, "results": view.endpoint.results}
        query = {key: value for key, value in options.items() if value}
        path = urlsplit(self._base_url).path.rstrip("/") + quote(request.path)
        stream = Stream(response)
        stream.push(event(f"{path}?{urlencode(query)}".encode(), b"endpoint"))
        try:
            await self._subscriptions.stream_session(session, view, stream)
            await response.finish(None)
        finally:
            await self._directory.table.close(session, recorded=False)

    async def _post(self, view: View, request: Request, token: bytes, response: Response) -> None:
        session = await self._directory.legacy(self._directory.ticket(token, view), view.caller, request)
        if not (session.connection and session.feed and session.feed.stream):
            raise session_gone()
        message, outlet = parse(request.body), _OnStream(session.feed.stream)
        if isinstance(message, list):
            check_batch(session, message)
            await response.whole(202, headers=())
            for reply in await self._legacy.run_batch(session, view, request, message, outlet):
                await outlet.finish(reply)
        elif not is_request(message):
            self._legacy.note(session, message)
            await response.whole(202, headers=())
        elif message.method == "initialize" and isinstance(message.id, str | int) and not session.handles:
            session.client = legacy_profile(message.params or {})
            await response.whole(202, headers=())
            await outlet.finish(success(message.id, initialize_result(view, session.client.revision)))
        else:
            await response.whole(202, headers=())
            await self._legacy.run_request(session, view, request, message, outlet)
