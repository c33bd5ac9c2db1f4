"""Downloads a document, and the files of its origin that its `$ref`s name."""

import asyncio
import ssl
import zlib
from typing import Any
from urllib.parse import urljoin, urlsplit

import anyio
import httpx

from controlplane.openapi.source.document import is_web_page
from toolway.documents import MAX_DOCUMENT_BYTES, check_size
from toolway.documents.references import named_files
from toolway.errors import UserError
from toolway.net import clients
from toolway.net.addresses import Resolver, addresses_of, is_link_local, origin_of, resolve
from toolway.net.headers import basic_authorization
from toolway.net.tls import backend_context
from toolway.net.url_secrets import shown
from toolway.oauth.client import AuthorizationServer, Declined
from toolway.oauth.http import Unreachable
from toolway.v1.backend_pb2 import Backend, BackendTls
from toolway.v1.credential_pb2 import Credential

# A server that trickles must not hold up an apply for ever.
FETCH_SECONDS = 120
SILENCE_SECONDS = 30
MAX_REDIRECTS = 5
PARALLEL_REQUESTS = 8


class _Absent(UserError):
    pass


async def fetch(backend: Backend, resolver: Resolver = resolve) -> tuple[str, dict[str, bytes]]:
    """The document's key, and the files by key. Keys are URLs."""
    name = shown(backend.openapi)
    try:
        with anyio.fail_after(FETCH_SECONDS):
            tls = await anyio.to_thread.run_sync(_tls, backend.tls)
            credential = await _headers(backend.openapi_credential)
            async with clients.async_client(tls, timeout=SILENCE_SECONDS) as client:
                return await _Download(client, backend.openapi, credential, resolver).run()
    except TimeoutError:
        raise UserError(f"cannot fetch {name}: it takes longer than {FETCH_SECONDS} s") from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, ssl.SSLError, zlib.error) as error:
        # What httpx says of a bad header would show the credential.
        reason = "" if isinstance(error, httpx.LocalProtocolError) else str(error)
        if not reason and isinstance(error, httpx.ReadError):
            reason = "the server hung up. If it wants a client certificate, check `tls.cert` and `tls.key`"
        raise UserError(f"cannot fetch {name}: {reason or type(error).__name__}") from None


def _tls(settings: BackendTls) -> ssl.SSLContext:
    context = backend_context(settings)
    if settings.ca.value:
        # An API with a private authority may still keep its document on a public host.
        context.load_default_certs()
    return context


async def _headers(credential: Credential) -> dict[str, str]:
    match credential.WhichOneof("kind"):
        case None:
            return {}
        case "bearer":
            return {"Authorization": f"Bearer {credential.bearer.value}"}
        case "basic":
            pair = f"{credential.basic.username}:{credential.basic.password.value}"
            return {"Authorization": basic_authorization(pair)}
        case "header":
            return {credential.header.name: credential.header.value.value}
        case "client_credentials":
            try:
                tokens = await AuthorizationServer(credential.client_credentials).client_credentials()
            except (Declined, Unreachable) as error:
                raise UserError(f"openapi_credential: no token was given: {error}") from None
            return {"Authorization": f"Bearer {tokens.access}"}
    raise UserError("openapi_credential must be `bearer`, `basic`, `header` or `client_credentials`")


class _Download:
    def __init__(
        self, client: httpx.AsyncClient, url: str, credential: dict[str, str], resolver: Resolver
    ) -> None:
        self._client, self._resolver, self._url = client, resolver, url
        self._credential = credential
        self._turns = asyncio.Semaphore(PARALLEL_REQUESTS)
        self._size = 0

    async def run(self) -> tuple[str, dict[str, bytes]]:
        root, content = await self._get(self._url)
        if root != self._url and is_web_page(content):
            advice = "If that is a sign-in page, check `openapi_credential`"
            raise UserError(f"{shown(self._url)} redirects to the web page {shown(root)}. {advice}")
        files, asked, origin = {root: content}, {root}, origin_of(root)
        fresh = [root]
        while fresh:
            named = set[str]()
            for key in fresh:
                named |= await anyio.to_thread.run_sync(named_files, key, files[key])
            wanted = sorted(url for url in named - asked if _is_within(url, origin))
            asked.update(wanted)
            check_size(shown(root), self._size, len(asked))
            results = await asyncio.gather(
                *(self._get(url, origin) for url in wanted), return_exceptions=True
            )
            for url, result in zip(wanted, results, strict=True):
                if not isinstance(result, BaseException):
                    files[url] = result[1]
                # A passing failure must fail the refresh, or else it would take tools away.
                elif not isinstance(result, _Absent):
                    raise result
            fresh = [url for url in wanted if url in files]
        return root, files

    async def _get(self, url: str, within: str | None = None) -> tuple[str, bytes]:
        """The URL at which redirects end, and its content."""
        for _ in range(MAX_REDIRECTS + 1):
            if within and not _is_within(url, within):
                raise _Absent("a redirect leaves the document's origin")
            headers = {
                "Accept": "application/json, application/yaml;q=0.9, */*;q=0.5",
                "Accept-Encoding": "gzip",
            }
            if origin_of(url) == origin_of(self._url):
                headers |= self._credential
            async with self._turns:
                if any(map(is_link_local, await addresses_of(url, self._resolver))):
                    raise UserError(
                        f"{urlsplit(url).hostname} leads to a link-local address, which is refused"
                    )
                request = self._client.stream("GET", url, headers=headers, extensions={"trace": _check_peer})
                async with request as response:
                    if not response.has_redirect_location:
                        return url, await self._content(url, response)
            url = urljoin(url, response.headers["location"])
        raise UserError(f"cannot fetch {shown(url)}: too many redirects")

    async def _content(self, url: str, response: httpx.Response) -> bytes:
        if not response.is_success:
            advice = "; check `openapi_credential`" if response.status_code in (401, 403) else ""
            kind = _Absent if response.status_code in (404, 410) else UserError
            raise kind(f"cannot fetch {shown(url)}: the server answers {response.status_code}{advice}")
        is_packed = "gzip" in response.headers.get("content-encoding", "")
        inflater, chunks = zlib.decompressobj(16 + zlib.MAX_WBITS), []
        # httpx would inflate each chunk whole, whatever its size.
        async for chunk in response.aiter_raw():
            chunks.append(inflater.decompress(chunk, MAX_DOCUMENT_BYTES + 1) if is_packed else chunk)
            self._size += len(chunks[-1])
            check_size(shown(self._url), self._size)
        return b"".join(chunks)


def _is_within(url: str, origin: str) -> bool:
    try:
        return origin_of(url) == origin
    except ValueError:
        return False


async def _check_peer(event: str, info: dict[str, Any]) -> None:
    """A name may resolve differently the second time. This runs before anything is sent."""
    if event == "connection.connect_tcp.complete":
        stream = info["return_value"]
        if is_link_local(stream.get_extra_info("server_addr")[0]):
            await stream.aclose()
            raise UserError("the document's host leads to a link-local address, which is refused")
