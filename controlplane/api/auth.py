"""The way into every gRPC method: who may call it, what is audited, and how errors become statuses."""

import contextlib
import hashlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from controlplane.api.roles import ADMIN_ROLES, EDITOR, OWNER, PLANNER, VIEWER, Roles, Scope
from controlplane.errors import Denied, Refusal, Unauthenticated
from controlplane.store import Full, Unavailable
from toolway import identity
from toolway.audit import Audit
from toolway.errors import UserError
from toolway.identity import Caller
from toolway.net import rpc
from toolway.secrets.cluster_tokens import VARIABLES, ClusterTokens, values
from toolway.secrets.worker_tokens import edge_of
from toolway.v1.access_pb2 import AdminRole
from toolway.v1.worker_tokens_pb2 import WorkerToken

log = logging.getLogger(__name__)

# The members of the cluster, by their tokens.
CLUSTER, RETRIEVAL = "cluster", "retrieval"
# The holder of a worker token, whose machine may be stolen. A method lists this role only if it keeps the
# caller to what `call.edge` entitles it to. CLUSTER does not include it.
EDGE = "edge"
# Anyone with an identity's key or an admin's sign-in, whether or not `admins` gives them a role.
CALLER = "caller"
# The role of each of the cluster's own tokens.
_TOKEN_ROLES = {"admin": OWNER, "read_only": VIEWER, "cluster": CLUSTER, "retrieval": RETRIEVAL}
# What other gRPC clients accept in a status, once non-ASCII text is escaped.
MAX_STATUS_CHARACTERS = 7500

Context = grpc.aio.ServicerContext[Any, Any]


@dataclass(slots=True)
class RpcCall:
    context: Context
    # CLUSTER, RETRIEVAL, EDGE, an admin's highest role, or else CALLER. Empty until the token is known.
    role: str = ""
    # Who calls, such as `identity:pat`, or `admin#1` for the first admin token.
    subject: str = "unknown"
    # None for one of the cluster's own tokens.
    caller: Caller | None = None
    # Set for the role EDGE alone.
    edge: WorkerToken | None = None
    roles: Roles = field(default_factory=Roles)
    # The names over which the caller holds the admin role that the method asks for.
    scope: Scope = field(default_factory=Scope)
    # For the audit log. A method that sets `name` is recorded, whether it then succeeds or not.
    name: str | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Method:
    # Takes the request, or None if requests are streamed, and the call. Gives the reply, or writes a stream.
    run: Callable[[Any, RpcCall], Awaitable[Any]]
    # Who may call it. An admin role admits the higher ones too.
    roles: Collection[str]
    # The method keeps to `call.scope` by itself. Otherwise an admin needs the role over everything.
    scoped: bool = False

    @property
    def admin_role(self) -> str:
        """The least role that admits an admin. Empty if none does."""
        return next((role for role in ADMIN_ROLES if role in self.roles), "")

    @property
    def is_for_people(self) -> bool:
        return bool(self.admin_role) or CALLER in self.roles


class Callers(Protocol):
    @property
    def admins(self) -> Iterable[AdminRole]: ...

    async def caller_of(self, token: str) -> Caller: ...


class EdgeTokens(Protocol):
    async def find(self, token: str) -> WorkerToken: ...

    def while_valid(self, token: WorkerToken) -> contextlib.AbstractContextManager[None]: ...


