import asyncio
import base64
import dataclasses
import json
import time
from datetime import UTC, datetime

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.servers.authority import Authority
from tests.support.snapshots import Clock, snapshot
from toolway.identity import ANONYMOUS, Authenticator, IssuerUnavailable, Unauthenticated, hash_key, issuers
from toolway.identity.claims import is_id_token
from toolway.v1.access_pb2 import Issuer

pytestmark = pytest.mark.anyio
GATEWAY = "https://tools.example.com"


def stored(key):
    return {"sealed": base64.b64encode(hash_key(key)).decode()}


def identity(name, key, **fields):
    return {"name": name, "api_key": stored(key), **fields}


async def refusal(authenticator, token):
    with pytest.raises(Unauthenticated) as caught:
        await authenticator.authenticate(token)
    return caught.value


async def test_a_key_names_its_identity_and_nothing_else_does():
    keys = Authenticator(snapshot(identities=[identity("ada", "k1", groups=["ops"]), {"name": "keyless"}]))
    caller = await keys.authenticate("k1")
    assert (caller.subject, caller.groups) == ("identity:ada", ("ops",))
    assert await keys.authenticate("k1") is caller
    assert "k1" not in repr(caller)
    for token in (None, "", "k2", "k1 ", "a.b.c", "\ud800", "x" * 100_000, hash_key("k1").hex()):
        await refusal(keys, token)


async def test_no_token_is_anonymous_only_if_a_policy_allows_that_and_a_bad_one_never_is():
    rule = {"name": "open", "subjects": ["anonymous"]}
    opened = Authenticator(snapshot(policies=[rule | {"allow": ["*"]}]))
    assert await opened.authenticate(None) is ANONYMOUS
    await refusal(opened, "wrong")
    assert "the word Bearer" in str(await refusal(opened, ""))
    await refusal(Authenticator(snapshot(policies=[rule | {"deny": ["*"]}])), None)


async def test_an_old_key_works_beside_the_new_one_until_it_expires():
    clock = Clock(datetime(2030, 1, 31, tzinfo=UTC).timestamp() - 1)
    old = {"key": stored("old"), "expires": "2030-01-31"}
    ada = identity("ada", "new", api_keys=[old], expires="2030-02-01T01:00:00+01:00")
    keys = Authenticator(snapshot(identities=[ada]), clock=clock)
    assert {(await keys.authenticate(key)).subject for key in ("old", "new")} == {"identity:ada"}
    clock.now += 1
    assert "expired" in str(await refusal(keys, "old"))
    await keys.authenticate("new")
    clock.now += 24 * 3600
    await refusal(keys, "new")


async def test_a_new_version_forgets_what_changed_and_keeps_the_rest():
    before = snapshot(identities=[identity(name, f"key-{name}") for name in "abcd"])
    first = Authenticator(before)
    callers = {name: await first.authenticate(f"key-{name}") for name in "abcd"}
    changed = [identity("b", "key-d"), identity("c", "key-c", groups=["ops"])]
    after = snapshot(identities=changed)
    after.identities["a"] = before.identities["a"]
    second = Authenticator(after, None, first)
    assert await second.authenticate("key-a") is callers["a"]
    await refusal(second, "key-b")
    assert (await second.authenticate("key-c")).groups == ("ops",)
    assert (await second.authenticate("key-d")).subject == "identity:b"


async def test_a_key_that_two_identities_hold_admits_neither():
    await refusal(Authenticator(snapshot(identities=[identity("a", "same"), identity("b", "same")])), "same")


@pytest.fixture
def authority():
    with Authority() as server:
        yield server


def trusting(authority, clock=time.time, gateway=GATEWAY, **fields):
    issuer = {"name": "corp", "url": authority.url, "audiences": ["toolway"]} | fields
    return Authenticator(snapshot(issuers=[issuer]), gateway, clock=clock)


