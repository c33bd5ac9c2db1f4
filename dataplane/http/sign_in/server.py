"""The OAuth endpoints. Slow to import, so it loads at the first request for one."""

from collections.abc import Callable
from urllib.parse import parse_qsl, urlsplit

from authlib.oauth2.rfc6749.util import extract_basic_authorization

from dataplane.errors import Refused
from dataplane.http.asgi import Request
from dataplane.http.oauth_resource import SERVER_METADATA
from dataplane.http.pages import Page, public_json
from dataplane.http.sign_in.browsers import LOGIN, Browsers
from dataplane.http.sign_in.clients import BadClient, Clients, register, short_id
from dataplane.http.sign_in.consent import Consent
from dataplane.http.sign_in.control import Control, Unavailable
from toolway.identity.sign_ins import AUTHORIZE_PATH
from toolway.v1 import sign_in_pb2 as pb

REGISTER, TOKEN, REVOKE = "/oauth/register", "/oauth/token", "/oauth/revoke"
_GRANT_TYPES = ("authorization_code", "refresh_token")
_PREFLIGHT = [
    (b"access-control-allow-origin", b"*"),
    (b"access-control-allow-headers", b"authorization, content-type, mcp-protocol-version"),
    (b"access-control-max-age", b"600"),
]


class AuthorizationServer:
    def __init__(self, browsers: Browsers, control: Control, clock: Callable[[], float]) -> None:
        self._browsers, self._control, self._base = browsers, control, browsers.base_url
        self._consent = Consent(browsers, Clients(self._base, control, clock))
        self._posts = {REGISTER: self._register, TOKEN: self._token, REVOKE: self._revoke}
        # Where the public URL has a path, RFC 8414 puts that path after the well-known one.
        self._metadata_paths = {SERVER_METADATA, SERVER_METADATA + urlsplit(self._base).path}

    async def serve(self, request: Request) -> Page | None:
        path = request.path
        if path == AUTHORIZE_PATH:
            return await self._consent.authorize(request)
        if path.startswith(LOGIN):
            return await self._browsers.login(request)
        if path not in self._posts and path not in self._metadata_paths:
            return None
        if request.method == "OPTIONS":
            return Page(200, list(_PREFLIGHT), b"")
        if path in self._metadata_paths:
            return public_json(200, self._metadata())
        if request.method != "POST":
            return _error(405, "invalid_request", "This endpoint takes POST.")
        try:
            return await self._posts[path](request)
        except BadClient as error:
            return _error(400, error.code, str(error))
        except Refused as error:
            return _error(400, "invalid_grant", str(error))
        except Unavailable as error:
            return _error(503, "temporarily_unavailable", str(error))

    def _metadata(self) -> dict[str, object]:
        return {
            "issuer": self._base,
            "authorization_endpoint": self._base + AUTHORIZE_PATH,
            "token_endpoint": self._base + TOKEN,
            "registration_endpoint": self._base + REGISTER,
            "revocation_endpoint": self._base + REVOKE,
            "response_types_supported": ["code"],
            "grant_types_supported": _GRANT_TYPES,
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": ["none"],
            "revocation_endpoint_auth_methods_supported": ["none"],
            "client_id_metadata_document_supported": True,
            "authorization_response_iss_parameter_supported": True,
        }

    async def _register(self, request: Request) -> Page:
        client_id, client = register(request.body)
        registered = {
            "client_id": client_id,
            "client_name": client.name,
            "redirect_uris": client.redirect_uris,
            "grant_types": _GRANT_TYPES,
            "response_types": ["code"],
            "token_endpoint_auth_method": "none",
        }
        return public_json(201, registered)

    async def _token(self, request: Request) -> Page:
        form = _form(request)
        basic = {"Authorization": request.headers.get(b"authorization", b"").decode("latin-1")}
        if not (client_id := form.get("client_id") or extract_basic_authorization(basic)[0]):
            return _error(400, "invalid_request", "The form needs a client_id.")
        asked = pb.GrantTokensRequest(client_id=short_id(client_id))
        if form.get("grant_type") == "authorization_code":
            asked.code, asked.code_verifier = form.get("code", ""), form.get("code_verifier", "")
            asked.redirect_uri = form.get("redirect_uri", "")
        elif form.get("grant_type") == "refresh_token":
            asked.refresh_token = form.get("refresh_token", "")
        else:
            return _error(
                400, "unsupported_grant_type", f"The grant_type must be {' or '.join(_GRANT_TYPES)}."
            )
        granted: pb.GrantedTokens = await self._control.call("GrantTokens", asked)
        return public_json(
            200, {"token_type": "Bearer"} | {f.name: value for f, value in granted.ListFields()}
        )

    async def _revoke(self, request: Request) -> Page:
        """RFC 7009 gives the same answer for a token that is unknown."""
        await self._control.call("SignOut", pb.SignInProof(token=_form(request).get("token", "")))
        return public_json(200, {})


def _form(request: Request) -> dict[str, str]:
    return dict(parse_qsl(request.body.decode(errors="replace")))


def _error(status: int, code: str, description: str) -> Page:
    return public_json(status, {"error": code, "error_description": description})
