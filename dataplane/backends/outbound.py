"""The one way out to a backend, for REST and MCP. It alone says how long and how often a call may run.

`OutboundClient.call` takes an `Operation`, chooses a replica, and makes an attempt there. An attempt
sends its HTTP requests through `OutboundClient.send`, which asks for the credential each time.

A call has one `Deadline`. `max_timeout` counts from the start of the first attempt, whatever happens
afterwards. `timeout` bounds each silence of the backend. Within the deadline, these are all the repeats:

| What happened                                     | What follows                                       |
| ------------------------------------------------- | -------------------------------------------------- |
| The backend answered 401                          | The request goes once more, with a new credential. |
| The backend forgot its session, or changed era    | The call goes once more, on a new connection.      |
| A replica failed before the call was sent         | The call goes to each other replica in turn.       |
| A replica failed afterwards, or said 502 to 504   | The same, but only if the operation is `safe`.     |
| A write was answered with 303                     | Nothing, whatever the place it leads to answers.   |
| The call was sent and timed out                   | Nothing. The backend may still be working on it.   |

An operation can be pinned to the replica that holds its state. It leaves that replica only if the
replica is gone and another works, since the state stays behind.
"""

import abc
from collections.abc import Callable, Mapping
from typing import Generic, Protocol, TypeVar

from dataplane.backends.clock import SYSTEM_CLOCK, Clock
from dataplane.backends.transport.cookies import CookieJar
from dataplane.backends.transport.deadline import Deadline, Timeouts
from dataplane.backends.transport.errors import TimedOut, Unreachable
from dataplane.backends.transport.http import NO_HEADERS, BackendResponse, HttpClient
from dataplane.backends.transport.replicas import HEALTHY, RETRIES_PER_CALL, Replica, Replicas, ReplicaState
from dataplane.credentials import Authorization, CredentialSource
from dataplane.credentials.redaction import Redactor
from dataplane.errors import BackendError, Refused
from toolway.identity import Caller
from toolway.net.url_secrets import tokens_in
from toolway.v1.backend_pb2 import Backend
from toolway.v1.status_pb2 import ERROR_KIND_UNAVAILABLE

T = TypeVar("T")

# A probe waits this long, or for the backend's `timeout` if that is shorter.
PROBE_TIMEOUT_SECONDS = 5.0


class Operation(abc.ABC, Generic[T]):
    """One call, as the outbound client needs to know it."""

    # Whether running it twice does no harm.
    safe = False
    # Operations with the same key go to the same replica. Without a key, the least loaded takes it.
    key: str | None = None
    # False while an attempt is still opening its connection, when the call cannot have run.
    sent = True
    # Whether the last attempt's result blames the replica, as a 503 does. The last such result is returned.
    unavailable = False

    @abc.abstractmethod
    async def attempt(self, url: str, deadline: Deadline) -> T:
        """Run the call once, on the replica at `url`."""

    def pinned(self) -> Replica | None:
        """The replica that holds state which the call needs."""
        return None

    def unpin(self, error: Unreachable) -> None:
        """The pinned replica is gone, and so is the state."""

    def can_reopen(self, error: BackendError) -> bool:
        """Whether the call did not run, and a new connection may cure the error."""
        return False


class Placement(Protocol):
    """Where a request carries its credential, if that is not simply among its headers."""

    def place(
        self, authorization: Authorization, url: str, headers: dict[str, str]
    ) -> tuple[str, dict[str, str], Callable[[bytes], bytes]]:
        """The URL and headers to send, and a function that takes their secrets out of the reply."""


