"""Turns a bearer token into a caller, under one version of the config."""

import asyncio
import importlib
import time
from collections.abc import Callable, Container
from functools import cached_property
from typing import TYPE_CHECKING

from toolway.caching import remember
from toolway.cluster.restrictions import resources, restricts_group
from toolway.cluster.snapshot import Snapshot
from toolway.identity.caller import ANONYMOUS, Caller, Unauthenticated
from toolway.identity.keys import caller_of, hash_key, keys_of
from toolway.identity.sign_ins import ADMIN_AUDIENCE, BROWSER_AUDIENCE, TOKEN_PREFIX
from toolway.oauth.http import base_url

if TYPE_CHECKING:
    from toolway.identity.issuers import Verifier

# Bounds the memory of remembered tokens. One that was dropped is verified again.
MAX_TOKENS = 50_000
# JWTs with hundreds of groups reach 8 KiB. A longer token is refused before it is parsed.
MAX_TOKEN_CHARACTERS = 32 * 1024
# A remembered JWT is verified again this often, in case its issuer withdrew the key.
REVERIFY_SECONDS = 60


class Authenticator:
    """`audience` is the gateway's public URL, or ADMIN_AUDIENCE, which admits no issuer's own JWTs.

    With `previous`, only what changed is built again.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        audience: str | None = None,
        previous: "Authenticator | None" = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._snapshot, self._audience, self._clock = snapshot, audience, clock
        before = previous._snapshot if previous else Snapshot()
        # A key's hash -> the identities that hold it. More than one admits nobody.
        self._holders: dict[bytes, tuple[str, ...]] = previous._holders if previous else {}
        # A token -> its caller, and until when that needs no second look.
        self._known: dict[str, tuple[Caller, float]] = {}
        # The same from earlier versions, kept so that an unchanged caller stays the same object.
        self._earlier: dict[str, Caller] = previous._earlier if previous else {}
        self._verifiers: dict[str, Verifier] = {}
        # The ids of the sign-ins that have ended. Whoever follows them sets this.
        self.ended: Container[str] = ()
        self._has_own_tokens = False
        self._open: bool | None = None
        if snapshot.identities is not before.identities:
            self._index(before)
        if previous and previous._audience == audience:
            kept = previous._verifiers.items()
            self._verifiers = {name: v for name, v in kept if snapshot.issuers.get(name) == v.issuer}
            if snapshot.identities is before.identities and snapshot.issuers is before.issuers:
                self._known = previous._known

    def _index(self, before: Snapshot) -> None:
        old, new = before.identities, self._snapshot.identities
        holders = self._holders = self._holders.copy()
        changed = [name for name, identity in new.items() if old.get(name) is not identity]
        for name in (*changed, *(old.keys() - new.keys())):
            for digest, _ in keys_of(old[name]) if name in old else ():
                if others := tuple(other for other in holders.pop(digest, ()) if other != name):
                    holders[digest] = others
        for name in changed:
            for digest in dict(keys_of(new[name])):
                holders[digest] = (*holders.get(digest, ()), name)

    async def authenticate(self, token: str | None) -> Caller:
        """A repeated token gives the same object. Waits only for an issuer's keys."""
        if token is None:
            if self._open is None:
                policies = self._snapshot.policies.values()
                self._open = any(policy.allow and "anonymous" in policy.subjects for policy in policies)
            if self._open:
                return ANONYMOUS
            raise Unauthenticated("Send an API key or access token as Authorization: Bearer.")
        known = self._known.get(token)
        if known is not None and self._clock() < known[1] and known[0].sign_in not in self.ended:
            return known[0]
        if len(token) > MAX_TOKEN_CHARACTERS:
            raise Unauthenticated(f"The token is longer than {MAX_TOKEN_CHARACTERS} characters.")
        caller = self._admitted(self._by_key(token) or await self._by_jwt(token))
        earlier = self._earlier.get(token)
        if earlier is not None and _facts(earlier) == _facts(caller):
            caller = earlier
        remember(self._earlier, token, caller, MAX_TOKENS)
        until = min(caller.expires, self._clock() + REVERIFY_SECONDS) if caller.issuer else caller.expires
        # The next version may take over what is known, and may have a rule on groups.
        if not caller.groups_fault:
            remember(self._known, token, (caller, until), MAX_TOKENS)
        return caller

    async def signed_in(self, token: str, audience: str) -> Caller:
        """The bearer of one of the gateway's own tokens, which is for another audience than the usual one."""
        return self._admitted(await self._by_own_token(token, audience))

    def _admitted(self, caller: Caller) -> Caller:
        if caller.groups_fault and (rule := self._group_rule):
            raise Unauthenticated(
                f"The token does not tell its bearer's groups, on which {rule} depends: "
                f"{caller.groups_fault}. An admin can have the issuer send only the assigned groups, "
                "or set `groups_claim`."
            )
        if self._clock() >= caller.expires:
            raise Unauthenticated(f"The {'token' if caller.issuer else 'API key'} has expired.")
        if caller.sign_in in self.ended:
            raise Unauthenticated("The sign-in has ended. Sign in again.")
        return caller

    @cached_property
    def _group_rule(self) -> str:
        """An owner's rule that would hold a caller back less if one of their groups were unknown, or nothing.

        An editor's rule must not shut anyone out of the whole gateway, so the policies see to it.
        """
        owners = ((name, rule) for name, rule in resources(self._snapshot) if not rule.metadata.delegated)
        return next((name for name, rule in owners if restricts_group(rule)), "")

    def after_expiry(self, caller: Caller) -> Caller | None:
        """Who an expired token's bearer is now. None once their identity or issuer admits them no more."""
        if (caller.groups_fault and self._group_rule) or caller.sign_in in self.ended:
            return None
        if caller.issuer:
            return caller if caller.issuer in self._snapshot.issuers else None
        identity = self._snapshot.identities.get(caller.name)
        return caller_of(identity) if identity and not identity.suspended else None

    def _by_key(self, token: str) -> Caller | None:
        digest = hash_key(token)
        holders = self._holders.get(digest, ())
        if len(holders) != 1:
            return None
        identity = self._snapshot.identities[holders[0]]
        if identity.suspended:
            raise Unauthenticated("The API key's identity is suspended.")
        return caller_of(identity, token, dict(keys_of(identity))[digest])

    async def _by_jwt(self, token: str) -> Caller:
        if not token:
            raise Unauthenticated("The Authorization header takes the word Bearer, a space, and the key.")
        if self._snapshot.issuers and token.startswith(TOKEN_PREFIX):
            return await self._by_own_token(token, self._audience and base_url(self._audience))
        if self._audience == ADMIN_AUDIENCE or not self._snapshot.issuers or token.count(".") != 2:
            raise Unauthenticated("The token is not valid.")
        if not self._verifiers:
            await asyncio.to_thread(importlib.import_module, "toolway.identity.issuers")
        from toolway.identity.issuers import Verifier, verify

        for name, issuer in self._snapshot.issuers.items():
            if name not in self._verifiers:
                self._verifiers[name] = Verifier(issuer, self._audience, self._clock)
        return await verify(token, self._verifiers.values())

    async def _by_own_token(self, token: str, audience: str | None) -> Caller:
        """Without an `audience`, any MCP client's token will do."""
        if not self._has_own_tokens:
            await asyncio.to_thread(importlib.import_module, "toolway.identity.gateway_tokens")
            self._has_own_tokens = True
        from toolway.identity.gateway_tokens import verify

        caller = verify(token, self._snapshot.issuers)
        given_for = caller.claims["aud"]
        if given_for == audience or not (audience or given_for in (ADMIN_AUDIENCE, BROWSER_AUDIENCE)):
            return caller
        if audience == ADMIN_AUDIENCE:
            raise Unauthenticated(
                "The token was given to an MCP client, and has no role. Run `toolway login`."
            )
        raise Unauthenticated("The token's audience is not this gateway.")


def _facts(caller: Caller) -> tuple[object, ...]:
    return caller.subject, caller.groups, caller.scopes, caller.claims, caller.expires
