"""The rounds in which the gateway itself puts a modern backend's questions to a legacy client."""

import asyncio
from types import SimpleNamespace

import pytest

from dataplane.errors import BackendError
from dataplane.pipeline.relay import relay
from tests.support.backend_side import Mounted, Recorder
from tests.support.manual_clock import ManualClock
from tests.support.servers.raw_http import until
from tests.support.servers.scripted import Scripted
from toolway.v1.status_pb2 import ERROR_KIND_MAX_TIMEOUT


class Thinker(Recorder):
    """A legacy client that takes six seconds over each question."""

    def __init__(self, upstream, clock):
        super().__init__()
        self.call, self.mount = (
            SimpleNamespace(approved=False, may_start_again=False),
            SimpleNamespace(upstream=upstream),
        )
        self._clock = clock

    def begin_request(self):
        pass

    def end_request(self):
        self.mount.upstream.concurrency.release(self.caller.subject)

    async def ask(self, method, params):
        self.asked.append(method)
        await self._clock.sleep(6)
        return {"action": "accept", "content": {"pick": "a"}}


@pytest.mark.anyio
async def test_max_timeout_counts_across_the_rounds_of_a_call_and_timeout_does_not():
    clock = ManualClock()
    with Scripted(modern=True) as server:
        async with Mounted(urls=[server.url], timeout="2s", max_timeout="10s", clock=clock) as mount:
            exchange = Thinker(mount.upstream, clock)
            handle = mount.upstream.passing_handle(exchange.caller, exchange.client)
            params = {"name": "ask", "arguments": {"times": 3}}
            call = asyncio.create_task(relay(exchange, handle, "tools/call", params))
            await clock.wait_out(6)
            await until(lambda: len(exchange.asked) == 2 or call.done())
            await clock.advance(5)
            assert isinstance(call.exception(), BackendError)
            assert (call.exception().kind, len(server.seen("tools/call"))) == (ERROR_KIND_MAX_TIMEOUT, 2)
