"""Signatures are held against botocore's, and the chain of keys runs against an STS on loopback."""

import os
import re
import time
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pytest
from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from hypothesis import given, settings
from hypothesis import strategies as st

from dataplane.backends.outbound import OutboundClient
from dataplane.credentials.sigv4 import Signer
from dataplane.errors import BackendError
from tests.dataplane.credentials.world import ADA, build
from tests.support.openapi import recorder
from tests.support.snapshots import Clock
from toolway.v1.backend_pb2 import Backend

pytestmark = pytest.mark.anyio
API = {"service": "execute-api", "region": "eu-west-1"}
ROLE = "arn:aws:iam::123456789012:role/reader"


def botocores(method, url, params, headers, body, service, key_id, secret):
    """The `Authorization` that botocore gives these headers, at the time that they state."""
    request = AWSRequest(method, url, headers, body, params)
    request.context["timestamp"] = headers["x-amz-date"]
    auth = (S3SigV4Auth if service == "s3" else SigV4Auth)(Credentials(key_id, secret), service, "eu-west-1")
    signature = auth.signature(auth.string_to_sign(request, auth.canonical_request(request)), request)
    names = auth.signed_headers(auth.headers_to_sign(request))
    return f"AWS4-HMAC-SHA256 Credential={auth.scope(request)}, SignedHeaders={names}, Signature={signature}"


def is_signed(seen, url, secret):
    """As AWS checks a request that has arrived."""
    sent = seen.headers["authorization"]
    key_id, names = re.search(r"Credential=(\w+)/.*SignedHeaders=(\S+),", sent).groups()
    headers, target = {name: seen.headers[name] for name in names.split(";")}, urlsplit(seen.target)
    params = parse_qsl(target.query, keep_blank_values=True)
    return sent == botocores(
        seen.method, url + target.path, params, headers, seen.body, API["service"], key_id, secret
    )


words = st.text("aZ0-._~ %+&=:,;@$!*'()?#é中😀", max_size=6)


@settings(max_examples=300)
@given(
    service=st.sampled_from(["execute-api", "s3", "aoss"]),
    method=st.sampled_from(["GET", "POST", "PUT", "DELETE"]),
    origin=st.sampled_from(
        ["https://api.test", "https://API.test:443", "http://api.test:81", "http://[::1]:8"]
    ),
    segments=st.lists(words | st.sampled_from(["", ".", "..", "a/b"]), max_size=4),
    params=st.lists(st.tuples(words.filter(bool), words), max_size=4),
    left_as_is=st.sampled_from(["", ",:;@$!*'()"]),
    headers=st.dictionaries(
        st.sampled_from(["Content-Type", "content-md5", "X-Amz-Target", "x-amz-security-token"]),
        st.text("aB1 \t,;/=", max_size=8),
    ),
    body=st.none() | st.binary(max_size=40),
    times=st.lists(st.integers(0, 4_000_000_000), min_size=1, max_size=2),
)
def test_signatures_agree_with_botocores(
    service, method, origin, segments, params, left_as_is, headers, body, times
):
    def path(safe):
        return "".join(f"/{quote(segment, safe)}" for segment in segments)

    query = "&".join(f"{quote(key, left_as_is)}={quote(value, left_as_is)}" for key, value in params)
    clock = Clock()
    signer = Signer("AKID", "se/cret", service, "eu-west-1", clock)
    # botocore escapes every reserved character of an S3 key, as S3 does before it checks a signature.
    theirs = origin + ((path("") if service == "s3" else path(left_as_is)) or "/")
    for clock.now in times:
        added = signer.sign(method, f"{origin}{path(left_as_is)}?{query}", headers | {"accept": "*/*"}, body)
        signature = added.pop("authorization")
        assert signature == botocores(
            method, theirs, params, headers | added, body, service, "AKID", "se/cret"
        )
        assert ("x-amz-content-sha256" in added) == (service != "execute-api")


