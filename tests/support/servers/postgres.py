"""A real PostgreSQL on loopback, which a test can stop and start again."""

import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.gateway import free_port
from tests.support.needs import program


class Postgres:
    def __init__(self):
        # Debian keeps the server's programs off the PATH.
        found = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
        self._programs = (found[-1] if found else Path(program("pg_ctl")).resolve()).parent
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        # The server refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        self._port = free_port()

    def __enter__(self):
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "-D", "data", "-U", "toolway", "-A", "trust", "-E", "UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def _run(self, name, *words):
        command = [self._programs / name, *words]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        settings = f"-p {self._port} -h 127.0.0.1 -k '' -c fsync=off"
        self._run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", settings)

    def stop(self):
        self._run("pg_ctl", "stop", "-D", "data", "-m", "fast")

    def new_database(self):
        """The URL of an empty database."""
        name = f"history_{secrets.token_hex(4)}"
        self._run("createdb", "-h", "127.0.0.1", "-p", str(self._port), "-U", "toolway", name)
        return f"postgresql://toolway:the-password@127.0.0.1:{self._port}/{name}"
