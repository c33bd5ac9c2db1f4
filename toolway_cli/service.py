"""Runs one service in this process. As a module, it is the child that a supervisor starts."""

import asyncio
import contextlib
import logging
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Coroutine, Iterable
from typing import Any

from toolway.errors import UserError, first_error
from toolway.options import ControlOptions, RetrievalOptions, ServiceOptions, WorkerOptions
from toolway.telemetry.exporting import start_exporting
from toolway.telemetry.logs import set_up_logging as set_up_logging

log = logging.getLogger(__name__)

# How long a child whose supervisor was killed may take to end by itself.
ORPHAN_SECONDS = 3
# Tells the supervisor that the set-up is at fault, so that a restart cannot help. From sysexits.h.
BAD_SETUP = 78


def run(options: ServiceOptions, *, is_child: bool = False) -> None:
    """Serve until SIGTERM or SIGINT. Only the chosen service is imported."""
    import uvloop

    start_exporting(type(options).__name__.removesuffix("Options").lower(), options.metrics_listen)
    until = _until_workers_have_drained if is_child else until_signalled
    match options:
        case WorkerOptions():
            if options.listen_fd is not None:
                os.set_inheritable(options.listen_fd, False)
            from dataplane import worker

            uvloop.run(_until_drained(worker.serve(options)))
        case ControlOptions():
            from controlplane import server as control

            uvloop.run(until(control.serve(options)))
        case RetrievalOptions():
            from retrieval_svc import server as retrieval

            uvloop.run(until(retrieval.serve(options)))


def stop_signal(options: ServiceOptions) -> signal.Signals:
    """What a supervisor sends to end this child."""
    return signal.SIGTERM if isinstance(options, WorkerOptions) else signal.SIGUSR1


async def until_signalled(
    work: Coroutine[Any, Any, None], signals: Iterable[int] = (signal.SIGTERM, signal.SIGINT)
) -> None:
    """Each signal cancels the work once more, so a second one cuts its clean-up short."""
    task = asyncio.create_task(work)
    for number in signals:
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task


async def _until_workers_have_drained(serving: Coroutine[Any, Any, None]) -> None:
    """systemd sends SIGTERM to every process at once, but draining workers need the other services."""
    note = "This service stops with `toolway up`, after its workers"
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, log.info, note)
    await until_signalled(serving, (signal.SIGUSR1, signal.SIGINT))


async def _until_drained(serving: Coroutine[Any, Any, None]) -> None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, signal.raise_signal, signal.SIGTERM)
    await serving


def _end_with_supervisor(options: ServiceOptions) -> None:
    """The supervisor holds the other end of standard input, which closes however it dies."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), stop_signal(options))
    time.sleep(ORPHAN_SECONDS)
    os.killpg(0, signal.SIGKILL)


def _child() -> None:
    # Options hold tokens, so they come by pipe and not on the command line.
    options, log_level = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_supervisor, args=(options,), daemon=True).start()
    set_up_logging(sys.argv[1], log_level)
    try:
        run(options, is_child=True)
    except* UserError as errors:
        print(f"{sys.argv[1]}: {first_error(errors)}", file=sys.stderr)
        sys.exit(BAD_SETUP)


if __name__ == "__main__":
    _child()
