"""A central worker's end of its links, against edge workers that the test plays."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import pytest

from dataplane.backends.mcp.connections.pending import OwnExchange
from dataplane.backends.transport.deadline import Deadline, Timeouts
from dataplane.edge import greeting, messages
from dataplane.edge.link import PIECE_BYTES
from dataplane.edge.site import Site
from dataplane.edge.sites import Sites
from dataplane.edge.upstream import RelayedUpstream
from dataplane.errors import BackendError
from dataplane.peers.frames import frame, next_frame
from dataplane.protocol.exchange import Binding, ClientProfile
from dataplane.protocol.notifications import (
    CANCELLED,
    LOG,
    PROGRESS,
    RESOURCE_UPDATED,
    TOOLS_CHANGED,
    is_loud_enough,
)
from dataplane.routing.state import ServingState
from tests.support.control import eventually
from tests.support.manual_clock import ManualClock
from toolway.cluster.snapshot import Snapshot
from toolway.identity import Caller
from toolway.options import Tls
from toolway.secrets.sealing import BadSeal, KeyRing
from toolway.secrets.worker_tokens import edge_keys
from toolway.v1.backend_pb2 import Backend
from toolway.v1.config_pb2 import Membership
from toolway.v1.status_pb2 import ERROR_KIND_NO_LINK, Member

pytestmark = pytest.mark.anyio

KEYS = (b"the cluster's own key",)
LAB = Backend(name="lab", workers={"site": "lab"}, relay=True)
TOKENS = [{"id": f"{name}.1", "labels": {"site": name}, "workers": 1} for name in ("lab", "vault")]


class Centre:
    def __init__(self, stack):
        config = SimpleNamespace(snapshot=Snapshot(sealing_keys=KEYS, backends={"lab": LAB}))
        self.sites, self._stack = Sites(Member(id="centre"), ServingState(config)), stack
        self.sites.follow(Membership(worker_tokens=TOKENS))
        self.site, self.listener = (
            Site(LAB, self.sites, Timeouts(LAB)),
            socket.create_server(("127.0.0.1", 0)),
        )

    async def edge(self, name, keys_of=None):
        reader, writer = await asyncio.open_connection(*self.listener.getsockname())
        self._stack.callback(writer.close)
        me, keys = (
            Member(id=f"{name}.1.a", edge=f"{name}.1"),
            KeyRing(edge_keys(KEYS, f"{keys_of or name}.1")),
        )
        await greeting.greet(reader, writer, me, keys, lambda _: True)
        await eventually(lambda: me.id in self.sites.links)

        async def read():
            while isinstance(message := messages.read_message(await next_frame(reader)), messages.Beat):
                pass
            return message

        return SimpleNamespace(read=read, send=lambda message: writer.write(frame(message)))

    def call(self, arguments=b"{}", **exchange):
        own = OwnExchange(Caller("identity:ann", token="her-key"), ClientProfile("2025-11-25"))
        vars(own).update(exchange)
        return asyncio.create_task(
            self.site.order(self.site.pick(), messages.RestCall("echo", arguments), own)
        )

    def session(self, notify):
        """Gives the number of a session on the lab's link."""
        listener = SimpleNamespace(notify=notify)
        session = SimpleNamespace(listener=listener, stands=lambda *_: None, left=lambda *_, **__: None)
        self.site.pick().sessions[7] = session
        return 7


@pytest.fixture
async def centre():
    with contextlib.ExitStack() as stack:
        made = Centre(stack)
        await made.sites.start(made.listener, Tls())
        stack.callback(made.sites.close)
        yield made


async def test_an_edge_worker_speaks_only_of_its_own_calls_and_gives_no_orders(centre):
    lab, vault = await centre.edge("lab"), await centre.edge("vault")
    call = centre.call()
    order = await lab.read()
    assert b"her-key" not in frame(order)
    vault.send(messages.Reply(order.id, messages.Answer(b'"forged"')))
    vault.send(messages.Question(1, order.id, 0, "roots/list", b"{}"))
    assert isinstance((await vault.read()).outcome, messages.RpcFault)
    vault.send(order)
    await eventually(lambda: list(centre.sites.links) == ["lab.1.a"])
    lab.send(messages.Reply(order.id, messages.Answer(b'"true"')))
    assert (await call).json == b'"true"'


async def test_one_tokens_keys_open_no_link_under_another(centre):
    with pytest.raises(BadSeal):
        await centre.edge("lab", keys_of="vault")


async def test_a_revocation_ends_the_link_and_its_calls(centre):
    lab = await centre.edge("lab")
    call = centre.call()
    await lab.read()
    centre.sites.follow(Membership(worker_tokens=TOKENS[1:]))
    with pytest.raises(BackendError, match="broke") as failure:
        await call
    assert failure.value.sent
    with pytest.raises(asyncio.IncompleteReadError):
        await centre.edge("lab")


