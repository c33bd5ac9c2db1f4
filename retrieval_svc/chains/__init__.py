"""Prerequisite chains: which tools must run before another, derived from the catalog alone.

profile     one tool's verb, noun, arguments and reply
suppliers   who creates each noun, and who finds one
referents   which noun an argument refers to
references  what descriptions state outright
needs       all of that, with REST paths and links, as each tool's needs
graph       an admin's edges on top, and the walk that gives a calling order
completion  a search result with its prerequisites
"""

from retrieval_svc.chains.completion import complete
from retrieval_svc.chains.graph import Graph

__all__ = ["Graph", "complete"]
