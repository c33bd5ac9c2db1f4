"""Passes a request for a prompt or a resource through its guards, on the way to its backend and back."""

from dataplane.backends.mount import Mount
from dataplane.calls.call import Call
from dataplane.guards.inspection import Inspection
from dataplane.guards.rule import DEFINITIONS
from dataplane.pipeline import relay
from dataplane.pipeline.isolation import Isolation
from dataplane.protocol.exchange import Params
from dataplane.protocol.results import Result
from toolway.policy.patterns import RESOURCE

# These params say what is asked for, so a guard cannot mask them without changing the request.
_ADDRESSING = ("uri", "argument", "context")


async def forward(isolation: Isolation, call: Call, mount: Mount, params: Params) -> Result:
    if (inspection := inspection_of(call, mount)) is None:
        return await relay.forward(isolation, call, mount, params)
    await inspection.unchanged({key: params[key] for key in _ADDRESSING if key in params})
    params = await inspection.answers(params)
    result = await inspection.outcome(relay.forward(isolation, call, mount, params))
    # A list of resources is both what a backend holds and how it describes itself.
    return result if call.record.target else await inspection.result(result, DEFINITIONS)


def inspection_of(call: Call, mount: Mount) -> Inspection | None:
    """A request without a target asks for a list."""
    record, view = call.record, call.view
    if record.target is None:
        return view.inspection_at(mount.name, RESOURCE)
    if record.inspection is None and view.config.guards:
        record.inspection = view.guards.on(record.target).inspection(view.caller, record.name)
    return record.inspection
