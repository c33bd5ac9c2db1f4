"""Apply, and the five standard methods, written once for every kind of resource."""

import functools
from collections.abc import Iterator
from typing import Any

from google.protobuf.empty_pb2 import Empty

from controlplane.admin import hiding
from controlplane.admin.followed_file import FollowedFile
from controlplane.admin.inspector import Inspector
from controlplane.admin.teams import views
from controlplane.admin.teams.allowed import is_within
from controlplane.admin.teams.edits import Author
from controlplane.admin.writes import Key, Outcome, Plan, Write, Writer, named
from controlplane.api.auth import Method, RpcCall
from controlplane.api.paging import page
from controlplane.api.roles import PLANNER, VIEWER, Scope
from controlplane.errors import Aborted, AlreadyExists, Denied, FailedPrecondition, NotFound
from controlplane.state import secret_fields
from controlplane.state.changes import changes_of
from controlplane.state.repository import Repository
from controlplane.state.slips import MAX_NAMES_COMPARED
from controlplane.state.version import KINDS, State
from toolway.cluster.members import DEFAULT_IDENTITY_SOURCE
from toolway.errors import UserError, nearest
from toolway.v1 import admin_pb2
from toolway.v1.admin_pb2 import ApplyRequest, ApplyResponse, DeleteRequest, GetRequest, ListRequest
from toolway.v1.resources_pb2 import ResourceName

MAX_SOURCE_CHARACTERS = 4096


def find(state: State, scope: Scope, kind: str, name: str, etag: str = "") -> Any:
    views.require(scope, kind, name)
    resource = state.tables[kind].get(name)
    if resource is None:
        names = _names(state, scope, kind)
        hint = nearest(name[:100], names) if len(names) <= MAX_NAMES_COMPARED else ""
        raise NotFound(f"{kind}/{name[:100]} does not exist.{hint}")
    if etag and etag != resource.etag:
        raise Aborted(f"{kind}/{name} was changed after it was read. Read it again.")
    return resource