async def test_a_jwt_needs_no_account_and_brings_its_groups_and_scopes(authority):
    tokens = trusting(
        authority,
        groups_claim="realm.roles",
        groups_prefix="corp-",
        implied_scopes={"admin": "write", "write": "read"},
    )
    token = authority.jwt("identity:ada", realm={"roles": ["ops", 7]}, scope="openid admin")
    caller = await tokens.authenticate(token)
    assert (caller.subject, caller.groups) == ("jwt:corp/identity:ada", ("corp-ops",))
    assert caller.scopes == ("admin", "openid", "read", "write")
    assert await tokens.authenticate(token) is caller


async def test_forged_expired_and_misdirected_jwts_are_refused(authority):
    tokens = trusting(authority)
    good = authority.jwt()
    claims = jwt.decode(good, options={"verify_signature": False})
    public = json.dumps(jwt.algorithms.ECAlgorithm.to_jwk(authority.keys["first"].public_key(), True))

    def with_header(**header):
        return (
            base64.urlsafe_b64encode(json.dumps(header).encode()).rstrip(b"=").decode()
            + good[good.index(".") :]
        )

    for token in (
        authority.jwt(key=ec.generate_private_key(ec.SECP256R1())),
        jwt.encode(claims, None, "none"),
        jwt.encode(claims, base64.b64encode(public.encode()), "HS256", headers={"kid": "first"}),
        with_header(alg="RS256", kid="first"),
        with_header(alg=["ES256"], kid={}),
        authority.jwt(exp=int(time.time()) - 120),
        authority.jwt(exp=None),
        authority.jwt(exp="soon"),
        authority.jwt(nbf=int(time.time()) + 3600),
        authority.jwt(aud="another-service"),
        authority.jwt(aud={"toolway": 1}),
        authority.jwt(aud=None),
        authority.jwt(sub=None),
        authority.jwt(iss=authority.url + "/other"),
        good[:-8],
    ):
        error = await refusal(tokens, token)
        assert type(error) is Unauthenticated
    await refusal(trusting(authority, algorithms=["RS256"]), good)
    await refusal(
        trusting(authority, subject_claim="email"), authority.jwt(email="a@b.c", email_verified=False)
    )
    await tokens.authenticate(good)


async def test_without_configured_audiences_a_token_must_name_this_gateway(authority):
    tokens = trusting(authority, audiences=[])
    for path in ("", "/", "/mcp", "/mcp/pets", "/sse"):
        await tokens.authenticate(authority.jwt(aud=["other", GATEWAY + path]))
    for audience in (
        GATEWAY + ".example.net/mcp",
        GATEWAY + "/billing",
        GATEWAY + ":8443/mcp",
        "toolway",
        "",
    ):
        await refusal(tokens, authority.jwt(aud=audience))
    await refusal(trusting(authority, gateway=None, audiences=[]), authority.jwt(aud=GATEWAY))


async def test_a_remembered_jwt_still_expires(authority):
    clock = Clock(time.time())
    tokens, token = trusting(authority, clock), authority.jwt(exp=int(clock.now) + 10)
    await tokens.authenticate(token)
    clock.now += 45
    assert "expired" in str(await refusal(tokens, token))


async def test_keys_are_fetched_once_and_follow_a_rotation(authority):
    clock = Clock(time.time())
    tokens, old = trusting(authority, clock), authority.jwt(exp=int(clock.now) + 9999)
    await asyncio.gather(*(tokens.authenticate(authority.jwt(str(n))) for n in range(20)))
    await tokens.authenticate(old)
    for number in range(20):
        await refusal(tokens, authority.jwt(kid=str(number), key=authority.keys["first"]))
    assert authority.key_fetches == 1
    authority.add_key("second")
    del authority.keys["first"]
    clock.now += issuers.REFETCH_SECONDS
    await tokens.authenticate(authority.jwt(kid="second"))
    clock.now += 60
    await refusal(tokens, old)


async def test_an_issuer_that_is_down_keeps_its_known_keys_and_is_not_mistaken_for_a_bad_token(authority):
    clock = Clock(time.time())
    tokens = trusting(authority, clock)
    await tokens.authenticate(authority.jwt())
    authority.down = True
    clock.now += issuers.KEYS_FRESH_SECONDS + 1
    await tokens.authenticate(authority.jwt("bob"))
    assert isinstance(await refusal(trusting(authority), authority.jwt()), IssuerUnavailable)


