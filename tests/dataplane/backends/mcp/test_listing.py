import asyncio
import functools
import json

import pytest
from msgspec import Raw

from dataplane.backends.mcp.connections.negotiation import Greeting
from dataplane.backends.mcp.listing import read_listing
from dataplane.errors import RpcError
from toolway.catalog import Catalog

pytestmark = pytest.mark.anyio
GREETING = Greeting("2025-11-25", {"tools": {}, "prompts": {}}, {}, "")


async def listing_of(first_page, known=None):
    """The server fails on any later page of tools, and never lists its prompts."""

    async def request(method, params):
        if method == "prompts/list":
            await asyncio.Event().wait()
        if params:
            raise RpcError(-32603, "down")
        return Raw(first_page)

    return await read_listing(request, GREETING, known, functools.partial(asyncio.timeout, 0))


async def test_prompts_that_never_come_cost_neither_the_tools_nor_the_known_prompts():
    listing = await listing_of(b'{"tools":[{"name":"a"}]}', Catalog(prompts=[{"name": "p"}]))
    assert (len(listing.tools), listing.prompts) == (1, [{"name": "p"}])
    assert listing.faults == ["the list of prompts: The backend did not answer"]


async def test_part_of_the_tools_does_not_replace_a_larger_catalog():
    with pytest.raises(RpcError):
        await listing_of(b'{"tools":[{"name":"a"}],"nextCursor":"2"}', Catalog(tools=["a", "b"]))


async def test_a_number_that_no_parser_takes_costs_no_other_tool():
    listing = await listing_of(b'{"tools":[{"name":"a","n":1e999},{"name":"b","n":%b}]}' % (b"9" * 5000))
    assert [json.loads(bytes(tool)) for tool in listing.tools] == [{"name": "a", "n": None}, None]
