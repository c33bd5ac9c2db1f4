"""Where a document wants its credential."""

from controlplane.openapi.document import Document, mapping, sequence, text
from controlplane.openapi.operations import Operation
from toolway.plan import KeyPlace
from toolway.v1.backend_pb2 import Backend

# OpenAPI ignores parameters for the first three. The rest belong to the connection.
_RESERVED_HEADERS = (
    *("accept", "content-type", "authorization"),
    *("accept-encoding", "connection", "content-length", "expect", "host", "proxy-authorization"),
    *("te", "transfer-encoding", "upgrade"),
)


class Security:
    def __init__(self, document: Document, backend: Backend) -> None:
        root = self._root = document.root
        declared = root.get("securityDefinitions") or mapping(root.get("components")).get("securitySchemes")
        self._places: dict[str, KeyPlace] = {}
        for name, value in document.optional(declared).items():
            scheme = document.optional(value)
            kind, place = text(scheme.get("type")).lower(), text(scheme.get("in")).lower()
            if kind == "apikey" and place in ("header", "query", "cookie") and text(scheme.get("name")):
                self._places[name] = KeyPlace(place, text(scheme["name"]))  # type: ignore[arg-type]
            elif "basic" in (kind, text(scheme.get("scheme")).lower()):
                self._places[name] = KeyPlace("basic")
            elif kind in ("http", "oauth2", "openidconnect"):
                self._places[name] = KeyPlace("bearer")
        self._configured = {name.lower() for name in (*backend.headers, backend.credential.header.name)}
        headers = (*_RESERVED_HEADERS, *self._configured, *backend.forward_headers)
        self._taken = {("header", name.lower()) for name in headers}

    def key_place(self, operation: Operation) -> KeyPlace | None:
        """Where an API key goes. A scheme that the config's `headers` already meet is passed over."""
        free = [
            place
            for place in self._places_for(operation)
            if place.name.lower() not in self._configured - {""}
        ]
        return min(free, key=lambda place: (not place.name, place.place == "basic"), default=None)

    def taken(self, operation: Operation) -> set[tuple[str, str]]:
        """The places and lower-case names of the parameters that the gateway sets and agents may not."""
        return self._taken | {(place.place, place.name.lower()) for place in self._places_for(operation)}

    def _places_for(self, operation: Operation) -> list[KeyPlace]:
        requirements = sequence(operation.spec.get("security", self._root.get("security")))
        named = [
            self._places[name] for each in requirements for name in mapping(each) if name in self._places
        ]
        # Many documents declare a scheme and never say that it applies.
        return named or list(self._places.values())
