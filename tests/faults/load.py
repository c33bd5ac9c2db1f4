"""A cluster under load: clients, an admin who writes, an approver, and an observer of workers' configs."""

import contextlib
import http.client
import itertools
import json
import random
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import grpc

from tests.faults.history import APPROVED, History
from tests.support.gateway import Cluster, wait_until
from tests.support.servers.etcd import Etcd
from tests.support.servers.scripted import Scripted
from tests.support.wire import MODERN, Wire
from toolway.v1 import admin_pb2, admin_pb2_grpc
from toolway.v1.access_pb2 import Toolset
from toolway.v1.approvals_pb2 import DecideApprovalRequestRequest

KEY, CLERK_KEY, APPROVER_KEY = "k" * 40, "c" * 40, "a" * 40
CLIENTS = 8
# Long enough that a fault usually finds calls in flight.
CALL_SECONDS = 0.05
# An approved call is sent again this much later, so that a fault often falls in between.
REPLAY_AFTER_CALLS = 8
RACING_COPIES = 3
NO_ANSWER = (OSError, http.client.HTTPException, IndexError)


class Site:
    """Three workers, two control planes, a retrieval service and a three-member etcd."""

    def __init__(self, cluster_type=Cluster):
        self._cluster_type = cluster_type
        self._numbers = itertools.count(1)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.etcd = stack.enter_context(Etcd(3))
            self.backend = stack.enter_context(Scripted(tools=["tally"]))
            config = {
                "backends": [{"name": "b", "urls": [self.backend.url]}],
                "identities": [
                    {"name": "agent", "api_key": {"env": "KEY"}},
                    {"name": "clerk", "api_key": {"value": CLERK_KEY}},
                    {"name": "approver", "api_key": {"value": APPROVER_KEY}},
                ],
                "policies": [{"name": "all", "subjects": ["authenticated"], "allow": ["*"]}],
                "approvals": [
                    {
                        "name": "clerk",
                        "subjects": ["identity:clerk"],
                        "by": ["identity:approver"],
                        "expires": "10s",
                    }
                ],
            }
            cluster = self._cluster_type(
                config, {"KEY": KEY}, etcd=",".join(self.etcd.urls), controls=2, workers=3
            )
            self.cluster = stack.enter_context(cluster)
            channels = [
                stack.enter_context(grpc.insecure_channel(f"127.0.0.1:{port}")) for port in cluster.controls
            ]
            self._admins = itertools.cycle(map(admin_pb2_grpc.AdminStub, channels))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure):
        self._stack.__exit__(*failure)

    def number(self):
        return next(self._numbers)

    def admin(self, method, request, token=None):
        """The reply of the next control plane, or None if it gives none."""
        metadata = [("authorization", f"Bearer {token or self.cluster.admin_token}")]
        with contextlib.suppress(grpc.RpcError):
            return getattr(next(self._admins), method)(request, metadata=metadata, timeout=5)
        return None

    def settle(self):
        """Wait until every process is in touch with the others."""

        def whole():
            statuses = [self.admin("GetStatus", admin_pb2.GetStatusRequest()) for _ in self.cluster.controls]
            return all(
                one and not one.degraded and (len(one.members), one.control_planes) == (4, 2)
                for one in statuses
            )

        wait_until(whole, "the cluster to settle")

    def push(self):
        """One change, which adds a toolset. Its name, if the change was acknowledged."""
        number = self.number()
        request = admin_pb2.ApplyRequest(source=str(self.cluster.file), keep=True)
        request.resources.toolsets.append(Toolset(name=f"w{number}", tools=["b__tally"]))
        return f"w{number}" if self.admin("Apply", request) else None

    def toolsets(self):
        names, request = set(), admin_pb2.ListRequest(page_size=1000)
        while True:
            page = wait_until(lambda: self.admin("ListToolsets", request))
            names |= {toolset.name for toolset in page.toolsets}
            request.page_token = page.next_page_token
            if not page.next_page_token:
                return names


