"""Measures prerequisite chains and rewrite rules. docs/search/prerequisites.md quotes its output.

python -m benchmarks.chains quality DATA    recall and whole solutions, without and with them
python -m benchmarks.chains cost DATA       what they add to a search, and the time to build them
python -m benchmarks.chains rules DATA      what each rule of `Referents` earns
python -m benchmarks.chains edges FILE...   a fixed sample of the edges of OpenAPI documents, to label

DATA is the folder that holds the labelled data sets.
"""

import argparse
import gzip
import random
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import msgspec
import psutil

from benchmarks.search.datasets import DataSet, index_of, load
from controlplane.openapi import compile_document
from retrieval_svc.chains import Graph, complete, referents
from retrieval_svc.chains.completion import intent_of
from retrieval_svc.chains.graph import sees_all
from retrieval_svc.index.scope import Scope
from retrieval_svc.rewrite import Rewriter
from toolway.catalog import Tool
from toolway.v1.backend_pb2 import Backend

LIMIT = 15
SETS = (
    "aws-chains",
    "aws-3616/terse.jsonl",
    "restbench-spotify",
    "restbench-tmdb",
    "aws-3616",
)
SAMPLED_EDGES = 50


class Searches:
    def __init__(self, data: DataSet) -> None:
        # Labels that name a goal and its edges count the creating calls as its prerequisites.
        self.from_scratch = "edges" in data.queries[0]
        self.ranker = index_of(data.tools).ranker
        self.scope = Scope(self.ranker.corpus)
        self.graph = Graph(data.tools)
        self.rewriter = Rewriter(data.tools, {}, profiles=self.graph.profiles)

    def plain(self, query: str) -> list[str]:
        return self.ranker.rank(query, LIMIT, self.scope).names

    def full(self, query: str) -> list[str]:
        sees = self.scope.holds
        ranking = self.ranker.rank(query, LIMIT, self.scope, self.rewriter.additions(query, sees))
        hits = complete(
            self.graph, query, ranking.names, LIMIT, sees, ranking.scores, from_scratch=self.from_scratch
        )
        return [name for name, _ in hits]


def load_set(root: Path, name: str) -> DataSet:
    folder, _, queries = name.partition("/")
    return load(root / folder, queries or "queries.jsonl")


def recalls(data: DataSet, search: Callable[[str], list[str]]) -> list[tuple[float, bool]]:
    """For each query, its recall and whether its first hit is right."""
    results = [(set(one["relevant"]), search(one["query"])) for one in data.queries]
    return [
        (len(wanted & set(found)) / len(wanted), bool(wanted & set(found[:1]))) for wanted, found in results
    ]


def summary(results: list[tuple[float, bool]]) -> list[float]:
    return [fmean(column) for column in zip(*((one, one == 1, first) for one, first in results), strict=True)]


def quality(root: Path) -> None:
    print(f"{'set':<22} {'queries':>7} {'Recall@15':>15} {'all found':>15} {'first hit':>15}")
    for name in SETS:
        data = load_set(root, name)
        searches = Searches(data)
        before, after = recalls(data, searches.plain), recalls(data, searches.full)
        pairs = zip(summary(before), summary(after), strict=True)
        print(
            f"{name:<22} {len(before):>7}", *(f"{old:>6.1%} → {new:>6.1%}" for old, new in pairs), flush=True
        )
        if name == "aws-chains":
            by_length(data, searches.graph, before, after)


def by_length(
    data: DataSet, graph: Graph, before: list[tuple[float, bool]], after: list[tuple[float, bool]]
) -> None:
    rows = defaultdict(list)
    proposed, ordered = [], []
    for one, (old, _), (new, _) in zip(data.queries, before, after, strict=True):
        goal = data.listed[one["goal"]]
        edges = graph.chain(goal, sees_all, intent_of(one["query"], from_scratch=True))
        order = [*dict.fromkeys(edge.supplier.tool for edge in edges), goal]
        rows[len(one["relevant"])].append((old == 1, new == 1, set(order) >= set(one["relevant"])))
        proposed.append(len(order) - 1)
        for first, then in ([data.listed[name] for name in pair] for pair in one["edges"]):
            if first in order and then in order:
                ordered.append(order.index(first) < order.index(then))
    for length, outcomes in sorted(rows.items()):
        old, new, stated = map(sum, zip(*outcomes, strict=True))
        print(
            f"  {length} tools: {len(outcomes)} queries, all found {old} → {new}, all in `requires` {stated}"
        )
    print(f"  {fmean(proposed):.2f} prerequisites a goal; {sum(ordered)} of {len(ordered)} pairs in order")


