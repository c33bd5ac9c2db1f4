"""How often and how long a call may run, and what its credential sees."""

import asyncio
import contextlib
from collections import Counter

import pytest

from dataplane.backends.outbound import PROBE_TIMEOUT_SECONDS, Operation, OutboundClient
from dataplane.backends.rest import backend as rest_backend
from dataplane.backends.rest.backend import RestBackend
from dataplane.backends.transport import replicas
from dataplane.backends.transport.errors import TimedOut, Unreachable
from dataplane.backends.transport.replicas import Replicas, ReplicaState
from dataplane.credentials import Authorization
from dataplane.credentials.static import StaticSource
from dataplane.errors import BackendError, Refused
from tests.support.backend_side import Mounted, Recorder
from tests.support.manual_clock import ManualClock
from tests.support.openapi import catalog, config, document
from tests.support.servers.raw_http import RawServer, until
from tests.support.servers.small_mcp import SmallServer
from toolway.v1.backend_pb2 import Backend
from toolway.v1.status_pb2 import ERROR_KIND_MAX_TIMEOUT, ERROR_KIND_TIMEOUT

pytestmark = pytest.mark.anyio
NO_CREDENTIAL = StaticSource(Authorization())
REPORT = document({"/report": {"get": {}}})


class Scripted(Operation):
    def __init__(self, work, safe=False):
        self.work, self.safe, self.tried = work, safe, []

    async def attempt(self, url, deadline):
        self.tried.append(url)
        result = await self.work(url)
        self.unavailable = result == 503
        return result


def client(**limits):
    return OutboundClient(Backend(**limits), [], NO_CREDENTIAL, ManualClock())


async def attempts(outbound, pool, error, safe):
    async def fail(url):
        raise error

    operation = Scripted(fail, safe)
    with pytest.raises(BackendError):
        await outbound.call(operation, pool)
    return operation.tried


@pytest.mark.parametrize(
    ("urls", "error", "safe", "count"),
    [
        ("abc", Unreachable("refused", sent=False), False, 3),
        ("abc", Unreachable("broke", sent=True), False, 1),
        ("abc", Unreachable("broke", sent=True), True, 3),
        ("abc", BackendError("bad credential", sent=False), True, 1),
        ("abc", TimedOut("silent"), True, 1),
        ("a", Unreachable("broke", sent=True), True, 2),
        ("a", Unreachable("refused", sent=False), True, 1),
    ],
)
async def test_a_request_is_retried_only_if_it_was_not_sent_or_is_safe(urls, error, safe, count):
    tried = await attempts(client(), Replicas(urls), error, safe)
    assert (len(tried), len(set(tried))) == (count, min(count, len(urls)))


async def test_retries_stay_within_their_budget():
    outbound, refused = client(), Unreachable("refused", sent=False)
    pool = Replicas("ab", clock=outbound.clock)
    retries = sum(
        [len(await attempts(outbound, pool, refused.with_traceback(None), False)) - 1 for _ in range(5000)]
    )
    assert retries == pytest.approx(replicas.RETRY_RESERVE + 5000 * replicas.RETRIES_PER_CALL, abs=2)


async def test_calls_go_to_the_least_loaded_replica():
    outbound, pool, release, served = client(), Replicas("abc"), asyncio.Event(), Counter()

    async def serve(url):
        served[url] += 1
        if url == "a":
            await release.wait()

    calls = []
    for _ in range(30):
        calls.append(asyncio.create_task(outbound.call(Scripted(serve), pool)))
        await asyncio.sleep(0)
    release.set()
    await asyncio.gather(*calls)
    assert served["a"] == 1
    assert min(served["b"], served["c"]) >= 9


@pytest.mark.parametrize(("safe", "statuses"), [(True, {200}), (False, {200, 503})])
async def test_an_unavailable_answer_is_retried_elsewhere_only_if_safe(safe, statuses):
    async def serve(url):
        return 503 if url == "a" else 200

    outbound, pool = client(), Replicas("ab")
    assert {await outbound.call(Scripted(serve, safe), pool) for _ in range(4)} == statuses


async def test_max_timeout_counts_across_replicas():
    outbound = client(max_timeout={"seconds": 10})

    async def break_late(url):
        await outbound.clock.sleep(6)
        raise Unreachable("broke", sent=True)

    operation = Scripted(break_late, safe=True)
    call = asyncio.create_task(outbound.call(operation, Replicas("abc")))
    await outbound.clock.advance(11)
    assert (call.exception().kind, len(operation.tried)) == (ERROR_KIND_MAX_TIMEOUT, 2)


