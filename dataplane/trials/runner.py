"""Runs the calls that admins try, on the same path as any other: policy, limits, meters and audit.

The stream that brings them also brings the control plane's requests about one user.
"""

import asyncio
import contextlib
import time
from typing import Any

import grpc
import msgspec
from msgspec import Raw

from dataplane.background import spawn
from dataplane.calls.call import Call
from dataplane.calls.channel import Channel
from dataplane.calls.record import Record
from dataplane.credentials.connect.own_accounts import OwnAccounts
from dataplane.errors import BACKEND_FAILED, BACKEND_FAULTS, RpcError
from dataplane.http.asgi import Request
from dataplane.methods.dispatch import Dispatcher
from dataplane.protocol.exchange import ClientProfile
from dataplane.protocol.jsonrpc import encode
from dataplane.protocol.revisions import LATEST_LEGACY
from dataplane.questions.legacy import LegacyQuestions
from dataplane.routing.config import Config
from dataplane.routing.state import ServingState
from dataplane.routing.view import Endpoint, View
from dataplane.sessions.directory import Directory
from dataplane.trials.user_requests import reply_to
from toolway.cluster.limits import MAX_TRIAL_BYTES, TRIAL_SECONDS
from toolway.cluster.subscriber import Subscriber
from toolway.errors import UserError
from toolway.identity import ANONYMOUS, Unauthenticated
from toolway.identity.verified import caller_in
from toolway.policy import caller_named
from toolway.v1.trial_pb2 import Trial, TrialResult
from toolway.v1.trial_pb2_grpc import TrialsStub
from toolway.version import VERSION

_Stream = grpc.aio.StreamStreamCall[TrialResult, Trial]

# How soon a broken stream is opened again.
RETRY_SECONDS = 0.2
# How much a trial shows of a result that is too large for it.
START_BYTES = 64 * 1024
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


class Trials:
    """Takes trials from the control plane, on a stream that it keeps open."""

    def __init__(
        self,
        subscriber: Subscriber,
        state: ServingState,
        directory: Directory,
        dispatcher: Dispatcher,
        questions: LegacyQuestions,
        accounts: OwnAccounts,
    ) -> None:
        self._subscriber, self._state, self._directory = subscriber, state, directory
        self._dispatch, self._questions, self._accounts = dispatcher.dispatch, questions, accounts

    async def run(self) -> None:
        subscriber = self._subscriber
        # It outlasts a stream, since any control plane can pass a result on.
        outbox: asyncio.Queue[TrialResult] = asyncio.Queue()
        while True:
            if subscriber.connected:
                stream = TrialsStub(subscriber.channel).Take(metadata=subscriber.metadata)
                sides = [
                    spawn(subscriber.link_ended()),
                    spawn(_write(stream, subscriber.member.id, outbox)),
                    spawn(self._read(stream, outbox)),
                ]
                try:
                    await asyncio.wait(sides, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    stream.cancel()
                    for side in sides:
                        side.cancel()
            await asyncio.sleep(RETRY_SECONDS)

    async def _read(self, stream: _Stream, outbox: asyncio.Queue[TrialResult]) -> None:
        async def answer(trial: Trial) -> None:
            outbox.put_nowait(TrialResult(id=trial.id))
            result = TrialResult(id=trial.id, worker=trial.worker)
            try:
                await (self._reply if trial.HasField("request") else self._run)(trial, result)
            except (UserError, Unauthenticated, *BACKEND_FAULTS) as refusal:
                result.outcome, result.error = "refused", str(refusal)
            outbox.put_nowait(result)

        with contextlib.suppress(*_BROKEN):
            async for trial in stream:
                spawn(answer(trial))

    async def _reply(self, trial: Trial, result: TrialResult) -> None:
        reply = await reply_to(trial.request, caller_in(trial.caller), self._config(), self._accounts)
        if reply.ByteSize() > MAX_TRIAL_BYTES:
            raise UserError(f"The user's tools take more than {MAX_TRIAL_BYTES:,} bytes.")
        result.outcome = "ok"
        result.reply.CopyFrom(reply)

    async def _run(self, trial: Trial, result: TrialResult) -> None:
        asked = trial.call
        arguments = asked.arguments.strip().encode() or b"{}"
        try:
            msgspec.json.decode(arguments, type=dict[str, Raw])
        except (msgspec.DecodeError, RecursionError) as error:
            raise UserError(f"The arguments are not a JSON object: {error}.") from None
        view = await self._view(trial)
        result.subject = view.caller.subject
        # In a session of its own, a trial leaves the caller's real sessions and their backend state alone.
        session, _ = self._directory.open(view, _CLIENT, connection=True)
        params = {"name": Raw(encode(asked.tool)), "arguments": Raw(arguments)}
        kept, record = _Kept(), Record(view.caller, trial=True)
        request, channel = Request("POST", "/mcp", b"", {}), Channel(1, kept, modern=False)
        call = Call("tools/call", params, request, view, _CLIENT, self._questions, channel, record, session)
        timer = asyncio.get_running_loop().call_later(TRIAL_SECONDS, call.stop, _TOO_SLOW)
        try:
            await self._dispatch(call)
        finally:
            timer.cancel()
            spawn(self._directory.table.close(session, recorded=False))
        result.outcome, result.policy = record.outcome, record.policy
        result.ms = (time.perf_counter() - record.started) * 1000
        reply = msgspec.json.decode(kept.reply, type=_Reply)
        if len(kept.reply) > MAX_TRIAL_BYTES:
            result.error = f"The reply has {len(kept.reply):,} bytes, and a trial shows {MAX_TRIAL_BYTES:,}."
            result.result_start = bytes(reply.result)[:START_BYTES].decode(errors="ignore")
        else:
            result.result = bytes(reply.result).decode(errors="replace")
            result.error = reply.error.get("message", "")

    def _config(self) -> Config:
        if self._state.config is None or self._state.draining:
            raise UserError("The worker is starting or shutting down. Nothing ran; try again.")
        return self._state.config

    async def _view(self, trial: Trial) -> View:
        config, asked = self._config(), trial.call
        if trial.HasField("caller"):
            return View(config, caller_in(trial.caller), Endpoint())
        if asked.key:
            return View(config, await config.authenticator.authenticate(asked.key.strip()), Endpoint())
        caller = caller_named(config.snapshot, asked.subject)
        if caller.expires <= time.time():
            raise UserError(f"The keys of {caller.subject} have expired.")
        mount = config.mounts.get(asked.tool.partition("__")[0])
        if mount and mount.upstream.credentials.per_user and caller is not ANONYMOUS:
            raise UserError(
                f"{mount.name} is called under each user's own account, so it takes the user's key."
            )
        return View(config, caller, Endpoint())


async def _write(stream: _Stream, worker: str, outbox: asyncio.Queue[TrialResult]) -> None:
    with contextlib.suppress(*_BROKEN):
        await stream.write(TrialResult(worker=worker))
        while True:
            await stream.write(await outbox.get())