async def test_removing_an_issuer_ends_its_tokens(authority):
    first, token = trusting(authority), authority.jwt()
    await first.authenticate(token)
    await refusal(Authenticator(snapshot(), GATEWAY, first), token)


STAFF = {"name": "staff", "subjects": ["group:staff"], "allow": ["*"]}
GROUP_RULES = [
    {"policies": [{"name": "out", "subjects": ["group:outside"], "deny": ["*"]}]},
    {"policies": [STAFF | {"name": "out", "when": "!('outside' in caller.groups)"}]},
    {"limits": [{"name": "out", "subjects": ["group:outside"], "rate": "1/second"}]},
]


@pytest.mark.parametrize(
    ("path", "claims", "is_whole"),
    [
        ("groups", {}, True),
        ("groups", {"groups": "Domain Users", "_claim_names": {"address": "src1"}}, True),
        ("roles", {"roles": ["ops"], "hasgroups": True}, True),
        ("realm.roles", {"realm": {}}, True),
        ("groups", {"_claim_names": {"groups": "src1"}}, False),
        ("groups", {"hasgroups": True}, False),
        ("groups", {"groups": {"outside": True}}, False),
        ("groups", {"groups": ["staff", {"name": "outside"}]}, False),
        ("groups", {"groups": '["outside"]'}, False),
        ("realm.roles", {"realm": "roles"}, False),
        ("realm.roles", {"realm": {"roles": 7}}, False),
        ("realm.roles", {"_claim_names": {"realm": "src1"}}, False),
    ],
)
async def test_a_token_with_unknown_groups_is_refused_once_a_rule_holds_a_group_back(
    authority, path, claims, is_whole
):
    issuer = {"name": "corp", "url": authority.url, "audiences": ["toolway"], "groups_claim": path}
    before, token = snapshot(issuers=[issuer], policies=[STAFF]), authority.jwt("ada", **claims)
    lenient = Authenticator(before)
    await lenient.authenticate(token)
    for rule in GROUP_RULES:
        after = dataclasses.replace(snapshot(**rule), issuers=before.issuers, identities=before.identities)
        strict = Authenticator(after, None, lenient)
        if is_whole:
            await strict.authenticate(token)
        else:
            assert "/out depends" in str(await refusal(strict, token))


URL = "https://mcp.example.com/mcp"
ID_TOKENS = {
    "ad fs": {"appid": "app", "auth_time": 1},
    "auth0": {"nickname": "ada"},
    "gitea": {"picture": "https://git.example.com/ada.png"},
    "google, across clients": {"azp": "android", "email_verified": True},
    "oracle": {"tok_type": "IT", "aud": ["https://identity.example.com/", "app"]},
    "pingam": {"tokenName": "id_token"},
    "zitadel": {"client_id": "app", "azp": "app", "auth_time": 1},
    "with a nonce": {"client_id": "other", "nonce": "1", "aud": URL},
}
ACCESS_TOKENS = {
    "ad fs": {"appid": "desktop", "auth_time": 1},
    "authentik": {"azp": "app", "nonce": "1", "scope": "openid"},
    "google, of a service account": {"azp": "ada", "email_verified": True},
    "kubernetes": {"kubernetes.io": {"namespace": "agents"}},
    "with a session": {"sid": "1", "aud": URL},
    "zitadel": {"client_id": "app"},
}


@pytest.mark.parametrize(("shapes", "is_one"), [(ID_TOKENS, True), (ACCESS_TOKENS, False)])
def test_an_id_token_is_told_from_an_access_token_in_each_providers_shape(shapes, is_one):
    for provider, own in shapes.items():
        claims = {"sub": "ada", "aud": "app"} | own
        assert is_id_token(Issuer(), {"typ": "JWT"}, claims) == is_one, provider
