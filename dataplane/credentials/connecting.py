"""How a user connects an account.

1. A call gives the user a sealed link that names their subject and the backend.
2. In a browser they sign in at the backend's authorization server, or type their secret.
3. The credential is stored as pending, and the browser shows a code.
4. The same subject passes that code to `<backend>__connect`, and only then is the credential used.

A browser cannot say which caller it belongs to, so steps 3 and 4 tie the two together. Whoever is sent
another's link gets a code that the sender never sees. Any worker can serve any step.
"""

import base64
import contextlib
import hashlib
import hmac
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from dataplane.credentials import pages
from dataplane.credentials.accounts import Accounts, renewed
from dataplane.credentials.base import NeedsConnection
from dataplane.credentials.grants import Grants, Outdated
from dataplane.credentials.pages import Response
from dataplane.credentials.tokens import server_failure
from dataplane.errors import BackendError, Refused
from toolway.errors import UserError
from toolway.identity import Caller
from toolway.oauth.client import Client, Declined, base64url
from toolway.oauth.http import Unreachable
from toolway.oauth.per_user import CONNECT_SECONDS, Grant, clean_secret
from toolway.secrets.sealing import BadSeal, KeyRing

LINKS, CALLBACKS = "/connect/", "/oauth/callback/"
# Without letters that are easily misread. Twelve of them are 59 bits, too many to guess in ten minutes.
_CODE_LETTERS = "23456789ABCDEFGHJKMNPQRSTVWXYZ"
_CODE_GROUPS, _GROUP_LETTERS = 3, 4
_EXPIRED = "This link has expired or is not valid. Ask your assistant for a new one."


class _Ticket(msgspec.Struct, array_like=True, omit_defaults=True):
    """A link, and with a verifier the OAuth `state`."""

    backend: str
    subject: str
    expires: int
    verifier: str = ""
    # Only one that the gateway registered by itself.
    client: Client = ("", "")


def _hash_of(code: str) -> bytes:
    return hashlib.sha256(re.sub("[^0-9A-Z]", "", code.upper()).encode()).digest()


