"""One browser and one cluster for the console: etcd, two control planes, and nginx with TLS before them."""

import contextlib
import json
import re
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.sign_in.issuers import CLIENT, SECRET, Issuers
from tests.support.certificates import authority
from tests.support.control import allow, document, identity
from tests.support.gateway import PATIENCE, Cluster, Process, free_port, is_listening
from tests.support.needs import program
from tests.support.servers.authority import JsonHandler, JsonServer
from tests.support.servers.etcd import Etcd
from tests.support.servers.scripted import Scripted
from tests.support.wire import Wire
from toolway_cli import demo

READ_ONLY_TOKEN = "a-token-that-only-reads"
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'


class Moody(JsonServer):
    """Answers every request with `status`."""

    status, padding = 200, 0

    def answer(self, method, path, headers, body):
        return self.status, {"path": path, "body": body, "padding": "x" * self.padding}


class _Login(JsonHandler):
    def do_GET(self):
        if "/authorization?" not in self.path:
            self.answer()
            return
        self.send_response(302)
        self.send_header("location", self.server.approve(self.path, self.server.at_browser))
        self.end_headers()


class Provider(Issuers):
    """Signs in whoever is `at_browser`, without a form."""

    def __init__(self):
        super().__init__()
        self.RequestHandlerClass, self.at_browser = _Login, None


class Site(Cluster):
    """The proxy serves the consoles of both control planes in turn, under a path prefix."""

    def __init__(self, config, etcd):
        super().__init__(
            config, {"TOOLWAY_READ_ONLY_TOKEN": READ_ONLY_TOKEN}, etcd=etcd, controls=2, workers=1
        )
        self.config, self._port = config, free_port()
        self.console = f"https://127.0.0.1:{self._port}/toolway/"
        self._consoles = {port: f"127.0.0.1:{free_port()}" for port in self.controls}

    def start_control(self, port, wait=True):
        flags = ["--console-listen", self._consoles[port], "--console-url", self.console]
        flags += ["--data-dir", self.folder / f"control-{port}"]
        self.controls[port] = self.spawn("control", "--listen", f"127.0.0.1:{port}", *self._store, *flags)

    def start(self):
        folder, tls = self.folder, authority(self.folder, "proxy")
        servers = " ".join(f"server {address} max_fails=0;" for address in self._consoles.values())
        uses = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (folder / "nginx.conf").write_text(f"""
            daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr; events {{}}
            http {{
                access_log off; client_max_body_size 0;
                {" ".join(f"{use}_temp_path {folder};" for use in uses)}
                upstream consoles {{ {servers} }}
                server {{
                    listen 127.0.0.1:{self._port} ssl;
                    ssl_certificate {tls.cert}; ssl_certificate_key {tls.key};
                    location /toolway/ {{ proxy_pass http://consoles/; proxy_set_header Host $http_host; }}
                }}
            }}
        """)
        command = [program("nginx"), "-e", "stderr", "-c", folder / "nginx.conf"]
        self._stack.enter_context(Process(command, folder)).expect(lambda: is_listening(self._port))
        super().start()

    def ask(self, method, **request):
        url = f"http://{next(iter(self._consoles.values()))}/api/{method}"
        headers = {"authorization": f"Bearer {self.admin_token}"}
        reply = httpx.post(url, json=request, headers=headers, trust_env=False, timeout=PATIENCE)
        assert reply.is_success, reply.text
        return reply.json()

    def agent(self):
        return Wire(next(iter(self.workers)), key="the-api-key-of-ann")


def _notes():
    text, file = {"type": "string"}, {"type": "string", "contentEncoding": "base64"}
    schema = {
        "type": "object",
        "properties": {"text": text, "file": file, "id": {"type": ["string", "integer"]}},
    }
    write = {"operationId": "write", "requestBody": {"content": {"application/json": {"schema": schema}}}}
    paths = {"/notes": {"post": write | {"responses": {}}, "get": {"operationId": "list", "responses": {}}}}
    return json.dumps({"openapi": "3.1.0", "info": {"title": "Notes"}, "paths": paths})


@pytest.fixture(scope="package")
def site():
    with contextlib.ExitStack() as stack:
        file, etcd, issuers, moody, wiki, desk = map(
            stack.enter_context,
            (
                demo.backends(),
                Etcd(),
                Provider(),
                Moody(),
                Scripted(tools=["echo", "count"]),
                Scripted(tools=["echo"]),
            ),
        )
        login = {"client_id": CLIENT, "client_secret": {"value": SECRET}}
        config = {
            "backends": [
                json.loads(file.read_text())["backends"][0],
                {"name": "wiki", "urls": [wiki.url], "changes": "review"},
                {"name": "desk", "urls": [f"{desk.url}?api_key=in-the-url"], "changes": "review"},
                {"name": "broken", "urls": [f"http://127.0.0.1:{free_port()}/mcp"]},
                {"name": "odd", "openapi": "odd.json", "description": MARKUP},
                {"name": "mine", "urls": [desk.url], "credential": {"user_secret": {}}},
                {"name": "notes", "openapi": "notes.json", "urls": [moody.url]},
            ],
            "identities": [identity("ann", groups=["staff"]), *map(identity, ("bob", "pat"))],
            "issuers": [{"name": "corp", "url": f"{issuers.url}/corp", "login": login}],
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
        cluster = Site(config, etcd.urls[0])
        (cluster.folder / "odd.json").write_bytes(document("quote", summary=f"Quotes {MARKUP} \U000e0041"))
        (cluster.folder / "notes.json").write_text(_notes())
        cluster.servers = SimpleNamespace(wiki=wiki, desk=desk, moody=moody, issuers=issuers)
        yield stack.enter_context(cluster)


@pytest.fixture(scope="module")
def browser():
    """Playwright runs an event loop of its own, which must not outlast the module."""
    expect.set_options(timeout=PATIENCE * 500)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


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
        return page

    return sign_in
