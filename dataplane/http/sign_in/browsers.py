"""Who is at a browser, and the trip to the issuer that finds out.

Three cookies do the work. `form` is random, and each form repeats it, which another site cannot do. `user`
stands for a sign-in to the gateway's own pages. `trip-<state>` holds, sealed, what the browser left to do at
the issuer. The issuer's answer counts only beside that cookie, so a link to the issuer that one person
started is of no use in another's browser.
"""

import hmac
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import msgspec

from dataplane.errors import Refused
from dataplane.http import pages
from dataplane.http.asgi import Request
from dataplane.http.pages import Page, PageError, problem, redirect
from dataplane.http.sign_in.control import Control, Unavailable
from toolway.cluster.snapshot import Snapshot
from toolway.identity import Authenticator, Caller, Unauthenticated
from toolway.identity.sign_ins import BROWSER_AUDIENCE, BROWSER_SECONDS
from toolway.oauth.http import loopback_aliases
from toolway.secrets.sealing import BadSeal, KeyRing, open_token, seal_token
from toolway.v1 import sign_in_pb2 as pb

LOGIN = "/oauth/login/"
# How long a user has at the issuer, which may want a password and a second factor.
TRIP_SECONDS = 15 * 60
# Browsers drop a cookie whose name and value are over 4,096 bytes.
MAX_COOKIE_CHARACTERS = 4000
NOT_SIGNED_IN = "Not signed in"

_TRIP = b"trip to the issuer"


class Trip(msgspec.Struct, array_like=True):
    """Why a browser goes to the issuer: for a client, or else to see one of the gateway's pages."""

    # An encoded `ClientRequest`, and the client's `state`. Both are empty for a page.
    client: bytes = b""
    client_state: str = ""
    # The page's path and query.
    page: str = ""
    # An encoded `IssuerRequest`.
    request: bytes = b""
    expires: float = 0


@dataclass(frozen=True, slots=True)
class Forms:
    """Lets a page show forms that no other site can send."""

    # The fields of a POST, which came from a page of the gateway. Empty for any other method.
    form: dict[str, str]
    # A hidden input, which each `<form method="post">` must hold.
    csrf_field: str
    cookie: tuple[bytes, bytes]

    def page(self, title: str, html: str, status: int = 200) -> Page:
        """A page whose forms can be sent."""
        shown = pages.page(status, title, html)
        shown.headers.append(self.cookie)
        return shown


@dataclass(frozen=True, slots=True)
class Visit(Forms):
    user: Caller


