"""Users connect their accounts in Chromium, at a real authorization server and a real MCP server."""

import asyncio
import contextlib
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx2
import jwt
import mcp
import pytest
import yaml
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client
from playwright.async_api import async_playwright

from tests.access.kit import Client
from tests.dataplane.credentials.world import eventually
from tests.support.gateway import PATIENCE, Gateway, Process, free_port, is_listening, toolway, wait_until
from tests.support.needs import program
from tests.support.servers import small_mcp
from tests.support.servers.oidc import CLIENT, SECRET, Oidc

pytestmark = pytest.mark.anyio
HERE = Path(__file__).parent
KEYS = {name: f"{name}-has-a-key-of-their-own-0123456789" for name in ("ann", "ben")}


@pytest.fixture(scope="module")
def site(tmp_path_factory, rsa_key):
    folder, port, notes_port = tmp_path_factory.mktemp("site"), free_port(), free_port()
    issuer, notes = f"http://localhost:{port}", f"http://127.0.0.1:{notes_port}/mcp"
    signer = {"issuer": issuer, "client_id": "signer", "private_key": {"env": "PEM"}, "key_id": "k1"}
    picky = ["sh", "-c", 'test "$OWN" != wrong-secret-1 && exec "$@"', "sh", *small_mcp.command()]
    own = {"user_secret": {"variable": "OWN", "instructions": "Make a token under Settings."}}
    login = {"client_id": CLIENT, "client_secret": {"env": "SECRET"}}
    config = {
        "backends": [
            {"name": "notes", "urls": [notes], "credential": {"oauth": {}}},
            {
                "name": "shared",
                "urls": [notes],
                "credential": {"client_credentials": signer | {"scopes": ["read"]}},
            },
            {"name": "local", "command": picky, "credential": own, "revision": "2025-06-18"},
            {"name": "hidden", "urls": [notes], "credential": {"user_secret": {}}},
        ],
        "identities": [{"name": name, "api_key": {"env": name.upper()}} for name in KEYS],
        "issuers": [{"name": "corp", "url": issuer, "login": login}],
        "policies": [
            {
                "name": "staff",
                "subjects": ["jwt:corp/*", *(f"identity:{name}" for name in KEYS)],
                "allow": ["notes__*", "shared__*", "local__*"],
            }
        ],
    }
    env = {"SECRET": SECRET, "PEM": rsa_key[1], "ANN": KEYS["ann"], "BEN": KEYS["ben"]}
    gateway = Gateway(config, env, ["--workers", "2"])
    base = gateway.url.removesuffix("/mcp")
    jwk = jwt.algorithms.RSAAlgorithm.to_jwk(rsa_key[0].public_key(), True) | {"kid": "k1"}
    client = {"client_id": "signer", "token_endpoint_auth_method": "private_key_jwt", "jwks": {"keys": [jwk]}}
    client |= {"grant_types": ["client_credentials"], "response_types": []}
    with (
        Process([sys.executable, HERE / "notes.py", notes_port, issuer], folder) as server,
        Oidc(port, issuer, f"{base}/oauth/login/corp", folder, scopes=["read", "write"], clients=[client]),
    ):
        server.expect(lambda: is_listening(notes_port))
        with gateway:
            yield SimpleNamespace(gateway=gateway, base=base, notes=notes)


@pytest.fixture(scope="module")
async def chromium():
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=program("chromium"))


@contextlib.asynccontextmanager
async def tab_of(chromium):
    async with await chromium.new_context(viewport={"width": 390, "height": 700}) as context:
        context.set_default_timeout(PATIENCE * 500)
        yield await context.new_page()


async def press(tab, selector):
    async with tab.expect_navigation():
        await tab.click(selector)


async def through_provider(tab, user):
    """Signs in and agrees, as far as the provider asks."""
    while "/interaction/" in tab.url:
        if await tab.query_selector("[name=login]"):
            await tab.fill("[name=login]", user)
            await tab.fill("[name=password]", "any")
        await press(tab, "button[type=submit]")


async def shown(tab):
    """The text of one of the gateway's pages, which must fit a phone."""
    assert await tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return await tab.inner_text("main")


def link_in(text):
    return re.search(r"http\S+", text)[0]


async def text(client, name, **arguments):
    return (await client.call_tool(name, arguments)).content[0].text


