"""From a worker's sender, through control planes, to the admin API."""

import secrets
import time

import grpc
import pytest

from controlplane.history import edge_batches, senders
from controlplane.history.database import Sqlite
from dataplane.calls.history import BATCH_BYTES, HistorySender
from tests.controlplane.history.kit import batch, line
from tests.support.control import TOKENS, control_plane, eventually, identity, refused, rest
from toolway.cluster.limits import RESEND_SECONDS
from toolway.errors import UserError
from toolway.identity import Caller
from toolway.net import rpc
from toolway.v1.worker_tokens_pb2 import WorkerToken

pytestmark = pytest.mark.anyio

ANN = Caller("identity:ann", ("finance",))


class Link:
    """A worker's link to `plane`. It can lose the answer to a call that the plane has carried out."""

    metadata, connected, loses_answers = rpc.bearer(TOKENS.cluster), True, False

    def __init__(self, plane):
        self.plane, self.channel = plane, self

    def unary_unary(self, *words, **more):
        async def call(request, **options):
            answer = await self.plane.channel.unary_unary(*words, **more)(request, **options)
            if self.loses_answers and answer.stored:
                raise grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, None, None, "the link broke")
            return answer

        return call


async def send(sender, *lines):
    sender.add(lines, [ANN])
    await sender.send()


async def names(plane, **asked):
    return [call["name"] for call in (await plane.call("ListCalls", **asked)).calls]


