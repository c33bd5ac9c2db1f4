"""AWS Signature Version 4, in headers. botocore's signer would cost more than all the rest of a call."""

import hashlib
import hmac
import string
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from urllib.parse import quote, quote_from_bytes, unquote_to_bytes, urlsplit

from yarl import URL

# These take a path as it is. Other services resolve its dots and encode it a second time.
_S3 = frozenset({"s3", "s3-object-lambda", "s3-outposts", "s3express"})
# These refuse a request that does not state the hash of its body.
_WANT_BODY_HASH = _S3 | {"aoss", "glacier"}
# AWS wants these signed, with `host` and every `x-amz-*`. Other headers are left for proxies to change.
_SIGNED = frozenset({"content-md5", "content-type"})


class Signer:
    """`sign` is a `Sign`. A session token must be among the headers that it is given."""

    def __init__(
        self, key_id: str, secret: str, service: str, region: str, clock: Callable[[], float]
    ) -> None:
        self._key_id, self._secret, self._clock = key_id, secret, clock
        self._service, self._region = service, region
        self._scope, self._key = "", b""

    def sign(self, method: str, url: str, headers: Mapping[str, str], body: bytes | None) -> dict[str, str]:
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(self._clock()))
        body_hash = hashlib.sha256(body or b"").hexdigest()
        added = {"x-amz-date": now}
        if self._service in _WANT_BODY_HASH:
            added["x-amz-content-sha256"] = body_hash
        parts = urlsplit(url)
        given = ((name.lower(), value) for name, value in headers.items())
        signed = {name: value for name, value in given if name in _SIGNED or name.startswith("x-amz-")}
        signed |= added | {"host": _host(parts.scheme, parts.netloc)}
        names = sorted(signed)
        request = (
            method,
            self._path(parts.path),
            _query(parts.query),
            "".join(f"{name}:{' '.join(signed[name].split())}\n" for name in names),
            ";".join(names),
            signed.get("x-amz-content-sha256", body_hash),
        )
        scope, key = self._key_for(now[:8])
        digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
        signature = hmac.digest(key, f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest}".encode(), "sha256").hex()
        added["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self._key_id}/{scope}, "
            f"SignedHeaders={';'.join(names)}, Signature={signature}"
        )
        return added

    def _key_for(self, day: str) -> tuple[str, bytes]:
        if not self._scope.startswith(day):
            steps = day, self._region, self._service, "aws4_request"
            self._scope, self._key = "/".join(steps), f"AWS4{self._secret}".encode()
            for step in steps:
                self._key = hmac.digest(self._key, step.encode(), "sha256")
        return self._scope, self._key

    def _path(self, path: str) -> str:
        if self._service in _S3:
            return "/".join(map(_encoded_once, path.split("/"))) or "/"
        kept: list[str] = []
        # The HTTP client escapes what a request line cannot hold, and AWS sees the result.
        for segment in quote(path, safe=string.punctuation).split("/"):
            if segment == "..":
                del kept[-1:]
            elif segment not in ("", "."):
                kept.append(segment)
        return quote("/" + "/".join(kept) + ("/" if kept and path.endswith("/") else ""))


@lru_cache(256)
def _host(scheme: str, authority: str) -> str:
    """As the HTTP client writes the `Host` header."""
    return URL(f"{scheme}://{authority}").host_port_subcomponent or ""


def _query(query: str) -> str:
    pairs = (pair.replace("+", " ").partition("=") for pair in query.split("&") if pair)
    return "&".join(
        map("=".join, sorted((_encoded_once(key), _encoded_once(value)) for key, _, value in pairs))
    )


def _encoded_once(text: str) -> str:
    return quote_from_bytes(unquote_to_bytes(text), safe="")
