"""A caller as a control plane names it to a worker, without the token."""

import msgspec

from toolway.identity.caller import Caller
from toolway.v1.trial_pb2 import VerifiedCaller


def as_message(caller: Caller) -> VerifiedCaller:
    return VerifiedCaller(
        subject=caller.subject,
        groups=caller.groups,
        scopes=caller.scopes,
        claims=msgspec.json.encode(caller.claims),
        expires=caller.expires,
        groups_fault=caller.groups_fault,
        sign_in=caller.sign_in,
    )


def caller_in(message: VerifiedCaller) -> Caller:
    return Caller(
        message.subject,
        tuple(message.groups),
        tuple(message.scopes),
        msgspec.json.decode(message.claims or b"{}"),
        expires=message.expires,
        groups_fault=message.groups_fault,
        sign_in=message.sign_in,
    )
