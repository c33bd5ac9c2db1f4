"""Which calls of a block a query is about."""

import fnmatch
import functools
import re
from collections.abc import Callable

import numpy as np

from controlplane.api.roles import Scope
from controlplane.history.blocks import GROUP_SEPARATOR, Array, Columns
from toolway.v1.history_pb2 import CallFilter

Test = Callable[[str], bool]


def backend_of(tool: str) -> str:
    """Empty for a built-in tool."""
    backend, separator, _ = tool.partition("__")
    return backend if separator else ""


def tool_test(asked: CallFilter, scope: Scope) -> Test:
    """Whether a query is about a tool of this name."""
    matches, backend = re.compile(fnmatch.translate(asked.tool or "*")).match, asked.backend
    return lambda tool: bool(matches(tool)) and backend in ("", own := backend_of(tool)) and own in scope


class Selection:
    def __init__(self, asked: CallFilter, scope: Scope) -> None:
        self.since, self.until = asked.since.ToMicroseconds(), asked.until.ToMicroseconds()
        self._doubt = asked.doubt
        tests: dict[str, Test] = {}
        if asked.tool or asked.backend or not scope.is_everything:
            tests["name"] = tool_test(asked, scope)
        if asked.outcome:
            tests["outcome"] = asked.outcome.__eq__
        subject = asked.subject
        if subject.startswith("group:"):
            tests["groups"] = lambda groups: subject.removeprefix("group:") in groups.split(GROUP_SEPARATOR)
        elif "@" in subject and ":" not in subject:
            tests["email"] = lambda email: email.lower() == subject.lower()
        elif subject:
            tests["subject"] = {subject, f"identity:{subject}"}.__contains__
        # Most values come again in every block.
        self._tests = {name: functools.cache(test) for name, test in tests.items()}

    def places(self, columns: Columns) -> Array | slice:
        """An index into the block's arrays."""
        times = columns.time_array
        chosen = (times >= self.since) & (times < self.until)
        if self._doubt:
            chosen &= np.frombuffer(columns.doubts, bool)
        for name, test in self._tests.items():
            column = columns.column(name)
            chosen &= np.fromiter(map(test, column.values), bool).take(column.array)
        return slice(None) if chosen.all() else np.flatnonzero(chosen)
