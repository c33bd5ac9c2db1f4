"""Writes that are sent together."""

import asyncio

import pytest

from dataplane.http.coalescing import MAX_BATCH_BYTES, CoalescedWrites, Outbox

pytestmark = pytest.mark.anyio


class Wire:
    def __init__(self):
        self.sent, self.closed = [], False

    def writelines(self, parts):
        assert not self.closed
        self.sent.append(b"".join(parts))

    def is_closing(self):
        return self.closed

    def close(self):
        self.closed = True


async def test_the_writes_of_one_turn_leave_together_and_those_of_the_next_apart():
    batched = CoalescedWrites(wire := Wire(), Outbox(), wire.close)
    for turn in ([b"head", b"body"], [b"event"]):
        for part in turn:
            batched.write(part)
        await asyncio.sleep(0)
    assert wire.sent == [b"headbody", b"event"]


async def test_a_large_write_reaches_the_transports_flow_control_at_once():
    batched = CoalescedWrites(wire := Wire(), Outbox(), wire.close)
    batched.write(b"head")
    batched.write(bytes(MAX_BATCH_BYTES))
    assert wire.sent == [b"head" + bytes(MAX_BATCH_BYTES)]


async def test_closing_sends_what_waits_and_nothing_after_it():
    batched = CoalescedWrites(wire := Wire(), Outbox(), wire.close)
    batched.write(b"last")
    batched.close()
    batched.write(b"late")
    await asyncio.sleep(0)
    assert wire.sent == [b"last"]


async def test_each_connection_of_an_outbox_gets_its_own_writes_unless_it_has_closed():
    outbox, wires = Outbox(), [Wire(), Wire(), Wire()]
    for part in (b"head", b"body"):
        for number, wire in enumerate(wires):
            outbox.write(wire, b"%b%d" % (part, number))
    wires[1].close()
    await asyncio.sleep(0)
    assert [wire.sent for wire in wires] == [[b"head0body0"], [], [b"head2body2"]]
