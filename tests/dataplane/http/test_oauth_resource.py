import json

import pytest

from dataplane.http.asgi import Request
from dataplane.http.oauth_resource import WELL_KNOWN, OAuthResource
from tests.support.snapshots import snapshot
from toolway.identity import Unauthenticated

CONFIG = snapshot(
    issuers=[{"name": "corp", "url": "https://id.example.com", "scopes": ["mcp", "offline_access"]}]
)
RESOURCE = OAuthResource(CONFIG, "https://tools.example.com/mcp/")


def at(target, host=""):
    path, _, query = target.partition("?")
    return Request("GET", path, query.encode(), {b"host": host.encode()})


def test_each_endpoint_is_described_under_its_own_url():
    for path, endpoint in (("", "/mcp"), ("/mcp", "/mcp"), ("/mcp/pets", "/mcp/pets"), ("/sse", "/sse")):
        document = json.loads(RESOURCE.document(at(WELL_KNOWN + path, "other.example")))
        assert document["resource"] == "https://tools.example.com" + endpoint
        assert (document["authorization_servers"], document["scopes_supported"]) == (
            ["https://id.example.com"],
            ["mcp"],
        )
    assert RESOURCE.document(at(WELL_KNOWN + "/other")) is None


def test_on_loopback_the_resource_is_spelt_as_the_client_spelt_it():
    document = OAuthResource(CONFIG, "http://127.0.0.1:8400").document(at(WELL_KNOWN, "localhost:8400"))
    assert json.loads(document)["resource"] == "http://localhost:8400/mcp"


def test_challenges_point_to_the_metadata():
    metadata = f'resource_metadata="https://tools.example.com{WELL_KNOWN}/mcp"'
    assert RESOURCE.challenge(at("/mcp")) == f'Bearer realm="toolway", scope="mcp", {metadata}'
    assert 'error="invalid_token"' in RESOURCE.challenge(at("/mcp"), Unauthenticated("No."))
    assert RESOURCE.insufficient_scope(at("/mcp"), "corp", ["a", "b"]).endswith(
        f'"insufficient_scope", scope="a b", {metadata}'
    )


def test_nothing_that_a_caller_sends_can_break_out_of_the_header():
    header = RESOURCE.challenge(at('/mcp/x"\r\nSet-Cookie: a?tools="'), Unauthenticated('"\r\nX: é'))
    assert header.isascii() and header.isprintable() and "Set-Cookie" not in header
    assert header.count('"') == 10


def test_without_an_issuer_no_client_is_sent_to_sign_in():
    resource = OAuthResource(snapshot(), "https://tools.example.com")
    assert (resource.document(at(WELL_KNOWN)), resource.challenge(at("/mcp"))) == (
        None,
        'Bearer realm="toolway"',
    )


@pytest.mark.parametrize("endpoint", ["/mcp/", "/mcp?tools=all", "/mcp/pets/?tools=search&results=held"])
def test_a_strict_client_finds_the_very_url_that_it_was_given(endpoint):
    place = f"https://tools.example.com{WELL_KNOWN}{endpoint}"
    assert RESOURCE.challenge(at(endpoint)).endswith(f'resource_metadata="{place}"')
    document = json.loads(RESOURCE.document(at(WELL_KNOWN + endpoint)))
    assert document["resource"] == "https://tools.example.com" + endpoint


def test_a_query_that_may_hold_a_secret_is_not_repeated():
    assert "hunter" not in RESOURCE.challenge(at("/mcp?key=hunter"))


def test_clients_are_sent_to_the_gateway_itself_where_an_issuer_has_a_login():
    issuers = [
        {"name": "ci", "url": "https://ci.example.com"},
        {"name": "corp", "url": "https://id.example.com", "login": {"client_id": "toolway"}},
    ]
    document = OAuthResource(snapshot(issuers=issuers), "https://tools.example.com").document(at(WELL_KNOWN))
    assert json.loads(document)["authorization_servers"] == [
        "https://tools.example.com",
        "https://ci.example.com",
    ]


def test_scopes_are_spelt_as_the_issuer_wants_them():
    issuer = {
        "name": "corp",
        "url": "https://id.example.com",
        "scopes": ["read"],
        "scope_prefix": "api://app/",
    }
    resource = OAuthResource(snapshot(issuers=[issuer]), "https://tools.example.com")
    assert 'scope="api://app/read"' in resource.challenge(at("/mcp"))
    header = resource.insufficient_scope(at("/mcp"), "corp", ["openid", "read", "write"])
    assert 'scope="openid api://app/read api://app/write"' in header