def rules(root: Path) -> None:
    """Leaves out one rule at a time, and gives the share of whole solutions and the needs that change."""
    every_rule = list(referents.RULES)
    for name in ("aws-chains", "restbench-spotify", "restbench-tmdb", "livemcpbench"):
        data = load_set(root, name)
        searches = Searches(data)
        usual = searches.graph.needs
        for rule in (None, *every_rule):
            referents.RULES[:] = [one for one in every_rule if one is not rule]
            searches.graph = Graph(data.tools)
            changed = sum(searches.graph.needs.get(tool) != needs for tool, needs in usual.items())
            whole = summary(recalls(data, searches.full))[1]
            without = rule[0].__name__ if rule else "nothing"
            print(f"{name:<18} without {without:<25} {whole:>6.1%} whole, {changed} tools change", flush=True)
        referents.RULES[:] = every_rule


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def cost(root: Path) -> None:
    tools = load_set(root, "aws-all").tools
    copies = [
        msgspec.structs.replace(tool, backend=f"{tool.backend}-{copy}", listed=f"{copy}{tool.listed}")
        for copy in "abcde"
        for tool in tools
    ]
    for catalog in (load_set(root, "aws-3616").tools, tools, copies[:100_000]):
        build(catalog)
    for name in ("aws-3616", "aws-3616/terse.jsonl", "aws-all"):
        data = load_set(root, name)
        searches = Searches(data)
        spent = {searches.plain: 0.0, searches.full: 0.0}
        for number, one in enumerate(data.queries):
            # Whichever runs second finds the processor's caches warm, so they take turns.
            for search in list(spent)[:: 1 if number % 2 else -1]:
                spent[search] += seconds(search, one["query"]) * 1e3 / len(data.queries)
        plain, full = spent.values()
        print(f"{name}: {plain:.2f} → {full:.2f} ms of CPU a search, {full / plain - 1:+.0%}", flush=True)


def build(tools: list[Tool]) -> None:
    memory, start = psutil.Process().memory_info().rss, time.process_time()
    graph = Graph(tools)
    first = time.process_time() - start
    memory = psutil.Process().memory_info().rss - memory
    again = seconds(lambda: Graph(tools[1:], previous=graph))
    print(
        f"{len(tools):>7,} tools: built in {first:.1f} s of CPU ({first / len(tools) * 1e6:.0f} µs a tool) "
        f"and {memory / 1e6:.0f} MB; {again:.2f} s after one change",
        flush=True,
    )


def edges(files: list[Path]) -> None:
    """An equal share from each document, of the edges that `requires` shows for the tools themselves."""
    chance = random.Random(0)
    for number, file in enumerate(files):
        name = file.name.removesuffix(".gz")
        data = gzip.decompress(file.read_bytes()) if name != file.name else file.read_bytes()
        backend = Backend(name=name.partition(".")[0], urls=["https://example.invalid"])
        tools = compile_document(backend, name, {name: data}).tools
        graph = Graph([msgspec.structs.replace(tool, listed=tool.name) for tool in tools])
        routes = {
            name: f"{one.outline.method} {one.outline.path}"
            for name, one in graph.profiles.items()
            if one.outline
        }
        found = [
            edge for tool in graph.needs for edge in graph.usual_chain(tool, sees_all) if edge.tool == tool
        ]
        for edge in chance.sample(found, min(len(found), len(range(number, SAMPLED_EDGES, len(files))))):
            print(backend.name, routes[edge.tool], edge.need.argument, routes[edge.supplier.tool], sep="\t")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("measure", choices=("quality", "cost", "rules", "edges"))
    parser.add_argument("paths", type=Path, nargs="+")
    options = parser.parse_args()
    if options.measure == "edges":
        edges(options.paths)
    else:
        {"quality": quality, "cost": cost, "rules": rules}[options.measure](options.paths[0])


if __name__ == "__main__":
    main()
