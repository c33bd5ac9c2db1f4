"""Prerequisite chains: which tools supply another's arguments, derived from the catalog alone.

profile, routes   one tool's verb, noun, arguments and reply, and what a REST path says of them
offers            the nouns that one tool creates or looks up
suppliers         those, gathered by noun for one backend
neighbours        the nouns that a backend may take from another
referents         which noun an argument refers to, going by words
references        what descriptions state outright
arguments         all of that, with paths and links, for each argument
needs             the best suppliers of each argument
derivation        the order of these stages, and what a change leaves standing
graph             an admin's edges on top, and the walk that gives a calling order
completion        a search result with its prerequisites
"""

from retrieval_svc.chains.completion import complete
from retrieval_svc.chains.graph import Graph

__all__ = ["Graph", "complete"]
