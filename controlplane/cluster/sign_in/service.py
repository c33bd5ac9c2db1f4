"""The SignIns service."""

import asyncio
import contextlib
import importlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import anyio
from google.protobuf.empty_pb2 import Empty

from controlplane.api.auth import CLUSTER, RETRIEVAL, Method, RpcCall
from controlplane.api.paging import page
from controlplane.api.roles import OWNER, VIEWER
from controlplane.cluster.sign_in.records import Records
from controlplane.errors import NotFound
from controlplane.state.repository import Repository
from controlplane.store import Unavailable
from toolway.audit import Audit
from toolway.errors import UserError
from toolway.identity.sign_ins import SIGNED_IN_PATH
from toolway.v1 import sign_in_pb2 as pb

if TYPE_CHECKING:
    from controlplane.cluster.sign_in.grants import Grants

SWEEP_SECONDS = 600


class SignInsService:
    """`console_url` is where browsers reach the console through a proxy."""

    def __init__(
        self,
        config: Repository,
        audit: Audit,
        console_url: str | None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.records = Records(config.store, clock)
        self._config, self._audit, self._console_url, self._clock = config, audit, console_url, clock
        self._grants: Grants | None = None

    def methods(self) -> dict[str, Method]:
        def of_grants(name: str) -> Method:
            async def run(request: Any, call: RpcCall) -> Any:
                return await getattr(await self.grants(), name)(request) or Empty()

            return Method(run, [CLUSTER])

        return {
            "StartSignIn": of_grants("start"),
            "FinishSignIn": of_grants("finish"),
            "GrantTokens": of_grants("grant"),
            "ResumeSignIn": of_grants("resume"),
            "SignOut": of_grants("sign_out"),
            "GetConsoleClient": Method(self._console_client, [CLUSTER]),
            "WatchEndedSignIns": Method(self._watch_ended, [CLUSTER, RETRIEVAL]),
            "ListSignIns": Method(self._list, [VIEWER]),
            "EndSignIns": Method(self._end, [OWNER]),
        }

    async def grants(self) -> "Grants":
        """The OAuth libraries load at the first sign-in, in a thread, since that takes a while."""
        if self._grants is None:
            await asyncio.to_thread(importlib.import_module, "controlplane.cluster.sign_in.grants")
            from controlplane.cluster.sign_in.grants import Grants

            self._grants = self._grants or Grants(self._config, self.records, self._audit, self._clock)
        return self._grants

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.records.follow_ended)
            while True:
                await asyncio.sleep(SWEEP_SECONDS)
                with contextlib.suppress(Unavailable):
                    await self.records.sweep()

    async def _console_client(self, _: Empty, call: RpcCall) -> pb.ConsoleClient:
        loopback = [f"http://{host}" for host in ("127.0.0.1", "localhost", "[::1]")]
        places = [self._console_url.rstrip("/")] if self._console_url else loopback
        return pb.ConsoleClient(redirect_uris=[place + SIGNED_IN_PATH for place in places])

    async def _watch_ended(self, _: Empty, call: RpcCall) -> None:
        told: set[str] = set()
        while True:
            changed, ended = self.records.ended_changed.next(), self.records.ended
            news = {sign_in: until for sign_in, until in ended.items() if sign_in not in told}
            told = set(ended)
            if news:
                await call.context.write(pb.EndedSignIns(until=news))
            await changed.wait()

    async def _named(self, name: str) -> list[pb.SignIn]:
        """The sign-ins with this id, subject or user. All of them for no name."""
        held = await self.records.list(name if name.startswith("jwt:") else "")
        found = (stored.sign_in for stored in held)
        return [one for one in found if name in ("", one.id, one.subject) or name.lower() == one.user.lower()]

    async def _list(self, request: pb.ListSignInsRequest, call: RpcCall) -> pb.ListSignInsResponse:
        found = {sign_in.id: sign_in for sign_in in await self._named(request.subject)}
        shown, token = page(list(found), request.page_size, request.page_token)
        return pb.ListSignInsResponse(sign_ins=[found[one] for one in shown], next_page_token=token)

    async def _end(self, request: pb.EndSignInsRequest, call: RpcCall) -> pb.EndSignInsResponse:
        call.name = f"sign-ins/{request.name}"
        if not request.name:
            raise UserError("Name a sign-in by its id, or a user by their subject or email address.")
        if not (ids := [sign_in.id for sign_in in await self._named(request.name)]):
            raise NotFound(f"No sign-in has the id, subject or user {request.name[:100]!r}.")
        await self.records.end(ids)
        return pb.EndSignInsResponse(ended=len(ids))
