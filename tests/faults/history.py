"""What happened during a run, and the promises that it is held to."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field

# Starts the id of each call that needs approval.
APPROVED = "approved-"


@dataclass
class History:
    # Each call: its id, which is "<client>/<number>", and the id in its answer, or None if it failed.
    calls: list = field(default_factory=list)
    # What a failed call said.
    failures: list = field(default_factory=list)
    # Each run at the backend: the call's id, and the backend session that it ran in.
    runs: list = field(default_factory=list)
    # By worker process: the config versions that it was seen to serve, in order.
    versions: dict = field(default_factory=lambda: defaultdict(list))
    # The names of the writes that were acknowledged, and of those in the store at the end.
    acknowledged: list = field(default_factory=list)
    stored: set = field(default_factory=set)
    # The id of each call for which an approval was sent, which is done once for a call.
    approved: list = field(default_factory=list)


def broken_promises(history):
    runs = Counter(call for call, _ in history.runs)
    for call in [call for call in runs if call.startswith(APPROVED)]:
        if runs.pop(call) > history.approved.count(call):
            yield f"ran more often than it was approved: {call}"
    yield from (f"ran twice: {call}" for call, count in runs.items() if count > 1)
    for call, answer in history.calls:
        if answer not in (None, call):
            yield f"got another's answer: {call} got {answer}"
        elif answer and not runs[call]:
            yield f"answered but never ran: {call}"
    places = {(call.partition("/")[0], session) for call, session in history.runs if call in runs}
    yield from (f"lost its state: {who}" for who, n in Counter(who for who, _ in places).items() if n > 1)
    yield from (f"shared by clients: {one}" for one, n in Counter(one for _, one in places).items() if n > 1)
    for worker, versions in history.versions.items():
        if any(later < earlier for earlier, later in itertools.pairwise(versions)):
            yield f"went back a version: {worker}"
    yield from (
        f"acknowledged write lost: {name}" for name in history.acknowledged if name not in history.stored
    )
