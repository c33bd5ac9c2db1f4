"""Admins' roles and scopes: who holds which role, and over which names."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from toolway.identity import Caller
from toolway.policy.patterns import KINDS
from toolway.v1.access_pb2 import AdminRole

# Each role may do all that those before it may.
VIEWER, PLANNER, EDITOR, OWNER = ADMIN_ROLES = "viewer", "planner", "editor", "owner"

# A pattern's backend: a whole name before `__`, or the start of a name before `*`.
_BACKEND = re.compile(rf"(?:(?:{'|'.join(KINDS)}):)?([a-z0-9-]*)(__|\*)")


@dataclass(frozen=True, slots=True)
class Scope:
    """Names of resources. Each entry is a whole name, or the start of names followed by `*`."""

    entries: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return ", ".join(sorted(self.entries))

    def __contains__(self, name: str) -> bool:
        return name in self.entries or self._has_all_that_start(name)

    @property
    def is_everything(self) -> bool:
        return "*" in self.entries

    def covers(self, pattern: str) -> bool:
        """Whether a tool's name, or a pattern of tools, can only ever match backends in the scope."""
        if not (found := _BACKEND.match(pattern)):
            return self.is_everything
        return found[1] in self if found[2] == "__" else self._has_all_that_start(found[1])

    def _has_all_that_start(self, start: str) -> bool:
        return any(entry.endswith("*") and start.startswith(entry[:-1]) for entry in self.entries)


EVERYTHING = Scope(frozenset("*"))


@dataclass(frozen=True, slots=True)
class Roles:
    """What one admin holds. The scope of a role includes those of the roles above it."""

    scopes: Mapping[str, Scope] = field(default_factory=dict)

    @classmethod
    def of(cls, held: Iterable[tuple[str, Iterable[str]]]) -> "Roles":
        """Takes pairs of a role and the entries of its scope."""
        scopes: dict[str, Scope] = {}
        for role, entries in held:
            for implied in ADMIN_ROLES[: ADMIN_ROLES.index(role) + 1]:
                scopes[implied] = Scope(scopes.get(implied, Scope()).entries.union(entries))
        return cls(scopes)

    @classmethod
    def given(cls, caller: Caller, admins: Iterable[AdminRole]) -> "Roles":
        subjects = set(caller.subjects())
        named = (admin for admin in admins if not subjects.isdisjoint(admin.subjects))
        return cls.of((admin.role or VIEWER, admin.scope or "*") for admin in named)

    @property
    def highest(self) -> str:
        """Empty for someone who is no admin."""
        return next((role for role in reversed(ADMIN_ROLES) if role in self.scopes), "")

    def scope(self, role: str) -> Scope:
        """The names over which the admin holds at least this role. It may hold none."""
        return self.scopes.get(role, Scope())
