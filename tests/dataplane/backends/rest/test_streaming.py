"""Replies that arrive bit by bit, on a clock that the test moves."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest

from dataplane.backends.outbound import OutboundClient
from dataplane.backends.rest.backend import RestBackend
from dataplane.backends.transport.errors import TimedOut
from dataplane.backends.transport.http import BackendResponse
from tests.support.backend_side import Recorder, source_of
from tests.support.manual_clock import ManualClock
from tests.support.openapi import catalog, config, document
from tests.support.servers.raw_http import RawServer, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def arrivals(monkeypatch):
    """Grows by one each time that the gateway has read more of a reply."""
    seen, read = [], BackendResponse.read

    def counting(response, deadline, memory):
        return read(response, SimpleNamespace(extend=lambda: (deadline.extend(), seen.append(1))), memory)

    monkeypatch.setattr(BackendResponse, "read", counting)
    return seen


async def streamed(arrivals, media_type, pieces, *, ends, method="get", **settings):
    """The result of a call whose reply has one of `pieces` each second, under a `timeout` of 3 s."""

    async def answer(request):
        request._head(200, {"content_type": media_type, "transfer_encoding": "chunked"})

    async with RawServer(answer) as server:
        backend, clock = config(urls=[server.url], timeout="3s", **settings), ManualClock()
        outbound = OutboundClient(backend, [server.url], source_of(backend), clock)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(outbound.close)
            tool = catalog(document({"/log": {method: {}}})).tools[0]
            call = asyncio.create_task(RestBackend(backend, outbound).call(tool, {}, Recorder()))
            (request,) = await until(lambda: server.requests)
            for count, piece in enumerate(pieces):
                if not call.done():
                    request.chunk(piece)
                    await until(lambda count=count: len(arrivals) > count or call.done())
                    await clock.advance(1)
            if ends and not call.done():
                request.chunk(b"")
            else:
                await clock.advance(4)
            result = await call
    return json.loads(result.json), " ".join(result.notes)


EVENTS = [b"data: %d\n\n" % number for number in range(30)]


@pytest.mark.parametrize("settings", [{"method": "post"}, {"max_timeout": "60s"}])
async def test_a_reply_that_keeps_arriving_is_not_silent(arrivals, settings):
    result, notes = await streamed(arrivals, "text/event-stream", EVENTS, ends=True, **settings)
    assert (result["content"][0]["text"], notes) == (b"".join(EVENTS).decode(), "")


async def test_a_slow_document_is_read_to_its_end(arrivals):
    result, _ = await streamed(arrivals, "application/json", [b"[0", *[b",1"] * 30, b"]"], ends=True)
    assert len(result["structuredContent"]["result"]) == 31


@pytest.mark.parametrize(
    ("settings", "cause"), [({}, "after 10 s"), ({"max_timeout": "5s"}, "within 5 s (max_timeout)")]
)
async def test_a_feed_that_does_not_end_gives_what_arrived(arrivals, settings, cause):
    result, notes = await streamed(arrivals, "text/event-stream", EVENTS, ends=False, **settings)
    assert result["content"][0]["text"].startswith("data: 0\n\ndata: 1\n\n")
    assert not result["isError"]
    assert "only the start" in notes
    assert cause in notes


async def test_a_feed_that_falls_silent_gives_its_whole_lines(arrivals):
    result, notes = await streamed(arrivals, "application/x-ndjson", [b'{"a":1}\n{"a'], ends=False)
    assert result["structuredContent"] == {"result": [{"a": 1}]}
    assert "within 3 s (timeout)" in notes


async def test_half_a_document_is_an_error_that_shows_its_start(arrivals):
    result, _ = await streamed(arrivals, "application/json", [b'{"id":7,'], ends=False)
    assert result["isError"]
    assert result["content"][0]["text"].endswith('{"id":7,')


async def test_a_reply_without_any_content_times_out(arrivals):
    with pytest.raises(TimedOut):
        await streamed(arrivals, "text/event-stream", [], ends=False)
