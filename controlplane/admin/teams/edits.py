"""Holds one write to what its author may do.

The checks run in three rounds. Names come first, so that no later error tells of a resource outside the
scope. Each resource is then checked before any document is fetched, because a fetch sends secrets. What the
backends' new catalogs would do comes last.
"""

import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from controlplane.admin.teams import allowed, origins
from controlplane.admin.teams.wider_rules import WiderRules
from controlplane.api.auth import RpcCall
from controlplane.api.roles import EDITOR, EVERYTHING, OWNER, PLANNER, Scope
from controlplane.errors import Denied
from controlplane.state.version import Draft, State
from toolway.cluster.expiries import expiry
from toolway.net.addresses import is_link_local
from toolway.oauth.per_user import STORED_KINDS, kind_of
from toolway.v1.backend_pb2 import Backend

Key = tuple[str, str]
Fault = tuple[Key, str]

_MOVED = "a stored secret would go to a new address, or get a new use. Give its value, or ask an owner."


@dataclass(frozen=True)
class Author:
    subject: str
    scope: Scope = EVERYTHING
    is_owner: bool = True
    # The author may write only what `allowed` lists.
    is_limited: bool = False
    # What the author may change for real. In a dry run, `scope` may hold more.
    editable: Scope = EVERYTHING

    @classmethod
    def of(cls, call: RpcCall, dry_run: bool) -> "Author":
        """A planner without a scope may try out a whole config, as an owner's pull request needs."""
        scope = call.roles.scope(PLANNER if dry_run else EDITOR)
        if not scope.entries:
            raise Denied(f"{call.subject} is a {call.role}, and may make only dry runs.")
        is_owner = call.role == OWNER
        is_limited = not (is_owner or (dry_run and scope.is_everything))
        return cls(call.subject, scope, is_owner, is_limited, call.roles.scope(EDITOR))

    def name_faults(self, keys: Iterable[Key]) -> list[Fault]:
        found = ((key, allowed.why_not_named(self.scope, *key)) for key in keys if self.is_limited)
        return [fault for fault in found if fault[1]]

    def why_not(self, state: State, kind: str, old: Any, new: Any, kept: Collection[str] = ()) -> str:
        """Why the author may not replace `old` by `new`, or nothing. Either may be None.

        `kept` has the paths of the stored secrets that `new` keeps, without the author having given them.
        """
        if self.is_limited:
            if old is not None and (reason := allowed.why_not(self.scope, kind, old)):
                return f"an owner set it up, and only an owner may change it. As it stands, {reason}"
            if new is not None and (reason := allowed.why_not(self.scope, kind, new)):
                return reason
            if kind == "policies" and _opens(new) and not any(map(_opens, state.tables[kind].values())):
                return "only an owner may let the first `anonymous` callers into the gateway."
        if not self.is_owner and isinstance(new, Backend) and old is not None:
            for path in kept:
                is_sent = self.is_limited or origins.is_for_document(path)
                if is_sent and origins.is_redirected(path, old, new):
                    return f"{path}: {_MOVED}"
        return ""


def _opens(policy: Any) -> bool:
    """With such a policy, the gateway no longer asks a client without a token to sign in."""
    is_for_anyone = bool(policy and policy.allow and "anonymous" in policy.subjects)
    return is_for_anyone and expiry(policy.expires) > time.time()


@dataclass
class BackendChecks:
    """The last round, for a draft whose backends have their new catalogs."""

    draft: Draft
    scope: Scope
    # The backends that keep a stored secret, and those for which users' own credentials are stored.
    with_secrets: Collection[str] = ()
    with_users: Collection[str] = ()

    def faults(self, names: Iterable[str]) -> Iterator[Fault]:
        for name in names:
            if reason := self._why_not(name):
                yield ("backends", name), reason

    def _why_not(self, name: str) -> str:
        base = self.draft.base
        old = base.backends.get(name)
        new: Any = self.draft.records.get(("backends", name), old)
        before, after = origins.stored_catalog(base, name), origins.drafted_catalog(self.draft, name)
        had, has = origins.called(old, before), origins.called(new, after)
        if had - has and self._rules.single_out(name, before):
            return "a wider rule names this backend, so only an owner may delete it or move it."
        if new is None:
            return self._rules.why_freed(None, Backend(name=name), before, b"")
        if has - had and name in self.with_secrets:
            return _MOVED
        if name in self.with_users and kind_of(new) in STORED_KINDS and (has - had or _moves_users(old, new)):
            return "users' stored credentials would go to a new address. Ask an owner."
        if reason := self._why_not_there(name, has - had, has if self._is_rerouted(old, new) else set()):
            return reason
        return self._rules.why_freed(old, new, before, after)

    def _is_rerouted(self, old: Backend | None, new: Backend) -> bool:
        """Whether calls could go to other paths. A server that an owner shares out tells teams by them."""
        source = getattr(self.draft.records.get(("mounts", new.name)), "source", None)
        has_new_document = new.openapi and source not in (None, self.draft.base.mount(new.name).source)
        routing = ("urls", "openapi", "overlays", "server_variables", "include", "exclude")
        return bool(has_new_document) or any(getattr(old, f, None) != getattr(new, f) for f in routing)

    def _why_not_there(self, name: str, added: set[str], reached: set[str]) -> str:
        fresh, wanted = origins.servers(added), origins.servers(added | reached)
        if any(is_link_local(host) for host, _ in fresh):
            return "only an owner may name a link-local address, where clouds hand out credentials."
        for other, theirs in self._servers.items() if wanted else ():
            if other not in self.scope and wanted & theirs:
                return "a backend outside your scope uses the same server. Ask an owner."
            catalog = origins.stored_catalog(self.draft.base, other)
            if other != name and fresh & theirs and self._rules.single_out(other, catalog):
                return f"{other} uses the same server, and a wider rule names it. Ask an owner."
        return ""

    @cached_property
    def _servers(self) -> dict[str, set[tuple[str, int | None]]]:
        base = self.draft.base
        return {
            name: origins.servers(origins.called(backend, origins.stored_catalog(base, name)))
            for name, backend in base.backends.items()
        }

    @cached_property
    def _rules(self) -> WiderRules:
        return WiderRules(self.draft.base, self.scope)


def _moves_users(old: Backend | None, new: Backend) -> bool:
    if old is None or kind_of(old) != kind_of(new):
        return True
    return origins.token_urls(old.credential) != origins.token_urls(new.credential)
