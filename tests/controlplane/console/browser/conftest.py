"""A browser and a cluster for each module: etcd, two control planes, a real provider, and nginx."""

import contextlib
import json
import re
import ssl
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.controlplane.console.browser.steps import MARKUP, READ_ONLY_TOKEN, key_of
from tests.support.certificates import authority
from tests.support.control import allow, document, identity
from tests.support.gateway import PATIENCE, Cluster, Process, free_port, is_listening, wait_until
from tests.support.needs import program
from tests.support.servers.authority import JsonServer
from tests.support.servers.etcd import Etcd
from tests.support.servers.notebooks import Notebooks
from tests.support.servers.oidc import CLIENT, SECRET, Oidc
from tests.support.servers.scripted import Scripted
from tests.support.wire import MODERN, Wire
from toolway_cli import demo

# At the provider, where any other name signs in without groups.
GROUPS = {"olga": ["admins"], "sam": ["staff"]}


class Moody(JsonServer):
    """Answers every request with `status`."""

    status, padding = 200, 0

    def answer(self, method, path, headers, body):
        return self.status, {"path": path, "body": body, "padding": "x" * self.padding}


class Site(Cluster):
    """Every link has TLS. The proxy serves the consoles of both control planes in turn, under a path prefix.

    It also serves the workers at `base`, and the company's provider at `issuer`.
    """

    def __init__(self, etcd):
        super().__init__(None, {"TOOLWAY_READ_ONLY_TOKEN": READ_ONLY_TOKEN}, etcd=etcd, controls=2, workers=1)
        self.tls, self._port = authority(self.folder, "company"), free_port()
        self.console = f"https://127.0.0.1:{self._port}/toolway/"
        self.base, self.issuer = (f"https://127.0.0.1:{self._port + step}" for step in (1, 2))
        self._consoles = {port: f"127.0.0.1:{free_port()}" for port in self.controls}
        self.env |= {
            f"TOOLWAY_TLS_{part.upper()}": str(getattr(self.tls, part)) for part in ("cert", "key", "ca")
        }
        self.env["TOOLWAY_PUBLIC_URL"] = self.base
        self._trust = ssl.create_default_context(cafile=self.tls.ca)

    @property
    def url(self):
        return f"{self.base}/mcp"

    def control_flags(self, port):
        flags = ["--console-listen", self._consoles[port], "--console-url", self.console]
        return [*flags, "--data-dir", self.folder / f"control-{port}"]

    def start(self):
        folder, port, tls = self.folder, self._port, self.tls
        consoles, workers = (
            " ".join(f"server {address} max_fails=0;" for address in addresses)
            for addresses in (self._consoles.values(), (f"127.0.0.1:{each}" for each in self.workers))
        )
        uses = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (folder / "nginx.conf").write_text(f"""
            daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr; events {{}}
            http {{
                access_log off; client_max_body_size 0;
                {" ".join(f"{use}_temp_path {folder};" for use in uses)}
                ssl_certificate {tls.cert}; ssl_certificate_key {tls.key};
                proxy_set_header Host $http_host; proxy_set_header X-Forwarded-Proto https;
                upstream consoles {{ {consoles} }}
                upstream workers {{ {workers} }}
                server {{
                    listen 127.0.0.1:{port} ssl; location /toolway/ {{ proxy_pass https://consoles/; }}
                }}
                server {{ listen 127.0.0.1:{port + 1} ssl; location / {{ proxy_pass http://workers; }} }}
                server {{
                    listen 127.0.0.1:{port + 2} ssl; location / {{ proxy_pass http://127.0.0.1:{port + 3}; }}
                }}
            }}
        """)
        command = [program("nginx"), "-e", "stderr", "-c", folder / "nginx.conf"]
        self._stack.enter_context(Process(command, folder)).expect(lambda: is_listening(port))
        redirect = f"{self.base}/oauth/login/corp"
        self._stack.enter_context(Oidc(port + 3, self.issuer, redirect, folder, groups=GROUPS))
        super().start()
        self.apply(self.config)
        # An apply waits for the index but only briefly for the chains, and a page searches just once.
        search = {"query": "order", "asSubject": "identity:ann"}
        wait_until(lambda: not self.ask("ExplainSearch", **search)["degraded"], "the chains")

    def ask(self, method, **request):
        url = f"https://{next(iter(self._consoles.values()))}/api/{method}"
        headers = {"authorization": f"Bearer {self.admin_token}"}
        with httpx.Client(verify=self._trust, trust_env=False, timeout=PATIENCE) as http:
            reply = http.post(url, json=request, headers=headers)
        assert reply.is_success, reply.text
        return reply.json()

    def members(self, role):
        with contextlib.suppress(httpx.TransportError):
            return sum(each["member"]["role"] == role for each in self.ask("GetStatus")["members"])
        return 0

    def agent(self, name="ann"):
        return Wire(next(iter(self.workers)), key=key_of(name))

    def accepts(self, key):
        return Wire(next(iter(self.workers)), MODERN, key=key).start("tools/list").status == 200


