"""What a part of the history does, on SQLite and on PostgreSQL alike."""

import asyncio
import json
import math
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
import zstandard

from controlplane.history import counts, senders
from controlplane.history.archive import SCHEMA_VERSION, Archive
from controlplane.history.blocks import MAX_BLOCK_CALLS
from controlplane.history.database import Connection, HistoryUnavailable, Postgres, Sqlite
from tests.controlplane.history.kit import GROUPS, batch, line, query
from tests.support.needs import missing
from tests.support.servers import postgres
from toolway.audit import encode_lines
from toolway.errors import UserError
from toolway.v1.history_pb2 import CallBatch

pytestmark = pytest.mark.anyio

HOUR, DAY = 3600, 86400
NOON = 20_000 * DAY + 12 * HOUR


@pytest.fixture(scope="module")
def server():
    try:
        import psycopg  # noqa: F401
    except ImportError:
        missing("the extra `postgres` is not installed")
    with postgres.Postgres() as running:
        yield running


class Place:
    """A database, with a clock for the archives that are opened on it."""

    def __init__(self, database):
        self.database, self.now, self.opened, self.members = database, NOON, [], set()

    def open(self, max_bytes=1 << 30):
        self.opened.append(
            Archive(self.database, 30 * DAY, max_bytes, lambda: self.now, lambda: self.members)
        )
        return self.opened[-1]

    async def sql(self, statement):
        self.opened.append(connection := Connection(self.database, self.database.begin_write))
        return await connection.run(lambda sql: sql(statement))

    async def blocks(self):
        return [calls for (calls,) in await self.sql("SELECT calls FROM toolway_history_blocks")]


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, tmp_path):
    is_sqlite = request.param == "sqlite"
    url = None if is_sqlite else request.getfixturevalue("server").new_database()
    yield (made := Place(Sqlite(tmp_path / "history.db") if is_sqlite else Postgres(url)))
    for each in made.opened:
        each.close()


async def newest(archive, most=1000, **asked):
    lines = (await archive.read(query(newest=most, **asked))).lines
    return [json.loads(each.json) for each in sorted(lines, key=lambda each: -each.time)]


async def summary(archive, **asked):
    return counts.summary((await archive.read(query(**asked))).counts, query(**asked), 1000)


def traffic(count, seed=1):
    chance = random.Random(seed)
    # Over 256 tools, so that merged blocks need wider codes than their parts had.
    tools = [
        "search_tools",
        *(f"{backend}__t{n}" for backend in ("pay", "pay-eu", "crm") for n in range(100)),
    ]
    return [
        line(
            chance.choice(tools),
            chance.choice(["ann", "bob", "cy"]),
            chance.choice(["ok", "ok", "ok", "error", "denied"]),
            round(chance.lognormvariate(3, 2), 3) + 0.05,
            NOON - chance.random() * 3 * DAY,
            email=chance.choice(["", "Ann@example.com"]),
            doubt=chance.random() < 0.05,
        )
        for _ in range(count)
    ]


async def fill(archive, lines, size):
    ordered = sorted(lines, key=lambda each: each.time)
    for at in range(0, len(lines), size):
        await archive.append(batch(ordered[at : at + size]))


FILTERS = [
    ({}, lambda c: True),
    ({"subject": "bob", "outcome": "denied"}, lambda c: (c.subject, c.outcome) == ("identity:bob", "denied")),
    ({"subject": "group:staff"}, lambda c: c.subject != "identity:cy"),
    ({"subject": "ann@example.com"}, lambda c: c.email),
    ({"tool": "crm__t1"}, lambda c: c.name == "crm__t1"),
    ({"tool": "*__t7"}, lambda c: c.name.endswith("__t7")),
    ({"backend": "pay"}, lambda c: c.name.startswith("pay__")),
    ({"doubt": True}, lambda c: c.doubt),
    ({"scope": ["pay-*"]}, lambda c: c.name.startswith("pay-eu__")),
    ({"scope": ["pay-*"], "backend": "crm"}, lambda c: False),
    ({"scope": []}, lambda c: False),
    ({"since": NOON - DAY - 77, "until": NOON - 99}, lambda c: -DAY - 77 <= c.time.timestamp() - NOON < -99),
]
KEYS = {
    "tool": lambda call: [call.name],
    "backend": lambda call: [call.name.rpartition("__")[0]],
    "group": lambda call: GROUPS.get(call.subject, [""]),
    "subject": lambda call: [call.subject],
    "outcome": lambda call: [call.outcome],
}


