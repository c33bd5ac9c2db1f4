"""Several workers, with every request free to land on any of them."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.gateway import Cluster, is_ready, wait_until
from tests.support.servers.scripted import Scripted
from tests.support.wire import MODERN, Wire

LEGACY = "2025-11-25"
KEY = "k" * 40
ASKABLE = {"elicitation": {}}
PICK = {"action": "accept", "content": {"pick": "a"}}
both_clients = pytest.mark.parametrize("revision", [LEGACY, MODERN])
_distinct = itertools.count()


@pytest.fixture(scope="module")
def running():
    with Scripted() as old:
        config = {
            "backends": [{"name": "old", "urls": [old.url]}],
            "identities": [{"name": "agent", "api_key": {"env": "KEY"}}],
            "policies": [{"name": "all", "subjects": ["identity:agent"], "allow": ["*"]}],
        }
        with Cluster(config, {"KEY": KEY}, workers=3, retrievals=0) as cluster:
            yield SimpleNamespace(cluster=cluster, old=old, config=config)


@pytest.fixture
def site(running):
    """Each test starts with three live workers that know each other."""
    cluster = running.cluster
    for port, process in cluster.workers.items():
        if process.child.poll() is not None:
            cluster.start_worker(port)
    wait_until(lambda: cluster.members("worker") == 3)
    running.ports = list(cluster.workers)
    yield running
    for process in cluster.workers.values():
        assert "Traceback" not in process.output(), process.output()


def client_of(port, revision=LEGACY, **options):
    """Distinct capabilities give a modern client an implicit session of its own."""
    capabilities = ASKABLE | {"experimental": {str(next(_distinct)): {}}}
    return Wire(port, revision, key=KEY, capabilities=capabilities, **options)


def count_on(client, ports):
    return [int(client.text("old__count")) for client.port in ports]


@both_clients
def test_a_session_keeps_its_state_on_every_worker(site, revision):
    assert count_on(client_of(site.ports[0], revision), site.ports * 2) == [1, 2, 3, 4, 5, 6]


def test_workers_that_meet_a_new_modern_caller_at_once_start_one_session(site):
    first = client_of(site.ports[0], MODERN)
    clients = [Wire(port, MODERN, key=KEY, capabilities=first.capabilities) for port in site.ports * 3]
    with ThreadPoolExecutor(len(clients)) as pool:
        assert sorted(pool.map(lambda client: int(client.text("old__count")), clients)) == [*range(1, 10)]


def test_answers_cancellations_streams_and_delete_reach_the_owner(site):
    first, second, third = site.ports
    client = client_of(first)
    client.port = second
    call = client.start("tools/call", name="old__ask")
    client.port = third
    client.send(id=next(call)["id"], result=PICK)
    assert call.reply()["result"]["content"][0]["text"] == "a"

    stream = client.http("GET")
    client.request("resources/subscribe", uri="old+note://one")
    site.old.announce("notifications/resources/updated", uri="note://one")
    assert next(stream)["params"] == {"uri": "old+note://one"}

    started, ended = site.old.runs["hang"], site.old.runs["hang ended"]
    with ThreadPoolExecutor(1) as pool:
        hanging = pool.submit(lambda: list(client.start("tools/call", id="h", name="old__hang")))
        wait_until(lambda: site.old.runs["hang"] > started)
        client.port = second
        client.send(method="notifications/cancelled", params={"requestId": "h"})
        assert hanging.result() == []
    wait_until(lambda: site.old.runs["hang ended"] > ended)

    assert client.http("DELETE").status == 200
    assert list(stream) == []
    assert [client.start("ping").status for client.port in site.ports] == [404] * 3


def test_a_parked_call_is_continued_and_a_modern_call_cancelled_from_any_worker(site):
    client, before = client_of(site.ports[0], MODERN), site.old.runs["ask"]
    result = client.call("old__ask", {"times": 3})
    for client.port in site.ports:
        answers = dict.fromkeys(result["inputRequests"], PICK)
        result = client.call(
            "old__ask", {"times": 3}, inputResponses=answers, requestState=result["requestState"]
        )
    assert (result["content"][0]["text"], site.old.runs["ask"]) == ("a,a,a", before + 1)
    client.timeout = 0.3
    for client.port in site.ports:
        with pytest.raises(TimeoutError):
            client.start("tools/call", name="old__hang")
    wait_until(lambda: site.old.runs["hang ended"] == site.old.runs["hang"])


def test_the_posts_of_an_sse_client_reach_its_stream(site):
    client = client_of(site.ports[0], None)
    stream = client.http("GET", path="/sse")
    client.path = next(stream)
    client.start("initialize", protocolVersion="2024-11-05")
    next(stream)
    for number, client.port in enumerate(site.ports, 1):
        assert client.start("tools/call", name="old__count").status == 202
        assert next(stream)["result"]["content"][0]["text"] == str(number)


def test_state_subscriptions_and_log_level_outlive_their_worker(site):
    first, *others = site.ports
    client, closed = client_of(first), client_of(first)
    moderns = [client_of(first, MODERN) for _ in range(6)]
    for one in (client, *moderns):
        assert count_on(one, site.ports) == [1, 2, 3]
    client.request("resources/subscribe", uri="old+note://two")
    client.request("logging/setLevel", level="error")
    closed.http("DELETE")
    started = site.old.runs["hang"]
    with ThreadPoolExecutor(1) as pool:
        cut_off = pool.submit(client.error, "tools/call", name="old__hang")
        wait_until(lambda: site.old.runs["hang"] > started)
        site.cluster.workers[first].kill()
        assert "may have run" in cut_off.result()["message"]
    assert site.old.runs["hang"] == started + 1
    for one in (client, *moderns):
        assert count_on(one, others) == [4, 5]
    assert [
        message["params"]["level"] for message in list(client.start("tools/call", name="old__chatter"))[:-1]
    ] == ["error"]
    closed.port = others[0]
    assert closed.start("ping").status == 404
    subscribed = len(site.old.seen("resources/subscribe"))
    stream = client.http("GET")
    wait_until(lambda: len(site.old.seen("resources/subscribe")) > subscribed)
    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(lambda: next(m for m in stream if m["method"].endswith("updated")))
        wait_until(
            lambda: site.old.announce("notifications/resources/updated", uri="note://two") or update.done()
        )
        assert update.result()["params"] == {"uri": "old+note://two"}


def test_a_frozen_owner_loses_its_session_and_defers_once_it_thaws(site):
    first, second, third = site.ports
    client = client_of(first)
    assert count_on(client, [first]) == [1]
    site.cluster.workers[first].send(signal.SIGSTOP)
    try:
        client.port = second
        assert client.request("ping") == {}
        assert count_on(client, [second, third]) == [2, 3]
    finally:
        site.cluster.workers[first].send(signal.SIGCONT)
    assert count_on(client, site.ports) == [4, 5, 6]


def test_a_draining_worker_finishes_its_calls_and_hands_over(site):
    first, second, third = site.ports
    client = client_of(first)
    assert count_on(client, [first]) == [1]
    asking = client.start("tools/call", name="old__ask")
    question, leaving = next(asking), site.cluster.workers[first]
    leaving.child.terminate()
    wait_until(lambda: not is_ready(first))
    expected = itertools.count(2)

    def keeps_counting():
        assert count_on(client, [second, third]) == [next(expected), next(expected)]
        try:
            return is_ready(first)
        except OSError:
            return True

    wait_until(keeps_counting)
    for _ in range(20):
        keeps_counting()
    client.send(id=question["id"], result=PICK)
    assert asking.reply()["result"]["content"][0]["text"] == "a"
    wait_until(lambda: keeps_counting() and leaving.child.poll() is not None)
    assert leaving.child.returncode == 0


def test_without_the_store_calls_go_on_and_a_lost_owner_gives_503_and_not_404(site):
    [(port, control)] = site.cluster.controls.items()
    first, second, third = site.ports
    known, orphan = client_of(first, MODERN), client_of(first)
    assert count_on(known, [first]) == count_on(orphan, [first]) == [1]
    control.kill()
    try:
        assert count_on(known, site.ports) == [2, 3, 4]
        for revision in (LEGACY, MODERN):
            assert count_on(client_of(second, revision), site.ports) == [1, 2, 3]
        site.cluster.workers[first].kill()
        orphan.port = third
        refusal = orphan.start("tools/call", name="old__count")
        assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
    finally:
        site.cluster.start_control(port)
    wait_until(lambda: orphan.start("ping").status == 200)
    assert count_on(orphan, [third, second]) == [2, 3]


@pytest.mark.parametrize("spread", [False, True])
def test_a_callers_rate_holds_whichever_workers_their_calls_reach(site, spread):
    limit = {"name": "few", "rate": f"{20 + spread}/day"}
    site.cluster.apply(site.config | {"limits": [limit]})
    try:
        clients = [client_of(site.ports[number % 3 * spread], MODERN) for number in range(6)]
        with ThreadPoolExecutor(6) as pool:
            results = pool.map(lambda client: [client.call("old__echo") for _ in range(10)], clients)
        passed = sum(not result.get("isError") for each in results for result in each)
        assert 19 + spread <= passed <= 20 + spread
    finally:
        site.cluster.apply(site.config)
