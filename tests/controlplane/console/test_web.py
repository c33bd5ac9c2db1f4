"""The console's port, without a browser."""

import contextlib
import json
import socket
import ssl

import httpx
import pytest

from controlplane.console.bridge import ADMIN
from controlplane.console.web import MAX_BODY_BYTES
from tests.support.certificates import authority
from tests.support.control import TOKENS, control_plane, identity, rest
from tests.support.gateway import free_port
from toolway.errors import UserError
from toolway.options import Tls

pytestmark = pytest.mark.anyio

UNARY = [one.name for one in ADMIN.methods if not (one.client_streaming or one.server_streaming)]


@contextlib.asynccontextmanager
async def console(folder, verify=False, host="127.0.0.1", **options):
    port = free_port()
    url = f"{'https' if verify else 'http'}://127.0.0.1:{port}"
    async with (
        control_plane(folder, console_listen=f"{host}:{port}", **options) as plane,
        httpx.AsyncClient(base_url=url, verify=verify, trust_env=False, timeout=90) as http,
    ):
        http.plane = plane
        yield http


def post(http, method, token=TOKENS.admin, headers=None, **request):
    headers = {"authorization": f"Bearer {token}"} | (headers or {})
    return http.post(f"/api/{method}", headers=headers, **request)


async def test_files_are_served_under_a_policy_that_allows_no_other_host_and_no_markup(tmp_path):
    async with console(tmp_path) as http:
        for path, kind in (("/", "text/html"), ("/main.js", "text/javascript"), ("/base.css", "text/css")):
            reply = await http.get(path)
            assert (reply.status_code, reply.headers["content-type"].partition(";")[0]) == (200, kind)
            policy = reply.headers["content-security-policy"]
            for rule in ("default-src 'none'", "frame-ancestors 'none'", "trusted-types 'none'"):
                assert rule in policy
            assert "unsafe" not in policy
        for path in ("/%2e%2e/web.py", "/web.py", "/api/GetStatus"):
            assert (await http.get(path)).status_code == 404


async def test_a_long_reply_is_compressed_for_a_client_that_accepts_it(tmp_path):
    async with console(tmp_path) as http:
        small, plain = await http.get("/vue.js"), await http.get("/vue.js", headers={"accept-encoding": ""})
        assert small.content == plain.content
        assert small.num_bytes_downloaded < plain.num_bytes_downloaded / 2


async def test_json_reaches_the_same_api_and_audit_log_as_grpc(tmp_path):
    log = tmp_path / "audit.log"
    async with console(tmp_path, audit_log=str(log)) as http:
        made = await post(http, "CreateIdentity", json={"identity": identity("ann")})
        assert made.json()["name"] == "ann" and "the-api-key" not in made.text
        assert (await http.plane.call("GetIdentity", name="ann")).etag == made.json()["etag"]
        again = await post(http, "CreateIdentity", json={"identity": identity("ann")})
        assert (again.status_code, again.json()["code"]) == (409, "ALREADY_EXISTS")
    first = json.loads(log.read_text().splitlines()[0])
    assert (first["subject"], first["name"]) == ("admin#1", "identities/ann")
    assert first["peer"].startswith("console:127.0.0.1:")


async def test_no_method_answers_a_stranger_and_a_read_only_token_only_reads(tmp_path):
    async with console(tmp_path) as http:
        for method in UNARY:
            assert (await http.post(f"/api/{method}")).status_code == 401, method
            assert (await post(http, method, TOKENS.cluster)).status_code == 403, method
            is_denied = (await post(http, method, TOKENS.read_only)).status_code == 403
            reads = method.startswith(("Get", "List", "Explain", "Summarize", "Wait"))
            # A request for approval shows a call's arguments.
            assert is_denied != (reads and not method.startswith(("ListApprovalRequests", "ListOwn"))), method
        assert (await post(http, "GetOverview", TOKENS.read_only)).json()["readOnly"]
        assert not (await post(http, "GetOverview")).json()["readOnly"]


