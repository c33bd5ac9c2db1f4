"""What the control planes of one store tell each other, through keys under `live/`.

    live/beats/<plane>     rewritten as a sign of life
    live/members/<plane>   the members that are connected to it
    live/ask               asks all planes for their members' reports
    live/reports/<plane>   the answer
    live/notes/<topic>     a message for whoever listens now

No clocks are compared: a plane is gone once another has beaten a few times without hearing from it. So
while the store is down, nobody is.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Callable

import anyio
import zstandard

from controlplane.publisher import Publisher
from controlplane.store import MAX_TRANSACTION_BYTES, Entry, Store, Unavailable, follow
from controlplane.wakeup import Signal
from toolway.v1.config_pb2 import Membership
from toolway.v1.status_pb2 import Member, MemberStatus, Status

BEAT_SECONDS = 1
BEATS_MISSED = 5
# A beat that takes longer marks this plane as cut off from the store.
CUT_OFF_SECONDS = 3
# Gathers members that arrive together into one announcement. It grows with the cluster, as the cost does.
ROSTER_SECONDS_PER_MEMBER = 0.002
ANSWER_SECONDS = 1

BEATS, MEMBERS, REPORTS, NOTES, ASK = (
    "live/beats/",
    "live/members/",
    "live/reports/",
    "live/notes/",
    "live/ask",
)


class Cluster:
    def __init__(self, store: Store, publisher: Publisher) -> None:
        self.id = secrets.token_hex(6)
        # The members of each other plane.
        self.others: dict[str, list[Member]] = {}
        # Every member, by id.
        self.members: dict[str, Member] = {}
        self.cut_off = False
        self.changed = Signal()
        self.listeners: dict[str, Callable[[bytes], None]] = {}
        self._store = store
        self._publisher = publisher
        self._missed: dict[str, int] = {}
        self._stored_roster: bytes | None = None
        self._beat_due = asyncio.Event()
        # The revision of the latest ask, and each plane's reports with the ask that they answer.
        self._asked = 0
        self._answer_due = asyncio.Event()
        self._reports: dict[str, Status] = {}
        self._answered = Signal()

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            if self._store.shared:
                tasks.start_soon(follow, self._store, "live/", self._receive)
                tasks.start_soon(self._beat)
                tasks.start_soon(self._answer)
            while True:
                changed = self._publisher.roster_changed.next()
                self._announce()
                self._beat_due.set()
                await asyncio.sleep(ROSTER_SECONDS_PER_MEMBER * len(self.members))
                await changed.wait()

    async def leave(self) -> None:
        if self._store.shared:
            with contextlib.suppress(Unavailable), anyio.move_on_after(ANSWER_SECONDS):
                await self._store.commit({}, {}, _keys_of(self.id))

    def note(self, topic: str, payload: bytes) -> dict[str, bytes]:
        """The write that tells every plane's listener, this one's too. Empty if no other plane can exist."""
        return {NOTES + topic: payload} if self._store.shared else {}

    async def statuses(self) -> tuple[list[MemberStatus], int]:
        """What every member last said, and how many planes gave no answer."""
        asked = 0

        def silent() -> list[str]:
            planes = (plane for plane, members in self.others.items() if members)
            return [
                plane
                for plane in planes
                if not asked or int(self._reports.get(plane, Status()).version or 0) < asked
            ]

        if silent():
            with contextlib.suppress(Unavailable), anyio.move_on_after(ANSWER_SECONDS):
                asked = await self._store.commit({}, {ASK: self.id.encode()})
                await self._answered.until(lambda: not silent())
        unheard = silent()
        found = {member.id: MemberStatus(member=member) for plane in unheard for member in self.others[plane]}
        for plane, members in self.others.items():
            if members and plane not in unheard:
                found |= {status.member.id: status for status in self._reports[plane].members}
        found |= {id: link.status for id, link in self._publisher.links.items()}
        return sorted(found.values(), key=lambda status: (status.member.role, status.member.id)), len(unheard)

    def _announce(self) -> None:
        members = {member.id: member for members in self.others.values() for member in members}
        members |= {id: link.member for id, link in self._publisher.links.items()}
        self.members = dict(sorted(members.items()))
        self._publisher.announce(Membership(members=self.members.values(), cut_off=self.cut_off))
        self.changed.fire()

    async def _beat(self) -> None:
        clock = asyncio.get_running_loop()
        counted = clock.time()
        while True:
            self._beat_due.clear()
            own = Membership(members=[link.member for link in self._publisher.links.values()])
            roster = zstandard.compress(own.SerializeToString(deterministic=True))
            put = {BEATS + self.id: b""} | (
                {} if roster == self._stored_roster else {MEMBERS + self.id: roster}
            )
            gone = [plane for plane, missed in self._missed.items() if missed >= BEATS_MISSED][:20]
            overdue = clock.call_later(CUT_OFF_SECONDS, self._set_cut_off, True)
            try:
                self._stored_roster = roster
                await self._store.commit({}, put, [key for plane in gone for key in _keys_of(plane)])
            except Unavailable:
                self._stored_roster = None
                self._set_cut_off(True)
            else:
                self._set_cut_off(False)
                if clock.time() - counted >= BEAT_SECONDS:
                    counted = clock.time()
                    self._missed = {plane: n + 1 for plane, n in self._missed.items() if plane not in gone}
            finally:
                overdue.cancel()
            with anyio.move_on_after(BEAT_SECONDS):
                await self._beat_due.wait()

    def _set_cut_off(self, cut_off: bool) -> None:
        if cut_off:
            self._missed = dict.fromkeys(self._missed, 0)
        if cut_off != self.cut_off:
            self.cut_off = cut_off
            self._announce()

    async def _answer(self) -> None:
        while True:
            await self._answer_due.wait()
            self._answer_due.clear()
            answer = Status(
                version=str(self._asked), members=[link.status for link in self._publisher.links.values()]
            )
            data = zstandard.compress(answer.SerializeToString())
            if len(data) > MAX_TRANSACTION_BYTES // 2:
                for status in answer.members:
                    status.report.ClearField("backends")
                data = zstandard.compress(answer.SerializeToString())
            with contextlib.suppress(Unavailable):
                await self._store.commit({}, {REPORTS + self.id: data})

    def _receive(self, entries: list[Entry], whole: bool) -> None:
        before = dict(self.others)
        if whole:
            self.others, self._reports, self._stored_roster = {}, {}, None
        for entry in entries:
            folder, _, name = entry.key.rpartition("/")
            folder += "/"
            if name == self.id:
                # Others took this plane for dead, as they do when it was frozen.
                if entry.deleted:
                    self._stored_roster = None
                    self._beat_due.set()
            elif folder in (BEATS, MEMBERS) and entry.deleted:
                for known in (self.others, self._missed, self._reports):
                    known.pop(name, None)
            elif folder in (BEATS, MEMBERS):
                self._missed[name] = 0
                if folder == MEMBERS:
                    self.others[name] = list(Membership.FromString(zstandard.decompress(entry.value)).members)
            elif whole or entry.deleted:
                continue
            elif folder == REPORTS:
                self._reports[name] = Status.FromString(zstandard.decompress(entry.value))
            elif folder == NOTES and name in self.listeners:
                self.listeners[name](entry.value)
            elif entry.key == ASK and entry.value != self.id.encode() and self._publisher.links:
                self._asked = entry.revision
                self._answer_due.set()
        self._answered.fire()
        if self.others != before:
            self._announce()


def _keys_of(plane: str) -> list[str]:
    return [BEATS + plane, MEMBERS + plane, REPORTS + plane]
