"""Prompts, and the completion of their arguments and of resource templates."""

import re
from typing import Any

import msgspec

from dataplane.call import Call
from dataplane.errors import INVALID_PARAMS, METHOD_NOT_FOUND, Refused, RpcError
from dataplane.gateway import Gateway
from dataplane.methods.admission import admit
from dataplane.methods.links import link_for
from dataplane.methods.relay import relay
from dataplane.methods.resources import find_resource
from dataplane.mount import Mount
from dataplane.personal import load_personal
from dataplane.protocol.envelope import refuse_respellings, text_param
from dataplane.protocol.jsonrpc import Json, encode, read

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
    return await relay(call, mount, await link_for(gateway, call, mount.upstream), params)


async def complete(gateway: Gateway, call: Call) -> Json:
    """Values are offered only where a policy would allow the request with the arguments so far."""
    reference = read(call.params.get("ref"), dict[str, Any], "ref")
    refuse_respellings(reference)
    context = read(call.params.get("context"), dict[str, Any] | None, "context") or {}
    refuse_respellings(context)
    try:
        if reference.get("type") == "ref/prompt":
            mount, name = await _prompt(call, text_param(reference, "name"))
            given = read(context.get("arguments"), dict[str, Any] | None, "context") or {}
            call.name, reference["name"] = f"prompt:{mount.name}__{name}", name
            admit(call, mount, lambda rights: rights.decide_prompt(mount.name, name, given))
        elif reference.get("type") == "ref/resource":
            mount, reference["uri"] = find_resource(call, text_param(reference, "uri"))
        else:
            raise RpcError(INVALID_PARAMS, "The ref's type must be ref/prompt or ref/resource")
    except Refused:
        return call.fit(_NO_COMPLETIONS)
    params = call.params | {"ref": reference} | ({"context": context} if context else {})
    # 2024-11-05 has completion without a capability for it, so the backend is asked in any case.
    try:
        return await relay(call, mount, await link_for(gateway, call, mount.upstream), params)
    except RpcError as error:
        if error.code != METHOD_NOT_FOUND:
            raise
        return call.fit(_NO_COMPLETIONS)
