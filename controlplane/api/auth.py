"""The way into every gRPC method: who may call it, what is audited, and how errors become statuses."""

import hashlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from controlplane.errors import Denied, Refusal, Unauthenticated
from controlplane.store import Full, Unavailable
from toolway.audit import Audit
from toolway.errors import UserError
from toolway.net import rpc
from toolway.secrets.cluster_tokens import VARIABLES, ClusterTokens, values

log = logging.getLogger(__name__)

ADMIN, READ_ONLY, CLUSTER, RETRIEVAL = ROLES = "admin", "read_only", "cluster", "retrieval"
# What other gRPC clients accept in a status, once non-ASCII text is escaped.
MAX_STATUS_CHARACTERS = 7500

Context = grpc.aio.ServicerContext[Any, Any]


@dataclass(slots=True)
class RpcCall:
    role: str
    context: Context
    # For the audit log. A method that sets `name` is recorded, whether it then succeeds or not.
    name: str | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Method:
    # Takes the request, or None if requests are streamed, and the call. Gives the reply, or writes a stream.
    run: Callable[[Any, RpcCall], Awaitable[Any]]
    roles: Collection[str]


class Authorizer:
    def __init__(self, tokens: ClusterTokens, audit: Audit) -> None:
        self._audit = audit
        # By hash, so that the time a lookup takes says nothing about a token.
        self._roles: dict[bytes, str] = {}
        self._subjects: dict[bytes, str] = {}
        for role in (*ROLES, "secret_key"):
            for place, token in enumerate(values(getattr(tokens, role)), 1):
                self._subjects[_hashed(token)] = f"{role}#{place}"
                other = self._roles.setdefault(_hashed(token), role)
                if other != role:
                    raise UserError(f"{VARIABLES[other]} and {VARIABLES[role]} must differ.")

    def knows(self, context: Context) -> bool:
        return self._roles.get(_hashed(rpc.token_of(context) or "")) in ROLES

    def admit(self, context: Context, roles: Collection[str]) -> str:
        """The caller's role, if it is one of `roles`."""
        role = self._roles.get(_hashed(rpc.token_of(context) or ""))
        wanted = " or ".join(VARIABLES[role] for role in roles)
        if role not in ROLES:
            raise Unauthenticated(f"This needs `authorization: Bearer <token>` with the value of {wanted}.")
        if role not in roles:
            raise Denied(f"{VARIABLES[role]} does not allow this. It needs {wanted}.")
        return role

    def handler(self, service: ServiceDescriptor, methods: Mapping[str, Method]) -> grpc.GenericRpcHandler:
        return grpc.method_handlers_generic_handler(
            service.full_name,
            {method.name: self._wrap(method, methods[method.name]) for method in service.methods},
        )

    def _wrap(self, descriptor: MethodDescriptor, method: Method) -> "grpc.RpcMethodHandler[Any, Any]":
        async def handle(requests: AsyncIterator[Any], context: Context) -> Any:
            # A caller that hangs up cancels this task, maybe after its change was stored.
            call, code, reason, reply = RpcCall("", context), grpc.StatusCode.CANCELLED, "", None
            try:
                call.role = self.admit(context, method.roles)
                request = None if descriptor.client_streaming else await context.read()
                if request is grpc.aio.EOF:
                    raise UserError("The call carries no request.")
                reply = await method.run(request, call)
                code = grpc.StatusCode.OK
            except Exception as error:
                code, reason = _status_of(error, descriptor.name, call.role)
            finally:
                # A member with a wrong token tries twice a second, and would flood the log.
                if call.name is not None or (not call.role and ADMIN in method.roles):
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

    def _record(self, method: str, call: RpcCall, code: grpc.StatusCode) -> None:
        subject = self._subjects.get(_hashed(rpc.token_of(call.context) or ""), "unknown")
        self._audit.admin(
            subject, method, call.name or "", code.name.lower(), peer=call.context.peer(), **call.details
        )


def _status_of(error: BaseException, method: str, role: str) -> tuple[grpc.StatusCode, str]:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text = str(error).encode(errors="replace").decode() or type(error).__name__
    if isinstance(error, Refusal):
        return error.code, text
    if isinstance(error, UserError | DecodeError):
        return grpc.StatusCode.INVALID_ARGUMENT, text
    # A member goes on without the store, whereas an admin has something to do.
    if isinstance(error, Full) and role == ADMIN:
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
