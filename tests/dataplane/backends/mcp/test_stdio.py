import asyncio
import json
import logging
import subprocess
import sys

import psutil
import pytest

from dataplane.backends.mcp.connections import connector, process_pool
from dataplane.errors import BackendError, Overloaded
from dataplane.protocol.exchange import STATE_LOST
from tests.support.backend_side import MODERN_CLIENT, Mounted, Recorder
from tests.support.manual_clock import ManualClock
from tests.support.needs import ROOT
from tests.support.servers.raw_http import until
from tests.support.servers.small_mcp import command
from toolway.identity import Caller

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
        await until(lambda: session.bindings[-1] == STATE_LOST)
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


async def test_a_failing_command_is_started_once_for_each_pause_and_then_refused(tmp_path):
    clock, starts = ManualClock(), tmp_path / "starts"
    failing = ["sh", "-c", 'echo >>"$0"; exit 1', str(starts)]
    async with Mounted(command=failing, revision="2025-11-25", clock=clock) as mount:
        # Five failures make the pause longer than a call waits.
        for _ in range(5):
            await clock.advance(process_pool.MAX_PAUSE_SECONDS)
            with pytest.raises(BackendError, match=r"exited with status 1$"):
                await (await mount.session()).call("echo")
        for _ in range(10):
            with pytest.raises(BackendError, match=r"exited with status 1. It keeps failing"):
                await (await mount.session()).call("echo")
    assert starts.read_text() == "\n" * 5


async def test_a_server_that_ignores_the_modern_probe_is_started_again_for_a_handshake():
    clock = ManualClock()
    deaf = ["sh", "-c", 'grep --line-buffered -v server/discover | "$@"', "sh", *command()]
    async with Mounted(command=deaf, clock=clock) as mount:
        call = asyncio.create_task((await mount.session(MODERN_CLIENT)).call("echo", text="hi"))
        await clock.wait_out(connector.SILENT_PROBE_SECONDS)
        assert await call == "hi"


async def test_children_are_bounded_and_the_longest_idle_gives_way():
    clock = ManualClock()
    async with Mounted(command=command(), max_processes=2, clock=clock) as mount:
        first, second, third = [await mount.session() for _ in range(3)]
        oldest = await pid_of(first)
        await clock.advance(1)
        await second.call("count")
        waiting = asyncio.create_task(third.call("count"))
        await clock.wait_out(0)
        assert await waiting == "1"
        assert is_gone(oldest)
        assert await second.call("count") == "2"


async def test_an_idle_child_ends_with_its_tree_and_the_next_call_starts_another():
    clock = ManualClock()
    async with Mounted(command=command(), idle_timeout="90s", clock=clock) as mount:
        session = await mount.session()
        daemon = int(await session.call("daemon"))
        await clock.advance(90)
        await until(lambda: is_gone(daemon))
        with pytest.raises(BackendError, match="is lost"):
            await session.call("count")
        assert await session.call("count") == "1"


def of(name):
    exchange = Recorder()
    exchange.caller = Caller(f"identity:{name}")
    return exchange


async def test_a_newcomer_takes_the_child_of_the_caller_who_has_most_and_no_busy_one():
    clock = ManualClock()
    async with Mounted(command=command(), max_processes=3, clock=clock) as mount:
        bob, *anns, cy, dee = [await mount.session() for _ in range(5)]
        for session, name in zip((bob, *anns), ("bob", "ann", "ann"), strict=True):
            await session.call("count", of(name))
            await clock.advance(2)
        waiting = asyncio.create_task(cy.call("count", of("cy")))
        await clock.wait_out(0)
        assert (await waiting, await bob.call("count", of("bob"))) == ("1", "2")
        busy = [asyncio.create_task(one.call("hang", of("any"))) for one in (bob, anns[1], cy)]
        crowded_out = asyncio.create_task(dee.call("count", of("dee")))
        await clock.wait_out(30)
        with pytest.raises(Overloaded, match="max_processes"):
            await crowded_out
        for call in busy:
            call.cancel()


async def test_new_limits_hold_for_children_that_are_running():
    clock = ManualClock()
    async with Mounted(command=command(), max_processes=1, clock=clock) as mount:
        first, second = [await mount.session() for _ in range(2)]
        pid = await pid_of(first)
        mount.config.max_processes, mount.config.timeout.seconds = 2, 7
        mount.upstream.set_limits(mount.config)
        assert await pid_of(second) != pid == await pid_of(first)
        hanging = asyncio.create_task(second.call("hang"))
        await clock.advance(8)
        assert "within 7 s" in str(hanging.exception())
        mount.config.idle_timeout.seconds = 5
        mount.upstream.set_limits(mount.config)
        await until(lambda: is_gone(pid))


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
