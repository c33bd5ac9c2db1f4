"""Assembles an operation's MCP tool object within a size budget."""

import msgspec

from controlplane.openapi import prose
from controlplane.openapi.operations import Operation
from controlplane.openapi.parameters import Argument
from controlplane.openapi.schemas.budget import Rendered, render
from controlplane.openapi.schemas.graph import Use
from controlplane.openapi.schemas.usefulness import most_useful
from controlplane.openapi.source.document import Broken, Json, flag, text
from toolway.catalog.plan import BODY

# OpenAI refuses a longer description.
DESCRIPTION_CHARACTERS = 1_024
# The tool's name, which is added when it is listed, and the keys around the schemas.
_FRAME_BYTES = 160
# A body's budget is rounded down to this, so that operations with the same body share the work.
_BUDGET_STEP = 1_024
# Room for the sentence which says that the budget cut something.
_NOTICE_BYTES = 160

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS", "TRACE", "QUERY")


def description_of(operation: Operation) -> str:
    spec, item = operation.spec, operation.item
    summary, rest = text(spec.get("summary")), text(spec.get("description"))
    if not summary and not rest:
        summary, rest = text(item.get("summary")), text(item.get("description"))
    parts = [rest] if rest.startswith(summary.rstrip(".")) else [summary, rest]
    whole = prose.shorten("\n".join(parts), DESCRIPTION_CHARACTERS) or operation.label
    if (name := text(spec.get("operationId"))) and not name.isascii() and name not in whole:
        # The tool's own name is only a transliteration of this one.
        whole = f"{name}: {whole}"
    return prose.shorten("Deprecated. " * flag(spec.get("deprecated")) + whole, DESCRIPTION_CHARACTERS)


def hints_of(method: str) -> Json:
    """A POST may as well send money or delete as create, so only a safe method is called harmless."""
    safe = method in _SAFE_METHODS
    idempotent = safe or method in ("PUT", "DELETE")
    return {"readOnlyHint": safe, "destructiveHint": not safe, "idempotentHint": idempotent}


class Definitions:
    def __init__(self) -> None:
        self._bodies: dict[tuple[object, ...], Rendered] = {}

    def write(
        self,
        head: Json,
        arguments: dict[str, Argument],
        omit: tuple[str, ...],
        reply: Use | None,
        budget: int,
        *,
        has_detail: bool = False,
    ) -> tuple[bytes, bool]:
        """The tool object, and whether the budget cut its arguments.

        `arguments` is keyed by listed name, and `omit` names properties of the body to leave out.
        `has_detail` says that describe_tool gives more of a tool that was cut.
        """
        required = [name for name, argument in arguments.items() if argument.required]
        schema: Json = {"type": "object", "properties": {}} | ({"required": required} if required else {})
        tool = head | {"inputSchema": schema}
        left = budget - _FRAME_BYTES - _NOTICE_BYTES - len(msgspec.json.encode(tool))
        body = arguments.get(BODY)
        order = sorted(arguments.items(), key=lambda entry: not entry[1].required)
        roots = {name: argument.schema for name, argument in order if name != BODY}
        parts = [_parameters(roots, required, left * 3 // 5 if body else left)]
        if body:
            parts.append(self._body(body.schema, omit, left - parts[0].size))
        for part in parts:
            schema["properties"] |= part.schemas
            if part.definitions:
                schema["$defs"] = schema.get("$defs", {}) | part.definitions
            left -= part.size
        if not schema["properties"].keys() >= set(required):
            raise Broken(f"its required arguments alone take more than {budget // 1024} KiB")
        if reply:
            tool |= _output(reply, left - _FRAME_BYTES)
        if cut := any(part.cut for part in parts):
            _announce_cut(tool, len(arguments) - len(schema["properties"]), has_detail)
        return msgspec.json.encode(tool), cut

    def _body(self, use: Use, omit: tuple[str, ...], budget: int) -> Rendered:
        budget -= budget % _BUDGET_STEP
        key = (use.node, use.description, id(use.default), id(use.example), use.name, omit, budget)
        if key not in self._bodies:
            whole = render({BODY: use}, budget, omit=omit)
            schemas, definitions = (
                {name: msgspec.Raw(msgspec.json.encode(each)) for name, each in part.items()}
                for part in whole[:2]
            )
            self._bodies[key] = whole._replace(schemas=schemas, definitions=definitions)
        return self._bodies[key]


def _parameters(roots: dict[str, Use], required: list[str], budget: int) -> Rendered:
    whole = render(roots, budget, prefix="parameter.")
    if len(whole.schemas) == len(roots):
        return whole
    # The other half is for their values and descriptions.
    kept = most_useful(roots, set(required), budget // 2)
    chosen = {name: use for name, use in roots.items() if name in kept}
    return render(chosen, budget, prefix="parameter.")._replace(cut=True)


def _announce_cut(tool: Json, missing: int, has_detail: bool) -> None:
    schema, advice = tool["inputSchema"], "; describe_tool gives more." if has_detail else "."
    if not missing:
        schema["description"] = f"Some nested fields or allowed values are not shown here{advice}"
        return
    schema["additionalProperties"] = True
    notice = f"It takes {missing} more optional arguments that are not listed here{advice}"
    tool["description"] = (
        f"{prose.shorten(tool['description'], DESCRIPTION_CHARACTERS - len(notice) - 1)}\n{notice}"
    )


def _output(reply: Use, budget: int) -> Json:
    types = [kind for kind in reply.node.admitted if kind != "null"]
    rendered = render({"result": reply}, budget, reply=True)
    if not rendered.schemas:
        return {}
    is_object = types == ["object"] or (not types and reply.node.properties)
    schema = rendered.schemas["result"] if is_object else {"properties": rendered.schemas} if types else {}
    definitions = {"$defs": rendered.definitions} if rendered.definitions and schema else {}
    return {"outputSchema": schema | {"type": "object"} | definitions}
