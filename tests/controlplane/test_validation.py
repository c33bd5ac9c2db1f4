import contextlib
from urllib.parse import urlsplit

import pytest
from google.protobuf.json_format import ParseDict
from hypothesis import given
from hypothesis import strategies as st

from controlplane.state import secret_fields, validation
from controlplane.state.version import KINDS, State
from toolway.errors import UserError

URLS = {"urls": ["https://docs.test/mcp"]}
SECRET = "hunter2-hunter2"


def check(kind, **fields):
    resource = ParseDict({"name": "ok"} | fields, KINDS[kind]())
    validation.check_name(kind, resource.name)
    secret_fields.fill_in(resource, None, State())
    validation.check(resource)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "needs `openapi`"),
        (URLS | {"name": ""}, "name: "),
        (URLS | {"name": "my_api"}, "lower-case letters"),
        (URLS | {"name": "a" * 33}, "at most 32"),
        (URLS | {"name": "ok\n"}, "name: "),
        ({"openapi": "https://a.test/doc", "command": ["x"]}, "not both"),
        (URLS | {"command": ["x"]}, "urls: this does not apply"),
        (URLS | {"env": {"A": {"value": "b"}}}, "env: this does not apply"),
        ({"command": ["x"], "credential": {"bearer": {"value": SECRET}}}, "a shared secret in `env`"),
        ({"command": [" "]}, "the program"),
        ({"command": ["x"], "env": {f"A={SECRET}": {"value": ""}}}, "'A' is not a usable"),
        ({"urls": ["docs.test/mcp"]}, r"urls\[0\]: 'docs.test/mcp' is not a URL"),
        ({"urls": ["ftp://docs.test"]}, "is not a URL"),
        ({"urls": ["https://${HOST}/mcp"]}, "is not a URL"),
        ({"urls": ["https://docs.test\\mcp"]}, "is not a URL"),
        ({"urls": ["https://docs..test"]}, "is not a URL"),
        ({"urls": ["https://a.test,b.test"]}, "is not a URL"),
        ({"urls": [f"http://docs.test:port/?key={SECRET}"]}, "is not a URL"),
        ({"urls": ["http://docs.test/\r\nX: y"]}, "is not a URL"),
        ({"urls": [f"https://me:{SECRET}@docs.test"]}, "Use `credential`"),
        ({"urls": URLS["urls"] * 2}, "twice"),
        ({"openapi": "a.json", "files": {"b.json": "e30="}}, "one of their keys"),
        ({"openapi": "a.json", "refresh": "60s"}, "only a document with a URL"),
        ({"openapi": "http://a.test/api.json", "urls": ["http://a.test/?key=1"]}, "cannot have a query"),
        (URLS | {"transport": "streamable_http"}, "Did you mean 'streamable-http'"),
        (URLS | {"credential": {"user_secret": {"send_as": "x"}}}, "credential.user_secret.send_as: 'x'"),
        (URLS | {"credential": {}}, "give one of bearer"),
        (URLS | {"credential": {"bearer": {"env": "TOKEN"}}}, "credential.bearer: only the command line"),
        (URLS | {"credential": {"bearer": {"file": "/etc/hostname"}}}, "only the command line"),
        (URLS | {"credential": {"bearer": {"value": ""}}}, "the secret is empty"),
        (URLS | {"credential": {"bearer": {"value": SECRET + "\n"}}}, "line break"),
        (URLS | {"credential": {"bearer": {"value": "Bearer " + SECRET}}}, "the token alone"),
        (URLS | {"credential": {"header": {"name": "X-Key"}}}, "needs a `value`"),
        (URLS | {"credential": {"client_credentials": {"client_id": "me"}}}, "token_url"),
        (URLS | {"credential": {"oauth": {"issuer": "http://id.test"}}}, "only over HTTPS"),
        (URLS | {"credential": {"user_secret": {}}, "isolation": "shared"}, "cannot share"),
        (URLS | {"discovery_credential": {"user_secret": {}}}, "needs a caller"),
        (URLS | {"headers": {f"X-Key: {SECRET}": {"value": ""}}}, "name alone"),
        (URLS | {"headers": {"Content-Length": {"value": "0"}}}, "sets Content-Length itself"),
        (URLS | {"headers": {"a": {"value": ""}, "A": {"value": ""}}}, "differ only in case"),
        (URLS | {"forward_headers": ["AUTHORIZATION"]}, "never goes to a backend"),
        (URLS | {"timeout": "-1s"}, "longer than zero"),
        (URLS | {"timeout": "9s", "max_timeout": "3s"}, "max_timeout"),
        (URLS | {"refresh": "0.001s"}, "at least 1s"),
        (URLS | {"tls": {"ca": {"value": SECRET}}}, "tls.ca: this holds no PEM"),
        (URLS | {"tls": {"key": {"value": SECRET}}}, "together"),
        (URLS | {"description": "x" * 5_000_000}, "at most"),
    ],
)
def test_a_backend_that_cannot_work_is_refused_with_the_field_and_without_the_secret(fields, words):
    with pytest.raises(UserError, match=words) as caught:
        check("backends", **fields)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    "fields",
    [
        {"urls": ["http://[::1]:8080/mcp?team=a@b", "HTTPS://docs.test"], "refresh": "0s"},
        {"command": ["npx", "", "x"], "env": {"EMPTY": {"value": ""}}, "revision": "2025-06-18"},
        {
            "openapi": "https://a.test/doc.json",
            "credential": {"basic": {"username": "key", "password": {"value": ""}}},
        },
    ],
)
def test_unusual_backends_that_can_work_pass(fields):
    assert check("backends", **fields) is None


@pytest.mark.parametrize(
    ("kind", "fields", "words"),
    [
        ("rewrite_rules", {"pattern": "(?<=a)b", "words": "c"}, "not RE2"),
        ("rewrite_rules", {"pattern": "\bINC\b", "words": "c"}, "single quotes"),
        ("policies", {"subjects": ["anonymous"], "deny": ["*"], "when": "tool.method == 'put'"}, "capitals"),
        ("approvals", {"by": ["caller"], "when": "tool.kind == 'Tool'"}, "never 'Tool'"),
        ("rewrite_rules", {"pattern": "a"}, "`words`"),
        ("prerequisites", {"tool": "a__b", "requires": "a__b"}, "itself"),
        ("limits", {"concurrency": 1, "per": "user"}, "per: 'user' is not one of"),
        ("identities", {"name": "a/b"}, "name: "),
        ("policies", {"subjects": ["anonymous"], "allow": ["*"], "when": "1 +"}, "when"),
    ],
)
def test_other_kinds_are_checked_too(kind, fields, words):
    with pytest.raises(UserError, match=words):
        check(kind, **fields)


@given(
    st.sampled_from(["", "http://", "https://[", "http://a:"]),
    st.text(st.characters(codec="utf-8"), max_size=12),
)
def test_any_url_is_refused_or_has_a_host_and_no_line_break(start, rest):
    with contextlib.suppress(UserError):
        check("backends", urls=[start + rest])
        assert urlsplit(start + rest).hostname
        assert not {"\r", "\n", "\t"} & set(rest)


def test_files_that_the_document_does_not_name_count_towards_its_limits():
    with pytest.raises(UserError, match="10,000 files"):
        check("backends", openapi="0", files={str(n): "" for n in range(10_001)})
