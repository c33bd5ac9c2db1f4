"""Recall on labelled data sets, recall against the size of the catalog, and tokens saved.

    python -m benchmarks.search.accuracy DATA_FOLDER [company] [unseen] [recall] [size] [tokens]

It searches in this process, with the retrieval service's code. `size` writes docs/images/search-size.svg.
"""

import math
import random
import statistics
import sys
from pathlib import Path

from benchmarks.search.datasets import DataSet, bench_of, load, load_unseen
from retrieval_svc.search import DEFAULT_LIMIT, Search
from toolway.v1.retrieval_pb2 import SearchResponse
from toolway_cli.evaluate.queries import Labelled
from toolway_cli.evaluate.recall import Estimate
from toolway_cli.evaluate.tokens import measure_tokens

# A variant follows the colon.
SETS = """
    aws-3616 aws-3616:hashed aws-all aws-all:bare toole toole-multi stabletoolbench-640 stabletoolbench
    livemcpbench
""".split()  # noqa: SIM905
METHODS = {"lexical": "#c2410c", "dense": "#15803d", "rrf": "#7e22ce", "default": "#1d4ed8"}
SIZES = (500, 1000, 2500, 5000, 10_000, 20_838)
TOKENIZERS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
PLOT = Path(__file__).parents[2] / "docs/images/search-size.svg"


def labelled(data: DataSet, key: str = "query") -> list[Labelled]:
    return [Labelled(row[key], tuple(row["relevant"])) for row in data.queries]


def company(root: Path) -> None:
    by_style(load(root / "company"))


def unseen(root: Path) -> None:
    by_style(load_unseen(root))


def by_style(data: DataSet) -> None:
    """It sets no limit, so search decides how many hits to give."""
    bench = bench_of(data.tools, data.catalogs)

    def search(phrases: list[str]) -> SearchResponse:
        return Search(bench.ranker, bench.knowledge, bench.scope, phrases).response()

    print("| Sent | Style | Queries | Recall@15 | Every step | First hit | Hits |\n" + "| --- " * 7 + "|")
    false_doubts = []
    for sent in ("query", "phrases"):
        styles: dict[str, list[tuple[float, bool, bool, int]]] = {"all": []}
        for row in data.queries:
            response = search(row[sent] if sent == "phrases" else [row[sent]])
            hits = response.tools
            found = [any(hit.name in step for hit in hits) for step in row["steps"]]
            figures = (statistics.fmean(found), all(found), hits[0].name in row["relevant"], len(hits))
            for style in ("all", row["style"]):
                styles.setdefault(style, []).append(figures)
            if sent == "query" and all(found):
                false_doubts.append(bool(response.doubt))
        for style, rows in styles.items():
            *shares, sizes = zip(*rows, strict=True)
            cells = [sent, style, len(rows), *map(Estimate.of, shares), statistics.median(sizes)]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    doubts = sum(bool(search([query]).doubt) for query in data.unserved)
    print(
        f"Doubt: {doubts} of {len(data.unserved)} queries that no tool serves, "
        f"and {statistics.fmean(false_doubts):.0%} of those that are found whole"
    )


def recall(root: Path) -> None:
    print(
        "| Set | Tools | Queries | Lexical | Dense | Plain RRF | toolway | First hit |"
        + "\n"
        + "| --- " * 8
        + "|"
    )
    for source in SETS:
        folder, _, variant = source.partition(":")
        data = load(root / folder, hashed=variant == "hashed")
        found = bench_of(data.tools).measure(
            labelled(data, "bare" if variant == "bare" else "query"), [DEFAULT_LIMIT]
        )
        cells = [source, f"{len(data.tools):,}", f"{len(data.queries):,}"]
        cells += [*(found.recall[method][DEFAULT_LIMIT] for method in METHODS), found.first]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def size(root: Path) -> None:
    """The same queries at every size: their own tools, and ever more of the others."""
    data, dice = load(root / "aws-all"), random.Random(0)
    queries = dice.sample(labelled(data), SIZES[0])
    needed = {name for query in queries for name in query.relevant}
    tools = sorted(dice.sample(data.tools, len(data.tools)), key=lambda tool: tool.listed not in needed)
    lines: dict[str, list[Estimate]] = {method: [] for method in METHODS}
    for count in SIZES:
        found = bench_of(tools[:count]).measure(queries, [DEFAULT_LIMIT])
        for method, line in lines.items():
            line.append(found.recall[method][DEFAULT_LIMIT])
        print(count, {method: str(line[-1]) for method, line in lines.items()}, flush=True)
    PLOT.write_text(plot(lines))


def plot(lines: dict[str, list[Estimate]]) -> str:
    floor = math.floor(min(one.low for line in lines.values() for one in line) * 50) * 2
    xs = [60 + 470 * math.log(count / SIZES[0]) / math.log(SIZES[-1] / SIZES[0]) for count in SIZES]

    def y(share: float) -> float:
        return 300 - 255 * (share * 100 - floor) / (100 - floor)

    def points(across: list[float], shares: list[float]) -> str:
        return " ".join(f"{x:.0f},{y(share):.1f}" for x, share in zip(across, shares, strict=True))

    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 620 350"',
        ' font-family="sans-serif" font-size="13">',
        '<rect width="620" height="350" fill="white"/>',
        '<text x="60" y="24" font-size="15">Recall@15 in percent, with 95% intervals</text>',
        '<text x="295" y="342" text-anchor="middle">Tools in the catalog</text>',
    ]
    for percent in range(floor, 101, 2):
        parts.append(f'<path d="M60 {y(percent / 100):.1f}h470" stroke="#e5e5e5"/>')
        parts.append(f'<text x="50" y="{y(percent / 100) + 4:.1f}" text-anchor="end">{percent}</text>')
    parts += [
        f'<text x="{x:.0f}" y="320" text-anchor="middle">{n:,}</text>' for x, n in zip(xs, SIZES, strict=True)
    ]
    label_y = 0.0
    for method, line in sorted(lines.items(), key=lambda item: -item[1][-1].mean):
        colour, label_y = METHODS[method], max(y(line[-1].mean) + 4, label_y + 14)
        band = points(xs + xs[::-1], [one.low for one in line] + [one.high for one in line[::-1]])
        parts.append(f'<polygon points="{band}" fill="{colour}" opacity="0.08"/>')
        means = points(xs, [one.mean for one in line])
        parts.append(f'<polyline points="{means}" fill="none" stroke="{colour}" stroke-width="2"/>')
        label = {"default": "toolway", "rrf": "plain RRF"}.get(method, method)
        parts.append(f'<text x="538" y="{label_y:.1f}" fill="{colour}">{label}</text>')
    return "\n".join([*parts, "</svg>\n"])


def tokens(root: Path) -> None:
    data = load(root / "aws-3616")
    tools = {tool.listed: tool for tool in random.Random(0).sample(data.tools, 372)}
    queries = [query for query in labelled(data) if tools.keys() >= set(query.relevant)]
    replies = bench_of(list(tools.values())).measure(queries, [DEFAULT_LIMIT]).replies
    median = statistics.median(len(reply.encode()) for reply in replies)
    print(f"{len(queries)} queries, median reply {median:,.0f} bytes")
    for tokenizer in TOKENIZERS:
        print(measure_tokens(tokenizer, tools, replies))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for part in (company, unseen, recall, size, tokens):
        if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
            part(Path(sys.argv[1]))
