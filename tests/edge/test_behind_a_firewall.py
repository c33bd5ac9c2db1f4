"""An edge worker in a network namespace that has no interface but its own loopback.

Its only way out is `Outlet`, which passes on the connections that it opens, as a NAT would.
"""

import contextlib
import ctypes
import itertools
import os
import queue
import secrets
import shutil
import socket
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest

from tests.edge.kit import AT_LAB, edge_worker, wait_for_links, worker_token
from tests.support.control import allow, identity, mcp
from tests.support.gateway import TOKENS, Cluster, free_port, wait_until
from tests.support.servers.scripted import Scripted
from tests.support.wire import MODERN, Wire
from toolway.net import rpc
from toolway.v1.config_pb2 import FromMember, Hello
from toolway.v1.config_pb2_grpc import ConfigStub
from toolway.v1.status_pb2 import Member

# isort: split
import grpc

KEY = "the-api-key-of-ann"


@contextlib.contextmanager
def namespace():
    """Gives its name, and a function that runs another inside it. The sockets made there stay there."""
    name = f"toolway-{secrets.token_hex(4)}"
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("a network namespace takes root and `ip`")
    if subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
        pytest.skip("this machine allows no network namespace")
    try:
        subprocess.run(["ip", "-n", name, "link", "set", "lo", "up"], check=True)
        with open(f"/run/netns/{name}") as file, ThreadPoolExecutor(1) as thread:
            # Python has `os.setns` only from 3.12.
            assert thread.submit(ctypes.CDLL(None).setns, file.fileno(), 0).result() == 0
            yield name, lambda make, *arguments: thread.submit(make, *arguments).result()
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


class Outlet:
    """Takes connections inside, and dials each of `ports` outside in turn. `received` has what went in."""

    def __init__(self, listener, ports):
        self.received, self._ends = [], []
        # Clear it to hold every byte back, as a network does that drops packets.
        self.passing = threading.Event()
        self.passing.set()
        threading.Thread(target=self._accept, args=(listener, itertools.cycle(ports)), daemon=True).start()

    def _accept(self, listener, ports):
        with contextlib.suppress(OSError):
            for port in ports:
                inner, outer = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                self._ends += (inner, outer)
                self.received.append(kept := bytearray())
                for way in ((inner, outer, bytearray()), (outer, inner, kept)):
                    threading.Thread(target=self._pass, args=way, daemon=True).start()

    def _pass(self, source, target, kept):
        with contextlib.suppress(OSError):
            while (data := source.recv(65536)) and self.passing.wait():
                kept += data
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def cut(self):
        while self._ends:
            with self._ends.pop() as end, contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def site():
    planted = {
        name: secrets.token_hex(12) for name in ("lab", "vault", "office", "env", "user", "webhook", "guard")
    }
    with contextlib.ExitStack() as stack:
        name, inside = stack.enter_context(namespace())
        server = stack.enter_context(inside(lambda: Scripted(tools=["tally", "count"])))
        centre = stack.enter_context(Cluster(workers=0, retrievals=0))
        # Both central workers stand behind one address, as they would behind a balancer.
        public, relays = free_port(), [free_port(), free_port()]
        for port in relays:
            flags = f"--relay-listen=127.0.0.1:{port}", f"--relay-advertise=127.0.0.1:{public}"
            centre.start_worker(None, *flags, wait=False)
        (control_port,) = centre.controls
        control, relay = (
            Outlet(stack.enter_context(inside(socket.create_server, ("127.0.0.1", port))), targets)
            for port, targets in ((control_port, [control_port]), (public, relays))
        )
        stack.callback(control.cut)
        stack.callback(relay.cut)

        def bearer(name):
            return {"credential": {"bearer": {"value": planted[name]}}}

        # Nothing serves the other sites' backends, so nothing calls them.
        vault, hook = {"workers": {"site": "vault"}, "relay": True}, f"{server.url}/{planted['webhook']}"
        centre.write(
            {
                "backends": [
                    {"name": "lab", "urls": [server.url]} | AT_LAB | bearer("lab"),
                    mcp("vault", **vault, **bearer("vault")),
                    {"name": "tool", "command": ["tool"], "env": {"KEY": {"value": planted["env"]}}} | vault,
                    {"name": "office", "urls": [server.url]} | bearer("office"),
                    mcp("notes", credential={"user_secret": {}}),
                ],
                "identities": [identity("ann"), identity("bob")],
                "policies": [allow("all", "lab__*", subject="identity:ann")],
                "guards": [
                    {
                        "name": "g",
                        "tools": ["vault__*"],
                        "inspect": ["results"],
                        "url": f"{server.url}?{planted['guard']}",
                    }
                ],
                "approvals": [
                    {"name": "a", "tools": ["vault__*"], "by": ["identity:bob"], "webhook": {"value": hook}}
                ],
            }
        )
        edge = edge_worker(centre, worker_token(centre), prefix=["ip", "netns", "exec", name])
        stack.enter_context(edge)
        for words, text in (
            (("apply", centre.file), ""),
            (("credentials", "set", "notes", "ann"), planted["user"]),
        ):
            done = centre.run(*words, input=text)
            assert done.returncode == 0, done.stderr
        wait_for_links(edge, 2)
        for port in centre.workers:
            wait_until(lambda port=port: "lab__tally" in Wire(port, MODERN, key=KEY).tool_names())
        yield SimpleNamespace(**locals())


