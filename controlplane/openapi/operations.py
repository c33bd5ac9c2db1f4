"""Finds a document's operations, and says where each is sent."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import urljoin, urlsplit

from controlplane.openapi.source.document import Broken, Document, Json, mapping, sequence, text
from toolway.documents import is_url
from toolway.net.addresses import HTTP_TOKEN, is_link_local, origin_of

METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "trace", "query")


@dataclass(slots=True)
class Operation:
    method: str
    # The key in `paths`.
    path: str
    item: Json
    spec: Json
    # Its `operationId`, or a name made from its method and path.
    given_name: str

    @property
    def label(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def tags(self) -> list[str]:
        tags = self.spec.get("tags")
        return [text(tag) for tag in ([tags] if type(tags) is str else sequence(tags))]


def operations(document: Document, skipped: list[str]) -> Iterator[Operation]:
    """Webhooks and callbacks are requests that the API makes, so they are not among these."""
    paths = document.optional(document.root.get("paths")) | mapping(document.root.get("x-ms-paths"))
    for path, value in paths.items():
        if path.startswith("x-"):
            continue
        try:
            item = document.resolve(value)
        except Broken as error:
            skipped.append(f"{path}: {error}")
            continue
        specs = {method.upper(): spec for method, spec in item.items() if method.lower() in METHODS}
        for method, spec in (specs | mapping(item.get("additionalOperations"))).items():
            try:
                if type(spec) is not dict or not HTTP_TOKEN.fullmatch(method) or method.upper() == "CONNECT":
                    raise Broken("this is not an operation that can be sent")
                spec = document.resolve(spec)
            except Broken as error:
                skipped.append(f"{method} {path}: {error}")
                continue
            words = re.sub(r"[\W_]+", "_", f"{method.lower()} {path}").strip("_")
            yield Operation(method, path, item, spec, text(spec.get("operationId")) or words)


class Servers:
    """The base URLs that the document gives, for a backend without `urls`."""

    def __init__(self, document: Document, variables: Mapping[str, str]) -> None:
        self._document, self._variables = document, variables

    def of(self, operation: Operation) -> str:
        root = self._document.root
        if self._document.is_swagger:
            return self._checked(self._swagger_url(operation))
        holders = (operation.spec, operation.item, root)
        servers = [server for holder in holders for server in sequence(holder.get("servers"))[:1]]
        # Later servers are other environments as often as replicas, so calls never spread to them.
        server = mapping(servers[0]) if servers else {}
        return self._checked(self._filled(text(server.get("url")) or "/", mapping(server.get("variables"))))

    def _swagger_url(self, operation: Operation) -> str:
        root, location = self._document.root, self._document.location
        host = text(root.get("host")).rpartition("://")[2].rstrip("/")
        path = "/" + text(root.get("basePath")).lstrip("/")
        if not host:
            return self._filled(path, {})
        schemes = sequence(operation.spec.get("schemes")) or sequence(root.get("schemes"))
        plain = "http" in schemes if schemes else location.startswith("http://")
        return self._filled(f"{'http' if plain and 'https' not in schemes else 'https'}://{host}{path}", {})

    def _filled(self, url: str, variables: Json) -> str:
        def value(found: re.Match[str]) -> str:
            name, variable = found[1], mapping(variables.get(found[1]))
            choices = [text(choice) for choice in sequence(variable.get("enum"))]
            if name in self._variables:
                if choices and self._variables[name] not in choices:
                    raise Broken(f"server_variables.{name} must be one of: {', '.join(choices)}")
                return self._variables[name]
            if "default" not in variable:
                raise Broken(f"the server URL needs {name!r}: set it in `server_variables`, or set `urls`")
            return text(variable["default"])

        return re.sub(r"\{([^{}]*)\}", value, url)

    def _checked(self, url: str) -> str:
        try:
            if not is_url(url):
                if not is_url(self._document.location):
                    raise Broken("the document does not say at which host the API is; set `urls`")
                url = urljoin(self._document.location, url)
            origin_of(url)
            parts = urlsplit(url)
        except ValueError:
            raise Broken(f"the server {url!r} is not an http or https URL; set `urls`") from None
        if is_link_local(parts.hostname or ""):
            raise Broken(f"the server {url!r} is a link-local address, which a document may not name")
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
