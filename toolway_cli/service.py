"""Runs one service in this process. As a module, it is the child that a supervisor starts."""

import asyncio
import contextlib
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Coroutine
from typing import Any

from toolway.errors import UserError, first_error
from toolway.options import ControlOptions, RetrievalOptions, ServiceOptions, WorkerOptions
from toolway.telemetry.exporting import start_exporting
from toolway.telemetry.logs import set_up_logging as set_up_logging

# How long a child whose supervisor was killed may take to end by itself.
ORPHAN_SECONDS = 3
# Tells the supervisor that the set-up is at fault, so that a restart cannot help. From sysexits.h.
BAD_SETUP = 78


def run(options: ServiceOptions) -> None:
    """Serve until SIGTERM or SIGINT. Only the chosen service is imported."""
    import uvloop

    start_exporting(type(options).__name__.removesuffix("Options").lower(), options.metrics_listen)
    match options:
        case WorkerOptions():
            if options.listen_fd is not None:
                os.set_inheritable(options.listen_fd, False)
            from dataplane import worker

            uvloop.run(_until_drained(worker.serve(options)))
        case ControlOptions():
            from controlplane import server as control

            uvloop.run(until_signalled(control.serve(options)))
        case RetrievalOptions():
            from retrieval_svc import server as retrieval

            uvloop.run(until_signalled(retrieval.serve(options)))


async def until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """Each signal cancels the work once more, so a second one cuts its clean-up short."""
    task = asyncio.create_task(work)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def _until_drained(serving: Coroutine[Any, Any, None]) -> None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, signal.raise_signal, signal.SIGTERM)
    await serving


def _end_with_supervisor() -> None:
    """The supervisor holds the other end of standard input, which closes however it dies."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(ORPHAN_SECONDS)
    os.killpg(0, signal.SIGKILL)


def _child() -> None:
    # Options hold tokens, so they come by pipe and not on the command line.
    options, log_level = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    set_up_logging(sys.argv[1], log_level)
    try:
        run(options)
    except* UserError as errors:
        print(f"{sys.argv[1]}: {first_error(errors)}", file=sys.stderr)
        sys.exit(BAD_SETUP)


if __name__ == "__main__":
    _child()
