"""What holds for an MCP backend on each transport and in each era."""

import asyncio
import contextlib
import json

import pytest

from dataplane.errors import BackendError, RpcError
from dataplane.protocol.exchange import ClientProfile
from tests.support.backend_side import ASKABLE, LEGACY_CLIENT, MODERN_CLIENT, Mounted, Recorder
from tests.support.manual_clock import ManualClock
from tests.support.servers.raw_http import until
from tests.support.servers.small_mcp import TOOLS, SmallServer, command

pytestmark = pytest.mark.anyio

LEGACY_KINDS = ["sessions", "sessionless", "sse", "stdio legacy"]
KINDS = [*LEGACY_KINDS, "modern", "stdio modern"]


@contextlib.asynccontextmanager
async def mounted(kind, **fields):
    async with contextlib.AsyncExitStack() as stack:
        if kind.startswith("stdio"):
            fields["command"] = command(kind.split()[1])
        else:
            fields["urls"] = [(await stack.enter_async_context(SmallServer(kind))).url + "/mcp"]
        yield await stack.enter_async_context(Mounted(**fields))


@pytest.mark.parametrize("kind", [*KINDS, "stdio old"])
async def test_a_server_is_detected_and_serves_callers_of_both_eras(kind):
    async with mounted(kind) as mount:
        for client in (MODERN_CLIENT, LEGACY_CLIENT):
            assert await mount.backend.stateful(client) == (kind not in ("modern", "sessionless"))
            assert await (await mount.session(client)).call("echo", text="héllo\n\u2028") == "héllo\n\u2028"
        assert [tool["name"] for tool in await mount.tools()] == TOOLS


@pytest.mark.parametrize("kind", KINDS)
async def test_twenty_megabytes_pass_each_way(kind):
    async with mounted(kind) as mount:
        text = "x" * 20_000_000
        exchange = Recorder(progress=True)
        assert await (await mount.session()).call("slow", exchange, steps=1, text=text) == text


@pytest.mark.parametrize("kind", KINDS)
async def test_concurrent_calls_each_get_their_own_progress_and_result(kind):
    async with mounted(kind) as mount:
        session, exchanges = await mount.session(), [Recorder(progress=True) for _ in range(12)]
        calls = [session.call("slow", who, steps=n, text=str(n)) for n, who in enumerate(exchanges)]
        assert await asyncio.gather(*calls) == [str(n) for n in range(12)]
        for n, who in enumerate(exchanges):
            assert who.told == [("notifications/progress", {"progress": step}) for step in range(n)]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_slow_client_slows_only_its_own_call(kind):
    async with mounted(kind) as mount:
        session, slow = await mount.session(), Recorder(progress=True)
        slow.ready.clear()
        stalled = asyncio.create_task(session.call("slow", slow, steps=50))
        for _ in range(5):
            assert await session.call("slow", Recorder(progress=True), steps=3, text="quick") == "quick"
        assert not stalled.done()
        slow.ready.set()
        await stalled
        assert len(slow.told) == 50


@pytest.mark.parametrize("kind", KINDS)
async def test_cancelling_a_call_stops_it_at_the_backend(kind):
    async with mounted(kind) as mount:
        session = await mount.session()
        call = asyncio.create_task(session.call("hang"))
        polls = 1
        while int(await session.call("seen", method="tools/call")) == polls:
            polls += 1
        call.cancel()
        async with asyncio.timeout(60):
            while await session.call("seen", method="(stopped)") == "0":
                await asyncio.sleep(0.01)


@pytest.mark.parametrize("kind", ["sessions", "sse", "modern"])
async def test_silence_times_out_and_the_session_carries_on(kind):
    clock = ManualClock()
    async with mounted(kind, timeout="1s", clock=clock) as mount:
        session = await mount.session()
        await session.call("echo")
        hanging = asyncio.create_task(session.call("hang"))
        await clock.advance(1.2)
        with pytest.raises(BackendError, match=r"within 1 s \(timeout\)") as failure:
            await hanging
        assert failure.value.sent
        assert await session.call("echo", text="next") == "next"


