"""Prints what `toolway eval` measured."""

from dataclasses import asdict, dataclass

from retrieval_svc.search import DEFAULT_LIMIT
from toolway_cli.evaluate.recall import CUTOFFS, Estimate, Miss
from toolway_cli.evaluate.selection import Selection
from toolway_cli.evaluate.tokens import TokenCounts
from toolway_cli.output import count, say, say_json, table


@dataclass(slots=True)
class Report:
    tools: int
    queries: int
    recall: dict[str, dict[int, Estimate]]
    first: Estimate
    misses: list[Miss]
    tokens: TokenCounts | None
    selection: Selection | None = None


def show_json(report: Report) -> None:
    say_json(asdict(report))


def show(report: Report, misses: int) -> None:
    queries = f"{report.queries:,} {'query' if report.queries == 1 else 'queries'}"
    say(f"{queries} on {count(report.tools, 'tool')}. Recall in percent, with 95% confidence intervals:\n")
    rows = [[method, *recall.values()] for method, recall in report.recall.items()]
    table(["method", *(f"@{cutoff}" for cutoff in CUTOFFS)], rows)
    say(f"\nThe first hit is right for {report.first} percent of queries.")
    if tokens := report.tokens:
        say(
            f"Listing every tool takes {tokens.every_tool:,} tokens. The meta-tools and a median search "
            f"take {tokens.meta_tools + tokens.median_reply:,}: "
            + (f"{tokens.saving:,.1f} times fewer." if tokens.saving > 1 else "no saving at this size.")
        )
    if report.misses and misses:
        shown = report.misses[:misses]
        say(f"\nNot among the first {DEFAULT_LIMIT} ({len(shown):,} of {len(report.misses):,}):\n")
        cells = [[m.tool, m.rank or f">{max(CUTOFFS)}", m.first_hit or "-", m.query] for m in shown]
        table(["tool", "rank", "first hit", "query"], cells)


def show_selection(selection: Selection) -> None:
    say(
        f"\n{selection.model} picked a right tool for {selection.right} percent of a sample of "
        f"{selection.queries:,}, in {selection.median_seconds:.1f} s at the median and "
        f"{selection.slowest_seconds:.1f} s at most. "
        f"{count(selection.unusable, 'answer')} named no tool on offer."
    )
