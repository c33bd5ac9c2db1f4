"""The stdio transport: a child process, run by `reaper.py`, that takes and gives one message a line."""

import asyncio
import contextlib
import logging
import marshal
import os
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any, cast

from dataplane.backends.mcp.connections.base import Connection, ConnectionOwner
from dataplane.backends.mcp.connections.framing import IndentedMessages, Lines
from dataplane.backends.mcp.connections.negotiation import Route
from dataplane.backends.mcp.connections.pending import PendingRequest
from dataplane.backends.mcp.connections.reaper import CANNOT_START
from dataplane.backends.transport.errors import SessionGone, TooLarge, Unreachable
from dataplane.backends.transport.http import MAX_REPLY_BYTES
from dataplane.background import spawn
from dataplane.credentials.redaction import Redactor, secrets_in_environment
from dataplane.errors import BackendError, RpcError
from dataplane.protocol.jsonrpc import Message, one_line
from toolway.identity import Caller
from toolway.v1.backend_pb2 import Backend
from toolway.v1.status_pb2 import ERROR_KIND_CANNOT_START, ERROR_KIND_EXITED

log = logging.getLogger(__name__)

# All that a child inherits. The worker's own environment holds the cluster's tokens.
BASE_ENVIRONMENT = (
    *("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER"),
    # Paths of public certificates. Where a network has its own authority, npx and uvx hang without them.
    *("CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "SSL_CERT_DIR", "SSL_CERT_FILE"),
)
# Protects the log from a child's longest lines.
MAX_LOG_LINE_BYTES = 8192
# Protects memory from a child that has stopped reading while calls keep timing out.
MAX_UNSENT_BYTES = 2 * MAX_REPLY_BYTES
# How much of a failed start's output goes into the backend's status, which every report carries.
START_LINES, START_LINE_CHARACTERS = 4, 300

_REAPER = str(Path(__file__).with_name("reaper.py"))
# Counts the unfinished line towards a share of memory, and gives the wait for room if there is one.
_Count = Callable[[int], Coroutine[Any, Any, None] | None]


class _Pipe(asyncio.Protocol):
    def __init__(self, line: Callable[[bytes | None], None], limit: int, count: _Count | None = None) -> None:
        self._line, self._lines, self._count = line, Lines(limit), count
        self._waiting: asyncio.Task[None] | None = None
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.ReadTransport, transport)

    def data_received(self, data: bytes) -> None:
        for line in self._lines.feed(data):
            self._line(line)
        if self._count and (wait := self._count(self._lines.size)):
            self._transport.pause_reading()
            self._waiting = spawn(wait)
            self._waiting.add_done_callback(self._resume)

    def _resume(self, _: object) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        if self._waiting:
            self._waiting.cancel()
        self.data_received(b"\n")
        self.closed.set()


async def _last_word(reaper: asyncio.StreamReader) -> str:
    try:
        return (await reaper.read()).decode()
    except OSError:
        return ""


