"""The failures of a backend that its own client code tells apart."""

from dataplane.errors import BackendError


class Unreachable(BackendError):
    """The replica is at fault, not the request: this counts towards ejecting it."""


class TimedOut(Unreachable):
    def __init__(self, message: str) -> None:
        super().__init__(message, sent=True)


class TooLarge(BackendError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"The backend's reply is larger than {limit >> 20} MiB", sent=True)


class TurnedAway(BackendError):
    """The backend refused the request before running it, with an HTTP status and no MCP answer."""

    def __init__(self, status: int) -> None:
        super().__init__(f"The backend answered with HTTP status {status}", sent=False)
        self.status = status


class SessionGone(BackendError):
    """The backend no longer knows the session, so the request did not run."""

    def __init__(self) -> None:
        super().__init__("The backend has ended its session", sent=False)