class Connecting:
    def __init__(
        self,
        base_url: str,
        grants: Grants,
        accounts: Callable[[str], Accounts | None],
        clock: Callable[[], float],
    ) -> None:
        self.ring = KeyRing([])
        self._base_url, self._grants, self._accounts, self._clock = base_url, grants, accounts, clock

    def invite(self, backend: str, subject: str, tool: str) -> NeedsConnection:
        url = self._link(backend, subject)
        return NeedsConnection(
            f"The user must connect their {backend} account first. Ask them to open this link, which works "
            f"for {CONNECT_SECONDS // 60} minutes:\n{url}\nThere they will be given a code. Call {tool} "
            "with it as `code`, then try again.",
            url,
        )

    async def run_tool(
        self, accounts: Accounts, caller: Caller, arguments: Mapping[str, Any]
    ) -> tuple[bool, str]:
        """Whether the caller is connected now, and what to tell them."""
        name, key = accounts.name, accounts.key_of(caller)
        if arguments.get("disconnect") is True:
            old = await self._grants.replace(key, None)
            if old and accounts.server and accounts.fits(old):
                await accounts.server.revoke(
                    old.refresh_token or old.token, (old.client_id, old.client_secret)
                )
            return False, f"The user's {name} account is disconnected."
        if code := arguments.get("code"):
            pending = await self._grants.get(key, pending=True)
            grant = pending.grant
            if not grant or not hmac.compare_digest(grant.code, _hash_of(str(code))):
                raise Refused(
                    "That code is wrong, used or expired. Call this without arguments for a new link."
                )
            await self._grants.replace(key, msgspec.structs.replace(grant, code=b""))
            with contextlib.suppress(Outdated):
                await self._grants.put(key, None, pending.revision, pending=True)
            return True, f"The user's {name} account is connected."
        try:
            await accounts.authorization(caller)
        except NeedsConnection as invitation:
            return False, str(invitation)
        return True, (
            f"The user's {name} account is connected. To use another, they can open this link and give you "
            f"the code that they get there:\n{self._link(name, caller.subject)}"
        )

    async def serve(self, method: str, path: str, query: str, body: bytes) -> Response:
        is_link = path.startswith(LINKS)
        answer = dict(parse_qsl(query))
        sealed = path.removeprefix(LINKS) if is_link else answer.get("state", "")
        # A state opens only at its own backend's callback, so one server cannot answer for another.
        ticket = self._open(sealed, LINKS if is_link else path)
        accounts = ticket and self._accounts(ticket.backend)
        if not ticket or not accounts:
            return pages.failure(400, _EXPIRED)
        if method != "GET" and (method != "POST" or accounts.server):
            return pages.failure(405, "Open this link in a browser.")
        try:
            if accounts.server is None:
                return await self._take_secret(accounts, ticket, body if method == "POST" else None)
            return await (
                self._start(accounts, ticket) if is_link else self._finish(accounts, ticket, answer)
            )
        except Declined as error:
            return pages.failure(400, f"The sign-in for {accounts.name} ended with {error}.")
        except Unreachable as error:
            return pages.failure(502, str(server_failure(accounts.name, error)))
        except BackendError as error:
            return pages.failure(503, str(error))

    async def _take_secret(self, accounts: Accounts, ticket: _Ticket, form: bytes | None) -> Response:
        config = accounts.backend.credential.user_secret
        if form is None:
            return pages.ask_for_secret(ticket.backend, ticket.subject, config.instructions)
        try:
            secret = clean_secret(dict(parse_qsl(form.decode(errors="replace"))).get("secret", ""), config)
        except UserError as error:
            return pages.ask_for_secret(ticket.backend, ticket.subject, config.instructions, str(error))
        return await self._hold(ticket, accounts.new_grant(secret))

    async def _start(self, accounts: Accounts, link: _Ticket) -> Response:
        assert accounts.server
        path = CALLBACKS + link.backend
        client = await accounts.server.client(self._base_url + path)
        ticket = _Ticket(link.backend, link.subject, self._deadline(), secrets.token_urlsafe(32))
        if not accounts.server.config.client_id:
            ticket.client = client
        state = self._seal(ticket, path)
        url = await accounts.server.authorization_url(
            client[0], self._base_url + path, state, ticket.verifier
        )
        return pages.sign_in(link.backend, link.subject, url)

    async def _finish(self, accounts: Accounts, ticket: _Ticket, answer: Mapping[str, str]) -> Response:
        assert accounts.server
        now, redirect = self._clock(), self._base_url + CALLBACKS + ticket.backend
        tokens = await accounts.server.redeem(answer, ticket.client, redirect, ticket.verifier)
        grant = renewed(accounts.new_grant(), tokens, now)
        grant.client_id, grant.client_secret = ticket.client
        return await self._hold(ticket, grant)

    async def _hold(self, ticket: _Ticket, grant: Grant) -> Response:
        code = "-".join(
            "".join(secrets.choice(_CODE_LETTERS) for _ in range(_GROUP_LETTERS)) for _ in range(_CODE_GROUPS)
        )
        grant.code = _hash_of(code)
        await self._grants.replace((ticket.backend, ticket.subject), grant, pending=True)
        return pages.confirm(ticket.backend, ticket.subject, code)

    def _deadline(self) -> int:
        return int(self._clock()) + CONNECT_SECONDS

    def _link(self, backend: str, subject: str) -> str:
        return self._base_url + LINKS + self._seal(_Ticket(backend, subject, self._deadline()), LINKS)

    def _seal(self, ticket: _Ticket, purpose: str) -> str:
        return base64url(self.ring.seal(msgspec.msgpack.encode(ticket), purpose.encode()))

    def _open(self, text: str, purpose: str) -> _Ticket | None:
        try:
            data = self.ring.open(base64.urlsafe_b64decode(text + "=="), purpose.encode())
        except (BadSeal, ValueError):
            return None
        ticket = msgspec.msgpack.decode(data, type=_Ticket)
        return ticket if self._clock() < ticket.expires else None
