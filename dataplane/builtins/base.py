"""What all built-in tools have in common: their arguments are a struct, from which their schema comes."""

import abc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from dataplane.builtins.held_reader import HeldReader
from dataplane.builtins.inventory import MAX_NAME_CHARS, Inventory
from dataplane.calls.failures import record_missing_tool
from dataplane.calls.record import Recorder
from dataplane.errors import Refused
from dataplane.pipeline.invocation import Backend, Invocation
from dataplane.pipeline.isolation import Isolation
from dataplane.pipeline.runner import Pipeline
from dataplane.protocol.jsonrpc import encode
from dataplane.protocol.results import Result
from dataplane.routing.user_catalogs import connect_hint, find_tool
from dataplane.routing.view import View
from toolway.catalog import Tool
from toolway.cluster.retrieval import RetrievalClient
from toolway.v1.status_pb2 import Member

# A built-in tool decodes its arguments on the event loop, where a longer list would hold up other calls.
MAX_ARGUMENT_BYTES = 2 << 20


@dataclass(frozen=True, slots=True)
class Services:
    """The parts of the worker that built-in tools may use."""

    pipeline: Pipeline
    retrieval: RetrievalClient
    worker: Member
    held: HeldReader
    isolation: Isolation
    recorder: Recorder


_IN_A_SCRIPT = " A script calls only backends' tools. Find one with search_tools, outside the script."


class Arguments(msgspec.Struct, forbid_unknown_fields=True):
    pass


A = TypeVar("A", bound=Arguments)


class Builtin(Backend, abc.ABC, Generic[A]):
    name: ClassVar[str]
    description: ClassVar[str]
    read_only: ClassVar[bool] = False
    # The struct `A`.
    arguments: ClassVar[type[Any]]
    # True for a tool whose arguments hold a payload that it bounds or passes on, and no list.
    takes_payload: ClassVar[bool] = False
    budgeted = False

    def __init__(self, services: Services) -> None:
        self.services = services

    @abc.abstractmethod
    async def run(self, invocation: Invocation, asked: A) -> Result: ...

    def is_offered(self, view: View) -> bool:
        """Whether the caller can call it at this endpoint, listed or not."""
        return view.mount is None

    def is_listed(self, view: View) -> bool:
        return view.searches()

    @classmethod
    def describe(cls, tools: Sequence[Tool]) -> str:
        """The description for a caller who may use these tools."""
        return cls.description

    @cached_property
    def tool(self) -> Tool:
        """How the pipeline and the limits know it. It belongs to no backend."""
        return Tool(backend="", name=self.name, source=self.name, listed=self.name, definition=b"{}")

    @classmethod
    def definition(cls, tools: Sequence[Tool]) -> bytes:
        hints = {"annotations": {"readOnlyHint": True}} if cls.read_only else {}
        schema = _schema_of(cls.arguments)
        return encode({"name": cls.name, "description": cls.describe(tools), "inputSchema": schema} | hints)

    async def call(self, invocation: Invocation) -> None:
        if len(invocation.raw or b"") > MAX_ARGUMENT_BYTES and not self.takes_payload:
            raise Refused(f"The arguments of {self.name} may have {MAX_ARGUMENT_BYTES:,} bytes at most.")
        try:
            # Models write 5.0 or "5" for 5.
            asked = msgspec.json.decode(invocation.raw or b"{}", type=self.arguments, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            fields = ", ".join(self.arguments.__struct_fields__)
            raise Refused(f"Invalid arguments: {error}. This tool takes {fields}.") from None
        if self.counted:
            invocation.record.arguments = invocation.raw
        invocation.result = await self.run(invocation, asked)


class Builtins:
    def __init__(self, tools: Iterable[Builtin[Any]]) -> None:
        self._by_name = {tool.name: tool for tool in tools}

    def find(self, view: View, name: str) -> Builtin[Any] | None:
        tool = self._by_name.get(name)
        return tool if tool and tool.is_offered(view) and view.rights.may_use_built_in(name) else None

    def definitions(self, view: View) -> tuple[bytes, ...]:
        """The definitions of those that this caller's list shows."""
        listed = (
            tool for tool in self._by_name.values() if self.find(view, tool.name) and tool.is_listed(view)
        )
        return view.memo("built-in tools", lambda: tuple(tool.definition(view.tools()) for tool in listed))


async def named_tool(services: Services, invocation: Invocation, name: str) -> Tool:
    """The tool that an argument of a built-in tool names."""
    view = invocation.call.view
    if (tool := view.tool(name)) is None:
        await services.isolation.find_additions(invocation.call)
        tool = await find_tool(view, name)
    if tool is None:
        record_missing_tool(invocation.record, view, name)
        hint = (
            connect_hint(view, name)
            or Inventory.of(view).tool_meant(name)
            or (_IN_A_SCRIPT if invocation.call.script else " Use search_tools to find one.")
        )
        raise Refused(f"Unknown tool: {name[:MAX_NAME_CHARS]}.{hint}")
    return tool


def _schema_of(arguments: type[Arguments]) -> dict[str, Any]:
    whole = msgspec.json.schema(arguments)["$defs"][arguments.__name__]
    properties = {name: _brief(schema) for name, schema in whole["properties"].items()}
    required = {"required": whole["required"]} if whole["required"] else {}
    return {"type": "object", "properties": properties} | required


def _brief(schema: dict[str, Any]) -> dict[str, Any]:
    """Does not say that an optional argument may be null: some model APIs refuse it."""
    options = [option for option in schema.pop("anyOf", ()) if option != {"type": "null"}]
    schema |= options[0] if len(options) == 1 else {"anyOf": options} if options else {}
    return {key: value for key, value in schema.items() if key != "default" or value}
