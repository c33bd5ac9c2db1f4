"""Where a resource's URI may lead, given that servers decode and tidy URIs in different ways."""

import re
from urllib.parse import unquote

_STEP_UP = re.compile(r"(?:^|[/:=])\.\.(?:$|[/?#;&\x00- ])")
_FILE = re.compile(r"^file:/*(?:localhost/)?", re.IGNORECASE)
_WEB = re.compile(r"^(https?):/*(?:[^/?#]*@)?([^/?#:]*?)\.?(?::0*+(\d*+))?(?=$|[/?#])", re.IGNORECASE)
_DEFAULT_PORTS = {"http": "80", "https": "443"}
_IDLE_STEPS = re.compile(r"/(?:\.?/)+|/\.$")
_UNSEEN = "".join(map(chr, range(0x21)))


def _decoded(uri: str) -> str:
    return re.sub("[\t\r\n]", "", unquote(unquote(uri))).replace("\\", "/").strip(_UNSEEN)


def climbs(uri: str) -> bool:
    """Whether it has a `..` step. Where that leads depends on what a server decodes first."""
    return bool(_STEP_UP.search(_decoded(uri)))


def without(uri: str, marks: str) -> str:
    """Up to the first of the marks, or a NUL, at which some servers stop reading."""
    return re.split(f"[{marks}\0]|%00", uri, maxsplit=1)[0]


def _origin(found: re.Match[str]) -> str:
    scheme, host, port = found.groups("")
    return f"{scheme}://{host}" + ("" if port in ("", _DEFAULT_PORTS[scheme.lower()]) else f":{port}")


def spellings(uri: str) -> set[str]:
    """The plain forms of a URI that does not climb."""
    found = {uri, unquote(uri)}
    for part in {uri, without(uri, "?#")}:
        plain = _WEB.sub(_origin, _FILE.sub("file:///", _decoded(part)))
        head, slashes, path = plain.partition("://") if "://" in plain else ("", "", plain)
        tidy = head + slashes + _IDLE_STEPS.sub("/", path)
        found |= {tidy, tidy.removesuffix("/")}
    return found
