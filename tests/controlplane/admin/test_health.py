"""From the calls that a worker counts to the state and problems that the control plane tells."""

import json

import pytest

from controlplane.admin.health import judge
from dataplane.backends.stats import CallStats
from dataplane.backends.tool_errors import ToolError
from toolway.cluster.problems import problems
from toolway.v1.status_pb2 import Status


class Clock:
    time = 0.0

    def now(self):
        return self.time


def judged(calls, apart=1, then=0):
    """`calls` has a letter for each call: a for answered, f for failed and r for refused."""
    clock = Clock()
    stats = CallStats(clock)
    for call in calls:
        {"a": lambda: stats.answered(0.002), "f": lambda: stats.failed(3), "r": stats.refused}[call]()
        clock.time += apart
        stats.report()
    clock.time += then
    return status_of(stats)


def status_of(stats):
    status = Status(backends=[{"name": "shop", "tried": True}])
    status.members.add().report.backends.add(name="shop").MergeFrom(stats.report())
    return judge(status)


@pytest.mark.parametrize(
    ("calls", "apart", "then", "state", "serious"),
    [
        ("aaaafff", 1, 0, "failing", [True]),
        ("fafafaf", 1, 0, "failing", [True]),
        ("fff", 100, 0, "failing", [True]),
        ("aaaaaaaf", 1, 0, "erring", [False]),
        ("f" * 40 + "aaaaa", 1, 0, "ok", []),
        ("af", 1, 61, "ok", []),
        ("fff", 1, 601, "ok", []),
        ("rrrrrr", 1, 0, "ok", []),
    ],
)
def test_a_backend_is_judged_by_its_recent_calls(calls, apart, then, state, serious):
    status = judged(calls, apart, then)
    assert status.backends[0].state == state
    assert [each.serious for each in problems(status) if each.about == "backend shop"] == serious


def error(text, subject="ann", tool="read", **arguments):
    reply = json.dumps({"content": [{"type": "text", "text": text}], "isError": True}).encode()
    return ToolError.of(subject, tool, json.dumps(arguments).encode(), reply)


@pytest.mark.parametrize(
    ("errors", "per_user", "state"),
    [
        ([error("connect ECONNREFUSED 10.0.0.1:5432", id=1)], False, "failing"),
        ([error("getaddrinfo ENOTFOUND db", id=1)], False, "failing"),
        ([error("Invalid API key", id=1)], False, "failing"),
        ([error("Error executing tool read")], False, "failing"),
        ([error("Kaputt", id=1), error("Kaputt", tool="write", id=1)], False, "failing"),
        ([error("Kaputt", id=1), error("Kaputt", "ben", id=1)], True, "failing"),
        ([error("Kaputt", id=1)], False, "erring"),
        ([error("Bad credentials"), error("Bad credentials", tool="write")], True, "erring"),
        ([error("Note not found", id=1), error("Note not found", "ben", id=2)], False, "ok"),
        ([error("1 validation error for read"), error("ENOENT: open 'a'", tool="cat")], False, "ok"),
        ([error("Notiz 17 gibt es nicht.", id=17), error("Wer ist 'bo'?", "ben", name="bo")], False, "ok"),
        ([error("Connection refused"), error("Connection refused", "ben"), None], False, "ok"),
    ],
)
def test_a_run_of_tool_errors_counts_unless_it_is_the_callers_own(errors, per_user, state):
    stats = CallStats(clock := Clock())
    for each in errors * 6:
        stats.erred(0.002, each, per_user=per_user) if each else stats.answered(0.002)
    clock.time += 1
    status = status_of(stats)
    assert status.backends[0].state == state
    told = [each.serious for each in problems(status) if each.about == "backend shop"]
    assert told == {"failing": [True], "erring": [False], "ok": []}[state]


def test_old_latencies_leave_the_figures():
    assert judged("a" * 400 + "f" * 60).backends[0].traffic.p50_ms == 3000
    assert judged("fff", then=61).backends[0].traffic.p50_ms == 0


def test_a_frozen_worker_is_a_problem_and_no_reason_to_start_a_first_one():
    frozen = {"id": "1", "role": "worker", "listen": "127.0.0.1:8400"}
    found = {each.about: each.serious for each in problems(judge(Status(silent_members=[frozen])))}
    assert found == {"worker 127.0.0.1:8400": True, "search": True}


def test_a_worker_of_the_first_release_is_a_problem_because_it_ignores_guards():
    status = Status()
    for listen, release in {"old:8400": "", "new:8400": "0.2.0"}.items():
        status.members.add(member={"role": "worker", "listen": listen, "release": release})
    assert [each.about for each in problems(status) if "guards" in each.problem] == ["worker old:8400"]


@pytest.mark.parametrize(("tools", "told"), [(0, ["its document has no operations"]), (1, [])])
def test_a_document_without_operations_is_pointed_out(tools, told):
    status = Status(backends=[{"name": "vault", "kind": "openapi", "tried": True, "tools": tools}])
    assert [each.problem for each in problems(status) if each.about == "backend vault"] == told