async def test_pages_give_each_call_once_even_where_times_are_equal(plane):
    now = time.time()
    await send(HistorySender(Link(plane)), *(line(f"a__{n:02}", at=now - 9 + n // 5) for n in range(23)))
    found, token = [], ""
    while token or not found:
        page = await plane.call("ListCalls", page_size=3, page_token=token)
        found, token = found + [call["name"] for call in page.calls], page.next_page_token
    assert found == [f"a__{n:02}" for n in reversed(range(23))]


async def test_a_team_sees_only_its_own_backends_calls_and_tools(plane):
    team = {"name": "payments", "subjects": ["identity:pat"], "role": "viewer", "scope": ["pay-*"]}
    backends = [rest("pay-api", "refund", "idle"), rest("crm", "find", "idle")]
    await plane.apply(backends=backends, identities=[identity("pat"), identity("bob")], admins=[team])
    calls = line("pay-api__refund"), line("crm__find"), line("search_tools", doubt=True)
    await send(HistorySender(Link(plane)), *calls)
    pat = {"token": "the-api-key-of-pat"}
    assert await names(plane, **pat) == ["pay-api__refund"]
    assert await names(plane, **pat, filter={"backend": "crm"}) == []
    summary = await plane.call("SummarizeCalls", by="group", **pat)
    assert [(each.key, each.usage.calls) for each in (summary.total, *summary.series)] == [
        ("", 1),
        ("finance", 1),
    ]
    unused = await plane.call("ListUnusedTools", **pat)
    assert (unused.tools, unused.total) == (["pay-api__idle"], 2)
    assert (await plane.call("ListUnusedTools")).tools == ["crm__idle", "pay-api__idle"]
    for method, token in (
        ("ListCalls", "the-api-key-of-bob"),
        ("ListCalls", TOKENS.cluster),
        ("History.ReadPart", TOKENS.cluster),
        ("History.ReadPart", pat["token"]),
        ("History.Append", TOKENS.retrieval),
    ):
        with refused("PERMISSION_DENIED"):
            await plane.call(method, token=token)


@pytest.mark.parametrize(
    ("method", "asked", "words"),
    [
        ("SummarizeCalls", {"by": "team"}, "group, subject"),
        ("SummarizeCalls", {"bucket": "60s"}, "longer buckets"),
        ("SummarizeCalls", {"bucket": "0.5s"}, "whole number"),
        ("ListCalls", {"page_token": "x"}, "page_token"),
        ("ListCalls", {"page_token": "9" * 30 + "-1"}, "page_token"),
        ("ListCalls", {"filter": {"since": "2999-01-01T00:00:00Z"}}, "before `until`"),
    ],
)
async def test_a_bad_question_is_refused_with_its_cause(plane, method, asked, words):
    with refused("INVALID_ARGUMENT", words):
        await plane.call(method, **asked)


async def test_calls_that_do_not_fit_in_memory_are_counted_and_shown(plane):
    link = Link(plane)
    link.connected, sender = False, HistorySender(link, max_bytes=3 * BATCH_BYTES)
    for number in range(6):
        await send(sender, line(f"a__{number}"), line(f"a__{number}"))
    link.connected = True
    while sender.unsent:
        await sender.send()
    await sender.send()
    reply = await plane.call("ListCalls")
    assert reply.calls[0]["name"] == "a__5"
    assert 0 < reply.coverage.lost_calls == sender.lost == 12 - len(reply.calls)


async def test_parts_are_merged_a_resent_batch_counts_once_and_a_missing_part_is_named(tmp_path, on_etcd):
    async with (
        control_plane(tmp_path / "a", **on_etcd) as first,
        control_plane(tmp_path / "b", **on_etcd) as second,
    ):
        link, now = Link(first), [0]
        sender = HistorySender(link, clock=lambda: now[0])
        await send(sender, line("a__1"))
        link.loses_answers = True
        await send(sender, line("a__2"))
        assert "the link broke" in sender.fault
        link.plane, link.loses_answers = second, False
        await send(sender, line("a__3"))
        assert (sender.unsent, sender.fault) == (0, "")
        for plane in (first, second):
            assert await names(plane) == ["a__3", "a__2", "a__1"]
            summary = await plane.call("SummarizeCalls", by="backend")
            assert ([each.usage.calls for each in summary.series], summary.coverage.missing) == ([3], [])

        link.plane, link.loses_answers = first, True
        await send(sender, line("a__4"))
        await first.stop()
        link.plane, link.loses_answers = second, False
        await send(sender, line("a__5"))
        reply = await second.call("ListCalls")
        assert [call["name"] for call in reply.calls] == ["a__5", "a__3"]
        [missing] = reply.coverage.missing
        assert first.address in missing
        now[0] += RESEND_SECONDS + 1
        await sender.send()
        assert (sender.unsent, sender.lost) == (0, 1)

        # The part is found again, although its control plane now has another address.
        async with control_plane(tmp_path / "a", **on_etcd):
            await eventually(lambda: has_all(second))


async def has_all(plane):
    return await names(plane) == [f"a__{number}" for number in (5, 4, 3, 2, 1)]


async def test_a_history_that_cannot_be_written_stops_nothing_and_catches_up(tmp_path):
    (file := tmp_path / "history.db").write_bytes(secrets.token_bytes(4096))
    async with control_plane(tmp_path) as plane:
        sender = HistorySender(Link(plane))
        await send(sender, line("a__1"))
        assert "history.db cannot be used" in sender.fault
        with refused("FAILED_PRECONDITION", "history.db cannot be used"):
            await plane.call("ListCalls")
        file.unlink()
        await sender.send()
        assert await names(plane) == ["a__1"]


async def test_workers_record_nothing_for_a_control_plane_without_a_history(tmp_path):
    async with control_plane(tmp_path, history="off") as plane:
        sender = HistorySender(Link(plane))
        await send(sender, line())
        assert (sender.is_on, sender.unsent, list(tmp_path.glob("history*"))) == (False, 0, [])
        with refused("FAILED_PRECONDITION", "--history off"):
            await plane.call("ListCalls")


@pytest.mark.parametrize("url", ["mysql://u:hunter2@db/x", "postgresql://u:hunter2%zz@db/x"])
async def test_a_bad_url_stops_the_start_without_being_quoted(tmp_path, url):
    with pytest.raises(UserError, match="--history") as caught:
        async with control_plane(tmp_path, history=url):
            pass
    assert "hunter2" not in str(caught.value)


async def test_a_worker_that_moved_takes_leave_of_both_parts(tmp_path, on_etcd):
    async with (
        control_plane(tmp_path / "a", **on_etcd) as first,
        control_plane(tmp_path / "b", **on_etcd) as second,
    ):
        link = Link(first)
        sender = HistorySender(link, "w")
        await send(sender, line("a__1"))
        link.plane = second
        await send(sender, line("a__2"))
        files = [Sqlite(tmp_path / name / "history.db").connect() for name in "ab"]
        for file in files:
            senders.heard(lambda statement, *values, file=file: file.execute(statement, values), "w", 1)
        [missing] = (await second.call("ListCalls")).coverage.missing
        assert missing.startswith("A worker was killed")
        await sender.close()
        assert (await second.call("ListCalls")).coverage.missing == []
        for file in files:
            file.close()


@pytest.mark.parametrize(("claimed", "believed"), [("lab.1", "lab.1"), ("office.1", ""), ("central", "")])
async def test_an_edge_worker_cannot_take_leave_for_another(claimed, believed):
    parting = batch([], worker=claimed, parting=True)
    edge_batches.confine(parting, WorkerToken(id="lab"), bool)
    assert parting.worker == believed
