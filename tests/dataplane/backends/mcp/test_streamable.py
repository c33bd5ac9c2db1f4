"""Streamable HTTP backends: sessions, replicas, restarts, resumption and refusals."""

import asyncio
import json

import pytest
from msgspec import Raw

from dataplane.credentials import Authorization
from dataplane.errors import BackendError, Overloaded, RpcError
from dataplane.protocol.exchange import Binding, ClientProfile
from tests.support.backend_side import LEGACY_CLIENT, MODERN_CLIENT, Mounted, Recorder
from tests.support.gateway import free_port
from tests.support.manual_clock import ManualClock
from tests.support.servers.raw_http import until
from tests.support.servers.small_mcp import PREFIX, SmallServer, encode

pytestmark = pytest.mark.anyio


def on_calls(server, handle):
    """Let `handle` answer tool calls in the server's place."""

    async def answer(request):
        await (handle if b"tools/call" in request.body else server.answer)(request)

    server.handle = answer


async def test_a_session_opens_once_and_is_deleted_at_its_end():
    async with SmallServer("sessions") as server, Mounted(urls=[server.url]) as mount:
        session = await mount.session()
        await until(lambda: not server.sessions)
        assert sorted(await asyncio.gather(*(session.call("count") for _ in range(5)))) == list("12345")
        assert session.bindings == [Binding(server.url, "2025-11-25", *server.sessions)]
        await session.inner.close()
        assert not server.sessions


async def test_another_worker_carries_a_session_on_from_its_binding():
    async with SmallServer("sessions") as server:
        async with Mounted(urls=[server.url]) as first:
            session = await first.session()
            await session.call("count")
        async with Mounted(urls=[server.url]) as second:
            assert await (await second.session(binding=session.bindings[0])).call("count") == "2"
        assert len({message["id"] for message in server.seen("tools/call")}) == 2


@pytest.mark.parametrize("change", [{"movable": False}, {"replica": "http://127.0.0.1:1"}, {}])
async def test_a_binding_that_cannot_be_carried_on_is_reported_once(change):
    async with SmallServer("sessions") as server, Mounted(urls=[server.url]) as mount:
        fields = {"replica": server.url, "revision": "2025-11-25", "session_id": "expired"}
        session = await mount.session(binding=Binding(**fields | change))
        with pytest.raises(BackendError, match="is lost"):
            await session.call("count")
        assert await session.call("count") == "1"


async def test_a_new_session_gets_the_log_level_and_subscriptions_of_the_lost_one():
    async with SmallServer("sessions") as server, Mounted(urls=[server.url]) as mount:
        session, exchange = await mount.session(), Recorder(log_level="warning")
        await session.inner.subscribe("file:///a")
        await session.inner.request("tools/list", {}, exchange)
        server.sessions.clear()
        assert await session.call("count", exchange) == "1"
        assert [message["params"] for message in server.seen("logging/setLevel")] == [
            {"level": "warning"}
        ] * 2
        assert len(server.seen("resources/subscribe")) == 2


async def test_an_idle_session_is_deleted_and_opened_again():
    clock = ManualClock()
    async with (
        SmallServer("sessions") as server,
        Mounted(urls=[server.url], idle_timeout="90s", clock=clock) as mount,
    ):
        session = await mount.session()
        await session.call("count")
        await clock.advance(90)
        await until(lambda: not server.sessions)
        with pytest.raises(BackendError, match="is lost"):
            await session.call("count")
        assert await session.call("count") == "1"


@pytest.mark.parametrize(("before", "after"), [("modern", "sessionless"), ("sessionless", "modern")])
async def test_a_backend_redeployed_in_the_other_era_loses_no_call(before, after):
    async with SmallServer(before) as server, Mounted(urls=[server.url]) as mount:
        session = await mount.session()
        await session.call("echo")
        server.kind = after
        assert await session.call("echo", text="again") == "again"


async def test_strangers_share_no_state_when_a_backend_starts_keeping_it():
    async with SmallServer("sessionless") as server, Mounted(urls=[server.url]) as mount:
        pooled = await mount.session()
        await pooled.call("echo")
        server.kind = "sessions"
        assert [await pooled.call("count") for _ in range(2)] == ["1", "1"]
        assert await mount.backend.stateful(LEGACY_CLIENT)
        await until(lambda: not server.sessions)


@pytest.mark.parametrize(
    ("kind", "pins", "first"),
    [
        ("sessions", {"revision": "2025-03-26"}, "POST"),
        ("sse", {"transport": "sse"}, "GET"),
    ],
)
async def test_what_is_pinned_is_not_probed(kind, pins, first):
    async with SmallServer(kind) as server, Mounted(urls=[server.url], **pins) as mount:
        await mount.backend.discover()
    assert server.requests[0].method == first
    assert (
        json.loads(next(request.body for request in server.requests if request.body))["method"]
        == "initialize"
    )
    assert server.log[0]["params"]["protocolVersion"] == pins.get("revision", "2025-11-25")


