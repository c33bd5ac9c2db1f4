"""Every admin write. Apply, create, update and delete are the same steps on more or fewer resources."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import anyio

from controlplane.admin.inspector import Inspector
from controlplane.admin.teams import origins, views
from controlplane.admin.teams.allowed import is_within
from controlplane.admin.teams.edits import Author, BackendChecks
from controlplane.api.roles import Scope
from controlplane.catalogs.mounts import Memo, Mounts
from controlplane.cluster import credentials
from controlplane.errors import Denied, FailedPrecondition
from controlplane.state import secret_fields, slips, undo, validation
from controlplane.state.repository import INLINE_RECORDS, Repository
from controlplane.state.vault import rotated
from controlplane.state.version import KINDS, MOUNTS, Draft, State
from toolway import policy
from toolway.cluster.members import DEFAULT_IDENTITY_SOURCE
from toolway.errors import UserError
from toolway.policy import near_misses
from toolway.secrets.stand_ins import is_stand_in, stand_in
from toolway.v1.access_pb2 import Toolset
from toolway.v1.backend_pb2 import Backend

# A kind and a name.
Key = tuple[str, str]
# Raises if a write does not suit the state. Gives the resources to delete.
Plan = Callable[[State], list[Key]]

# The message travels as gRPC metadata, of which other clients take 8 KiB or so.
MAX_FAULTS_SHOWN = 15
MAX_FAULT_CHARACTERS = 450
# Documents that one write fetches and compiles at a time.
MAX_PARALLEL_MOUNTS = 8
# Of the resources that a message or an audit line would name.
MAX_NAMED = 50

_NOT_COMPARED = "A planner's dry run does not compare secrets, and takes each to be the stored one."


@dataclass
class Outcome:
    draft: Draft
    created: list[Key] = field(default_factory=list)
    updated: list[Key] = field(default_factory=list)
    unchanged: list[Key] = field(default_factory=list)
    deleted: list[Key] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # The backends that keep a stored secret which the author did not give.
    with_secrets: set[str] = field(default_factory=set)
    # In a dry run, the backends whose document cannot be fetched without a secret that was left out.
    unfetchable: set[str] = field(default_factory=set)


@dataclass
class Write:
    author: Author
    resources: list[tuple[str, Any]] = field(default_factory=list)
    plan: Plan = lambda state: []
    # The file that makes the resources its own. None leaves each with the source that it has.
    source: str | None = None
    dry_run: bool = False
    # These three are the fields of `ApplyRequest`.
    take_over: bool = False
    follow: bool = False
    only_narrow: bool = False
    # For a rollback: the version's number, and its REST backends' packed documents. Its resources come from
    # the store, so their sources count and their API keys are hashes already.
    back_to: int = 0
    documents: Mapping[str, bytes] = field(default_factory=dict)

    def own_sources(self, state: State) -> set[str]:
        """The file that `up` follows is one file, under whatever path it is given."""
        return set(filter(None, (self.source, state.root.followed_source if self.follow else "")))


def named(keys: list[Key]) -> list[str]:
    more = [f"and {len(keys) - MAX_NAMED} more"] if len(keys) > MAX_NAMED else []
    return [f"{kind}/{name}" for kind, name in keys[:MAX_NAMED]] + more


class Writer:
    def __init__(self, config: Repository, mounts: Mounts) -> None:
        self._config = config
        self._mounts = mounts
        self._inspector = Inspector(config)

    async def write(self, write: Write) -> tuple[Outcome, State]:
        keys = Counter((kind, resource.name) for kind, resource in write.resources)
        author = write.author
        _refuse(author.name_faults(keys), Denied)
        _refuse(
            [(key, "two resources have this name.") for key, count in keys.items() if count > 1 and key[1]]
        )
        memo = Memo()
        outcomes: list[Outcome] = []

        async def edit(draft: Draft) -> None:
            def reads(table: str, name: str, record: Any) -> bool:
                if table == MOUNTS:
                    # A first listing that arrives meanwhile was shaped by the settings that this replaces.
                    return ("backends", name) in draft.records and not draft.base.mount(name).source
                # What an editor may do depends on other teams' backends and on the wider rules.
                if author.is_limited and table != "identities":
                    return True
                return (table, name) in keys or record.metadata.source in own

            own = write.own_sources(draft.base)
            outcome = Outcome(draft, deleted=write.plan(draft.base))
            outcomes[:] = [outcome]
            held = ((key, draft.base.tables[key[0]][key[1]]) for key in outcome.deleted)
            _refuse([(key, author.why_not(draft.base, key[0], old, None)) for key, old in held], Denied)
            # The former source is remembered for as long as any of its resources is kept.
            if write.follow and write.source and write.source != draft.base.root.followed_source:
                kept = set(draft.base.made_by(own - {write.source})) - keys.keys() - set(outcome.deleted)
                draft.followed_source = "" if kept else write.source
            draft.reads = reads
            draft.check = lambda state: _check_together(state, draft, author)
            if len(write.resources) > INLINE_RECORDS:
                backends = await asyncio.to_thread(_stage, write, outcome)
            else:
                backends = _stage(write, outcome)
            for kind, name in outcome.deleted:
                draft.records[kind, name] = None
                if kind == "backends":
                    self._mounts.remove(draft, name)
            if write.only_narrow and (widened := slips.widening(draft)):
                raise FailedPrecondition(
                    "The file is only the start of the one that was last applied, so it may have been cut "
                    f"short, and its change to {', '.join(named(widened))} could widen someone's access."
                )
            await self._mount(backends, write.documents, outcome, memo)
            await self.check_backends(draft, author, outcome.with_secrets)
            if not write.back_to:
                await _check_names(draft, self._inspector, author.scope)
            if not write.dry_run:
                made_by = f"rollback to {write.back_to}" if write.back_to else write.source or ""
                await undo.record(self._config.store, draft, author.subject, made_by, author.is_owner)

        _, state = await self._config.change(edit, write.dry_run)
        return outcomes[0], state

    async def check_backends(self, draft: Draft, author: Author, with_secrets: Collection[str] = ()) -> None:
        """Refuses what an editor may not do to backends. The draft holds their new catalogs."""
        names = sorted({name for table, name in draft.records if table in ("backends", MOUNTS)})
        if not (author.is_limited and names):
            return
        store, base = self._config.store, draft.base
        with_users = [
            name for name in names if (await store.scan(f"{credentials.PREFIX}{name}/", keys_only=True))[1]
        ]
        checks = BackendChecks(draft, author.scope, with_secrets, with_users)
        faults = [
            (("backends", n), author.why_not(base, "backends", base.backends.get(n), None)) for n in names
        ]
        _refuse(faults, Denied)
        _refuse(await asyncio.to_thread(list, checks.faults(names)), Denied)

    async def rotate_keys(self) -> State:
        """Seal every secret under a new key, and that key under the first TOOLWAY_SECRET_KEY."""

        async def edit(draft: Draft) -> None:
            draft.keys = rotated(draft.base.keys)
            # An identity's secrets are hashes.
            sealed = [kind for kind in KINDS if kind != "identities"]
            draft.reads = lambda table, name, record: table in sealed
            ring = State(keys=draft.keys).ring
            for kind in sealed:
                for name, resource in draft.base.tables[kind].items():
                    if secret_fields.secrets_in(resource):
                        draft.records[kind, name] = plain = secret_fields.opened(resource, draft.base.ring)
                        secret_fields.seal(plain, ring)

        return (await self._config.change(edit))[1]

    async def _mount(
        self,
        backends: list[tuple[Backend, dict[str, bytes]]],
        documents: Mapping[str, bytes],
        outcome: Outcome,
        memo: Memo,
    ) -> None:
        draft, faults = outcome.draft, []
        turns = anyio.Semaphore(MAX_PARALLEL_MOUNTS)

        async def mount(backend: Backend, files: dict[str, bytes]) -> None:
            name, key = backend.name, ("backends", backend.name)
            try:
                async with turns:
                    mounted = await self._mounts.apply(draft, backend, files, memo, documents.get(name, b""))
            except UserError as error:
                if name in outcome.unfetchable:
                    outcome.warnings.append(f"backends/{name}: not checked without its secrets: {error}")
                else:
                    faults.append((key, str(error)))
                return
            outcome.warnings += (f"backends/{name}: skipped {reason}" for reason in mounted.skipped)
            if key not in draft.records and mounted.source != draft.base.mount(name).source:
                outcome.unchanged.remove(key)
                outcome.updated.append(key)
                draft.records[key] = _stamped(secret_fields.copy_of(backend), backend)

        async with anyio.create_task_group() as tasks:
            for backend, files in backends:
                tasks.start_soon(mount, backend, files)
        _refuse(sorted(faults))
        outcome.warnings.sort(key=lambda warning: warning.partition(":")[0])


def _stage(write: Write, outcome: Outcome) -> list[tuple[Backend, dict[str, bytes]]]:
    """Check and seal each resource, and draft those that differ. Gives the backends, with their files."""
    draft, author, faults, refusals, backends = outcome.draft, write.author, [], [], []
    own = write.own_sources(draft.base)
    for kind, given in write.resources:
        key = kind, given.name
        stored = draft.base.tables[kind].get(given.name)
        resource = secret_fields.copy_of(given)
        try:
            validation.check_name(kind, resource.name)
            by_path = kind == "backends" and not author.is_owner
            kept = (
                [] if write.back_to else secret_fields.fill_in(resource, stored, draft.base, by_path=by_path)
            )
            if not write.dry_run and (missing := secret_fields.stand_ins(resource)):
                raise UserError(f"{next(iter(missing))}: only a dry run may leave a secret out.")
            validation.check(resource)
            # An API key can be tried at the gateway anyway.
            if not (write.back_to or kind == "identities" or is_within(author.editable, *key)):
                _drop_guesses(resource, stored, kept, outcome)
            _assume_stored_secrets(resource, stored, outcome)
        except UserError as error:
            faults.append((key, str(error)))
            continue
        files = {}
        if kind == "backends":
            files = dict(resource.files)
            resource.ClearField("files")
            # Clearing a field frees nothing, and this copy is kept.
            resource = secret_fields.copy_of(resource)
        secret_fields.seal(resource, draft.base.ring, stored)
        resource.DiscardUnknownFields()
        resource.metadata.Clear()
        if stored:
            resource.etag = stored.etag
            resource.metadata.CopyFrom(stored.metadata)
        if write.back_to:
            resource.metadata.source = given.metadata.source
            resource.metadata.delegated |= given.metadata.delegated
        elif kind == "identities" and _stays_suspended(resource, stored):
            outcome.warnings.append(f"{kind}/{given.name}: it stays suspended until `suspended` is false")
        refusal = author.why_not(draft.base, kind, stored, resource, kept)
        if refusal and not (resource == stored and write.source in (None, "", stored.metadata.source)):
            refusals.append((key, refusal))
            continue
        if kept and kind == "backends":
            outcome.with_secrets.add(resource.name)
        if stored and (owner := _other_owner(write, own, resource, stored)):
            if not write.take_over:
                faults.append(
                    (key, f"it belongs to {owner}. Give it another name, or apply with --take-over.")
                )
                continue
            if write.source:
                outcome.warnings.append(f"{kind}/{given.name}: taken over from {owner}")
        if write.source:
            resource.metadata.source = write.source
        if resource == stored:
            outcome.unchanged.append(key)
        else:
            (outcome.updated if stored else outcome.created).append(key)
            # An owner who changes another field of a backend has not vouched for its addresses.
            is_inherited = resource.metadata.delegated and bool(kind == "backends" or write.back_to)
            resource.metadata.delegated = author.is_limited or is_inherited
            draft.records[key] = _stamped(resource, stored)
        if kind == "backends":
            backends.append((resource, files))
    _refuse(refusals, Denied)
    _refuse(faults)
    return backends


def _stays_suspended(identity: Any, stored: Any) -> bool:
    """A write that says nothing of a suspension does not end it. Only `true` is ever stored."""
    stays = bool(stored and stored.suspended and not identity.HasField("suspended"))
    if stays:
        identity.suspended = True
    elif not identity.suspended:
        identity.ClearField("suspended")
    return stays


def _drop_guesses(resource: Any, stored: Any, kept: Collection[str], outcome: Outcome) -> None:
    """A planner's dry run would otherwise tell whether a given value is the stored secret."""
    held = secret_fields.secrets_in(stored)
    for path, secret in secret_fields.secrets_in(resource).items():
        if path in held and path not in kept and not is_stand_in(secret.value):
            secret.value = stand_in()
            if _NOT_COMPARED not in outcome.warnings:
                outcome.warnings.append(_NOT_COMPARED)


