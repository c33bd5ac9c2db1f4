"""Runs the rule agent on the mounted catalog, and puts its rules before an admin as a diff."""

import difflib
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import typer

from retrieval_svc.rewrite import Rewriter
from retrieval_svc.rewrite.agent import Agent, Case, Outcome
from retrieval_svc.search import DEFAULT_LIMIT
from toolway.errors import UserError
from toolway.v1.admin_pb2 import WriteRewriteRuleRequest
from toolway.v1.knowledge_pb2 import RewriteRule
from toolway_cli import admin, output
from toolway_cli.evaluate.chat import Chat
from toolway_cli.evaluate.queries import Labelled
from toolway_cli.evaluate.recall import Bench
from toolway_cli.flags import Target

EXAMPLES = 3


def agent_of(bench: Bench, labelled: Sequence[Labelled], model: Chat) -> Agent:
    snapshot = bench.knowledge.snapshot
    benches: dict[tuple[str, ...], Bench] = {(): bench}

    def search(query: str, rules: Sequence[RewriteRule]) -> Sequence[str]:
        names = tuple(rule.name for rule in rules)
        if names not in benches:
            together = {**snapshot.rewrite_rules, **dict(zip(names, rules, strict=True))}
            known = bench.knowledge
            tools = list(snapshot.tools.values())
            rewriter = Rewriter(
                tools, snapshot.catalogs, together.values(), known.rewriter, known.graph.profiles
            )
            benches.clear()
            benches[names] = Bench(bench.ranker, replace(known, rewriter=rewriter))
        return benches[names].search(query)

    cases = [Case(one.query, frozenset(one.relevant)) for one in labelled]
    return Agent(bench.knowledge.graph.profiles, cases, search, model.ask, f"learned with {model.model}")


def show(outcome: Outcome, stored: Iterable[RewriteRule]) -> None:
    """The diff goes to standard output, and the account of the run to standard error."""
    if outcome.interruption:
        output.note(f"Stopped early. {outcome.interruption}")
    proposed = len(outcome.kept) + len(outcome.dropped)
    asked = output.count(outcome.questions, "question")
    output.note(f"{asked} gave {output.count(proposed, 'rule')}: {len(outcome.kept)} kept.")
    for reason, number in Counter(reason for _, reason in outcome.dropped).most_common():
        output.note(f"  {number} dropped: {reason}")
    if outcome.held_out:
        change = f"{outcome.before:.1%} → {outcome.after:.1%}"
        output.note(f"Recall@{DEFAULT_LIMIT} on the {outcome.held_out:,} held-out queries: {change}")
    before = ["rewrite_rules:", *(line for rule in stored for line in _lines(rule))]
    for line in difflib.unified_diff(before, before + _learned(outcome), "stored", "proposed", lineterm=""):
        output.say(line)


def write(outcome: Outcome, path: Path) -> None:
    try:
        path.write_text("\n".join(["rewrite_rules:", *_learned(outcome), ""]), encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
    output.note(f"Wrote {path}. Store its rules with `toolway apply {path}`.")


def store(outcome: Outcome, target: Target, ask: bool) -> None:
    if ask and not sys.stdin.isatty():
        output.note("Nothing was stored. Give --yes to store the rules, or --out FILE to keep them.")
        return
    rules = [rule for rule, _ in outcome.kept]
    if ask and not typer.confirm("Store them all? If not, you are asked for each", err=True):
        rules = [rule for rule in rules if typer.confirm(f"Store {rule.name}?", err=True)]

    async def create(api: admin.AdminClient) -> None:
        for rule in rules:
            await api.call("CreateRewriteRule", WriteRewriteRuleRequest(rewrite_rule=rule))

    admin.run(target, create)
    output.note(f"Stored {output.count(len(rules), 'rule')}.")


def _learned(outcome: Outcome) -> list[str]:
    lines = []
    for rule, helped in outcome.kept:
        examples = "; ".join(output.plain(" ".join(query.split())) for query in helped[:EXAMPLES])
        lines += [f"  # helps {len(helped)} held out: {examples}"] * bool(helped) + _lines(rule)
    return lines


def _lines(rule: RewriteRule) -> list[str]:
    """YAML in single quotes, where a pattern's backslashes stay as they are."""
    values = {"pattern": rule.pattern, "words": rule.words, "backend": rule.backend, "origin": rule.origin}
    quoted = {key: value.replace("'", "''") for key, value in values.items() if value}
    return [f"  - name: {rule.name}", *(f"    {key}: '{value}'" for key, value in quoted.items())]
