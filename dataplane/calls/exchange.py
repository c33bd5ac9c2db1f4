"""A call as one backend sees it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec

from dataplane.backends.mount import Mount
from dataplane.calls.call import Call
from dataplane.calls.record import Record
from dataplane.fairness.memory import Hold
from dataplane.guards.inspection import Blocked, Inspection
from dataplane.guards.rule import RESULTS
from dataplane.protocol.exchange import ClientProfile, Params
from dataplane.protocol.notifications import PROGRESS
from toolway.identity import Caller

_NO_HEADERS: Mapping[str, str] = {}


class CallExchange(msgspec.Struct, eq=False):
    """The `Exchange` between a call and one of the backends that it reaches."""

    call: Call
    mount: Mount
    caller: Caller
    client: ClientProfile
    log_level: str | None
    wants_progress: bool
    headers: Mapping[str, str]
    memory: Hold | None
    inspection: Inspection | None
    # A request is at the backend. Meanwhile it holds one of the backend's slots, except during a question.
    in_request: bool = False
    holds_slot: bool = False

    def begin_request(self) -> None:
        """Take charge of a slot that was just acquired, until `end_request`."""
        self.in_request = self.holds_slot = True

    def end_request(self) -> None:
        if self.holds_slot:
            self.mount.upstream.concurrency.release(self.caller.subject)
        self.in_request = self.holds_slot = False

    async def notify(self, method: str, params: Params) -> None:
        """A message that a guard blocks is dropped."""
        inspection, kind = self.inspection, "progress"
        if method != PROGRESS:
            # A server that runs several calls at once does not say to which of them a log message belongs.
            inspection, kind = self.call.view.inspection_at(self.mount.name), "log"
        try:
            params = await inspection.params(RESULTS, kind, params) if inspection else params
        except Blocked:
            return
        await self.call.notify(method, params)

    async def ask(self, method: str, params: Params) -> Any:
        if self.inspection:
            return await self.inspection.asking(partial(self._ask, method), params)
        return await self._ask(method, params)

    async def _ask(self, method: str, params: Params) -> Any:
        """A person can take minutes, so other calls may use the slot in the meantime."""
        slots, was_lent, self.holds_slot = self.mount.upstream.concurrency, self.holds_slot, False
        if was_lent:
            slots.release(self.caller.subject)
        try:
            return await self.call.asker.ask(self.call, method, params)
        finally:
            # The request may have ended while the question was open, and then needs no slot back.
            if was_lent and self.in_request and not self.holds_slot:
                slots.take_anyway(self.caller.subject)
                self.holds_slot = True

    def give_way(self) -> None:
        if self.call.channel is None:
            self.call.stop()


def exchange_with(mount: Mount, call: Call, record: Record) -> CallExchange:
    """The backend gets trace context and the caller's headers that its config names, and no others."""
    headers = record.trace.to_backend(record.span_name(), mount.name) if record.trace else _NO_HEADERS
    for name, key in mount.upstream.forwarded_headers:
        if (value := call.request.headers.get(key)) is not None:
            headers = {**headers, name: value.decode("latin-1")}
    channel = call.channel
    log_level, token = (channel.log_level, channel.progress_token) if channel else (None, None)
    caller, hold = call.view.caller, call.request.hold
    return CallExchange(
        call, mount, caller, call.client, log_level, token is not None, headers, hold, record.inspection
    )