def _assume_stored_secrets(resource: Any, stored: Any, outcome: Outcome) -> None:
    """A dry run takes a secret that it lacks to be the stored one, unless that would go to a new host."""
    missing = secret_fields.stand_ins(resource)
    held = secret_fields.secrets_in(stored) if missing else {}
    for path, secret in missing.items():
        is_moved = (
            path in held and origins.is_for_document(path) and origins.is_redirected(path, stored, resource)
        )
        if path in held and not is_moved:
            secret_fields.take_over(secret, held[path], resource, outcome.draft.base.ring)
        elif path.startswith(("openapi_credential.", "tls.")) and validation.has_document_url(resource):
            outcome.unfetchable.add(resource.name)


def _other_owner(write: Write, own: set[str], resource: Any, stored: Any) -> str:
    """Whose resource an apply would take or overwrite. Empty if it is free to do so."""
    owner: str = stored.metadata.source
    if write.source is None or owner in own or owner == DEFAULT_IDENTITY_SOURCE:
        return ""
    if not write.source:
        return "" if resource == stored else owner
    # A file adopts the backends of `toolway add`, and whatever else it describes just as it is.
    if not owner and not isinstance(resource, Backend) and resource != stored:
        return "an admin who made it through the API"
    return owner


def _stamped(resource: Any, stored: Any) -> Any:
    now = time.time_ns()
    resource.etag = secrets.token_hex(8)
    resource.metadata.update_time.FromNanoseconds(now)
    if stored is None:
        resource.metadata.create_time.FromNanoseconds(now)
    return resource


