"""The step that every tool call, prompt and resource passes before it reaches a backend."""

from collections.abc import Callable

from dataplane.backends.mount import Mount
from dataplane.calls.call import Call
from dataplane.errors import Refused
from toolway.catalog.mirrors import Mirror
from toolway.policy import Decision, Rights

_MIRROR = b"mcp-param-"


class LacksScope(Refused):
    """The caller's token would do with these scopes. Over HTTP that is a challenge to sign in again."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision.reason)
        self.scopes = decision.scopes


def admit(call: Call, mount: Mount, permit: Callable[[Rights], Decision]) -> None:
    """Raises `Refused` unless `permit` allows. It is asked again if the config changes during the call."""
    decision = permit(call.view.rights)
    call.policy = decision.policy or ""
    if not decision.allowed:
        call.outcome = "denied"
        raise LacksScope(decision) if decision.scopes else Refused(decision.reason)
    call.permit, call.mount = permit, mount
    aim(call, mount)


def aim(call: Call, mount: Mount) -> None:
    """Pass on the caller's headers that the backend's config names, and no others."""
    if call.trace:
        call.headers = {**call.headers, **call.trace.to_backend(call, mount.name)}
    for name, key in mount.upstream.forwarded_headers:
        if (value := call.request.headers.get(key)) is not None:
            call.headers = {**call.headers, name: value.decode("latin-1")}


def pass_unknown_mirrors(call: Call, known: list[Mirror]) -> None:
    """`Mcp-Param-*` headers that the tool's schema does not explain go on to the backend as they are."""
    for key, value in call.request.headers.items():
        if key.startswith(_MIRROR) and value.isascii():
            name = key.decode("latin-1")
            if not any(mirror.header.lower() == name for mirror in known):
                call.headers = {**call.headers, name: value.decode()}
