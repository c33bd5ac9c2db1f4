"""`oauth: {}` against hosted MCP servers, each with a habit that real ones have."""

import html
import json
import re
from urllib.parse import parse_qsl, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataplane.credentials import NeedsConnection
from tests.dataplane.credentials.world import ADA, opened
from tests.support.openapi import recorder
from tests.support.servers.authority import Authority
from toolway.oauth.challenge import bearer_challenge
from toolway.oauth.discovery import takes_sign_in
from toolway.oauth.http import may_name

pytestmark = pytest.mark.anyio
METADATA = "/.well-known/oauth-protected-resource"


class Hosted(Authority):
    """Its token endpoint answers 201, and holds each client to the method that it was registered with."""

    def __init__(self):
        super().__init__()
        self.described, self.registered, self.method = (
            {"code_challenge_methods_supported": ["S256"]},
            [],
            None,
        )

    def answer(self, method, path, headers, body):
        if path == "/.well-known/openid-configuration":
            return 200, {"issuer": self.url, "token_endpoint": f"{self.url}/nothing"}
        if path == "/token" and self.method and "client_secret=given" not in body:
            return 401, {"error": "invalid_client"}
        status, reply = super().answer(method, path, headers, body)
        if path == "/.well-known/oauth-authorization-server":
            reply = {name: value for name, value in (reply | self.described).items() if value}
        if path == "/registration":
            self.registered.append(json.loads(body))
            if self.method:
                reply |= {"client_secret": "given", "token_endpoint_auth_method": self.method}
        return 201 if (path, status) == ("/token", 200) else status, reply


def document(**fields):
    return 200, {}, json.dumps(fields).encode()


@pytest.fixture
async def world(tmp_path):
    async with opened(tmp_path, Hosted) as made:
        with recorder() as made.server:
            made.url, challenge = (
                f"{made.server.url}/mcp",
                f'Bearer resource_metadata="{made.server.url}/about"',
            )
            made.about = {"resource": made.url, "authorization_servers": [made.authority.url]}
            made.server.replies = {
                "/mcp": (401, {"WWW-Authenticate": challenge}, b""),
                "/about": lambda _: document(**made.about),
            }
            await made.mount({"oauth": {}}, f"{made.url}?key=hush")
            yield made


async def asked_for(world, link=None):
    """The query with which a link sends its user to the authorization server."""
    _, page = await world.visit(link or await world.link(ADA))
    return dict(parse_qsl(urlsplit(html.unescape(re.search('id="continue" href="(.*?)"', page)[1])).query))


async def test_the_servers_url_is_enough_and_every_worker_keeps_to_the_registered_method(world):
    world.about["scopes_supported"], world.authority.method = ["read"], "client_secret_post"
    world.authority.described["scopes_supported"] = ["read", "offline_access"]
    asked = await asked_for(world)
    assert (asked["resource"], asked["scope"]) == (world.url, "read offline_access")
    await world.connect(ADA)
    world.clock.now += 601
    assert (await world.token(ADA, 0)).startswith("ada")
    (registered,) = world.authority.registered
    assert (registered["application_type"], registered["scope"]) == ("web", "read offline_access")


@pytest.mark.parametrize("place", [f"{METADATA}/mcp", METADATA])
async def test_metadata_is_found_at_the_well_known_paths_and_the_challenges_scopes_win(world, place):
    about = {"resource": world.server.url + "/", "authorization_servers": [world.authority.url + "/"]}
    world.server.replies = {
        "/mcp": lambda seen: (
            405 if seen.method == "POST" else 401,
            {"WWW-Authenticate": "Bearer scope=a"},
            b"",
        ),
        place: document(**about, scopes_supported=["a", "b"]),
    }
    assert await takes_sign_in(world.url)
    assert (await asked_for(world))["scope"] == "a"
    await world.connect(ADA)


