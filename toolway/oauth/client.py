"""The gateway as an OAuth client of one authorization server."""

import asyncio
import base64
import contextlib
import importlib
import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from toolway.caching import remember
from toolway.oauth.http import (
    OAuthHttp,
    Unreachable,
    Unusable,
    is_down,
    is_loopback,
    is_secure,
    without_query,
)
from toolway.v1.credential_pb2 import OAuthClient

# A token is renewed this long before it expires, or halfway through a shorter life.
RENEW_AHEAD_SECONDS = 60
# Servers forget clients, and say so only to the user's browser. So new sign-ins get a new one this often.
REGISTRATION_SECONDS = 3600
# Bounds the registered clients that are kept for one server: there is one for each set of scopes.
MAX_REGISTRATIONS = 32
JWT_BEARER = "urn:ietf:params:oauth:grant-type:jwt-bearer"
# The ways in which a registered client can prove itself, best first.
_AUTH_METHODS = ("none", "client_secret_basic", "client_secret_post")
_ERROR_CODE = re.compile(r"[a-z_]{1,64}")
_TOKEN = re.compile(r"[!-~]+")


class Declined(Exception):
    """The server answered with an OAuth error. Only its code is kept, as a description may quote a token."""

    @property
    def code(self) -> str:
        return str(self)


@dataclass(frozen=True, slots=True)
class Tokens:
    access: str = field(repr=False)
    refresh: str = field(repr=False)
    # 0 if the server did not say.
    seconds: float
    # OpenID Connect's statement of who signed in, not yet verified. Empty if the server gave none.
    id_token: str = field(default="", repr=False)
    # The scopes that the server says it granted, separated by spaces.
    scope: str = ""


class Client(NamedTuple):
    """Without an id, it stands for the configured client."""

    id: str = ""
    secret: str = ""
    # The `token_endpoint_auth_method` that the server registered for it.
    auth: str = ""


def renew_after(seconds: float) -> float:
    """When a token with this lifetime is renewed."""
    return max(seconds - RENEW_AHEAD_SECONDS, seconds / 2)


def error_code(value: object) -> str:
    return value if isinstance(value, str) and _ERROR_CODE.fullmatch(value) else "an error"


def base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def client_metadata(redirect: str) -> dict[str, Any]:
    """How the gateway describes itself: when it registers, and in its client ID metadata document."""
    return {
        "client_name": "toolway",
        # OpenID Connect lets only native clients have a redirect URI on loopback.
        "application_type": "native" if is_loopback(redirect) else "web",
        "redirect_uris": [redirect],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": "none",
    }


