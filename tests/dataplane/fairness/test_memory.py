"""The caller who is over their share of memory is the one who waits or is refused."""

import asyncio
import random

import pytest

from dataplane.fairness.memory import Memory

pytestmark = pytest.mark.anyio

MIB = 1 << 20


def fill(memory, subject, step=MIB):
    hold = memory.hold(subject)
    while hold.take(step):
        pass
    return hold


def test_a_lone_caller_gets_half_and_each_newcomer_still_finds_room():
    memory = Memory(64 * MIB)
    assert [fill(memory, name).size // MIB for name in ("ann", "bob", "cy")] == [32, 16, 8]


def test_a_modest_caller_is_served_however_many_greedy_ones_came_first():
    memory = Memory(64 * MIB)
    for number in range(50):
        fill(memory, f"greedy{number}", 64 << 10)
    assert memory.hold("modest").take(100 << 10)


def test_what_can_be_dropped_makes_room_for_its_owner_and_for_poorer_callers_only():
    memory, dropped = Memory(64 * MIB), []

    def keep(subject, name, size):
        assert memory.hold(subject, lambda: dropped.append(name)).take(size * MIB)

    keep("bob", "small", 2)
    for name in "abcd":
        keep("ann", name, 10)
    assert dropped == ["a"]
    assert memory.hold("cy").take(20 * MIB)
    assert dropped == ["a", "b"]
    fill(memory, "ann")
    assert "small" not in dropped


async def test_half_read_replies_all_finish_within_a_bound():
    memory, chance, lowest = Memory(64 * MIB), random.Random(1), []

    async def read(subject, size):
        hold = memory.hold(subject)
        for _ in range(size):
            await hold.wait_for(MIB)
            lowest.append(memory.free)
            await asyncio.sleep(0)
        hold.release()

    async with asyncio.timeout(30):
        await asyncio.gather(*(read(chance.choice("abc"), chance.randint(1, 16)) for _ in range(120)))
    assert min(lowest) >= -16 * MIB
    assert memory.free == memory.capacity


async def test_a_caller_with_much_unread_waits_while_another_goes_ahead():
    memory = Memory(64 * MIB)
    unread = fill(memory, "ann")
    ann = asyncio.create_task(memory.hold("ann").wait_for(8 * MIB))
    await memory.hold("bob").wait_for(20 * MIB)
    assert not ann.done()
    unread.release()
    await ann