async def test_a_server_without_resource_metadata_is_its_own_issuer(world):
    base = world.server.url
    own = {"issuer": base, "code_challenge_methods_supported": ["S256"]}
    own |= {f"{name}_endpoint": f"{world.authority.url}/{name}" for name in ("authorization", "registration")}
    world.server.replies = {"/mcp": (401, {}, b"")}
    assert not await takes_sign_in(world.url)
    world.server.replies["/.well-known/oauth-authorization-server"] = document(**own)
    assert await takes_sign_in(world.url)
    assert (await asked_for(world))["resource"] == world.url


async def test_a_server_that_registers_nobody_reads_the_clients_document(world):
    world.authority.described |= {
        "registration_endpoint": None,
        "client_id_metadata_document_supported": True,
    }
    asked = await asked_for(world)
    published = json.loads((await world.visit(asked["client_id"]))[1])
    assert published["client_id"] == asked["client_id"] == "https://tools.example.com/oauth/client/mail"
    assert published["redirect_uris"] == [asked["redirect_uri"]]
    await world.connect(ADA)


@pytest.mark.parametrize(
    ("about", "described", "cause", "cure"),
    [
        ({"resource": "https://bank.test/mcp"}, {}, "set `resource`", {"resource": "https://bank.test/mcp"}),
        ({"authorization_servers": "x"}, {}, "Set `issuer`", {"issuer": "{url}"}),
        ({}, {"code_challenge_methods_supported": None}, "PKCE", {"issuer": "{url}"}),
        (
            {},
            {"registration_endpoint": None},
            "registers no clients",
            {"registration_url": "{url}/registration"},
        ),
    ],
)
async def test_a_setup_that_cannot_work_names_its_cause_and_the_cure_works(
    world, about, described, cause, cure
):
    world.about |= about
    world.authority.described |= described
    status, page = await world.visit(await world.link(ADA))
    assert (status, cause in page, "hush" in page, world.authority.requests) == (502, True, False, [])
    await world.mount(
        {"oauth": {key: text.format(url=world.authority.url) for key, text in cure.items()}}, world.url
    )
    await world.connect(ADA)


async def test_a_refresh_token_never_follows_the_server_to_another_issuer(world):
    await world.connect(ADA)
    with Hosted() as other:
        world.about["authorization_servers"] = [other.url]
        world.clock.now += 601
        with pytest.raises(NeedsConnection, match="expired or was revoked"):
            await world.token(ADA, 0)
        await world.tool(ADA, disconnect=True)
        assert (other.requests, other.revoked) == ([], [])


def test_a_remote_server_cannot_name_an_address_of_the_gateways_own_machine():
    for url in ("http://127.0.0.1:1/token", "https://localhost/token", "https://169.254.0.1/token"):
        assert not may_name("https://mcp.test", url)
    assert may_name("https://mcp.test", "https://id.test")


async def test_a_scope_that_is_lacking_gives_a_link_for_it_and_the_old_ones(world):
    world.about["scopes_supported"] = ["read"]
    await world.connect(ADA)
    on_reply = (await world.source().authorization(ADA)).on_reply
    # Asking again for what was granted would lead the user in a circle.
    on_reply(ADA, 403, {"WWW-Authenticate": 'Bearer error="insufficient_scope", scope="read"'})
    with pytest.raises(NeedsConnection, match="yet to allow write") as needed:
        on_reply(ADA, 403, {"WWW-Authenticate": 'Bearer error="insufficient_scope", scope="write"'})
    assert (await asked_for(world, needed.value.url))["scope"] == "read write"
    assert [each["scope"] for each in world.authority.registered] == ["read", "read write"]


@given(st.dictionaries(st.sampled_from(["scope", "error", "realm"]), st.text('a ,="\\Bearer')))
def test_a_challenge_is_read_whatever_its_values_hold(fields):
    own = ", ".join(f"{name.title()}={json.dumps(value)}" for name, value in fields.items())
    assert bearer_challenge({"WWW-Authenticate": f'Basic realm="x", Bearer {own}, DPoP scope=y'}) == fields
