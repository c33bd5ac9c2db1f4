"""The commands that look at the gateway from an agent's side."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from toolway.errors import UserError
from toolway_cli.exits import Exit, Failure
from toolway_cli.flags import CallerFlags, Json, Target, flag

Tool = Annotated[str, typer.Argument(help="The tool, such as pets__addPet.", metavar="TOOL")]
Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        help="NAME=VALUE, NAME:=JSON, one JSON object, or - for standard input.", metavar="ARGUMENT"
    ),
]


def search(
    query: Annotated[
        list[str] | None, typer.Argument(help="The task, in plain words.", metavar="WORDS")
    ] = None,
    *,
    phrases: Annotated[
        list[str] | None, flag("One step of the task. Give it up to 8 times.", "PHRASE", "--query", "-q")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(help="How many tools to show, clear or not.", metavar="N", min=1)
    ] = None,
    backend: Annotated[
        str | None, flag("Search this backend alone. With no words, give an overview of it.", "NAME")
    ] = None,
    from_scratch: Annotated[
        bool, flag("Name the tools that create the inputs, not those that find them.", None, "--from-scratch")
    ] = False,
    explain: Annotated[
        bool, flag("Ask the local retrieval service for the scores.", None, "--explain")
    ] = False,
    as_json: Json = False,
    who: CallerFlags,
) -> None:
    """Find tools for a task, as an agent would."""
    from toolway_cli import output
    from toolway_cli.client import caller

    given = {
        "query": " ".join(query or ()),
        "queries": phrases,
        "limit": limit,
        "backend": backend,
        "from_scratch": from_scratch,
    }
    arguments = {name: value for name, value in given.items() if value}
    if not (query or phrases or backend):
        raise UserError("Say what to search for, or give --backend for an overview.")
    if explain:
        from toolway_cli.views.explaining import show_scores

        show_scores(who, arguments, as_json)
        return
    with caller.session(caller.resolve(who)) as session:
        result = session.call("search_tools", arguments)
    if result.get("isError"):
        raise Failure(caller.text_of(result), Exit.FAILED)
    found = result["structuredContent"]
    if as_json:
        output.say_json(found)
    elif found["tools"]:
        output.table(("tool", "description"), [(tool["name"], _about(tool)) for tool in found["tools"]])
    elif "groups" in found:
        output.table(("group", "tools"), [(name, str(count)) for name, count in found["groups"].items()])
    if "degraded" in found:
        output.note(f"Search is not at its best: {found['degraded']}")
    if "doubt" in found and found["tools"]:
        output.note(found["doubt"])
    if not found["tools"] and "groups" not in found:
        raise Failure("No tool that this caller may use matches.", Exit.NOT_FOUND)


def _about(tool: dict[str, Any]) -> str:
    steps = [step["name"] if isinstance(step, dict) else step for step in tool.get("requires", [])]
    return str(tool.get("description", "")) + (f" (after {', '.join(steps)})" if steps else "")


def call(
    tool: Tool,
    arguments: Arguments = None,
    *,
    select: Annotated[str | None, flag("Keep this part of a JSON result.", "JMESPATH")] = None,
    as_json: Json = False,
    who: CallerFlags,
) -> None:
    """Call a tool, as an agent would. Exits with 1 if it answers with an error."""
    from toolway_cli import output
    from toolway_cli.client import call_arguments, caller

    with caller.session(caller.resolve(who)) as session:
        given = call_arguments.parse(arguments or (), lambda: session.input_schema(tool))
        try:
            if select:
                result = session.call("call_tool", {"name": tool, "arguments": given, "select": select})
            else:
                result = session.call(tool, given)
        except caller.InvalidParams as refusal:
            if session.input_schema(tool) is not None:
                raise
            raise Failure(f"{refusal}. {session.nearest(tool)}", Exit.NOT_FOUND) from None
    if as_json:
        output.say_result(session.last_result())
    elif result.get("isError"):
        output.note(caller.text_of(result))
    else:
        output.say_result(caller.text_of(result))
    if result.get("isError"):
        raise typer.Exit(Exit.FAILED)


def run(
    file: Annotated[str, typer.Argument(help="A Python script, or - for standard input.", metavar="FILE")],
    *,
    as_json: Json = False,
    who: CallerFlags,
) -> None:
    """Run a script in the gateway's sandbox, as an agent would. Exits with 1 if it fails."""
    from toolway import documents
    from toolway_cli import output
    from toolway_cli.client import caller

    try:
        code = documents.decode(sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes(), file)
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    with caller.session(caller.resolve(who)) as session:
        result = session.call("run_code", {"code": code})
    if as_json:
        output.say_result(session.last_result())
    else:
        value, *notes = (part["text"] for part in result["content"])
        for note in notes:
            output.note(note)
        (output.note if result.get("isError") else output.say_result)(value)
    if result.get("isError"):
        raise typer.Exit(Exit.FAILED)


def explain(
    tool: Tool,
    arguments: Arguments = None,
    *,
    subject: Annotated[
        str | None,
        flag("Ask about one caller: identity:NAME, group:NAME, jwt:ISSUER/SUB, anonymous.", "SUBJECT"),
    ] = None,
    group: Annotated[list[str] | None, flag("A group that the subject's JWT would carry.", "NAME")] = None,
    claim: Annotated[list[str] | None, flag("A claim that it would carry.", "NAME=VALUE")] = None,
    from_scratch: Annotated[
        bool, flag("Show the tools that create its inputs.", None, "--from-scratch")
    ] = False,
    retrieval: Annotated[str | None, flag("A retrieval service. [default: any]", "HOST:PORT")] = None,
    as_json: Json = False,
    who: CallerFlags,
    target: Target,
) -> None:
    """Show who may use a tool, and what to call before it.

    With a subject, exits with 4 if the call would be refused.
    """
    from toolway_cli import admin
    from toolway_cli.views import explaining

    question = explaining.ExplainArguments(
        tool, arguments or [], subject or who.identity, group or [], claim or [], from_scratch
    )
    answer = admin.run(target, lambda api: explaining.ask(api, question, who, retrieval, target.tls))
    explaining.show(answer, as_json)
    if question.subject and not all(verdict.allowed for verdict in answer.access.verdicts):
        raise typer.Exit(Exit.DENIED)
