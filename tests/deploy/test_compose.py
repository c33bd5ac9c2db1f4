"""The Compose file, as `docker-compose config` reads it."""

import json
import os
import secrets
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import httpx
import pytest

from tests.support.containers import DEPLOY, Agent, Network, answers, deploy_tool
from tests.support.control import allow, identity
from tests.support.gateway import TOKENS, TOOLWAY, toolway, wait_until
from tests.support.needs import missing, program
from tests.support.servers.authority import JsonServer
from tests.support.servers.scripted import Scripted

SECRETS = {name: secrets.token_hex(32) for name in TOKENS}
KEY = "the-api-key-of-ann"


def compose(**env):
    file = DEPLOY / "compose/compose.yaml"
    command = [
        deploy_tool("docker-compose"),
        "--file",
        file,
        "--env-file",
        os.devnull,
        "config",
        "--format=json",
    ]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def services(**env):
    done = compose(**SECRETS, **env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


@pytest.mark.parametrize("unset", TOKENS)
def test_no_secret_has_a_default(unset):
    done = compose(**{name: value for name, value in SECRETS.items() if name != unset})
    assert done.returncode != 0 and unset in done.stderr


def test_each_service_gets_only_its_own_secrets_and_networks():
    found = services()
    held = {name: set(SECRETS) & set(one.get("environment", {})) for name, one in found.items()}
    assert {name: keys for name, keys in held.items() if keys} == {
        "control": set(TOKENS),
        "retrieval": {"TOOLWAY_RETRIEVAL_TOKEN"},
        "worker-1": {"TOOLWAY_CLUSTER_TOKEN"},
        "worker-2": {"TOOLWAY_CLUSTER_TOKEN"},
    }
    for store, user in (("etcd", "control"), ("milvus", "retrieval")):
        reach = {name for name, one in found.items() if one["networks"].keys() & found[store]["networks"]}
        assert reach == {store, user}
    assert {port["host_ip"] for one in found.values() for port in one.get("ports", ())} == {"127.0.0.1"}


def test_every_build_names_a_file_and_stage_that_exist():
    for build in (one["build"] for one in services().values() if "build" in one):
        recipe = Path(build["context"], build["dockerfile"]).read_text()
        assert "target" not in build or f" AS {build['target']}\n" in recipe


class Embedder(JsonServer):
    def answer(self, method, path, headers, body):
        vectors = (
            [1 + (zlib.crc32(text.encode()) >> bit) % 2 for bit in range(8)]
            for text in json.loads(body)["input"]
        )
        return 200, {"data": [{"index": index, "embedding": one} for index, one in enumerate(vectors)]}


def start_all(network, found, embedder):
    def start(name, program, mounts=None):
        return network.start(
            name, program, found[name]["command"], found[name].get("environment", {}), mounts
        )

    def healthy(name):
        _, first, *rest = found[name]["healthcheck"]["test"]
        check = [
            sys.executable if first == "python" else program(first),
            *(network.local(name, w) for w in rest),
        ]
        network.processes[name].expect(lambda: subprocess.run(check, capture_output=True).returncode == 0)

    lite = [Path(sys.executable).with_name("milvus-lite"), "server", "--data-dir=."]
    network.start("milvus", lite, ["--host=0.0.0.0", "--port=19530"])
    start("etcd", [program("etcd")], {"/data": network.folder / "etcd/data"})
    healthy("etcd")
    for name in ("control", "worker-1", "worker-2"):
        start(name, TOOLWAY)
    start("retrieval", ["env", f"TOOLWAY_EMBEDDING_URL={embedder.url}", *TOOLWAY])
    for name in found["balancer"]["depends_on"]:
        healthy(name)
    written = Path(found["balancer"]["volumes"][0]["source"]).read_text()
    settings = network.folder / "nginx.conf"
    settings.write_text(network.local("balancer", written, {"/tmp": network.folder}))
    nginx = [program("nginx"), "-e", "stderr", "-c", settings, "-g", "daemon off; master_process off;"]
    network.start("balancer", nginx, [])


def test_its_command_lines_make_a_cluster_that_loses_no_call_when_workers_are_replaced(tmp_path):
    if not all(map(find_spec, ("milvus_lite", "jnius", "pyserini"))):
        missing("the extras `milvus`, `lucene` and `pyserini` are not installed")
    found = services(TOOLWAY_MODEL="any")
    with (
        Scripted(tools=["count", "sleep", "echo"]) as desk,
        Embedder() as embedder,
        Network(tmp_path, found) as net,
    ):
        start_all(net, found, embedder)
        config = {
            "backends": [{"name": "desk", "urls": [desk.url]}],
            "identities": [identity("ann")],
            "policies": [allow("all", subject="identity:ann")],
        }
        (tmp_path / "toolway.yaml").write_text(json.dumps(config))
        control = ["--control", f"{net.addresses['control']}:8401"]
        done = toolway("apply", "toolway.yaml", "--wait", *control, cwd=tmp_path, env=SECRETS)
        assert done.returncode == 0, done.stderr

        def is_indexed():
            token = {"authorization": f"Bearer {SECRETS['TOOLWAY_ADMIN_TOKEN']}"}
            url = f"http://{net.addresses['control']}:8403/api/GetOverview"
            overview = httpx.post(url, headers=token, verify=False, trust_env=False, timeout=90).json()
            indexes = [one.get("report", {}).get("index", {}) for one in overview["status"]["members"]]
            return any(index.get("embedded") == 3 for index in indexes) and not overview["problems"]

        net.processes["retrieval"].expect(is_indexed, "the tools to reach Lucene and Milvus")
        agent = Agent(f"http://{net.addresses['balancer']}:8400/mcp", KEY)
        hits = agent.call("search_tools", query="desk__count")["structuredContent"]
        assert hits["tools"][0]["name"] == "desk__count" and "degraded" not in hits
        assert len(agent.text("desk__echo", text="x" * 2_000_000)) > 2_000_000
        assert agent.text("desk__count") == "1"

        for count, name in enumerate(("worker-1", "worker-2"), 2):
            with ThreadPoolExecutor() as threads:
                slow = threads.submit(agent.call, "desk__sleep", seconds=1)
                wait_until(lambda count=count: desk.runs["sleep"] == count - 1)
                assert net.processes[name].stop() == 0
                assert not slow.result().get("isError")
            assert agent.text("desk__count") == str(count)
            if name == "worker-1":
                again = net.start(name, TOOLWAY, found[name]["command"], found[name]["environment"])
                again.expect(lambda: answers(f"http://{net.addresses['worker-1']}:8400/readyz"))

    # Containers have a read-only root, and a worker has no volume.
    assert not list((tmp_path / "worker-1").iterdir())
    assert (tmp_path / "control/history.db").exists()
    assert [volume["target"] for volume in found["control"]["volumes"]] == ["/var/lib/toolway"]
