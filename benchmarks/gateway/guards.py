"""Measures what guards add to a call's CPU, and what they find in the examples of OpenAPI documents.

python -m benchmarks.gateway.guards
python -m benchmarks.gateway.guards DOCUMENT...
"""

import gzip
import json
import sys
from collections import Counter
from itertools import product
from pathlib import Path

import uvloop
import yaml

from benchmarks.gateway.load import side_by_side, table
from benchmarks.gateway.stand import Stand, access
from toolway.guards import detectors, secret_rules
from toolway.guards.scanner import Form, Scanner, Wanted

GUARDS = {
    "secrets, email, card": {"inspect": ["results"], "find": ["secrets", "email", "card"]},
    "every kind, both ways": {"inspect": ["arguments", "results"], "find": detectors.KINDS},
}
OWN = {"name": "private", "patterns": [r"EMP-\d{6}"], "fields": ["salary"]}
RESULTS = {
    "small": {},
    "10 KB of records": {"records": 10_000},
    "the same, one address masked": {"records": 10_000, "owner": "kim"},
}


async def costs():
    rows = []
    with Stand() as stand:
        backends = [stand.mcp("mcp"), stand.rest("rest")]
        plain = stand.toolway(backends)
        for guard, settings in GUARDS.items():
            gateways = stand.toolway(backends, access(guards=[OWN | settings])), plain
            for backend, (result, arguments) in product(("mcp", "rest"), RESULTS.items()):
                targets = [one.target(f"{backend}__echo", arguments=arguments) for one in gateways]
                rows.append([guard, backend, result, *await side_by_side(*targets)])
    return table(["Guard", "Backend", "Result", "With, µs", "Without, µs", "Ratio (quartiles)"], rows)


def examples(value, key="", is_example=False):
    """Each string and number within an example, under the name of its field."""
    if isinstance(value, dict):
        for name, part in value.items():
            starts = not is_example and str(name).lower().removeprefix("x-") in ("example", "examples")
            yield from examples(part, key if starts else str(name), is_example or starts)
    elif isinstance(value, list):
        for part in value:
            yield from examples(part, key, is_example)
    elif is_example and type(value) in (str, int, float):
        yield key, value


def findings(paths):
    """Prints each finding, for a reader to judge."""
    scanner, values, counts = Scanner(Wanted(detectors.KINDS, secrets=secret_rules.load())), set(), Counter()
    for path in map(Path, paths):
        text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        values.update(
            examples(json.loads(text) if ".json" in path.suffixes else yaml.load(text, yaml.CBaseLoader))
        )
    for key, value in sorted(values, key=repr):
        for kind in scanner.mask(json.dumps({key: value}).encode(), Form.DATA).found:
            counts[kind] += 1
            print(kind, key, repr(value)[:120], sep="\t")
    return f"Of {len(values):,} distinct values: {dict(counts)}"


if __name__ == "__main__":
    print(findings(sys.argv[1:]) if sys.argv[1:] else uvloop.run(costs()))
