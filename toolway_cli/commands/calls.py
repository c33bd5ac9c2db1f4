"""The commands that ask the call history."""

import time
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from toolway.errors import UserError
from toolway_cli.flags import Json, Target, flag

if TYPE_CHECKING:
    from toolway.v1.history_pb2 import CallFilter, Coverage
    from toolway_cli.admin import AdminClient


@dataclass(frozen=True)
class FilterFlags:
    since: Annotated[str, flag("From so long ago, such as 1h or 7d, or from a date and time.", "TIME")] = ""
    until: Annotated[str, flag("Up to so long ago, or to a date and time.", "TIME")] = ""
    subject: Annotated[str, flag("identity:NAME, jwt:ISSUER/SUB, an email or group:NAME.", "SUBJECT")] = ""
    tool: Annotated[str, flag("A tool's name, in which * stands for any text.", "NAME")] = ""
    backend: Annotated[str, flag("Only this backend's tools.", "NAME")] = ""
    outcome: Annotated[str, flag("Such as ok, error, denied or failed.", "OUTCOME")] = ""
    doubt: Annotated[bool, flag("Only the searches for which nothing seemed to fit.", None, "--doubt")] = (
        False
    )

    def message(self) -> "CallFilter":
        from toolway.v1.history_pb2 import CallFilter

        if self.outcome:
            from dataplane.calls.record import Outcome

            if self.outcome not in list(Outcome):
                raise UserError(f"--outcome is one of {', '.join(Outcome)}, and not {self.outcome!r}.")
        asked = CallFilter(
            subject=self.subject, tool=self.tool, backend=self.backend, outcome=self.outcome, doubt=self.doubt
        )
        if self.since:
            asked.since.FromMicroseconds(int(_moment("--since", self.since) * 1e6))
        if self.until:
            asked.until.FromMicroseconds(int(_moment("--until", self.until) * 1e6))
        return asked


def calls(
    *,
    filters: FilterFlags,
    limit: Annotated[int, typer.Option(help="How many calls to list.", metavar="N", min=1)] = 100,
    as_json: Json = False,
    target: Target,
) -> None:
    """List tool calls, newest first."""
    from toolway.v1.history_pb2 import ListCallsRequest
    from toolway_cli import admin, output

    request = ListCallsRequest(filter=filters.message())
    lines: list[dict[str, Any]] = []

    async def read(api: "AdminClient") -> "Coverage":
        coverage: Coverage | None = None
        while not coverage or (request.page_token and len(lines) < limit):
            request.page_size = min(limit - len(lines), admin.PAGE_SIZE)
            page = await api.call("ListCalls", request)
            lines.extend(map(_audit_line, page.calls))
            request.page_token, coverage = page.next_page_token, coverage or page.coverage
            assert coverage
            coverage.missing.extend(set(page.coverage.missing) - set(coverage.missing))
        return coverage

    coverage = admin.run(target, read)
    if as_json:
        output.say_json(lines)
    elif lines:
        output.table(("time", "subject", "tool", "outcome", "ms", "detail"), map(_call_row, lines))
    else:
        output.note("No call matches.")
    if request.page_token and not as_json:
        output.note("There are older calls. Raise --limit, or give --until.")
    _note_gaps(coverage)


def usage(
    *,
    by: Annotated[str, flag("group, subject, backend, tool or outcome.", "KEY")] = "backend",
    every: Annotated[str, flag("Give a row for each period of this length, such as 1h.", "TIME")] = "",
    unused: Annotated[bool, flag("List the tools without any call instead.", None, "--unused")] = False,
    filters: FilterFlags,
    limit: Annotated[int, typer.Option(help="How many keys to list.", metavar="N", min=1, max=1000)] = 20,
    as_json: Json = False,
    target: Target,
) -> None:
    """Sum up the calls, errors and latency of teams, backends or tools."""
    from toolway.v1.history_pb2 import ListUnusedToolsRequest, SummarizeCallsRequest
    from toolway_cli import admin, output

    asked = filters.message()
    if unused:
        reply = admin.run(
            target, lambda api: api.call("ListUnusedTools", ListUnusedToolsRequest(filter=asked))
        )
    else:
        request = SummarizeCallsRequest(filter=asked, by=by, limit=limit)
        request.bucket.FromMilliseconds(round(_length("--every", every or "0") * 1000))
        reply = admin.run(target, lambda api: api.call("SummarizeCalls", request))
    if as_json:
        output.say_json(output.as_dict(reply, complete=True))
    elif unused:
        _show_unused(reply)
    else:
        _show_summary(reply, by, is_timed=bool(reply.total.buckets))
    _note_gaps(reply.coverage)