@contextlib.asynccontextmanager
async def rest(servers, source=NO_CREDENTIAL, spec=REPORT, **settings):
    """Gives a function that starts a call of the document's first operation, and the outbound client."""
    backend = config(urls=[server.url for server in servers], **settings)
    outbound = OutboundClient(backend, list(backend.urls), source, ManualClock())
    api, tool = RestBackend(backend, outbound), catalog(spec).tools[0]
    try:
        yield lambda **arguments: asyncio.create_task(api.call(tool, arguments, Recorder())), outbound
    finally:
        await outbound.close()


def seen(method, *servers):
    return [request for server in servers for request in server.requests if request.method == method]


async def slow_tool(request):
    if request.method == "OPTIONS":
        request.reply(204)


async def test_a_slow_tool_runs_once_and_ejects_no_replica():
    async with (
        RawServer(slow_tool) as one,
        RawServer(slow_tool) as two,
        rest([one, two]) as (start, outbound),
    ):
        calls = [start() for _ in range(10)]
        await until(lambda: len(seen("GET", one, two)) == 10)
        # The last step ends with the calls, so that no probe runs out of time.
        await outbound.clock.advance(60.25)
        assert {call.exception().kind for call in calls} == {ERROR_KIND_TIMEOUT}
        assert outbound.replicas.healthy == 2
        await until(lambda: {replica.state for replica in outbound.replicas.all} == {ReplicaState.HEALTHY})
        assert len(seen("GET", one, two)) == 10


async def test_a_frozen_replica_is_ejected_once_it_ignores_a_probe_too():
    async with RawServer(lambda request: request.hung_up()) as frozen, rest([frozen]) as (start, outbound):
        call = start()
        await until(lambda: frozen.requests)
        await outbound.clock.advance(61)
        assert (call.exception().kind, outbound.replicas.healthy) == (ERROR_KIND_TIMEOUT, 1)
        await outbound.clock.advance(PROBE_TIMEOUT_SECONDS)
        assert outbound.replicas.healthy == 0


class Renewable(StaticSource):
    def rejected(self, caller, authorization):
        return True


async def test_max_timeout_counts_across_the_retry_after_a_401():
    async def wait(request):
        pass

    source = Renewable(Authorization())
    async with RawServer(wait) as server, rest([server], source, max_timeout="10s") as (start, outbound):
        call = start()
        await until(lambda: server.requests)
        await outbound.clock.advance(6)
        server.requests[0].reply(401)
        await until(lambda: len(server.requests) == 2)
        await outbound.clock.advance(5)
        assert call.exception().kind == ERROR_KIND_MAX_TIMEOUT


async def test_max_timeout_counts_across_a_reopened_session():
    clock, held = ManualClock(), []

    async def hold_calls(request):
        return held.append(request) if b"tools/call" in request.body else await server.answer(request)

    async with (
        SmallServer("sessions") as server,
        Mounted(urls=[server.url], max_timeout="10s", clock=clock) as mount,
    ):
        server.handle = hold_calls
        call = asyncio.create_task((await mount.session()).call("echo"))
        await until(lambda: held)
        await clock.advance(6)
        held[0].reply(404)
        await until(lambda: len(held) == 2)
        await clock.advance(5)
        assert call.exception().kind == ERROR_KIND_MAX_TIMEOUT


async def test_no_further_round_of_a_call_is_sent_after_its_max_timeout():
    clock = ManualClock()
    async with (
        SmallServer("modern") as server,
        Mounted(urls=[server.url], max_timeout="10s", clock=clock) as mount,
    ):
        session = (await mount.session()).inner
        first = await session.request("tools/call", {"name": "echo"}, Recorder())
        await clock.advance(11)
        with pytest.raises(TimedOut, match="max_timeout"):
            await session.request("tools/call", {"name": "echo"}, Recorder(), deadline=first.deadline)
        assert len(server.seen("tools/call")) == 1


def sign(method, url, headers, body):
    return {"x-signed": f"{method} {url} {headers['x-tenant']} {len(body or b'')}"}


SIGNING = StaticSource(Authorization({"x-tenant": "a"}, sign=sign))


