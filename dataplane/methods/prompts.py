"""Prompts, and the completion of their arguments and of resource templates."""

import re
from typing import Any

import msgspec

from dataplane.backends.mount import Mount
from dataplane.calls.call import Call
from dataplane.errors import INVALID_PARAMS, METHOD_NOT_FOUND, Refused, RpcError
from dataplane.gateway import Gateway
from dataplane.methods.resources import find_resource
from dataplane.pipeline.admission import admit
from dataplane.pipeline.isolation import handle_for
from dataplane.pipeline.relay import relay
from dataplane.protocol.envelope import text_param
from dataplane.protocol.jsonrpc import Json, encode, read
from dataplane.routing.user_catalogs import load_personal

_NO_COMPLETIONS = encode({"completion": {"values": []}})


class _Completion(msgspec.Struct):
    values: list[str] = []


async def list_prompts(gateway: Gateway, call: Call) -> Json:
    await load_personal(call.view)
    return call.fit(encode({"prompts": call.view.prompts()}))


async def _prompt(call: Call, name: str) -> tuple[Mount, str]:
    await load_personal(call.view)
    found = call.view.prompt(name)
    if found is None:
        call.outcome = "unknown"
        raise RpcError(INVALID_PARAMS, f"Unknown prompt: {name}")
    return found


async def get_prompt(gateway: Gateway, call: Call) -> Json:
    call.name = text_param(call.params, "name")
    mount, name = await _prompt(call, call.name)
    # Decoded once and sent as decoded, so a repeated key cannot mean one thing here and another there.
    arguments = call.arguments = read(call.params.get("arguments"), dict[str, Any] | None, "arguments") or {}
    call.name = f"prompt:{mount.name}__{name}"
    admit(call, mount, lambda rights: rights.decide_prompt(mount.name, name, arguments))
    params = call.params | {"name": name, "arguments": arguments}
    return await relay(call, mount, await handle_for(gateway, call, mount.upstream), params)


async def complete(gateway: Gateway, call: Call) -> Json:
    """Values are offered only where a policy would allow the request with the arguments so far."""
    reference = read(call.params.get("ref"), dict[str, Any], "ref")
    context = read(call.params.get("context"), dict[str, Any] | None, "context") or {}
    given = read(context.get("arguments"), dict[str, Any] | None, "context") or {}
    kind = reference.get("type")
    try:
        if kind == "ref/prompt":
            key, (mount, own) = "name", await _prompt(call, text_param(reference, "name"))
            call.name = f"prompt:{mount.name}__{own}"
            admit(call, mount, lambda rights: rights.decide_prompt(mount.name, own, given))
        elif kind == "ref/resource":
            key, (mount, own) = "uri", find_resource(call, text_param(reference, "uri"))
        else:
            raise RpcError(INVALID_PARAMS, "The ref's type must be ref/prompt or ref/resource")
    except Refused:
        return call.fit(_NO_COMPLETIONS)
    # Written anew, since some servers would take a `Name` beside it for the name.
    params = (
        call.params
        | {"ref": {"type": kind, key: own}}
        | ({"context": {"arguments": given}} if context else {})
    )
    # 2024-11-05 has completion without a capability for it, so the backend is asked in any case.
    try:
        result = await relay(call, mount, await handle_for(gateway, call, mount.upstream), params)
    except RpcError as error:
        if error.code != METHOD_NOT_FOUND:
            raise
        return call.fit(_NO_COMPLETIONS)
    return _without_hidden(call, mount, own, result) if key == "uri" else result


def _without_hidden(call: Call, mount: Mount, template: str, result: Json) -> Json:
    """The values that complete a template name resources, as a list does."""
    name = read(call.params.get("argument"), dict[str, Any], "argument").get("name")
    variable = re.compile(rf"\{{[+#]?{re.escape(str(name))}\*?\}}|\{{(/){re.escape(str(name))}\*?\}}")
    whole = read(result, dict[str, Any], "result from the backend")
    offered = read(whole.get("completion", {}), _Completion, "result from the backend").values

    def is_visible(value: str) -> bool:
        uri = variable.sub(lambda found: (found[1] or "") + value, template)
        return call.view.rights.sees_resource(mount.name, uri)

    values = list(filter(is_visible, offered))
    return result if values == offered else encode(whole | {"completion": {"values": values}})
