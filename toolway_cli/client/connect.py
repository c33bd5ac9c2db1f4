"""`toolway connect`: the gateway for a client that only speaks stdio."""

import dataclasses
from typing import Annotated

import typer

from toolway.errors import UserError
from toolway_cli.flags import CallerFlags


def connect(
    endpoint: Annotated[
        str | None, typer.Argument(metavar="[URL]", help="The MCP endpoint. [default: the local gateway's]")
    ] = None,
    *,
    caller: CallerFlags,
) -> None:
    """Serve a gateway's endpoint on standard input and output, for clients that only speak stdio."""
    import asyncio

    from dataplane.backends.transport.http import HttpClient
    from toolway.v1.backend_pb2 import Backend
    from toolway_cli.client.caller import resolve
    from toolway_cli.client.relay import Relay

    who = resolve(dataclasses.replace(caller, url=endpoint or caller.url))
    config = Backend()
    if who.ca:
        try:
            config.tls.ca.value = who.ca.read_text()
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"Cannot read {who.ca}: {error}") from None
    asyncio.run(Relay(HttpClient(config), who.url, who.key).run())
