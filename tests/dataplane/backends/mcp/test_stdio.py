import asyncio
import json
import logging
import subprocess
import sys

import psutil
import pytest

from dataplane.backends.mcp.connections import connector, process_pool
from dataplane.errors import BackendError, Overloaded
from tests.support.backend_side import MODERN_CLIENT, Mounted, Recorder
from tests.support.needs import ROOT
from tests.support.servers.raw_http import until
from tests.support.servers.small_mcp import command

pytestmark = pytest.mark.anyio


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def pid_of(session):
    return json.loads(await session.call("about"))["pid"]


async def test_each_session_keeps_a_child_of_its_own():
    async with Mounted(command=command()) as mount:
        one, other = await mount.session(), await mount.session()
        assert [await session.call("count") for session in (one, one, other, one)] == ["1", "2", "1", "3"]


async def test_a_child_gets_only_the_environment_that_its_config_names(monkeypatch):
    monkeypatch.setenv("TOOLWAY_CLUSTER_TOKEN", "secret")
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", "/etc/company.pem")
    async with Mounted(command=command(), env={"GIVEN": {"value": "yes"}}) as mount:
        env = json.loads(await (await mount.session()).call("about"))["env"]
    assert env["GIVEN"] == "yes"
    assert "PATH" in env
    assert env["NODE_EXTRA_CA_CERTS"] == "/etc/company.pem"
    assert "TOOLWAY_CLUSTER_TOKEN" not in env


async def test_trace_context_goes_in_meta():
    async with Mounted(command=command()) as mount:
        exchange = Recorder(headers={"traceparent": "00-a-b-01", "x-other": "1"})
        about = json.loads(await (await mount.session()).call("about", exchange))
    assert about["params"]["_meta"] == {"traceparent": "00-a-b-01"}


async def test_noise_breaks_nothing_and_reaches_the_log_without_secrets(caplog):
    caplog.set_level(logging.INFO)
    async with Mounted(command=command(), env={"TOKEN": {"value": "very-secret"}}) as mount:
        assert await (await mount.session()).call("noise", text="very-secret") == "[redacted]"
        await until(lambda: "small: to stderr ***" in caplog.text)
    assert "small: a banner" in caplog.text
    assert "very-secret" not in caplog.text


async def test_what_a_child_wrote_before_it_failed_to_start_is_told_to_admins_alone():
    script = 'echo "no folder /srv for $KEY" >&2; for n in 1 2 3 4 5; do echo "  at $n" >&2; done; exit 1'
    async with Mounted(command=["sh", "-c", script], env={"KEY": {"value": "first-line\n"}}) as mount:
        with pytest.raises(BackendError, match=r"status 1. It wrote:\n    no folder /srv for \*\*\*$"):
            await mount.backend.discover()
        with pytest.raises(BackendError, match="status 1") as failure:
            await (await mount.session()).call("count")
        assert "folder" not in str(failure.value)


async def test_a_result_over_the_limit_fails_its_call_alone(monkeypatch):
    monkeypatch.setattr("dataplane.backends.mcp.connections.stdio.MAX_REPLY_BYTES", 1 << 20)
    async with Mounted(command=command()) as mount:
        session = await mount.session()
        await session.call("count")
        with pytest.raises(BackendError, match="larger than 1 MiB"):
            await session.call("big", size=3 << 20)
        assert await session.call("count") == "2"


async def test_a_crash_fails_the_call_with_its_status_and_the_next_starts_a_new_child():
    async with Mounted(command=command()) as mount:
        session = await mount.session()
        await session.call("count")
        with pytest.raises(BackendError, match="exited with status 3") as failure:
            await session.call("crash")
        assert failure.value.sent
        assert await session.call("count") == "1"


