"""What can be known of the image without a container engine."""

import json
import re
import shutil
import subprocess
import tomllib
import zipfile

from controlplane.console.web import STATIC
from tests.support.containers import DEPLOY, answers
from tests.support.gateway import TOOLWAY, Process, free_port
from tests.support.needs import ROOT, program

RECIPE = (DEPLOY / "Dockerfile").read_text()
PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["root_packages"]


def given(instruction):
    return re.findall(rf"^{instruction} (?!--from)(.*)", RECIPE, re.MULTILINE)


def test_the_files_that_it_copies_build_a_wheel_with_every_package_and_the_console(tmp_path):
    for *sources, target in map(str.split, given("COPY")):
        for source in sources:
            (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, tmp_path / target)
    subprocess.run([program("uv"), "build", "--quiet", "--wheel"], cwd=tmp_path, check=True)
    held = set(zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).namelist())
    wanted = [*(ROOT / name / "__init__.py" for name in PACKAGES), *STATIC.rglob("*.*")]
    assert {str(path.relative_to(ROOT)) for path in wanted} <= held


def test_it_runs_as_the_user_that_the_chart_expects():
    [user] = given("USER")
    assert user == "10001:10001" and "--uid 10001" in RECIPE
    assert "runAsUser: 10001" in (DEPLOY / "helm/toolway/templates/_helpers.tpl").read_text()
    assert given("FROM")[-2:] == ["runtime AS engines", "runtime AS toolway"]


def test_its_default_command_becomes_ready_and_ends_cleanly(tmp_path):
    port = free_port()
    words = [word.replace("0.0.0.0:8400", f"127.0.0.1:{port}") for word in json.loads(given("CMD")[0])]
    with Process([*TOOLWAY, *words], tmp_path, {"TOOLWAY_DATA_DIR": str(tmp_path)}) as process:
        process.expect(lambda: answers(f"http://127.0.0.1:{port}/readyz"))
        assert process.stop() == 0