class AuthorizationServer:
    """Its methods raise `Unreachable` or `Declined`."""

    def __init__(
        self,
        config: OAuthClient,
        default_resource: str = "",
        *,
        is_discovered: bool = False,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.config, self._is_discovered, self._clock = config, is_discovered, clock
        # A token that one server gave is never offered to another.
        self.id = config.issuer or config.token_url
        self._configured = Client(config.client_id, config.client_secret.value)
        # By their scopes, each with the time until which it is used.
        self._registered: dict[str, tuple[Client, float]] = {}
        self._http = OAuthHttp(config.ca.value)
        self._metadata: dict[str, Any] | None = None
        self._default_resource = without_query(default_resource)
        self._scope = _present({"scope": " ".join(config.scopes)})

    async def client_credentials(self) -> Tokens:
        return await self._token({"grant_type": "client_credentials", **self._scope, **self.config.params})

    async def exchange(self, token: str) -> Tokens:
        form = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "subject_token_type": "urn:ietf:params:oauth:token-type:access_token",
        }
        return await self._token({**form, **self._scope, **self.config.params, "subject_token": token})

    async def on_behalf_of(self, token: str) -> Tokens:
        """Entra ID's form of token exchange."""
        form = {"grant_type": JWT_BEARER, "requested_token_use": "on_behalf_of"}
        return await self._token({**form, **self._scope, **self.config.params, "assertion": token})

    async def for_assertion(self, assertion: str, wanted: str) -> Tokens:
        """The grant of RFC 7523. `wanted` is the field of the reply that holds the bearer token."""
        return await self._token({"grant_type": JWT_BEARER, "assertion": assertion}, wanted=wanted)

    async def refresh(self, token: str, client: Client) -> Tokens:
        return await self._token({"grant_type": "refresh_token", "refresh_token": token}, client)

    async def scopes(self, more: Sequence[str] = ()) -> list[str]:
        """What a sign-in asks for. MCP servers leave `offline_access` to their clients."""
        asked = [*self.config.scopes, *more]
        if asked and self._is_discovered and "offline_access" in await self._offered("scopes"):
            asked.append("offline_access")
        return list(dict.fromkeys(asked))

    async def authorization_url(
        self, client_id: str, redirect: str, state: str, verifier: str, **extra: str
    ) -> str:
        """An empty value in `params` or `extra` leaves that parameter out."""
        url = await self.endpoint("authorization_endpoint", self.config.authorization_url)
        await self.metadata()
        if self._is_discovered and not (
            self._is_entra or "S256" in await self._offered("code_challenge_methods")
        ):
            raise Unusable(f"{self.id} does not say that it supports PKCE. If it does, set it as `issuer`")
        # OpenID Connect gives a refresh token only after asking for consent. Entra ID gives one anyway, and
        # when asked for consent it stops every user who may not consent for themselves.
        is_lasting = "offline_access" in (self._scope | extra).get("scope", "").split()
        consent = {"prompt": "consent"} if is_lasting and not self._is_entra else {}
        query = _present({**consent, **self._scope, **self._target(), **self.config.params, **extra})
        await _import_messages()
        from toolway.oauth import messages

        return messages.authorization_url(url, client_id, redirect, state, verifier, query)

    async def redeem(self, answer: Mapping[str, str], client: Client, redirect: str, verifier: str) -> Tokens:
        """`answer` is the query that the user's browser brought back."""
        if self.config.issuer:
            metadata = await self.metadata()
            promised = metadata.get("authorization_response_iss_parameter_supported")
            if ("iss" in answer or promised) and answer.get("iss") not in (self.id, metadata["issuer"]):
                raise Declined("another issuer's name")
        if "code" not in answer:
            raise Declined(error_code(answer.get("error")))
        form = {"grant_type": "authorization_code", "redirect_uri": redirect, "code_verifier": verifier}
        return await self._token(form | {"code": answer["code"]}, client)

    async def client(self, redirect: str, scopes: Sequence[str] = (), document: str = "") -> Client:
        """The configured client, or one that is registered now (RFC 7591), or else the URL `document`.

        The client ID metadata document comes last, because most gateways are out of the server's reach.
        """
        if self._configured.id:
            return self._configured
        metadata = await self.metadata()
        if self.config.registration_url or "registration_endpoint" in metadata:
            return await self._register(redirect, " ".join(scopes or self.config.scopes))
        if metadata.get("client_id_metadata_document_supported") and document.startswith("https:"):
            return Client(document)
        raise Unusable(
            f"{self.id} registers no clients. Register one there with the redirect URI {redirect}, "
            "and set `issuer`, `client_id` and `client_secret`"
        )

    async def revoke(self, token: str, client: Client) -> None:
        """RFC 7009, where the server has it. The gateway forgets the token whether or not this works."""
        with contextlib.suppress(Unreachable):
            url = await self.endpoint("revocation_endpoint", self.config.revocation_url)
            await self._post(url, {"token": token}, client)

    async def metadata(self) -> dict[str, Any]:
        if self._metadata is None:
            self._metadata = await self._fetch_metadata() if self.config.issuer else {}
        return self._metadata

    async def endpoint(self, name: str, configured: str = "") -> str:
        url = configured or (await self.metadata()).get(name)
        if not isinstance(url, str) or not is_secure(url):
            raise Unusable(f"{self.id} has no {name} on HTTPS")
        return url

    async def _fetch_metadata(self) -> dict[str, Any]:
        aliases = [self.config.metadata_issuer] if self.config.metadata_issuer else []
        if self._is_discovered:
            # URL libraries add a slash to a bare origin, often in only one of a server's two documents.
            aliases += [self.id.rstrip("/"), self.id + "/"]
        openid_first = bool(self.config.client_id) and not self._is_discovered
        return await self._http.metadata(self.id, openid_first=openid_first, aliases=aliases)

    async def _offered(self, what: str) -> list[object]:
        offered = (await self.metadata()).get(f"{what}_supported")
        return offered if isinstance(offered, list) else []

    @property
    def _is_entra(self) -> bool:
        """Only Entra ID's metadata names a cloud."""
        return "cloud_instance_name" in (self._metadata or {})

    def _target(self) -> dict[str, str]:
        """Entra ID reads the resource from the scopes, and refuses a `resource` that differs from it."""
        resource = self.config.resource or self._default_resource
        if resource == "none" or (self._is_entra and (self._is_discovered or not self.config.resource)):
            resource = ""
        return _present({"resource": resource, "audience": self.config.audience})

    async def _register(self, redirect: str, scope: str) -> Client:
        """Many servers hold a client to the scopes that it registered, so further scopes need another."""
        client, until = self._registered.get(scope, (Client(), 0))
        if self._clock() < until:
            return client
        offered = await self._offered("token_endpoint_auth_methods")
        method = next((method for method in _AUTH_METHODS if method in offered), "none")
        wanted = client_metadata(redirect) | _present({"token_endpoint_auth_method": method, "scope": scope})
        url = await self.endpoint("registration_endpoint", self.config.registration_url)
        status, reply = await self._http.request("POST", url, json=wanted)
        if is_down(status):
            raise Unreachable(f"{url} answered HTTP {status}")
        if not isinstance(reply.get("client_id"), str):
            cause = f"HTTP {status}, {error_code(reply.get('error'))}"
            raise Unusable(f"{url} refused to register a client with the redirect URI {redirect} ({cause})")
        # A server that names no method, and gives a public client a secret, has applied its default.
        method = reply.get("token_endpoint_auth_method") or method.replace("none", "")
        client = Client(
            reply["client_id"],
            str(reply.get("client_secret") or ""),
            method if method in _AUTH_METHODS else "",
        )
        remember(self._registered, scope, (client, self._clock() + REGISTRATION_SECONDS), MAX_REGISTRATIONS)
        return client

    async def _post(self, url: str, form: dict[str, str], client: Client) -> tuple[int, dict[str, Any]]:
        client = client if client.id else self._configured
        method = "none"
        if client.secret:
            chosen = self.config.client_auth and f"client_secret_{self.config.client_auth}"
            method = chosen or client.auth or self._usual_method()
        elif self.config.HasField("private_key"):
            form = form | await asyncio.to_thread(self._proof, url)
        await _import_messages()
        from toolway.oauth import messages

        return await self._http.request(
            "POST", url, **messages.form_post(url, form, client.id, client.secret, method)
        )

    def _usual_method(self) -> str:
        """OAuth's default, unless the server's metadata says that it takes a secret only in the form."""
        offered = (self._metadata or {}).get("token_endpoint_auth_methods_supported")
        methods = offered if isinstance(offered, list) else ()
        only_post = "client_secret_post" in methods and "client_secret_basic" not in methods
        return "client_secret_post" if only_post else "client_secret_basic"

    def _proof(self, url: str) -> dict[str, str]:
        """The fields of `private_key_jwt`."""
        from toolway.oauth.keys import assertion

        config, now = self.config, self._clock()
        claims = {"iss": config.client_id, "sub": config.client_id, "aud": url}
        signed = assertion(
            config.private_key.value,
            claims | {"jti": secrets.token_hex(16), "nbf": int(now)},
            now,
            config.key_id,
            config.certificate.value,
        )
        kind = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
        return {"client_assertion_type": kind, "client_assertion": signed}

    async def _token(
        self, form: dict[str, str], client: Client | None = None, wanted: str = "access_token"
    ) -> Tokens:
        url = await self.endpoint("token_endpoint", self.config.token_url)
        status, reply = await self._post(url, self._target() | form, client or self._configured)
        # Slack puts the user's token here, and may put beside it a bot's, which the whole workspace shares.
        if isinstance(user := reply.get("authed_user"), dict) and "access_token" in user:
            reply = user
        access = reply.get(wanted)
        if status // 100 != 2 or not isinstance(access, str) or not _TOKEN.fullmatch(access):
            if reply.get("error") == "invalid_client":
                self._registered.clear()
            if "error" in reply and not is_down(status):
                raise Declined(error_code(reply["error"]))
            raise (Unreachable if is_down(status) else Unusable)(f"{url} gave no token (HTTP {status})")
        try:
            seconds = max(float(reply.get("expires_in") or 0), 0)
        except (TypeError, ValueError):
            seconds = 0
        refresh, id_token, scope = (
            str(reply.get(key) or "") for key in ("refresh_token", "id_token", "scope")
        )
        return Tokens(access, refresh, seconds, id_token, scope)


async def _import_messages() -> None:
    """The import takes far longer than a call may be held up, so it runs in a thread."""
    await asyncio.to_thread(importlib.import_module, "toolway.oauth.messages")


def _present(fields: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in fields.items() if value}
