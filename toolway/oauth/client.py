"""The gateway as an OAuth client of one authorization server."""

import base64
import contextlib
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlencode

from toolway.oauth.http import OAuthHttp, Unreachable, is_secure
from toolway.v1.credential_pb2 import OAuthClient

# A token is renewed this long before it expires, or halfway through a shorter life.
RENEW_AHEAD_SECONDS = 60
_ERROR_CODE = re.compile(r"[a-z_]{1,64}")
_TOKEN = re.compile(r"[!-~]+")


class Declined(Exception):
    """The server answered with an OAuth error. Only its code is kept, as a description may quote a token."""


@dataclass(frozen=True, slots=True)
class Tokens:
    access: str = field(repr=False)
    refresh: str = field(repr=False)
    # 0 if the server did not say.
    seconds: float

    @property
    def renew_after(self) -> float:
        return max(self.seconds - RENEW_AHEAD_SECONDS, self.seconds / 2)


# A client's id and secret.
Client = tuple[str, str]


def error_code(value: object) -> str:
    return value if isinstance(value, str) and _ERROR_CODE.fullmatch(value) else "an error"


def base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


class AuthorizationServer:
    """Its methods raise `Unreachable` or `Declined`."""

    def __init__(self, config: OAuthClient, default_resource: str = "") -> None:
        self.config = config
        # A token that one server gave is never offered to another.
        self.id = config.issuer or config.token_url
        self._client = config.client_id, config.client_secret.value
        self._http = OAuthHttp(config.ca.value)
        self._metadata: dict[str, Any] | None = None
        resource = "" if config.resource == "none" else config.resource or default_resource
        self._target = _present({"resource": resource, "audience": config.audience})
        self._scope = _present({"scope": " ".join(config.scopes)})

    async def client_credentials(self) -> Tokens:
        return await self._token({"grant_type": "client_credentials", **self._scope, **self.config.params})

    async def exchange(self, token: str) -> Tokens:
        form = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "subject_token_type": "urn:ietf:params:oauth:token-type:access_token",
        }
        return await self._token({**form, **self._scope, **self.config.params, "subject_token": token})

    async def refresh(self, token: str, client: Client) -> Tokens:
        return await self._token({"grant_type": "refresh_token", "refresh_token": token}, client)

    async def authorization_url(self, client_id: str, redirect: str, state: str, verifier: str) -> str:
        url = await self._endpoint(self.config.authorization_url, "authorization_endpoint")
        # OpenID Connect gives a refresh token only after asking for consent.
        consent = {"prompt": "consent"} if "offline_access" in self.config.scopes else {}
        query = {**consent, **self._scope, **self._target, **self.config.params} | {
            "response_type": "code",
            "client_id": client_id,
            "redirect_uri": redirect,
            "state": state,
            "code_challenge": base64url(hashlib.sha256(verifier.encode()).digest()),
            "code_challenge_method": "S256",
        }
        return f"{url}{'&' if '?' in url else '?'}{urlencode(query)}"

    async def redeem(self, answer: Mapping[str, str], client: Client, redirect: str, verifier: str) -> Tokens:
        """`answer` is the query that the user's browser brought back."""
        if self.config.issuer:
            promised = (await self._described()).get("authorization_response_iss_parameter_supported")
            if ("iss" in answer or promised) and answer.get("iss") != self.config.issuer:
                raise Declined("another issuer's name")
        if "code" not in answer:
            raise Declined(error_code(answer.get("error")))
        form = {"grant_type": "authorization_code", "redirect_uri": redirect, "code_verifier": verifier}
        return await self._token(form | {"code": answer["code"]}, client)

    async def client(self, redirect: str) -> Client:
        """The configured client, or else one that is registered now (RFC 7591)."""
        if not self._client[0]:
            wanted = {
                "client_name": "toolway",
                "redirect_uris": [redirect],
                "grant_types": ["authorization_code", "refresh_token"],
                "response_types": ["code"],
                "token_endpoint_auth_method": "none",
            }
            url = await self._endpoint("", "registration_endpoint")
            _, reply = await self._http.request("POST", url, json=wanted | self._scope)
            if not isinstance(reply.get("client_id"), str):
                raise Declined(error_code(reply.get("error")))
            self._client = reply["client_id"], str(reply.get("client_secret") or "")
        return self._client

    async def revoke(self, token: str, client: Client) -> None:
        """RFC 7009, where the server has it. The gateway forgets the token whether or not this works."""
        with contextlib.suppress(Unreachable):
            url = await self._endpoint(self.config.revocation_url, "revocation_endpoint")
            await self._post(url, {"token": token}, client)

    async def _described(self) -> dict[str, Any]:
        if self._metadata is None:
            self._metadata = await self._http.metadata(self.config.issuer) if self.config.issuer else {}
        return self._metadata

    async def _endpoint(self, configured: str, name: str) -> str:
        url = configured or (await self._described()).get(name)
        if not isinstance(url, str) or not is_secure(url):
            raise Unreachable(f"{self.id} has no {name} on HTTPS")
        return url

    async def _post(self, url: str, form: dict[str, str], client: Client) -> tuple[int, dict[str, Any]]:
        client_id, secret = client if client[0] else self._client
        if secret and self.config.client_auth != "post":
            auth = quote(client_id, safe=""), quote(secret, safe="")
            return await self._http.request("POST", url, data=form, auth=auth)
        form = form | _present({"client_id": client_id, "client_secret": secret})
        return await self._http.request("POST", url, data=form)

    async def _token(self, form: dict[str, str], client: Client = ("", "")) -> Tokens:
        url = await self._endpoint(self.config.token_url, "token_endpoint")
        status, reply = await self._post(url, self._target | form, client)
        access = reply.get("access_token")
        if status != 200 or not isinstance(access, str) or not _TOKEN.fullmatch(access):
            if reply.get("error") == "invalid_client" and not self.config.client_id:
                self._client = "", ""
            if "error" in reply and status < 500 and status != 429:
                raise Declined(error_code(reply["error"]))
            raise Unreachable(f"{url} gave no token (HTTP {status})")
        try:
            seconds = max(float(reply.get("expires_in") or 0), 0)
        except (TypeError, ValueError):
            seconds = 0
        return Tokens(access, str(reply.get("refresh_token") or ""), seconds)


def _present(fields: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in fields.items() if value}
