"""Real gateways for tests: `toolway up`, and a cluster of separate processes.

Search is lexical unless `env` sets TOOLWAY_MODEL, so that no test downloads a model unasked.
"""

import contextlib
import http.client
import json
import os
import random
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from toolway.net import rpc
from toolway.secrets.secret_files import secret_file
from toolway.v1.admin_pb2 import GetStatusRequest
from toolway.v1.admin_pb2_grpc import AdminStub

# isort: split
import grpc

TOOLWAY = [sys.executable, "-P", "-m", "toolway_cli"]
OPEN_TO_ALL = [{"name": "open", "subjects": ["anonymous"], "allow": ["*"]}]
TOKENS = ("TOOLWAY_ADMIN_TOKEN", "TOOLWAY_CLUSTER_TOKEN", "TOOLWAY_RETRIEVAL_TOKEN", "TOOLWAY_SECRET_KEY")
# Generous, for a machine that runs many tests at once.
PATIENCE = 120

_reservations = []


def free_port():
    """The first of four free ports in a row, below the range that the system hands out.

    A UDP socket reserves the block against other test processes until this one ends.
    """
    while True:
        first = random.SystemRandom().randrange(12000, 24000, 4)
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind(("127.0.0.1", first))
            for port in range(first, first + 4):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            reservation.close()
            continue
        _reservations.append(reservation)
        return first


def wait_until(condition, what="the condition", seconds=PATIENCE):
    """The first true value of `condition()`. A connection error counts as false."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, http.client.HTTPException):
            if value := condition():
                return value
        time.sleep(0.05)
    raise AssertionError(f"waited {seconds} s for {what}")


def is_ready(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as link:
        link.request("GET", "/readyz")
        return link.getresponse().status == 200


def is_listening(port):
    socket.create_connection(("127.0.0.1", port), 1).close()
    return True


def environment(folder, env=None):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TOOLWAY_")}
    # Or every process that a test starts compiles everything that it imports.
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    return inherited | {"TOOLWAY_MODEL": "none", "XDG_STATE_HOME": str(Path(folder, "state"))} | (env or {})


def toolway(*words, cwd, env=None, input=""):
    """Run a command to its end."""
    command = [*TOOLWAY, *map(str, words)]
    return subprocess.run(
        command,
        cwd=cwd,
        env=environment(cwd, env),
        input=input,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


class Process:
    """A long-running command, killed with all that it started when the `with` block ends."""

    def __init__(self, command, cwd, env=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.child = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env=environment(cwd, env),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind:
            print(self.output()[-6000:])
        self.kill()

    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def descendants(self):
        if self.child.poll() is not None:
            return []
        return psutil.Process(self.child.pid).children(recursive=True)

    def send(self, number):
        """Signal the process and all its descendants: SIGSTOP freezes them, SIGCONT thaws them."""
        descendants = self.descendants()
        self.child.send_signal(number)
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self):
        self.send(signal.SIGKILL)
        self.child.wait()

    def stop(self):
        """End it as an operator would, and give its exit code."""
        self.child.terminate()
        return self.child.wait(PATIENCE)

    def expect(self, condition, what="the process to start"):
        """Wait for a condition, and fail with the process's output if it ends or takes too long."""
        try:
            value = wait_until(lambda: self.child.poll() is not None or condition(), what)
            assert self.child.poll() is None, f"ended with {self.child.returncode} while waiting for {what}"
        except AssertionError as failure:
            self.kill()
            raise AssertionError(f"{failure}\n{self.output()[-6000:]}") from None
        return value


class _Deployment:
    def __init__(self, env):
        self._stack = contextlib.ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        self.file = self.folder / "toolway.yaml"
        self.data = self.folder / ".toolway"
        self.env = {name: secrets.token_hex(32) for name in TOKENS} | (env or {})
        self.admin_token = self.env["TOOLWAY_ADMIN_TOKEN"]

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        return self

    def __exit__(self, *failure):
        self._stack.__exit__(*failure)

    def spawn(self, *words):
        return self._stack.enter_context(Process([*TOOLWAY, *words], self.folder, self.env))

    def write(self, config):
        """Write the config file, from text or a dict, dated so that `up` takes it to be at rest."""
        self.file.write_text(config if isinstance(config, str) else json.dumps(config))
        os.utime(self.file, (time.time() - 5, time.time() - 5))

    def run(self, *words, env=None, input=""):
        """Run a `toolway` command against this gateway."""
        return toolway(*words, cwd=self.folder, env=self.env | (env or {}), input=input)

    def members(self, role):
        """How many workers or retrieval services the first control plane counts; 0 if it is down."""
        with (
            grpc.insecure_channel(self.control, [("grpc.use_local_subchannel_pool", 1)]) as channel,
            contextlib.suppress(grpc.RpcError),
        ):
            status = AdminStub(channel).GetStatus(
                GetStatusRequest(), metadata=rpc.bearer(self.admin_token), timeout=10
            )
            return sum(each.member.role == role for each in status.members)
        return 0

    def apply(self, config):
        """Replace the config, and return once workers and the lexical index serve it."""
        self.write(config)
        done = self.run("apply", self.file, "--prune", "--wait")
        assert done.returncode == 0, done.stdout + done.stderr


