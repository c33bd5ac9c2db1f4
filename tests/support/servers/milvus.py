"""Milvus Lite as a server, so that tests take the path that a real cluster takes."""

import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from tests.support.gateway import free_port, wait_until
from tests.support.needs import missing


class MilvusServer:
    def __init__(self, folder):
        if not find_spec("milvus_lite"):
            missing("the extra `milvus` is not installed")
        self.folder, self.port = folder, free_port()
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        program = Path(sys.executable).with_name("milvus-lite")
        place = ["--host", "127.0.0.1", "--port", str(self.port), "--data-dir", str(self.folder)]
        self.process = subprocess.Popen([program, "server", *place], stdout=subprocess.DEVNULL)
        wait_until(self._listens)
        return self

    def stop(self, *_):
        self.process.kill()
        self.process.wait()

    __enter__, __exit__ = start, stop

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
