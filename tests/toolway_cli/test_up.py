"""`toolway up` as a process: how it starts, follows its file, and ends."""

import contextlib
import http.client
import json
import shutil
import signal
import socket
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.gateway import OPEN_TO_ALL, Cluster, Gateway, free_port, is_ready, toolway, wait_until
from tests.support.wire import MODERN, Wire
from toolway_cli.client import caller
from toolway_cli.demo import HERE
from toolway_cli.exits import Failure

SUPPORT = {"name": "support", "isolation": "shared", "command": [sys.executable, str(HERE / "support.py")]}
SHOP = {"name": "shop", "openapi": "shop.yaml", "urls": ["http://127.0.0.1:1"]}


def tools(gateway, key=None):
    with contextlib.suppress(Failure), caller.session(caller.GatewayAccess(gateway.url, key)) as session:
        return {tool["name"] for tool in session.request("tools/list", {})["tools"]}
    return set()


def is_refused(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def are_gone(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "Cannot read toolway.yaml: No such file"),
        (
            "backends:\n  - nmae: a",
            "toolway.yaml:2: backends[0].nmae: unknown key 'nmae'. Did you mean 'name'?",
        ),
        ("identities: [{name: a, api_key: {env: ABSENT}}]", "variable ABSENT is not set"),
    ],
)
def test_a_bad_file_gives_one_line_and_changes_nothing(tmp_path, config, message):
    if config:
        (tmp_path / "toolway.yaml").write_text(config)
    done = toolway("up", "toolway.yaml", "--listen", free_port(), cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert message in done.stderr
    assert not (tmp_path / ".toolway").exists()


@pytest.mark.parametrize("step", [0, 2])
def test_a_port_in_use_is_named_even_if_its_holder_would_share_it(tmp_path, step):
    port = free_port()
    with socket.create_server(("127.0.0.1", port + step), reuse_port=True):
        done = toolway("up", "--listen", port, "--workers", 2, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"Port {port + step} on 127.0.0.1" in done.stderr
    assert not (tmp_path / ".toolway").exists()


def test_a_config_that_the_control_plane_refuses_ends_the_start_with_its_line(tmp_path):
    (tmp_path / "toolway.yaml").write_text(
        "policies:\n  - {name: p, subjects: anonymous, allow: a, when: '1 +'}"
    )
    done = toolway("up", "--listen", free_port(), cwd=tmp_path)
    assert done.returncode == 1
    assert "toolway.yaml:2: policies/p: " in done.stderr
    assert "Traceback" not in done.stderr


def test_the_gateway_follows_its_file_and_retires_the_default_identity():
    gateway = Gateway({"backends": [SUPPORT, SHOP]})
    document = Path(shutil.copy(HERE / "shop.yaml", gateway.folder))

    def edit(config, line):
        before = gateway.output().count(line)
        gateway.write(config)
        gateway.process.expect(lambda: gateway.output().count(line) > before, line)

    with gateway:
        key = gateway.key
        assert f"Bearer {key}" in gateway.output()
        assert {"support__list_tickets", "shop__listOrders"} <= tools(gateway, key)

        document.write_text(document.read_text().replace("listOrders", "findOrders"))
        wait_until(lambda: "shop__findOrders" in tools(gateway, key))

        edit("backends: [", "The last good config stays in use.")
        edit("identities: [{name: ann, api_key: {env: SET_SINCE}}]", "restart it, or use {file: PATH}")
        edit("# nothing\n", "nothing is pruned")
        assert {"support__list_tickets", "shop__findOrders"} <= tools(gateway, key)

        edit({"backends": [SUPPORT]}, "Deleted backends/shop")
        assert gateway.process.stop() == 0
        gateway.start()
        assert f"Bearer {key}" in gateway.output()

        edit({"backends": [SUPPORT], "policies": OPEN_TO_ALL}, "Removed the identity 'default'")
        wait_until(lambda: not tools(gateway, key))
        assert "support__list_tickets" in tools(gateway)

        edit({"backends": []}, "Deleted backends/support, policies/open")
        gateway.process.stop()
        gateway.start()
        assert gateway.key is None
        assert json.loads(gateway.run("get", "identities", "--json").stdout) == []


def test_services_are_restarted_connections_are_spread_and_ctrl_c_leaves_nothing():
    with Gateway({"backends": [SUPPORT], "policies": OPEN_TO_ALL}, flags=["--workers", "2"]) as gateway:
        second = gateway.run("up", "--listen", free_port())
        assert (second.returncode, "Another gateway is running" in second.stderr) == (1, True)

        killed = [gateway.services(name)[0] for name in ("control", "retrieval", "worker")]
        for process in killed:
            process.kill()
        wait_until(lambda: gateway.output().count("Starting it again") == 3)
        wait_until(lambda: (gateway.members("worker"), gateway.members("retrieval")) == (2, 1))

        with contextlib.ExitStack() as links:
            for _ in range(100):
                link = links.enter_context(
                    contextlib.closing(http.client.HTTPConnection("127.0.0.1", gateway.port))
                )
                # Only a caller's connection is kept open, and the policy makes anyone a caller.
                link.request("DELETE", "/mcp")
                link.getresponse().read()
            held = Counter(
                worker.pid
                for worker in gateway.services("worker")
                for each in worker.net_connections()
                if each.laddr.port == gateway.port and each.raddr
            )
        assert len(held) == 2
        assert min(held.values()) > held.total() / 5

        assert gateway.run("call", "support__list_tickets").returncode == 0
        family = gateway.process.descendants()
        gateway.process.child.send_signal(signal.SIGINT)
        assert gateway.process.child.wait(60) == 0
        wait_until(lambda: are_gone(family))
        assert "Traceback" not in gateway.output()


def test_draining_workers_still_search_when_every_process_gets_sigterm():
    with Gateway({"backends": [SUPPORT], "policies": OPEN_TO_ALL}, flags=["--workers", "2"]) as gateway:
        wait_until(lambda: gateway.members("retrieval"))
        [retrieval], workers = gateway.services("retrieval"), gateway.services("worker")
        gateway.process.send(signal.SIGTERM)
        wait_until(lambda: are_gone([retrieval]))
        assert are_gone(workers)
        assert gateway.process.child.wait(60) == 0


def test_nothing_outlives_a_killed_supervisor():
    flags = ["--public-url", "https://tools.example.com"]
    with Gateway({"backends": [SUPPORT], "policies": OPEN_TO_ALL}, flags=flags) as gateway:
        assert is_ready(gateway.port)
        assert gateway.run("call", "support__list_tickets").returncode == 0
        family = gateway.process.descendants()
        assert len(family) >= 4
        gateway.process.child.kill()
        try:
            wait_until(lambda: are_gone(family))
        finally:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def test_workers_on_one_port_finish_their_calls_after_sigterm(tmp_path):
    started, release = tmp_path / "started", tmp_path / "release"
    held = f"""
import os, time, support
def hold(name, arguments):
    open({str(started)!r}, "w").close()
    while not os.path.exists({str(release)!r}):
        time.sleep(0.02)
    return {{"content": [{{"type": "text", "text": "finished"}}]}}
support._call = hold
support.main()
"""
    backend = {"name": "slow", "command": [sys.executable, "-c", held], "cwd": str(HERE)}
    with (
        Cluster(workers=1, retrievals=0, worker_flags=["--workers", "2"]) as cluster,
        ThreadPoolExecutor() as pool,
    ):
        [(port, workers)] = cluster.workers.items()
        wait_until(lambda: cluster.members("worker") == 2)
        cluster.apply({"backends": [backend], "policies": OPEN_TO_ALL})
        call = pool.submit(cluster.run, "call", "slow__list_tickets", "--url", cluster.url)
        try:
            wait_until(started.exists)
            workers.child.terminate()
            wait_until(lambda: is_refused(port))
        finally:
            release.touch()
        assert call.result().stdout == "finished\n"
        assert workers.child.wait(60) == 0


def test_a_key_that_left_the_file_while_it_was_stopped_never_works_again():
    key, open_to_keys = "k" * 40, [{"name": "all", "subjects": ["authenticated"], "allow": ["*"]}]
    with Gateway(
        {"identities": [{"name": "a", "api_key": {"value": key}}], "policies": open_to_keys}
    ) as gateway:
        client = Wire(gateway.port, MODERN, key=key)
        assert client.start("tools/list").status == 200
        gateway.process.stop()
        gateway.write({"identities": [], "policies": open_to_keys})
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(wait_until, lambda: client.start("tools/list").status)
            gateway.start()
            assert first.result() in (401, 503)
