import httpx
import pytest

from tests.support.openapi import recorder
from toolway.net import clients
from toolway.oauth.http import OAuthHttp


@pytest.fixture
def proxy(monkeypatch):
    with recorder() as server:
        monkeypatch.setenv("http_proxy", server.url)
        monkeypatch.setenv("no_proxy", "fd00::/8, 10.0.0.0/8")
        monkeypatch.setenv("all_proxy", "socks5://127.0.0.1:9")
        yield server


def test_each_request_of_a_redirect_takes_its_own_route(proxy):
    with recorder() as local, clients.client(follow_redirects=True) as http:
        local.replies["/"] = 302, {"Location": "http://api.test/there"}, b""
        http.get(local.url)
    assert [each.target for each in (*local.seen, *proxy.seen)] == ["/", "http://api.test/there"]


@pytest.mark.anyio
async def test_variables_that_httpx_cannot_read_stop_no_request_to_an_issuer(proxy):
    with recorder() as issuer:
        issuer.replies["/keys"] = 200, {}, b'{"keys": []}'
        assert await OAuthHttp().request("GET", f"{issuer.url}/keys") == (200, {"keys": []})
    assert not proxy.seen


def test_a_proxy_of_another_kind_is_named_without_its_password(proxy, monkeypatch):
    monkeypatch.setenv("http_proxy", "socks5://ann:hunter2@127.0.0.1:9")
    with pytest.raises(httpx.ProxyError, match=r"^HTTP_PROXY must be an http:// or https:// URL$"):
        clients.client().get("http://api.test")
