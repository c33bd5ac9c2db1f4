"""Tells an MCP server that fails every call from callers who make mistakes.

MCP has no status codes: a tool reports a missing record and a dead database in the same way. So an error
counts against the server only in a run of errors, with no success between them, that one caller's mistakes
do not explain.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from dataplane.errors import RpcError
from dataplane.protocol.jsonrpc import read

# Errors in a row before any of them counts.
LEAST_RUN = 3
# The cause stands at the start of an error, and a long one is mostly a stack trace.
READ_CHARACTERS = 1000
# Larger arguments and results are not decoded for this.
MAX_DECODED_BYTES = 64 * 1024
# Of the values of a call's arguments, an error is searched for so many.
MAX_QUOTED_VALUES = 50

_OUTAGE = re.compile(
    r"ECONN|\bENOTFOUND|EAI_AGAIN|connection (refused|reset|error|failed|closed|lost)|(not|n't|to) connect\b"
    r"|fetch failed|timed ?out|unavailable|unreachable|\bis down|internal (server )?error|bad gateway"
    r"|(status|code|HTTP|error)\W{0,3}(50[0-4]|401)\b|unauthori[sz]ed|bad credentials"
    r"|(invalid|expired|missing)\W(api.?key|access token|credential)",
    re.IGNORECASE,
)
_MISTAKE = re.compile(
    r"not.?found|no such|\bno \w+ (found|with|named)|(not|n't) (exist|find)|ENOENT|unknown (?!error)|invalid"
    r"|validation|required|missing|must\b|already|not allowed|denied|forbidden|syntax|\b4[0-2][0-9]\b",
    re.IGNORECASE,
)


class _Block(msgspec.Struct):
    text: str = ""


class _Result(msgspec.Struct):
    content: list[_Block] = []


class ToolError(NamedTuple):
    subject: str
    tool: str
    # None if they are not at hand.
    arguments: Mapping[str, Any] | None
    text: str

    @classmethod
    def of(cls, subject: str, tool: str, arguments: Any, reply: object) -> "ToolError":
        """`arguments` may be encoded, and `reply` is an encoded result or an RpcError."""
        if not isinstance(arguments, Mapping):
            arguments = _decoded(arguments or b"{}", dict[str, Any] | None)
        if isinstance(reply, RpcError):
            text = reply.message
        else:
            text = " ".join(block.text for block in (_decoded(reply, _Result) or _Result()).content)
        return cls(subject, tool, arguments, text[:READ_CHARACTERS])

    def is_mistake(self) -> bool:
        """Whether it reads as a 4xx status would, or quotes an argument. Either shows a server at work."""
        if _OUTAGE.search(self.text):
            return False
        words = set(re.split(r"""[\s"'`,;:()\[\]]+|\.(?!\S)""", self.text))
        values = [*(self.arguments or {}).values()][:MAX_QUOTED_VALUES]
        is_quoted = any(
            isinstance(value, str | int) and value != "" and str(value) in words for value in values
        )
        return is_quoted or bool(_MISTAKE.search(self.text))


def _decoded(json: object, kind: Any) -> Any:
    if isinstance(json, bytes | msgspec.Raw) and len(json) <= MAX_DECODED_BYTES:
        with contextlib.suppress(RpcError, RecursionError):
            return read(json, kind)
    return None


class ErrorRun:
    """The errors since the last call that showed the server to work."""

    def __init__(self) -> None:
        self.length = 0
        self._subject = self._tool = ""
        self._is_the_servers = False

    def add(self, error: ToolError, *, per_user: bool) -> bool:
        """Whether this error counts as a fault. With `per_user`, one account may fail while others work."""
        if not self.length:
            self._subject, self._tool, self._is_the_servers = error.subject, error.tool, False
        self.length += 1
        hits_any_call = error.tool != self._tool or error.arguments == {} or bool(_OUTAGE.search(error.text))
        self._is_the_servers |= error.subject != self._subject or (hits_any_call and not per_user)
        return self._is_the_servers and self.length >= LEAST_RUN