async def test_progress_extends_the_timeout_up_to_the_maximum():
    clock, exchange = ManualClock(), Recorder(progress=True)
    async with mounted("sessions", timeout="1s", max_timeout="2.5s", clock=clock) as mount:
        call = asyncio.create_task((await mount.session()).call("slow", exchange, steps=10**6, pause=0.02))
        for _ in range(4):
            exchange.told.clear()
            await until(lambda: exchange.told or call.done())
            await clock.advance(0.7)
        with pytest.raises(BackendError, match="max_timeout"):
            await call


async def test_waiting_for_the_caller_is_no_silence_of_the_backend():
    clock, thinker = ManualClock(), Recorder(ClientProfile("2025-11-25", ASKABLE))
    thinker.ready.clear()
    async with mounted("sessions", timeout="1s", max_timeout="2.5s", clock=clock) as mount:
        call = asyncio.create_task((await mount.session(thinker.client)).call("ask", thinker))
        await until(lambda: thinker.asked)
        await clock.advance(3)
        with pytest.raises(BackendError, match="max_timeout"):
            await call


@pytest.mark.parametrize(("kind", "untied"), [*((kind, False) for kind in LEGACY_KINDS), ("sessions", True)])
async def test_each_question_reaches_the_call_that_caused_it(kind, untied):
    client = ClientProfile("2026-07-28", ASKABLE)
    async with mounted(kind) as mount:
        session = await mount.session(client)

        async def ask(name):
            exchange = Recorder(client, name)
            answer = json.loads(await session.call("ask", exchange, text=name, untied=untied))
            assert [question["message"] for question in exchange.asked] == [name]
            assert answer["result"]["content"] == {"by": name}

        await ask("alone")
        await asyncio.gather(*map(ask, "abcde"))


@pytest.mark.parametrize("kind", ["sessions", "sse", "stdio legacy"])
async def test_a_question_past_the_limit_fails_its_call_at_once(kind, monkeypatch):
    monkeypatch.setattr("dataplane.backends.mcp.connections.base.MAX_OPEN_QUESTIONS", 0)
    client = ClientProfile("2025-11-25", ASKABLE)
    async with mounted(kind) as mount:
        session = await mount.session(client)
        with pytest.raises(BackendError, match="questions at once") as failure:
            await session.call("ask", Recorder(client))
        assert failure.value.sent
        assert await session.call("echo", text="next") == "next"


@pytest.mark.parametrize(("kind", "revision"), [("sse", "2025-11-25"), ("sessions", "2026-07-28")])
async def test_a_question_outlasts_another_call_that_it_was_taken_for(kind, revision):
    client = ClientProfile(revision, ASKABLE)
    async with mounted(kind) as mount:
        session, asker, bystander = await mount.session(client), Recorder(client), Recorder(client)
        bystander.ready.clear()
        asking = asyncio.create_task(session.call("ask", asker, untied=True, after="hang"))
        while await session.call("seen", method="(waiting)") == "0":
            await asyncio.sleep(0.01)
        passing = asyncio.create_task(session.call("hang", bystander))
        await until(lambda: bystander.asked)
        passing.cancel()
        await asyncio.wait([passing])
        bystander.ready.set()
        assert json.loads(await asking)["result"]["action"] == "accept"


@pytest.mark.parametrize("kind", LEGACY_KINDS)
async def test_a_ping_is_answered_without_the_caller(kind):
    async with mounted(kind) as mount:
        exchange = Recorder()
        assert json.loads(await (await mount.session()).call("ask", exchange, method="ping"))["result"] == {}
        assert exchange.asked == []


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "sessionless"])
async def test_change_events_and_updates_reach_the_listener(kind):
    updated, changed = "notifications/resources/updated", "notifications/tools/list_changed"
    async with mounted(kind) as mount:
        session = await mount.session()
        await session.inner.subscribe("file:///a")
        await session.call("announce", method=updated, text="file:///a")
        assert (await until(lambda: session.heard))[0] == (updated, {"uri": "file:///a"})
        assert not mount.stale.is_set()
        await session.call("announce", method=changed)
        await until(mount.stale.is_set)


@pytest.mark.parametrize("kind", KINDS)
async def test_an_error_is_passed_on_as_the_backend_sent_it(kind):
    async with mounted(kind) as mount:
        with pytest.raises(RpcError, match="No prompts/get here") as failure:
            await (await mount.session()).inner.request("prompts/get", {"name": "x"}, Recorder())
        assert failure.value.code == -32601