class ResourceMethods:
    def __init__(self, config: Repository, writer: Writer, inspector: Inspector, file: FollowedFile) -> None:
        self._config, self._writer, self._inspector, self._file = config, writer, inspector, file

    def methods(self) -> Iterator[tuple[str, Method]]:
        # A planner gets no further than a dry run: see `Author.of`.
        yield "Apply", Method(self.apply, [PLANNER], scoped=True)
        yield "PlanDelete", Method(self.plan_delete, [PLANNER], scoped=True)
        for kind, message in KINDS.items():
            single = message.DESCRIPTOR.name
            yield f"List{_plural(kind)}", Method(functools.partial(self.list_, kind), [VIEWER], scoped=True)
            yield f"Get{single}", Method(functools.partial(self.get, kind), [VIEWER], scoped=True)
            yield f"Create{single}", Method(functools.partial(self.create, kind), [PLANNER], scoped=True)
            yield f"Update{single}", Method(functools.partial(self.update, kind), [PLANNER], scoped=True)
            yield f"Delete{single}", Method(functools.partial(self.delete, kind), [PLANNER], scoped=True)

    async def apply(self, request: ApplyRequest, call: RpcCall) -> ApplyResponse:
        source, dry_run = request.source, request.validate_only
        call.name = None if dry_run else source
        author = Author.of(call, dry_run)
        if request.follow and not author.is_owner:
            raise Denied("Only an owner may set `follow`.")
        if request.prune and request.keep:
            raise UserError("Give `prune` or `keep`, not both.")
        if len(source) > MAX_SOURCE_CHARACTERS or (request.prune and not source):
            raise UserError(
                f"`prune` needs a `source`, which has at most {MAX_SOURCE_CHARACTERS} characters."
            )
        resources = [(kind, resource) for kind in KINDS for resource in getattr(request.resources, kind)]
        given = {(kind, resource.name) for kind, resource in resources}
        orphans: list[Key] = []

        def plan(state: State) -> list[Key]:
            made = state.made_by(write.own_sources(state))
            # Otherwise the other file's next apply would find these resources among its own, and prune them.
            is_followed = source and source in (state.root.followed_source, DEFAULT_IDENTITY_SOURCE)
            if author.is_limited and (is_followed or not all(is_within(author.scope, *key) for key in made)):
                raise Denied(f"The source {source} is an owner's or another team's. Give another --source.")
            orphans[:] = [key for key in made if key not in given]
            if orphans and not (request.prune or request.keep or dry_run):
                raise FailedPrecondition(
                    f"{source} no longer holds {', '.join(named(orphans))}. "
                    "Apply with --prune to delete what it lacks, or with --keep to leave that as it is."
                )
            return list(orphans) if request.prune else []

        write = Write(
            author,
            resources,
            plan,
            source,
            dry_run,
            take_over=request.take_over,
            follow=request.follow and bool(source),
            only_narrow=request.only_narrow,
        )
        outcome, state = await self._writer.write(write)
        if author.is_owner and not dry_run:
            self._file.applied(source, given, state)
        response = await self.report(write, outcome, state, call)
        for kind, name in [] if request.prune else orphans:
            response.orphaned.add(kind=kind, name=name)
        return response

    async def plan_delete(self, request: ResourceName, call: RpcCall) -> ApplyResponse:
        kind = request.kind
        if kind not in KINDS:
            raise UserError(f"`kind` is one of {', '.join(KINDS)}.")

        def plan(state: State) -> list[Key]:
            return [(kind, find(state, call.scope, kind, request.name).name)]

        write = Write(Author.of(call, dry_run=True), plan=plan, dry_run=True)
        return await self.report(write, *await self._writer.write(write), call)

    async def report(self, write: Write, outcome: Outcome, state: State, call: RpcCall) -> ApplyResponse:
        """What a write did or would do, for the reply and for the audit log."""
        draft, scope = outcome.draft, write.author.scope
        response = ApplyResponse(
            version=(draft.base if write.dry_run else state).version,
            warnings=outcome.warnings,
            changes=changes_of(draft, draft.base),
        )
        lists = {field: getattr(outcome, field) for field in ("created", "updated", "deleted")}
        call.details |= {"version": str(state.version)} | {
            field: named(keys) for field, keys in lists.items() if keys
        }
        for field, keys in (lists | {"unchanged": outcome.unchanged}).items():
            add = getattr(response, field).add
            for kind, name in keys:
                add(kind=kind, name=name)
        response.warnings.extend(await self._inspector.warnings(state, scope))
        if write.dry_run and draft.records:
            response.MergeFrom(await self._inspector.effects(draft.base, state, scope))
        return response

    async def get(self, kind: str, request: GetRequest, call: RpcCall) -> Any:
        state = await self._config.latest()
        return hiding.resource(find(state, call.scope, kind, request.name), state, call)

    async def list_(self, kind: str, request: ListRequest, call: RpcCall) -> Any:
        state = await self._config.latest()
        names, token = page(sorted(_names(state, call.scope, kind)), request.page_size, request.page_token)
        resources = [hiding.resource(state.tables[kind][name], state, call) for name in names]
        return getattr(admin_pb2, f"List{_plural(kind)}Response")(**{kind: resources}, next_page_token=token)

    async def create(self, kind: str, request: Any, call: RpcCall) -> Any:
        resource = _carried(request)

        def plan(state: State) -> list[Key]:
            if resource.name in state.tables[kind]:
                raise AlreadyExists(f"{kind}/{resource.name} exists already.")
            return []

        return await self._write(kind, resource.name, [resource], plan, request.validate_only, call)

    async def update(self, kind: str, request: Any, call: RpcCall) -> Any:
        resource = _carried(request)

        def plan(state: State) -> list[Key]:
            find(state, call.scope, kind, resource.name, resource.etag)
            return []

        return await self._write(kind, resource.name, [resource], plan, request.validate_only, call)

    async def delete(self, kind: str, request: DeleteRequest, call: RpcCall) -> Any:
        def plan(state: State) -> list[Key]:
            return [(kind, find(state, call.scope, kind, request.name, request.etag).name)]

        return await self._write(kind, request.name, [], plan, request.validate_only, call)

    async def _write(
        self, kind: str, name: str, given: list[Any], plan: Plan, dry_run: bool, call: RpcCall
    ) -> Any:
        call.name = None if dry_run else f"{kind}/{name}"
        write = Write(Author.of(call, dry_run), [(kind, each) for each in given], plan, dry_run=dry_run)
        views.require(write.author.scope, kind, name)
        _, state = await self._writer.write(write)
        call.details["version"] = str(state.version)
        return secret_fields.redacted(state.tables[kind][name], state) if write.resources else Empty()


def _names(state: State, scope: Scope, kind: str) -> list[str]:
    return [name for name in state.tables[kind] if is_within(scope, kind, name)]


def _carried(request: Any) -> Any:
    field = request.DESCRIPTOR.fields_by_number[1].name
    if not request.HasField(field):
        raise UserError(f'The request must hold the resource: {{"{field}": {{"name": ...}}}}.')
    return getattr(request, field)


def _plural(kind: str) -> str:
    return kind.title().replace("_", "")
