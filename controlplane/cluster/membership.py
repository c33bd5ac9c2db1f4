"""What the control planes of one store tell each other, through keys under `live/`.

    live/members/<plane>   the members that are connected to it
    live/ask               asks all planes for their members' reports
    live/reports/<plane>   the answer
    live/notes/<topic>     a message for whoever listens now

A plane's own keys vanish with it. Reports travel only when asked for, so an idle cluster writes nothing.
"""

import asyncio
import contextlib
import itertools
import secrets
from collections import Counter
from collections.abc import Callable, Iterable

import anyio
import zstandard

from controlplane.cluster.publisher import Publisher
from controlplane.signals import Signal
from controlplane.store import MAX_TRANSACTION_BYTES, Entry, Full, SharedStore, Store, Unavailable, follow
from toolway.cluster.timings import TIMINGS, Timings
from toolway.secrets.worker_tokens import name_of
from toolway.v1.config_pb2 import Membership
from toolway.v1.status_pb2 import Member, MemberStatus, Status
from toolway.v1.worker_tokens_pb2 import WorkerToken

BEAT_SECONDS = 1
# A beat that takes longer marks this plane as cut off from the store.
CUT_OFF_SECONDS = 2
# Gathers members that arrive together into one announcement. It grows with the cluster, as the cost does.
ROSTER_SECONDS_PER_MEMBER = 0.002
ANSWER_SECONDS = 1

MEMBERS, REPORTS, NOTES, ASK = "live/members/", "live/reports/", "live/notes/", "live/ask"


def _place(member: Member) -> tuple[str, str, str, str]:
    """An edge worker may claim any host, so it replaces only one whose token has the same name."""
    return member.role, name_of(member.edge), member.host, member.listen


