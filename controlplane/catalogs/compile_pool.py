"""Runs the compiler where it cannot delay a push: in child processes of low priority.

They last only while there is work, so the memory of a large document goes back to the system. This module is
also the child's program, which reads pickled jobs and writes pickled results, each after its length.
"""

import os
import pickle
import signal
import sys

import anyio
import anyio.abc
import zstandard
from anyio.streams.buffered import BufferedByteReceiveStream

from controlplane.catalogs.build import Built, Job, build
from toolway.errors import UserError

# A source up to this size compiles in a thread, in less time than a process takes to start.
THREAD_BYTES = 256 * 1024
# Each holds a whole parsed document in memory.
MAX_PROCESSES = 4
# Ends a document that keeps the compiler busy without end. The largest public ones take under a minute.
COMPILE_SECONDS = 900
NICENESS = 5
LENGTH_BYTES = 8


class CompilePool:
    def __init__(self) -> None:
        self._thread = anyio.CapacityLimiter(1)
        self._turns = anyio.Semaphore(min(os.cpu_count() or 1, MAX_PROCESSES))
        self._idle: list[anyio.abc.Process] = []
        self._jobs = 0

    async def build(self, job: Job) -> Built:
        # A listing is compressed as a stream, so no header gives its size.
        if len(zstandard.ZstdDecompressor().stream_reader(job.source).read(THREAD_BYTES + 1)) <= THREAD_BYTES:
            return await anyio.to_thread.run_sync(build, job, limiter=self._thread, abandon_on_cancel=True)
        self._jobs += 1
        try:
            async with self._turns:
                result = await self._ask(self._idle.pop() if self._idle else await _start(), job)
        finally:
            self._jobs -= 1
            while len(self._idle) > self._jobs:
                await _end(self._idle.pop())
        if isinstance(result, str):
            raise UserError(result)
        return result

    async def _ask(self, process: anyio.abc.Process, job: Job) -> Built | str:
        assert process.stdin and process.stdout
        try:
            with anyio.fail_after(COMPILE_SECONDS):
                await process.stdin.send(_framed(job))
                replies = BufferedByteReceiveStream(process.stdout)
                length = int.from_bytes(await replies.receive_exactly(LENGTH_BYTES))
                result: Built | str = pickle.loads(await replies.receive_exactly(length))
        except BaseException as error:
            await _end(process)
            if isinstance(error, TimeoutError):
                return f"it did not compile within {COMPILE_SECONDS} s."
            if isinstance(error, anyio.IncompleteRead | anyio.BrokenResourceError):
                return "the compiler died. Its error is in the log, or else it ran out of memory."
            raise
        self._idle.append(process)
        return result


async def _start() -> anyio.abc.Process:
    # A document is untrusted, and the compiler needs none of the control plane's secrets.
    env = {name: value for name, value in os.environ.items() if not name.startswith("TOOLWAY_")}
    return await anyio.open_process([sys.executable, "-P", "-m", __name__], stderr=None, env=env)


async def _end(process: anyio.abc.Process) -> None:
    with anyio.CancelScope(shield=True):
        if process.returncode is None:
            process.kill()
        await process.aclose()


def _framed(value: object) -> bytes:
    data = pickle.dumps(value)
    return len(data).to_bytes(LENGTH_BYTES) + data


def _serve() -> None:
    # Ctrl-C ends it without a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if hasattr(os, "nice"):
        os.nice(NICENESS)
    while length := int.from_bytes(sys.stdin.buffer.read(LENGTH_BYTES)):
        result: Built | str
        try:
            result = build(pickle.loads(sys.stdin.buffer.read(length)))
        except UserError as error:
            result = str(error)
        sys.stdout.buffer.write(_framed(result))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
