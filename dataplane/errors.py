"""Failures of a request. Each says who is at fault; the edge turns it into JSON-RPC."""

from typing import Any

from toolway.cluster.problems import BackendFailure
from toolway.errors import Refused as Refused
from toolway.v1.status_pb2 import ERROR_KIND_UNSPECIFIED, ErrorKind

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
# 2024-11-05 to 2025-11-25
RESOURCE_NOT_FOUND = -32002
URL_ELICITATION_REQUIRED = -32042
# 2026-07-28
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
# The gateway's own, outside the range that the specification reserves.
BACKEND_FAILED = -31001
OVERLOADED = -31002


class RpcError(Exception):
    """A JSON-RPC error: the gateway's own, or one that a backend or client sent."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code, self.message, self.data = code, message, data

    def __reduce__(self) -> tuple[Any, ...]:
        return RpcError, (self.code, self.message, self.data)


class Overloaded(Exception):
    """A limit turned the call away before it ran."""

    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class BackendError(BackendFailure):
    """The backend gave no answer. The message reaches the caller, so it holds no address or secret.

    Its first line is logged. A backend's own words may quote the arguments, so they go after that line.
    """

    def __init__(
        self, message: str, *, sent: bool, kind: ErrorKind.ValueType = ERROR_KIND_UNSPECIFIED
    ) -> None:
        super().__init__(message, kind)
        # Whether the request may have run. If so it is repeated only where that is known to be safe.
        self.sent = sent


# All that a request to a backend can raise.
BACKEND_FAULTS = (RpcError, Refused, Overloaded, BackendError)