class Load:
    """Runs while the `with` block lasts. Each request goes to a random one of `ports`."""

    def __init__(self, site, seed, ports=None, writes=True):
        self.history, self._site = History(), site
        self._ports = ports or list(site.cluster.workers)
        self._random = random.Random(seed)
        self._over = threading.Event()
        self._answered = {}
        jobs = (self._write, self._observe, self._approve) if writes else ()
        self._threads = [threading.Thread(target=job) for job in jobs]

    def __enter__(self):
        self._site.backend.tallied.clear()
        for thread in self._threads:
            thread.start()
        for _ in range(CLIENTS):
            self.add_client()
        return self

    def __exit__(self, *_):
        self._over.set()
        for thread in self._threads:
            thread.join()
        self.history.runs = list(self._site.backend.tallied)

    def add_client(self):
        """A session's state is promised once its record is written, so it starts on a sound cluster."""
        name = f"c{self._site.number()}"
        revision = MODERN if len(self._answered) % 2 else "2025-11-25"
        client = Wire(
            self._random.choice(self._ports), revision, key=KEY, capabilities={"experimental": {name: {}}}
        )
        self._answered[name] = 0
        self._threads.append(threading.Thread(target=self._call, args=(name, client, self._random.random())))
        self._threads[-1].start()

    def await_progress(self, calls=5):
        """Every client gets this many more answers, so none is stuck or has lost its session."""
        goal = {name: count + calls for name, count in self._answered.items()}
        wait_until(lambda: all(self._answered[name] >= goal[name] for name in goal), "every client to go on")

    def _call(self, name, client, seed):
        choices = random.Random(seed)
        for number in itertools.takewhile(lambda _: not self._over.is_set(), itertools.count()):
            call, client.port, answer = f"{name}/{number}", choices.choice(self._ports), None
            try:
                reply = client.start(
                    "tools/call", name="b__tally", arguments={"id": call, "seconds": CALL_SECONDS}
                ).reply()
                if "result" in reply and not reply["result"].get("isError"):
                    answer = json.loads(reply["result"]["content"][0]["text"])["id"]
            except (*NO_ANSWER, json.JSONDecodeError) as error:
                reply = repr(error)
            self.history.calls.append((call, answer))
            if answer:
                self._answered[name] += 1
            else:
                self.history.failures.append(reply)
                self._over.wait(CALL_SECONDS)

    def _write(self):
        while not self._over.wait(0.3):
            if name := self._site.push():
                self.history.acknowledged.append(name)

    def _approve(self):
        """Each call is approved once and sent, at times in several copies at once. Later it is sent again."""
        earlier = deque(maxlen=REPLAY_AFTER_CALLS)
        with ThreadPoolExecutor(RACING_COPIES) as pool:
            while not self._over.wait(0.2):
                call = f"{APPROVED}{self._site.number()}"
                if request := self._send_as_clerk(call):
                    self.history.approved.append(call)
                    decision = DecideApprovalRequestRequest(id=request, approve=True)
                    self._site.admin("DecideApprovalRequest", decision, APPROVER_KEY)
                    copies = self._random.choice((1, RACING_COPIES))
                    list(pool.map(self._send_as_clerk, [call] * copies))
                    earlier.append(call)
                    self._send_as_clerk(earlier[0])

    def _send_as_clerk(self, call):
        """The id of the request for which the call waits, if it does."""
        with contextlib.suppress(*NO_ANSWER, json.JSONDecodeError):
            clerk = Wire(self._random.choice(self._ports), MODERN, key=CLERK_KEY)
            reply = clerk.start(
                "tools/call", name="b__tally", arguments={"id": call, "seconds": CALL_SECONDS}
            ).reply()
            return reply.get("result", {}).get("_meta", {}).get("dev.toolway/approvalId")
        return None

    def _observe(self):
        """Writes only add toolsets, so the newest that a worker serves tells its version."""
        workers = self._site.cluster.workers
        while not self._over.wait(0.1):
            newest = self.history.acknowledged[:-4:-1]
            for port, process in list(workers.items()):
                seen = self.history.versions[process.child.pid]
                with contextlib.suppress(*NO_ANSWER):
                    version = self._version(
                        port, [*newest, *(f"w{number}" for number in seen[-1:] if number)]
                    )
                    if version is not None and workers[port] is process:
                        seen.append(version)

    @staticmethod
    def _version(port, names):
        """Of these toolsets, the number of the newest that the worker has. None if it cannot say."""
        for number in sorted((int(name[1:]) for name in names), reverse=True):
            status = Wire(port, MODERN, path=f"/mcp/w{number}", key=KEY, timeout=1).start("tools/list").status
            if status != 404:
                return number if status == 200 else None
        return 0
