"""One REST service: builds a call's request, sends it to a replica, and converts the reply."""

from typing import Any

import msgspec

from dataplane.backends.rest import downloads
from dataplane.backends.rest.reply import result_of
from dataplane.backends.rest.request import Requests
from dataplane.backends.rest.signing import Signature
from dataplane.backends.transport.deadline import Deadline, Timeouts
from dataplane.backends.transport.http import UNAVAILABLE, BackendResponse, HttpClient
from dataplane.backends.transport.replicas import Replica, Replicas
from dataplane.credentials import AuthHeaders, CredentialSource
from dataplane.protocol.exchange import Exchange
from toolway.caching import remember
from toolway.catalog import Tool
from toolway.catalog.plan import decode_plan
from toolway.net.addresses import Resolver, resolve
from toolway.v1.backend_pb2 import Backend

# The signatures kept for a backend whose credential differs by user. Past it they are made again.
MAX_SIGNATURES = 4_096


class _Operation:
    __slots__ = ("is_safe", "key_places", "own_server", "plan", "reply_headers", "requests", "uri")

    def __init__(self, tool: Tool) -> None:
        self.plan = plan = decode_plan(tool.plan)
        self.requests = Requests(plan)
        # Some APIs change things on GET, which an admin says with `read_only: false`.
        self.is_safe = tool.read_only
        self.key_places = msgspec.msgpack.encode((plan.key, plan.named_keys))
        self.own_server = Replicas([plan.server]) if plan.server else None
        self.reply_headers = tuple(plan.reply_headers)
        self.uri = f"toolway://{tool.backend}/replies/{tool.name}"


def _is_unavailable(response: BackendResponse) -> bool:
    return response.status in UNAVAILABLE


class RestBackend:
    def __init__(
        self,
        config: Backend,
        http: HttpClient,
        replicas: Replicas,
        credentials: CredentialSource,
        resolver: Resolver = resolve,
    ) -> None:
        self._config, self._http, self._replicas, self._credentials = config, http, replicas, credentials
        self._resolver = resolver
        self._timeouts = Timeouts(config)
        self._operations: dict[str, _Operation] = {}
        self._signatures: dict[tuple[AuthHeaders, bytes], Signature] = {}

    async def call(self, tool: Tool, arguments: dict[str, Any], exchange: Exchange) -> bytes:
        """The CallToolResult as JSON. Raises `Refused` before anything is sent, or `BackendError`."""
        operation = self._operations.get(tool.name)
        if operation is None:
            operation = self._operations[tool.name] = _Operation(tool)
        plan = operation.plan
        target, headers, body = operation.requests.build(arguments)
        if exchange.headers:
            headers = {name.lower(): value for name, value in exchange.headers.items()} | headers

        async def attempt(replica: Replica) -> BackendResponse:
            with Deadline(self._timeouts):
                url = replica.url.rstrip("/") + signed_target
                response = await self._http.request(plan.method, url, signed_headers, body)
                if 300 < response.status < 400:
                    return await downloads.follow(response, plan.method, self._config, self._resolver)
                return response

        replicas = operation.own_server or self._replicas
        for is_last in (False, True):
            proof = await self._credentials.proof(exchange.caller)
            signature = self._signature(proof, operation)
            signed_target, signed_headers = signature.sign(target, headers)
            response = await replicas.call(attempt, safe=operation.is_safe, unwell=_is_unavailable)
            # A 401 says that the request did not run, so it may go again with a fresh token.
            if response.status != 401 or is_last or not self._credentials.rejected(exchange.caller, proof):
                break
        # One user's own credential is that user's trouble, not the backend's.
        if response.status == 401 and not self._credentials.per_user:
            self._replicas.note("The backend answered 401 Unauthorized")
        return result_of(response, plan.method, operation.reply_headers, signature.redact, operation.uri)

    def _signature(self, proof: AuthHeaders, operation: _Operation) -> Signature:
        key = proof, operation.key_places
        return self._signatures.get(key) or remember(
            self._signatures, key, Signature(proof, operation.plan, self._config.api_keys), MAX_SIGNATURES
        )