async def _check_names(draft: Draft, inspector: Inspector, scope: Scope) -> None:
    """Only a name that the change adds counts, so that the removal of a tool or a group blocks no apply."""
    written = {key: new for key, new in draft.records.items() if new is not None and key[0] in KINDS}
    if not written:
        return
    toolsets = []
    for (kind, name), new in written.items():
        if isinstance(new, Toolset) and not new.in_advance:
            before = getattr(draft.base.tables[kind].get(name), "exclude", ())
            if patterns := [text for text in new.exclude if text not in before]:
                toolsets.append(Toolset(name=name, tools=new.tools, exclude=patterns))
    after, _ = await asyncio.to_thread(draft.onto, draft.base)
    # Loading the catalogs takes a while, which a change to an identity should not have to wait for.
    needs_tools = any(kind != "identities" for kind, _ in written)
    whole = await inspector.snapshot(after) if needs_tools else after.snapshot()
    seen = views.snapshot(whole, scope, deciding=False)
    idle = await asyncio.to_thread(list, policy.idle_exclusions(seen, toolsets)) if toolsets else []
    faults = [(("toolsets", name), f"exclude: {text!r} matches no tool.") for name, text in idle]
    for miss in await asyncio.to_thread(list, near_misses.misspelt(draft.base.snapshot(), seen)):
        kind, _, name = miss.title.partition("/")
        faults.append(((kind, name), str(miss)))
    _refuse(faults)


def _check_together(state: State, draft: Draft, author: Author) -> None:
    # Comparing every API key takes a while, which a revocation should not have to wait for.
    has_new_keys = any(kind == "identities" and record for (kind, _), record in draft.records.items())
    policy.check_config(state.snapshot() if has_new_keys else state.snapshot(identities={}))
    _refuse(list(slips.unknown_subjects(draft, state, hints=author.scope.is_everything)))


def _refuse(faults: list[tuple[Key, str]], error: type[UserError] = UserError) -> None:
    if faults := [fault for fault in faults if fault[1]]:
        lines = [f"{kind}/{name[:100]}: {fault}" for (kind, name), fault in faults[:MAX_FAULTS_SHOWN]]
        if len(faults) > 1:
            lines = [line[:MAX_FAULT_CHARACTERS] for line in lines]
        if len(faults) > MAX_FAULTS_SHOWN:
            lines.append(f"and {len(faults) - MAX_FAULTS_SHOWN} more faults")
        raise error("\n".join(lines))
