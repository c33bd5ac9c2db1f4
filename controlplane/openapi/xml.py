"""The names, attributes and wrappers that a schema's `xml` keywords ask for."""

from controlplane.openapi.schemas.graph import Use
from controlplane.openapi.source.document import flag, mapping, text
from toolway.catalog.plan import XmlNode

# The schemas of one XML body whose names and attributes are known. Those beyond are plain elements.
MAX_XML_NODES = 2_000


def xml_layout(root: Use, default_name: str = "root") -> list[XmlNode]:
    uses, indexes = [root], {root: 0}

    def index(use: Use) -> int | None:
        if use not in indexes and len(uses) < MAX_XML_NODES:
            indexes[use] = len(uses)
            uses.append(use)
        return indexes.get(use)

    layout = []
    for use in uses:
        hints, node = mapping(use.first("xml")), use.node
        entry = XmlNode(text(hints.get("name")), text(hints.get("prefix")), text(hints.get("namespace")))
        given = hints.get("nodeType")
        if given == "attribute" or flag(hints.get("attribute")):
            entry.kind = "attribute"
        elif given in ("text", "cdata") or flag(hints.get("x-text")):
            entry.kind = "text"
        elif use is root:
            entry.name = entry.name or use.name or default_name
        elif use is root.node.items:
            entry.name = entry.name or use.name
        elif given == "none" or (node.items and given != "element" and not flag(hints.get("wrapped"))):
            # The name is the wrapper's, and there is none.
            entry.kind, entry.name = "none", ""
        for each in node.alternatives():
            found = {name: index(inner) for name, inner in each.properties.items()}
            entry.properties |= {name: at for name, at in found.items() if at is not None}
        entry.items = index(node.items) if node.items else None
        layout.append(entry)
    return layout