async def test_no_forwarded_header_takes_the_callers_token_to_the_site(centre):
    lab = await centre.edge("lab")
    call = centre.call(headers={"X-Original-Authorization": "Bearer her-key", "X-Tenant": "north"})
    assert (await lab.read()).headers == {"X-Tenant": "north"}
    call.cancel()


async def test_an_edge_worker_tells_a_client_nothing_of_its_other_calls(centre):
    lab, heard = await centre.edge("lab"), []

    async def notify(method, params):
        heard.append(method)

    call, session = centre.call(notify=notify), centre.session(lambda method, params: heard.append(method))
    order = await lab.read()
    for method in (CANCELLED, RESOURCE_UPDATED, LOG):
        lab.send(messages.Notice(order.id, 0, method, b"{}"))
    for method in (CANCELLED, PROGRESS, TOOLS_CHANGED):
        lab.send(messages.Notice(0, session, method, b"{}"))
    lab.send(messages.Reply(order.id, messages.Answer()))
    await call
    assert sorted(heard) == [LOG, TOOLS_CHANGED]


async def test_a_backends_malformed_notification_costs_the_other_calls_nothing(centre):
    lab = await centre.edge("lab")
    call, session = centre.call(), centre.session(lambda method, params: is_loud_enough(params, "info"))
    order = await lab.read()
    lab.send(messages.Notice(0, session, LOG, b'{"level": 1e999}'))
    lab.send(messages.Reply(order.id, messages.Answer(b"1")))
    assert (await call).json == b"1"


async def test_a_binding_cannot_crowd_other_backends_out_of_a_sessions_record(centre):
    lab = await centre.edge("lab")
    lab.send(messages.Bound(1, 7, Binding("url", session_id="x" * 40_000), messages.Standing()))
    assert isinstance((await lab.read()).outcome, messages.BackendFault)


async def test_pieces_within_pieces_end_the_link(centre):
    lab = await centre.edge("lab")
    message = messages.Beat()
    for _ in range(2):
        message = messages.Piece(memoryview(frame(message)[4:]), True, True)
    lab.send(message)
    await eventually(lambda: not centre.sites.links)


async def test_an_edge_worker_tells_only_of_accounts_at_its_own_backends(centre):
    heard = []
    centre.sites.on_account = heard.append
    for name in ("vault", "lab"):
        edge = await centre.edge(name)
        edge.send(messages.AccountChanged("lab", f"identity:{name}", False))
        edge.send(messages.Leaving(1))
        await edge.read()
    assert [change.subject for change in heard] == ["identity:lab"]


async def test_a_call_of_a_few_pieces_overtakes_a_large_one(centre):
    lab = await centre.edge("lab")
    calls, pieces = [centre.call(bytes(count * PIECE_BYTES)) for count in (500, 3)], 0
    while not (await lab.read()).last:
        pieces += 1
    assert pieces < 500
    for call in calls:
        call.cancel()


async def test_a_small_call_overtakes_a_large_one(centre):
    lab = await centre.edge("lab")
    calls = [centre.call(bytes(500 * PIECE_BYTES)), centre.call()]
    while isinstance(message := await lab.read(), messages.Piece):
        assert not message.last
    assert message.work.arguments == b"{}"
    for call in calls:
        call.cancel()


async def test_an_edge_worker_that_leaves_gets_no_more_calls_and_is_seen_off_after_its_last(centre):
    lab = await centre.edge("lab")
    call = centre.call()
    order = await lab.read()
    lab.send(messages.Leaving(1))
    await eventually(lambda: not centre.site.links())
    assert centre.sites.links["lab.1.a"].running
    lab.send(messages.Reply(order.id, messages.Answer()))
    await call
    assert (await lab.read()).id == 1


async def test_a_site_is_reported_down_for_as_long_as_it_has_no_link(centre):
    upstream = RelayedUpstream(LAB, [], centre.sites)
    assert (upstream.report().healthy_replicas, upstream.report().error_kind) == (0, ERROR_KIND_NO_LINK)
    await centre.edge("lab")
    assert (upstream.report().healthy_replicas, upstream.report().last_error) == (1, "")


async def test_no_later_round_of_a_call_is_sent_after_max_timeout(centre):
    await centre.edge("lab")
    clock, own = ManualClock(), OwnExchange(Caller("identity:ann"), ClientProfile("2025-11-25"))
    deadline = Deadline(Timeouts(Backend(max_timeout={"seconds": 5}), clock))
    await clock.advance(6)
    with pytest.raises(BackendError, match="max_timeout"):
        await centre.site.order(centre.site.pick(), messages.Listen(), own, deadline=deadline)


async def test_a_new_worker_waits_only_for_the_sites_that_it_relays_to(centre):
    assert not centre.sites.is_settled()
    await centre.edge("lab")
    assert centre.sites.is_settled()
