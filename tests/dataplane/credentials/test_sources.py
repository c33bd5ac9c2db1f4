import asyncio
import base64
import json
import time

import jwt
import pytest

from dataplane.errors import BackendError, Refused
from tests.dataplane.credentials.world import build, serve
from tests.support.servers.authority import Authority
from tests.support.snapshots import Clock
from toolway.identity import ANONYMOUS, Caller

pytestmark = pytest.mark.anyio
ADA = Caller(
    "identity:ada", groups=("ops",), claims={"email": "ada@example.com", "salary": 1}, token="her-key"
)


@pytest.fixture
def authority():
    with Authority() as server:
        yield server


def client(authority, **fields):
    return {"issuer": authority.url, "client_id": "gate way", "client_secret": {"value": "s:3"}} | fields


@pytest.mark.parametrize(
    ("credential", "headers", "api_key"),
    [
        ({"bearer": {"value": "t"}}, {"authorization": "Bearer t"}, None),
        ({"basic": {"username": "é", "password": {"value": "p"}}}, {"authorization": "Basic w6k6cA=="}, None),
        ({"header": {"name": "X-Key", "value": {"value": "k"}}}, {"x-key": "k"}, None),
        ({"api_key": {"value": "k"}}, {}, "k"),
    ],
)
async def test_a_static_credential_goes_beside_the_static_headers(credential, headers, api_key):
    _, source = build(credential=credential, headers={"X-Tenant": {"value": "a"}})
    authorization = await source.authorization(ADA)
    assert (authorization.headers, authorization.api_key) == ({"x-tenant": "a"} | headers, api_key)
    assert repr(authorization) == "Authorization()"
    assert not source.rejected(ADA, authorization)


async def test_many_waiting_calls_share_one_token_even_if_the_first_leaves(authority):
    _, source = build(credential={"client_credentials": client(authority, scopes=["a", "b"])})
    first, *others = [asyncio.create_task(source.authorization(ADA)) for _ in range(50)]
    await asyncio.sleep(0)
    first.cancel()
    assert len(set(await asyncio.gather(*others))) == 1
    (asked,) = authority.requests
    assert (asked["scope"], asked["resource"]) == ("a b", "https://mail.example.com/mcp")
    assert base64.b64decode(asked["authorization"].split()[1]) == b"gate%20way:s%3A3"


async def test_a_token_is_renewed_before_it_expires_without_holding_up_a_call(authority):
    clock = Clock()
    _, source = build(clock, credential={"client_credentials": client(authority, client_auth="post")})
    old = await source.authorization(ADA)
    clock.now = 590
    assert await source.authorization(ADA) is old
    while await source.authorization(ADA) is old:
        await asyncio.sleep(0.01)
    assert [asked["client_secret"] for asked in authority.requests] == ["s:3", "s:3"]


@pytest.mark.parametrize(
    ("offered", "fields", "is_in_form"),
    [
        (["client_secret_post", "private_key_jwt"], {}, True),
        (["client_secret_post", "client_secret_basic"], {}, False),
        (["client_secret_post"], {"client_auth": "basic"}, False),
        (None, {}, False),
    ],
)
async def test_the_secret_goes_where_the_servers_metadata_takes_it(authority, offered, fields, is_in_form):
    authority.more_metadata = {"token_endpoint_auth_methods_supported": offered}
    _, source = build(credential={"client_credentials": client(authority, **fields)})
    await source.authorization(ADA)
    (asked,) = authority.requests
    assert ("client_secret" in asked, asked["authorization"] is None) == (is_in_form, is_in_form)


async def test_a_rejected_token_is_replaced_once_and_not_for_every_call(authority):
    _, source = build(Clock(), credential={"client_credentials": client(authority)})
    old = await source.authorization(ADA)
    assert source.rejected(ADA, old)
    new = await source.authorization(ADA)
    assert source.rejected(ADA, old)
    assert not source.rejected(ADA, new)
    assert await source.authorization(ADA) is new is not old


async def test_a_server_that_is_down_fails_the_call_unsent_and_gives_away_no_address(authority):
    authority.down = True
    _, source = build(credential={"client_credentials": client(authority)})
    with pytest.raises(BackendError) as caught:
        await source.authorization(ADA)
    assert (str(caught.value), caught.value.sent) == (
        "The authorization server of mail cannot be reached.",
        False,
    )


async def test_exchanged_tokens_never_cross_users_and_api_keys_are_never_offered(authority):
    _, source = build(
        credential={"token_exchange": client(authority)}, discovery_credential={"bearer": {"value": "list"}}
    )
    callers = [Caller(f"jwt:corp/{name}", token=authority.jwt(name)) for name in ("ada", "bob")] * 10
    authorizations = await asyncio.gather(*map(source.authorization, callers))
    assert [authorization.headers["authorization"][:10] for authorization in authorizations] == [
        "Bearer ada",
        "Bearer bob",
    ] * 10
    assert (await source.authorization(None)).headers == {"authorization": "Bearer list"}
    for caller in (ADA, ANONYMOUS):
        with pytest.raises(Refused, match="needs a JWT"):
            await source.authorization(caller)
    assert len(authority.requests) == 2


async def test_a_backend_can_verify_who_is_calling_with_the_published_keys():
    clock = Clock(time.time() - 200)
    credentials, source = build(clock, assert_identity=True, credential={"bearer": {"value": "t"}})
    old = await source.authorization(ADA)
    assert await source.authorization(ADA) is old
    clock.now += 200
    token = (await source.authorization(ADA)).headers["x-toolway-identity"]
    assert token != old.headers["x-toolway-identity"]
    _, _, body = await serve(credentials, "/.well-known/jwks.json")
    (key,) = json.loads(body)["keys"]
    assert "d" not in key
    claims = jwt.decode(token, jwt.PyJWK(key), ["ES256"], audience="mail", issuer="https://tools.example.com")
    assert (claims["sub"], claims["groups"], claims["email"]) == ("identity:ada", ["ops"], "ada@example.com")
    assert "salary" not in claims
