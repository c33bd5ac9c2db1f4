"""What a worker sends of an MCP server's lists."""

import msgspec
import pytest

from toolway.catalog import TOOLS_PER_FRAME, Listing, decode_listing, encode_listing


@pytest.mark.parametrize("count", [0, 1, TOOLS_PER_FRAME, 2 * TOOLS_PER_FRAME + 1])
@pytest.mark.parametrize("rest", [{}, {"instructions": "Ask first.", "prompts": [{"name": "greet"}]}])
def test_a_listing_that_is_encoded_in_parts_arrives_whole(count, rest):
    tools = [{"name": f"tool{number}", "inputSchema": {"maximum": 2**70}} for number in range(count)]
    sent = Listing(tools=[msgspec.Raw(msgspec.json.encode(tool)) for tool in tools], **rest)
    assert decode_listing(b"".join(encode_listing(sent))) == Listing(tools=tools, **rest)
