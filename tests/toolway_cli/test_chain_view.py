from rich.console import Console

from retrieval_svc.chains import Graph
from retrieval_svc.chains.graph import sees_all
from retrieval_svc.chains.service import explain_chain
from tests.support.toy_tools import FARM, tool
from toolway_cli.views.chain_view import chain_tree


def drawn(tools, name):
    console = Console(width=100, color_system=None)
    with console.capture() as capture:
        console.print(chain_tree(explain_chain(Graph(tools), name, sees_all)))
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def test_the_tree_shows_each_edge_with_its_evidence_and_then_the_order():
    tools = [*FARM, tool("farm__ListStalls", "BarnId"), tool("farm__DeleteStall", "StallId", "FieldId")]
    assert drawn(tools, "farm__DeleteStall") == (
        """\
farm__DeleteStall
├── farm__ListStalls  looks up StallId
│     its name says "stall"; it lists them
│   └── farm__ListBarns  looks up BarnId
│         its name says "barn"; it lists them
│       or farm__CreateBarn  creates BarnId
│         its verb is "create"
└── farm__ListFields  looks up FieldId
      its name says "field"; it lists them
    or farm__CreateField  creates FieldId
      its verb is "create"

Calling order
1. farm__ListBarns
2. farm__ListStalls
3. farm__ListFields
4. farm__DeleteStall"""
    )


def test_a_tool_without_prerequisites_says_so():
    assert drawn(FARM, "farm__GetWeather") == "farm__GetWeather has no prerequisites."


def test_a_description_is_never_read_as_markup_or_an_escape_sequence():
    tools = [tool("a__OpenGate"), tool("a__Drive", "handle: [/bold] \x1b[2J is returned by OpenGate.")]
    text = drawn(tools, "a__Drive")
    assert "[/bold]" in text and "\x1b" not in text