class StdioConnection(Connection):
    has_headers = False

    def __init__(
        self, owner: ConnectionOwner, route: Route, config: Backend, users_env: dict[str, str]
    ) -> None:
        """`users_env` holds the secret of the user whose process this is, if it takes one."""
        super().__init__(owner, route, "")
        self._config = config
        env = self._env = {name: secret.value for name, secret in config.env.items()} | users_env
        self.redact = Redactor.for_messages([*secrets_in_environment(env), *users_env.values()]).redact
        self._stdin: asyncio.WriteTransport | None = None
        self._indented = IndentedMessages()
        self._stop = asyncio.Event()
        self._started = asyncio.Event()
        self._failure: BackendError = SessionGone()
        # Its last lines while it has not answered. Later ones may hold a caller's data, and are only logged.
        self.start_output: deque[str] = deque(maxlen=START_LINES)
        # Ends when the whole process tree has.
        self.life = spawn(self._live())

    async def _live(self) -> None:
        try:
            started, ending = await self._run_child()
        except OSError as error:
            started, ending = False, f"cannot be started ({error.strerror})"
        kind = ERROR_KIND_EXITED if started else ERROR_KIND_CANNOT_START
        if not self.ended.is_set():
            log.warning("%s: the process %s", self._config.name, ending)
        self._failure = BackendError(f"The backend's process {ending}", sent=False, kind=kind)
        self.lose(BackendError(str(self._failure), sent=True, kind=kind))
        self._started.set()

    async def _run_child(self) -> tuple[bool, str]:
        """Gives whether the program was started at all, and how it ended."""
        loop, config = asyncio.get_running_loop(), self._config
        env = {name: os.environ[name] for name in BASE_ENVIRONMENT if name in os.environ}
        env |= self._env
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as opened:
            opened.enter_context(ours)
            # Not the loop's own way to start a process, which forks the worker, gRPC's threads and all.
            reaper = subprocess.Popen(
                [sys.executable, "-I", "-S", _REAPER, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=env,
                start_new_session=True,
            )
            theirs.close()
            report, lifeline = await asyncio.open_connection(sock=ours)
            opened.callback(lifeline.close)
            lifeline.write(marshal.dumps((list(config.command), env, config.cwd or None, sys.path)))
            output, errors = (
                _Pipe(
                    self._output,
                    MAX_REPLY_BYTES,
                    lambda size: self.count_unfinished(size + self._indented.size),
                ),
                _Pipe(self._log, MAX_LOG_LINE_BYTES),
            )
            opened.callback((await loop.connect_read_pipe(lambda: output, reaper.stdout))[0].close)
            opened.callback((await loop.connect_read_pipe(lambda: errors, reaper.stderr))[0].close)
            stdin, _ = await loop.connect_write_pipe(asyncio.Protocol, reaper.stdin)
            opened.callback(stdin.abort)
            self._stdin = stdin
            self._started.set()
            ending = spawn(_last_word(report))
            signs = [spawn(self._stop.wait()), spawn(output.closed.wait())]
            await asyncio.wait([ending, *signs], return_when=asyncio.FIRST_COMPLETED)
            for sign in signs:
                sign.cancel()
            stdin.abort()
            if not ending.done():
                lifeline.write_eof()
            said = await ending
            while reaper.poll() is None:
                await asyncio.sleep(0.01)
            # The last words of a child that failed are the ones that matter.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await output.closed.wait()
                    await errors.closed.wait()
        return reaper.returncode != CANNOT_START, said or "was killed"

    def _output(self, line: bytes | None) -> None:
        if line is None:
            self.fail_calls(TooLarge(MAX_REPLY_BYTES))
        else:
            for message in self._indented.feed(line):
                self._take(message)

    def _take(self, line: bytes) -> None:
        try:
            self.receive(self.redact(line))
        except RpcError:
            # Noise without a line break of its own runs into the next message.
            start = line.find(b'{"')
            self._log(line[:start] if start > 0 else line)
            if start > 0:
                self._take(line[start:])

    def _log(self, line: bytes | None) -> None:
        text = "(a very long line)" if line is None else line[:MAX_LOG_LINE_BYTES].decode(errors="replace")
        for secret in self._env.values():
            for part in secret.splitlines():
                # Shorter values are settings such as "1", whose removal would garble the line.
                if len(part) >= 8:
                    text = text.replace(part, "***")
        if text := self.redact(text.encode()).decode().rstrip():
            log.info("%s: %s", self._config.name, text)
            # Indented lines are the frames of a stack trace, which would push out its message.
            if not text[0].isspace():
                self.start_output.append(text[:START_LINE_CHARACTERS])

    async def greet(self, pinned: str, revision: str) -> None:
        await self._started.wait()
        await super().greet(pinned, revision)
        self.start_output = deque(maxlen=0)

    def _write(self, body: bytes) -> None:
        if self._stdin is None or self.ended.is_set():
            raise self._failure
        if self._stdin.get_write_buffer_size() > MAX_UNSENT_BYTES:
            raise Unreachable("The backend's process has stopped reading", sent=False)
        # If the child is on its way out, the call fails with the reason once that is known.
        if not self._stdin.is_closing():
            self._stdin.write(one_line(body) + b"\n")

    async def _exchange(self, call: PendingRequest, body: bytes, headers: Mapping[str, str]) -> Message:
        self._write(body)
        call.reply = asyncio.get_running_loop().create_future()
        return await call.reply

    async def send(self, body: bytes, caller: Caller | None) -> None:
        self._write(body)

    async def release(self, *, end_state: bool) -> None:
        self._stop.set()
        await asyncio.wait([self.life])
