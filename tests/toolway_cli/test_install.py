"""The demo runs from what a user installs, with the checkout out of reach."""

import json
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.gateway import Process, environment, free_port
from tests.support.needs import ROOT, program


def run(*command, cwd, env=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def from_wheel(uv, tmp_path):
    run(uv, "build", "--wheel", "--out-dir", tmp_path / "dist", cwd=ROOT)
    return next((tmp_path / "dist").glob("*.whl"))


def from_git(uv, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}@{run(program('git'), 'rev-parse', 'HEAD', cwd=ROOT).strip()}"


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_the_demo_runs_when_installed(tmp_path, source):
    uv, venv = program("uv"), tmp_path / "venv"
    run(uv, "venv", "--python", sys.executable, venv, cwd=tmp_path)
    run(uv, "pip", "install", "--python", venv, "--no-deps", source(uv, tmp_path), cwd=tmp_path)
    # The libraries are borrowed. A path added this way does not bring the editable checkout with it.
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    toolway = shutil.which("toolway", path=venv / "bin")
    assert str(venv) in run(venv / "bin/python", "-c", "import toolway_cli; print(toolway_cli)", cwd=tmp_path)

    with Process([toolway, "demo", "--listen", free_port()], tmp_path) as demo:
        demo.expect(lambda: "toolway is ready" in demo.output())
        env = environment(tmp_path)
        assert "shop__refundOrder" in run(toolway, "search", "refund", cwd=tmp_path, env=env)
        assert json.loads(run(toolway, "call", "shop__getSalesReport", cwd=tmp_path, env=env))["orders"] == 3
        assert "Replicas" in run(toolway, "schema", cwd=tmp_path, env=env)
