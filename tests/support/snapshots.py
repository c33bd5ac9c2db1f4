"""Snapshots built in place, from what a config file would say."""

from dataclasses import replace

from google.protobuf.json_format import ParseDict

from toolway.catalog import Catalog, Tool
from toolway.cluster.snapshot import Snapshot
from toolway.v1.backend_pb2 import Backend
from toolway.v1.resources_pb2 import Resources


def tool(full_name, **fields):
    backend, _, name = full_name.partition("__")
    defaults = {"source": name, "listed": full_name, "definition": b'{"inputSchema":{"type":"object"}}'}
    return Tool(backend=backend, name=name, **defaults | fields)


def snapshot(tools=(), base=None, **kinds):
    """With `base`, what is not given stays the same object, as in a subscriber's next snapshot."""
    resources = ParseDict(kinds, Resources())
    made = base or Snapshot(sealing_keys=(b"k" * 32,))
    if tools:
        tools = [tool(one) if isinstance(one, str) else one for one in tools]
        catalogs = {name: Catalog() for name in sorted({one.backend for one in tools})}
        for one in tools:
            catalogs[one.backend].tools.append(one)
        ordered = {one.listed: one for catalog in catalogs.values() for one in catalog.tools}
        backends = {name: Backend(name=name) for name in catalogs}
        made = replace(made, tools=ordered, catalogs=catalogs, backends=backends)
    return replace(made, **{kind: {one.name: one for one in getattr(resources, kind)} for kind in kinds})


class Clock:
    def __init__(self, now=0.0):
        self.now = now

    def __call__(self):
        return self.now
