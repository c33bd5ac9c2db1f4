import pytest

from toolway.net.url_secrets import shown, tokens_in


@pytest.mark.parametrize(
    "token",
    [
        "Zm9vYmFyMTIzOmJheg==",
        "3f2b8c1e-7a4d-4e0b-9c55-0d1e2f3a4b5c",
        "bot123456:ABC-DEF1234ghIkl",
        "sk-live-abcdef",
        "my-secret",
        "SEKRET",
        "qwhzkpvmxtrbnlsd",
    ],
)
def test_a_token_is_found_in_the_path_and_in_the_query(token):
    assert shown(f"https://me:pw@host:1/s/{token}/mcp?a=1") == "https://host:1/s/[hidden]/mcp"
    assert tokens_in([f"https://host/s/{token}/mcp", f"https://host/?format=yaml&t={token}"]) == [token]


@pytest.mark.parametrize(
    "path",
    [
        "",
        "/",
        "/api/v2/",
        "/v1beta1/openapi.json",
        "/.well-known/oauth-protected-resource",
        "/2010-04-01",
        "/oauth2/token",
    ],
)
def test_words_and_versions_stay(path):
    assert shown(f"https://host{path}") == f"https://host{path}"
    assert not tokens_in([f"https://host{path}?api-version=2024-01-01"])
