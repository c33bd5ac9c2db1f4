"""A call lends its slot at the backend to other calls while its client is asked a question."""

import asyncio
from types import SimpleNamespace

import pytest

from dataplane.backends.transport.concurrency import ConcurrencyLimit
from dataplane.calls.exchange import CallExchange
from toolway.identity import ANONYMOUS
from toolway.v1.backend_pb2 import Backend

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("request_ends_first", [False, True])
async def test_the_slot_is_free_during_a_question_and_is_given_back_once(request_ends_first):
    slots, answer = ConcurrencyLimit(Backend(max_calls=1)), asyncio.get_running_loop().create_future()
    call = SimpleNamespace(asker=SimpleNamespace(ask=lambda *_: answer))
    mount = SimpleNamespace(upstream=SimpleNamespace(concurrency=slots))
    exchange = CallExchange(call, mount, ANONYMOUS, None, None, False, {}, memory=None, inspection=None)
    await slots.acquire(ANONYMOUS.subject)
    exchange.begin_request()
    asking = asyncio.create_task(exchange.ask("elicitation/create", {}))
    await asyncio.sleep(0)
    assert slots.free == 1
    if request_ends_first:
        exchange.end_request()
    answer.set_result({})
    await asking
    assert slots.free == int(request_ends_first)
    exchange.end_request()
    assert (slots.free, slots.held) == (1, {})