class Authorizer:
    def __init__(self, tokens: ClusterTokens, audit: Audit) -> None:
        self._audit = audit
        # Set once the store is open. Until then only the cluster's own tokens are known.
        self.callers: Callers | None = None
        self.edges: EdgeTokens | None = None
        # The kind and place of each token, by hash, so that the time a lookup takes says nothing about it.
        self._tokens: dict[bytes, tuple[str, int]] = {}
        for kind in (*_TOKEN_ROLES, "secret_key"):
            for place, token in enumerate(values(getattr(tokens, kind)), 1):
                other, _ = self._tokens.setdefault(_hashed(token), (kind, place))
                if other != kind:
                    raise UserError(f"{VARIABLES[other]} and {VARIABLES[kind]} must differ.")

    def knows(self, context: Context) -> bool:
        return self._tokens.get(_hashed(rpc.token_of(context) or ""), ("", 0))[0] in _TOKEN_ROLES

    async def _admit(self, call: RpcCall, method: Method) -> None:
        """Fill in who calls, and refuse them unless the method is for them."""
        who = await self._identify(call, method)
        call.scope = call.roles.scope(method.admin_role)
        if call.role in (CLUSTER, RETRIEVAL, EDGE):
            is_admitted = call.role in method.roles
        else:
            has_role = call.scope.is_everything or (method.scoped and bool(call.scope.entries))
            is_admitted = has_role or (CALLER in method.roles and call.caller is not None)
        if not is_admitted:
            raise Denied(f"{who} does not allow this. It needs {_needs(method)}.")

    async def _identify(self, call: RpcCall, method: Method) -> str:
        """Gives the words by which a refusal names what the caller holds."""
        token = rpc.token_of(call.context) or ""
        kind, place = self._tokens.get(_hashed(token), ("", 0))
        if kind in _TOKEN_ROLES:
            call.role, call.subject = _TOKEN_ROLES[kind], f"{kind}#{place}"
            if call.role in ADMIN_ROLES:
                call.roles = Roles.of([(call.role, "*")])
            return VARIABLES[kind]
        if self.edges and edge_of(token):
            call.edge = await self.edges.find(token)
            call.role, call.subject = EDGE, f"worker-token:{call.edge.name}"
            return "A worker token"
        needs = f"This needs `authorization: Bearer <token>` with {_needs(method)}."
        if not (token and self.callers and method.is_for_people):
            raise Unauthenticated(needs)
        try:
            call.caller = await self.callers.caller_of(token)
        except identity.Unauthenticated as error:
            raise Unauthenticated(f"{error} {needs}") from None
        call.subject, call.roles = call.caller.subject, Roles.given(call.caller, self.callers.admins)
        call.role = call.roles.highest or CALLER
        if call.role == CALLER:
            return f"{call.subject} has no role in `admins`, and a key or sign-in alone"
        scope = call.roles.scope(call.role)
        return f"{call.subject} is {call.role}{'' if scope.is_everything else f' of {scope}'}, which"

    def handler(self, service: ServiceDescriptor, methods: Mapping[str, Method]) -> grpc.GenericRpcHandler:
        return grpc.method_handlers_generic_handler(
            service.full_name,
            {method.name: self._wrap(method, methods[method.name]) for method in service.methods},
        )

    def _wrap(self, descriptor: MethodDescriptor, method: Method) -> "grpc.RpcMethodHandler[Any, Any]":
        async def handle(requests: AsyncIterator[Any], context: Context) -> Any:
            # A caller that hangs up cancels this task, maybe after its change was stored.
            call, code, reason, reply = RpcCall(context), grpc.StatusCode.CANCELLED, "", None
            is_admitted = False
            try:
                await self._admit(call, method)
                is_admitted = True
                request = None if descriptor.client_streaming else await context.read()
                if request is grpc.aio.EOF:
                    raise UserError("The call carries no request.")
                with self._while_valid(call):
                    reply = await method.run(request, call)
                code = grpc.StatusCode.OK
            except Exception as error:
                code, reason = _status_of(error, descriptor.name, call.role)
            finally:
                # A member with a wrong token tries twice a second, and would flood the log.
                if call.name is not None or (not is_admitted and method.is_for_people):
                    self._record(descriptor.name, call, code)
            if reason:
                await context.abort(code, reason[:MAX_STATUS_CHARACTERS])
            return reply

        # Every request is taken as a stream, which is the same on the wire. That way the token is checked
        # before a stranger's message, of up to a gigabyte, is read.
        make = (
            grpc.stream_stream_rpc_method_handler
            if descriptor.server_streaming
            else grpc.stream_unary_rpc_method_handler
        )
        return make(handle, GetMessageClass(descriptor.input_type).FromString, _encode)

    def _while_valid(self, call: RpcCall) -> contextlib.AbstractContextManager[None]:
        return self.edges.while_valid(call.edge) if self.edges and call.edge else contextlib.nullcontext()

    def _record(self, method: str, call: RpcCall, code: grpc.StatusCode) -> None:
        self._audit.admin(
            call.subject, method, call.name or "", code.name.lower(), peer=call.context.peer(), **call.details
        )


def _needs(method: Method) -> str:
    ways = [VARIABLES[kind] for kind in (CLUSTER, RETRIEVAL) if kind in method.roles]
    if role := method.admin_role:
        ways += [VARIABLES["admin"], *[VARIABLES["read_only"]] * (role == VIEWER)]
    if CALLER in method.roles:
        ways.append("an identity's key or a sign-in")
    elif role:
        unscoped = "" if method.scoped or role == OWNER else " without a `scope`"
        # The methods that admit a planner are writes, of which a planner may only make dry runs.
        named = f"{EDITOR} ({PLANNER} for a dry run)" if role == PLANNER else role
        ways.append(f"a key or sign-in that has the role {named}{unscoped}")
    return " or ".join(ways)


def _status_of(error: BaseException, method: str, role: str) -> tuple[grpc.StatusCode, str]:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text = str(error).encode(errors="replace").decode() or type(error).__name__
    if isinstance(error, Refusal):
        return error.code, text
    if isinstance(error, UserError | DecodeError):
        return grpc.StatusCode.INVALID_ARGUMENT, text
    # A member goes on without the store, whereas an admin has something to do.
    if isinstance(error, Full) and role in ADMIN_ROLES:
        return grpc.StatusCode.RESOURCE_EXHAUSTED, text
    if isinstance(error, Unavailable):
        return grpc.StatusCode.UNAVAILABLE, f"The store is unavailable: {text}"
    if isinstance(error, grpc.aio.BaseError):
        return grpc.StatusCode.CANCELLED, "The stream broke."
    log.error("%s failed", method, exc_info=error)
    return grpc.StatusCode.INTERNAL, f"{method} failed inside the control plane, whose log says why."


def _encode(reply: Any) -> bytes:
    return reply if isinstance(reply, bytes) else bytes(reply.SerializeToString())


def _hashed(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
