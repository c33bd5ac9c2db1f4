"""A link's way through a browser: to the authorization server and back, or to the form for a secret."""

import contextlib
import logging
import secrets
from collections.abc import Callable, Mapping
from urllib.parse import parse_qsl

from dataplane.credentials.accounts import Accounts, renewed
from dataplane.credentials.connect import pages
from dataplane.credentials.connect.handover import HandedIn, Handover, LinkUsed
from dataplane.credentials.connect.links import (
    ACCOUNTS,
    CLIENT_DOCUMENTS,
    LINKS,
    Link,
    Links,
    State,
)
from dataplane.credentials.tokens import cause_of
from dataplane.errors import BackendError
from dataplane.http.asgi import Request
from dataplane.http.pages import Page, PageError, page, public_json
from dataplane.http.sign_in.browsers import Browsers, Visit
from toolway.errors import UserError
from toolway.oauth.client import Client, Declined, client_metadata
from toolway.oauth.discovery import ServerFinder
from toolway.oauth.http import Unreachable, Unusable
from toolway.oauth.per_user import CALLBACKS, clean_secret

log = logging.getLogger(__name__)

# Keeps what a server calls an account short enough for a page and for a tool's result.
MAX_ACCOUNT_CHARACTERS = 100
_NEW_LINK = "Ask your assistant for a new one."


