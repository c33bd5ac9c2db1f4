"""A worker's parts that follow the config, without a process or a socket."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from dataplane.background import every
from dataplane.calls.call import Call
from dataplane.calls.record import Record
from dataplane.credentials import Credentials
from dataplane.edge.sites import Sites
from dataplane.reloading import Reloader
from dataplane.revocation import REVOKED, Revocation
from dataplane.routing.state import ServingState
from dataplane.routing.view import Endpoint, View
from dataplane.sessions.streams import Streams
from tests.dataplane.credentials.world import serve
from tests.support.snapshots import snapshot
from toolway.identity import ANONYMOUS
from toolway.options import WorkerOptions
from toolway.policy import Decision
from toolway.v1.status_pb2 import Member

pytestmark = pytest.mark.anyio

OPTIONS = WorkerOptions(listen="127.0.0.1:1", control=(), token="")
OPEN = {"name": "open", "subjects": ["anonymous"], "allow": ["*"]}


@pytest.fixture
async def worker():
    state, calls, credentials = ServingState(), set(), Credentials(None, OPTIONS)
    reloader = Reloader(
        state,
        calls,
        credentials,
        OPTIONS.base_url,
        lambda: (0, 1),
        lambda backend: None,
        Sites(Member(), state),
    )
    await reloader.apply(snapshot(["shop__list"], policies=[OPEN]))
    return SimpleNamespace(state=state, calls=calls, credentials=credentials, reloader=reloader)


async def published_keys(worker):
    return (await serve(worker.credentials, "/.well-known/jwks.json")).body


async def test_nothing_of_a_refused_config_is_in_use(worker):
    config, keys = worker.state.config, await published_keys(worker)
    unusable = replace(config.snapshot, sealing_keys=(b"n" * 32,), catalogs={"shop": "no catalog"})
    with pytest.raises(AttributeError):
        await worker.reloader.apply(unusable)
    assert worker.state.config is config
    assert await published_keys(worker) == keys


async def test_a_call_whose_check_fails_is_stopped_and_the_others_are_still_checked(worker):
    def running(permit):
        view = View(worker.state.config, ANONYMOUS, Endpoint())
        call = Call("tools/call", {}, None, view, None, None, None, Record(ANONYMOUS), permits=(permit,))
        call.task = asyncio.create_task(asyncio.Event().wait())
        worker.calls.add(call)
        return call

    broken = [running(lambda rights: 1 / 0) for _ in range(2)]
    denied, allowed = (running(lambda _, allows=allows: Decision(allows, "", "")) for allows in (False, True))
    await Revocation(worker.state, worker.calls, Streams(worker.state, None)).review(only_expired=False)
    assert [call.stop_error for call in (*broken, denied, allowed)] == [REVOKED, REVOKED, REVOKED, None]
    allowed.stop()


async def test_upkeep_goes_on_after_a_round_that_fails(caplog):
    rounds = asyncio.Queue()

    def work():
        rounds.put_nowait(None)
        raise ValueError("a round fails")

    upkeep = asyncio.create_task(every(0, work))
    second = asyncio.gather(rounds.get(), rounds.get())
    await asyncio.wait([upkeep, second], return_when=asyncio.FIRST_COMPLETED)
    assert upkeep.cancel()
    assert "a round fails" in caplog.text