async def test_a_server_of_an_older_revision_is_not_probed_for_the_modern_one():
    async def outdated(request):
        request.body = request.body.replace(b"2025-11-25", b"2025-03-26")
        await server.answer(request)

    async with SmallServer("sessions") as server, Mounted(urls=[server.url]) as mount:
        server.handle = outdated
        for client in (LEGACY_CLIENT, MODERN_CLIENT):
            assert await (await mount.session(client)).call("count") == "1"
    assert not any(b"server/discover" in request.body for request in server.requests)


async def test_a_caller_whose_handshake_is_refused_harms_no_other():
    async def picky(request):
        if b"nonsense" not in request.body:
            return await server.answer(request)
        error = {"id": json.loads(request.body)["id"], "error": {"code": -32602, "message": "Bad capability"}}
        return request.reply(200, encode(error))

    async with SmallServer("sessions") as server, Mounted(urls=[server.url]) as mount:
        server.handle = picky
        with pytest.raises(RpcError, match="Bad capability"):
            await (await mount.session(ClientProfile("2025-11-25", {"roots": "nonsense"}))).call("count")
        assert mount.replicas.healthy == 1


async def test_a_pin_that_the_server_does_not_meet_is_an_error():
    async with SmallServer("modern") as server, Mounted(urls=[server.url], revision="2025-11-25") as mount:
        with pytest.raises(BackendError, match="Wrong version"):
            await mount.backend.discover()


async def test_a_web_page_is_named_as_no_mcp_server():
    async def page(request):
        request.reply(200, b"<html>", content_type="text/html")

    async with SmallServer("modern") as server, Mounted(urls=[server.url]) as mount:
        server.handle = page
        with pytest.raises(BackendError, match="does not answer as an MCP server"):
            await mount.backend.discover()


async def test_an_endpoint_on_another_origin_gets_no_message():
    async with SmallServer("sse") as server, SmallServer("sse") as other:

        async def misdirect(request):
            request.open_stream()
            request.chunk(f"event: endpoint\ndata: {other.url}/post\n\n".encode())

        server.handle = misdirect
        async with Mounted(urls=[server.url], transport="sse") as mount:
            with pytest.raises(BackendError, match="same origin"):
                await mount.backend.discover()
        assert other.connections == 0


async def test_a_modern_request_carries_the_caller_and_keeps_unknown_fields():
    client = ClientProfile("2025-11-25", {"sampling": {}, "tasks": {}}, {"name": "agent", "version": "2"})
    params = {"name": "écho", "future": Raw(b"[1e400]"), "_meta": Raw(b'{"example.com/x": 1}')}
    async with SmallServer("modern") as server, Mounted(urls=[server.url]) as mount:
        await (await mount.session(client)).inner.request(
            "tools/call", params, Recorder(client, log_level="info")
        )
    request = server.requests[-1]
    assert b'"future":[1e400]' in request.body
    assert (request.headers["mcp-method"], request.headers["mcp-name"]) == (
        "tools/call",
        "=?base64?w6ljaG8=?=",
    )
    assert server.log[-1]["params"]["_meta"] == {
        "example.com/x": 1,
        f"{PREFIX}protocolVersion": "2026-07-28",
        f"{PREFIX}clientCapabilities": {"sampling": {}},
        f"{PREFIX}clientInfo": client.info,
        f"{PREFIX}logLevel": "info",
    }


def mirrored(name, kind):
    return {"name": name, "inputSchema": {"properties": {"text": {"type": kind, "x-mcp-header": "Zone"}}}}


async def test_a_header_mismatch_is_cured_from_the_servers_own_list():
    async with SmallServer("modern", tools=[mirrored("echo", "string")]) as server:

        async def strict(request):
            if request.headers.get("mcp-param-zone") == "eu":
                return await server.answer(request)
            error = {"code": -32020, "message": "Mismatch"}
            return request.reply(400, encode({"id": json.loads(request.body)["id"], "error": error}))

        on_calls(server, strict)
        async with Mounted(urls=[server.url]) as mount:
            assert await (await mount.session()).call("echo", text="eu") == "eu"
            assert mount.stale.is_set()
        assert len(server.seen("tools/call")) == 1


async def test_odd_tools_do_not_fail_the_list():
    odd = [None, {"name": ["x"]}, {"name": "a b", "inputSchema": 7}, mirrored("bad", "object")]
    async with (
        SmallServer("modern", tools=odd) as server,
        Mounted(urls=[server.url]) as mount,
    ):
        assert await mount.tools() == odd


async def test_a_response_that_breaks_is_resumed_from_its_last_event():
    async with SmallServer("sessions") as server, Mounted(urls=[server.url]) as mount:
        calls = []

        async def answer(request):
            if b"tools/call" in request.body:
                calls.append(json.loads(request.body)["id"])
                request.open_stream()
                request.chunk(b"id: 7\nretry: 1\ndata:\n\nid: 8\ndata: {")
                request.writer.close()
            elif request.headers.get("last-event-id") == "7":
                request.open_stream()
                request.chunk(
                    b"data: %b\n\n" % encode({"id": calls[0], "result": {"content": [{"text": "late"}]}})
                )
            else:
                await server.answer(request)

        server.handle = answer
        assert await (await mount.session()).call("echo") == "late"
        assert len(calls) == 1


