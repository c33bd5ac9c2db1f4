import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataplane.errors import BackendError, RpcError
from dataplane.http.asgi import event
from dataplane.protocol import jsonrpc, revisions
from dataplane.protocol.envelope import legacy_profile, modern_profile, unwrap
from dataplane.protocol.mirrors import decode_header, encode_header
from dataplane.protocol.notifications import LOG, PROGRESS, Backlog
from dataplane.protocol.results import fit, fit_definition, shape_of

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=8,
)


def objects(keys, inner=values):
    return st.dictionaries(st.sampled_from(keys), inner, max_size=len(keys))


META_KEYS = [revisions.VERSION_KEY, revisions.CAPABILITIES_KEY, revisions.CLIENT_INFO_KEY, "progressToken"]
params = objects(
    ["name", "_meta", "protocolVersion", "capabilities", "clientInfo"], values | objects(META_KEYS)
)
kinds = st.sampled_from(["text", "audio", "resource", "resource_link", "new"])
parts = st.builds(lambda kind, rest: rest | {"type": kind}, kinds, objects(["uri", "name", "resource"]))


@given(st.binary(max_size=40) | values.map(lambda value: json.dumps(value).encode()))
def test_any_bytes_give_a_message_or_a_json_rpc_error(data):
    try:
        message = jsonrpc.parse(data)
    except RpcError as error:
        assert error.code in (-32700, -32600)
    else:
        assert isinstance(message, list) or message.jsonrpc == "2.0"


@given(params)
def test_any_params_give_a_profile_or_a_json_rpc_error(given_params):
    try:
        envelope = unwrap(jsonrpc.parse(jsonrpc.request(1, "tools/call", given_params)))
        headers = {b"mcp-protocol-version": revisions.MODERN.encode()}
        profile = (
            modern_profile("tools/call", envelope, headers)
            if envelope.version
            else legacy_profile(envelope.params)
        )
    except RpcError as error:
        assert error.code in (-32602, -32020, -32022)
    else:
        assert profile.revision in revisions.SUPPORTED


@given(values, st.sampled_from([None, 0, 2]))
def test_an_event_holds_its_message_on_one_line(value, indent):
    lines = event(json.dumps(value, indent=indent).replace("\n", "\r\n").encode()).splitlines()
    assert len(lines) == 3
    assert json.loads(lines[1].removeprefix(b"data: ")) == value


@given(st.text() | st.just("=?base64?YQ==?="))
def test_any_text_survives_a_header(text):
    header = encode_header(text)
    assert header.isascii() and header.isprintable() and header == header.strip()
    assert decode_header(header) == text


@given(st.lists(parts, max_size=3), values, st.sampled_from(revisions.SUPPORTED), st.sampled_from([None, 1]))
def test_a_fitted_result_holds_only_what_its_revision_knows(content, extra, revision, indent):
    raw = json.dumps({"content": content, "x": extra}, indent=indent).encode()
    try:
        result = json.loads(bytes(fit(raw, shape_of(raw), "tools/call", revision, "b+".__add__)))
    except BackendError:
        assert any(
            not isinstance(value, str) or key == "resource" for part in content for key, value in part.items()
        )
        return
    unknown = {"2024-11-05": {"audio", "resource_link"}, "2025-03-26": {"resource_link"}}.get(revision, set())
    assert not unknown & {part["type"] for part in result["content"]}
    assert (result["x"], len(result["content"])) == (extra, len(content))
    assert ("resultType" in result) == revisions.is_modern(revision)


def test_a_result_that_needs_no_change_is_the_same_object():
    raw = b'{"content": [{"type": "text", "text": "a"}], "structuredContent": {"a": 1.10}}'
    assert fit(raw, shape_of(raw), "tools/call", "2024-11-05") is raw


@pytest.mark.parametrize("raw", [b"{}", b"{ }", b'{ "a": 1 }'])
def test_an_empty_result_gains_the_modern_fields(raw):
    result = json.loads(fit(raw, shape_of(raw), "resources/read", revisions.MODERN))
    assert (result["resultType"], result["ttlMs"], result["cacheScope"]) == ("complete", 0, "private")


def test_legacy_clients_get_no_output_schema_that_is_not_an_object():
    definition = b'{"name":"a","outputSchema":{"type":"array"}}'
    assert fit_definition(definition, "2025-11-25") == b'{"name":"a"}'
    assert fit_definition(definition, revisions.MODERN) == definition
    exact = b'{"inputSchema":{"enum":[0.12345678901234567890]}'
    assert fit_definition(exact + b',"outputSchema":{}}', "2025-11-25") == exact + b"}"


def test_a_backlog_keeps_the_newest_messages_and_says_how_many_logs_it_dropped():
    backlog = Backlog(2)
    for number, method in enumerate((LOG, PROGRESS, LOG, LOG, PROGRESS)):
        backlog.add(method, {"number": number})
    assert "dropped 2 log messages" in backlog.take()[1]["data"]
    assert [backlog.take(), backlog.take()] == [(LOG, {"number": 3}), (PROGRESS, {"number": 4})]
    assert not backlog
