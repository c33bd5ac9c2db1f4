import asyncio
import base64
import contextlib
import gzip
import json
import zlib
from types import SimpleNamespace

import pytest
import zstandard

from dataplane.backends.outbound import OutboundClient
from dataplane.backends.rest.backend import RestBackend
from dataplane.backends.transport.http import MAX_REPLY_BYTES, HttpClient
from dataplane.credentials import Authorization
from dataplane.errors import BackendError
from dataplane.protocol.notes import NOTES_KEY, with_notes
from tests.support.backend_side import source_of
from tests.support.openapi import catalog, config, document, recorder
from toolway.errors import UserError

pytestmark = pytest.mark.anyio
SECRET = "s3cret/key+0123"
JSON = {"Content-Type": "application/json"}
BEARER = {"bearer": {"value": SECRET}}


@pytest.fixture(scope="module")
def servers():
    with recorder() as one, recorder() as other:
        yield one, other


@pytest.fixture
def api(servers):
    for server in servers:
        server.seen.clear()
    return servers[0]


@pytest.fixture
def elsewhere(servers):
    return servers[1]


async def call(api, reply, method="get", scheme=None, source=None, resolver=(), spec=None, **settings):
    api.replies["/x"] = reply
    spec = spec or document({"/x": {method: {}}}, components={"securitySchemes": {"s": scheme}})
    backend, compiled = config(urls=[api.url], **settings), catalog(spec, **settings)
    outbound = OutboundClient(backend, [api.url], source or source_of(backend))
    rest = RestBackend(backend, outbound, *resolver)
    try:
        result = await rest.call(compiled.tools[0], {}, SimpleNamespace(caller=None, headers={}, memory=None))
    finally:
        await outbound.close()
    assert b"\n" not in result.json
    return json.loads(with_notes(result, b"{}").json)


def text_of(result):
    return "\n".join(part.get("text", "") for part in result["content"])


@pytest.mark.parametrize(
    ("headers", "content", "structured"),
    [
        (JSON, b'{\n "id": 123456789012345678901234567890\n}', {"id": 123456789012345678901234567890}),
        (JSON, b"\xef\xbb\xbf[1]", {"result": [1]}),
        (JSON, b"null", {"result": None}),
        (JSON | {"Content-Encoding": "gzip"}, gzip.compress(b"{}", mtime=0), {}),
        ({"Content-Type": "application/json; charset=UTF-16"}, '{"a": "é"}'.encode("utf-16"), {"a": "é"}),
        ({"Content-Type": "application/x-ndjson"}, b'{"a":1}\n{"a":2}\n', {"result": [{"a": 1}, {"a": 2}]}),
        ({"Content-Type": "text/html"}, b'{"a": 1}', {"a": 1}),
        (JSON, b'"ok"', {"result": "ok"}),
        (JSON, '["é"]'.encode("utf-32"), {"result": ["é"]}),
        (JSON, b'["\\ud83d"]', {"result": ["\ufffd"]}),
        (JSON, b'["\xe9"]', {"result": ["\ufffd"]}),
        (JSON | {"Content-Encoding": "deflate"}, zlib.compress(b"{}"), {}),
        (JSON | {"Content-Encoding": "br"}, b"\x8b\x00\x80{}\x03", {}),
        (JSON | {"Content-Encoding": "zstd"}, zstandard.compress(b"{}"), {}),
        (JSON | {"Content-Encoding": "gzip"}, b"", None),
        ({"Content-Type": "application/json; charset=latin-1"}, '["é"]'.encode(), {"result": ["é"]}),
        ({"Content-Type": "application/json; charset=latin-1"}, b'["\xe9"]', {"result": ["é"]}),
        ({"Content-Type": "application/octet-stream"}, b'{"a": 1}', {"a": 1}),
        ({}, b"[]", {"result": []}),
        (JSON, b"[NaN]", {"result": [None]}),
        (JSON, b'{"a": 1}, "isError": true', None),
        ({"Content-Type": "text/plain"}, b"12", None),
    ],
)
async def test_json_becomes_structured_content(api, headers, content, structured):
    result = await call(api, (200, headers, content))
    assert (result.get("structuredContent"), result["isError"]) == (structured, False)


