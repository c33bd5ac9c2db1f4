"""The Admin service: its methods beyond those of resources, and who may call each."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from controlplane.admin import backup, hiding, inspector
from controlplane.admin.followed_file import FollowedFile
from controlplane.admin.inspector import Inspector
from controlplane.admin.personal import PersonalTools
from controlplane.admin.resources import ResourceMethods, find
from controlplane.admin.rollback import VersionMethods
from controlplane.admin.status import Overview
from controlplane.admin.teams.edits import Author
from controlplane.admin.writes import Writer
from controlplane.api.auth import CALLER, Method, RpcCall
from controlplane.api.roles import EDITOR, EVERYTHING, OWNER, VIEWER, Scope
from controlplane.catalogs.mounts import Mounts
from controlplane.catalogs.refresher import Refresher
from controlplane.errors import NotFound
from controlplane.state.repository import Repository
from toolway.cluster.problems import why_unavailable
from toolway.errors import UserError, nearest
from toolway.v1 import admin_pb2 as pb
from toolway.v1.config_pb2 import CatalogBlob
from toolway.v1.status_pb2 import BackendStatus

# Under the 4 MiB that gRPC clients accept by default.
BACKUP_CHUNK_BYTES = 1024 * 1024


@dataclass
class AdminService:
    config: Repository
    mounts: Mounts
    writer: Writer
    refresher: Refresher
    overview: Overview
    file: FollowedFile
    inspector: Inspector
    personal: PersonalTools

    def methods(self) -> dict[str, Method]:
        resources = ResourceMethods(self.config, self.writer, self.inspector, self.file)

        def in_scope(run: Callable[[Any, Scope], Awaitable[Any]]) -> Method:
            return Method(lambda request, call: run(request, call.scope), [VIEWER], scoped=True)

        return {
            **dict(resources.methods()),
            **VersionMethods(self.config, self.writer, resources).methods(),
            "GetStatus": in_scope(lambda request, scope: self.overview.status(scope)),
            "WaitForVersion": in_scope(self.overview.wait),
            "ListTools": Method(self._list_tools, [VIEWER], scoped=True),
            "ListOwnTools": Method(self._list_own_tools, [CALLER]),
            "GetTool": Method(self._get_tool, [VIEWER], scoped=True),
            "GetCatalog": Method(self._get_catalog, [VIEWER], scoped=True),
            "Explain": Method(self._explain, [VIEWER], scoped=True),
            "ListChanges": Method(self._list_changes, [VIEWER], scoped=True),
            "RefreshBackend": Method(self._refresh, [EDITOR], scoped=True),
            "AcceptChange": Method(self._accept, [EDITOR], scoped=True),
            "RejectChange": Method(self._reject, [EDITOR], scoped=True),
            "RotateKeys": Method(self._rotate_keys, [OWNER]),
            "Export": Method(self._export, [OWNER]),
            "Restore": Method(self._restore, [OWNER]),
        }

    async def _status_of(self, name: str, scope: Scope) -> BackendStatus:
        return self.refresher.status(find(await self.config.latest(), scope, "backends", name))

    async def _list_tools(self, request: pb.ListToolsRequest, call: RpcCall) -> pb.ListToolsResponse:
        snapshot, backend = await self.inspector.latest(call.scope), request.backend[:100]
        view = await self.personal.view(snapshot, request.subject, call, backend)
        if backend and backend not in snapshot.backends:
            raise NotFound(f"backends/{backend} does not exist.{nearest(backend, snapshot.backends)}")
        return await inspector.list_tools(view, request)

    async def _list_own_tools(self, request: pb.ListToolsRequest, call: RpcCall) -> pb.ListToolsResponse:
        """A backend that the caller cannot see gets the same answer as one that does not exist."""
        snapshot = await self.inspector.latest(EVERYTHING)
        view = await self.personal.view(snapshot, call.subject, call, request.backend)
        return await inspector.list_tools(view, request)

    async def _get_tool(self, request: pb.GetToolRequest, call: RpcCall) -> pb.ToolInfo:
        snapshot = await self.inspector.latest(call.scope)
        view = await self.personal.view_of_tool(snapshot, request.name, request.subject, call)
        return await inspector.get_tool(view, request.name)

    async def _explain(self, request: pb.ExplainAccessRequest, call: RpcCall) -> pb.ExplainAccessResponse:
        if call.caller and call.caller.issuer and request.subject == call.subject and not request.groups:
            request.groups.extend(call.caller.groups)
        snapshot = await self.inspector.latest(call.scope)
        snapshot = (await self.personal.view_of_tool(snapshot, request.tool, request.subject, call)).snapshot
        answer = await inspector.explain(snapshot, request, call.scope)
        # The request may name a prompt or a resource.
        if tool := inspector.find_tool(snapshot, answer.tool):
            answer.unavailable = why_unavailable(await self._status_of(tool.backend, call.scope))
        return answer

    async def _get_catalog(self, request: pb.GetRequest, call: RpcCall) -> CatalogBlob:
        state = await self.config.latest()
        backend = find(state, call.scope, "backends", request.name)
        digest = state.mount(backend.name).catalog
        data = await asyncio.to_thread(hiding.catalog, state.catalogs.get(digest, b""), backend, call)
        return CatalogBlob(hash=digest, data=data)

    async def _refresh(self, request: pb.GetRequest, call: RpcCall) -> BackendStatus:
        call.name = f"backends/{request.name}"
        await self.refresher.refresh_now(
            find(await self.config.latest(), call.scope, "backends", request.name)
        )
        return await self._status_of(request.name, call.scope)

    async def _list_changes(self, request: pb.GetRequest, call: RpcCall) -> pb.ListChangesResponse:
        state = await self.config.latest()
        backend = find(state, call.scope, "backends", request.name)
        answer = pb.ListChangesResponse(changes=await self.mounts.changes(state.mount(backend.name)))
        return hiding.changes(answer, backend, call)

    async def _accept(self, request: pb.AcceptChangeRequest, call: RpcCall) -> BackendStatus:
        call.name = f"backends/{request.name}"
        call.details["change"] = request.id[:100]
        find(await self.config.latest(), call.scope, "backends", request.name)
        check = functools.partial(self.writer.check_backends, author=Author.of(call, dry_run=False))
        await self.mounts.accept(request.name, request.id, check)
        return await self._status_of(request.name, call.scope)

    async def _reject(self, request: pb.AcceptChangeRequest, call: RpcCall) -> BackendStatus:
        call.name = f"backends/{request.name}"
        call.details["change"] = request.id[:100]
        find(await self.config.latest(), call.scope, "backends", request.name)
        await self.mounts.reject(request.name, request.id)
        return await self._status_of(request.name, call.scope)

    async def _rotate_keys(self, request: pb.RotateKeysRequest, call: RpcCall) -> pb.RotateKeysResponse:
        call.name = "keys"
        return pb.RotateKeysResponse(version=(await self.writer.rotate_keys()).version)

    async def _export(self, request: pb.ExportRequest, call: RpcCall) -> None:
        call.name = "store"
        file = await backup.export(self.config)
        for start in range(0, len(file), BACKUP_CHUNK_BYTES):
            await call.context.write(pb.BackupChunk(data=file[start : start + BACKUP_CHUNK_BYTES]))

    async def _restore(self, _: None, call: RpcCall) -> pb.RestoreResponse:
        call.name = "store"
        file, flags = bytearray(), pb.RestoreRequest()
        while isinstance(request := await call.context.read(), pb.RestoreRequest):
            file += request.data
            request.ClearField("data")
            flags.MergeFrom(request)
            if len(file) > backup.MAX_BACKUP_BYTES:
                raise UserError(f"A backup may have at most {backup.MAX_BACKUP_BYTES} bytes.")
        call.name = None if flags.validate_only else call.name
        response = await backup.restore(self.config, bytes(file), flags)
        call.details = {"version": response.version, "revived": len(response.revived)}
        return response
