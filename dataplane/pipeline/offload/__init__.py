"""Runs large work on a call's data in a helper process, so that it holds up no other call.

A thread would not do: the parser, the validator and the evaluator of conditions each hold the interpreter's
lock for a whole call, and cannot be stopped. A helper can, and its memory goes back to the system.

Helpers start when they are needed and end when they are idle. One caller uses one of them at a time.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Raw

from dataplane.errors import BackendError, Refused, RpcError
from dataplane.fairness.slots import Slots
from dataplane.protocol.jsonrpc import most_values

T = TypeVar("T")

# JSON up to this size, with up to this many values, takes about 20 ms at worst. It stays on the event loop.
MAX_INLINE_BYTES, MAX_INLINE_VALUES = 2 << 20, 8_000
# Protects the host's cores and memory.
MAX_HELPERS = 2
# A job may use this much CPU time, and this much more for each MiB of its input.
BASE_SECONDS, SECONDS_PER_MIB = 3.0, 2.0
IDLE_SECONDS = 30
# After a larger job a helper ends at once, since it may keep some of the memory that the job took.
MAX_REUSED_BYTES = 32 << 20


class TooMuchWork(Refused):
    """The job ran out of the time or memory that it may have."""


def is_large(json: bytes | Raw, size: int = MAX_INLINE_BYTES, values: int = MAX_INLINE_VALUES) -> bool:
    return len(json) > 2 * values and (len(json) > size or most_values(bytes(json)) > values)


class _Helper:
    def __init__(self) -> None:
        # Callers' data is untrusted, and the work needs none of the worker's tokens.
        env = {name: value for name, value in os.environ.items() if not name.startswith("TOOLWAY_")}
        command = [sys.executable, "-P", "-m", "dataplane.pipeline.offload.helper"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)

    def exchange(self, job: object) -> Any:
        """Blocks, so it runs in a thread."""
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump(job, self.process.stdin, pickle.HIGHEST_PROTOCOL)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            self.end()
            lacked = "time" if self.process.returncode == -signal.SIGPROF else "memory"
            raise TooMuchWork(f"it takes too much {lacked}") from None

    def end(self) -> None:
        """Blocks until the process is gone."""
        self.process.kill()
        with contextlib.suppress(OSError), self.process:
            pass


_turns = Slots(held_per_free=1)
_turns.resize(MAX_HELPERS)
_idle: dict[_Helper, asyncio.TimerHandle] = {}


async def run(subject: str, work: Callable[..., T], *arguments: Any, size: int) -> T:
    """`work(*arguments)` for a caller. Both are pickled. `size` is that of the input, in bytes.

    Raises what the work does if that is `Refused`, `RpcError` or `BackendError`, and
    `TooMuchWork` past its bounds.
    """
    if not _turns.take(subject):
        turn = _turns.join(subject)
        try:
            await turn
        except BaseException:
            _turns.leave(subject, turn)
            raise
    try:
        job = BASE_SECONDS + SECONDS_PER_MIB * size / 2**20, work, arguments
        outcome: T | Refused | RpcError | BackendError = await _ask(job, may_reuse=size <= MAX_REUSED_BYTES)
    finally:
        _turns.release(subject)
    if isinstance(outcome, Refused | RpcError | BackendError):
        raise outcome
    return outcome


async def _ask(job: object, *, may_reuse: bool) -> Any:
    helper = _idle_helper() or _Helper()
    try:
        outcome = await asyncio.to_thread(helper.exchange, job)
    except BaseException:
        helper.process.kill()
        _retire(helper)
        raise
    _idle[helper] = asyncio.get_running_loop().call_later(IDLE_SECONDS if may_reuse else 0, _retire, helper)
    return outcome


def _idle_helper() -> _Helper | None:
    while _idle:
        helper, timer = _idle.popitem()
        timer.cancel()
        if helper.process.poll() is None:
            return helper
        _retire(helper)
    return None


def _retire(helper: _Helper) -> None:
    _idle.pop(helper, None)
    asyncio.get_running_loop().run_in_executor(None, helper.end)
