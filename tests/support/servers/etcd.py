"""A real etcd on loopback, of one or more members that a test can kill, freeze, compact and restore."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.gateway import free_port, wait_until
from tests.support.needs import program


class Etcd:
    def __init__(self, members=1, flags=(), scheme="http", ctl_flags=()):
        self._program, self._ctl = program("etcd"), [program("etcdctl"), *map(str, ctl_flags)]
        self._flags = [str(flag) for flag in flags]
        ports = [free_port() for _ in range(members)]
        self.urls = tuple(f"{scheme}://127.0.0.1:{port}" for port in ports)
        self._peers = [f"http://127.0.0.1:{port + 1}" for port in ports]
        self._folder = Path(tempfile.mkdtemp(prefix="etcd-"))
        self._processes = {}

    def __enter__(self):
        try:
            self.start_all()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill_all()
        shutil.rmtree(self._folder)

    def _identity(self, member):
        cluster = ",".join(f"m{index}={peer}" for index, peer in enumerate(self._peers))
        return [
            f"--name=m{member}",
            f"--data-dir={self._folder / str(member)}",
            f"--initial-cluster={cluster}",
            f"--initial-advertise-peer-urls={self._peers[member]}",
        ]

    def start(self, member):
        url = self.urls[member]
        listen = [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
        command = [
            self._program,
            *self._identity(member),
            *listen,
            f"--listen-peer-urls={self._peers[member]}",
        ]
        with (self._folder / f"{member}.log").open("ab") as log:
            self._processes[member] = subprocess.Popen([*command, *self._flags], stdout=log, stderr=log)

    def start_all(self):
        for member in range(len(self.urls)):
            self.start(member)
        wait_until(lambda: self.ctl("endpoint", "health", check=False) is not None, "etcd")

    def kill(self, member):
        process = self._processes.pop(member)
        process.kill()
        process.wait()

    def kill_all(self):
        for member in list(self._processes):
            self.kill(member)

    def freeze(self, member):
        self._processes[member].send_signal(signal.SIGSTOP)

    def thaw(self, member):
        self._processes[member].send_signal(signal.SIGCONT)

    def ctl(self, *words, urls=None, check=True):
        """The output of etcdctl, or None if it fails and `check` is off."""
        command = [*self._ctl, f"--endpoints={','.join(urls or self.urls)}", "--command-timeout=30s", *words]
        done = subprocess.run(command, capture_output=True, env=os.environ | {"ETCDCTL_API": "3"})
        assert not (check and done.returncode), done.stderr.decode()
        return None if done.returncode else done.stdout

    def _statuses(self):
        output = self.ctl("endpoint", "status", "-w", "json", check=False)
        return [entry["Status"] for entry in json.loads(output or "[]")]

    def leader(self):
        """Needs every member to be running."""

        def leaders():
            statuses = enumerate(self._statuses())
            return [n for n, status in statuses if status.get("leader") == status["header"]["member_id"]]

        return wait_until(leaders, "a leader")[0]

    def revision(self):
        return max(status["header"]["revision"] for status in wait_until(self._statuses, "etcd"))

    def compact(self):
        self.ctl("compact", "--physical", str(self.revision()))

    def snapshot(self):
        path = self._folder / "snapshot.db"
        self.ctl("snapshot", "save", str(path), urls=[self.urls[self.leader()]])
        return path

    def restore(self, snapshot):
        self.kill_all()
        for member in range(len(self.urls)):
            shutil.rmtree(self._folder / str(member))
            self.ctl("snapshot", "restore", str(snapshot), *self._identity(member))
        self.start_all()