def _show_unused(reply: Any) -> None:
    from toolway_cli import output

    if reply.tools:
        output.say("\n".join(reply.tools))
    oldest = reply.coverage.oldest_time
    reach = f"The history starts at {_clock(oldest)}." if oldest.seconds else "The history is empty."
    output.note(f"{len(reply.tools):,} of {output.count(reply.total, 'tool')} had no call. {reach}")


def _show_summary(reply: Any, by: str, *, is_timed: bool) -> None:
    from toolway.invisible import spelled_out
    from toolway_cli import output

    if not reply.total.usage.calls:
        output.note("No call matches.")
        return
    rows = [
        (
            spelled_out(name),
            *[_clock(each.start_time)] * is_timed,
            f"{each.calls:,}",
            f"{each.errors:,}",
            *map(_milliseconds, (each.p50_ms, each.p95_ms, each.p99_ms)),
        )
        for name, series in [*((each.key or "(none)", each) for each in reply.series), ("(all)", reply.total)]
        for each in (series.buckets if is_timed else [series.usage])
    ]
    output.table((by, *["from"] * is_timed, "calls", "errors", "p50 ms", "p95 ms", "p99 ms"), rows)
    if more := reply.keys - len(reply.series):
        output.note(f"{more:,} more had calls. Raise --limit to see them.")


def _note_gaps(coverage: "Coverage") -> None:
    from toolway_cli import output

    if coverage.lost_calls:
        lost = output.count(coverage.lost_calls, "call")
        output.note(f"Warning: {lost} of that time did not reach the history or fit in it.")
    for why in coverage.missing:
        output.note(f"Warning: {why}")


def _audit_line(call: Any) -> dict[str, Any]:
    """A Struct has neither an order nor whole numbers, so both are put back."""
    from toolway.audit import CallLine
    from toolway_cli import output

    line = output.as_dict(call)
    whole = {key: int(value) for key, value in line.items() if CallLine.__annotations__.get(key) is int}
    return {key: line[key] for key in ("event", *CallLine.__struct_fields__) if key in line} | line | whole


def _call_row(line: dict[str, Any]) -> tuple[str, ...]:
    """A caller can ask for a tool of any name, such as one that reorders the rest of its row."""
    from toolway.invisible import spelled_out

    details = [line.get("reason", "")]
    if line["policy"] and line["outcome"] == "denied" and line["policy"] not in details[0]:
        details.append(f"(policy {line['policy']})")
    if line.get("doubt"):
        details += ["nothing seemed to fit", line.get("query", "") and f"“{line['query']}”"]
    if line["method"].startswith("tasks/"):
        details.append("(the result of a task)")
    if edge := line.get("edge"):
        details.append(f"(told by the edge {edge})")
    who = line.get("email") or line["subject"]
    return (
        f"{line['time'][:19]}Z",
        spelled_out(who),
        spelled_out(line["name"]),
        line["outcome"],
        _milliseconds(line["ms"]),
        " ".join(details),
    )


def _milliseconds(ms: float) -> str:
    return f"{ms:,.0f}" if ms >= 10 else f"{ms:.1f}"


def _clock(timestamp: Any) -> str:
    return f"{timestamp.ToJsonString()[:19]}Z"


def _length(name: str, text: str) -> float:
    from toolway_cli.config.reader import parse_seconds

    try:
        return parse_seconds(text)
    except ValueError as error:
        raise UserError(f"{name}: {error}") from None


def _moment(name: str, text: str) -> float:
    """Seconds since 1970. A date or time without a zone is local."""
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        pass
    try:
        return time.time() - _length(name, text)
    except UserError:
        raise UserError(
            f"{name} takes a length such as 30m or 7d, or a time such as 2027-01-31T09:00Z, not {text!r}."
        ) from None
