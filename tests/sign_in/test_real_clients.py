"""Real clients, given only the URL, sign in at a real provider, in Chromium and behind a balancer."""

import asyncio
import contextlib
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx2
import mcp
import pytest
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client
from playwright.async_api import async_playwright

from tests.access.kit import Backends
from tests.support.gateway import (
    PATIENCE,
    TOOLWAY,
    Cluster,
    environment,
    free_port,
    toolway,
)
from tests.support.needs import ROOT, missing, program
from tests.support.servers.balancer import Balancer
from tests.support.servers.oidc import CLIENT, SECRET, Oidc

pytestmark = pytest.mark.anyio

NODE, CLIENTS = ROOT / ".tools/node/bin/node", ROOT / ".tools/signin-clients"
ABOUT = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
DIALOGUE = [
    {"id": 1, "method": "initialize", "params": ABOUT},
    {"method": "notifications/initialized"},
    {"id": 2, "method": "tools/call", "params": {"name": "bank__read_balance", "arguments": {}}},
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if not CLIENTS.exists():
        missing("the clients are not installed: run scripts/install_test_tools.sh")
    port, folder = free_port(), tmp_path_factory.mktemp("site")
    issuer = f"http://localhost:{port}"
    login = {"client_id": CLIENT, "client_secret": {"env": "SECRET"}}
    with Backends() as backend:
        config = {
            "backends": [backend.config("bank")],
            "issuers": [{"name": "corp", "url": issuer, "login": login}],
            "admins": [{"name": "finance", "subjects": ["group:finance"], "role": "owner"}],
            "policies": [{"name": "finance", "subjects": ["group:finance"], "allow": ["bank__read_*"]}],
        }
        cluster = Cluster(config, {"SECRET": SECRET}, retrievals=0)
        with Balancer(cluster.workers, folder) as balancer:
            base = cluster.env["TOOLWAY_PUBLIC_URL"] = f"http://127.0.0.1:{balancer.port}"
            redirect = f"{base}/oauth/login/corp"
            with Oidc(port, issuer, redirect, folder, groups={"ada": ["finance"]}), cluster:
                yield SimpleNamespace(base=base, cluster=cluster)


@pytest.fixture(scope="module")
async def chromium():
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=program("chromium"))


async def sign_in(chromium, url):
    """Does as a person would, and gives the text of the consent page."""
    async with await chromium.new_context() as context:
        context.set_default_timeout(PATIENCE * 500)
        page = await context.new_page()
        await page.goto(url)
        consent = await page.inner_text("main")
        await page.get_by_role("button", name="Allow").click()
        await page.fill("[name=login]", "ada")
        await page.fill("[name=password]", "any")
        await page.get_by_role("button", name="Sign-in").click()
        async with page.expect_response(re.compile(r"^(?!.*/oauth/login/).*\?code=")):
            await page.get_by_role("button", name="Continue").click()
        return consent


@contextlib.asynccontextmanager
async def running(folder, *command):
    env = environment(folder, {"BROWSER": "true", "MCP_REMOTE_CONFIG_DIR": str(folder)})
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    child = await asyncio.create_subprocess_exec(*map(str, command), cwd=folder, env=env, **pipes)
    try:
        yield child
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await child.wait()


async def page_named_by(child):
    async for line in child.stderr:
        print(line.decode(), file=sys.stderr)
        if found := re.search(r"http\S+/oauth/authorize\?\S+", line.decode()):
            return found[0]
    raise AssertionError("the client named no page")


async def call_through(child):
    for message in DIALOGUE:
        child.stdin.write(json.dumps({"jsonrpc": "2.0"} | message).encode() + b"\n")
        reply = "id" in message and json.loads(await child.stdout.readline())
    return reply["result"]["content"][0]["text"]


@pytest.mark.parametrize(("endpoint", "mode"), [("/mcp/", "legacy"), ("/mcp?tools=all", "auto")])
async def test_the_python_client(site, chromium, endpoint, mode):
    visits = []

    async def open_url(url):
        visits.append(asyncio.create_task(sign_in(chromium, url)))

    async with (
        httpx2.AsyncClient(
            auth=BrowserAuth("Python client", open_url=open_url), timeout=60, trust_env=False
        ) as http,
        mcp.Client(streamable_http_client(site.base + endpoint, http_client=http), mode=mode) as client,
    ):
        assert [tool.name for tool in (await client.list_tools()).tools] == ["bank__read_balance"]
    [consent] = await asyncio.gather(*visits)
    assert "Python client asks to use" in consent


async def test_the_typescript_client_signs_in_and_refreshes(site, chromium, tmp_path):
    async with running(
        tmp_path, NODE, Path(__file__).with_name("client.mjs"), CLIENTS, f"{site.base}/mcp"
    ) as child:
        await sign_in(chromium, await page_named_by(child))
        said, problems = await child.communicate()
    assert b"done for anyone" in said, problems


async def test_mcp_remote(site, chromium, tmp_path):
    script = CLIENTS / "node_modules/mcp-remote/dist/proxy.js"
    async with running(tmp_path, NODE, script, f"{site.base}/mcp") as child:
        answer = asyncio.create_task(call_through(child))
        await sign_in(chromium, await page_named_by(child))
        assert await answer == "done for anyone"


async def test_toolway_connect_signs_in_once_for_later_commands_too(site, chromium, tmp_path):
    async def command(*words):
        async with running(tmp_path, *TOOLWAY, *words) as child:
            return b"".join(await child.communicate()).decode()

    call = "call", "bank__read_balance", "--url", f"{site.base}/mcp"
    async with running(tmp_path, *TOOLWAY, "connect", f"{site.base}/mcp") as child:
        answer = asyncio.create_task(call_through(child))
        await sign_in(chromium, await page_named_by(child))
        assert await answer == "done for anyone"
    [file] = tmp_path.rglob("sign-ins/*.json")
    assert file.stat().st_mode & 0o077 == 0
    # Commands that find the token due at the same moment must spend its refresh token once.
    file.write_text(json.dumps(json.loads(file.read_text()) | {"renew": 0}))
    assert await asyncio.gather(command(*call), command(*call)) == ["done for anyone\n"] * 2
    assert await command("logout") == f"Signed out of {site.base}.\n"
    assert "needs a key or a sign-in" in await command(*call)


async def test_toolway_login(site, chromium, tmp_path):
    async with running(tmp_path, *TOOLWAY, "login", site.base, "--control", site.cluster.control) as child:
        assert "manage this gateway" in await sign_in(chromium, await page_named_by(child))
        assert await child.wait() == 0
    listed = toolway("sign-ins", "list", "--subject", "ada@example.com", cwd=tmp_path)
    assert re.search(r"jwt:corp/ada .* admin .* toolway login", listed.stdout), listed.stderr
    assert toolway("sign-ins", "end", "jwt:corp/ada", cwd=tmp_path).returncode == 0
    refused = toolway("get", "issuers", cwd=tmp_path)
    assert refused.returncode == 4 and "toolway login" in refused.stderr, refused.stderr
