"""Answers `Retrieval/Explain`."""

from retrieval_svc.chains.graph import Graph, Intent, Sees, choose
from retrieval_svc.chains.needs import Need
from retrieval_svc.chains.suppliers import Supplier
from toolway.v1.knowledge_pb2 import ChainEdge, ExplainResponse


def explain_chain(graph: Graph, tool: str, sees: Sees, from_scratch: bool = False) -> ExplainResponse | None:
    """None for a tool that is hidden, exactly as for one that is missing."""
    if tool not in graph.profiles or not sees(tool):
        return None
    chain = graph.usual_chain(tool, sees, from_scratch)
    response = ExplainResponse(tool=tool, order=dict.fromkeys(edge.supplier.tool for edge in chain))
    for edge in chain:
        response.edges.extend(_edges(edge.tool, edge.need, edge.supplier, edge.alternative))
    for need in graph.needs.get(tool, ()):
        usable = [one for one in need.suppliers if sees(one.tool)]
        if not need.required and (chosen := choose(usable, Intent(from_scratch=from_scratch))):
            response.edges.extend(_edges(tool, need, *chosen))
    return response


def _edges(tool: str, need: Need, supplier: Supplier, alternative: Supplier | None) -> list[ChainEdge]:
    return [
        ChainEdge(
            tool=tool,
            requires=one.tool,
            argument=need.argument,
            kind=one.kind,
            evidence="; ".join(filter(None, ("" if one is alternative else need.evidence, one.evidence))),
            optional=not need.required,
            alternative=one is alternative,
        )
        for one in (supplier, alternative)
        if one
    ]
