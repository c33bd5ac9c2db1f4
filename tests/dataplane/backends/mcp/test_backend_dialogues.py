"""The parts of the backend side that do no I/O: this arrives, and that is made of it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataplane.backends.mcp.connections.framing import Events, Lines
from dataplane.backends.mcp.connections.negotiation import Route, routes
from dataplane.backends.mcp.connections.pending import Kind, PendingRequest, sort
from dataplane.backends.mcp.connections.statuses import failure_of
from dataplane.backends.mcp.listing import read_list
from dataplane.backends.transport.errors import SessionGone, TooLarge, TurnedAway, Unauthorized, Unreachable
from dataplane.errors import BackendError, Overloaded, RpcError
from dataplane.protocol.jsonrpc import parse
from tests.support.backend_side import LEGACY_CLIENT, MODERN_CLIENT, Recorder
from tests.support.servers.small_mcp import encode
from toolway.identity import Caller
from toolway.v1.backend_pb2 import Backend

cuts = st.lists(st.integers(0, 300), max_size=12)


def pieces(data, at):
    edges = sorted({0, len(data), *(cut for cut in at if cut < len(data))})
    return [data[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


@given(st.lists(st.binary(max_size=20).map(lambda line: line.replace(b"\n", b""))), cuts)
def test_lines_are_the_same_however_they_are_cut(lines, at):
    splitter = Lines(limit=10)
    got = [
        line
        for piece in pieces(b"".join(line + b"\n" for line in lines), at)
        for line in splitter.feed(piece)
    ]
    assert got == [line if len(line) <= 10 else None for line in lines]


texts = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), min_size=1, max_size=9)


@given(st.lists(st.lists(texts, min_size=1, max_size=3)), st.sampled_from(["\n", "\r", "\r\n"]), cuts)
def test_events_are_the_same_however_they_are_cut(events, end, at):
    blocks = [
        [f"data: {line}" for line in lines] + [": comment", f"id:{n}", ""] for n, lines in enumerate(events)
    ]
    stream = "\ufeff" + "".join(line + end for block in blocks for line in block)
    parser = Events()
    got = [event.data.decode() for piece in pieces(stream.encode(), at) for event in parser.feed(piece)]
    assert got == ["\n".join(lines) for lines in events]
    assert parser.last_id == (str(len(events) - 1) if events else "")


def test_an_event_of_many_short_lines_is_bounded_too():
    with pytest.raises(TooLarge):
        Events(limit=100).feed(b"data: 1234\n" * 30)


M, L, S = Route.MODERN, Route.LEGACY, Route.SSE


@pytest.mark.parametrize(
    ("fields", "client", "known", "order"),
    [
        ({}, MODERN_CLIENT, None, [M, L, S]),
        ({}, LEGACY_CLIENT, None, [L, M, S]),
        ({}, MODERN_CLIENT, S, [S, M, L]),
        ({"transport": "streamable-http"}, LEGACY_CLIENT, None, [L, M]),
        ({"transport": "sse"}, MODERN_CLIENT, None, [S]),
        ({"revision": "2024-11-05"}, MODERN_CLIENT, None, [L, S]),
        ({"revision": "2026-07-28"}, LEGACY_CLIENT, None, [M]),
        ({"command": ["x"]}, MODERN_CLIENT, None, [M, L, M]),
    ],
)
def test_the_callers_era_is_tried_first_within_what_is_pinned(fields, client, known, order):
    assert routes(Backend(**fields), client, known) == order


def error(request_id, code, message="no"):
    return encode({"id": request_id, "error": {"code": code, "message": message}})


@pytest.mark.parametrize(
    ("status", "body", "era", "meaning"),
    [
        (404, b"", "session", SessionGone),
        (400, error(1, -32000, "No valid session ID provided"), "session", SessionGone),
        (400, error(1, -32602, "The argument session is missing"), "session", RpcError),
        (404, error(1, -32601), "modern", RpcError),
        (400, error(1, -32021), "modern", RpcError),
        (400, error(1, -32022), "modern", TurnedAway),
        (400, error("server-error", -32600, "Missing session ID"), "modern", TurnedAway),
        (400, error(1, -32020), "sessionless", TurnedAway),
        (405, b"<html>", "sessionless", TurnedAway),
        (401, error(1, -32000), "session", Unauthorized),
        (429, b"", "modern", Overloaded),
        (500, error(1, -32603), "modern", RpcError),
        (500, b"", "modern", BackendError),
        (502, b"", "modern", Unreachable),
    ],
)
def test_a_status_is_read_for_what_it_says(status, body, era, meaning):
    failure = failure_of(status, body, "", request_id=1, modern=era == "modern", in_session=era == "session")
    assert type(failure) is meaning


def in_flight(*subjects, log_level=None):
    calls = [PendingRequest("tools/call", Recorder(log_level=log_level)) for _ in subjects]
    for call, subject in zip(calls, subjects, strict=True):
        call.exchange.caller = Caller(subject)
    return calls


def hear(message, calls, carrier=None):
    return sort(parse(encode(message)), {call.id: call for call in calls}, carrier)[:2]


QUESTION = {"id": 1, "method": "elicitation/create", "params": {}}


def test_a_question_goes_to_the_call_that_carries_it():
    calls = in_flight("ann", "bob")
    assert hear(QUESTION, calls, calls[0]) == (Kind.QUESTION, calls[0])


def test_a_question_or_log_that_names_no_call_never_goes_to_a_stranger():
    calls = in_flight("ann", "bob")
    assert hear(QUESTION, calls) == (Kind.QUESTION, None)
    assert hear({"method": "notifications/message", "params": {}}, calls) == (Kind.NOTICE, None)
    assert hear(QUESTION, calls[:1]) == (Kind.QUESTION, calls[0])


def test_a_result_or_progress_that_crosses_a_cancellation_is_dropped():
    cancelled, other = in_flight("ann", "ann")
    progress = {"method": "notifications/progress", "params": {"progressToken": cancelled.id}}
    for message in ({"id": cancelled.id, "result": {}}, progress):
        assert hear(message, [other], other) == (Kind.NOTHING, None)


def test_a_log_below_the_callers_level_is_dropped():
    calls = in_flight("ann", log_level="warning")
    logs = [{"method": "notifications/message", "params": {"level": level}} for level in ("info", "error")]
    assert [hear(log, calls)[0] for log in logs] == [Kind.NOTHING, Kind.NOTICE]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("pages", "items"),
    [
        ({None: ([1], ""), "": ([2], None)}, [1, 2]),
        ({None: ([1], "b"), "b": ([2], ""), "": ([1], "b")}, [1, 2]),
        ({None: (None, None)}, []),
    ],
)
async def test_an_empty_cursor_is_followed_and_a_circle_of_pages_ends(pages, items):
    async def request(method, params):
        tools, cursor = pages[params.get("cursor")]
        return json.dumps({"tools": tools, "nextCursor": cursor}).encode()

    assert [json.loads(bytes(item)) for item in await read_list(request, "tools")] == items
