"""`toolway eval`: how well search does on a user's own queries and catalog."""

from pathlib import Path
from typing import Annotated

import typer

from toolway_cli.evaluate.flags import ChatFlags, ModelFlags
from toolway_cli.flags import Json, Target, flag


def evaluate(
    queries: Annotated[
        Path,
        typer.Argument(
            help="Labelled queries: JSON Lines, YAML or CSV with `query` and `relevant`.", metavar="QUERIES"
        ),
    ],
    *,
    misses: Annotated[int, typer.Option(help="How many misses to list.", metavar="N", min=0)] = 20,
    sample: Annotated[
        int, typer.Option(help="How many queries the chat model gets.", metavar="N", min=1)
    ] = 100,
    tokenizer: Annotated[
        str, flag("Counts tokens: a Hugging Face repository, a tokenizer.json, or none.", "NAME")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    as_json: Json = False,
    chat: ChatFlags,
    models: ModelFlags,
    target: Target,
) -> None:
    """Score labelled queries against the mounted tools: recall, misses, and the tokens that search saves."""
    from toolway_cli.evaluate import catalog, report
    from toolway_cli.evaluate.chat import Chat
    from toolway_cli.evaluate.progress import bar
    from toolway_cli.evaluate.queries import read_queries, resolve
    from toolway_cli.evaluate.selection import measure_selection
    from toolway_cli.evaluate.tokens import measure_tokens

    written = read_queries(queries)
    model = Chat.of(chat)
    snapshot = catalog.mounted(target)
    labelled = resolve(written, snapshot.tools)
    bench = catalog.bench_of(snapshot, models, target)
    with bar("Searching", len(labelled)) as advance:
        found = bench.measure(labelled, progress=advance)
    outcome = report.Report(
        tools=len(snapshot.tools),
        queries=len(labelled),
        recall=found.recall,
        first=found.first,
        misses=found.misses,
        tokens=measure_tokens(tokenizer, snapshot.tools, found.replies),
    )
    if not as_json:
        report.show(outcome, misses)
    if model:
        outcome.selection = measure_selection(model, labelled, found.replies, sample)
    if as_json:
        report.show_json(outcome)
    elif outcome.selection:
        report.show_selection(outcome.selection)
