"""Prompts, and the completion of their arguments and of resource templates."""

import re
from typing import Any

import msgspec

from dataplane.backends.mount import Mount
from dataplane.calls.call import Call
from dataplane.errors import INVALID_PARAMS, METHOD_NOT_FOUND, Refused, RpcError
from dataplane.methods.resources import admit_resource
from dataplane.pipeline.admission import admit
from dataplane.pipeline.forwarding import forward, inspection_of
from dataplane.pipeline.isolation import Isolation
from dataplane.protocol.envelope import text_param
from dataplane.protocol.jsonrpc import encode, read
from dataplane.protocol.results import Result
from dataplane.routing.user_catalogs import load_user_catalogs
from toolway.policy import Decision, Rights
from toolway.policy.patterns import PROMPT, Target

_NO_COMPLETIONS = Result(encode({"completion": {"values": []}}))


class _Completion(msgspec.Struct):
    values: list[str] = []


class Prompts:
    def __init__(self, isolation: Isolation) -> None:
        self._isolation = isolation

    async def list_prompts(self, call: Call) -> Result:
        await load_user_catalogs(call.view)
        return Result(encode({"prompts": call.view.prompts()}))

    async def get_prompt(self, call: Call) -> Result:
        asked = call.record.name = text_param(call.params, "name")
        mount, name = await _find_prompt(call, asked)
        # Decoded once and sent as decoded, so a repeated key cannot mean one thing here and another there.
        arguments = read(call.params.get("arguments"), dict[str, Any] | None, "arguments") or {}
        call.record.aim_at(Target(PROMPT, mount.name, name))
        if inspection := inspection_of(call, mount):
            arguments = read(await inspection.arguments(encode(arguments)), dict[str, Any], "arguments")
        call.record.arguments = arguments
        _admit_prompt(call, mount, name, arguments)
        return await forward(
            self._isolation, call, mount, call.params | {"name": name, "arguments": arguments}
        )

    async def complete(self, call: Call) -> Result:
        """Values are offered only where a policy would allow the request with the arguments so far."""
        reference = read(call.params.get("ref"), dict[str, Any], "ref")
        context = read(call.params.get("context"), dict[str, Any] | None, "context") or {}
        given = read(context.get("arguments"), dict[str, Any] | None, "context") or {}
        kind = reference.get("type")
        try:
            if kind == "ref/prompt":
                key, (mount, own) = "name", await _find_prompt(call, text_param(reference, "name"))
                _admit_prompt(call, mount, own, given)
            elif kind == "ref/resource":
                key, (mount, own) = "uri", admit_resource(call, text_param(reference, "uri"))
            else:
                raise RpcError(INVALID_PARAMS, "The ref's type must be ref/prompt or ref/resource")
        except Refused:
            return _NO_COMPLETIONS
        # Written anew, since some servers would take a `Name` beside it for the name.
        params = (
            call.params
            | {"ref": {"type": kind, key: own}}
            | ({"context": {"arguments": given}} if context else {})
        )
        # 2024-11-05 has completion without a capability for it, so the backend is asked in any case.
        try:
            result = await forward(self._isolation, call, mount, params)
        except RpcError as error:
            if error.code != METHOD_NOT_FOUND:
                raise
            return _NO_COMPLETIONS
        return _without_hidden(call, mount, own, result) if key == "uri" else result


async def _find_prompt(call: Call, name: str) -> tuple[Mount, str]:
    await load_user_catalogs(call.view)
    found = call.view.prompt(name)
    if found is None:
        call.record.name = f"prompt:{name}"
        call.record.not_found(call.view.hiding_prompt(name))
        raise RpcError(INVALID_PARAMS, f"Unknown prompt: {name}")
    return found


def _admit_prompt(call: Call, mount: Mount, name: str, arguments: dict[str, Any]) -> None:
    def decide(rights: Rights) -> Decision:
        return rights.decide_prompt(mount.name, name, arguments)

    call.record.aim_at(Target(PROMPT, mount.name, name))
    admit(call, call.record, mount, decide(call.view.rights), decide)


def _without_hidden(call: Call, mount: Mount, template: str, result: Result) -> Result:
    """The values that complete a template name resources, as a list does."""
    name = read(call.params.get("argument"), dict[str, Any], "argument").get("name")
    variable = re.compile(rf"\{{[+#]?{re.escape(str(name))}\*?\}}|\{{(/){re.escape(str(name))}\*?\}}")
    whole = read(result.json, dict[str, Any], "result from the backend")
    offered = read(whole.get("completion", {}), _Completion, "result from the backend").values

    def is_visible(value: str) -> bool:
        uri = variable.sub(lambda found: (found[1] or "") + value, template)
        return call.view.rights.sees_resource(mount.name, uri)

    values = list(filter(is_visible, offered))
    return (
        result if values == offered else result.replaced(encode(whole | {"completion": {"values": values}}))
    )
