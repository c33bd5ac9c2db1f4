"""What a backend session holds of its caller's work, and what the caller has yet to be told of it.

A tool may leave state in a backend's session, such as an open page or a transaction. When that session
ends, the gateway opens another, and the caller must learn that the state is gone before a tool runs
without it. `TRANSITIONS` is the only thing that changes a session's state.

    EMPTY --TOOL_RAN--> HOLDING --ENDED--> LOST --TOLD--> EMPTY
"""

import enum


class SessionState(enum.Enum):
    # No tool has run in the backend's present session, or the backend keeps none.
    EMPTY = enum.auto()
    HOLDING = enum.auto()
    # The next tool call fails, to say that the state is gone.
    LOST = enum.auto()
    # Nothing is opened any more.
    CLOSED = enum.auto()


class SessionEvent(enum.Enum):
    TOOL_RAN = enum.auto()
    # The backend ended its session, its replica is gone, or the session idled out or made room for another.
    ENDED = enum.auto()
    # An error has told the caller that the state is gone.
    TOLD = enum.auto()
    CLOSE = enum.auto()


EMPTY, HOLDING, LOST, CLOSED = SessionState
TOOL_RAN, ENDED, TOLD, CLOSE = SessionEvent

# An event that a state does not list leaves the state as it is.
TRANSITIONS = {
    EMPTY: {TOOL_RAN: HOLDING, CLOSE: CLOSED},
    HOLDING: {ENDED: LOST, CLOSE: CLOSED},
    LOST: {TOLD: EMPTY, CLOSE: CLOSED},
    CLOSED: {},
}


def after(state: SessionState, event: SessionEvent) -> SessionState:
    return TRANSITIONS[state].get(event, state)
