"""uvicorn as a part of a service: without its logs, its signal handlers or its trust in proxies."""

import contextlib
import ssl
from collections.abc import Iterator
from typing import Any

import uvicorn

from toolway.options import Tls


class EmbeddedServer(uvicorn.Server):
    def __init__(self, app: Any, tls: Tls, **settings: Any) -> None:
        """With `tls.ca` it demands client certificates. `settings` go to `uvicorn.Config`."""
        config = uvicorn.Config(
            app,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ssl_certfile=tls.cert,
            ssl_keyfile=tls.key,
            ssl_ca_certs=str(tls.ca) if tls.ca else None,
            ssl_cert_reqs=ssl.CERT_REQUIRED if tls.ca else ssl.CERT_NONE,
            **settings,
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The service's process handles signals itself."""
        yield
