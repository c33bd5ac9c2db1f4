"""The HTTP client, against servers that write their own bytes. These guard its use of aiohttp's parts."""

import asyncio
import gzip
import itertools
import socket
import ssl
import subprocess

import aiohttp
import pytest
from yarl import URL

from dataplane.backends.transport import http
from dataplane.backends.transport.http import HttpClient
from dataplane.errors import BackendError, Refused
from tests.support.gateway import free_port
from tests.support.needs import program
from tests.support.servers.raw_http import RawServer, until
from toolway.net.proxies import proxy_for
from toolway.v1.backend_pb2 import Backend

pytestmark = pytest.mark.anyio


@pytest.fixture
async def clients():
    made = []

    def make(**fields):
        made.append(HttpClient(Backend(**fields)))
        return made[-1]

    yield make
    for client in made:
        await client.close()


@pytest.fixture
def client(clients):
    return clients()


async def ok(request):
    request.reply(200, b"ok", set_cookie="id=1")


def writing(data, close=False):
    async def handle(request):
        request.writer.write(data)
        if close:
            request.writer.close()

    return handle


async def test_a_connection_is_kept_and_no_cookie_is(client):
    async with RawServer(ok) as server:
        for method in ("GET", "POST", "QUERY"):
            assert (await client.request(method, server.url, {})).body == b"ok"
    assert server.connections == 1
    assert not any("cookie" in request.headers for request in server.requests)


async def test_no_reply_changes_how_the_next_on_its_connection_is_read(client):
    large = bytes(range(256)) * 20_000
    packed = gzip.compress(large)

    async def answer(request):
        if request.method == "HEAD":
            request.writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n")
        elif request.target == "/gzip":
            request.reply(200, packed, content_encoding="gzip")
        elif request.target == "/chunks":
            request.open_stream()
            request.chunk(b"parts")
            request.chunk(b"")
        else:
            request.reply(int(request.target[1:]), b"plain" * (request.target == "/200"))

    kinds = [("HEAD", "200", b""), ("GET", "gzip", large), ("GET", "chunks", b"parts")]
    kinds += [("GET", "204", b""), ("GET", "200", b"plain")]
    async with RawServer(answer) as server:
        for pair in itertools.product(kinds, repeat=2):
            for method, path, body in pair:
                assert (await client.request(method, f"{server.url}/{path}", {})).body == body
    assert server.connections == 1


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("/a%2Fb/%2E%2E/;x=[1]?q='a'&r=%7e+|", "/a%2Fb/%2E%2E/;x=[1]?q='a'&r=%7e+|"),
        ("?q=1", "/?q=1"),
        ("/é b\r\n#part", "/%C3%A9%20b%0D%0A"),
    ],
)
async def test_a_url_is_sent_as_given_wherever_http_allows(client, given, sent):
    async with RawServer(ok) as server:
        await client.request("GET", server.url + given, {})
    assert server.requests[0].target == sent


async def test_headers_cannot_change_the_framing(client):
    async with RawServer(ok) as server:
        await client.request(
            "POST", server.url, {"content-LENGTH": "0", "Host": "other", "A": "1", "a": "2"}, b"xy"
        )
        for headers in ({"A": "1\r\nB: 2"}, {"A: 1\r\nB": "2"}):
            with pytest.raises(Refused):
                await client.request("GET", server.url, headers)
    [request] = server.requests
    assert (request.body, request.headers["host"], request.headers["a"]) == (
        b"xy",
        f"127.0.0.1:{server.port}",
        "2",
    )


async def test_each_request_sends_its_own_values_under_the_same_names(client):
    values = ["{0}", "{1!r}\tb", "}{", "plain"]
    async with RawServer(ok) as server:
        for value in values:
            await client.request("GET", server.url, {"A": value, "B": "secret"})
        with pytest.raises(Refused, match="The header B"):
            await client.request("GET", server.url, {"A": "1", "B": "2\r\nC: 3"})
    assert [request.headers["a"] for request in server.requests] == values


