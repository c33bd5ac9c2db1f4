"""What travels on a link. MCP's own values stay JSON, so that no number or unknown field changes."""

import itertools
from typing import Any

import msgspec
from msgspec import Raw

from dataplane.backends.rest.request import Built
from dataplane.credentials import NeedsConnection
from dataplane.credentials.assertions import PASSED_CLAIMS
from dataplane.errors import BackendError, Overloaded, Refused, RpcError
from dataplane.protocol.exchange import Binding, Params
from dataplane.protocol.jsonrpc import encode, read
from dataplane.protocol.repair import as_utf8
from toolway.identity import ANONYMOUS, Caller
from toolway.v1.status_pb2 import ErrorKind


class _Tagged(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


# The work that a central worker asks for.


class RestCall(_Tagged):
    tool: str
    # The arguments as JSON, or the request that a helper process has built from large ones.
    arguments: bytes | Built


class McpRequest(_Tagged):
    method: str
    params: bytes
    tool: str | None
    replica: str | None


class McpNotification(_Tagged):
    method: str
    params: bytes


class ReadList(_Tagged):
    kind: str


class Listen(_Tagged):
    pass


class Subscribe(_Tagged):
    uri: str
    insist: bool


class Unsubscribe(_Tagged):
    uri: str


class Probe(_Tagged):
    """Does serving this client take a backend session?"""


class Discover(_Tagged):
    """What does the backend list to this user?"""


class Connect(_Tagged):
    arguments: bytes


SessionWork = McpRequest | McpNotification | ReadList | Listen | Subscribe | Unsubscribe
Work = SessionWork | RestCall | Probe | Discover | Connect


class SessionName(msgspec.Struct, array_like=True, gc=False):
    """Goes with all work on a backend session, so that any edge worker can open that session."""

    number: int
    key: str
    client: bytes
    # The backend was known to keep no state, so strangers may be sharing the session.
    pooled: bool
    binding: Binding | None


class Order(_Tagged):
    """A central worker's request. Beside the work, it holds an `Exchange`."""

    id: int
    backend: str
    work: Work
    session: SessionName | None
    caller: bytes
    client: bytes
    log_level: str | None
    wants_progress: bool
    headers: dict[str, str]


class Unlisten(_Tagged):
    session: int


class Close(_Tagged):
    session: int
    keep_state: bool


# What an edge worker sends. `order` and `session` are 0 for a message that concerns none.


class Standing(msgspec.Struct, array_like=True, gc=False):
    """What a central worker must know of a backend session without asking."""

    is_open: bool = False
    # `BackendSession.list_changes`, without and with `may_be_unheard`.
    list_changes: tuple[int, int] = (0, 0)
    is_modern: bool = False


class Notice(_Tagged):
    order: int
    session: int
    method: str
    params: bytes
    standing: Standing | None = None


class Question(_Tagged):
    id: int
    order: int
    session: int
    method: str
    params: bytes


class Bound(_Tagged):
    id: int
    session: int
    binding: Binding | None
    standing: Standing


class GiveWay(_Tagged):
    order: int


class Dropped(_Tagged):
    """The edge worker has let go of a session. With `keep_state`, its binding still holds."""

    session: int
    keep_state: bool


class AccountChanged(_Tagged):
    """A user has connected an account, or the one that they had is gone or replaced."""

    backend: str
    subject: str
    is_gone: bool


class Leaving(_Tagged):
    """The edge worker wants no more orders. The reply comes once all of those that it has are answered."""

    id: int


# What both ends send.


class Answer(_Tagged):
    json: bytes = b"{}"
    replica: str = ""
    notes: tuple[str, ...] = ()
    status: int = 0
    # Whether the backend keeps state for the order's client, if that is known.
    stateful: bool | None = None
    standing: Standing | None = None


class RpcFault(_Tagged):
    code: int
    message: str
    data: bytes | None


class RefusalFault(_Tagged):
    message: str
    # Set if the caller has yet to connect an account, which they do here.
    connect_url: str | None = None


class OverloadFault(_Tagged):
    message: str
    retry_after: float


class BackendFault(_Tagged):
    message: str
    sent: bool
    kind: int


Fault = RpcFault | RefusalFault | OverloadFault | BackendFault


class Reply(_Tagged):
    id: int
    outcome: Answer | Fault


class Cancel(_Tagged):
    id: int


class Piece(_Tagged):
    """Of a large message. A first piece also ends a message that was abandoned in its lane."""

    data: memoryview
    first: bool
    last: bool
    lane: int = 0


class Beat(_Tagged):
    pass


Request = Order | Question | Bound | Leaving
News = Unlisten | Close | Notice | GiveWay | Dropped | AccountChanged
Message = Request | News | Reply | Cancel | Piece | Beat

read_message = msgspec.msgpack.Decoder(Message).decode


# Of an edge worker's requests. An order has the id of its `PendingRequest`.
next_id = itertools.count(1).__next__


def params_of(json: bytes) -> Params:
    params: Params = read(as_utf8(json), dict[str, Raw])
    return params


def fault_of(error: RpcError | Refused | Overloaded | BackendError) -> Fault:
    if isinstance(error, RpcError):
        return RpcFault(error.code, error.message, None if error.data is None else encode(error.data))
    if isinstance(error, Overloaded):
        return OverloadFault(str(error), error.retry_after)
    if isinstance(error, BackendError):
        return BackendFault(str(error), error.sent, error.kind)
    return RefusalFault(str(error), error.url if isinstance(error, NeedsConnection) else None)


def error_of(fault: Fault) -> Exception:
    if isinstance(fault, RpcFault):
        return RpcError(fault.code, fault.message, read(as_utf8(fault.data), Raw) if fault.data else None)
    if isinstance(fault, OverloadFault):
        return Overloaded(fault.message, fault.retry_after)
    if isinstance(fault, BackendFault):
        return BackendError(fault.message, sent=fault.sent, kind=ErrorKind.ValueType(fault.kind))
    if fault.connect_url is not None:
        return NeedsConnection(fault.message, fault.connect_url)
    return Refused(fault.message)


class _Identity(msgspec.Struct, array_like=True):
    """All that an edge worker learns of a caller. It has no field for the token."""

    subject: str
    groups: tuple[str, ...]
    scopes: tuple[str, ...]
    claims: dict[str, Any]


def identity_of(caller: Caller) -> bytes:
    claims = {name: caller.claims[name] for name in PASSED_CLAIMS if name in caller.claims}
    return encode(_Identity(caller.subject, caller.groups, caller.scopes, claims))


def caller_of(identity: bytes) -> Caller:
    who = msgspec.json.decode(identity, type=_Identity)
    return ANONYMOUS if who.subject == ANONYMOUS.subject else Caller(*msgspec.structs.astuple(who))
