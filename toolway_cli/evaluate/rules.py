"""`toolway rules`: see what is added to queries, and learn more rules with a chat model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from toolway_cli import output
from toolway_cli.evaluate.flags import ChatFlags, ModelFlags
from toolway_cli.flags import Json, Target, flag, grouped

if TYPE_CHECKING:
    from retrieval_svc.rewrite import Rewriter
    from retrieval_svc.text.addition import Addition

app = typer.Typer(help="See and learn the rules that add words to queries.", no_args_is_help=True)


def list_(*, as_json: Json = False, target: Target) -> None:
    """List your rules, and the abbreviations and id shapes that the catalog states."""
    _show(_rewriter(target).listing(), "matches", "There are no rules.", as_json)


def try_(
    query: Annotated[list[str], typer.Argument(help="A query, as an agent would send it.", metavar="WORDS")],
    *,
    as_json: Json = False,
    target: Target,
) -> None:
    """Show the words that are added to a query, and where they come from."""
    _show(_rewriter(target).additions(" ".join(query)), "for", "Nothing is added to this query.", as_json)


def learn(
    queries: Annotated[
        Path | None,
        typer.Argument(help="Labelled queries, as for `toolway eval`, if you have any.", metavar="QUERIES"),
    ] = None,
    *,
    rounds: Annotated[int, typer.Option(help="How often to ask about a miss.", metavar="N", min=1)] = 2,
    questions: Annotated[int, typer.Option(help="The most chat requests to send.", metavar="N", min=1)] = 100,
    out: Annotated[Path | None, flag("Write the rules to this new config file instead.", "FILE")] = None,
    yes: Annotated[bool, flag("Store the rules without asking.", None, "--yes")] = False,
    chat: ChatFlags,
    models: ModelFlags,
    target: Target,
) -> None:
    """Have a chat model propose rules, and review those that harm no search."""
    from toolway.errors import UserError
    from toolway_cli.evaluate import catalog, rules_learning
    from toolway_cli.evaluate.chat import Chat
    from toolway_cli.evaluate.queries import read_queries, resolve

    model = Chat.of(chat)
    if not model:
        raise UserError("Learning needs a chat model: give --chat-url and --chat-model.")
    if out and (out.exists() or not out.parent.is_dir()):
        raise UserError(f"--out must name a new file in a folder that exists, and {out} does not.")
    written = read_queries(queries) if queries else []
    snapshot = catalog.mounted(target)
    labelled = resolve(written, snapshot.tools)
    agent = rules_learning.agent_of(catalog.bench_of(snapshot, models, target), labelled, model)
    with output.working(f"Asking {model.model}"):
        outcome = agent.learn(rounds, questions)
    rules_learning.show(outcome, snapshot.rewrite_rules.values())
    if outcome.kept and out:
        rules_learning.write(outcome, out)
    elif outcome.kept:
        rules_learning.store(outcome, target, ask=not yes)


def _rewriter(target: Target) -> "Rewriter":
    from retrieval_svc.rewrite import Rewriter
    from toolway_cli.evaluate.catalog import mounted

    snapshot = mounted(target)
    return Rewriter(list(snapshot.tools.values()), snapshot.catalogs, snapshot.rewrite_rules.values())


def _show(additions: "list[Addition]", heading: str, if_none: str, as_json: bool) -> None:
    rows = [(one.token, one.words, one.backend, one.origin) for one in additions]
    if as_json:
        output.say_json(
            [dict(zip((heading, "words", "backend", "origin"), row, strict=True)) for row in rows]
        )
    elif rows:
        output.table((heading, "adds", "only on", "from"), rows)
    else:
        output.note(if_none)


for name, command in (("list", list_), ("try", try_), ("learn", learn)):
    app.command(name)(grouped(command))
