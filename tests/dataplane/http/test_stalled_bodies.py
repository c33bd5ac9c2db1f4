import asyncio

import pytest

from dataplane.fairness.memory import Memory
from dataplane.http.asgi import HttpError, Request
from dataplane.http.bodies import STALL_SECONDS, Bodies
from tests.support.snapshots import Clock

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("parts", [0, 1])
async def test_a_body_that_stalls_or_never_starts_gets_408(parts):
    clock, events = Clock(), asyncio.Queue()
    budget, request = Bodies(Memory(), clock), Request("POST", "/mcp", b"", {b"content-length": b"9"})
    for _ in range(parts):
        events.put_nowait({"type": "http.request", "body": b"{", "more_body": True})
    reading = asyncio.create_task(budget.read(request, events.get, 100, "anonymous"))
    for seconds in (0, STALL_SECONDS - 1, 1):
        assert not reading.done()
        clock.now += seconds
        budget.end_stalled()
        await asyncio.sleep(0)
    with pytest.raises(HttpError) as refusal:
        reading.result()
    assert refusal.value.status == 408