@pytest.mark.parametrize(
    ("media_type", "content", "block"),
    [
        ("text/csv; charset=ISO-8859-1", b"caf\xe9", {"type": "text", "text": "café"}),
        ("text/plain; charset=rot13", b"cafe", {"type": "text", "text": "cafe"}),
        (
            "text/xml",
            b'<?xml encoding="cp1252"?>\x80',
            {"type": "text", "text": '<?xml encoding="cp1252"?>€'},
        ),
        ("image/png", b"\xff\0", {"type": "image", "data": "/wA=", "mimeType": "image/png"}),
        ("audio/wav", b"\xff\0", {"type": "audio", "data": "/wA=", "mimeType": "audio/wav"}),
        (
            "font/ttf",
            b"\xff\0",
            {
                "type": "resource",
                "resource": {"uri": "toolway://api/replies/get_x", "mimeType": "font/ttf", "blob": "/wA="},
            },
        ),
    ],
)
async def test_other_replies_use_the_content_type_that_fits(api, media_type, content, block):
    assert (await call(api, (200, {"Content-Type": media_type}, content)))["content"] == [block]


@pytest.mark.parametrize(
    ("media_type", "content", "kind"),
    [
        ("application/json", b"%PDF\xff\0", "resource"),
        ("application/json", b"<html>Sign in</html>", "text"),
        ("text/html; charset=utf-8", b"\x89PNG\r\n\x1a\n\0", "resource"),
        ("text/plain; charset=utf-8", b"cut short \xc3", "text"),
        ("application/octet-stream", b"[section]", "resource"),
        ("application/pdf; charset=utf-8", b"%PDF", "resource"),
        ("application/x-pem-file", b"-----BEGIN", "text"),
        ("image/jpg", b"\xff\xd8", "image"),
    ],
)
async def test_a_wrong_or_rare_label_damages_nothing(api, media_type, content, kind):
    assert (await call(api, (200, {"Content-Type": media_type}, content)))["content"][0]["type"] == kind


@pytest.mark.parametrize(
    ("media_type", "content"), [("text/html", b"no caf\xe9"), ("application/octet-stream", b"no cafe")]
)
async def test_a_failure_is_explained_whatever_its_label(api, media_type, content):
    assert "no caf" in text_of(await call(api, (500, {"Content-Type": media_type}, content)))


async def test_an_empty_reply_says_its_status(api):
    result = await call(api, (204, JSON, b""))
    assert (text_of(result), result["isError"]) == ("HTTP 204 No Content", False)