@pytest.mark.parametrize("fault", ["drop", "end", 500, 503])
async def test_a_call_that_may_have_run_is_never_repeated(fault):
    async with SmallServer("modern") as one, SmallServer("modern") as other:
        calls = []

        async def fail(request):
            calls.append(request)
            if fault == "drop":
                request.writer.close()
            elif fault == "end":
                request.open_stream()
                request.chunk(b"")
            else:
                request.reply(fault)

        on_calls(one, fail)
        on_calls(other, fail)
        async with Mounted(urls=[one.url, other.url]) as mount:
            with pytest.raises(BackendError) as failure:
                await (await mount.session()).call("echo")
        assert failure.value.sent
        assert len(calls) == 1


async def test_a_rate_limit_keeps_its_retry_time():
    async def limit(request):
        request.reply(429, retry_after=7)

    async with SmallServer("modern") as server, Mounted(urls=[server.url]) as mount:
        on_calls(server, limit)
        with pytest.raises(Overloaded) as failure:
            await (await mount.session()).call("echo")
    assert failure.value.retry_after == 7


class Tokens:
    per_user = False
    number = 0

    async def authorization(self, caller):
        return Authorization({"authorization": f"Bearer {self.number}"})

    def rejected(self, caller, authorization):
        self.number += 1
        return True


async def test_a_refused_credential_is_renewed_once_and_a_caller_cannot_replace_it():
    async with SmallServer("modern") as server, Mounted(Tokens(), urls=[server.url]) as mount:
        valid = "Bearer 1"

        async def guard(request):
            if request.headers["authorization"] == valid:
                return await server.answer(request)
            return request.reply(401, www_authenticate="Bearer realm=inner")

        on_calls(server, guard)
        session, exchange = await mount.session(), Recorder(headers={"Authorization": "mine", "X-Team": "a"})
        assert await session.call("echo", exchange, text="in") == "in"
        assert server.requests[-1].headers["x-team"] == "a"
        valid = None
        with pytest.raises(BackendError, match="refused the credential"):
            await session.call("echo")


async def test_a_session_stays_on_its_replica_when_another_is_added():
    async with SmallServer("sessions") as old, SmallServer("sessions") as new:
        async with Mounted(urls=[old.url]) as mount:
            sessions = [await mount.session(key=str(n)) for n in range(8)]
            await asyncio.gather(*(session.call("count") for session in sessions))
        async with Mounted(urls=[new.url, old.url]) as mount:
            for n, session in enumerate(sessions):
                assert (
                    await (await mount.session(binding=session.bindings[0], key=str(n))).call("count") == "2"
                )


async def test_a_session_whose_replica_died_reports_it_and_moves():
    async with (
        SmallServer("sessions") as one,
        SmallServer("sessions") as other,
        Mounted(urls=[one.url, other.url]) as mount,
    ):
        session = await mount.session()
        await session.call("count")
        await (one if session.bindings[0].replica == one.url else other).__aexit__()
        await asyncio.sleep(0.05)
        with pytest.raises(BackendError, match="is lost"):
            await session.call("count")
        assert [await session.call("count") for _ in range(2)] == ["1", "2"]


async def test_the_retry_of_a_round_goes_to_the_replica_that_it_names():
    async with (
        SmallServer("modern") as one,
        SmallServer("modern") as other,
        Mounted(urls=[one.url, other.url]) as mount,
    ):
        inner, exchange = (await mount.session(MODERN_CLIENT)).inner, Recorder(MODERN_CLIENT)
        free = [await inner.request("tools/call", {"name": "echo"}, exchange) for _ in range(4)]
        assert {reply.replica for reply in free} == {one.url, other.url}
        for _ in range(4):
            reply = await inner.request("tools/call", {"name": "echo"}, exchange, replica=other.url)
            assert reply.replica == other.url


@pytest.mark.parametrize("kind", ["modern", "sessions"])
async def test_a_dead_replica_costs_no_call_and_is_probed_back(kind):
    port = free_port()
    async with SmallServer(kind) as live, Mounted(urls=[f"http://127.0.0.1:{port}", live.url]) as mount:
        sessions = [await mount.session(key=str(n)) for n in range(30)]
        assert await asyncio.gather(*(session.call("echo", text="ok") for session in sessions)) == ["ok"] * 30
        assert mount.replicas.healthy == 1
        assert "refused" in mount.replicas.last_error
        async with SmallServer(kind, port):
            await until(lambda: mount.replicas.healthy == 2)


async def test_listening_goes_on_after_the_backend_restarts():
    port = free_port()
    async with Mounted(urls=[f"http://127.0.0.1:{port}"]) as mount:
        async with SmallServer("modern", port):
            session = await mount.session()
            await session.inner.subscribe("file:///a")
        async with SmallServer("modern", port) as server:
            [listen] = await until(lambda: server.seen("subscriptions/listen"))
    assert listen["params"]["notifications"]["resourceSubscriptions"] == ["file:///a"]
