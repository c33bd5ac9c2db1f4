"""The messages of a legacy session, on whichever transport they came."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from msgspec import UNSET, Raw

from dataplane.background import spawn
from dataplane.calls.call import Call
from dataplane.calls.channel import Channel
from dataplane.calls.record import Record
from dataplane.errors import INVALID_REQUEST, RpcError
from dataplane.http.asgi import HttpError, Outlet, Request
from dataplane.methods.dispatch import Dispatcher
from dataplane.peers import Elsewhere
from dataplane.peers.client import Peers
from dataplane.protocol.envelope import unwrap
from dataplane.protocol.jsonrpc import Message, failure, parse, read
from dataplane.protocol.notifications import CANCELLED, ROOTS_CHANGED
from dataplane.questions.legacy import LegacyQuestions
from dataplane.routing.view import View
from dataplane.sessions.directory import Directory
from dataplane.sessions.session import Session

# The members of a batch run at once.
MAX_BATCH = 100
# Batches came and went with this revision, though the SDKs of the one before also send them.
LAST_WITH_BATCHES = "2025-03-26"


def is_request(message: Message) -> bool:
    return bool(message.method) and message.id is not UNSET


def check_batch(session: Session, members: list[Raw]) -> None:
    if session.client.revision > LAST_WITH_BATCHES:
        raise HttpError(400, f"MCP {session.client.revision} has no batches")
    if not 0 < len(members) <= MAX_BATCH:
        raise HttpError(400, f"A batch must hold 1 to {MAX_BATCH} messages")


class LegacyMessages:
    def __init__(
        self,
        dispatcher: Dispatcher,
        questions: LegacyQuestions,
        directory: Directory,
        peers: Peers,
        calls: set[Call],
    ) -> None:
        self._dispatch, self._questions = dispatcher.dispatch, questions
        self._directory, self._peers, self._calls = directory, peers, calls

    def run_request(
        self, session: Session, view: View, request: Request, message: Message, outlet: Outlet
    ) -> Coroutine[Any, Any, None]:
        """Run a request, and end its outlet."""
        request_id = message.id if isinstance(message.id, str | int) else None
        try:
            if request_id is None:
                raise RpcError(INVALID_REQUEST, "A request's id must be a string or an integer")
            if message.method == "initialize":
                raise RpcError(INVALID_REQUEST, "The session is initialized already")
            envelope = unwrap(message)
        except RpcError as error:
            return outlet.finish(failure(request_id, error), 400 if request_id is None else 200)
        channel = Channel(request_id, outlet, False, envelope.progress_token, session.state.log_level)
        method, params, record = message.method, envelope.params, Record(view.caller)
        return self._dispatch(
            Call(method, params, request, view, session.client, self._questions, channel, record, session)
        )

    async def run_batch(
        self, session: Session, view: View, request: Request, members: list[Raw], outlet: Outlet
    ) -> list[bytes]:
        """Run a batch, and give its replies."""
        joined: Any = _Joined(outlet)
        async with asyncio.TaskGroup() as tasks:
            for member in members:
                try:
                    message = parse(member)
                    if isinstance(message, list):
                        raise RpcError(INVALID_REQUEST, "A batch cannot hold a batch")
                    if is_request(message):
                        tasks.create_task(self.run_request(session, view, request, message, joined))
                    else:
                        self.note(session, message)
                except RpcError as error:
                    await joined.finish(failure(None, error))
        return list(joined.replies)

    def note(self, session: Session, message: Message) -> None:
        """Take a notification or a reply."""
        if not message.method:
            self._questions.answer(session.id, message)
        elif message.method == CANCELLED:
            if call := session.calls.get(_cancelled_id(message)):
                call.stop()
        elif message.method == ROOTS_CHANGED:
            for handle in session.handles.values():
                spawn(handle.tell(ROOTS_CHANGED))

    def route_answer(self, session_id: str, reply: Message, request: Request) -> bool:
        """Hand a reply to the worker that asked, whether or not it still owns the session."""
        asker = self._questions.asked_by(reply)
        if asker == self._directory.table.me.id:
            self._questions.answer(session_id, reply)
            return True
        if not request.forwarded and asker not in request.avoid and (worker := self._directory.worker(asker)):
            raise Elsewhere(worker)
        return False

    def cancel_left_behind(self, session_id: str, message: Message) -> None:
        """A draining worker still runs the calls of the sessions that it has handed over."""
        request_id = _cancelled_id(message)
        for call in self._calls:
            if call.session and call.session.id == session_id and call.session.calls.get(request_id) is call:
                call.stop()

    def pass_on_cancellation(self, session: Session, message: Message, request: Request) -> None:
        """A call that a session's new owner does not know may still be running at its former one."""
        if session.epoch and _cancelled_id(message) not in session.calls:
            for worker in self._directory.others():
                spawn(self._peers.tell(worker, request))


def _cancelled_id(message: Message) -> str | int:
    request_id = read((message.params or {}).get("requestId"), Any)
    return request_id if isinstance(request_id, str | int) else ""


class _Joined:
    """The outlet of each member of a batch."""

    def __init__(self, outlet: Outlet) -> None:
        self.emit = outlet.emit
        self.replies: list[bytes] = []

    async def finish(self, reply: bytes | None, status: int = 200) -> None:
        if reply:
            self.replies.append(reply)