async def test_bad_requests_are_told_their_fault(tmp_path):
    async with console(tmp_path) as http:
        await http.plane.apply(backends=[rest("shop", "list")])
        for method, body, status, words in (
            ("GetTool", b"{", 400, "does not fit GetToolRequest"),
            ("GetTool", b"\xff", 400, "does not fit GetToolRequest"),
            ("GetTool", b"5", 400, "does not fit GetToolRequest"),
            ("GetTool", b"[" * 100_000, 400, "does not fit GetToolRequest"),
            ("GetTool", b'{"nme": "x"}', 400, '"nme"'),
            ("GetTool", b" " * (MAX_BODY_BYTES + 1), 400, "Use gRPC"),
            ("Export", b"", 404, "no unary method"),
            ("Nothing%00", b"", 404, "no unary method"),
            ("ExplainSearch", b'{"query": "x"}', 400, "as_subject"),
            ("ExplainSearch", b'{"asSubject": "anonymous"}', 400, "No retrieval service"),
            ("TryCall", b'{"tool": "shop__list"}', 400, "Say who calls"),
            ("TryCall", b'{"tool": "shop__list", "subject": "anonymous"}', 400, "No worker"),
            ("TryCall", b'{"tool": "shpo__list", "subject": "anonymous"}', 404, "shpo"),
        ):
            reply = await post(http, method, content=body)
            assert (reply.status_code, words in reply.json()["message"]) == (status, True), reply.text


async def test_other_hosts_and_other_pages_are_refused(tmp_path):
    async with console(tmp_path, console_url="https://Console.example.com/toolway/") as http:
        own = str(http.base_url).rstrip("/")
        for headers, status in (
            ({"origin": own}, 200),
            ({"host": "localhost:9000", "origin": "http://localhost:9000"}, 200),
            ({"host": "[::1]:9000"}, 200),
            ({"host": "console.example.com", "origin": "https://console.example.com"}, 200),
            ({"origin": "https://console.example.com"}, 200),
            ({"host": "rebound.example.com", "origin": "http://rebound.example.com"}, 403),
            ({"host": "localhost:x"}, 403),
            ({"origin": "http://127.0.0.1:1"}, 403),
            ({"origin": "http://console.example.com"}, 403),
            ({"origin": "null"}, 403),
        ):
            assert (await post(http, "GetStatus", headers=headers)).status_code == status, headers
        assert (await http.get("/", headers={"host": "rebound.example.com"})).status_code == 403


async def test_on_loopback_it_uses_the_control_planes_certificate_and_asks_for_none(tmp_path):
    tls = authority(tmp_path, "ours")
    async with console(tmp_path, ssl.create_default_context(cafile=tls.ca), tls=tls) as http:
        assert (await post(http, "GetStatus")).json()["store"] == "sqlite"
        with pytest.raises(httpx.TransportError):
            await http.get(http.base_url.copy_with(scheme="http"))


async def test_beyond_loopback_with_mutual_tls_a_token_is_not_enough(tmp_path):
    tls, other = authority(tmp_path, "ours"), authority(tmp_path, "theirs")
    member, stranger, nobody = (ssl.create_default_context(cafile=tls.ca) for _ in range(3))
    member.load_cert_chain(tls.cert, tls.key)
    stranger.load_cert_chain(other.cert, other.key)
    async with console(tmp_path, member, "0.0.0.0", tls=tls) as http:
        assert (await post(http, "GetStatus")).json()["store"] == "sqlite"
        for trust in (stranger, nobody):
            async with httpx.AsyncClient(base_url=http.base_url, verify=trust, trust_env=False) as outsider:
                with pytest.raises((httpx.TransportError, ssl.SSLError)):
                    await post(outsider, "GetStatus")


async def test_a_console_that_cannot_be_served_safely_stops_the_start(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = f"127.0.0.1:{taken.getsockname()[1]}"
        for options, words in (
            ({"console_listen": "0.0.0.0:0"}, "needs TLS"),
            ({"console_listen": busy}, "for the console, is in use"),
            ({"console_listen": busy, "console_url": "console.example.com"}, "--console-url"),
        ):
            with pytest.raises(UserError, match=words):
                async with control_plane(tmp_path, tls=Tls(), **options):
                    pass
