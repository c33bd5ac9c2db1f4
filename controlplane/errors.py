"""Refusals of a call, each with its gRPC status. A plain UserError is INVALID_ARGUMENT."""

from grpc import StatusCode

from toolway.errors import UserError


class Refusal(UserError):
    code: StatusCode


class NotFound(Refusal):
    code = StatusCode.NOT_FOUND


class AlreadyExists(Refusal):
    code = StatusCode.ALREADY_EXISTS


class Aborted(Refusal):
    code = StatusCode.ABORTED


class FailedPrecondition(Refusal):
    code = StatusCode.FAILED_PRECONDITION


class Exhausted(Refusal):
    code = StatusCode.RESOURCE_EXHAUSTED


class TimedOut(Refusal):
    code = StatusCode.DEADLINE_EXCEEDED


class Denied(Refusal):
    code = StatusCode.PERMISSION_DENIED


class Unauthenticated(Refusal):
    code = StatusCode.UNAUTHENTICATED
