"""Draws a tool's prerequisites as a tree, with the evidence for each edge."""

from collections import defaultdict

from rich.console import Group, RenderableType
from rich.text import Text
from rich.tree import Tree

from toolway.v1.knowledge_pb2 import ChainEdge, ExplainResponse
from toolway_cli.output import plain

ACTIONS = {"creates": "creates", "finds": "looks up", "precedes": "supplies"}


def chain_tree(chain: ExplainResponse) -> RenderableType:
    if not chain.edges:
        return Text(f"{chain.tool} has no prerequisites.")
    edges: dict[str, list[ChainEdge]] = defaultdict(list)
    for edge in chain.edges:
        edges[edge.tool].append(edge)
    drawn = {chain.tool}

    def draw(tool: str, parent: Tree) -> None:
        node = parent
        for edge in edges[tool]:
            if edge.alternative:
                node.label = Group(node.label, _label(edge))
                continue
            again = edge.requires in drawn and bool(edges[edge.requires])
            node = parent.add(_label(edge, "its own needs are above" if again else ""))
            if not edge.optional and edge.requires not in drawn:
                drawn.add(edge.requires)
                draw(edge.requires, node)

    root = Tree(Text(chain.tool, "bold"), guide_style="dim")
    draw(chain.tool, root)
    if not chain.order:
        return root
    steps = (f"{number}. {name}" for number, name in enumerate([*chain.order, chain.tool], 1))
    return Group(root, Text("\nCalling order", "bold"), Text("\n".join(steps)))


def _label(edge: ChainEdge, remark: str = "") -> Text:
    """Evidence quotes a backend's descriptions, so it is never read as markup or escape sequences."""
    action = f"{ACTIONS.get(edge.kind, edge.kind)} {edge.argument}" if edge.argument else "runs first"
    remarks = ", ".join(filter(None, ("optional" if edge.optional and not edge.alternative else "", remark)))
    return Text.assemble(
        "or " if edge.alternative else "",
        (edge.requires, "cyan" if edge.optional or edge.alternative else "bold cyan"),
        plain(f"  {action}" + (f" ({remarks})" if remarks else "")),
        ("\n  " + plain(" ".join(edge.evidence.split())), "dim"),
    )
