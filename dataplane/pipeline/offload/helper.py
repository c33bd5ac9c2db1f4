"""The program of a helper process. It reads pickled jobs and writes their outcomes, until its input ends."""

import contextlib
import gc
import os
import pickle
import resource
import signal
import sys

from dataplane.errors import BackendError, Refused, RpcError

# Protects the host. Parsed, the largest reply takes about 1 GiB.
MAX_MEMORY_BYTES = 1536 << 20
NICENESS = 5


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.nice(NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A lower limit may be in force, and some systems have none.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    # Parsed JSON has no cycles, and collections would double the time of making it.
    gc.disable()
    with contextlib.suppress(EOFError, MemoryError, BrokenPipeError):
        while True:
            _do_job()
            gc.collect()
            # What is left is mostly modules, and going through those would take longer than the next job.
            gc.freeze()


def _do_job() -> None:
    seconds, work, arguments = pickle.load(sys.stdin.buffer)
    # The timer counts CPU time, and its signal ends the process even within native code.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        outcome = work(*arguments)
    except Refused as refusal:
        outcome = Refused(str(refusal))
    except (RpcError, BackendError) as error:
        outcome = error
    signal.setitimer(signal.ITIMER_PROF, 0)
    pickle.dump(outcome, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
