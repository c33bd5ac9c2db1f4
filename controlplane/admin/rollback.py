"""Lists who changed what, and goes back to an earlier version.

A rollback is an ordinary write of the former resources, so it passes the same checks, makes a new version,
and can itself be undone. It touches only resources within the caller's scope.
"""

from dataclasses import dataclass, field
from typing import Any

from controlplane.admin.resources import ResourceMethods
from controlplane.admin.teams.allowed import is_within
from controlplane.admin.teams.edits import Author
from controlplane.admin.writes import MAX_NAMED, Key, Write, Writer, named
from controlplane.api.auth import Method, RpcCall
from controlplane.api.paging import page
from controlplane.api.roles import PLANNER, VIEWER, Scope
from controlplane.errors import Aborted, Denied, FailedPrecondition, NotFound
from controlplane.state import blobs, secret_fields, undo
from controlplane.state.repository import Repository
from controlplane.state.revivals import revived_access, revived_secrets
from controlplane.state.version import Draft, State
from toolway.cluster.members import DEFAULT_IDENTITY_SOURCE
from toolway.v1.admin_pb2 import RollbackResponse
from toolway.v1.stored_pb2 import StoredVersion
from toolway.v1.versions_pb2 import ListVersionsRequest, ListVersionsResponse, RollbackRequest, Version

# Keeps a page of versions under the 4 MiB that gRPC clients accept by default.
MAX_CHANGES_LISTED = 100


@dataclass
class _Former:
    """The resources that were changed after some version, as they were at that version."""

    # None for one that did not exist.
    resources: dict[Key, Any] = field(default_factory=dict)
    # The blob of each REST backend's document.
    documents: dict[str, str] = field(default_factory=dict)
    changed_by_owner: set[Key] = field(default_factory=set)
    # The number of the last version that changed any of them.
    newest: int = 0


@dataclass
class VersionMethods:
    config: Repository
    writer: Writer
    resources: ResourceMethods

    def methods(self) -> dict[str, Method]:
        return {
            "ListVersions": Method(self._list, [VIEWER], scoped=True),
            "Rollback": Method(self._rollback, [PLANNER], scoped=True),
        }

    async def _list(self, request: ListVersionsRequest, call: RpcCall) -> ListVersionsResponse:
        entries = (await undo.kept(self.config.store, await self.config.latest())).values()
        seen = (_as_seen(entry.version, call.scope) for entry in entries)
        # These keys sort the newest first.
        versions = {f"{2**64 - version.number:020}": version for version in seen if version.changes}
        keys, token = page(list(versions), request.page_size, request.page_token)
        return ListVersionsResponse(versions=[versions[key] for key in keys], next_page_token=token)

    async def _rollback(self, request: RollbackRequest, call: RpcCall) -> RollbackResponse:
        call.name = None if request.validate_only else f"versions/{request.number}"
        author, state = Author.of(call, request.validate_only), await self.config.latest()
        former = await self._former(state, request.number, author.scope)
        if request.newest not in (0, former.newest):
            raise Aborted(f"Version {former.newest} came after the dry run. Look at the changes again.")
        revived = _revived(state, former, author)
        if revived and not (request.revive or request.validate_only):
            raise FailedPrecondition(
                f"The rollback brings back what was revoked: {', '.join(revived[:MAX_NAMED])}. "
                "To go ahead, set `revive`."
            )

        def plan(latest: State) -> list[Key]:
            for kind, name in former.resources:
                if latest.tables[kind].get(name) != state.tables[kind].get(name):
                    raise Aborted(f"{kind}/{name} was changed meanwhile. Look at the changes again.")
            absent = (key for key, resource in former.resources.items() if resource is None)
            return sorted((kind, name) for kind, name in absent if name in latest.tables[kind])

        held = ((kind, each) for (kind, _), each in former.resources.items() if each is not None)
        write = Write(
            author,
            [(kind, secret_fields.opened(resource, state.ring)) for kind, resource in held],
            plan,
            dry_run=request.validate_only,
            back_to=request.number,
            documents={
                name: await blobs.read(self.config.store, digest) for name, digest in former.documents.items()
            },
        )
        outcome, after = await self.writer.write(write)
        call.details["revived"] = revived[:MAX_NAMED]
        result = await self.resources.report(write, outcome, after, call)
        if request.validate_only:
            result.warnings.extend(
                f"{kind}/{name} would be deleted, so the calls that it covers would pass without it."
                for kind, name in outcome.deleted
                if kind in ("approvals", "guards")
            )
            result.warnings.extend(_undone_by_sources(state, [*outcome.updated, *outcome.deleted], former))
        return RollbackResponse(result=result, revived=revived, newest=former.newest)

    async def _former(self, state: State, number: int, scope: Scope) -> _Former:
        entries: list[StoredVersion] = list((await undo.kept(self.config.store, state)).values())
        earliest = entries[-1].version.number - 1 if entries else state.root.number
        # The first version of a store is empty, and nobody means to go back to it.
        if not max(earliest, 2) <= number <= state.root.number:
            raise NotFound(f"Version {number} is not kept. `toolway versions` lists those that are.")
        former = _Former()
        # The oldest comes last, and so has the last word.
        for entry in (entry for entry in entries if entry.version.number > number):
            keys = [(each.kind, each.name) for each in entry.version.changes]
            if keys := [key for key in keys if is_within(scope, *key)]:
                replaced = await undo.former_resources(self.config.store, entry)
                former.resources |= {key: replaced.get(key) for key in keys}
                former.documents |= {n: entry.documents.get(n, "") for kind, n in keys if kind == "backends"}
                former.changed_by_owner.update(keys if entry.by_owner else ())
                former.newest = former.newest or entry.version.number
        former.documents = {name: digest for name, digest in former.documents.items() if digest}
        return former


def _as_seen(whole: Version, scope: Scope) -> Version:
    changes = [change for change in whole.changes if is_within(scope, change.kind, change.name)]
    return Version(
        number=whole.number,
        time=whole.time,
        author=whole.author,
        source=whole.source if len(changes) == len(whole.changes) else "",
        changes=changes[:MAX_CHANGES_LISTED],
        total_changes=len(changes),
    )


def _undone_by_sources(state: State, changed: list[Key], former: _Former) -> list[str]:
    """A rollback edits no file. A resource that it makes again belongs to the source that it had then."""
    held = [state.tables[kind][name] for kind, name in changed]
    held += [
        each for (kind, name), each in former.resources.items() if each and name not in state.tables[kind]
    ]
    sources = {each.metadata.source for each in held} - {"", DEFAULT_IDENTITY_SOURCE}
    return [
        f"Make the same change in {source}, or its next apply may undo this." for source in sorted(sources)
    ]


def _revived(state: State, former: _Former, author: Author) -> list[str]:
    restored, _ = Draft(state, records=former.resources).onto(state)
    with_secrets = list(revived_secrets(state, restored))
    if author.is_limited and (withdrawn := [key for key in with_secrets if key in former.changed_by_owner]):
        shown = ", ".join(named(withdrawn))
        raise Denied(f"An owner changed {shown}, so only an owner may bring back the former secrets.")
    return [*revived_access(state, restored), *(f"a former secret of {k}/{name}" for k, name in with_secrets)]