class OutboundClient:
    def __init__(
        self, config: Backend, urls: list[str], credentials: CredentialSource, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self.credentials, self.clock = credentials, clock
        self.timeouts = Timeouts(config, clock)
        self.replicas = Replicas(urls, self._probe, clock)
        self._http = HttpClient(config)
        self._redact_url = Redactor(tokens_in(urls)).redact

    async def call(self, operation: Operation[T], replicas: Replicas, deadline: Deadline | None = None) -> T:
        """Run an operation on one of `replicas`. A later round of a call brings its first `deadline`."""
        if deadline is None:
            deadline = Deadline(self.timeouts)
        else:
            deadline.resume()
        replicas.budget += RETRIES_PER_CALL
        failed: tuple[Replica, ...] = ()
        reopened = False
        while True:
            pinned = operation.pinned()
            replica = pinned or replicas.pick(operation.key, failed)
            replica.load += 1
            try:
                with deadline:
                    result = await operation.attempt(replica.url, deadline)
            except BackendError as error:
                error.sent = error.sent and operation.sent
                if isinstance(error, Unreachable):
                    failed += (replica,)
                    replicas.failed(replica, error)
                    if not _fails_over(operation, error, replicas, failed, pinned) or deadline.is_over:
                        raise
                elif reopened or not operation.can_reopen(error):
                    raise
                else:
                    reopened = True
            else:
                if not operation.unavailable:
                    if replica.failures or replica.state is not HEALTHY:
                        replicas.succeeded(replica)
                    return result
                failed += (replica,)
                replicas.failed(replica, _unavailable())
                if not (operation.safe and len(failed) < len(replicas.all) and replicas.may_retry()):
                    return result
            finally:
                replica.load -= 1
            deadline.resume()

    async def send(
        self,
        method: str,
        url: str,
        headers: dict[str, str],
        body: bytes | None,
        caller: Caller | None,
        forwarded: Mapping[str, str] = NO_HEADERS,
        placement: Placement | None = None,
        cookies: CookieJar | None = None,
    ) -> BackendResponse:
        """One HTTP request with the credential for `caller`. The reply's head has arrived.

        Without a `placement`, `headers` win over the credential's, and those win over the `forwarded`.
        """
        renewed = False
        while True:
            authorization = await self.credentials.authorization(caller)
            if placement:
                target, fields, redact = placement.place(authorization, url, headers)
            else:
                target, redact = url, authorization.redactor.redact
                fields = {**forwarded, **authorization.headers, **headers}
            if cookies and cookies.header:
                fields = cookies.added_to(fields)
            response = await self._http.stream(method, target, fields, body, authorization.sign)
            if cookies:
                cookies.take(response.headers)
            if response.status != 401 or renewed or not self.credentials.rejected(caller, authorization):
                break
            if response.after_write:
                break
            response.discard()
            renewed = True
        response.redact = redact
        if response.status >= 400:
            # An error page quotes the URL. Elsewhere a part of it may be an id that the caller needs.
            response.redact = lambda data: self._redact_url(redact(data))
        if authorization.on_reply:
            try:
                authorization.on_reply(caller, response.status, response.headers)
            except Refused:
                # A refusal would tell the caller that nothing ran.
                if not response.after_write:
                    response.discard()
                    raise
        return response

    async def _probe(self, url: str) -> bool:
        try:
            async with self.clock.timeout(min(PROBE_TIMEOUT_SECONDS, self.timeouts.silence)):
                return await self._http.probe(url)
        except TimeoutError:
            return False

    async def close(self) -> None:
        self.replicas.close()
        await self._http.close()


def _fails_over(
    operation: Operation[T],
    error: Unreachable,
    replicas: Replicas,
    failed: tuple[Replica, ...],
    pinned: Replica | None,
) -> bool:
    """Whether a call gets another attempt after the last of `failed` has failed it."""
    harmless = not error.sent or (operation.safe and not isinstance(error, TimedOut))
    # A kept connection may just have broken, so even the same replica is worth one more attempt.
    if harmless and error.sent and len(failed) == 1 and replicas.all:
        return replicas.may_retry()
    if pinned is None:
        return harmless and len(failed) < len(replicas.all) and replicas.may_retry()
    if not replicas.healthy or (error.sent and pinned.state is not ReplicaState.DOWN):
        return False
    operation.unpin(error)
    return harmless and len(failed) <= len(replicas.all)


def _unavailable() -> Unreachable:
    return Unreachable("The backend answers that it is unavailable", sent=True, kind=ERROR_KIND_UNAVAILABLE)
