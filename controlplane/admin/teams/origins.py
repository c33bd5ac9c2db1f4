"""Where a backend sends calls and secrets, and which changes to that an editor may make."""

from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

from controlplane.state.secret_fields import blanked, children
from controlplane.state.validation import has_document_url
from controlplane.state.version import MOUNTS, Draft, State
from toolway.catalog import load_catalog
from toolway.documents import is_url
from toolway.net.addresses import literal, origin_of
from toolway.v1.backend_pb2 import Backend
from toolway.v1.stored_pb2 import Mount


def stored_catalog(state: State, name: str) -> bytes:
    return state.catalogs.get(state.mount(name).catalog, b"")


def drafted_catalog(draft: Draft, name: str) -> bytes:
    mount = draft.records.get((MOUNTS, name), draft.base.mount(name))
    digest = mount.catalog if isinstance(mount, Mount) else ""
    return draft.blobs.get(digest) or draft.base.catalogs.get(digest, b"")


def called(backend: Backend | None, catalog: bytes = b"") -> set[str]:
    """The origins that calls go to. The catalog has those that a document or its overlays name."""
    if backend is None:
        return set()
    return {*map(origin_of, backend.urls), *(next(load_catalog(catalog)).origins if catalog else ())}


def servers(origins: Collection[str]) -> set[tuple[str, int | None]]:
    """Each origin as a host and port, with one spelling for an address and one for this machine."""
    found = set()
    for parts in map(urlsplit, origins):
        host = (parts.hostname or "").encode("idna", "strict").decode().rstrip(".")
        address = literal(host)
        is_local = address.is_loopback or address.is_unspecified if address else False
        is_local = is_local or host.rpartition(".")[2] == "localhost"
        # One server usually answers on both of the web's ports.
        found.add(
            ("localhost" if is_local else str(address or host), 443 if parts.port == 80 else parts.port)
        )
    return found


def token_urls(credential: Any) -> set[tuple[str, str]]:
    """Each URL in a credential, with its place. Secrets and users' tokens may go to any of them."""
    return {
        (f"{path}.{field.name}", value)
        for path, part in children(credential)
        if part.DESCRIPTOR.name != "Secret"
        for field, value in part.ListFields()
        if isinstance(value, str) and is_url(value)
    }


def is_redirected(path: str, old: Backend, new: Backend) -> bool:
    """Whether the secret at `path` would go to another document's host, or serve another credential.

    Any setting of a credential counts: its scopes, audience or subject choose the token that a secret buys.
    """
    field = path.partition(".")[0]
    if field.endswith("credential") and blanked(getattr(old, field)) != blanked(getattr(new, field)):
        return True
    return is_for_document(path) and _document(new) not in ("", _document(old))


def is_for_document(path: str) -> bool:
    """The control plane itself uses such a secret, even in a dry run, when it fetches the document."""
    return path.startswith(("openapi_credential.", "tls.key"))


def _document(backend: Backend) -> str:
    return origin_of(backend.openapi) if has_document_url(backend) else ""