class Browsers:
    """Its methods raise PageError where the browser must see or do something else first."""

    def __init__(self, base_url: str, control: Control, clock: Callable[[], float]) -> None:
        self.base_url, self._control, self._clock = base_url, control, clock
        # The names of the issuers that have a `login`.
        self.issuers: list[str] = []
        self.keys = KeyRing([])
        self._authenticator = Authenticator(Snapshot())
        base = urlsplit(base_url)
        self._origin, self._is_secure = f"{base.scheme}://{base.netloc}".lower(), base.scheme == "https"
        self._other_hosts = {urlsplit(alias).netloc for alias in loopback_aliases(base_url)} - {base.netloc}
        # `__Host-` keeps a sibling domain from setting these. Without TLS, ports share their cookies.
        self._prefix = "__Host-toolway-" if self._is_secure else f"toolway-{base.port}-"

    @property
    def available(self) -> bool:
        """Whether users can sign in at all."""
        return bool(self.issuers)

    def apply(self, snapshot: Snapshot, authenticator: Authenticator) -> None:
        self.issuers = sorted(name for name, issuer in snapshot.issuers.items() if issuer.HasField("login"))
        self.keys, self._authenticator = KeyRing(snapshot.sealing_keys), authenticator

    async def signed_in(self, request: Request) -> Visit:
        """The user at this browser. A browser without one goes through the issuer, and back to this URL."""
        forms = self.forms(request)
        if user := await self._user(request):
            return Visit(forms.form, forms.csrf_field, forms.cookie, user)
        here = _path_and_query(request)
        if not self.issuers:
            raise problem(404, NOT_SIGNED_IN, "This page needs a sign-in, and no issuer has a `login`.")
        if len(self.issuers) == 1 and request.method != "POST":
            raise PageError(await self.leave(self.issuers[0], Trip(page=here)))
        lost = "<p>Your sign-in has expired, so nothing was changed.</p>" if request.method == "POST" else ""
        links = "".join(
            f'<a class="button" href="{escape(self._login_url(name))}?{urlencode({"next": here})}">'
            f"Sign in with {escape(name)}</a>"
            for name in self.issuers
        )
        raise PageError(pages.page(403, "Sign in", f"{lost}<p>{links}</p>"))

    def forms(self, request: Request) -> Forms:
        """For a page that anyone may see."""
        if request.host in self._other_hosts:
            # The issuer sends the browser back under one host name, so the cookies must be set under it.
            raise PageError(redirect(self.base_url + _path_and_query(request)))
        held, form = self._cookie(request, "form"), {}
        if request.method == "POST":
            form = dict(parse_qsl(request.body.decode(errors="replace"), keep_blank_values=True))
            origin = request.headers.get(b"origin", self._origin.encode()).decode("latin-1").lower()
            repeated = hmac.compare_digest(held.encode(), form.pop("csrf", "").encode())
            if not (held and repeated and origin == self._origin):
                text = "The form did not come from this gateway's page, or cookies are off. Start again."
                raise problem(403, "Nothing was changed", text)
        value = held if held.isascii() and held.isalnum() else secrets.token_hex(16)
        return Forms(form, f'<input type="hidden" name="csrf" value="{value}">', self._set("form", value))

    async def leave(self, issuer: str, trip: Trip) -> Page:
        """Sends the browser to the issuer."""
        state, nonce, verifier = (secrets.token_urlsafe(size) for size in (16, 16, 32))
        request = pb.IssuerRequest(
            issuer=issuer,
            redirect_uri=self._login_url(issuer),
            state=state,
            nonce=nonce,
            code_verifier=verifier,
        )
        trip.request, trip.expires = request.SerializeToString(), self._clock() + TRIP_SECONDS
        sealed = seal_token(self.keys, trip, _TRIP)
        if len(sealed) > MAX_COOKIE_CHARACTERS:
            raise problem(400, NOT_SIGNED_IN, "The request's URL, or its `state`, is too long.")
        asked = pb.StartSignInRequest(request=request, client=pb.ClientRequest.FromString(trip.client))
        try:
            started: pb.StartSignInResponse = await self._control.call("StartSignIn", asked)
        except (Refused, Unavailable) as error:
            raise _failed(error) from None
        answer = redirect(started.url)
        answer.headers.append(self._set(f"trip-{state}", sealed, TRIP_SECONDS))
        return answer

    async def login(self, request: Request) -> Page:
        """The issuer's redirect URI. With `next` it starts a trip, for a user who had a choice of issuers."""
        query, issuer = dict(parse_qsl(request.query.decode("latin-1"))), request.path.removeprefix(LOGIN)
        if query.get("next", "").startswith("/"):
            return await self.leave(issuer, Trip(page=quote(query["next"], safe="/?&=%+")))
        name = f"trip-{query.get('state')}"
        try:
            trip = open_token(self.keys, self._cookie(request, name).encode(), _TRIP, Trip)
        except BadSeal:
            trip = Trip()
        asked, client = pb.IssuerRequest.FromString(trip.request), pb.ClientRequest.FromString(trip.client)
        # Each issuer has a redirect URI of its own, so that one cannot pass its answer off as another's.
        if trip.expires < self._clock() or (asked.issuer, asked.state) != (issuer, query.get("state")):
            text = "This sign-in has expired, or began in another browser. Start it again where you began."
            raise problem(400, NOT_SIGNED_IN, text)
        try:
            finish = pb.FinishSignInRequest(request=asked, client=client, answer=query)
            code = (await self._control.call("FinishSignIn", finish)).code
        except (Refused, Unavailable) as error:
            if query.get("error") == "access_denied" and client.client_id:
                answer = self.to_client(client.redirect_uri, trip.client_state, error="access_denied")
            else:
                answer = _failed(error).page
        else:
            if client.client_id:
                answer = self.to_client(client.redirect_uri, trip.client_state, code=code)
            else:
                answer = redirect(self.base_url + trip.page)
                answer.headers.append(self._set("user", code, BROWSER_SECONDS))
        answer.headers.append(self._set(name, "", 0))
        return answer

    def to_client(self, redirect_uri: str, state: str, **answer: str) -> Page:
        """`iss` tells the client which server is answering (RFC 9207)."""
        query = urlencode(answer | ({"state": state} if state else {}) | {"iss": self.base_url})
        return redirect(f"{redirect_uri}{'&' if '?' in redirect_uri else '?'}{query}")

    async def _user(self, request: Request) -> Caller | None:
        if not (cookie := self._cookie(request, "user")):
            return None
        try:
            granted: pb.GrantedTokens = await self._control.call("ResumeSignIn", pb.SignInProof(token=cookie))
            return await self._authenticator.signed_in(granted.access_token, BROWSER_AUDIENCE)
        except Refused:
            return None
        except (Unavailable, Unauthenticated) as error:
            raise _failed(error) from None

    def _login_url(self, issuer: str) -> str:
        return self.base_url + LOGIN + quote(issuer)

    def _cookie(self, request: Request, name: str) -> str:
        """`http.cookies` is of no use here: it gives up at any other program's cookie that it dislikes."""
        sent = request.headers.get(b"cookie", b"").decode("latin-1")
        pairs = (pair.strip().partition("=") for pair in sent.split(";"))
        return next((value for key, _, value in pairs if key == self._prefix + name), "")

    def _set(self, name: str, value: str, seconds: int | None = None) -> tuple[bytes, bytes]:
        flags = "; Secure" * self._is_secure + ("" if seconds is None else f"; Max-Age={seconds}")
        return b"set-cookie", f"{self._prefix}{name}={value}; Path=/; HttpOnly; SameSite=Lax{flags}".encode()


def _path_and_query(request: Request) -> str:
    query = quote(request.query, safe="&=%+/:")
    return quote(request.path) + (query and f"?{query}")


def _failed(error: Exception) -> PageError:
    if isinstance(error, Unavailable):
        return problem(503, NOT_SIGNED_IN, f"{error} Try again in a moment.")
    return problem(403, NOT_SIGNED_IN, str(error))
