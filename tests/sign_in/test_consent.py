"""Registration, the consent page and the trip to the issuer."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dataplane.http.sign_in.clients import BadClient, Client, Clients
from tests.sign_in.kit import CALLBACK, App, allow, browser, csrf, query_of, tools
from tests.support.servers.authority import JsonServer


@pytest.fixture
def tab():
    with browser() as opened:
        yield opened


def test_the_page_shows_a_clients_name_as_text(world, tab):
    page = tab.get(App(world, client_name="<b>Bold</b>\u202e" + "x" * 500).url())
    assert "&lt;b&gt;Bold&lt;/b&gt;xx" in page.text and "x" * 100 not in page.text
    assert "frame-ancestors 'none'" in page.headers["content-security-policy"]


def test_deny_tells_the_client_and_so_does_a_refusal_at_the_issuer(world, tab):
    url = App(world).url()
    for denied in (tab.post(url, data={"csrf": csrf(tab.get(url))}), allow(world, url, "stranger")):
        assert query_of(denied.headers["location"])["error"] == "access_denied"


def test_another_site_cannot_send_the_form(world, tab):
    url = App(world).url()
    form = {"csrf": csrf(tab.get(url)), "allow": "corp"}
    assert tab.post(url, data=form, headers={"origin": "http://127.0.0.1:9"}).status_code == 403
    assert tab.post(url, data=form | {"csrf": ""}).status_code == 403
    with browser() as other:
        assert other.post(url, data=form).status_code == 403
    assert tab.post(url, data=form).status_code == 303


def test_the_issuers_answer_counts_only_in_the_browser_that_consented(world, tab):
    url = App(world).url()
    leaving = tab.post(url, data={"csrf": csrf(tab.get(url)), "allow": "corp"})
    back = world.issuers.approve(leaving.headers["location"], world.issuers.hire())
    with browser() as other:
        assert other.get(back).status_code == 400
    assert tab.get(back.replace("/login/corp", "/login/okta")).status_code == 400
    assert "code" in query_of(tab.get(back).headers["location"])


@pytest.mark.parametrize(
    "change",
    [
        {"redirect_uri": "http://127.0.0.1:9/elsewhere"},
        {"code_challenge_method": "plain"},
        {"code_challenge": ""},
        {"response_type": "token"},
        {"resource": "https://other.example/mcp"},
        {"client_id": "unknown"},
        {"client_id": "twc.1.é"},
        {"client_id": "toolway-cli", "redirect_uri": "https://other.example/signed-in"},
        {"client_id": "toolway-console", "redirect_uri": "https://other.example/signed-in"},
    ],
)
def test_a_faulty_request_gets_a_page_and_no_redirect(world, tab, change):
    page = tab.get(App(world).url(**change))
    assert page.status_code == 400 and "<form" not in page.text


@pytest.mark.parametrize("path", ["/oauth/callback/pay-x", "/a/../oauth/%63allback/pay-x?b"])
def test_no_backend_gets_a_users_token_by_naming_the_gateway_as_its_issuer(world, tab, path):
    for base in (world.base, f"http://localhost:{world.gateway.port}"):
        page = tab.get(App(world, redirect=base + path).url())
        assert page.status_code == 400 and "its own backends" in page.text


def test_the_browser_moves_to_the_host_that_the_issuer_will_send_it_back_to(world, tab):
    url = App(world).url()
    moved = tab.get(url, headers={"host": f"localhost:{world.gateway.port}"}).headers["location"]
    assert moved.startswith(world.base) and query_of(moved) == query_of(url)


@pytest.mark.parametrize(
    "uris",
    [
        [],
        ["javascript:alert(1)"],
        ["http://example.com/callback"],
        ["https://example.com/#fragment"],
        ["https://example.com\\@other.example/"],
        ["/relative"],
        [f"https://example.com/{number}{'x' * 400}" for number in range(10)],
    ],
)
def test_a_registration_is_refused_for_redirects_that_are_unsafe_or_too_large(world, uris):
    assert App(world).post("register", json={"redirect_uris": uris}).status_code == 400


def test_an_apps_own_scheme_gets_its_code(world):
    app = App(world, redirect="cursor://anysphere.cursor-mcp/oauth/callback")
    assert tools(world, app.sign_in(world.issuers.hire())) == []


@settings(max_examples=300)
@given(st.text(":/@\\#?.[]%\t 0189xé", max_size=8), st.integers(0, len(CALLBACK)))
@example(":9@x", 16)
@example("[::1]", 7)
@example("?", len(CALLBACK))
def test_only_the_port_of_a_loopback_redirect_may_differ(text, place):
    uri = CALLBACK[:place] + text + CALLBACK[place:]
    if Client([CALLBACK]).may_receive(uri):
        assert uri.removeprefix("http://127.0.0.1:").lstrip("0123456789") == "/callback"


class Documents(JsonServer):
    asked = 0

    def answer(self, method, path, headers, body):
        self.asked += 1
        own = self.url + ("/other.json" if path == "/borrowed.json" else path)
        return 200, {
            "client_id": own,
            "client_name": "Published",
            "redirect_uris": ["http://127.0.0.1/callback"],
        }


def test_a_client_may_name_itself_by_its_document(world, tab):
    with Documents() as site:
        app = App(world, f"{site.url}/client.json")
        assert f"Published by 127.0.0.1:{site.server_port}" in tab.get(app.url()).text
        assert tools(world, app.sign_in(world.issuers.hire())) == []
        assert tab.get(App(world, f"{site.url}/borrowed.json").url()).status_code == 400


@pytest.mark.anyio
@pytest.mark.parametrize("first_answer", [None, ["127.0.0.1"], []])
async def test_a_public_gateway_fetches_no_document_from_its_own_network(first_answer):
    """An empty first answer is a name that resolves differently when the connection is made."""

    async def resolver(host):
        return first_answer

    with Documents() as site:
        host = "127.0.0.1" if first_answer is None else "localhost"
        with pytest.raises(BadClient, match="not a public document"):
            clients = Clients("https://tools.example.com", None, lambda: 0, resolver)
            await clients.find(f"http://{host}:{site.server_port}/client.json")
        assert not site.asked
