import gzip
import json
import ssl

import pytest

from controlplane.openapi import compile_document, fetch
from tests.support.certificates import authority
from tests.support.openapi import config, document, recorder
from toolway import documents
from toolway.errors import UserError

pytestmark = pytest.mark.anyio
CREDENTIAL = {"bearer": {"value": "the-docs-token"}}


@pytest.fixture
def site():
    with recorder() as server:
        yield server


def page(value):
    return 200, {"Content-Encoding": "gzip"}, gzip.compress(json.dumps(value).encode())


async def test_references_are_fetched_with_the_credential_and_only_from_the_same_origin(site):
    with recorder() as other:
        targets = {"/a": "a.json", "/b": f"{other.url}/b.json", "/c": "moved.json", "/d": "absent.json"}
        site.replies = {
            "/latest": (302, {"Location": "/v1/api.json"}, b""),
            "/v1/api.json": page(document({path: {"$ref": target} for path, target in targets.items()})),
            "/v1/a.json": page({"get": {}}),
            "/v1/moved.json": (302, {"Location": f"{other.url}/b.json"}, b""),
        }
        backend = config(openapi=f"{site.url}/latest", urls=[], openapi_credential=CREDENTIAL)
        catalog = compile_document(backend, *await fetch(backend))
    assert ([tool.name for tool in catalog.tools], len(catalog.skipped), catalog.urls) == (
        ["get_a"],
        3,
        [site.url],
    )
    assert {seen.headers["Authorization"] for seen in site.seen} == {"Bearer the-docs-token"}
    assert not other.seen


async def test_a_redirect_to_another_origin_is_followed_without_the_credential(site):
    with recorder() as other:
        site.replies["/api"] = (307, {"Location": f"{other.url}/api"}, b"")
        other.replies["/api"] = page(document({}))
        root, _ = await fetch(config(openapi=f"{site.url}/api", openapi_credential=CREDENTIAL))
    assert (root, other.seen[0].headers["Authorization"]) == (f"{other.url}/api", None)


async def test_a_name_that_resolves_to_a_link_local_address_is_not_contacted(site):
    async def resolver(host):
        return ["127.0.0.1", "169.254.1.1"]

    site.replies["/api"] = page(document({}))
    with pytest.raises(UserError, match="link-local"):
        await fetch(config(openapi=site.url.replace("127.0.0.1", "localhost") + "/api"), resolver)
    assert not site.seen


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ({"/api": (401, {}, b"")}, "401; check `openapi_credential`"),
        ({"/api": (302, {"Location": "/api"}, b"")}, "too many redirects"),
        ({"/api": page({"$ref": "a"}), "/a": (503, {}, b"")}, "/a: the server answers 503"),
        ({"/api": (None, {}, b"")}, "cannot fetch"),
        ({"/api": page(" " * 3_000_000)}, "larger than the limit"),
    ],
)
async def test_a_failed_fetch_names_its_cause_and_no_secret(site, replies, message, monkeypatch):
    monkeypatch.setattr(documents, "MAX_DOCUMENT_BYTES", 2 << 20)
    site.replies = replies
    with pytest.raises(UserError, match=message) as failure:
        await fetch(config(openapi=f"{site.url}/api?key=hush"))
    assert "hush" not in str(failure.value)


async def test_the_document_is_fetched_with_the_backends_certificate(tmp_path):
    tls = authority(tmp_path, "api")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tls.ca)
    context.load_cert_chain(tls.cert, tls.key)
    context.verify_mode = ssl.CERT_REQUIRED
    settings = {name: {"value": getattr(tls, name).read_text()} for name in ("ca", "cert", "key")}
    with recorder(context) as site:
        site.replies["/api.json"] = page(document({}))
        root, files = await fetch(config(openapi=f"{site.url}/api.json", tls=settings))
        assert json.loads(files[root]) == document({})
        with pytest.raises(UserError, match=r"(?i)certificate"):
            await fetch(config(openapi=root, tls={"ca": settings["ca"]}))


async def test_a_redirect_to_a_sign_in_page_names_the_setting(site):
    site.replies = {"/api.json": (302, {"Location": "/login"}, b""), "/login": (200, {}, b"<html>")}
    with pytest.raises(UserError, match=r"/login.*openapi_credential"):
        await fetch(config(openapi=f"{site.url}/api.json"))
