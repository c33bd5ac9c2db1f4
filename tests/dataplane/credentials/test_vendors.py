"""The recipes of docs/backends/credential-recipes.md, against stand-ins for the vendors."""

import base64
import datetime
import hashlib
import json
import time
from urllib.parse import parse_qsl, urlsplit

import jwt
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from dataplane.errors import BackendError, Refused
from tests.dataplane.credentials.world import ADA, build, opened
from tests.support.servers.authority import Authority, JsonServer
from tests.support.snapshots import Clock
from toolway.identity import Caller

pytestmark = pytest.mark.anyio
JWT_BEARER = "urn:ietf:params:oauth:grant-type:jwt-bearer"


class Entra(Authority):
    """Its metadata names a cloud, and at `common` a placeholder for the issuer. It takes no `resource`."""

    certificate = None

    def answer(self, method, path, headers, body):
        form = dict(parse_qsl(body))
        if path.endswith("/v2.0/.well-known/openid-configuration"):
            tenant = path.split("/")[1].replace("common", "{tenantid}")
            urls = {f"{name}_endpoint": f"{self.url}/{name}" for name in ("token", "authorization")}
            return 200, urls | {"issuer": f"{self.url}/{tenant}/v2.0", "cloud_instance_name": "cloud.test"}
        if "resource" in form:
            return 400, {"error": "invalid_target", "error_description": "AADSTS9010010"}
        if "client_assertion" in form and not self._is_proven(form):
            return 401, {"error": "invalid_client"}
        return super().answer(method, path, headers, body)

    def approve(self, url, user):
        asked = dict(parse_qsl(urlsplit(url).query))
        assert asked.get("prompt") != "consent", (
            "A user who may not consent is asked for an admin's approval."
        )
        assert "resource" not in asked
        return super().approve(url, user).partition("&iss=")[0]

    def _is_proven(self, form):
        proof, der = form["client_assertion"], self.certificate.public_bytes(serialization.Encoding.DER)
        wanted = {"require": ["jti", "nbf", "exp"]}
        claims = jwt.decode(
            proof, self.certificate.public_key(), ["RS256"], wanted, audience=f"{self.url}/token"
        )
        thumbprint = base64.urlsafe_b64decode(jwt.get_unverified_header(proof)["x5t"] + "=")
        return (
            thumbprint == hashlib.sha1(der).digest() and claims["iss"] == claims["sub"] == form["client_id"]
        )

    def _user(self, form):
        if form["grant_type"] == JWT_BEARER:
            is_whole = form["requested_token_use"] == "on_behalf_of" and form["scope"]
            key = self.keys["first"].public_key()
            return (
                jwt.decode(form["assertion"], key, ["ES256"], audience="toolway")["sub"] if is_whole else None
            )
        return super()._user(form) if form["grant_type"] in ("authorization_code", "refresh_token") else None


class Slack(Authority):
    """It answers 200 whatever happens. A user's token is nested at first, and on top after a refresh."""

    dead = "invalid_refresh_token"

    def answer(self, method, path, headers, body):
        status, reply = super().answer(method, path, headers, body)
        if status != 200:
            return 200, {"ok": False, "error": self.dead}
        if "grant_type=authorization_code" in body:
            reply = {"access_token": "xoxb-shared", "token_type": "bot", "authed_user": reply | {"id": "U1"}}
        return 200, reply | {"ok": True}


class Google(JsonServer):
    def __init__(self, key):
        super().__init__()
        self.key, self.claims = key, []

    def answer(self, method, path, headers, body):
        form = dict(parse_qsl(body))
        assert form.keys() == {"grant_type", "assertion"} and "authorization" not in headers
        assert (form["grant_type"], jwt.get_unverified_header(form["assertion"])["kid"]) == (JWT_BEARER, "k1")
        claims = jwt.decode(form["assertion"], self.key, ["RS256"], audience=f"{self.url}/token")
        assert claims["exp"] - claims["iat"] <= 3600
        self.claims.append(claims)
        if "target_audience" in claims:
            return 200, {"id_token": "an-id-token"}
        return 200, {"access_token": "an-access-token", "expires_in": 3599, "token_type": "Bearer"}


def certificate_of(key):
    name, now = x509.Name.from_rfc4514_string("CN=toolway"), datetime.datetime.now(datetime.UTC)
    ends = now + datetime.timedelta(1)
    return x509.CertificateBuilder(name, name, key.public_key(), 1, now, ends).sign(key, hashes.SHA256())


async def bearer(source, caller=ADA):
    return (await source.authorization(caller)).headers["authorization"].removeprefix("Bearer ")


