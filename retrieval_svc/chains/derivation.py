"""Derives the needs of a whole catalog, and after a change only those of the backends that it touches.

Each backend passes four stages. A stage's result is kept for as long as what it was made from is the same:

signs of keys   the backend's tools
suppliers       those, and the words for "id" that all backends' signs give it
arguments       its suppliers, and the answers that it got about other backends' nouns
needs           its arguments, and those of the backends that it draws on
"""

from collections.abc import Iterable

from retrieval_svc.chains.arguments import Arguments
from retrieval_svc.chains.needs import Need, needs_of
from retrieval_svc.chains.neighbours import Directory
from retrieval_svc.chains.profile import Profile, by_backend, same_objects
from retrieval_svc.chains.suppliers import KeySigns, Suppliers, keys_from


class Derivation:
    def __init__(self, profiles: Iterable[Profile], previous: "Derivation | None" = None) -> None:
        backends = by_backend(profiles)
        old = {
            name: arguments
            for name, arguments in (previous.arguments if previous else {}).items()
            if same_objects(arguments.own.profiles, {one.tool.listed: one for one in backends.get(name, ())})
        }
        self._signs: dict[str, KeySigns] = {
            name: previous._signs[name] if previous and name in old else KeySigns.of(own)
            for name, own in backends.items()
        }
        suppliers = {
            name: old[name].own
            if name in old and old[name].own.keys == keys
            else Suppliers(name, backends[name], keys)
            for name, keys in keys_from(self._signs).items()
        }
        directory = Directory(suppliers)
        kept = {
            name: one
            for name, one in old.items()
            if one.own is suppliers[name] and one.neighbours.holds_in(directory)
        }
        self.arguments: dict[str, Arguments] = {
            name: kept.get(name) or Arguments(own, directory) for name, own in suppliers.items()
        }
        # By backend, and then by tool.
        self.needs: dict[str, dict[str, tuple[Need, ...]]] = {
            name: previous.needs[name]
            if previous and name in kept and one.draws_on <= kept.keys()
            else needs_of(name, self.arguments)
            for name, one in self.arguments.items()
        }
