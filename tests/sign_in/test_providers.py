"""The recipes of docs/access/sign-in.md, each against a stand-in for its provider."""

import pytest

from tests.access.kit import Client
from tests.sign_in.issuers import CLIENT
from tests.sign_in.kit import App, tools
from tests.support.gateway import wait_until

PROVIDERS = ["entra", "cognito", "google", "okta", "keycloak"]
READS = ["bank__read_balance"]
ENTRA = {"oid": "1", "tid": "tenant", "groups": ["finance", "refunds"]}


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_user_signs_in_stays_signed_in_and_is_out_once_they_have_left(world, provider):
    app, user = App(world), world.issuers.hire("finance")
    tokens = app.sign_in(user, provider)
    for _ in range(2):
        assert tools(world, tokens) == READS
        tokens = app.refresh(tokens)
    del world.issuers.groups[user]
    assert app.refresh(tokens)["error"] == "invalid_grant"


def test_a_group_that_only_user_info_told_is_lost_at_a_refresh(world):
    app, user = App(world), world.issuers.hire("finance")
    tokens = app.sign_in(user, "okta")
    world.issuers.groups[user] = []
    assert tools(world, app.refresh(tokens)) == []


def test_a_scope_that_cognito_names_only_in_its_access_token_is_granted_and_kept(world):
    def refund(tokens):
        return Client(world.gateway.url, tokens["access_token"]).post("tools/call", name="bank__refund")

    app, user = App(world), world.issuers.hire("refunds")
    assert refund(app.sign_in(user, "cognito")).status_code == 403
    tokens = app.sign_in(user, "cognito", scope="write")
    assert "done for" in refund(tokens).text
    assert "done for" in refund(app.refresh(tokens)).text


def test_a_google_account_of_another_domain_gets_nothing(world, monkeypatch):
    monkeypatch.setattr(world.issuers, "twist", {"hd": None})
    assert tools(world, App(world).sign_in(world.issuers.hire(), "google")) == []


@pytest.mark.parametrize("provider", PROVIDERS)
def test_an_id_token_is_no_access_token(world, provider):
    token = world.issuers.id_token(provider, world.issuers.hire("finance"))
    assert tools(world, token) == "The token is an ID token. Send the access token that came with it."


@pytest.mark.parametrize(
    ("provider", "claims"),
    [
        ("entra", ENTRA | {"groups": ["finance"], "aud": CLIENT, "azp": CLIENT, "azpacr": "1", "ver": "2.0"}),
        (
            "entra",
            ENTRA
            | {"iss": "https://sts.windows.net/tenant/", "aud": f"api://{CLIENT}", "groups": ["finance"]}
            | {"appid": "desktop", "amr": ["pwd"], "scp": "read", "ver": "1.0"},
        ),
        ("cognito", {"aud": None, "client_id": CLIENT, "token_use": "access", "cognito:groups": ["finance"]}),
        ("okta", {"aud": "api://default", "cid": "desktop", "scp": ["openid"], "groups": ["finance"]}),
        (
            "keycloak",
            {"aud": [CLIENT], "typ": "Bearer", "nonce": "1", "realm_access": {"roles": ["finance"]}},
        ),
    ],
)
def test_the_providers_own_access_tokens_are_accepted(world, provider, claims):
    token = world.issuers.jwt(**{"iss": f"{world.issuers.url}/{provider}"} | claims)
    assert tools(world, token) == READS


def test_cognitos_token_for_another_client_is_refused(world):
    token = world.issuers.jwt(
        iss=f"{world.issuers.url}/cognito", aud=CLIENT, client_id="other", token_use="access"
    )
    assert tools(world, token) == "The token's audience is not this gateway."


def test_entra_is_asked_for_a_scope_in_its_long_form(world):
    def refund(scopes):
        token = world.issuers.jwt(iss=f"{world.issuers.url}/entra", aud=CLIENT, scp=scopes, **ENTRA)
        return Client(world.gateway.url, token).post("tools/call", name="bank__refund")

    assert f'scope="api://{CLIENT}/read api://{CLIENT}/write"' in refund("read").headers["www-authenticate"]
    assert refund("read write").status_code == 200


def test_a_token_for_an_endpoint_with_options_is_accepted(world):
    issuer, audience = f"{world.issuers.url}/corp", f"{world.gateway.url}?tools=all"
    assert tools(world, world.issuers.jwt(iss=issuer, aud=audience, groups=["finance"])) == READS


def test_the_client_config_that_up_prints_has_no_key(world):
    """A client that is given a header would send that, and never sign in."""
    assert "Authorization" not in wait_until(lambda: world.gateway.output().partition("mcpServers")[2])