async def test_a_credential_signs_each_attempt_and_redirect_of_a_rest_call():
    async def move(request):
        request.reply(503) if request.target == "/moved" else request.reply(307, location="/moved")

    async with RawServer(move) as one, RawServer(move) as two, rest([one, two], SIGNING) as (start, _):
        await start()
    for server in (one, two):
        assert [request.headers["x-signed"] for request in server.requests] == [
            f"GET {server.url}{path} a 0" for path in ("/report", "/moved")
        ]


async def test_a_credential_signs_each_request_to_an_mcp_server_with_its_body():
    async with SmallServer("sessions") as server, Mounted(SIGNING, urls=[server.url]) as mount:
        await (await mount.session()).call("echo")
        assert len(server.requests) > 2
        for request in server.requests:
            assert request.headers["x-signed"] == f"{request.method} {server.url} a {len(request.body)}"


async def test_a_rest_backend_keeps_a_bounded_number_of_decoded_plans():
    async def answer(request):
        request.reply(204)

    count = rest_backend.MAX_PREPARED_TOOLS + 1
    tools = catalog(document({f"/{n}": {"get": {}} for n in range(count)})).tools
    async with RawServer(answer) as server, rest([server]) as (_, outbound):
        api = RestBackend(config(urls=[server.url]), outbound)
        for tool in tools:
            await api.call(tool, {}, Recorder())
    assert len(server.requests) == count > len(api._plans)


def see_other(status):
    async def answer(request):
        request.reply(303, location="/made") if request.method == "POST" else request.reply(status)

    return answer


def refuse_the_account(caller, status, headers):
    raise Refused("Connect your account, and call again.")


@pytest.mark.parametrize("status", [401, 404])
@pytest.mark.parametrize("on_reply", [None, refuse_the_account])
async def test_a_write_that_was_answered_with_see_other_is_not_repeated(status, on_reply):
    source, spec = Renewable(Authorization(on_reply=on_reply)), document({"/orders": {"post": {}}})
    async with RawServer(see_other(status)) as server, rest([server], source, spec) as (start, _):
        result = await start()
    assert [request.method for request in server.requests] == ["POST", "GET"]
    assert b"Do not send the call again" in result.json


@pytest.mark.parametrize("status", [400, 401, 404, 429])
async def test_a_tool_call_that_was_answered_with_see_other_may_have_run(status):
    async def redirect_calls(request):
        is_call = b"tools/call" in request.body or request.target == "/made"
        await (see_other(status) if is_call else server.answer)(request)

    async with SmallServer("sessions") as server, Mounted(urls=[server.url]) as mount:
        server.handle = redirect_calls
        with pytest.raises(BackendError) as raised:
            await (await mount.session()).call("echo")
    assert raised.value.sent
    assert sum(b"tools/call" in request.body for request in server.requests) == 1


async def test_a_running_call_is_not_repeated_because_another_could_not_be_sent():
    async with (
        SmallServer("sse") as one,
        SmallServer("sse") as other,
        Mounted(urls=[one.url, other.url], transport="sse") as mount,
    ):
        session = await mount.session()
        running = asyncio.create_task(session.call("hang"))
        await until(lambda: one.seen("tools/call") or other.seen("tools/call"))
        home, spare = (one, other) if one.seen("tools/call") else (other, one)
        # A server that shuts down gently stops listening, but keeps its stream until its calls end.
        home._server.close()
        for request in home.requests:
            if request.method == "POST":
                request.writer.close()
        while not (running.done() or spare.seen("tools/call")):
            with contextlib.suppress(BackendError):
                await session.call("echo")
        await until(lambda: running.done() or len(spare.seen("tools/call")) > 1)
        assert "hang" not in [call["params"]["name"] for call in spare.seen("tools/call")]
        assert running.exception().sent


@pytest.mark.parametrize("status", [302, 303])
async def test_a_tool_call_whose_redirect_is_not_followed_is_not_repeated(status):
    async def redirect_calls(request):
        if b"tools/call" not in request.body:
            return await server.answer(request)
        return request.reply(status, location="http://elsewhere.invalid/made")

    async with SmallServer("modern") as server, Mounted(urls=[server.url]) as mount:
        server.handle = redirect_calls
        with pytest.raises(BackendError) as raised:
            await (await mount.session()).call("echo")
    assert raised.value.sent
    assert sum(b"tools/call" in request.body for request in server.requests) == 1
