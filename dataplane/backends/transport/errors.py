"""The failures of a backend that its own client code tells apart."""

from dataplane.errors import BackendError, RpcError


class Unreachable(BackendError):
    """The replica is at fault, not the request: this counts towards ejecting it."""


class TimedOut(Unreachable):
    def __init__(self, message: str) -> None:
        super().__init__(message, sent=True)


class TooLarge(BackendError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"The backend's reply is larger than {limit >> 20} MiB", sent=True)


class Unauthorized(BackendError):
    def __init__(self, status: int) -> None:
        message = f"The backend refused the credential that the gateway holds for it (HTTP status {status})"
        super().__init__(message, sent=False)


class TurnedAway(BackendError):
    """The backend did not run the request, and may no longer speak the revision or transport that it did."""

    def __init__(self, status: int, error: RpcError | None = None) -> None:
        detail = f": {error.message}" if error else ""
        super().__init__(f"The backend answered with HTTP status {status}{detail}", sent=False)
        self.status, self.error = status, error


class SessionGone(BackendError):
    """The backend no longer knows the session, so the request did not run."""

    def __init__(self) -> None:
        super().__init__("The backend has ended its session", sent=False)


class StateLost(BackendError):
    def __init__(self) -> None:
        super().__init__(
            "The backend's session has ended, and whatever earlier calls left in it is lost. "
            "The next call starts a new session",
            sent=False,
        )
