"""Where a document wants its credential."""

from controlplane.openapi.operations import Operation
from controlplane.openapi.source.document import Document, mapping, sequence, text
from toolway.catalog.plan import KeyPlace
from toolway.errors import UserError, nearest
from toolway.net.headers import CONNECTION_HEADERS, CREDENTIAL_HEADERS
from toolway.v1.backend_pb2 import Backend

# OpenAPI ignores parameters for `accept` and `content-type`, and the gateway says which encodings it reads.
_RESERVED_HEADERS = CONNECTION_HEADERS | CREDENTIAL_HEADERS | {"accept", "accept-encoding", "content-type"}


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
        self._named = sorted(backend.api_keys)
        for name in self._named:
            if name not in self._places:
                known = nearest(name, self._places, or_all=True)
                raise UserError(f"api_keys.{name}: the document has no such security scheme.{known}")
        configured = {name.lower() for name in (*backend.headers, backend.credential.header.name) if name}
        # The schemes that are met without the key in `credential`.
        self._met = {
            name
            for name, key in self._places.items()
            if key.place == "header" and key.name.lower() in configured
        }
        self._met.update(self._named)
        if backend.credential.HasField("api_key") and self._met.issuperset(self._places):
            raise UserError("credential.api_key: the document has no security scheme for it; use `header`")
        headers = (*_RESERVED_HEADERS, *configured, *backend.forward_headers)
        self._taken = {("header", name.lower()) for name in headers}

    def key_place(self, operation: Operation) -> KeyPlace | None:
        """Where the key in `credential` goes: best where it completes a requirement that others began."""
        ranked = []
        for schemes in self._requirements(operation):
            free = [self._places[name] for name in schemes if name not in self._met]
            ranked += [((len(free), -len(schemes), not key.name, key.place == "basic"), key) for key in free]
        return min(ranked, key=lambda entry: entry[0])[1] if ranked else None

    def named_keys(self, operation: Operation) -> dict[str, KeyPlace]:
        return {name: key for name, key in self._schemes(operation).items() if name in self._named}

    def taken(self, operation: Operation) -> set[tuple[str, str]]:
        """The places and lower-case names of the parameters that the gateway sets and agents may not."""
        return self._taken | {(key.place, key.name.lower()) for key in self._schemes(operation).values()}

    def _schemes(self, operation: Operation) -> dict[str, KeyPlace]:
        return {name: self._places[name] for schemes in self._requirements(operation) for name in schemes}

    def _requirements(self, operation: Operation) -> list[list[str]]:
        """Alternatives, each of which needs all of its schemes."""
        given = sequence(operation.spec.get("security", self._root.get("security")))
        found = [[name for name in mapping(each) if name in self._places] for each in given]
        # Many documents declare a scheme and never say that it applies.
        return found if any(found) else [[name] for name in self._places]