async def test_state_lost_between_calls_is_reported_once():
    async with Mounted(command=command()) as mount:
        session = await mount.session()
        psutil.Process(await pid_of(session)).kill()
        await until(lambda: session.bindings[-1] is None)
        with pytest.raises(BackendError, match="is lost") as failure:
            await session.call("count")
        assert not failure.value.sent
        assert await session.call("count") == "1"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"command": ["/nowhere/server"]}, r"cannot be started \(server: No such file"),
        ({"command": ["true"], "cwd": "/nowhere"}, r"cannot be started \(`cwd`: No such file"),
        ({"command": ["sh", "-c", "exit 7"]}, "exited with status 7"),
    ],
)
async def test_a_command_that_does_not_start_says_why(fields, reason):
    async with Mounted(**fields) as mount:
        with pytest.raises(BackendError, match=reason):
            await mount.backend.discover()


async def test_a_failing_command_is_not_started_for_every_call(tmp_path, monkeypatch):
    monkeypatch.setattr("toolway.backoff.FIRST_SECONDS", 600)
    monkeypatch.setattr("toolway.backoff.LAST_SECONDS", 600)
    starts = tmp_path / "starts"
    async with Mounted(
        command=["sh", "-c", 'echo >>"$0"; exit 1', str(starts)], revision="2025-11-25"
    ) as mount:
        for _ in range(10):
            with pytest.raises(BackendError, match="exited with status 1"):
                await (await mount.session()).call("echo")
    assert starts.read_text() == "\n"


async def test_a_server_that_ignores_the_modern_probe_is_started_again_for_a_handshake(monkeypatch):
    monkeypatch.setattr(connector, "SILENT_PROBE_SECONDS", 0.2)
    deaf = ["sh", "-c", 'grep --line-buffered -v server/discover | "$@"', "sh", *command()]
    async with Mounted(command=deaf) as mount:
        assert await (await mount.session(MODERN_CLIENT)).call("echo", text="hi") == "hi"


async def test_children_are_bounded_and_the_longest_idle_gives_way(monkeypatch):
    monkeypatch.setattr(process_pool, "PLACE_SECONDS", 0.1)
    async with Mounted(command=command(), max_processes=2) as mount:
        first, second, third = [await mount.session() for _ in range(3)]
        oldest = await pid_of(first)
        await second.call("count")
        with pytest.raises(Overloaded, match="max_processes"):
            await third.call("count")
        monkeypatch.setattr(process_pool, "EVICTABLE_SECONDS", 0)
        monkeypatch.setattr(process_pool, "PLACE_SECONDS", 20)
        assert await third.call("count") == "1"
        assert is_gone(oldest)
        assert await second.call("count") == "2"


async def test_an_idle_child_ends_with_its_tree_and_the_next_call_starts_another():
    async with Mounted(command=command(), idle_timeout="0.3s") as mount:
        session = await mount.session()
        daemon = int(await session.call("daemon"))
        await until(lambda: is_gone(daemon))
        assert await session.call("count") == "1"


async def test_ended_sessions_leave_no_process_or_descriptor():
    me = psutil.Process()
    async with Mounted(command=command()) as mount:

        async def come_and_go():
            session = await mount.session()
            await session.call("count")
            await session.inner.close()

        await come_and_go()
        before = me.num_fds(), len(me.children())
        await asyncio.gather(*(come_and_go() for _ in range(4)))
        await until(lambda: me.num_fds() <= before[0] and len(me.children()) <= before[1])


WORKER = """
import asyncio, json
from tests.support.backend_side import Mounted
from tests.support.servers.small_mcp import command

async def main():
    session = await Mounted(command=["sh", "-c", '"$@"; sleep 600', "sh", *command()]).session()
    print(await session.call("daemon"), flush=True)
    await session.call("hang")

asyncio.run(main())
"""


async def test_no_descendant_outlives_a_killed_worker():
    with subprocess.Popen([sys.executable, "-c", WORKER], cwd=ROOT, stdout=subprocess.PIPE) as worker:
        try:
            daemon = int(worker.stdout.readline())
            tree = [process.pid for process in psutil.Process(worker.pid).children(recursive=True)]
        finally:
            worker.kill()
    assert daemon in tree
    assert len(tree) == 4
    await until(lambda: all(map(is_gone, tree)))
