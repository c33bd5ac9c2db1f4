"""Every pair of state and event, for a replica and for a backend session."""

import pytest

from dataplane.backends.mcp.states import SessionEvent, SessionState, after
from dataplane.backends.transport.replicas import Replica, ReplicaEvent, ReplicaState

REPLICA = """
    .        ANSWERED  CALL_TIMED_OUT  CALLS_FAILED  PROBE_FAILED
    HEALTHY  HEALTHY   SUSPECT         EJECTED       HEALTHY
    SUSPECT  HEALTHY   SUSPECT         EJECTED       EJECTED
    EJECTED  HEALTHY   EJECTED         EJECTED       DOWN
    DOWN     HEALTHY   DOWN            DOWN          DOWN
"""
SESSION = """
    .        TOOL_RAN  ENDED   TOLD     CLOSE
    EMPTY    HOLDING   EMPTY   EMPTY    CLOSED
    HOLDING  HOLDING   LOST    HOLDING  CLOSED
    LOST     LOST      LOST    EMPTY    CLOSED
    CLOSED   CLOSED    CLOSED  CLOSED   CLOSED
"""


def expected(table, state, event):
    events, *rows = (line.split() for line in table.strip().splitlines())
    return next(row[events.index(event.name)] for row in rows if row[0] == state.name)


@pytest.mark.parametrize("state", ReplicaState)
@pytest.mark.parametrize("event", ReplicaEvent)
def test_a_replica_follows_its_table(state, event):
    replica = Replica("a")
    replica.state = state
    replica.on(event)
    assert replica.state.name == expected(REPLICA, state, event)


@pytest.mark.parametrize("state", SessionState)
@pytest.mark.parametrize("event", SessionEvent)
def test_a_session_follows_its_table(state, event):
    assert after(state, event).name == expected(SESSION, state, event)
