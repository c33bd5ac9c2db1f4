"""An authenticated caller."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


class Unauthenticated(Exception):
    """The token admits nobody. The message is for the caller, and holds no part of the token."""


class IssuerUnavailable(Unauthenticated):
    """The token may be good, but its issuer's keys cannot be fetched. Signing in again would not help."""


@dataclass(frozen=True, slots=True, eq=False)
class Caller:
    """One token's bearer. It hashes by identity, so it is a cheap key; `subject` is what outlasts a token."""

    # "identity:NAME", "jwt:ISSUER/SUB" or "anonymous"
    subject: str
    groups: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()
    claims: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # The API key or JWT itself.
    token: str | None = field(default=None, repr=False)
    # Seconds since the epoch.
    expires: float = math.inf
    # Why `groups` may lack some of the caller's groups. Empty if it is whole.
    groups_fault: str = ""
    # The id of the sign-in, if the token is one that the gateway itself gave.
    sign_in: str = ""

    @property
    def issuer(self) -> str:
        """The name of the issuer, for a caller with a JWT."""
        return self.subject[4:].partition("/")[0] if self.subject.startswith("jwt:") else ""

    @property
    def name(self) -> str:
        """The identity's name, or the JWT's subject."""
        return self.subject.partition("/" if self.issuer else ":")[2]

    def subjects(self) -> Iterator[str]:
        """Each way in which a policy, toolset or limit can name this caller."""
        yield self.subject
        if self.subject != "anonymous":
            yield "authenticated"
        if issuer := self.issuer:
            yield f"jwt:{issuer}/*"
        yield from (f"group:{group}" for group in self.groups)
        yield from (f"scope:{scope}" for scope in self.scopes)


ANONYMOUS = Caller("anonymous")