async def test_answers_equal_those_of_a_plain_list_before_and_after_blocks_are_merged(place):
    archive, lines = place.open(), traffic(1500)
    await fill(archive, lines, 75)
    for _ in range(2):
        for asked, fits in FILTERS:
            wanted = sorted(filter(fits, lines), key=lambda each: each.time, reverse=True)
            texts = encode_lines(wanted[:40]).splitlines()
            assert await newest(archive, 40, **asked) == [json.loads(text) for text in texts], asked
            for by, keys_of in KEYS.items():
                found = await summary(archive, by=by, **asked)
                keyed = [(key, call) for call in wanted for key in keys_of(call)]
                assert {s.key: s.usage.calls for s in found.series} == Counter(key for key, _ in keyed)
                errors = Counter(key for key, call in keyed if call.outcome != "ok")
                assert {s.key: s.usage.errors for s in found.series if s.usage.errors} == errors
                assert found.total.usage.calls == len(wanted)
        await archive.upkeep()
    assert len(await place.blocks()) < 10


async def test_each_bucket_has_its_own_calls_and_percentiles(place):
    archive, lines = place.open(), traffic(600)
    await fill(archive, lines, 200)
    found = await summary(archive, by="subject", since=NOON - 3 * DAY - 5, until=NOON, bucket=6 * HOUR)
    for series in found.series:
        assert sum(bucket.calls for bucket in series.buckets) == series.usage.calls
        for bucket in series.buckets:
            start = bucket.start_time.seconds
            own = [c for c in lines if c.subject == series.key and 0 <= c.time.timestamp() - start < 6 * HOUR]
            assert (start % (6 * HOUR), bucket.calls) == (0, len(own))
            durations = sorted(call.ms for call in own)
            for share, given in ((0.5, bucket.p50_ms), (0.95, bucket.p95_ms), (0.99, bucket.p99_ms)):
                assert given == pytest.approx(durations[math.ceil(len(own) * share) - 1], rel=0.05)


async def test_a_batch_that_two_control_planes_get_at_once_is_stored_once(place):
    first, second, sent = place.open(), place.open(), batch([line(at=NOON)], lost_calls=3, lost_since=1)
    await asyncio.gather(first.append(sent), second.append(sent), first.append(sent))
    await first.upkeep()
    await place.open().append(sent)
    assert await first.part() == await second.part()
    assert len(await newest(second)) == 1
    assert (await first.read(query())).coverage.lost_calls == 3


async def test_no_query_misses_or_repeats_a_call_while_two_control_planes_merge(place):
    first, second, reader = place.open(), place.open(), place.open()
    await fill(first, traffic(300), 3)
    merging = asyncio.gather(first.upkeep(), second.upkeep())
    while not merging.done():
        assert (await summary(reader)).total.usage.calls == 300
    await merging
    assert sum(await place.blocks()) == 300


