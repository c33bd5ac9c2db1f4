"""`toolway connect`: the gateway for a client that only speaks stdio."""

import dataclasses
from typing import Annotated

import typer

from toolway_cli.flags import CallerFlags


def connect(
    endpoint: Annotated[
        str | None, typer.Argument(metavar="URL", help="The MCP endpoint. [default: the local gateway's]")
    ] = None,
    *,
    caller: CallerFlags,
) -> None:
    """Serve a gateway's endpoint on standard input and output, for clients that only speak stdio.

    Without a key, it signs you in through the browser where the gateway offers that.
    """
    import asyncio

    from toolway_cli.client.caller import resolve
    from toolway_cli.client.relay import Relay

    who = resolve(dataclasses.replace(caller, url=endpoint or caller.url))

    async def run() -> None:
        await Relay(who).run()

    asyncio.run(run())
