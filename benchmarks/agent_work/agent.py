"""A stand-in for a model, which takes the steps that it is given and counts what they cost its context."""

import json

import jmespath

from tests.support.wire import MODERN, Wire

_ID, _NEXT = "dev.toolway/resultId", "dev.toolway/nextOffset"


class Agent:
    """`listed` says that every tool is listed and called directly. The agent reads the text of a result."""

    def __init__(self, gateway, count, *, listed):
        path = "/mcp?tools=all" if listed else "/mcp?tools=search"
        self._wire = Wire(gateway.port, MODERN, path=path, key=gateway.key)
        self._count, self._listed = count, listed
        self.context = count(_json(self._wire.request("tools/list")["tools"]))
        # Each turn sends the whole context to the model again.
        self.turns = self.sent = 0

    def turn(self, *calls):
        """One turn of the model, in which it makes these calls side by side. Its last turn makes none."""
        self.turns += 1
        self.sent += self.context
        results = [self._wire.call(name, arguments) for name, arguments in calls]
        for call, result in zip(calls, results, strict=True):
            text = "\n".join(block["text"] for block in result["content"])
            assert not result.get("isError"), text
            self.context += self._count(_json(call)) + self._count(text)
        return results

    def find(self, phrases, tools, read):
        """Search, then ask for each tool that came without its schema or whose reply will be `read`."""
        if self._listed:
            return
        [found] = self.turn(("search_tools", {"queries": phrases}))
        hits = {hit["name"]: hit for hit in found["structuredContent"]["tools"]}
        assert hits.keys() >= {f"gitea__{name}" for name in tools}, (phrases, [*hits])
        unclear = [name for name in tools if name in read or "inputSchema" not in hits[f"gitea__{name}"]]
        if unclear:
            self.turn(*(("describe_tool", {"name": f"gitea__{name}"}) for name in unclear))

    def call(self, name, *each, select="id"):
        """Call a tool with each of the arguments in one turn, and give what `select` keeps of each reply."""
        if self._listed:
            results = self.turn(*((f"gitea__{name}", arguments) for arguments in each))
            return [jmespath.search(select, _value(result)) for result in results]
        calls = ({"name": f"gitea__{name}", "arguments": arguments, "select": select} for arguments in each)
        return [_value(result) for result in self.turn(*(("call_tool", call) for call in calls))]

    def lines(self, name, arguments):
        """The lines of a text, of which a held one is read only as far as they are needed."""
        tool = f"gitea__{name}"
        call = (tool, arguments) if self._listed else ("call_tool", {"name": tool, "arguments": arguments})
        [result] = self.turn(call)
        held, offset = result.get("_meta", {}).get(_ID), 0
        if not held:
            yield from result["content"][0]["text"].splitlines()
        while held and offset is not None:
            [part] = self.turn(("read_result", {"id": held, "offset": offset}))
            yield from part["content"][0]["text"].splitlines()
            offset = part.get("_meta", {}).get(_NEXT)


def _value(result):
    return json.loads(result["content"][0]["text"])


def _json(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
