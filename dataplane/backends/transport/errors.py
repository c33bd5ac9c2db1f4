"""The failures of a backend that its own client code tells apart."""

from collections.abc import Mapping

from dataplane.errors import BackendError, RpcError
from toolway.oauth.challenge import scopes_among
from toolway.v1.status_pb2 import (
    ERROR_KIND_CREDENTIAL,
    ERROR_KIND_PROTOCOL,
    ERROR_KIND_SESSION_GONE,
    ERROR_KIND_TIMEOUT,
    ErrorKind,
)


class Unreachable(BackendError):
    """The replica has failed, not the request, so another replica might serve it."""


class TimedOut(Unreachable):
    """The replica may be frozen, or the tool merely slow. Only a probe can tell."""

    def __init__(self, message: str, kind: ErrorKind.ValueType = ERROR_KIND_TIMEOUT) -> None:
        super().__init__(message, sent=True, kind=kind)


class TooLarge(BackendError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"The backend's reply is larger than {limit >> 20} MiB", sent=True)


class Unauthorized(BackendError):
    """`challenge` holds the parameters of the backend's `Bearer` challenge."""

    def __init__(self, status: int, challenge: Mapping[str, str] | None = None) -> None:
        message = f"The backend refused the credential that the gateway holds for it (HTTP status {status})"
        if challenge and challenge.get("error") == "insufficient_scope":
            scopes = ", ".join(scopes_among(challenge.get("scope", "").split()))
            message += f". It wants the scopes {scopes}" if scopes else ". It wants a further scope"
        elif challenge and "resource_metadata" in challenge and status == 401:
            message += ". It takes OAuth tokens: with `credential: {oauth: {}}`, each user can sign in there"
        super().__init__(message, sent=False, kind=ERROR_KIND_CREDENTIAL)


class TurnedAway(BackendError):
    """The backend did not run the request, and may no longer speak the revision or transport that it did."""

    def __init__(self, status: int, error: RpcError | None = None, reason: str = "") -> None:
        reason = error.message if error else reason
        detail = f":\n{reason}" if reason else ""
        super().__init__(
            f"The backend answered with HTTP status {status}{detail}", sent=False, kind=ERROR_KIND_PROTOCOL
        )
        self.status, self.error = status, error


class SessionGone(BackendError):
    """The backend no longer knows the session, so the request did not run."""

    def __init__(self) -> None:
        super().__init__("The backend has ended its session", sent=False, kind=ERROR_KIND_SESSION_GONE)


class StateLost(BackendError):
    def __init__(self) -> None:
        super().__init__(
            "The backend's session has ended, and whatever earlier calls left in it is lost. "
            "The next call starts a new session",
            sent=False,
            kind=ERROR_KIND_SESSION_GONE,
        )