async def test_a_body_after_a_204_fails_neither_that_call_nor_the_next():
    async def answer(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
            while True:
                # This body goes out with the head, or else as late as the next reply.
                is_late = b"/late" in await reader.readuntil(b"\r\n\r\n")
                writer.write(owed.pop(writer, b"") + head + b"{}" * (not is_late))
                owed[writer] = b"{}" * is_late

    head, owed = b"HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\n", {}
    async with await asyncio.start_server(answer, "127.0.0.1") as server:
        url, http = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", HttpClient(config())
        statuses = [(await http.request("DELETE", url + path, {})).status for path in ("/", "/late", "/")]
        await http.close()
    assert statuses == [204] * 3


async def test_paging_and_rate_limit_headers_are_shown_and_cookies_are_not(api):
    headers = [("Link", "<a>"), ("Link", "<b>"), ("X-RateLimit-Remaining", "9"), ("Set-Cookie", "a=b")]
    assert text_of(await call(api, (200, headers, b"[]"))) == (
        "[]\nHTTP 200 OK\nlink: <a>\nlink: <b>\nx-ratelimit-remaining: 9"
    )


@pytest.mark.parametrize(
    ("status", "headers", "notes"),
    [
        (200, {"Link": "<next>"}, ["HTTP 200 OK\nlink: <next>"]),
        (202, {"Location": "/jobs/7"}, ["HTTP 202 Accepted\nlocation: /jobs/7"]),
        (202, {}, ["HTTP 202 Accepted"]),
        (201, {}, None),
    ],
)
async def test_what_an_agent_needs_to_go_on_is_in_the_structured_content_too(api, status, headers, notes):
    result = await call(api, (status, JSON | headers, b"{}"))
    assert result["structuredContent"].get(NOTES_KEY) == notes


async def test_an_html_error_page_gives_its_title_and_text(api):
    escaped = SECRET.replace("/", "&#x2F;")
    page = (
        f"<!DOCTYPE html><title>KeyError at /x</title><style>{'p{color:red}' * 9_000}</style>"
        "<script>let a = '<p>'</script><h1>KeyError at /x</h1><p>No <b>key</b>\n &lt;id&gt;</p>"
        f"<table><tr><th>Token</th><td>{escaped}</td></tr></table>"
    )
    result = await call(api, (500, {"Content-Type": "text/html"}, page.encode()), credential=BEARER)
    assert (
        text_of(result) == "HTTP 500 Internal Server Error\n\nKeyError at /x\nNo key <id>\nToken [redacted]"
    )


@pytest.mark.parametrize(
    "unit", ["<a ", "<!--", "<script ", "<", "&#" + "9" * 5000], ids=lambda unit: unit[:8]
)
async def test_an_error_page_of_broken_markup_still_gives_its_title(api, unit):
    page = "<html><title>Down</title>" + unit * (500_000 // len(unit))
    assert "\n\nDown" in text_of(await call(api, (500, {"Content-Type": "text/html"}, page.encode())))


@pytest.mark.parametrize(
    ("media_type", "content", "is_named"),
    [("application/pdf", b"%PDF\xff", True), ("text/csv", b"a,b", True), ("application/json", b"{}", False)],
)
async def test_a_download_comes_with_its_file_name(api, media_type, content, is_named):
    headers = {"Content-Type": media_type, "Content-Disposition": 'attachment; filename="March report"'}
    assert ("March report" in str(await call(api, (200, headers, content)))) is is_named


async def test_a_failure_gives_the_status_and_the_start_of_the_body(api):
    result = await call(api, (429, {"Retry-After": "7"}, b"slow down" * 9_000))
    assert result["isError"]
    assert text_of(result).startswith("HTTP 429 Too Many Requests\nretry-after: 7\n\nslow down")
    assert len(text_of(result)) < 9_000


@pytest.mark.parametrize(
    ("scheme", "place", "expected"),
    [
        ({"type": "apiKey", "in": "query", "name": "k"}, None, "/x?k=s3cret%2Fkey%2B0123"),
        ({"type": "apiKey", "in": "header", "name": "X-K"}, "X-K", SECRET),
        ({"type": "apiKey", "in": "cookie", "name": "k"}, "Cookie", f"k={SECRET}"),
        ({"type": "http", "scheme": "bearer"}, "Authorization", f"Bearer {SECRET}"),
        (
            {"type": "http", "scheme": "basic"},
            "Authorization",
            f"Basic {base64.b64encode(f'{SECRET}:'.encode()).decode()}",
        ),
    ],
)
async def test_a_key_goes_where_the_document_says_and_never_comes_back(api, scheme, place, expected):
    def echo(seen):
        shown = seen.headers[place] if place else seen.target
        return 200, JSON | {"Link": shown}, json.dumps([shown]).replace("/", "\\/").encode()

    result = await call(api, echo, scheme=scheme, credential={"api_key": {"value": SECRET}})
    assert (api.seen[0].headers[place] if place else api.seen[0].target) == expected
    assert json.dumps(result).count("[redacted]") == 4
    assert "s3cret" not in json.dumps(result)


def with_keys(place, *requirements):
    schemes = {name: {"type": "apiKey", "in": place, "name": name} for name in ("other", "app", "user")}
    security = [{name: [] for name in names} for names in requirements]
    return document({"/x": {"get": {"security": security}}}, components={"securitySchemes": schemes})


TWO_KEYS = {"credential": {"api_key": {"value": "user-key"}}, "api_keys": {"app": {"value": "apps-key"}}}


@pytest.mark.parametrize(
    ("place", "requirements", "sent"),
    [
        ("query", [["app", "user"]], "/x?user=user-key&app=apps-key"),
        ("query", [["other"], ["app", "user"]], "/x?user=user-key&app=apps-key"),
        ("query", [["app"]], "/x?app=apps-key"),
        ("query", [["user"]], "/x?user=user-key"),
        ("header", [["app", "user"]], "/x apps-key user-key"),
        ("cookie", [["app", "user"]], "/x app=apps-key; user=user-key"),
    ],
)
async def test_each_of_several_keys_goes_where_it_is_required_and_never_comes_back(
    api, place, requirements, sent
):
    def shown(seen):
        return " ".join(filter(None, [seen.target, *map(seen.headers.get, ("app", "user", "cookie"))]))

    spec = with_keys(place, *requirements)
    result = await call(api, lambda seen: (200, {}, shown(seen).encode()), spec=spec, **TWO_KEYS)
    assert shown(api.seen[0]) == sent
    assert "-key" not in text_of(result)


async def test_a_key_for_a_scheme_that_the_document_lacks_fails_the_apply():
    with pytest.raises(UserError, match="Did you mean 'app'"):
        catalog(with_keys("query"), api_keys={"apps": {"value": SECRET}})


async def test_a_redirect_keeps_the_credential_only_within_the_origin(api, elsewhere):
    api.replies["/y"] = (302, {"Location": f"{elsewhere.url}/file"}, b"")
    elsewhere.replies["/file"] = (200, {}, b"content")
    assert text_of(await call(api, (301, {"Location": "/y"}, b""), credential=BEARER)) == "content"
    assert [seen.headers["Authorization"] for seen in api.seen + elsewhere.seen] == [
        f"Bearer {SECRET}"
    ] * 2 + [None]


async def test_a_body_is_never_sent_on_to_another_origin(api, elsewhere):
    result = await call(api, (307, {"Location": f"{elsewhere.url}/file"}, b""), "post")
    assert result["isError"]
    assert not elsewhere.seen


async def test_a_redirect_to_a_name_with_a_link_local_address_is_not_followed(api, elsewhere):
    async def resolver(host):
        return ["169.254.1.1"]

    location = elsewhere.url.replace("127.0.0.1", "localhost")
    assert (await call(api, (302, {"Location": location}, b""), resolver=[resolver]))["isError"]
    assert not elsewhere.seen


@pytest.mark.parametrize(("method", "sent"), [("get", 2), ("post", 1), ("delete", 1)])
async def test_a_call_that_may_have_run_is_repeated_only_if_it_just_reads(api, method, sent):
    with pytest.raises(BackendError):
        await call(api, (None, {}, b""), method)
    assert len(api.seen) == sent


async def test_a_rejected_token_is_renewed_once(api):
    class Source:
        per_user = False

        async def authorization(self, caller):
            return Authorization({"authorization": f"Bearer {len(api.seen)}"})

        def rejected(self, caller, authorization):
            return True

    assert (await call(api, (401, {}, b""), "post", source=Source()))["isError"]
    assert [seen.headers["Authorization"] for seen in api.seen] == ["Bearer 0", "Bearer 1"]


@pytest.mark.parametrize(("coding", "compress"), [("gzip", gzip.compress), ("zstd", zstandard.compress)])
async def test_a_reply_is_limited_by_its_size_after_decompression(api, coding, compress):
    with pytest.raises(BackendError, match="64 MiB"):
        await call(api, (200, {"Content-Encoding": coding}, compress(bytes(MAX_REPLY_BYTES + 1), 1)))