class Cluster:
    def __init__(
        self, store: Store, publisher: Publisher, starting: bool = False, timings: Timings = TIMINGS
    ) -> None:
        self.id = secrets.token_hex(6)
        # The members of each other plane.
        self.others: dict[str, list[Member]] = {}
        # Every member, by id.
        self.members: dict[str, Member] = {}
        # The silent members of each other plane.
        self._silent: dict[str, list[Member]] = {}
        self.changed = Signal()
        self.listeners: dict[str, Callable[[bytes], None]] = {}
        self._store, self._timings = store, timings
        self._publisher = publisher
        self.cut_off = False
        self._starting = starting
        self._worker_tokens: list[WorkerToken] = []
        self._vanishing: dict[str, asyncio.TimerHandle] = {}
        self._stored_roster: bytes | None = None
        self._beat_due = asyncio.Event()
        # The revision of the latest ask. A plane's reports carry the one that they answer as their version.
        self._asked = 0
        self._answer_due = asyncio.Event()
        self._reports: dict[str, Status] = {}
        self._answered = Signal()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            if isinstance(self._store, SharedStore):
                tasks.start_soon(follow, self._store, "live/", self._receive)
                tasks.start_soon(self._beat, self._store)
                tasks.start_soon(self._answer, self._store)
            while True:
                changed = self._publisher.roster_changed.next()
                self._announce()
                self._beat_due.set()
                await asyncio.sleep(ROSTER_SECONDS_PER_MEMBER * len(self.members))
                await changed.wait()

    async def leave(self) -> None:
        with contextlib.suppress(Unavailable), anyio.move_on_after(ANSWER_SECONDS):
            await self._store.commit({}, {}, [MEMBERS + self.id, REPORTS + self.id])

    def base_url(self) -> str:
        """The public URL of the central workers, or "" while none is connected. An edge worker has no say."""
        return min(filter(None, (member.base_url for member in self.members.values())), default="")

    def silent_members(self) -> list[Member]:
        """The members of any plane that stopped reporting without leaving."""
        own = [member for member, _ in self._publisher.silent.values()]
        return sorted(itertools.chain(own, *self._silent.values()), key=lambda member: member.id)

    def _forget_replaced(self, arrivals: list[Member]) -> None:
        """Each member that arrives takes the place of one silent member at its address."""
        moved = {member.id for members in self.others.values() for member in members}
        places = Counter(_place(member) for member in arrivals if member.id not in self._publisher.silent)
        for member, _ in list(self._publisher.silent.values()):
            if member.id in moved:
                self._publisher.forget_silent([member.id])
            elif places[_place(member)]:
                places[_place(member)] -= 1
                self._publisher.forget_silent([member.id])

    def set_starting(self, starting: bool) -> None:
        if starting != self._starting:
            self._starting = starting
            self._announce()

    def set_worker_tokens(self, tokens: Iterable[WorkerToken]) -> None:
        self._worker_tokens = [WorkerToken(id=token.id, labels=token.labels) for token in tokens]
        self._announce()

    def note(self, topic: str, payload: bytes) -> dict[str, bytes]:
        """The write that tells every plane's listener, this one's too. Empty if no other plane can exist."""
        return {NOTES + topic: payload} if self._store.shared else {}

    async def statuses(self) -> tuple[list[MemberStatus], int]:
        """What every member last said, and how many planes gave no answer."""
        asked = 0

        def has_answered(plane: str) -> bool:
            return 0 < asked <= int(self._reports.get(plane, Status()).version or 0)

        def silent() -> list[str]:
            return [plane for plane, members in self.others.items() if members and not has_answered(plane)]

        if silent():
            with contextlib.suppress(Unavailable), anyio.move_on_after(ANSWER_SECONDS):
                asked = await self._store.commit({}, {ASK: self.id.encode()})
                await self._answered.until(lambda: not silent() or set(silent()) <= self._vanishing.keys())
        unheard = silent()
        found = {member.id: MemberStatus(member=member) for plane in unheard for member in self.others[plane]}
        for plane in filter(has_answered, self.others):
            found |= {status.member.id: status for status in self._reports[plane].members}
        found |= {id: link.status for id, link in self._publisher.links.items()}
        return sorted(found.values(), key=lambda status: (status.member.role, status.member.id)), len(unheard)

    def _announce(self) -> None:
        members = {member.id: member for members in self.others.values() for member in members}
        members |= {id: link.member for id, link in self._publisher.links.items()}
        self._forget_replaced([member for id, member in members.items() if id not in self.members])
        self.members = dict(sorted(members.items()))
        self._publisher.announce(
            Membership(
                members=self.members.values(),
                cut_off=self.cut_off,
                starting=self._starting,
                worker_tokens=self._worker_tokens,
            )
        )
        self.changed.fire()

    async def _beat(self, store: SharedStore) -> None:
        while True:
            self._beat_due.clear()
            own = Membership(members=[link.member for link in self._publisher.links.values()])
            own.silent.extend(member for member, _ in self._publisher.silent.values())
            roster = zstandard.compress(own.SerializeToString(deterministic=True))
            overdue = asyncio.get_running_loop().call_later(CUT_OFF_SECONDS, self._set_cut_off, True)
            try:
                if not await store.beat() or roster != self._stored_roster:
                    self._stored_roster = roster
                    await store.hold(MEMBERS + self.id, roster)
                self._set_cut_off(False)
            except Unavailable as error:
                self._stored_roster = None
                # A full store is still read, so this plane hears of every change that there is.
                self._set_cut_off(not isinstance(error, Full))
            finally:
                overdue.cancel()
            with anyio.move_on_after(BEAT_SECONDS):
                await self._beat_due.wait()

    def _set_cut_off(self, cut_off: bool) -> None:
        if cut_off != self.cut_off:
            self.cut_off = cut_off
            self._announce()

    async def _answer(self, store: SharedStore) -> None:
        while True:
            await self._answer_due.wait()
            self._answer_due.clear()
            statuses = [link.status for link in self._publisher.links.values()]
            answer = Status(version=str(self._asked), members=statuses)
            data = zstandard.compress(answer.SerializeToString())
            if len(data) > MAX_TRANSACTION_BYTES // 2:
                for status in answer.members:
                    status.report.ClearField("backends")
                data = zstandard.compress(answer.SerializeToString())
            with contextlib.suppress(Unavailable):
                await store.hold(REPORTS + self.id, data)

    def _receive(self, entries: list[Entry], whole: bool) -> None:
        before = dict(self.others)
        if whole:
            self._reports, self._stored_roster = {}, None
            for plane in self.others:
                self._start_vanishing(plane)
        for entry in entries:
            folder, _, name = entry.key.rpartition("/")
            if folder + "/" == MEMBERS:
                self._receive_members(name, entry)
            elif whole or entry.deleted or name == self.id:
                continue
            elif folder + "/" == REPORTS:
                self._reports[name] = Status.FromString(zstandard.decompress(entry.value))
            elif folder + "/" == NOTES and name in self.listeners:
                self.listeners[name](entry.value)
            elif entry.key == ASK and entry.value != self.id.encode():
                self._asked = entry.revision
                self._answer_due.set()
        self._answered.fire()
        if self.others != before:
            self._announce()

    def _receive_members(self, plane: str, entry: Entry) -> None:
        if plane == self.id:
            if entry.deleted:
                self._stored_roster = None
                self._beat_due.set()
        elif entry.deleted:
            self._start_vanishing(plane)
        else:
            if timer := self._vanishing.pop(plane, None):
                timer.cancel()
            roster = Membership.FromString(zstandard.decompress(entry.value))
            self.others[plane], self._silent[plane] = list(roster.members), list(roster.silent)

    def _start_vanishing(self, plane: str) -> None:
        def vanish() -> None:
            for known in (self.others, self._silent, self._reports, self._vanishing):
                known.pop(plane, None)
            self._announce()

        if plane not in self._vanishing:
            self._vanishing[plane] = asyncio.get_running_loop().call_later(self._timings.vanish, vanish)
