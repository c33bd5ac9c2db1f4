import json

from dataplane.http.oauth_resource import WELL_KNOWN, OAuthResource
from tests.support.snapshots import snapshot
from toolway.identity import Unauthenticated

CONFIG = snapshot(
    issuers=[{"name": "corp", "url": "https://id.example.com", "scopes": ["mcp", "offline_access"]}]
)
RESOURCE = OAuthResource(CONFIG, "https://tools.example.com/mcp/")


def test_each_endpoint_is_described_under_its_own_url():
    for path, endpoint in (("", "/mcp"), ("/mcp", "/mcp"), ("/mcp/pets", "/mcp/pets"), ("/sse", "/sse")):
        document = json.loads(RESOURCE.document(WELL_KNOWN + path, "other.example"))
        assert document["resource"] == "https://tools.example.com" + endpoint
        assert (document["authorization_servers"], document["scopes_supported"]) == (
            ["https://id.example.com"],
            ["mcp"],
        )
    assert RESOURCE.document(WELL_KNOWN + "/other") is None


def test_on_loopback_the_resource_is_spelt_as_the_client_spelt_it():
    document = OAuthResource(CONFIG, "http://127.0.0.1:8400").document(WELL_KNOWN, "localhost:8400")
    assert json.loads(document)["resource"] == "http://localhost:8400/mcp"


def test_challenges_point_to_the_metadata():
    metadata = f'resource_metadata="https://tools.example.com{WELL_KNOWN}/mcp"'
    assert RESOURCE.challenge("/mcp") == f'Bearer realm="toolway", scope="mcp", {metadata}'
    assert 'error="invalid_token"' in RESOURCE.challenge("/mcp", Unauthenticated("No."))
    assert RESOURCE.insufficient_scope("/mcp", ["a", "b"]).endswith(
        f'"insufficient_scope", scope="a b", {metadata}'
    )


def test_nothing_that_a_caller_sends_can_break_out_of_the_header():
    header = RESOURCE.challenge('/mcp/x"\r\nSet-Cookie: a', Unauthenticated('"\r\nX: é'))
    assert header.isascii() and header.isprintable() and "Set-Cookie" not in header
    assert header.count('"') == 10


def test_without_an_issuer_no_client_is_sent_to_sign_in():
    resource = OAuthResource(snapshot(), "https://tools.example.com")
    assert (resource.document(WELL_KNOWN), resource.challenge("/mcp")) == (None, 'Bearer realm="toolway"')