async def test_a_signed_in_user_connects_steps_up_and_disconnects_without_a_code(site, chromium):
    async with tab_of(chromium) as tab, tab_of(chromium) as strangers:
        visits, changed = [], asyncio.Event()

        async def sign_in(url):
            await tab.goto(url)
            await press(tab, "button:text('Allow')")
            await through_provider(tab, "ada")

        async def open_url(url):
            visits.append(asyncio.create_task(sign_in(url)))

        async def hear(message):
            if getattr(message, "method", "") == "notifications/tools/list_changed":
                changed.set()

        auth = BrowserAuth("test", open_url=open_url)
        async with httpx2.AsyncClient(auth=auth, timeout=60, trust_env=False) as http:
            transport = streamable_http_client(site.gateway.url, http_client=http)
            async with mcp.Client(transport, mode="legacy", message_handler=hear) as ada:
                await asyncio.gather(*visits)
                assert "notes__list_notes" not in [tool.name for tool in (await ada.list_tools()).tools]
                invitation = await text(ada, "notes__connect")
                assert "code" not in invitation.replace(link_in(invitation), "")

                await tab.goto(link_in(invitation))
                assert "ada@example.com" in await shown(tab)
                # Neither the link nor the provider's URL attaches another person's account.
                for url in (link_in(invitation), await tab.get_attribute("#continue", "href")):
                    await strangers.goto(url)
                    await through_provider(strangers, "bob")
                    assert "made for another user" in await shown(strangers)

                changed.clear()
                await press(tab, "#continue")
                await press(tab, "a:text('Cancel')")
                assert "Access was not allowed" in await shown(tab)
                await press(tab, "a:text('Try again')")
                await press(tab, "#continue")
                await through_provider(tab, "ada")
                await tab.reload()
                assert "Your notes account is connected" in await shown(tab)
                await asyncio.wait_for(changed.wait(), PATIENCE)
                assert await text(ada, "notes__list_notes") == "ada has []"

                step_up = await text(ada, "notes__add_note", text="milk")
                assert "yet to allow write" in step_up
                await tab.goto(link_in(step_up))
                assert "read, write" in await shown(tab)
                await press(tab, "#continue")
                await through_provider(tab, "ada")

                async def is_added():
                    return await text(ada, "notes__add_note", text="milk") == "added"

                await eventually(is_added)
                assert await text(ada, "notes__list_notes") == "ada has ['milk']"

                await press(tab, "a:text('See your connected accounts')")
                assert re.search(r"local\nNot connected.*notes\nConnected", await shown(tab), re.DOTALL)
                assert "hidden" not in await shown(tab)
                await press(tab, "#local [name=connect]")
                await tab.fill("[name=secret]", "adas-own-Secret-1")
                assert "Make a token under Settings." in await shown(tab)
                await press(tab, "button:text('Save')")
                await press(tab, "a:text('See your connected accounts')")
                forged = await tab.request.post(f"{site.base}/accounts", form={"disconnect": "local"})
                assert forged.status == 403
                await press(tab, "#notes [name=disconnect]")
                assert re.search(r"local\nConnected.*notes\nNot connected", await shown(tab), re.DOTALL)

                async def must_connect():
                    return "must connect" in await text(ada, "notes__connect")

                await eventually(must_connect)


async def test_a_caller_with_a_key_carries_a_code_that_survives_a_reload(site, chromium):
    ann = Client(site.gateway.url, KEYS["ann"])
    async with tab_of(chromium) as tab:
        # A client may remember a tool that this worker has never listed for its user.
        await tab.goto(link := link_in(ann.call("notes__list_notes")["error"]["message"]))
        assert "identity:ann" in await shown(tab)
        await press(tab, "#continue")
        await through_provider(tab, "ann")
        code = await tab.inner_text("#code")
        await tab.reload()
        assert code in await shown(tab)
        assert "is connected" in ann.text("notes__connect", code=code)
        assert ann.text("notes__list_notes") == "ann has []"
        await tab.goto(link)
        assert "already used" in await shown(tab)


def test_each_users_process_has_their_own_secret_and_a_bad_one_stops_nobody_else(site):
    ann, ben = (Client(site.gateway.url, key) for key in KEYS.values())

    def connect(client, secret):
        page = client.http.post(link_in(client.text("local__connect")), content=f"secret={secret}").text
        return client.text("local__connect", code=re.search('id="code">(.*?)<', page)[1])

    assert "lists no tools" in connect(ben, "wrong-secret-1")
    connect(ann, "ann")
    assert "local__about" not in ben.names()
    connect(ben, "bens-own-Secret-1")
    anns, bens = (json.loads(client.text("local__about")) for client in (ann, ben))
    assert (anns["env"]["OWN"], bens["env"]["OWN"]) == ("ann", "[redacted]")
    assert anns["pid"] != bens["pid"]
    assert "bens-own" not in site.gateway.output()

    assert [ann.text("local__count") for _ in range(2)] == ["1", "2"]
    connect(ann, "anns-second-secret")
    told = wait_until(lambda: (result := ann.call("local__count"))["content"][0]["text"] == "1" and result)
    assert "is lost" in told["content"][-1]["text"]
    assert len(ann.call("local__count")["content"]) == 1


def test_a_client_proves_itself_with_a_private_key(site):
    assert Client(site.gateway.url, KEYS["ann"]).text("shared__list_notes") == "signer has []"


def test_add_and_import_write_oauth_for_a_server_that_asks_for_a_sign_in(site, tmp_path):
    servers = {"hosted": {"url": site.notes}, "keyed": {"url": site.notes, "headers": {"X-Key": "1"}}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    for words in (("add", "--name", "added", site.notes), ("import", "mcp.json")):
        toolway(*words, cwd=tmp_path)
    backends = yaml.safe_load((tmp_path / "toolway.yaml").read_text())["backends"]
    assert [backend.get("credential") for backend in backends] == [{"oauth": {}}, {"oauth": {}}, None]
