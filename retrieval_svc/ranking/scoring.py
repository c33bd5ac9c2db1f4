"""Fusion: turns the features of candidates into one score each.

A text gives each candidate a weighted sum of its features, and a softmax makes the sums shares of
one. A tool's score is its mean share over the texts, so every task in a query gets its best tools
near the top. The weights are fitted by `benchmarks/search/fit.py`.
"""

import json
from collections.abc import Mapping
from importlib.resources import files

import numpy as np

from retrieval_svc.index.corpus import Floats
from retrieval_svc.ranking.features import Features

# By set of features ("lexical", "hybrid"), by role, and by feature. The roles are `single`, for a query
# of one task; and for one of several, `task` for each text and `context` for the whole query beside it.
WEIGHTS: Mapping[str, Mapping[str, Mapping[str, float]]] = json.loads(
    (files(__package__) / "weights.json").read_bytes()
)
_COLUMNS = {
    (kind, role): np.array([weights[name] for name in roles["single"]], np.float32)[:, None, None]
    for kind, roles in WEIGHTS.items()
    for role, weights in roles.items()
}


def contributions(features: Features, kind: str) -> tuple[list[str], Floats]:
    """The features' names, and what each adds to a sum: features by texts by candidates."""
    names = list(WEIGHTS[kind]["single"])
    table = np.array([features[name] for name in names], np.float32)
    if table.shape[1] == 1:
        return names, table * _COLUMNS[kind, "single"]
    return names, table * _COLUMNS[kind, "task"] + table[:, :1] * _COLUMNS[kind, "context"]


def shares(sums: Floats) -> Floats:
    """Texts by candidates."""
    odds = np.exp(sums - sums.max(axis=1, keepdims=True), dtype=np.float64)
    result: Floats = odds / odds.sum(axis=1, keepdims=True)
    return result
