"""Runs the command lines of containers as plain processes.

Each gets a loopback address of its own, so ports stay as written. Its name and `0.0.0.0` become that
address, and its mounts become folders.
"""

import contextlib
import re
import shutil
import sys
from pathlib import Path

import httpx

from tests.support.gateway import Process, free_port
from tests.support.needs import ROOT, missing

DEPLOY = ROOT / "deploy"


def deploy_tool(name):
    found = shutil.which(name, path=ROOT / ".tools/deploy/bin")
    return found or missing(f"{name} is not installed; run scripts/install_test_tools.sh")


def answers(url):
    """Whether a probe of `url` would pass."""
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, verify=False, trust_env=False).is_success
    return False


class Network(contextlib.ExitStack):
    def __init__(self, folder, names):
        super().__init__()
        if sys.platform != "linux":
            missing("only Linux answers at every loopback address")
        block = "127.{}.{}".format(*divmod(free_port(), 256))
        self.folder, self.processes = folder, {}
        self.addresses = {name: f"{block}.{number}" for number, name in enumerate(names, 1)}

    def local(self, name, text, mounts=None):
        """`text` as the container `name` means it."""
        for own in ("0.0.0.0", "127.0.0.1"):
            text = text.replace(own, self.addresses[name])
        for other, address in self.addresses.items():
            text = re.sub(rf"(?<=[=/, ]){re.escape(other)}(?=:\d|$)", address, text)
        paths = "|".join(map(re.escape, mounts or ()))
        return re.sub(rf"(?<=[= ])({paths})(?=/|$)", lambda m: str(mounts[m[0]]), text) if paths else text

    def start(self, name, program, words, env=None, mounts=None):
        home = Path(self.folder, name)
        home.mkdir(exist_ok=True)
        settings = (self.local(name, f"{key}={value}", mounts) for key, value in (env or {}).items())
        env = {"HOME": str(home), "TOOLWAY_DATA_DIR": str(home)} | dict(one.split("=", 1) for one in settings)
        command = [*program, *(self.local(name, word, mounts) for word in words)]
        self.processes[name] = self.enter_context(Process(command, home, env))
        return self.processes[name]


class Agent:
    """One legacy MCP session, which may be carried on at any URL."""

    def __init__(self, url, key):
        self.url = url
        self.headers = {"authorization": f"Bearer {key}", "accept": "application/json"}
        greeting = self._post(url, "initialize", protocolVersion="2025-11-25", capabilities={})
        self.headers["mcp-session-id"] = greeting.headers["mcp-session-id"]

    def _post(self, url, method, **params):
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        reply = httpx.post(url, json=message, headers=self.headers, verify=False, trust_env=False, timeout=90)
        return reply.raise_for_status()

    def call(self, name, at=None, **arguments):
        return self._post(at or self.url, "tools/call", name=name, arguments=arguments).json()["result"]

    def text(self, name, at=None, **arguments):
        return self.call(name, at, **arguments)["content"][0]["text"]
