import sys
from dataclasses import replace

import pytest

from tests.faults.history import APPROVED, History, broken_promises
from tests.faults.load import CLERK_KEY, Load, Site
from tests.faults.nemesis import FAULTS, run_faults
from tests.support.gateway import Cluster, Process, wait_until
from tests.support.servers.balancer import Balancer
from tests.support.wire import MODERN, Wire

pytestmark = pytest.mark.timeout(600)

# A worker that sends a call again when the session's owner dies with it.
REPEATING_WORKER = """
from dataplane.peers.client import PeerLost, Peers
from toolway_cli.main import main

async def forward(*arguments, sound=Peers.forward):
    try:
        return await sound(*arguments)
    except PeerLost:
        return False

Peers.forward = forward
main()
"""


class Planted(Cluster):
    def spawn(self, *words):
        if words[0] != "worker":
            return super().spawn(*words)
        command = [sys.executable, "-c", REPEATING_WORKER, *words]
        return self._stack.enter_context(Process(command, self.folder, self.env))


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        yield site


def test_no_call_fails_during_a_rolling_restart_behind_a_balancer(site, tmp_path):
    with Balancer(site.cluster.workers, tmp_path) as balancer, Load(site, 1, [balancer.port]) as load:
        for port, process in list(site.cluster.workers.items()):
            load.await_progress()
            assert process.stop() == 0
            site.cluster.start_worker(port)
        load.await_progress()
    load.history.stored = site.toolsets()
    assert (load.history.failures, list(broken_promises(load.history))) == ([], [])


def test_no_call_fails_during_a_thousand_pushes(site):
    with Load(site, 2, writes=False) as load:
        for _ in range(1000):
            load.history.acknowledged.append(wait_until(site.push))
        load.await_progress()
    load.history.stored = site.toolsets()
    assert (load.history.failures, list(broken_promises(load.history))) == ([], [])


def test_no_call_fails_while_etcd_and_every_control_plane_are_down(site):
    site.settle()
    with Load(site, 3, writes=False) as load:
        load.await_progress()
        site.etcd.kill_all()
        for process in site.cluster.controls.values():
            process.kill()
        try:
            load.add_client()
            load.add_client()
            load.await_progress(30)
            clerk = Wire(next(iter(site.cluster.workers)), MODERN, key=CLERK_KEY)
            assert "did not run" in clerk.text("b__tally", {"id": f"{APPROVED}0", "seconds": 0})
        finally:
            site.etcd.start_all()
            for port in site.cluster.controls:
                site.cluster.start_control(port)
        site.settle()
        load.await_progress()
    assert (load.history.failures, list(broken_promises(load.history))) == ([], [])


def test_every_promise_holds_through_each_kind_of_fault(site):
    history = run_faults(site, seed=4, count=len(FAULTS))
    assert list(broken_promises(history)) == []
    assert history.acknowledged
    assert any(call.startswith(APPROVED) for call, _ in history.runs)
    assert any(len(set(versions)) > 1 for versions in history.versions.values())


def test_a_worker_that_repeats_calls_is_caught():
    with Site(Planted) as site:
        history = run_faults(
            site,
            5,
            20,
            [("worker", "kill")],
            until=lambda so_far: any(fault.startswith("ran twice") for fault in broken_promises(so_far)),
        )
    assert {fault.partition(":")[0] for fault in broken_promises(history)} == {"ran twice"}


SOUND = History([("a/0", "a/0"), ("a/1", None)], [], [("a/0", "s")], {1: [1, 1, 2]}, ["w1"], {"w1"})


@pytest.mark.parametrize(
    ("change", "promise"),
    [
        ({}, None),
        ({"calls": [("a/0", "b/0")]}, "got another's answer"),
        ({"runs": []}, "answered but never ran"),
        ({"runs": [("a/0", "s"), ("a/1", "t")]}, "lost its state"),
        ({"runs": [("a/0", "s"), ("b/0", "s")]}, "shared by clients"),
        ({"versions": {1: [2, 1]}}, "went back a version"),
        ({"stored": set()}, "acknowledged write lost"),
        (
            {"runs": [("a/0", "s"), *[(APPROVED, "t")] * 2], "approved": [APPROVED]},
            "ran more often than it was approved",
        ),
        ({"runs": [("a/0", "s"), (APPROVED, "t")], "approved": [APPROVED]}, None),
    ],
)
def test_the_checker_names_each_broken_promise(change, promise):
    found = [fault.partition(":")[0] for fault in broken_promises(replace(SOUND, **change))]
    assert found == ([promise] if promise else [])
