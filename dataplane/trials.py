"""Runs the calls that admins try, on the same path as any other: policy, limits, meters and audit."""

import asyncio
import contextlib
import time
from typing import Any

import grpc
import msgspec
from msgspec import Raw

from dataplane.background import spawn
from dataplane.calls.call import Call
from dataplane.errors import BACKEND_FAILED, Overloaded, RpcError
from dataplane.gateway import Gateway
from dataplane.http.asgi import Request
from dataplane.methods.dispatch import dispatch
from dataplane.protocol.envelope import Envelope
from dataplane.protocol.exchange import ClientProfile
from dataplane.protocol.jsonrpc import encode
from dataplane.protocol.revisions import LATEST_LEGACY
from dataplane.routing.view import Endpoint, View
from toolway.cluster.limits import MAX_TRIAL_BYTES, TRIAL_SECONDS
from toolway.errors import UserError
from toolway.identity import ANONYMOUS, Unauthenticated
from toolway.policy import caller_named
from toolway.v1.trial_pb2 import Trial, TrialResult, TryCallRequest
from toolway.v1.trial_pb2_grpc import TrialsStub
from toolway.version import VERSION

_Stream = grpc.aio.StreamStreamCall[TrialResult, Trial]

# How soon a broken stream is opened again.
RETRY_SECONDS = 0.2
# It declares no capability, so no backend asks it a question.
_CLIENT = ClientProfile(LATEST_LEGACY, {}, {"name": "toolway console", "version": VERSION})
_TOO_SLOW = RpcError(BACKEND_FAILED, f"A trial is cancelled after {TRIAL_SECONDS} s. The call may have run.")
_BROKEN = (grpc.aio.AioRpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


class _Reply(msgspec.Struct):
    result: Raw = Raw()
    error: dict[str, Any] = {}


class _Kept:
    """An outlet that keeps the reply alone."""

    reply = b"{}"

    async def emit(self, message: bytes) -> bool:
        return False

    async def finish(self, reply: bytes | None, status: int = 200) -> None:
        self.reply = reply or self.reply


async def take_trials(gateway: Gateway) -> None:
    subscriber = gateway.subscriber
    # It outlasts a stream, since any control plane can pass a result on.
    outbox: asyncio.Queue[TrialResult] = asyncio.Queue()
    while True:
        if subscriber.connected:
            stream = TrialsStub(subscriber.channel).Take(metadata=subscriber.metadata)
            sides = [
                spawn(subscriber.link_ended()),
                spawn(_write(stream, subscriber.member.id, outbox)),
                spawn(_read(stream, gateway, outbox)),
            ]
            try:
                await asyncio.wait(sides, return_when=asyncio.FIRST_COMPLETED)
            finally:
                stream.cancel()
                for side in sides:
                    side.cancel()
        await asyncio.sleep(RETRY_SECONDS)


async def _write(stream: _Stream, worker: str, outbox: asyncio.Queue[TrialResult]) -> None:
    with contextlib.suppress(*_BROKEN):
        await stream.write(TrialResult(worker=worker))
        while True:
            await stream.write(await outbox.get())


async def _read(stream: _Stream, gateway: Gateway, outbox: asyncio.Queue[TrialResult]) -> None:
    async def answer(trial: Trial) -> None:
        outbox.put_nowait(TrialResult(id=trial.id))
        result = TrialResult(id=trial.id, worker=trial.worker)
        try:
            await _run(gateway, trial.call, result)
        except (UserError, Unauthenticated, Overloaded) as refusal:
            result.outcome, result.error = "refused", str(refusal)
        outbox.put_nowait(result)

    with contextlib.suppress(*_BROKEN):
        async for trial in stream:
            spawn(answer(trial))


async def _run(gateway: Gateway, asked: TryCallRequest, result: TrialResult) -> None:
    arguments = asked.arguments.strip().encode() or b"{}"
    try:
        msgspec.json.decode(arguments, type=dict[str, Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"The arguments are not a JSON object: {error}.") from None
    view = await _view(gateway, asked)
    result.subject = view.caller.subject
    # In a session of its own, a trial leaves the caller's real sessions and their backend state alone.
    session, _ = gateway.directory.open(view, _CLIENT, connection=True)
    envelope = Envelope({"name": Raw(encode(asked.tool)), "arguments": Raw(arguments)})
    request, kept = Request("POST", "/mcp", b"", {}), _Kept()
    call = Call(1, "tools/call", envelope, request, kept, view, _CLIENT, gateway.questions, session, None)
    call.trial = True
    timer = asyncio.get_running_loop().call_later(TRIAL_SECONDS, call.stop, _TOO_SLOW)
    started = time.perf_counter()
    try:
        await dispatch(gateway, call)
    finally:
        timer.cancel()
        spawn(gateway.table.close(session, recorded=False))
    result.outcome, result.policy = call.outcome, call.policy
    result.ms = (time.perf_counter() - started) * 1000
    reply = msgspec.json.decode(kept.reply, type=_Reply)
    if len(kept.reply) > MAX_TRIAL_BYTES:
        result.error = f"The reply has {len(kept.reply):,} bytes, and a trial shows {MAX_TRIAL_BYTES:,}."
    else:
        result.result = bytes(reply.result).decode(errors="replace")
        result.error = reply.error.get("message", "")


async def _view(gateway: Gateway, asked: TryCallRequest) -> View:
    config = gateway.config
    if config is None or gateway.draining:
        raise UserError("The worker is starting or shutting down. Nothing ran; try again.")
    if asked.key:
        return View(config, await config.authenticator.authenticate(asked.key.strip()), Endpoint())
    caller = caller_named(config.snapshot, asked.subject)
    if caller.expires <= time.time():
        raise UserError(f"The keys of {caller.subject} have expired.")
    mount = config.mounts.get(asked.tool.partition("__")[0])
    if mount and mount.upstream.credentials.per_user and caller is not ANONYMOUS:
        raise UserError(f"{mount.name} is called under each user's own account, so it takes the user's key.")
    return View(config, caller, Endpoint())
