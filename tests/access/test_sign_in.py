"""The official client and a real OAuth server, from the first 401 to a call under each user's own token."""

import asyncio
import contextlib
import html
import re

import httpx
import httpx2
import jwt
import mcp
import pytest
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from tests.access.kit import Backends
from tests.support.gateway import Gateway, free_port
from tests.support.servers.oidc import CLIENT, SECRET, Oidc

pytestmark = pytest.mark.anyio


class Protected(Backends):
    """Admits only the provider's tokens for itself."""

    def __init__(self, issuer):
        super().__init__()
        self.issuer, self.keys, self.seen, self.revoked = (
            issuer,
            jwt.PyJWKClient(f"{issuer}/jwks"),
            set(),
            set(),
        )

    def admits(self, headers):
        token = headers.get("authorization", "").removeprefix("Bearer ")
        with contextlib.suppress(jwt.PyJWTError):
            key, audience = (
                self.keys.get_signing_key_from_jwt(token),
                [f"{self.url}/bank", f"{self.url}/docs"],
            )
            self.seen.add(token)
            if token not in self.revoked:
                return jwt.decode(token, key, ["RS256"], audience=audience, issuer=self.issuer)["sub"]
        return None


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    port = free_port()
    issuer = f"http://127.0.0.1:{port}"
    client = {
        "issuer": issuer,
        "client_id": CLIENT,
        "client_secret": {"env": "SECRET"},
        "scopes": ["tools"],
    }
    with Protected(issuer) as backend:
        config = {
            "backends": [
                backend.config(
                    "bank", credential={"oauth": client | {"scopes": ["tools", "offline_access"]}}
                ),
                backend.config("docs", credential={"client_credentials": client}),
            ],
            "issuers": [{"name": "corp", "url": issuer, "scopes": ["tools"]}],
            "policies": [
                {"name": "staff", "subjects": ["jwt:corp/*"], "allow": ["*__read_*"]},
                {"name": "finance", "subjects": ["group:finance"], "allow": ["bank__refund"]},
            ],
        }
        gateway = Gateway(config, {"SECRET": SECRET}, ["--workers", "2"])
        callback = gateway.url.replace("/mcp", "/oauth/callback/bank")
        folder, groups = tmp_path_factory.mktemp("provider"), {"ada": ["finance"]}
        with Oidc(port, issuer, callback, folder, groups=groups, scopes=["tools"]), gateway:
            yield gateway, backend


async def browse(url, user):
    """Do as a person would: follow the link, sign in and agree. Gives the last page."""
    async with httpx.AsyncClient(follow_redirects=True, verify=False, trust_env=False, timeout=60) as browser:
        page = await browser.get(url)
        if link := re.search('id="continue" href="(.*?)"', page.text):
            page = await browser.get(html.unescape(link[1]))
        while prompt := re.search('name="prompt" value="(.*?)"', page.text):
            page = await browser.post(page.url, data={"prompt": prompt[1], "login": user, "password": "any"})
        assert page.status_code == 200, page.text
        return page.text


@contextlib.asynccontextmanager
async def signed_in(url, user, mode):
    visits = []

    async def open_url(address):
        visits.append(asyncio.create_task(browse(address, user)))

    async with (
        httpx2.AsyncClient(auth=BrowserAuth("test", open_url=open_url), timeout=60, trust_env=False) as http,
        mcp.Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        yield client
    assert len(await asyncio.gather(*visits)) == 1


async def text(client, name, **arguments):
    return (await client.call_tool(name, arguments)).content[0].text


async def names(client):
    return sorted(tool.name for tool in (await client.list_tools()).tools)


def test_clients_of_2025_03_26_find_the_issuer_at_the_gateways_root(world):
    gateway, backend = world
    reply = httpx.get(gateway.url.replace("/mcp", "/.well-known/oauth-authorization-server"), trust_env=False)
    assert reply.json()["token_endpoint"] == f"{backend.issuer}/token"


async def test_two_users_sign_in_and_reach_one_backend_under_their_own_tokens(world):
    gateway, backend = world
    async with signed_in(gateway.url, "ada", "legacy") as ada, signed_in(gateway.url, "bob", "auto") as bob:
        users = {"ada": ada, "bob": bob}
        for user, client in users.items():
            assert await names(client) == ["bank__connect", "docs__read_page"]
            assert await text(client, "docs__read_page") == "done for gateway"
            page = await browse(re.search(r"http\S+", await text(client, "bank__connect"))[0], user)
            assert f"jwt:corp/{user}" in page
            assert "is connected" in await text(
                client, "bank__connect", code=re.search('id="code">(.*?)<', page)[1]
            )
        assert await names(ada) == ["bank__connect", "bank__read_balance", "bank__refund", "docs__read_page"]
        assert await names(bob) == ["bank__connect", "bank__read_balance", "docs__read_page"]

        async def everyone_is_themselves():
            answers = await asyncio.gather(*(text(c, "bank__read_balance") for c in [*users.values()] * 5))
            assert answers == ["done for ada", "done for bob"] * 5

        await everyone_is_themselves()
        # The provider ends a grant whose refresh token comes twice, so this holds only if each is spent once.
        backend.revoked |= backend.seen
        await everyone_is_themselves()
        assert await text(ada, "docs__read_page") == "done for gateway"

        await text(bob, "bank__connect", disconnect=True)
        assert "must connect" in await text(bob, "bank__connect")
        assert await text(ada, "bank__refund") == "done for ada"
    audiences = {jwt.decode(token, options={"verify_signature": False})["aud"] for token in backend.seen}
    assert audiences == {f"{backend.url}/bank", f"{backend.url}/docs"}
    assert not any(token in gateway.output() for token in backend.seen)
