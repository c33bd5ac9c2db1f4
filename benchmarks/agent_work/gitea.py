"""A real Gitea on loopback, with a repository of 500 issues and a large build log."""

import base64
import contextlib
import os
import random
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx

from tests.support.gateway import free_port, is_listening, wait_until

OWNER, REPO, ISSUES, LOG_LINES = "ada", "app", 500, 20_000
FAILURE = "ERROR test_refund_rounding failed: expected 1999, got 2000"
_WORDS = (
    "cart",
    "login",
    "refund",
    "search",
    "export",
    "upload",
    "invoice",
    "timeout",
    "crashes",
    "slowly",
    "after",
    "with",
    "when",
    "empty",
    "large",
)
_SETTINGS = """
WORK_PATH = {folder}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
[security]
INSTALL_LOCK = true
[cron.update_checker]
ENABLED = false
"""


@contextlib.contextmanager
def gitea(program):
    """Gives a client of its API, which is signed in as the owner."""
    with tempfile.TemporaryDirectory() as folder:
        port, settings = free_port(), Path(folder, "app.ini")
        settings.write_text(_SETTINGS.format(folder=folder, port=port))
        env = {"HOME": folder, "PATH": f"{Path(program).parent}{os.pathsep}{os.environ['PATH']}"}
        options = {"env": env, "cwd": folder, "text": True}
        # Gitea does not run as root.
        if os.geteuid() == 0:
            options["user"] = "nobody"
            for path in (folder, settings):
                shutil.chown(path, "nobody")

        def run(*words):
            return subprocess.check_output([program, "--config", settings, *words], **options)

        run("migrate")
        user = ("--username", OWNER, "--email", "ada@example.com", "--password", secrets.token_hex(16))
        run("admin", "user", "create", *user, "--must-change-password=false")
        token = run(
            "admin", "user", "generate-access-token", "-u", OWNER, "--scopes", "all", "--raw"
        ).split()[-1]
        server = subprocess.Popen(
            [program, "--config", settings, "web"], stdout=subprocess.DEVNULL, **options
        )
        try:
            wait_until(lambda: is_listening(port), "Gitea")
            with httpx.Client(
                base_url=f"http://127.0.0.1:{port}/api/v1",
                headers={"Authorization": f"Bearer {token}"},
                event_hooks={"response": [httpx.Response.raise_for_status]},
                timeout=120,
                trust_env=False,
            ) as api:
                yield api
        finally:
            server.terminate()
            server.wait()


def fill(api):
    """Gives each issue's label, by the issue's number."""
    dice, repo = random.Random(1), f"/repos/{OWNER}/{REPO}"
    api.post("/user/repos", json={"name": REPO, "auto_init": True})
    weights = {"bug": 40, "feature": 35, "docs": 20, "stale": 3, "security": 2}
    ids = {
        name: api.post(f"{repo}/labels", json={"name": name, "color": "#888888"}).json()["id"]
        for name in weights
    }
    labels = dict(enumerate(dice.choices([*weights], [*weights.values()], k=ISSUES), 1))
    for label in labels.values():
        title, body = (" ".join(dice.choices(_WORDS, k=words)) for words in (6, 40))
        api.post(f"{repo}/issues", json={"title": title, "body": body, "labels": [ids[label]]})
    lines = [
        f"INFO test_{'_'.join(dice.choices(_WORDS, k=3))} passed in {dice.randrange(900)} ms"
        for _ in range(LOG_LINES)
    ]
    lines[LOG_LINES // 2] = FAILURE
    api.post(
        f"{repo}/contents/build.log", json={"content": base64.b64encode("\n".join(lines).encode()).decode()}
    )
    return labels
