"""Fits the weights in `retrieval_svc/ranking/weights.json`.

    uv run --with scipy python -m benchmarks.search.fit DATA_FOLDER [--write]

It maximises the likelihood of the relevant tools. It first prints Recall@15 with each half of the queries
scored by weights that were fitted on the other half. The weights that it writes are fitted on both.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

from benchmarks.search.datasets import bench_of, half_of, load
from retrieval_svc.ranking import scoring
from retrieval_svc.ranking.scoring import shares

# What each set counts for, whatever its number of queries. A variant follows the colon.
SETS = {
    "aws-3616": 1.5,
    "aws-3616:hashed": 0.3,
    "aws-all": 0.7,
    "aws-all:bare": 0.3,
    "toole": 2,
    "toole-multi": 0.2,
    "stabletoolbench-640": 0.4,
    "stabletoolbench": 0.6,
    "livemcpbench": 1,
    "restbench-tmdb": 0.1,
    "restbench-spotify": 0.1,
}
# More queries of one set change no weight by much, and only cost time.
MAX_QUERIES = 1400
# The penalty on the square of a weight, for a feature scaled to unit spread.
PENALTY = 5e-3


@dataclass(frozen=True)
class Example:
    source: str
    half: int
    weight: float
    # Texts by candidates by features.
    table: np.ndarray
    # The places of the relevant tools among the candidates, and how many there are in all.
    found: np.ndarray
    relevant: int


def examples_of(root: Path, source: str) -> tuple[dict[str, list[str]], list[Example]]:
    folder, _, variant = source.partition(":")
    data = load(root / folder, hashed=variant == "hashed")
    bench = bench_of(data.tools)
    ranker, examples = bench.ranker, []
    assert ranker.vectors
    queries = data.queries[:: -(-len(data.queries) // MAX_QUERIES)]
    for row in queries:
        text = row["bare" if variant == "bare" else "query"]
        scored = ranker.score(
            text, 15, bench.scope, bench.knowledge.rewriter.additions(text), spare_model=False
        )
        assert scored
        features = scored.features
        lexical = list(features)[: list(features).index("name_cosine")]
        found = np.flatnonzero([tool.listed in row["relevant"] for tool in scored.tools])
        table = np.stack(list(features.values()), axis=-1, dtype=np.float32)
        weight = SETS[source] / len(queries)
        examples.append(Example(source, half_of(row), weight, table, found, len(set(row["relevant"]))))
    return {"lexical": list(lexical), "hybrid": list(features)}, examples


def fit(examples: list[Example], width: int) -> np.ndarray:
    """The weights of the first `width` features: a row for each text, and one for its context."""
    table = np.concatenate([one.table[:, :, :width].reshape(-1, width) for one in examples])
    spread = table.std(axis=0)
    table /= spread
    sizes = np.array([one.table.shape[1] for one in examples for _ in one.table])
    starts, text_of = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
    # For each row, that of the same candidate for the whole query. For each relevant tool, its rows.
    whole, hits, worth, at = [], [], [], 0
    for one in examples:
        texts, candidates = one.table.shape[:2]
        whole.append(at + np.tile(np.arange(candidates), texts))
        hits += [at + place + candidates * np.arange(texts) for place in one.found]
        worth += [one.weight / one.relevant] * len(one.found)
        at += texts * candidates
    whole_rows, hit_rows = np.concatenate(whole), np.concatenate(hits)
    tool_of, importance = np.repeat(np.arange(len(hits)), list(map(len, hits))), np.array(worth) / sum(worth)

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        own, context = flat.astype(np.float32).reshape(2, width)
        sums = table @ own + (table @ context)[whole_rows]
        odds = np.exp(sums - np.maximum.reduceat(sums, starts)[text_of])
        share = odds / np.add.reduceat(odds, starts)[text_of]
        score = np.bincount(tool_of, share[hit_rows]) + 1e-6
        pull = (importance / score)[tool_of] * share[hit_rows]
        slope = share * np.bincount(text_of[hit_rows], pull, len(sizes)).astype(np.float32)[text_of]
        slope[hit_rows] -= pull
        gradient = np.r_[slope @ table, np.bincount(whole_rows, slope, len(slope)).astype(np.float32) @ table]
        return -importance @ np.log(score) + PENALTY * flat @ flat, gradient + 2 * PENALTY * flat

    best = minimize(loss, np.zeros(2 * width), jac=True, method="L-BFGS-B", options={"ftol": 1e-6})
    return best.x.reshape(2, width) / spread


def fit_roles(examples: list[Example], width: int) -> dict[str, np.ndarray]:
    task, context = fit([one for one in examples if len(one.table) > 1], width)
    single = fit([one for one in examples if len(one.table) == 1], width).sum(axis=0)
    return {"single": single, "task": task, "context": context}


def recall(one: Example, roles: dict[str, np.ndarray]) -> float:
    table = one.table
    sums = table @ roles["single"] if len(table) == 1 else table @ roles["task"] + table[0] @ roles["context"]
    return np.isin(np.argsort(-shares(sums).mean(axis=0))[:15], one.found).sum() / one.relevant


def report(names: dict[str, list[str]], examples: list[Example], write: bool) -> None:
    width = len(names["hybrid"])
    other = [fit_roles([one for one in examples if one.half != half], width) for half in (0, 1)]
    fitted = {kind: fit_roles(examples, len(features)) for kind, features in names.items()}
    print("| Set | Weights from the other half | Weights from both |\n| --- | --- | --- |")
    for source in SETS:
        own = [one for one in examples if one.source == source]
        held_out = np.mean([recall(one, other[one.half]) for one in own])
        print(
            f"| {source} | {held_out:.1%} | {np.mean([recall(one, fitted['hybrid']) for one in own]):.1%} |"
        )
    if write:
        weights = {
            kind: {
                role: dict(zip(names[kind], row.round(2).tolist(), strict=True))
                for role, row in roles.items()
            }
            for kind, roles in fitted.items()
        }
        Path(scoring.__file__).with_name("weights.json").write_text(json.dumps(weights, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    sets = [examples_of(options.data, source) for source in SETS]
    report(sets[0][0], [one for _, examples in sets for one in examples], options.write)


if __name__ == "__main__":
    main()
