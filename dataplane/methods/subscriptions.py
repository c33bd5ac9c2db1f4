"""Change events: by `resources/subscribe` and the GET stream, or by a modern `subscriptions/listen`."""

import asyncio

import msgspec

from dataplane.backends.mcp.handle import SessionHandle
from dataplane.backends.mount import Upstream
from dataplane.background import spawn
from dataplane.calls.call import Call
from dataplane.errors import INVALID_PARAMS, INVALID_REQUEST, RpcError
from dataplane.http.asgi import Response
from dataplane.methods.resources import MERGE_SECONDS, admit_resource
from dataplane.pipeline.isolation import Isolation, own_handle
from dataplane.protocol.envelope import text_param
from dataplane.protocol.jsonrpc import encode, notification, read
from dataplane.protocol.notifications import (
    ACKNOWLEDGED,
    CANCELLED,
    PROMPTS_CHANGED,
    RESOURCE_UPDATED,
    RESOURCES_CHANGED,
    TOOLS_CHANGED,
)
from dataplane.protocol.results import EMPTY, Result
from dataplane.protocol.revisions import SUBSCRIPTION_KEY
from dataplane.routing.apps import told_to
from dataplane.routing.view import View
from dataplane.sessions.feed import Feed, Stream
from dataplane.sessions.session import Session
from dataplane.sessions.streams import Streams

# Each is kept in the session's record, and renewed on every backend session that it opens.
MAX_SUBSCRIPTIONS = 1000
MAX_URI_CHARACTERS = 2048
MAX_SUBSCRIPTION_BYTES = 128 * 1024


class _Filter(msgspec.Struct, rename="camel", omit_defaults=True):
    tools_list_changed: bool = False
    prompts_list_changed: bool = False
    resources_list_changed: bool = False
    resource_subscriptions: list[str] = []


def _check_room(uris: list[str]) -> None:
    too_long = any(len(uri) > MAX_URI_CHARACTERS for uri in uris)
    if too_long or len(uris) > MAX_SUBSCRIPTIONS or len(encode(uris)) > MAX_SUBSCRIPTION_BYTES:
        raise RpcError(
            INVALID_PARAMS,
            f"A client may hold {MAX_SUBSCRIPTIONS} subscriptions at most, to URIs of {MAX_URI_CHARACTERS} "
            f"characters each and {MAX_SUBSCRIPTION_BYTES // 1024} KiB in all",
        )


def _handle(feed: Feed, view: View, session: Session, upstream: Upstream) -> SessionHandle:
    """The handle that a legacy session listens on. It stays the same while the backend's config does."""
    handle = feed.handles.get(upstream.name)
    if handle is None or handle.ended or handle.mcp is not upstream.mcp:
        handle = own_handle(session.caller, told_to(upstream.name, view, session.client), upstream, session)
    return handle


def _subscription(view: View, uri: str) -> tuple[str, str] | None:
    """The backend and its own URI, if the caller may listen. Each event is checked again as it is sent."""
    mount, own = view.resource(uri) or (None, "")
    if (
        mount
        and mount.offers("resources", "subscribe")
        and view.rights.decide_resource(mount.name, own).allowed
    ):
        return mount.name, own
    return None


