"""A backend's compiled catalog, as the control plane stores it and as subscribers hold it.

A blob is part of the stored format: add fields with defaults, and never rename or reuse one.
It is a list of compressed frames, a header and then the tools in runs, so that a worker can
load a large catalog between calls.
"""

import sys
from collections.abc import Iterator
from typing import Any

import msgspec
import zstandard

# One frame takes about a millisecond to load, which is the longest that it can delay a call.
TOOLS_PER_FRAME = 256


class Tool(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """One tool, ready to list and to call. Bulky parts stay encoded until they are needed."""

    backend: str
    # The name on /mcp/<backend>, after any override.
    name: str
    # The name that the document or the MCP server gave it.
    source: str
    # The name on /mcp, which never moves to another tool.
    listed: str = ""
    # The MCP tool object as JSON, without its "name".
    definition: bytes
    # The same with more of the schema, where the size budget cut it; for describe_tool.
    detail: bytes = b""
    read_only: bool = False
    destructive: bool = True
    idempotent: bool = False
    # An admin vouches that the tool only reads: call_read_only_tool takes it.
    trusted_read_only: bool = False
    # For a tool that no admin could see: what conditions read in place of the three hints above.
    stated_hints: tuple[bool, bool, bool] | None = None
    # Listed alias -> the argument's own name, for names that model APIs refuse.
    aliases: dict[str, str] = {}
    # A JSON object of the arguments whose values the config fixes.
    fixed: bytes = b""
    # Arguments that a caller may not set: the hidden and the fixed ones.
    hidden: tuple[str, ...] = ()
    # REST only: the config turns off the check of its arguments against their schemas.
    unchecked: bool = False
    # REST only: an encoded `toolway.plan.Plan`.
    plan: bytes = b""
    # REST only: an encoded `Outline`.
    outline: bytes = b""
    # The gateway's own tool by which a user connects an account; never sent to the backend.
    connects: bool = False
    # The `select` of a call that gives none.
    select: str = ""
    # REST only: the shape of a successful JSON reply, for describe_tool.
    reply_shape: str = ""
    # MCP only: "optional" or "required" where the server runs it as a task of 2025-11-25.
    task_support: str = ""
    # MCP Apps only: the server's own URI of the tool's view, and who alone may call the tool.
    view: str = ""
    app_only: bool = False
    model_only: bool = False

    def named(self, name: str) -> bytes:
        """The whole MCP tool object as JSON."""
        return b'{"name":' + msgspec.json.encode(name) + b"," + self.definition[1:]


class OperationLink(msgspec.Struct, omit_defaults=True):
    """An OpenAPI link: this operation's reply supplies arguments of another."""

    target: str  # that operation's `Tool.source`
    arguments: list[str] = []


class Outline(msgspec.Struct, omit_defaults=True):
    """Where an operation sits in its API and what it returns, for the prerequisite graph. MessagePack."""

    method: str
    path: str
    tags: list[str] = []
    # The name of the success reply's schema or, for a list, of its items' schema.
    returns: str = ""
    # The reply's shallow fields, such as "id", "owner.login" and "data[].id".
    fields: list[str] = []
    links: list[OperationLink] = []


class Listing(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What an MCP server says of itself, exactly as it said it. A worker leaves tools and prompts encoded."""

    server_info: dict[str, Any] = {}
    instructions: str = ""
    capabilities: dict[str, Any] = {}
    tools: list[Any] = []
    prompts: list[Any] = []
    # Each caller has a list of their own, which the worker holds.
    per_user: bool = False
    # Each part that the server failed to list, with the reason.
    faults: list[str] = []


class Catalog(msgspec.Struct, kw_only=True, omit_defaults=True):
    # What the document's `info`, or the server's `serverInfo` and `instructions`, say of the backend.
    title: str = ""
    description: str = ""
    # MCP only.
    server_info: dict[str, Any] = {}
    capabilities: dict[str, Any] = {}
    prompts: list[dict[str, Any]] = []
    per_user: bool = False
    # REST only: the base URLs of the replicas, from the config or else from the document.
    urls: list[str] = []
    # REST only: every origin that a plan sends to. A refresh may not add to them.
    origins: list[str] = []
    # Each operation or tool that was left out, with the reason.
    skipped: list[str] = []
    # MCP Apps only: the server's names of the tools that are not mounted, which its app may still call.
    unmounted: list[str] = []
    tools: list[Tool] = []


def pack(value: object) -> bytes:
    return zstandard.compress(msgspec.msgpack.encode(value))


def unpack(data: bytes, shape: Any) -> Any:
    return msgspec.msgpack.decode(zstandard.decompress(data), type=shape)


def encode_catalog(catalog: Catalog) -> bytes:
    """Equal catalogs give equal bytes, so a blob's hash names its content."""
    runs = (catalog.tools[at : at + TOOLS_PER_FRAME] for at in range(0, len(catalog.tools), TOOLS_PER_FRAME))
    return msgspec.msgpack.encode([pack(msgspec.structs.replace(catalog, tools=[])), *map(pack, runs)])


def load_catalog(blob: bytes) -> Iterator[Catalog]:
    """Decode one frame at each step, giving the same catalog each time with more of its tools."""
    header, *runs = msgspec.msgpack.decode(blob, type=list[memoryview])
    catalog = msgspec.msgpack.decode(zstandard.decompress(header), type=Catalog)
    yield catalog
    for run in runs:
        tools = msgspec.msgpack.decode(zstandard.decompress(run), type=list[Tool])
        for tool in tools:
            # Many operations return the same thing, and then share one string.
            tool.reply_shape = sys.intern(tool.reply_shape)
        catalog.tools += tools
        yield catalog


def decode_catalog(blob: bytes) -> Catalog:
    *_, catalog = load_catalog(blob)
    return catalog


def encode_listing(listing: Listing) -> Iterator[bytes]:
    """In parts, so that a worker can serve calls in between.

    JSON inside, because a server's schemas may hold integers that MessagePack cannot.
    """
    stream, tools = zstandard.ZstdCompressor().compressobj(), listing.tools
    rest = msgspec.json.encode(msgspec.structs.replace(listing, tools=[]))[1:-1]
    yield stream.compress(b'{%b"tools":[' % (rest and rest + b","))
    for at in range(0, len(tools), TOOLS_PER_FRAME):
        run = msgspec.json.encode(tools[at : at + TOOLS_PER_FRAME])[1:-1]
        yield stream.compress(b"," + run if at else run)
    yield stream.compress(b"]}") + stream.flush()


def decode_listing(data: bytes) -> Listing:
    return msgspec.json.decode(zstandard.ZstdDecompressor().decompressobj().decompress(data), type=Listing)
