"""The clients that may ask a user to sign in, and where each may be sent its code.

Anyone may register (RFC 7591), so a registration is stored nowhere: the client's id is its own name and
redirect URIs, encoded. It is checked at every use, and proves no more than a new registration would. A
client may also name itself by the URL of a metadata document, whose host then vouches for it. Every client is
public: PKCE protects its code, and it has no secret.
"""

import asyncio
import base64
import hashlib
import re
import secrets
from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec
from google.protobuf.empty_pb2 import Empty
from yarl import URL

from dataplane.http.sign_in.control import Control, Unavailable
from toolway.caching import remember
from toolway.identity.sign_ins import CLI_CLIENT, CONSOLE_CLIENT, SIGNED_IN_PATH
from toolway.net.addresses import Resolver, addresses_of, is_link_local, literal, resolve
from toolway.net.proxies import proxy_for
from toolway.oauth.http import OAuthHttp, Unreachable, is_loopback, is_secure

# An id travels in URLs, which proxies cut off at a few KiB.
MAX_ID_CHARACTERS = 2000
# A longer name is cut, so that it cannot push the rest of the consent page out of sight.
MAX_NAME_CHARACTERS = 60
MAX_REDIRECT_CHARACTERS = 500
MAX_REDIRECTS = 20
# Anyone can name a document, so these bound the fetches in flight and the memory of their results.
MAX_FETCHES = 8
MAX_DOCUMENTS = 1000
DOCUMENT_SECONDS = 300

_REGISTERED = "twc."
# A browser acts on these schemes by itself, so none of them leads to an app.
_BROWSER_SCHEMES = ("javascript", "vbscript", "data", "blob", "file", "filesystem", "about", "view-source")
_PLAIN_SCHEMES = ("http", "https", "ftp", "ws", "wss")
# The rest of a redirect URI is compared as it is spelt, which a URL library would not keep.
_UP_TO_PORT = re.compile(r"^(\w+://[^/?]*):\d*(?=[/?]|$)")


class BadClient(Exception):
    """`code` is the error of RFC 7591."""

    def __init__(self, message: str, code: str = "invalid_client_metadata") -> None:
        super().__init__(message)
        self.code = code


class Client(msgspec.Struct, omit_defaults=True):
    """The part of a client's metadata that the gateway uses."""

    redirect_uris: Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_REDIRECTS)]
    client_name: str | None = None

    @property
    def name(self) -> str:
        """Without the characters that could hide or reorder the text around it."""
        shown = "".join(filter(str.isprintable, (self.client_name or "")[:MAX_NAME_CHARACTERS]))
        return shown.strip() or "An unnamed client"

    def may_receive(self, uri: str) -> bool:
        """A program on the user's machine takes whichever port is free (RFC 8252). All else must match."""
        return _is_safe(uri) and _without_local_port(uri) in map(_without_local_port, self.redirect_uris)


def _without_local_port(uri: str) -> str:
    return _UP_TO_PORT.sub(r"\1", uri) if is_secure(uri) and is_loopback(uri) else uri


def _is_safe(uri: str) -> bool:
    """HTTPS, HTTP on loopback, or an app's own scheme, spelt so that a browser reads it as Python does."""
    if len(uri) > MAX_REDIRECT_CHARACTERS or not all(
        "!" <= letter <= "~" and letter not in "#\\" for letter in uri
    ):
        return False
    try:
        parts = urlsplit(uri)
        _ = parts.port
    except ValueError:
        return False
    if parts.scheme in _PLAIN_SCHEMES:
        return is_secure(uri) and "@" not in parts.netloc
    return bool(parts.scheme) and parts.scheme not in _BROWSER_SCHEMES


def _checked(metadata: bytes) -> Client:
    try:
        client = msgspec.json.decode(metadata, type=Client)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BadClient(f"The client's metadata is not valid: {error}") from None
    if not all(map(_is_safe, client.redirect_uris)):
        raise BadClient(
            "Each redirect URI must use HTTPS, HTTP on loopback or the app's own scheme, and have "
            f"no fragment and at most {MAX_REDIRECT_CHARACTERS} characters.",
            "invalid_redirect_uri",
        )
    return Client(client.redirect_uris, client.name)