class Subscriptions:
    def __init__(self, isolation: Isolation, streams: Streams) -> None:
        self._isolation, self._streams = isolation, streams

    async def subscribe(self, call: Call) -> Result:
        mount, uri = admit_resource(call, text_param(call.params, "uri"))
        assert call.session
        feed = call.session.own_feed()
        _check_room([own for _, own in feed.subscriptions | {(mount.name, uri)}])
        handle = feed.handles[mount.name] = _handle(feed, call.view, call.session, mount.upstream)
        await handle.subscribe(uri, feed)
        feed.subscriptions.add((mount.name, uri))
        await feed.follow(handle)
        await call.session.save()
        return EMPTY

    async def unsubscribe(self, call: Call) -> Result:
        assert call.session
        feed, found = call.session.own_feed(), call.view.resource(text_param(call.params, "uri"))
        if found and (subscription := (found[0].name, found[1])) in feed.subscriptions:
            feed.subscriptions.remove(subscription)
            await call.session.save()
            if handle := feed.handles.get(found[0].name):
                await handle.unsubscribe(found[1], feed)
        return EMPTY

    async def stream_session(self, session: Session, view: View, stream: Stream) -> None:
        """Serve a legacy session's stream until it ends. A newer stream replaces an older one."""
        # The first stream after a takeover cannot know what changed while the client had none.
        taken_over = session.feed is None and session.epoch > 0
        feed = session.own_feed()
        if feed.stream:
            feed.stream.end()
        feed.stream = stream

        def follow_backends() -> None:
            for name in {*session.handles, *(backend for backend, _ in feed.subscriptions)}:
                if mount := feed.view.config.mounts.get(name):
                    handle = _handle(feed, feed.view, session, mount.upstream)
                    if feed.handles.get(name) is not handle or feed not in handle.audience:
                        feed.handles[name] = handle
                        spawn(feed.follow(handle))

        feed.on_look = follow_backends
        self._streams.show(feed, view, missed_changes=taken_over)
        await self._streams.serve(feed, stream)

    async def listen(self, call: Call) -> Result:
        asked = read(call.params.get("notifications"), _Filter, "notifications")
        _check_room(asked.resource_subscriptions)
        assert call.channel
        request_id, response = call.channel.id, call.channel.outlet
        if not (isinstance(response, Response) and response.may_stream):
            raise RpcError(INVALID_REQUEST, "subscriptions/listen needs Accept: text/event-stream")
        self._streams.check_room()
        wishes = {
            TOOLS_CHANGED: asked.tools_list_changed,
            PROMPTS_CHANGED: asked.prompts_list_changed,
            RESOURCES_CHANGED: asked.resources_list_changed,
        }
        feed = Feed({ACKNOWLEDGED, RESOURCE_UPDATED, *filter(wishes.__getitem__, wishes)}, request_id)
        accepted = []
        for uri in asked.resource_subscriptions:
            if subscription := _subscription(call.view, uri):
                feed.subscriptions.add(subscription)
                accepted.append(uri)
        asked.resource_subscriptions = accepted

        def backends(view: View) -> set[str]:
            changing = view.offering("resources", "listChanged") if asked.resources_list_changed else []
            return {mount.name for mount in changing} | {backend for backend, _ in feed.subscriptions}

        session = await self._isolation.session_of(call) if backends(call.view) else None
        following: list[asyncio.Task[None]] = []

        def follow_backends() -> None:
            for name in backends(feed.view):
                mount, handle = feed.view.config.mounts.get(name), feed.handles.get(name)
                if mount and (handle is None or handle.ended or handle.mcp is not mount.upstream.mcp):
                    handle = feed.handles[name] = own_handle(
                        call.view.caller, told_to(name, call.view, call.client), mount.upstream, session
                    )
                    following.append(spawn(feed.follow(handle)))

        stream = feed.stream = Stream(response)
        feed.on_look = follow_backends
        call.request.release()
        try:
            # The acknowledgement comes first on the stream, but is written once the backends are listening.
            feed.send(ACKNOWLEDGED, {"notifications": asked})
            self._streams.show(feed, call.view)
            if following:
                await asyncio.wait(following, timeout=MERGE_SECONDS)
            if session:
                session.listens[id(call)] = stream
                del session.calls[id(call)]
            await self._streams.serve(feed, stream)
        finally:
            if session:
                session.listens.pop(id(call), None)
            for task in following:
                task.cancel()
            spawn(feed.leave())
        # The specification asks for this notification, and then for the result.
        tag = {"_meta": {SUBSCRIPTION_KEY: request_id}}
        await response.emit(notification(CANCELLED, {"requestId": request_id} | tag))
        return Result(encode(tag))