class Gateway(_Deployment):
    """`toolway up` on a config, ready when the `with` block starts.

    `url` is its /mcp; `control` and `retrieval` are gRPC addresses; `key` is that of the identity
    `default`, if the config has no policy. Files put in `folder` lie beside the config.
    """

    def __init__(self, config, env=None, flags=()):
        super().__init__(env)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self.control, self.retrieval = f"127.0.0.1:{self.port + 1}", f"127.0.0.1:{self.port + 2}"
        self.flags = flags
        self.write(config)

    def start(self):
        """Also starts it again, on the same data, after `process.stop()`."""
        self.process = self.spawn("up", self.file, "--listen", f"127.0.0.1:{self.port}", *self.flags)
        self.process.expect(lambda: "toolway is ready" in self.process.output())
        if "--listen-cert" not in self.flags:
            self.process.expect(lambda: is_ready(self.port))

    @property
    def key(self):
        return secret_file(self.data, "default.key").read_text() or None

    def output(self):
        return self.process.output()

    def services(self, name):
        """Its child processes named control, retrieval or worker, as psutil sees them."""
        children = psutil.Process(self.process.child.pid).children()
        found = []
        for child in children:
            with contextlib.suppress(psutil.Error):
                if "".join(child.cmdline()[-1:]).partition("-")[0] == name:
                    found.append(child)
        return found


class Cluster(_Deployment):
    """Separate processes, on SQLite or on the etcd at `etcd`, all serving `config` when the block starts.

    `controls`, `workers` and `retrievals` map ports to processes. To restart one, kill or stop it and
    call `start_control(port)` or its like. `urls` are the workers' /mcp.
    """

    def __init__(
        self, config=None, env=None, *, etcd=None, controls=1, workers=2, retrievals=1, worker_flags=()
    ):
        super().__init__(env)
        self._config, self._worker_flags = config, worker_flags
        self._store = ["--etcd", etcd, "--etcd-prefix", f"/{self.folder.name}/"] if etcd else []
        self.controls = dict.fromkeys(free_port() for _ in range(controls))
        self.workers = dict.fromkeys(free_port() for _ in range(workers))
        self.retrievals = dict.fromkeys(free_port() for _ in range(retrievals))
        self.env["TOOLWAY_CONTROL"] = ",".join(f"127.0.0.1:{port}" for port in self.controls)
        self.control = self.env["TOOLWAY_CONTROL"].partition(",")[0]

    @property
    def urls(self):
        return [f"http://127.0.0.1:{port}/mcp" for port in self.workers]

    @property
    def url(self):
        return self.urls[0]

    def start(self):
        for port in self.controls:
            self.start_control(port, wait=False)
        for port in self.workers:
            self.start_worker(port, wait=False)
        for port in self.retrievals:
            self.start_retrieval(port, wait=False)
        for port, process in self.controls.items():
            process.expect(lambda port=port: is_listening(port))
        for port, process in self.workers.items():
            process.expect(lambda port=port: is_ready(port))
        for process in self.retrievals.values():
            process.expect(lambda: self.members("retrieval") == len(self.retrievals))
        if self._config is not None:
            self.apply(self._config)

    def control_flags(self, port):
        """A subclass gives each control plane further flags here."""
        return []

    def start_control(self, port, wait=True):
        listen = ["--listen", f"127.0.0.1:{port}"]
        self.controls[port] = self.spawn("control", *listen, *self._store, *self.control_flags(port))
        if wait:
            self.controls[port].expect(lambda: is_listening(port))

    def start_worker(self, port=None, *flags, wait=True):
        port = port or free_port()
        listen = ["--listen", f"127.0.0.1:{port}"]
        self.workers[port] = self.spawn("worker", *listen, "--allow-commands", *self._worker_flags, *flags)
        if wait:
            self.workers[port].expect(lambda: is_ready(port))
        return port

    def start_retrieval(self, port, wait=True):
        data = self.folder / f"retrieval-{port}"
        self.retrievals[port] = self.spawn("retrieval", "--listen", f"127.0.0.1:{port}", "--data-dir", data)
        if wait:
            self.retrievals[port].expect(lambda: is_listening(port))
