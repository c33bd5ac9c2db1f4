"""The authorization endpoint: checks a client's request, and asks the user whether to allow it.

The issuer knows one client, the gateway, and may sign a user in unseen. So the gateway itself asks, every
time, before the browser leaves. Otherwise a link from any client would get the user's tokens.
"""

import re
from html import escape
from urllib.parse import parse_qsl, urlsplit

from authlib.oauth2.rfc7636.challenge import CODE_CHALLENGE_PATTERN
from yarl import URL

from dataplane.http.asgi import Request
from dataplane.http.pages import Page, problem
from dataplane.http.sign_in.browsers import NOT_SIGNED_IN, Browsers, Forms, Trip
from dataplane.http.sign_in.clients import BadClient, Client, Clients, is_document, short_id
from dataplane.http.sign_in.control import Unavailable
from toolway.identity.sign_ins import CLI_CLIENT, CONSOLE_CLIENT
from toolway.oauth.http import is_loopback, loopback_aliases
from toolway.oauth.per_user import CALLBACKS
from toolway.v1.sign_in_pb2 import ClientRequest


class Consent:
    def __init__(self, browsers: Browsers, clients: Clients) -> None:
        self._browsers, self._clients = browsers, clients
        bases = "|".join(map(re.escape, loopback_aliases(browsers.base_url)))
        self._own_resource = re.compile(f"({bases})([/?].*)?", re.IGNORECASE)

    async def authorize(self, request: Request) -> Page:
        """The form is sent to the page's own URL, so a GET and its POST are checked alike."""
        forms = self._browsers.forms(request)
        asked = dict(parse_qsl(request.query.decode("latin-1")))
        client_id, state = asked.get("client_id", ""), asked.get("state", "")
        try:
            client = await self._clients.find(client_id)
        except BadClient as error:
            raise problem(400, NOT_SIGNED_IN, str(error)) from None
        except Unavailable as error:
            raise problem(503, NOT_SIGNED_IN, f"{error} Try again in a moment.") from None
        redirect = asked.get(
            "redirect_uri", client.redirect_uris[0] if len(client.redirect_uris) == 1 else ""
        )
        # Anyone can register any redirect URI, so a browser goes there only after its user has chosen.
        if fault := self._fault(asked, client, redirect):
            raise problem(400, NOT_SIGNED_IN, f"The client's request is not valid. {fault}")
        if request.method != "POST":
            return self._form(forms, client_id, client, redirect)
        if (issuer := forms.form.get("allow")) is None:
            return self._browsers.to_client(redirect, state, error="access_denied")
        allowed = ClientRequest(
            client_id=short_id(client_id),
            client_name=client.name,
            redirect_uri=redirect,
            code_challenge=asked["code_challenge"],
            scopes=asked.get("scope", "").split(),
            gateway=self._browsers.base_url,
        )
        return await self._browsers.leave(issuer, Trip(allowed.SerializeToString(), state))

    def _fault(self, asked: dict[str, str], client: Client, redirect: str) -> str:
        if not client.may_receive(redirect):
            return "Its redirect_uri is not one that the client registered."
        if self._leads_to_a_backend(redirect):
            # Whoever sets that backend's `oauth` would get the user's token, under the gateway's own name.
            return "The gateway gives no token for itself to one of its own backends."
        if asked.get("response_type") != "code":
            return "Its response_type must be code."
        challenge = asked.get("code_challenge", "")
        if asked.get("code_challenge_method") != "S256" or not CODE_CHALLENGE_PATTERN.fullmatch(challenge):
            return "It needs a code_challenge, with the method S256."
        if "resource" in asked and not self._own_resource.fullmatch(asked["resource"]):
            # A server that names this gateway as its authorization server would get the token otherwise.
            return f"It asks for a token for another server than {self._browsers.base_url}."
        return ""

    def _leads_to_a_backend(self, redirect: str) -> bool:
        """Whether the code would come back to where this gateway connects users' accounts."""
        try:
            place = URL(redirect)
        except ValueError:
            return False
        own = {(url.raw_host, url.port) for url in map(URL, loopback_aliases(self._browsers.base_url))}
        return ((place.raw_host or "").rstrip("."), place.port) in own and CALLBACKS in place.path

    def _form(self, forms: Forms, client_id: str, client: Client, redirect: str) -> Page:
        name, issuers = f"<strong><bdi>{escape(client.name)}</bdi></strong>", self._browsers.issuers
        if client_id in (CLI_CLIENT, CONSOLE_CLIENT):
            wish = "manage this gateway and approve calls as you, as far as your roles allow"
            began = "ran <code>toolway login</code>" if client_id == CLI_CLIENT else "opened the console"
            advice = f"Allow this only if you just {began} yourself. An assistant or editor never needs it."
            source = "Part of toolway"
        else:
            wish = "use this gateway's tools as you, with all your rights and connected accounts"
            advice = "Allow this only if you just connected that client yourself."
            publisher = urlsplit(client_id).netloc if is_document(client_id) else ""
            source = f"Published by {publisher}" if publisher else "Chosen by the client, and not verified"
        facts = {
            "Gateway": urlsplit(self._browsers.base_url).netloc,
            "Client's name": source,
            "Access goes to": _destination(redirect),
        }
        rows = "".join(f"<dt>{escape(term)}</dt><dd>{escape(text)}</dd>" for term, text in facts.items())
        buttons = "".join(
            f'<button class="button" name="allow" value="{escape(issuer)}">'
            f"Allow{f' with {escape(issuer)}' if len(issuers) > 1 else ''}</button>"
            for issuer in issuers
        )
        html = (
            f"<p>{name} asks to {wish}.</p><dl>{rows}</dl><p>{advice} You will sign in next.</p>"
            f'<form method="post">{forms.csrf_field}{buttons}'
            '<button class="button plain">Deny</button></form>'
        )
        return forms.page("Allow this client?", html)


def _destination(redirect: str) -> str:
    parts = urlsplit(redirect)
    if parts.scheme not in ("http", "https"):
        return f"The app on this computer that opens {parts.scheme}: links"
    return f"A program on this computer, at {parts.netloc}" if is_loopback(redirect) else parts.netloc
