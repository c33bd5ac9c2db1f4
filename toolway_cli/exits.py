"""What the exit code tells a script."""

from enum import IntEnum

from toolway.errors import UserError


class Exit(IntEnum):
    # The input was refused, or the tool answered with an error. 2 is the parser's: a bad command line.
    FAILED = 1
    UNREACHABLE = 3
    DENIED = 4
    NOT_FOUND = 5
    UNHEALTHY = 6


class Failure(UserError):
    """A failure with an exit code of its own."""

    def __init__(self, message: str, code: Exit, status: str = "") -> None:
        super().__init__(message)
        self.code = code
        # The name of the gRPC status, if the admin API gave one.
        self.status = status
