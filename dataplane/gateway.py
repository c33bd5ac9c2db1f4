"""Puts a worker together. Each part gets here what it needs of the others, and none imports this module."""

import asyncio
from functools import partial

from dataplane.background import every
from dataplane.builtins import BUILT_IN_TOOLS
from dataplane.builtins.base import Builtins, Services
from dataplane.builtins.held_reader import HeldReader
from dataplane.calls.call import Call
from dataplane.calls.history import HistorySender
from dataplane.calls.record import Recorder
from dataplane.credentials import Credentials
from dataplane.edge.messages import AccountChanged
from dataplane.edge.serving import CentreLink
from dataplane.edge.sites import Sites
from dataplane.edge.uplinks import Uplinks
from dataplane.edge.upstream import RelayedUpstream
from dataplane.fairness.memory import Memory
from dataplane.front import approval_page
from dataplane.front.app import App
from dataplane.front.legacy import LegacyMessages
from dataplane.front.sse import HttpSse
from dataplane.front.streamable import StreamableHttp
from dataplane.held.store import ResultStore
from dataplane.http.bodies import Bodies
from dataplane.http.disconnects import Disconnects
from dataplane.http.pages import PageHandler
from dataplane.http.sign_in import SignIn
from dataplane.methods import lifecycle
from dataplane.methods.dispatch import Dispatcher, Handler
from dataplane.methods.prompts import Prompts
from dataplane.methods.resources import Resources
from dataplane.methods.subscriptions import Subscriptions
from dataplane.methods.tasks import Tasks
from dataplane.methods.tools import Tools
from dataplane.metrics import export_readings
from dataplane.peers import Peer
from dataplane.peers.client import Peers
from dataplane.peers.frames import Borrow
from dataplane.pipeline import steps
from dataplane.pipeline.approvals.control import Approvals
from dataplane.pipeline.backends import Backends
from dataplane.pipeline.isolation import Isolation
from dataplane.pipeline.runner import Pipeline
from dataplane.questions.legacy import LegacyQuestions
from dataplane.questions.modern import ModernQuestions
from dataplane.questions.tasks import TaskQuestions
from dataplane.reloading import Reloader
from dataplane.revocation import Revocation
from dataplane.routing.rate_limits import Shard
from dataplane.routing.state import ServingState
from dataplane.routing.user_catalogs import retry_user_catalog
from dataplane.sessions.directory import Directory
from dataplane.sessions.records import Records
from dataplane.sessions.streams import Streams
from dataplane.sessions.table import SessionTable
from dataplane.trials.runner import Trials
from toolway.audit import Audit
from toolway.catalog import Listing
from toolway.cluster.retrieval import RetrievalClient
from toolway.cluster.snapshot import Snapshot
from toolway.cluster.subscriber import Subscriber
from toolway.cooperative import paced
from toolway.identity import Caller
from toolway.options import WorkerOptions
from toolway.v1.backend_pb2 import Backend
from toolway.v1.sessions_pb2 import SessionMoved
from toolway.v1.status_pb2 import Member, Report

# How often streams get a keep-alive, and what has idled out is freed. Balancers cut 60 s of silence.
UPKEEP_SECONDS = 15
# How often the worker looks for a request whose body has stopped arriving.
STALL_CHECK_SECONDS = 1


