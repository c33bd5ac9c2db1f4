"""Milvus Lite as a server, which starts at once, and the real server from its makers' package."""

import os
import signal
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from tests.support.gateway import free_port, wait_until
from tests.support.needs import ROOT, missing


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


class RealMilvus(MilvusServer):
    """Serves over TLS, and asks for a password. Its user `root` starts with the password `Milvus`."""

    def __init__(self, folder, tls):
        self.program = ROOT / ".tools/milvus/bin/milvus-server"
        if not self.program.exists():
            missing("the Milvus server is not installed; run scripts/install_test_tools.sh")
        self.folder, self.port, self.tls = folder, free_port(), tls

    def start(self):
        flags = [f"--data={self.folder}", f"--proxy-port={self.port}", "--authorization-enabled=true"]
        flags += ["--tls-mode=1", f"--server-pem-path={self.tls.cert}", f"--server-key-path={self.tls.key}"]
        # The REST API cannot share a port that has TLS.
        env = os.environ | {"PROXY_HTTP_ENABLED": "false"}
        parts = ("ROOTCOORD", "PROXY", "QUERYCOORD", "QUERYNODE", "INDEXNODE", "DATACOORD", "DATANODE")
        env |= {f"{part}_IP": "127.0.0.1" for part in parts}
        self.process = subprocess.Popen(
            [self.program, *flags], env=env, stdout=subprocess.DEVNULL, start_new_session=True
        )
        try:
            wait_until(self._listens, "Milvus to listen", 120)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self, *_):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    __enter__, __exit__ = start, stop
