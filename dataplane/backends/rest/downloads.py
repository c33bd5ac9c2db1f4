"""Follows a redirect to another origin, as APIs use to hand out files. Nothing of the call goes along."""

from urllib.parse import urljoin

from dataplane.backends.transport.deadline import Deadline
from dataplane.backends.transport.http import MAX_REDIRECTS, BackendResponse, HttpClient
from dataplane.errors import BackendError
from dataplane.fairness.memory import Hold
from toolway.net.addresses import Resolver, addresses_of, is_link_local, literal, origin_of
from toolway.v1.backend_pb2 import Backend, BackendTls


async def follow(
    response: BackendResponse,
    method: str,
    config: Backend,
    resolver: Resolver,
    deadline: Deadline,
    memory: Hold | None,
) -> BackendResponse:
    """The reply at the end of the redirects, or the last one that may not be followed."""
    if method not in ("GET", "HEAD") and response.status != 303:
        return response
    start = response.url
    # Without `urls` the client refuses link-local addresses as it connects. It shows no certificate.
    http = HttpClient(Backend(openapi=config.openapi, tls=BackendTls(ca=config.tls.ca)))
    try:
        for _ in range(MAX_REDIRECTS):
            if response.status not in (301, 302, 303, 307, 308) or "location" not in response.headers:
                break
            try:
                url = urljoin(response.url, response.headers["location"])
                if origin_of(url) == origin_of(response.url) or not await _is_allowed(start, url, resolver):
                    break
            except ValueError:
                break
            response = await http.stream("HEAD" if method == "HEAD" else "GET", url, {"accept": "*/*"})
            response.after_write = method not in ("GET", "HEAD")
            await response.read(deadline, memory)
    except BackendError as error:
        # The backend itself has answered, so it is not to blame and the call is not repeated.
        raise BackendError(f"The backend's redirect could not be followed. {error}", sent=True) from None
    finally:
        await http.close()
    return response


async def _is_allowed(start: str, url: str, resolver: Resolver) -> bool:
    """A backend may not send the gateway further inside the network than it is itself."""
    if start.startswith("https:") and not url.startswith("https:"):
        return False
    targets = await addresses_of(url, resolver)
    if any(map(is_link_local, targets)):
        return False
    return _depth(targets) <= _depth(await addresses_of(start, resolver))


def _depth(hosts: list[str]) -> int:
    """0 on the internet, 1 in a private network, 2 on this machine."""
    addresses = [address for host in hosts if (address := literal(host))]
    return max(
        (2 if a.is_loopback or a.is_unspecified else int(not a.is_global) for a in addresses), default=0
    )