@pytest.fixture
def cloud(monkeypatch, tmp_path):
    """Leaves the chain nothing to reach but this server: no files, no container and no instance."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "BOTO_"))]:
        monkeypatch.delenv(name)
    with recorder() as server:
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            monkeypatch.setenv(name, str(tmp_path / name))
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


def assumed(seen):
    action = dict(parse_qsl(seen.body.decode()))["Action"]
    expires = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3600))
    keys = (
        "<AccessKeyId>ASIAROLE</AccessKeyId><SecretAccessKey>of-the-role</SecretAccessKey>"
        f"<SessionToken>Session/T0ken+of+the+role</SessionToken><Expiration>{expires}</Expiration>"
    )
    result = f"<{action}Result><Credentials>{keys}</Credentials></{action}Result>"
    return 200, {}, f"<{action}Response>{result}</{action}Response>".encode()


async def send(source, url, body=None):
    client = OutboundClient(Backend(), [url], source)
    try:
        reply = await client.send("POST", url, {"Content-Type": "application/json"}, body, ADA)
        return reply.redact(await reply.read())
    finally:
        await client.close()


async def test_a_request_is_signed_as_it_arrives_and_again_after_a_redirect(cloud):
    keys = {"access_key_id": {"value": "AKID"}, "secret_access_key": {"value": "secret"}}
    _, source = build(credential={"aws": API | keys})
    cloud.replies["/a%20b/%C3%A9:1"] = 307, {"location": "/new?z=1&a"}, b""
    await send(source, f"{cloud.url}/a b/é:1?b=x,y&a=%2B+&a=", b"{}")
    assert [is_signed(seen, cloud.url, "secret") for seen in cloud.seen] == [True, True]


async def test_the_workers_keys_assume_a_role_once_and_its_token_never_comes_back(cloud, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDWORKER")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "of-the-worker")
    cloud.replies = {
        "/": assumed,
        "/echo": lambda seen: (403, {}, seen.headers["x-amz-security-token"].encode()),
    }
    clock = Clock(time.time())
    _, source = build(clock, credential={"aws": API | {"role_arn": ROLE, "external_id": "ours"}})
    for _ in range(2):
        assert await send(source, f"{cloud.url}/echo") == b"[redacted]"
        clock.now += 301
    sts, *calls = cloud.seen
    asked = dict(parse_qsl(sts.body.decode()))
    assert (asked["RoleArn"], asked["ExternalId"]) == (ROLE, "ours")
    assert "Credential=AKIDWORKER/" in sts.headers["authorization"]
    assert [is_signed(seen, cloud.url, "of-the-role") for seen in calls] == [True, True]


async def test_a_pods_web_identity_and_a_named_profile_give_keys(cloud, monkeypatch, tmp_path):
    (tmp_path / "token").write_text("the-pods-token")
    (tmp_path / "AWS_SHARED_CREDENTIALS_FILE").write_text(
        "[audit]\naws_access_key_id = AKIDAUDIT\naws_secret_access_key = of-the-profile\n"
    )
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", ROLE)
    cloud.replies["/"] = assumed
    for fields, secret in (({}, "of-the-role"), ({"profile": "audit"}, "of-the-profile")):
        await send(build(credential={"aws": API | fields})[1], f"{cloud.url}/call")
        assert is_signed(cloud.seen[-1], cloud.url, secret)
    assert "WebIdentityToken=the-pods-token" in unquote(cloud.seen[0].body)


async def test_missing_keys_and_a_refused_role_fail_the_call_unsent_with_the_cause(cloud):
    denied = b"<ErrorResponse><Error><Code>AccessDenied</Code><Message>no</Message></Error></ErrorResponse>"
    cloud.replies["/"] = 403, {}, denied
    keys = {"access_key_id": {"value": "AKID"}, "secret_access_key": {"value": "secret"}, "role_arn": ROLE}
    for fields, cause in (({}, "the worker has none"), (keys, "AccessDenied"), ({"profile": "x"}, "log")):
        with pytest.raises(BackendError, match=cause) as caught:
            await build(credential={"aws": API | fields})[1].authorization(ADA)
        assert not caught.value.sent