async def test_blocks_stop_growing_at_their_bound(place):
    archive, calls = place.open(), [line(at=NOON)] * 20_000
    for _ in range(4):
        await archive.append(batch(calls))
    await archive.upkeep()
    assert sorted(await place.blocks()) == [20_000, MAX_BLOCK_CALLS // 20_000 * 20_000]


async def test_old_calls_vanish_from_answers_at_once_and_from_the_database_within_a_day(place):
    archive = place.open()
    for day in range(3):
        await fill(archive, [line(at=NOON - day * DAY), line(at=NOON - day * DAY + HOUR)], 1)
    await archive.upkeep()
    place.now += 29 * DAY + 1
    assert len(await newest(archive)) == 3
    await archive.upkeep()
    assert sum(await place.blocks()) == 4
    place.now += 2 * DAY
    await archive.upkeep()
    assert await place.blocks() == []


async def test_past_the_size_bound_the_oldest_calls_go(place):
    archive, lines = place.open(max_bytes=40_000), traffic(2000)
    await fill(archive, lines, 50)
    await archive.upkeep()
    [(size,)] = await place.sql("SELECT SUM(size) FROM toolway_history_blocks")
    assert 20_000 < size <= 40_000
    kept = sum(await place.blocks())
    oldest = (await archive.read(query())).coverage.oldest_time.ToNanoseconds() / 1e9
    assert oldest == pytest.approx(sorted(call.time.timestamp() for call in lines)[-kept], abs=0.001)


@pytest.mark.parametrize("site", ["lab", ""])
async def test_a_flood_of_one_site_or_caller_pushes_out_only_its_own_calls(place, site):
    archive, chance = place.open(max_bytes=400_000), random.Random(1)
    await fill(archive, [line(at=NOON - HOUR + n) for n in range(200)], 50)
    for turn in range(30):
        names = [chance.randbytes(100).hex() for _ in range(100)]
        # A site can name any caller, whereas a caller's lines share their batch with those of others.
        flood = [line(name, name if site else "eve", at=NOON - 60 + turn) for name in names]
        modest = [line(at=NOON - 60 + turn)]
        for lines, sender in [(flood, site), (modest, "")] if site else [(flood + modest, "")]:
            await archive.append(batch(lines), sender)
    await archive.upkeep()
    [(size,)] = await place.sql("SELECT SUM(size) FROM toolway_history_blocks")
    assert size <= 400_000
    assert (await summary(archive, subject="identity:ann")).total.usage.calls == 230
    lost = (await archive.read(query())).coverage.lost_calls
    assert 0 < lost == 3230 - sum(await place.blocks())


async def test_lost_calls_are_reported_for_their_own_time_only(place):
    archive = place.open()
    await archive.append(batch([], lost_calls=7, lost_since=(NOON - HOUR) * 10**6))
    assert (await archive.read(query(since=NOON - 60))).coverage.lost_calls == 7
    assert (await archive.read(query(until=NOON - 2 * HOUR))).coverage.lost_calls == 0


async def test_any_text_in_a_line_is_kept_as_text(place):
    archive, name = place.open(), "x'); DROP TABLE t; -- %s ? \n\0\u2028é"
    await archive.append(batch([line(name, "\ud800", at=NOON), line(ms=1e15, at=NOON - 1)]))
    assert [(call["name"], call["subject"]) for call in await newest(archive, 1)] == [(name, "identity:?")]
    assert (await summary(archive, by="tool")).keys == 2


@pytest.mark.parametrize("text", [None, b"{}\n", b"\n" + encode_lines([line()]), b"\xff\n"])
async def test_a_damaged_batch_is_refused_and_leaves_nothing(place, text):
    archive = place.open()
    with pytest.raises(UserError, match="cannot be read"):
        await archive.append(CallBatch(id="a", lines=zstandard.compress(text) if text else b"junk"))
    assert await place.sql("SELECT id FROM toolway_history_batches") == await place.blocks() == []


async def test_a_later_format_is_left_alone(place):
    await place.open().append(batch([line(at=0)]))
    await place.sql("UPDATE toolway_history SET version = version + 1")
    with pytest.raises(HistoryUnavailable, match="later release"):
        await place.open().upkeep()
    assert await place.blocks() == [1]


async def test_a_restart_of_postgres_is_reported_without_the_password_and_outlived(server):
    archive = Place(Postgres(server.new_database())).open()
    await archive.append(batch([line(at=NOON)]))
    assert len(await newest(archive)) == 1
    server.stop()
    try:
        with pytest.raises(HistoryUnavailable, match="PostgreSQL cannot be used") as caught:
            await archive.append(batch([line(at=NOON)]))
    finally:
        server.start()
    assert "the-password" not in str(caught.value)
    assert len(await newest(archive)) == 1
    archive.close()


@pytest.mark.parametrize("version", range(1, SCHEMA_VERSION + 1))
async def test_the_file_of_each_format_opens_and_merges_with_new_calls(tmp_path, version):
    """Each file holds `traffic(40)`, as the release that brought its format stored it."""
    packed = Path(__file__).with_name(f"{version}.db.zst")
    with zstandard.open(packed) as source, (tmp_path / "history.db").open("wb") as target:
        shutil.copyfileobj(source, target)
    place = Place(Sqlite(tmp_path / "history.db"))
    archive, lines = place.open(), traffic(40)
    await fill(archive, lines, 10)
    await archive.upkeep()
    names = [call.name for call in sorted(lines * 2, key=lambda each: each.time, reverse=True)]
    assert [call["name"] for call in await newest(archive)] == names
    found = await summary(archive, subject="group:finance")
    assert found.total.usage.calls == 2 * sum(call.subject == "identity:ann" for call in lines)
    archive.close()


async def test_a_worker_that_goes_without_parting_is_a_gap_until_it_was_missed(place):
    archive, place.members = place.open(), {"killed", "stopped", "cut off", "moved"}

    async def warnings(**asked):
        question = query(newest=1, **asked)
        return senders.warnings([await archive.read(question)], question.filter)

    for worker in (*place.members, "never a member"):
        await archive.append(batch([line(at=NOON - 60)], worker=worker))
    await archive.append(batch([], worker="stopped", parting=True))
    for worker in ("moved", "never a member"):
        await archive.vouch(worker)
    await archive.append(batch([], worker="moved", parting=True))
    assert (await archive.read(query(newest=1))).parted_workers == ["moved"]
    assert await warnings() == []
    place.members = set()
    await archive.upkeep()
    assert (await warnings())[0].startswith("2 workers were killed or cut off")
    place.members = {"cut off"}
    await archive.upkeep()
    assert await warnings() == [
        "A worker was killed or cut off, so some calls after 2024-10-04 11:59:00 UTC may be missing."
    ]
    assert await warnings(until=NOON - 61) == await warnings(since=NOON + 1) == []
    place.now += 31 * DAY
    await archive.upkeep()
    assert await place.sql("SELECT id FROM toolway_history_senders") == [("cut off",)]