@pytest.mark.parametrize("proof", ["secret", "certificate"])
async def test_entra_gives_each_caller_a_token_on_their_behalf(proof, rsa_key):
    with Entra() as entra:
        entra.certificate = certificate_of(rsa_key[0])
        pem = entra.certificate.public_bytes(serialization.Encoding.PEM).decode()
        proofs = {
            "secret": {"client_secret": {"value": "hush"}},
            "certificate": {"private_key": {"value": rsa_key[1]}, "certificate": {"value": pem}},
        }
        client = {"issuer": f"{entra.url}/tenant/v2.0", "client_id": "toolway", "scopes": ["api://hr/read"]}
        _, source = build(credential={"on_behalf_of": client | proofs[proof]})
        for name in ("ada", "bob"):
            assert (await bearer(source, Caller(f"jwt:corp/{name}", token=entra.jwt(name)))).startswith(name)
        assert all(("client_assertion" in form) == (proof == "certificate") for form in entra.requests)


@pytest.mark.parametrize("kind", ["on_behalf_of", "token_exchange"])
async def test_the_gateways_own_token_is_offered_to_no_authorization_server(kind):
    with Authority() as server:
        _, source = build(credential={kind: {"issuer": server.url, "client_id": "toolway"}})
        with pytest.raises(Refused, match="`oauth` credential"):
            await bearer(source, Caller("jwt:corp/ada", token=server.jwt(), sign_in="1"))
        assert server.requests == []


async def test_users_of_any_tenant_connect_at_entra_without_a_resource_or_forced_consent(tmp_path):
    async with opened(tmp_path, Entra) as world:
        url = world.authority.url
        client = world.oauth | {"issuer": f"{url}/common/v2.0", "scopes": ["Mail.Read", "offline_access"]}
        await world.mount({"oauth": client})
        status, page = await world.visit(await world.link(ADA))
        assert (status, "{tenantid}" in page, "metadata_issuer" in page) == (502, True, True)
        await world.mount({"oauth": client | {"metadata_issuer": url + "/{tenantid}/v2.0"}})
        await world.connect(ADA)
        world.clock.now += 601
        assert (await world.token(ADA)).startswith("ada")


@pytest.mark.parametrize("dead", ["invalid_refresh_token", "bad_refresh_token", "interaction_required"])
async def test_slack_gives_the_users_own_token_and_a_dead_grant_asks_again(tmp_path, dead):
    async with opened(tmp_path, Slack) as world:
        slack, world.authority.dead = world.authority, dead
        urls = {"token_url": f"{slack.url}/token", "authorization_url": f"{slack.url}/authorize"}
        client = world.oauth | urls | {"issuer": "", "params": {"user_scope": "search:read,chat:write"}}
        await world.mount({"oauth": client})
        assert "user_scope=search%3Aread%2Cchat%3Awrite" in (await world.visit(await world.link(ADA)))[1]
        await world.connect(ADA)
        first = await world.token(ADA)
        world.clock.now += 601
        second = await world.token(ADA)
        assert (first[:3], second[:3], first == second) == ("ada", "ada", False)
        slack.end_grants()
        world.clock.now += 601
        for worker in (0, 1, 0, 1):
            with pytest.raises(Refused, match=r"has expired or was revoked.*\nhttps://"):
                await world.token(ADA, worker)
        assert len(slack.grants("refresh_token")) == 2
        await world.connect(ADA)
        assert await world.token(ADA)


async def test_any_other_refusal_keeps_the_account_pauses_and_still_offers_a_link(tmp_path):
    async with opened(tmp_path, Slack) as world:
        slack, world.authority.dead = world.authority, "internal_error"
        urls = {"token_url": f"{slack.url}/token", "authorization_url": f"{slack.url}/authorize"}
        await world.mount({"oauth": world.oauth | urls | {"issuer": ""}})
        await world.connect(ADA)
        slack.end_grants()
        for expected in (1, 2):
            world.clock.now += 601
            for _ in range(3):
                with pytest.raises(BackendError, match="internal_error"):
                    await world.token(ADA)
            assert len(slack.grants("refresh_token")) == expected
        is_connected, text = await world.tool(ADA)
        assert (is_connected, "/connect/" in text) == (False, True)


@pytest.mark.parametrize(
    ("fields", "claims", "token"),
    [
        ({}, {"scope": "https://www.googleapis.com/auth/cloud-platform"}, "an-access-token"),
        (
            {"scopes": ["a", "b"], "subject": "a@b.test"},
            {"scope": "a b", "sub": "a@b.test"},
            "an-access-token",
        ),
        ({"audience": "https://run.test"}, {"target_audience": "https://run.test"}, "an-id-token"),
    ],
)
async def test_a_service_account_of_google_signs_for_its_token(rsa_key, fields, claims, token):
    with Google(rsa_key[0].public_key()) as google:
        key = {"type": "service_account", "client_email": "bot@project.test", "private_key_id": "k1"}
        key |= {"private_key": rsa_key[1], "token_uri": f"{google.url}/token"}
        account = {"key": {"value": json.dumps(key, indent=2)}} | fields
        _, source = build(Clock(time.time()), credential={"google_service_account": account})
        assert await bearer(source) == await bearer(source) == token
        (signed,) = google.claims
        own = {name: value for name, value in signed.items() if name not in ("aud", "iat", "exp")}
        assert own == claims | {"iss": "bot@project.test"}
