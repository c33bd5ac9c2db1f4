"""Reads held results, on whichever worker holds them.

Only the read goes to that worker, and not the client's whole request, which may belong to a session or to a
script that is running here. The holder authenticates the caller again and sends back the finished part.
"""

import msgspec
from msgspec import Raw

from dataplane.errors import Refused
from dataplane.held import replies
from dataplane.held.contents import Contents
from dataplane.held.store import ResultId, ResultStore, open_id
from dataplane.peers.client import Peers
from dataplane.peers.frames import ReadHeld
from dataplane.pipeline import selecting
from dataplane.pipeline.abridging import abridge
from dataplane.protocol.jsonrpc import encode
from dataplane.protocol.results import Result
from dataplane.routing.state import ServingState
from dataplane.routing.view import Endpoint, View
from toolway.identity import Unauthenticated

# A holder that has not answered in this time counts as gone.
READ_SECONDS = 30


class _Answer(msgspec.Struct):
    """What the holder sends back."""

    result: Raw = Raw(b"null")
    notes: tuple[str, ...] = ()
    refusal: str = ""


class HeldReader:
    def __init__(self, store: ResultStore, peers: Peers, state: ServingState) -> None:
        self._store, self._peers, self._state = store, peers, state

    async def read(self, view: View, asked: ReadHeld) -> Result:
        """Raises `Refused` if there is nothing that the caller may read."""
        result_id = open_id(view, asked.id)
        if not view.rights.may_use_built_in("read_result"):
            raise Refused("A policy denies this caller read_result.")
        if result_id.worker == self._store.me:
            return await self._read_here(view, result_id, asked)
        asked.token = view.caller.token
        part = await self._peers.ask(result_id.worker, asked, READ_SECONDS)
        if part is None:
            raise result_id.gone("the worker that held it is gone")
        answer = msgspec.json.decode(part.body, type=_Answer)
        if answer.refusal:
            raise Refused(answer.refusal)
        return Result(answer.result, notes=answer.notes)

    async def serve_peer(self, asked: ReadHeld) -> bytes:
        config = self._state.config
        assert config
        try:
            view = View(config, await config.authenticator.authenticate(asked.token), Endpoint())
            result = await self._read_here(view, open_id(view, asked.id), asked)
        except (Refused, Unauthenticated) as refusal:
            return encode(_Answer(refusal=str(refusal)))
        return encode(_Answer(Raw(result.json), result.notes))

    async def _read_here(self, view: View, result_id: ResultId, asked: ReadHeld) -> Result:
        held = self._store.get(view, result_id)
        if asked.whole:
            return await held.result()
        if asked.file is not None:
            return Result(replies.file_contents(Contents((await held.result()).body), asked.id, asked.file))
        if not asked.select:
            return Result(replies.part(held.text, asked.offset or 0, held.budget))
        subject, whole = view.caller.subject, await held.result()
        result = await selecting.select_for(subject, whole, asked.select)
        if asked.offset is not None:
            text, room = (
                replies.paged_text(Contents(result.body), held.budget),
                replies.room_in(held.budget, result),
            )
            return result.replaced(replies.part(text, asked.offset, room, selected=True))
        # A `select` that fails leaves the result as it was.
        ways = replies.Ways(selected=result.body is not whole.body)
        outcome = await abridge(subject, result, held.budget, asked.id, ways)
        return outcome[0] if outcome else result
