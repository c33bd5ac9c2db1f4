"""Which `Host` a request to one of the gateway's own listeners may name."""

from urllib.parse import urlsplit

from toolway.net.addresses import literal
from toolway.net.ports import Address


class OwnHosts:
    """The hosts that a listener answers for, which keeps a web page from reaching it by DNS rebinding.

    Rebinding needs a name that the page's author controls, so every address is among them.
    """

    def __init__(self, listen: str, public_url: str | None) -> None:
        self._names = {"localhost", Address.parse(listen).host.lower(), urlsplit(public_url or "").hostname}

    def __contains__(self, host: str) -> bool:
        return host in self._names or literal(host) is not None
