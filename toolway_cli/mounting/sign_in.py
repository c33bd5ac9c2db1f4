"""Gives an `oauth` credential to new MCP servers that ask their users to sign in."""

import asyncio
from typing import Any

from toolway.oauth.discovery import takes_sign_in
from toolway_cli import output
from toolway_cli.config.reader import VARIABLE

Entry = dict[str, Any]


def with_sign_in(backends: list[Entry]) -> list[Entry]:
    """A server that cannot be reached from here is left as it is."""

    async def ask_all() -> list[Entry]:
        return await asyncio.gather(*map(_ask, backends))

    return asyncio.run(ask_all())


async def _ask(backend: Entry) -> Entry:
    # A header may be a key, which a server that also offers a sign-in takes in its place.
    if backend.keys() & {"openapi", "command", "credential", "headers"}:
        return backend
    url = backend["urls"][0]
    if VARIABLE.search(url) or not await takes_sign_in(url):
        return backend
    output.note(f"{backend['name']} asks for a sign-in. Each user connects their own account on first use.")
    return backend | {"credential": {"oauth": {}}}
