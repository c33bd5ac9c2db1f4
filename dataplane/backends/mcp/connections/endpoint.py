"""HTTP requests to an MCP server, with the backend's credential for the caller."""

from collections.abc import Mapping

from dataplane.backends.mcp.connections.base import NO_HEADERS
from dataplane.backends.mcp.connections.statuses import failure_of
from dataplane.backends.transport.http import BackendResponse, HttpClient
from dataplane.credentials import CredentialSource
from dataplane.errors import BackendError
from toolway.identity import Caller

POST_HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
EVENT_STREAM = {"Accept": "text/event-stream"}


def is_stream(response: BackendResponse) -> bool:
    return "text/event-stream" in response.headers.get("content-type", "").lower()


class Endpoint:
    def __init__(self, http: HttpClient, credentials: CredentialSource) -> None:
        self._http, self._credentials = http, credentials

    async def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes | None,
        caller: Caller | None,
        forwarded: Mapping[str, str] = NO_HEADERS,
    ) -> BackendResponse:
        """The protocol's headers win over the credential's, and those over the caller's."""
        proof = await self._credentials.proof(caller)
        response = await self._http.stream(method, url, {**forwarded, **proof.headers, **headers}, body)
        if response.status == 401 and self._credentials.rejected(caller, proof):
            response.discard()
            proof = await self._credentials.proof(caller)
            response = await self._http.stream(method, url, {**forwarded, **proof.headers, **headers}, body)
        response.redact = proof.redactor.redact
        return response

    @staticmethod
    async def failure(
        response: BackendResponse, request_id: str | None, modern: bool, in_session: bool
    ) -> Exception:
        try:
            body = b"" if is_stream(response) else response.redact(await response.read())
        except BackendError:
            body = b""
        response.discard()
        wait = response.headers.get("retry-after", "")
        return failure_of(
            response.status, body, wait, request_id=request_id, modern=modern, in_session=in_session
        )
