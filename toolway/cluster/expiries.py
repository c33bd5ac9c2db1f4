"""Takes policies out of a snapshot as they expire. Each member does so by its own clock."""

import dataclasses
import math
from collections.abc import Mapping
from datetime import UTC, datetime

from toolway.cluster.snapshot import Snapshot
from toolway.v1.access_pb2 import Policy


def expiry(text: str) -> float:
    """An `expires` field as seconds since the epoch. Raises ValueError."""
    if not text:
        return math.inf
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


class Expiries:
    def __init__(self) -> None:
        # When the next policy of the last snapshot expires, in seconds since the epoch.
        self.next = math.inf
        self._stored: Mapping[str, Policy] = {}
        self._in_force: Mapping[str, Policy] = {}

    def in_force(self, snapshot: Snapshot, now: float) -> Snapshot:
        """Its policies stay the same object for as long as none changes or expires."""
        if snapshot.policies is not self._stored or now >= self.next:
            stored = self._stored = snapshot.policies
            ends = {name: expiry(policy.expires) for name, policy in stored.items() if policy.expires}
            self.next = min((end for end in ends.values() if end > now), default=math.inf)
            left = {name: policy for name, policy in stored.items() if ends.get(name, math.inf) > now}
            self._in_force = stored if len(left) == len(stored) else left
        is_whole = self._in_force is snapshot.policies
        return snapshot if is_whole else dataclasses.replace(snapshot, policies=self._in_force)