class ConnectPages:
    def __init__(
        self, links: Links, handover: Handover, accounts: Callable[[str], Accounts | None], browsers: Browsers
    ) -> None:
        self._links, self._handover, self._accounts, self._browsers = links, handover, accounts, browsers

    async def serve(self, request: Request) -> Page | None:
        path, state = request.path, None
        answer = dict(parse_qsl(request.query.decode("latin-1")))
        if path.startswith(CLIENT_DOCUMENTS):
            return self._client_document(path.removeprefix(CLIENT_DOCUMENTS))
        if path.startswith(LINKS):
            link = self._links.open(path.removeprefix(LINKS), LINKS, Link)
        elif path.startswith(CALLBACKS):
            state = self._links.open(answer.get("state", ""), path, State)
            link = state.link if state else None
        else:
            return None
        accounts = self._accounts(link.backend) if link else None
        if not (link and accounts) or (state and not accounts.servers):
            return pages.failure(
                400, f"This link has expired or is not valid. {_NEW_LINK}", title="Link expired"
            )
        if request.method != "GET" and (request.method != "POST" or accounts.servers):
            return pages.failure(405, "Open this link in a browser.")
        visit = await self._owner(request, link) if link.by_sign_in else None
        try:
            if accounts.servers is None:
                return await self._take_secret(accounts, link, request, visit)
            if state is None:
                return await self._start(accounts.servers, link, visit)
            return await self._finish(accounts, accounts.servers, state, answer)
        except LinkUsed:
            text = f"This link was already used, and works only once. {_NEW_LINK}"
            return pages.failure(410, text, title="Link already used")
        except (Declined, Unreachable, BackendError) as error:
            return self._failure(link, error, answer)

    def _client_document(self, backend: str) -> Page | None:
        """The client ID metadata document, whose URL is the client's id."""
        if not ((accounts := self._accounts(backend)) and accounts.servers):
            return None
        base = self._links.base_url
        described = client_metadata(base + CALLBACKS + backend)
        return public_json(200, {"client_id": base + CLIENT_DOCUMENTS + backend} | described)

    async def _owner(self, request: Request, link: Link) -> Visit:
        visit = await self._browsers.signed_in(request)
        if visit.user.subject != link.subject:
            text = (
                f"This link was made for another user, and you are signed in as {pages.name_of(visit.user)}. "
                "Nothing has changed."
            )
            yours = pages.button("See your own accounts", self._links.base_url + ACCOUNTS)
            raise PageError(pages.failure(403, text, action=yours))
        return visit

    async def _take_secret(
        self, accounts: Accounts, link: Link, request: Request, visit: Visit | None
    ) -> Page:
        config, problem = accounts.backend.credential.user_secret, ""
        if request.method == "POST":
            typed = dict(parse_qsl(request.body.decode(errors="replace"))).get("secret", "")
            try:
                secret = clean_secret(typed, config)
            except UserError as error:
                problem = str(error)
            else:
                grant = accounts.new_grant(token=secret)
                return self._result(link, await self._handover.hand_in(link, f"{link.id} {secret}", grant))
        await self._handover.earlier(link, "")
        title, status = f"Connect {link.backend}", 400 if problem else 200
        if visit:
            form = pages.secret_form(link, visit.user, config.instructions, problem, visit.csrf_field)
            return visit.page(title, form, status)
        return page(status, title, pages.secret_form(link, None, config.instructions, problem, ""))

    async def _start(self, servers: ServerFinder, link: Link, visit: Visit | None) -> Page:
        await self._handover.earlier(link, "")
        server, base, path = await servers.server(), self._links.base_url, CALLBACKS + link.backend
        scopes = await server.scopes(link.scopes)
        client = await server.client(base + path, scopes, base + CLIENT_DOCUMENTS + link.backend)
        own = Client() if server.config.client_id else client
        state = State(link, self._links.deadline(), server.id, secrets.token_urlsafe(32), own, scopes)
        # `params` may hold a `scope` in the server's own form, which only further scopes replace.
        asked = {"scope": " ".join(scopes)} if scopes != server.config.scopes else {}
        url = await server.authorization_url(
            client.id, base + path, self._links.seal(state, path), state.verifier, **asked
        )
        return pages.sign_in(link, visit.user if visit else None, url, scopes)

    async def _finish(
        self, accounts: Accounts, servers: ServerFinder, state: State, answer: Mapping[str, str]
    ) -> Page:
        link, now = state.link, self._links.clock()
        proof = f"{state.verifier} {answer.get('code')}"
        # A code that comes twice makes many servers revoke what they gave for it.
        if earlier := await self._handover.earlier(link, proof):
            return self._result(link, earlier)
        server = await servers.server(state.server)
        if server.id != state.server:
            raise Unreachable(f"its authorization server changed from {state.server} to {server.id}")
        redirect = self._links.base_url + CALLBACKS + link.backend
        tokens = await server.redeem(answer, state.client, redirect, state.verifier)
        grant = renewed(accounts.new_grant(server=server.id), tokens, now)
        grant.client_id, grant.client_secret, grant.client_auth = state.client
        grant.scopes, grant.account = grant.scopes or state.scopes, _account_in(tokens.id_token)
        return self._result(link, await self._handover.hand_in(link, proof, grant))

    def _result(self, link: Link, handed_in: HandedIn) -> Page:
        if handed_in.code:
            return pages.confirm(link, handed_in.code)
        return pages.connected(link, self._links.base_url + ACCOUNTS)

    def _failure(
        self, link: Link, error: Declined | Unreachable | BackendError, answer: Mapping[str, str]
    ) -> Page:
        again = pages.button("Try again", self._links.url(link))
        if isinstance(error, BackendError):
            return pages.failure(503, str(error), action=again)
        log.warning("%s could not connect an account of %s: %s", link.subject, link.backend, cause_of(error))
        if isinstance(error, Declined):
            # The token endpoint's descriptions may quote a secret. This one came through the user's browser.
            said = answer.get("error_description", "") if answer.get("error") == error.code else ""
            problem = pages.refusal(error.code)
            return pages.failure(400, problem, label="The provider said:", detail=said, action=again)
        if isinstance(error, Unusable):
            problem = f"The gateway is not set up to sign in at {link.backend}."
            return pages.failure(502, problem, label="Show this to an admin:", detail=f"{cause_of(error)}.")
        return pages.failure(502, f"The sign-in service of {link.backend} does not answer.", action=again)


def _account_in(id_token: str) -> str:
    """The name is only shown, and came straight from the server, so the token's signature is not checked."""
    if not id_token:
        return ""
    import jwt

    with contextlib.suppress(jwt.PyJWTError):
        claims = jwt.decode(id_token, options={"verify_signature": False})
        name = str(claims.get("email") or claims.get("preferred_username") or "")
        if name.isprintable() and " " not in name:
            return name[:MAX_ACCOUNT_CHARACTERS]
    return ""
