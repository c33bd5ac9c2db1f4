"""Fits the weights in `retrieval_svc/ranking/weights.json`.

    uv run --with scipy python -m benchmarks.search.fit DATA_FOLDER [--write]

It maximises the likelihood of each step of each query. It first prints Recall@15 with each half of the
queries scored by weights that were fitted on the other half. The weights that it writes are fitted on both.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

from benchmarks.search.datasets import bench_of, halves_of, load
from retrieval_svc.ranking import scoring
from retrieval_svc.ranking.scoring import shares
from retrieval_svc.search import DEFAULT_LIMIT

# What each set counts for, whatever its number of queries. A variant follows the colon.
SETS = {
    "company": 3,
    "company:phrase": 1,
    "aws-3616": 3.5,
    "aws-3616:bare": 0.4,
    "aws-3616:hashed": 0.5,
    "toole": 4,
    "toole-multi": 0.3,
    "stabletoolbench": 1.5,
    "livemcpbench": 1.3,
}
# What these features must add, at the least or at the most, in every kind of query. The data has too few
# cases of them to settle it, and a wrong sign would put a deprecated tool or a write first.
REQUIRED = {"deprecated": -2, "prerelease": -2, "unasked_delete": -1.2, "question_reads": 1}
# Keeps a step that no weights can find from pulling at them.
LEAST_LIKELIHOOD = 1e-4
# The penalty on the square of a weight, for a feature scaled to unit spread.
PENALTY = 8e-3


@dataclass(frozen=True)
class Example:
    source: str
    halves: set[int]
    weight: float
    # Texts by candidates by features.
    table: np.ndarray
    # For each step, the places among the candidates of the tools that would do.
    steps: list[np.ndarray]


def examples_of(root: Path, source: str) -> tuple[list[str], list[Example]]:
    """The names of the features, and the examples of one of `SETS`."""
    folder, _, variant = source.partition(":")
    data = load(root / folder, hashed=variant == "hashed")
    bench, examples = bench_of(data.tools, data.catalogs), []
    for row in data.queries:
        text, steps = row["bare" if variant == "bare" else "query"], row["steps"]
        if variant == "phrase":
            # No label says which step a phrase is for, so the first phrase may find any.
            text, steps = row["phrases"][0], [row["relevant"]]
        additions = bench.knowledge.rewriter.additions(text)
        scored = bench.ranker.score(text, DEFAULT_LIMIT, bench.scope, additions, spare_model=False)
        assert scored
        places = [np.flatnonzero([tool.listed in step for tool in scored.tools]) for step in steps]
        table = np.stack(list(scored.features.values()), axis=-1, dtype=np.float32)
        weight = SETS[source] / len(data.queries)
        examples.append(Example(source, halves_of(data, row), weight, table, places))
    return list(scored.features), examples


def fit(examples: list[Example], names: list[str]) -> np.ndarray:
    """The weights of the first features, named so: a row for each text, and one for its context."""
    width = len(names)
    table = np.concatenate([one.table[:, :, :width].reshape(-1, width) for one in examples])
    # A feature that is seldom set would otherwise get any weight at no penalty.
    spread = np.maximum(table.std(axis=0), np.where(table.max(axis=0) == 1, 0.1, 1e-6), dtype=np.float32)
    table /= spread
    sizes = np.array([one.table.shape[1] for one in examples for _ in one.table])
    starts, text_of = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
    # For each row, that of the same candidate for the whole query. For each step, its tools' rows.
    whole, hits, worth, at = [], [], [], 0
    for one in examples:
        texts, candidates = one.table.shape[:2]
        whole.append(at + np.tile(np.arange(candidates), texts))
        found = [places for places in one.steps if len(places)]
        hits += [(at + places[:, None] + candidates * np.arange(texts)).ravel() for places in found]
        worth += [one.weight / len(one.steps)] * len(found)
        at += texts * candidates
    whole_rows, hit_rows = np.concatenate(whole), np.concatenate(hits)
    step_of, importance = np.repeat(np.arange(len(hits)), list(map(len, hits))), np.array(worth) / sum(worth)

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        own, context = flat.astype(np.float32).reshape(2, width)
        sums = table @ own + (table @ context)[whole_rows]
        odds = np.exp(sums - np.maximum.reduceat(sums, starts)[text_of])
        share = odds / np.add.reduceat(odds, starts)[text_of]
        score = np.bincount(step_of, share[hit_rows]) + LEAST_LIKELIHOOD
        pull = (importance / score)[step_of] * share[hit_rows]
        slope = share * np.bincount(text_of[hit_rows], pull, len(sizes)).astype(np.float32)[text_of]
        slope[hit_rows] -= pull
        gradient = np.r_[slope @ table, np.bincount(whole_rows, slope, len(slope)).astype(np.float32) @ table]
        return -importance @ np.log(score) + PENALTY * flat @ flat, gradient + 2 * PENALTY * flat

    # The two rows add up, so each has half of what is required.
    required = [REQUIRED.get(name, 0) * scale / 2 for name, scale in zip(names, spread, strict=True)]
    bounds = [(least if least > 0 else None, least if least < 0 else None) for least in required] * 2
    best = minimize(loss, np.zeros(2 * width), jac=True, bounds=bounds, options={"ftol": 1e-5})
    return best.x.reshape(2, width) / spread


def fit_roles(examples: list[Example], names: list[str]) -> dict[str, np.ndarray]:
    task, context = fit([one for one in examples if len(one.table) > 1], names)
    single = fit([one for one in examples if len(one.table) == 1], names).sum(axis=0)
    return {"single": single, "task": task, "context": context}


def recall(one: Example, roles: dict[str, np.ndarray]) -> float:
    table = one.table
    sums = table @ roles["single"] if len(table) == 1 else table @ roles["task"] + table[0] @ roles["context"]
    hits = np.argsort(-shares(sums).mean(axis=0))[:DEFAULT_LIMIT]
    return np.mean([np.isin(places, hits).any() for places in one.steps])


def report(features: list[str], examples: list[Example], write: bool) -> None:
    names = {"lexical": features[: features.index("text_cosine")], "hybrid": features}
    other = [fit_roles([one for one in examples if half not in one.halves], features) for half in (0, 1)]
    fitted = {kind: fit_roles(examples, some) for kind, some in names.items()}
    print("| Set | Weights from the other half | Weights from both |\n| --- | --- | --- |")
    for source in SETS:
        own = [one for one in examples if one.source == source]
        held_out = np.mean([recall(one, other[min(one.halves)]) for one in own])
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