@pytest.mark.parametrize(
    ("method", "reply", "body"),
    [
        ("GET", b"HTTP/1.0 200 OK\r\n\r\nto the end", b"to the end"),
        ("GET", b"HTTP/1.1 103 Early\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\nx", b"x"),
        ("GET", b"HTTP/1.1 200 OK\r\nA: " + b"a" * 20_000 + b"\r\nContent-Length: 1\r\n\r\nx", b"x"),
        (
            "GET",
            b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(b"small", mtime=0),
            b"small",
        ),
        ("HEAD", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n", b""),
        ("GET", b"HTTP/1.1 204 None\r\n\r\n", b""),
    ],
    ids=range(6),
)
async def test_replies_as_servers_write_them_are_read(client, method, reply, body):
    async with RawServer(writing(reply, close=True)) as server:
        assert (await client.request(method, server.url, {})).body == body


@pytest.mark.parametrize("reply", [b"", b"junk\r\n\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nx"])
async def test_a_request_on_a_connection_that_breaks_counts_as_sent_and_is_not_repeated(client, reply):
    async with RawServer(ok) as server:
        await client.request("GET", server.url, {})
        server.handle = writing(reply, close=True)
        with pytest.raises(BackendError) as failure:
            await client.request("GET", server.url, {})
    assert failure.value.sent
    assert len(server.requests) == 2


async def test_a_refused_connection_counts_as_not_sent_and_names_no_address(client):
    with pytest.raises(BackendError, match=r"^[^0-9]*connection refused$") as failure:
        await client.request("POST", f"http://127.0.0.1:{free_port()}", {})
    assert not failure.value.sent


async def test_a_reply_that_nobody_asked_for_reaches_no_caller(client):
    async with RawServer(ok) as server:
        await client.request("GET", server.url, {})
        server.requests[0].reply(200, b"stray")
        await asyncio.sleep(0.05)
        assert (await client.request("GET", server.url, {})).body == b"ok"


@pytest.mark.parametrize("written", [b"", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nx"])
async def test_cancelling_closes_the_connection(client, written):
    async with RawServer(writing(written)) as server:
        call = asyncio.create_task(client.request("POST", server.url, {}))
        await until(lambda: server.requests)
        call.cancel()
        await until(lambda: not server.open)


async def test_a_discarded_stream_gives_its_connection_back_when_it_ends(client):
    async def stream(request):
        request.open_stream()

    async with RawServer(stream) as server:
        (await client.stream("GET", server.url, {})).discard()
        server.requests[0].chunk(b"")
        await asyncio.sleep(0.05)
        (await client.stream("GET", server.url, {})).close()
    assert server.connections == 1


async def test_the_limit_is_on_the_decompressed_size(client, monkeypatch):
    monkeypatch.setattr(http, "MAX_REPLY_BYTES", 1 << 20)

    async def bomb(request):
        request.reply(200, gzip.compress(bytes(8 << 20)), content_encoding="gzip")

    async with RawServer(bomb) as server:
        with pytest.raises(BackendError, match="larger than 1 MiB"):
            await client.request("GET", server.url, {})


@pytest.mark.parametrize(
    ("status", "second"), [(307, ("POST", b"x")), (308, ("POST", b"x")), (303, ("GET", b"")), (302, None)]
)
async def test_a_redirect_is_followed_only_within_the_origin(client, status, second):
    async with RawServer(ok) as other, RawServer(ok) as server:

        async def redirect(request):
            places = {"/near": "/here", "/far": other.url}
            request.reply(status if request.target in places else 200, location=places.get(request.target))

        server.handle = redirect
        await client.request("POST", f"{server.url}/near", {}, b"x")
        assert [(sent.method, sent.body) for sent in server.requests[1:]] == ([second] if second else [])
        assert (await client.request("POST", f"{server.url}/far", {}, b"x")).status == status
    assert other.connections == 0


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    for name in ("server", "client"):
        flags = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -out {name}.pem"
        names = "-addext subjectAltName=IP:127.0.0.1,DNS:backend.test"
        words = [program("openssl"), "req", "-x509", "-subj", f"/CN={name}", *f"{flags} {names}".split()]
        subprocess.run(words, cwd=folder, check=True, capture_output=True)
    return folder


def server_tls(pem, mutual=False):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem / "server.pem", pem / "server.key")
    if mutual:
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(pem / "client.pem")
    return context


def client_tls(pem, **files):
    return {key: {"value": (pem / name).read_text()} for key, name in ({"ca": "server.pem"} | files).items()}


async def test_a_private_authority_and_a_client_certificate_are_used(clients, pem):
    async with RawServer(ok, server_tls(pem, mutual=True)) as server:
        whole = clients(tls=client_tls(pem, cert="client.pem", key="client.key"))
        assert (await whole.request("GET", server.url, {})).body == b"ok"
        for tls, reason in [
            ({}, "certificate is not trusted"),
            (client_tls(pem), "closed the connection|cannot be reached"),
            (client_tls(pem, cert="client.pem", key="server.key"), "is not valid"),
        ]:
            with pytest.raises(BackendError, match=reason):
                await clients(tls=tls).request("GET", server.url, {})
    assert len(server.requests) == 1


async def test_https_goes_through_the_proxy_which_sees_no_credential(clients, pem, monkeypatch):
    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def tunnel(request):
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        request.writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pipe(request.reader, writer), pipe(reader, request.writer))

    async with RawServer(ok, server_tls(pem)) as server, RawServer(tunnel) as proxy:
        monkeypatch.setenv("https_proxy", f"http://me:pw@127.0.0.1:{proxy.port}")
        monkeypatch.setenv("no_proxy", "other.test")
        client = clients(tls=client_tls(pem))
        for _ in range(2):
            assert (
                await client.request("GET", "https://backend.test/", {"Authorization": "secret"})
            ).body == b"ok"
    [connect] = proxy.requests
    assert (connect.target, connect.headers["proxy-authorization"]) == ("backend.test:443", "Basic bWU6cHc=")
    assert "authorization" not in connect.headers
    assert "proxy-authorization" not in server.requests[0].headers


async def test_plain_http_names_its_whole_url_to_the_proxy(client, monkeypatch):
    async with RawServer(ok) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "other.test")
        await client.request("GET", "http://backend.test:81/a", {})
    assert proxy.requests[0].target == "http://backend.test:81/a"


@pytest.mark.parametrize(
    ("host", "direct"),
    [
        ("a.corp.test", True),
        ("corp.test", True),
        ("notcorp.test", False),
        ("10.1.2.3", True),
        ("localhost", True),
    ],
)
def test_no_proxy_takes_domains_and_blocks(monkeypatch, host, direct):
    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv("no_proxy", ".corp.test, 10.0.0.0/8")
    assert proxy_for(URL(f"https://{host}")) == (None if direct else URL("http://proxy.test:3128"))


async def test_a_documents_host_may_not_resolve_to_a_link_local_address(clients, monkeypatch):
    async def resolve(self, host, port, family):
        return [{"hostname": host, "host": "169.254.0.9", "port": port, "family": socket.AF_INET}]

    async def never(*_, **__):
        pytest.fail("a connection was attempted")

    monkeypatch.setattr(aiohttp.ThreadedResolver, "resolve", resolve)
    monkeypatch.setattr(aiohttp.TCPConnector, "_wrap_create_connection", never)
    monkeypatch.setenv("no_proxy", "*")
    for url in ("http://backend.test/", "http://169.254.0.9/"):
        with pytest.raises(BackendError, match="link-local"):
            await clients(openapi="api.yaml").request("GET", url, {})