class Gateway:
    """The worker's parts. It is also what the config stream's `Subscriber` calls."""

    def __init__(self, options: WorkerOptions, member: Member) -> None:
        self.options, base_url, me = options, options.base_url, Peer(member.id, member.address)
        self.state = state = ServingState()
        self.calls: set[Call] = set()
        self.memory = Memory()
        self.bodies, disconnects = Bodies(self.memory), Disconnects()

        # The other services.
        self.subscriber = subscriber = Subscriber(member, options, self)
        self._retrieval = RetrievalClient(lambda: subscriber.members, options.tls)
        self.sign_in = SignIn(subscriber, base_url, state.changed.set)
        approvals = Approvals(subscriber, self.sign_in.browsers)
        self._credentials = credentials = Credentials(subscriber, options)
        credentials.on_disconnect, credentials.on_stored = self._forget_user, self._user_connected
        credentials.may_connect = self._may_connect
        self._audit = Audit(options.audit_log)
        self._history = HistorySender(subscriber, member.id)

        # The relay. A central worker uses `sites`, and an edge worker `uplinks`.
        self.sites = Sites(member, state)
        subscriber.on_membership, self.sites.on_account = self.sites.follow, self._account_changed_at_site
        link_on = partial(CentreLink, state=state, credentials=credentials, memory=self.memory)
        self.uplinks = Uplinks(subscriber, state, options.tls, link_on)
        self._reloader = Reloader(
            state, self.calls, credentials, base_url, self._shard, subscriber.stale, self.sites
        )

        # Sessions, and the other workers that own some.
        legacy_questions = LegacyQuestions(me.id)
        modern_questions = ModernQuestions(me, legacy_questions.unanswered)
        self.table = table = SessionTable(me, Records(subscriber), legacy_questions.put)
        self.peers = Peers(options.tls, lambda: table.keys, disconnects)
        self.directory = directory = Directory(table, self.peers, subscriber)
        isolation = Isolation(directory)

        # MCP's methods.
        self._results = ResultStore(me, self.memory)
        self.held = held = HeldReader(self._results, self.peers, state)
        self._recorder = recorder = Recorder(
            self._audit, self._history, payloads=options.audit_payloads, searches=options.record_searches
        )
        backends = Backends(isolation, credentials, state)
        pipeline = Pipeline(
            steps.in_order(self._results, approvals), steps.after_a_task(self._results), backends.of
        )
        services = Services(pipeline, self._retrieval, member, held, isolation, recorder)
        tools = Tools(pipeline, Builtins(built_in(services) for built_in in BUILT_IN_TOOLS), isolation)
        self.streams = Streams(state, tools.fingerprints)
        subscriptions = Subscriptions(isolation, self.streams)
        task_questions = TaskQuestions(legacy_questions.unanswered)
        tasks = Tasks(tools, pipeline, isolation, task_questions, self._results, held)
        handlers = _handlers(tools, tasks, Prompts(isolation), Resources(isolation, held), subscriptions)
        dispatcher = Dispatcher(handlers, self.calls, recorder, modern_questions, base_url)

        # The ways in.
        legacy = LegacyMessages(dispatcher, legacy_questions, directory, self.peers, self.calls)
        streamable = StreamableHttp(
            dispatcher, legacy, modern_questions, directory, subscriptions, disconnects
        )
        transports = {
            "mcp": streamable.serve,
            "sse": HttpSse(legacy, directory, subscriptions, base_url).serve,
        }
        pages: list[PageHandler] = [
            self.sign_in.serve,
            partial(approval_page.serve, approvals, self.sign_in.browsers),
            *credentials.pages(self.sign_in.browsers),
        ]
        self.app = App(
            options,
            state,
            transports,
            self.bodies,
            self.streams,
            self.peers,
            pages,
            self._audit,
            lambda: subscriber.started and self.sites.is_settled(),
        )
        self._trials = Trials(
            subscriber, state, directory, dispatcher, legacy_questions, credentials.own_accounts
        )
        export_readings(state, table, self.calls, self.streams)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for work in (
                self.subscriber.run(),
                self._credentials.run(),
                self.sign_in.run(),
                self._trials.run(),
                self.uplinks.run(),
                self._history.run(),
                Revocation(self.state, self.calls, self.streams).run(),
                every(STALL_CHECK_SECONDS, self.bodies.end_stalled),
                every(UPKEEP_SECONDS, self._keep_alive),
                every(UPKEEP_SECONDS, self.peers.forget_idle),
                every(UPKEEP_SECONDS, self.table.upkeep),
                every(UPKEEP_SECONDS, self._results.drop_expired),
                every(UPKEEP_SECONDS, self._retrieval.close_departed),
            ):
                tasks.create_task(work)

    async def close(self) -> None:
        """Backend sessions that another worker can carry on are left open."""
        mounts = self.state.config.mounts.values() if self.state.config else ()
        self._recorder.flush()
        await asyncio.gather(
            self._history.close(), *(mount.upstream.close(keep_state=True) for mount in mounts)
        )
        self.peers.close()
        self.sites.close()
        self.uplinks.close()
        await self._retrieval.close()
        self._audit.close()

    def workers(self) -> int:
        return self._shard().workers

    def lend(self, asked: Borrow) -> float:
        config = self.state.config
        return config.limits.lend(asked.limit, asked.key, asked.wanted, asked.kept) if config else 0

    async def apply(self, snapshot: Snapshot) -> None:
        await self._reloader.apply(snapshot)
        assert self.state.config
        self.uplinks.follow_config()
        self.table.keys = self.state.config.keys
        self.sign_in.apply(snapshot, self.state.config.authenticator)

    async def discover(self, backend: Backend) -> Listing:
        assert self.state.config
        return await self.state.config.mounts[backend.name].discover()

    def session_moved(self, moved: SessionMoved) -> None:
        self.table.moved(moved.id, Peer(moved.owner, moved.owner_address), moved.epoch)

    def report(self) -> Report:
        mounts = self.state.config.mounts.values() if self.state.config else ()
        backends = [mount.upstream.report() for mount in mounts]
        return Report(
            draining=self.state.draining,
            sessions=len(self.table.sessions),
            backends=backends,
            audit_fault=self._audit.fault,
            history_fault=self._history.fault,
        )

    def _shard(self) -> Shard:
        me = self.subscriber.member.id
        ids = sorted({me, *(member.id for member in self.subscriber.members if member.role == "worker")})
        lenders = [partial(self.peers.borrow, other) for other in self.directory.others()]
        return Shard(ids.index(me), len(ids), lenders)

    def _may_connect(self, user: Caller, backend: str) -> bool:
        """An account at a relayed backend is connected at its edge worker."""
        config = self.state.config
        mount = config.mounts.get(backend) if config else None
        if not (config and mount) or isinstance(mount.upstream, RelayedUpstream):
            return False
        rights = config.access.rights(user)
        # An agent holds its user's key, so a key gets no link where a policy hides the connect tool.
        tools = () if user.sign_in else (tool for tool in mount.tools.values() if tool.connects)
        return rights.reaches(backend) and all(map(rights.sees, tools))

    def _user_connected(self, backend: str, subject: str) -> None:
        """A user may connect in a browser alone, so their clients are told of the tools that this brings."""
        if self.state.config and (mount := self.state.config.mounts.get(backend)):
            views = (feed.view for feed in self.streams.feeds)
            retry_user_catalog(mount, subject, views, self.state.changed.set)
        for link in self.uplinks.links.values():
            link.post(AccountChanged(backend, subject, is_gone=False))

    def _account_changed_at_site(self, change: AccountChanged) -> None:
        """Only edge workers follow the accounts at a relayed backend."""
        (self._forget_user if change.is_gone else self._user_connected)(change.backend, change.subject)

    def _forget_user(self, backend: str, subject: str) -> None:
        """A user's credential for a backend has changed, so what was opened under the old one ends."""
        if self.state.config and (mount := self.state.config.mounts.get(backend)):
            mount.user_catalogs.pop(subject, None)
        for link in self.uplinks.links.values():
            link.forget_user(backend, subject)
        for session in self.table.sessions_of(subject):
            session.restart(backend)

    async def _keep_alive(self) -> None:
        async for call in paced([*self.calls]):
            call.keep_alive()
        async for feed in paced([*self.streams.feeds]):
            feed.keep_alive()


def _handlers(
    tools: Tools, tasks: Tasks, prompts: Prompts, resources: Resources, subscriptions: Subscriptions
) -> dict[str, Handler]:
    return {
        "tools/call": tasks.call_tool,
        "tools/list": tools.list_tools,
        "prompts/get": prompts.get_prompt,
        "prompts/list": prompts.list_prompts,
        "resources/read": resources.read_resource,
        "resources/list": resources.list_resources,
        "resources/templates/list": resources.list_resources,
        "completion/complete": prompts.complete,
        "tasks/get": tasks.get,
        "tasks/result": tasks.result,
        "tasks/update": tasks.update,
        "tasks/cancel": tasks.cancel,
        "ping": lifecycle.ping,
        "logging/setLevel": lifecycle.set_log_level,
        "resources/subscribe": subscriptions.subscribe,
        "resources/unsubscribe": subscriptions.unsubscribe,
        "server/discover": lifecycle.discover,
        "subscriptions/listen": subscriptions.listen,
    }