def _notes():
    text, file = {"type": "string"}, {"type": "string", "contentEncoding": "base64"}
    schema = {
        "type": "object",
        "properties": {
            "text": text,
            "file": file,
            "id": {"type": ["string", "integer"]},
            "size": {"type": "number"},
        },
    }
    write = {"operationId": "write", "requestBody": {"content": {"application/json": {"schema": schema}}}}
    paths = {"/notes": {"post": write | {"responses": {}}, "get": {"operationId": "list", "responses": {}}}}
    return json.dumps({"openapi": "3.1.0", "info": {"title": "Notes"}, "paths": paths})


@pytest.fixture(scope="module")
def site():
    with contextlib.ExitStack() as stack:
        file, etcd, moody, books, wiki, desk = map(
            stack.enter_context,
            (
                demo.backends(),
                Etcd(),
                Moody(),
                Notebooks(),
                Scripted(tools=["echo", "count"]),
                Scripted(tools=["echo"]),
            ),
        )
        login = {"client_id": CLIENT, "client_secret": {"value": SECRET}}
        cluster = Site(etcd.urls[0])
        cluster.config = {
            "backends": [
                json.loads(file.read_text())["backends"][0],
                {"name": "wiki", "urls": [wiki.url], "changes": "review"},
                {"name": "desk", "urls": [f"{desk.url}?api_key=in-the-url"], "changes": "review"},
                {"name": "broken", "urls": [f"http://127.0.0.1:{free_port()}/mcp"]},
                {"name": "odd", "openapi": "odd.json", "description": MARKUP},
                {
                    "name": "mine",
                    "urls": [books.url],
                    "credential": {"user_secret": {}},
                    "revision": "2025-06-18",
                },
                {"name": "notes", "openapi": "notes.json", "urls": [moody.url]},
            ],
            "identities": [identity("ann", groups=["staff"]), *map(identity, ("bob", "pat"))],
            "issuers": [
                {"name": "corp", "url": cluster.issuer, "ca": cluster.tls.ca.read_text(), "login": login}
            ],
            "admins": [
                {"name": "owners", "subjects": ["group:admins"], "role": "owner"},
                {"name": "pay", "subjects": ["identity:pat"], "role": "editor", "scope": ["pay-*"]},
            ],
            "policies": [
                allow("everything", subject="group:staff"),
                allow("lists", "shop__list*", subject="identity:bob"),
            ],
            "approvals": [{"name": "second-look", "tools": ["desk__echo"], "by": ["identity:bob"]}],
        }
        (cluster.folder / "odd.json").write_bytes(document("quote", summary=f"Quotes {MARKUP} \U000e0041"))
        (cluster.folder / "notes.json").write_text(_notes())
        cluster.servers = SimpleNamespace(wiki=wiki, desk=desk, moody=moody)
        yield stack.enter_context(cluster)


@pytest.fixture(scope="module")
def browser():
    """Playwright runs an event loop of its own, which must not outlast the module."""
    expect.set_options(timeout=PATIENCE * 500)
    with sync_playwright() as playwright:
        # The proxy's certificate is from the tests' own authority.
        yield playwright.chromium.launch(
            executable_path=program("chromium"), args=["--ignore-certificate-errors"]
        )


@pytest.fixture
def page(browser, site):
    """Fails its test on a script's error, a breach of the content policy, or a request to another host."""
    faults = []
    with browser.new_context(
        base_url=site.console, reduced_motion="reduce", ignore_https_errors=True
    ) as context:
        context.set_default_timeout(PATIENCE * 500)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda said: re.search("Policy|Trusted", said.text) and faults.append(said.text))
        page.on(
            "request",
            lambda sent: (
                sent.url.startswith(site.console) or sent.is_navigation_request() or faults.append(sent.url)
            ),
        )
        yield page
    assert not faults


@pytest.fixture
def visit(page, site):
    def sign_in(where, token=site.admin_token):
        page.goto(f"#/{where}")
        page.get_by_label("Admin token or your key").fill(token)
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Sign out").or_(page.get_by_role("alert")).first.wait_for()
        return page

    return sign_in


@pytest.fixture
def visit_as(page, site):
    """Like `visit`, for a user who signs in at the company's provider."""

    def sign_in(where, user):
        page.goto(f"#/{where}")
        page.get_by_role("button", name="Continue with your company account").click()
        page.get_by_role("button", name="Allow").click()
        page.fill("[name=login]", user)
        page.fill("[name=password]", "any")
        page.get_by_role("button", name="Sign-in").click()
        page.get_by_role("button", name="Continue", exact=True).click()
        page.wait_for_url(f"{site.console}#/**")
        return page

    return sign_in