def test_nothing_can_connect_to_the_site(site):
    for port in (site.edge.port, site.server.server_port):
        site.inside(socket.create_connection, ("127.0.0.1", port)).close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))


def test_no_call_runs_twice_when_the_link_is_cut_and_restored(site):
    answers, stop = {}, threading.Event()

    def load(port, number):
        agent = Wire(port, key=KEY)
        for count in itertools.count():
            call = f"{number}/{count}"
            answers[call] = agent.text("lab__tally", {"id": call, "seconds": 0.05})
            if stop.wait(0.01):
                return

    def then(words):
        """Wait for a later answer that has these words."""
        seen = len(answers)
        wait_until(lambda: any(words in text for text in list(answers.values())[seen:]), words)

    keeper = Wire(next(iter(site.centre.workers)), key=KEY)
    assert keeper.text("lab__count") == "1"
    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load, port, number) for number, port in enumerate([*site.centre.workers] * 3)]
        try:
            for _ in range(3):
                then("seconds")
                site.control.cut()
                site.relay.cut()
                then("seconds")
            site.relay.passing.clear()
            agent = Wire(keeper.port, key=KEY)
            # Each try that is still sent waits for the link, so it needs a thread of its own.
            with ThreadPoolExecutor(64) as probes:
                tries = []

                def is_refused():
                    tries.append(probes.submit(agent.text, "lab__count"))
                    wait([tries[-1]], 0.5)
                    return any(one.done() and "offline" in one.result() for one in tries)

                try:
                    wait_until(is_refused)
                    assert "lab__tally" in agent.tool_names()
                finally:
                    site.relay.cut()
                    site.relay.passing.set()
            then("seconds")
        finally:
            stop.set()
    for finished in loads:
        finished.result()

    runs = Counter(call for call, _ in site.server.tallied)
    assert set(runs.values()) == {1}
    kinds = Counter()
    for call, text in answers.items():
        kind = next(words for words in (f'"{call}"', "did not run", "may have run") if words in text)
        assert runs[call] == {f'"{call}"': 1, "did not run": 0, "may have run": runs[call]}[kind]
        kinds[kind] += 1
    assert kinds["may have run"]
    # The backend's session has outlived every cut.
    assert wait_until(lambda: (text := keeper.text("lab__count")).isdigit() and text) == "2"


def test_the_edge_was_sent_no_secret_but_its_own(site):
    wait_until(lambda: Wire(next(iter(site.centre.workers)), key=KEY).text("lab__count") == "1")
    hello = FromMember(hello=Hello(member=Member(id="reader", role="worker")))
    with grpc.insecure_channel(site.centre.control) as channel:
        said = queue.SimpleQueue()
        said.put(hello)
        metadata = rpc.bearer(site.centre.env["TOOLWAY_CLUSTER_TOKEN"])
        stream = ConfigStub(channel).Subscribe(iter(said.get, None), metadata=metadata)
        central = next(message.delta for message in stream if message.HasField("delta"))
        said.put(None)
    received = b"".join(site.control.received + site.relay.received)
    assert site.planted["lab"].encode() in received and b"identity:ann" in b"".join(site.relay.received)
    others = [secret for name, secret in site.planted.items() if name != "lab"]
    for secret in [*others, KEY, *(site.centre.env[name] for name in TOKENS)]:
        assert secret.encode() not in received
    assert central.sealing_keys and not any(key in received for key in central.sealing_keys)
    # Nor do central workers get the site's.
    assert site.planted["lab"].encode() not in central.SerializeToString()
