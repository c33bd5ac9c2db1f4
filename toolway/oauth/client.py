"""The gateway as an OAuth client of one authorization server."""

import asyncio
import base64
import contextlib
import importlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from toolway.oauth.http import OAuthHttp, Unreachable, is_secure
from toolway.v1.credential_pb2 import OAuthClient

# A token is renewed this long before it expires, or halfway through a shorter life.
RENEW_AHEAD_SECONDS = 60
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

    async def authorization_url(
        self, client_id: str, redirect: str, state: str, verifier: str, **extra: str
    ) -> str:
        """An empty value in `params` or `extra` leaves that parameter out."""
        url = await self.endpoint("authorization_endpoint", self.config.authorization_url)
        query = _present(
            {**await self._consent(), **self._scope, **self._target, **self.config.params, **extra}
        )
        await _import_messages()
        from toolway.oauth import messages

        return messages.authorization_url(url, client_id, redirect, state, verifier, query)

    async def redeem(self, answer: Mapping[str, str], client: Client, redirect: str, verifier: str) -> Tokens:
        """`answer` is the query that the user's browser brought back."""
        if self.config.issuer:
            promised = (await self.metadata()).get("authorization_response_iss_parameter_supported")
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
            url = await self.endpoint("registration_endpoint")
            _, reply = await self._http.request("POST", url, json=wanted | self._scope)
            if not isinstance(reply.get("client_id"), str):
                raise Declined(error_code(reply.get("error")))
            self._client = reply["client_id"], str(reply.get("client_secret") or "")
        return self._client

    async def revoke(self, token: str, client: Client) -> None:
        """RFC 7009, where the server has it. The gateway forgets the token whether or not this works."""
        with contextlib.suppress(Unreachable):
            url = await self.endpoint("revocation_endpoint", self.config.revocation_url)
            await self._post(url, {"token": token}, client)

    async def metadata(self) -> dict[str, Any]:
        if self._metadata is None:
            self._metadata = await self._http.metadata(self.config.issuer) if self.config.issuer else {}
        return self._metadata

    async def endpoint(self, name: str, configured: str = "") -> str:
        url = configured or (await self.metadata()).get(name)
        if not isinstance(url, str) or not is_secure(url):
            raise Unreachable(f"{self.id} has no {name} on HTTPS")
        return url

    async def _consent(self) -> dict[str, str]:
        """OpenID Connect gives a refresh token only after asking for consent.

        Entra ID, whose metadata names its cloud, gives one anyway. Asked for consent, it stops every user
        who may not consent for themselves.
        """
        if "offline_access" not in self.config.scopes or "cloud_instance_name" in await self.metadata():
            return {}
        return {"prompt": "consent"}

    async def _post(self, url: str, form: dict[str, str], client: Client) -> tuple[int, dict[str, Any]]:
        client_id, secret = client if client[0] else self._client
        method = f"client_secret_{self.config.client_auth or 'basic'}" if secret else "none"
        await _import_messages()
        from toolway.oauth import messages

        return await self._http.request(
            "POST", url, **messages.form_post(url, form, client_id, secret, method)
        )

    async def _token(self, form: dict[str, str], client: Client = ("", "")) -> Tokens:
        url = await self.endpoint("token_endpoint", self.config.token_url)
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
        refresh, id_token, scope = (
            str(reply.get(key) or "") for key in ("refresh_token", "id_token", "scope")
        )
        return Tokens(access, refresh, seconds, id_token, scope)


async def _import_messages() -> None:
    """The import takes far longer than a call may be held up, so it runs in a thread."""
    await asyncio.to_thread(importlib.import_module, "toolway.oauth.messages")


def _present(fields: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in fields.items() if value}
