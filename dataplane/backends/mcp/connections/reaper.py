"""Runs a stdio server for a worker, and ends the server's whole process tree afterwards.

This is a program of its own, because a worker that is killed cannot clean up. Its one argument is
a socket from the worker, which says what to run. When that socket closes, for whatever reason, or
when the server exits, every descendant is ended. The server's pipes go straight to the worker.
"""

import contextlib
import ctypes
import marshal
import os
import select
import signal
import subprocess
import sys
import time

# How long the server has to exit after its input closes, and then again after SIGTERM.
GRACE_SECONDS = 1.0
# This program's exit status if the server cannot be started, as a shell's is.
CANNOT_START = 127
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _reap(server: subprocess.Popen[bytes]) -> bool:
    """Collect the children that have exited, adopted ones too, and tell whether any is left."""
    try:
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            if exited[0] == server.pid:
                server.returncode = os.waitstatus_to_exitcode(exited[1])
    except ChildProcessError:
        return False
    return True


def _signal_all(server: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(server.pid, number)
    if _reap(server):
        import psutil

        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


def _end_tree(server: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(GRACE_SECONDS)
    _signal_all(server, signal.SIGTERM)
    until = time.monotonic() + GRACE_SECONDS
    while _reap(server):
        time.sleep(0.02)
        if time.monotonic() > until:
            _signal_all(server, signal.SIGKILL)


def _run(lifeline: int) -> tuple[int, str]:
    """Gives this program's exit status, and how the server ended."""
    with open(lifeline, "rb", closefd=False) as orders:
        command, env, cwd, sys.path[:] = marshal.load(orders)
    # Orphans become this process's children, so none escapes by forking twice or starting a session.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    try:
        server = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            start_new_session=True,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except (OSError, ValueError) as error:
        subject = "`cwd`" if cwd and getattr(error, "filename", None) == cwd else os.path.basename(command[0])
        return CANNOT_START, f"cannot be started ({subject}: {getattr(error, 'strerror', error)})"
    os.close(0)
    os.close(1)
    while server.returncode is None:
        ready, _, _ = select.select([lifeline, signals], [], [])
        if lifeline in ready or set(os.read(signals, 4096)) != {signal.SIGCHLD}:
            break
        _reap(server)
    _end_tree(server)
    code = server.returncode or 0
    return 0, f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"


if __name__ == "__main__":
    # A busy worker's descriptors lie beyond what `select` takes.
    _lifeline = os.dup(int(sys.argv[1]))
    with contextlib.suppress(OSError, EOFError):
        _status, _ending = _run(_lifeline)
        os.write(_lifeline, _ending.encode())
        sys.exit(_status)
