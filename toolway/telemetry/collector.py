"""Sends encoded spans to an OTLP collector, as the standard `OTEL_EXPORTER_OTLP_*` variables say.

The SDK's exporters take only spans that they encode themselves, so they cannot do this.
"""

import gzip
import logging
import math
import os
import ssl
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import httpx
from opentelemetry.util.re import parse_env_headers

from toolway.backoff import Backoff
from toolway.net import clients

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT_SECONDS = 10

# The specification of OTLP names the failures after which a request may be sent again.
_PASSING_STATUSES = (429, 502, 503, 504)
_PASSING_CODES = ("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS")
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {"gzip": gzip.compress, "deflate": zlib.compress}

# Makes one attempt at a request, within so many seconds.
_Attempt = Callable[[bytes, float], None]


class NotTaken(Exception):
    """The collector did not take a request. After a failure that `may_pass`, it is asked again."""

    def __init__(self, reason: str, *, may_pass: bool, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.may_pass, self.retry_after = may_pass, retry_after


def _names(setting: str) -> tuple[str, str]:
    return f"OTEL_EXPORTER_OTLP_TRACES_{setting}", f"OTEL_EXPORTER_OTLP_{setting}"


def _setting(setting: str) -> str:
    return next(filter(None, map(os.environ.get, _names(setting))), "").strip()


def number_from(default: float, *variables: str) -> float:
    """The first of these variables that holds a number. A wrong value must not stop the process."""
    for variable in filter(os.environ.get, variables):
        try:
            if 0 <= (number := float(os.environ[variable])) < math.inf:
                return number
        except ValueError:
            pass
        log.warning("%s is not a valid number, and is ignored.", variable)
    return default


class Collector:
    def __init__(self, *, by_grpc: bool) -> None:
        self._connect = _grpc if by_grpc else _http
        self._attempt: _Attempt | None = None
        # Python's SDK reads this in seconds, and the metrics that it exports share the variable.
        self._seconds = number_from(0, *_names("TIMEOUT")) or DEFAULT_TIMEOUT_SECONDS

    def send(self, request: bytes) -> None:
        """Raises `NotTaken`, or `OSError` for a certificate that cannot be read."""
        if self._attempt is None:
            headers = dict(parse_env_headers(_setting("HEADERS"), liberal=True))
            self._attempt = self._connect(headers, _setting("COMPRESSION").lower())
        end, backoff = time.monotonic() + self._seconds, Backoff(factor=4)
        while True:
            try:
                return self._attempt(request, max(end - time.monotonic(), 0))
            except NotTaken as failure:
                pause = max(backoff.next_pause(), failure.retry_after)
                if not failure.may_pass or time.monotonic() + pause >= end:
                    raise
            time.sleep(pause)


def _http(headers: dict[str, str], compression: str) -> _Attempt:
    own, shared = map(os.environ.get, _names("ENDPOINT"))
    url = own or f"{(shared or 'http://localhost:4318').removesuffix('/')}/v1/traces"
    # The SDK sends metrics to the same collector, through a library that reads REQUESTS_CA_BUNDLE.
    authorities = _setting("CERTIFICATE") or os.environ.get("REQUESTS_CA_BUNDLE")
    tls = ssl.create_default_context(cafile=authorities) if authorities else httpx.create_ssl_context()
    if certificate := _setting("CLIENT_CERTIFICATE"):
        tls.load_cert_chain(certificate, _setting("CLIENT_KEY") or None)
    headers = {"content-type": "application/x-protobuf"} | headers
    headers |= {"content-encoding": compression} if compression in _COMPRESSORS else {}
    client, compress = clients.client(tls, headers=headers), _COMPRESSORS.get(compression, bytes)

    def attempt(request: bytes, seconds: float) -> None:
        try:
            reply = client.post(url, content=compress(request), timeout=seconds, follow_redirects=True)
        except httpx.TransportError as error:
            raise NotTaken(f"the collector cannot be reached: {error}", may_pass=True) from None
        if not reply.is_success:
            wait = reply.headers.get("retry-after", "")
            raise NotTaken(
                f"the collector answered HTTP {reply.status_code}",
                may_pass=reply.status_code in _PASSING_STATUSES,
                retry_after=int(wait) if wait.isdecimal() else 0,
            )

    return attempt


def _grpc(headers: dict[str, str], compression: str) -> _Attempt:
    endpoint = _setting("ENDPOINT") or "http://localhost:4317"
    url, insecure = urlsplit(endpoint), _setting("INSECURE").lower()
    is_plain = insecure == "true" and url.scheme != "https" if insecure else url.scheme == "http"
    packing = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}.get(compression)
    if is_plain:
        channel = grpc.insecure_channel(url.netloc or endpoint, compression=packing)
    else:
        paths = map(_setting, ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE"))
        tls = grpc.ssl_channel_credentials(*(Path(path).read_bytes() if path else None for path in paths))
        channel = grpc.secure_channel(url.netloc or endpoint, tls, compression=packing)
    method = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
    export: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)

    def attempt(request: bytes, seconds: float) -> None:
        try:
            export(request, seconds, tuple(headers.items()))
        except grpc.RpcError as error:
            code = error.code().name
            raise NotTaken(f"{code}: {error.details()}", may_pass=code in _PASSING_CODES) from None

    return attempt
