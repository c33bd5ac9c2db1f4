"""Adds a user's personal tools to what the admin API says of them.

Some MCP servers list tools only under a user's own credential. Those catalogs are never stored, so a worker
is asked for them. A list of tools can say much about its user. So it is shown only to that user, and to an
owner, whose look is audited. Anyone else is told which backends' tools are left out.
"""

import contextlib
import dataclasses

import msgspec
import zstandard

from controlplane.admin.inspector import SubjectView
from controlplane.admin.trials import Trials
from controlplane.api.auth import RpcCall
from controlplane.api.roles import OWNER
from toolway import policy
from toolway.catalog import Tool, decode_catalog
from toolway.cluster.limits import MAX_PERSONAL_TOOLS
from toolway.cluster.snapshot import Snapshot
from toolway.identity import Caller
from toolway.oauth.per_user import STORED_KINDS, kind_of
from toolway.v1.backend_pb2 import Backend
from toolway.v1.retrieval_pb2 import PersonalTool, SearchRequest
from toolway.v1.trial_pb2 import UserAction, UserReply, UserRequest


def caller_meant(snapshot: Snapshot, subject: str, call: RpcCall) -> Caller:
    """Only someone who names themselves has the groups and claims of a sign-in."""
    return call.caller if call.caller and subject == call.subject else policy.caller_named(snapshot, subject)


class PersonalTools:
    def __init__(self, trials: Trials) -> None:
        self._trials = trials

    async def view(self, snapshot: Snapshot, subject: str, call: RpcCall, backend: str = "") -> SubjectView:
        """With a `backend`, no other is asked about."""
        if not subject:
            return SubjectView(snapshot)
        caller = caller_meant(snapshot, subject, call)
        request = UserRequest(action=UserAction.USER_ACTION_LIST_TOOLS)
        replies = await self._ask(snapshot, caller, call, backend, request)
        catalogs, added = dict(snapshot.catalogs), set[str]()
        for name, blob in (each for reply in replies for each in reply.catalogs.items()):
            tools = [tool for tool in _tools_in(blob, name) if tool.listed not in snapshot.tools]
            catalogs[name] = msgspec.structs.replace(catalogs[name], tools=catalogs[name].tools + tools)
            added |= {tool.listed for tool in tools}
        if added:
            every = {tool.listed: tool for name in sorted(catalogs) for tool in catalogs[name].tools}
            snapshot = dataclasses.replace(snapshot, catalogs=catalogs, tools=every)
        whole = frozenset(name for reply in replies for name in reply.backends)
        return SubjectView(snapshot, caller, frozenset(added), whole)

    async def view_of_tool(self, snapshot: Snapshot, tool: str, subject: str, call: RpcCall) -> SubjectView:
        """No worker is asked about a tool that everyone has."""
        backend = tool.partition("__")[0]
        if tool in snapshot.tools or not _is_personal(snapshot, backend):
            return SubjectView(snapshot)
        return await self.view(snapshot, subject, call, backend)

    async def searched(
        self, snapshot: Snapshot, caller: Caller, call: RpcCall, search: SearchRequest
    ) -> list[PersonalTool]:
        """What `search_tools` would send the retrieval service for this caller."""
        phrases = [search.query, *search.queries]
        request = UserRequest(
            action=UserAction.USER_ACTION_SEARCHED_TOOLS, phrases=phrases, toolset=search.toolset
        )
        replies = await self._ask(snapshot, caller, call, search.backend, request)
        return [tool for reply in replies for tool in reply.searched][:MAX_PERSONAL_TOOLS]

    async def _ask(
        self, snapshot: Snapshot, caller: Caller, call: RpcCall, only: str, request: UserRequest
    ) -> list[UserReply]:
        is_own = caller.subject == call.subject
        is_one_user = caller.subject.startswith(("identity:", "jwt:")) and caller.name != "*"
        if not (is_own or (is_one_user and call.role == OWNER)):
            return []
        backends = [
            backend
            for name, backend in snapshot.backends.items()
            if only in ("", name) and _is_personal(snapshot, name) and _lists_alike(backend, caller, is_own)
        ]
        if backends:
            rights = policy.Access(snapshot).rights(caller)
            backends = [backend for backend in backends if rights.reaches(backend.name)]
        if backends and not is_own:
            call.name = f"personal-tools/{caller.subject[:200]}"
        return await self._trials.ask_about_each(backends, caller, request)


def _is_personal(snapshot: Snapshot, backend: str) -> bool:
    return backend in snapshot.catalogs and snapshot.catalogs[backend].per_user


def _lists_alike(backend: Backend, caller: Caller, is_own: bool) -> bool:
    """Whether the server sees what it would from the agent, whose token and groups may be unknown here."""
    return kind_of(backend) in STORED_KINDS and (is_own or not (caller.issuer and backend.assert_identity))


def _tools_in(blob: bytes, backend: str) -> list[Tool]:
    """An edge worker may send anything."""
    with contextlib.suppress(ValueError, msgspec.DecodeError, zstandard.ZstdError):
        tools = decode_catalog(blob).tools
        return [tool for tool in tools if tool.backend == backend == tool.listed.partition("__")[0]]
    return []
