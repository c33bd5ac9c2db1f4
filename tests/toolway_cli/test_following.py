"""Under `up` the store follows the file, or `status` says that it does not and why."""

import http.server
import json
import os
import re
import resource
import subprocess
import sys
import threading

import pytest

from tests.support.control import document
from tests.support.gateway import TOOLWAY, Gateway, Process, environment, free_port, toolway, wait_until
from tests.support.wire import MODERN, Wire
from toolway.secrets.cluster_tokens import load_tokens
from toolway.secrets.secret_files import secret_file

KEYS = {name: f"the-key-of-{name}-0123456789" for name in ("ann", "bob")}
POLICIES = """
policies:
  - {name: all, subjects: [authenticated], allow: ["*"]}
  - {name: careful, subjects: [authenticated], deny: ["*"], when: tool.destructive}
"""


def config(*people, more=""):
    return f"{more}\nidentities: {json.dumps({name: {'api_key': KEYS[name]} for name in people})}{POLICIES}"


def is_admitted(gateway, name):
    return Wire(gateway.port, MODERN, key=KEYS[name]).start("tools/list").status == 200


def save(gateway, text):
    """Returns once `up` has applied it, so that no apply is still to come."""

    def applies():
        return len(
            re.findall(r"^(Created|Updated|Deleted|Nothing to change)", gateway.output(), re.MULTILINE)
        )

    before = applies()
    gateway.write(text)
    wait_until(lambda: applies() > before)


def fault(gateway):
    """What `status` says of the file, or nothing."""
    done = gateway.run("status", "--json")
    found = [
        f"{each['problem']} {each['advice']}"
        for each in json.loads(done.stdout)["problems"]
        if each["about"] == "config file"
    ]
    assert done.returncode == 6 or not found
    return " ".join(found)


@pytest.fixture(scope="module")
def running():
    with Gateway(config("ann", "bob")) as gateway:
        yield gateway


@pytest.fixture
def gateway(running):
    save(running, config("ann", "bob"))
    return running


def test_a_typo_is_reported_until_it_is_mended(gateway):
    gateway.write(config("ann", more="backend: []"))
    wait_until(lambda: "unknown key 'backend'" in fault(gateway))
    wait_until(lambda: is_admitted(gateway, "bob"))
    gateway.write(config("ann"))
    wait_until(lambda: not is_admitted(gateway, "bob"))
    wait_until(lambda: not fault(gateway))


def test_a_fault_that_passes_is_tried_again(gateway):
    class Flaky(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(site.status)
            self.end_headers()
            self.wfile.write(document("ping"))

    with http.server.HTTPServer(("127.0.0.1", 0), Flaky) as site:
        site.status, url = 503, f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=(0.02,), daemon=True).start()
        gateway.write(config("ann", more=f"backends: [{{name: api, openapi: '{url}', urls: '{url}'}}]"))
        wait_until(lambda: "keeps trying" in fault(gateway))
        site.status = 200
        wait_until(lambda: not is_admitted(gateway, "bob"))
        wait_until(lambda: not fault(gateway))
        site.shutdown()


def test_a_change_by_hand_is_reported_and_a_restore_asks_and_is_overruled_by_the_file(gateway):
    assert gateway.run("export", "old.bin").returncode == 0
    assert gateway.run("delete", "identity", "bob").returncode == 0
    assert "identities/bob: changed or deleted since" in fault(gateway)
    save(gateway, config("ann"))
    assert "Would bring back a key of identity:bob" in gateway.run("restore", "old.bin", "--dry-run").stdout
    refusal = gateway.run("restore", "old.bin", "--replace")
    assert (refusal.returncode, "--yes" in refusal.stderr) == (1, True)
    before = gateway.output().count("Deleted identities/bob")
    assert gateway.run("restore", "old.bin", "--replace", "--yes").returncode == 0
    wait_until(lambda: gateway.output().count("Deleted identities/bob") > before)
    wait_until(lambda: not is_admitted(gateway, "bob"))


def test_a_file_under_a_new_path_prunes_and_one_that_is_cut_short_waits_across_a_restart(gateway):
    gateway.process.stop()
    gateway.file = gateway.file.rename(gateway.folder / "renamed.yaml")
    gateway.write(config("ann"))
    gateway.start()
    assert not is_admitted(gateway, "bob")
    gateway.process.stop()
    gateway.write(config("ann").partition("  - {name: careful")[0])
    gateway.start()
    assert "may have been cut short, and its change to policies/careful" in fault(gateway)
    assert gateway.run("apply", gateway.file, "--prune").stdout.startswith("Deleted policies/careful")
    wait_until(lambda: not fault(gateway))


def test_old_secrets_leave_the_configs_folder_and_a_hung_backend_holds_back_no_address(tmp_path):
    project, state = tmp_path / "project", {"XDG_STATE_HOME": str(tmp_path / "state")}
    old = load_tokens(project / "data", generate=True)
    data = (project / "data").rename(project / ".toolway")
    hung = {"name": "hung", "command": [sys.executable, "-c", "import time; time.sleep(600)"]}
    (project / "toolway.yaml").write_text(json.dumps({"backends": [hung]}))
    with Process([*TOOLWAY, "up", "--listen", free_port()], project, state) as up:
        up.expect(lambda: "mcpServers" in up.output())
        assert "still waits for the tools of hung" in up.output()
        assert toolway("admin-token", cwd=project, env=state).stdout.strip() == old.admin
    key = secret_file(data, "default.key").read_text()
    inside = b"".join(path.read_bytes() for path in project.rglob("*") if path.is_file())
    assert not [one for one in (key, old.admin, old.cluster, old.secret_key) if one.encode() in inside]
    assert load_tokens(project.rename(tmp_path / "renamed") / ".toolway", generate=False) == old


@pytest.mark.parametrize("room", [0, 1000])
def test_up_on_a_full_disk_says_so_and_leaves_nothing(tmp_path, room):
    done = on_full_disk(room, "up", "--listen", free_port(), cwd=tmp_path)
    assert (done.returncode, "Traceback" in done.stderr, "Cannot" in done.stderr) == (1, False, True), (
        done.stderr
    )
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_export_on_a_full_disk_says_so_and_keeps_the_last_backup(gateway, tmp_path):
    (tmp_path / "b.bin").write_bytes(b"old")
    done = on_full_disk(100, "export", "b.bin", "--control", gateway.control, cwd=tmp_path, env=gateway.env)
    assert (done.returncode, done.stderr) == (1, "Error: Cannot write b.bin: File too large.\n")
    assert (os.listdir(tmp_path), (tmp_path / "b.bin").read_bytes()) == (["b.bin"], b"old")


def on_full_disk(room, *words, cwd, env=None):
    """A limit on the size of files makes writes fail as a full disk does."""
    return subprocess.run(
        [*TOOLWAY, *map(str, words)],
        cwd=cwd,
        env=environment(cwd, (env or {}) | {"PYTHONDONTWRITEBYTECODE": "1"}),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
        timeout=120,
    )