def register(metadata: bytes) -> tuple[str, Client]:
    """A new client's id. Its random part keeps two clients with the same metadata apart."""
    client = _checked(metadata)
    encoded = base64.urlsafe_b64encode(msgspec.json.encode(client)).rstrip(b"=").decode()
    client_id = f"{_REGISTERED}{secrets.token_hex(8)}.{encoded}"
    if len(client_id) > MAX_ID_CHARACTERS:
        raise BadClient("The redirect URIs are too long together. Register fewer.", "invalid_redirect_uri")
    return client_id, client


def short_id(client_id: str) -> str:
    """Stands for a client's id in cookies and in the store."""
    if client_id in (CLI_CLIENT, CONSOLE_CLIENT):
        return client_id
    return hashlib.sha256(client_id.encode(errors="replace")).hexdigest()[:32]


def is_document(client_id: str) -> bool:
    return client_id.startswith(("https://", "http://"))


class Clients:
    def __init__(
        self, base_url: str, control: Control, clock: Callable[[], float], resolver: Resolver = resolve
    ) -> None:
        self._control, self._clock, self._resolver = control, clock, resolver
        self._is_local = is_loopback(base_url)
        self._documents: dict[str, tuple[Client, float]] = {}
        self._fetches = asyncio.Semaphore(MAX_FETCHES)

    async def find(self, client_id: str) -> Client:
        """Raises BadClient or Unavailable."""
        if client_id == CLI_CLIENT:
            return Client([f"http://127.0.0.1{SIGNED_IN_PATH}"], "toolway login")
        if client_id == CONSOLE_CLIENT:
            console = await self._control.call("GetConsoleClient", Empty())
            return Client(list(console.redirect_uris), "The toolway console")
        if len(client_id) <= MAX_ID_CHARACTERS and is_document(client_id):
            held = self._documents.get(client_id)
            if held is None or held[1] < self._clock():
                held = await self._fetch(client_id), self._clock() + DOCUMENT_SECONDS
                remember(self._documents, client_id, held, MAX_DOCUMENTS)
            return held[0]
        try:
            if len(client_id) <= MAX_ID_CHARACTERS and client_id.startswith(_REGISTERED):
                return _checked(base64.urlsafe_b64decode(client_id.rpartition(".")[2] + "=="))
        except ValueError:
            pass
        raise BadClient("This gateway does not know the client. Remove the server from it, and add it again.")

    async def _fetch(self, url: str) -> Client:
        """A stranger chooses the URL, so it must lead to a public address. A failure tells them little."""
        if not _is_safe(url) or urlsplit(url).path in ("", "/") or {".", ".."} & set(url.split("/")):
            raise BadClient("A client's id must be an HTTPS URL with a path, and without a fragment or user.")
        if self._fetches.locked():
            raise Unavailable("Too many clients' documents are being fetched.")
        async with self._fetches:
            try:
                for address in await addresses_of(url, self._resolver):
                    self._check_address(address)
                trace = {} if proxy_for(URL(url)) else {"trace": self._check_peer}
                status, document = await OAuthHttp().request("GET", url, extensions=trace)
            except (Unreachable, ValueError):
                status, document = 0, {}
        if status != 200 or document.get("client_id") != url:
            raise BadClient(f"{url} is not a public document that has this URL as its client_id.")
        return _checked(msgspec.json.encode(document))

    def _check_address(self, host: str) -> None:
        """Only a gateway on loopback, which no stranger can reach, fetches from its own machine."""
        address = literal(host)
        is_public = address is not None and address.is_global and not is_link_local(host)
        if not (is_public or (self._is_local and address is not None and address.is_loopback)):
            raise Unreachable(f"{host} is not a public address")

    async def _check_peer(self, event: str, info: dict[str, Any]) -> None:
        """A name may resolve differently the second time. This runs before anything is sent."""
        if event == "connection.connect_tcp.complete":
            stream = info["return_value"]
            try:
                self._check_address(stream.get_extra_info("server_addr")[0])
            except Unreachable:
                await stream.aclose()
                raise
