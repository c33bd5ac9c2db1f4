"""A revocation holds on every worker, for sessions, streams and calls that are already open."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from tests.access.kit import Admin, Backends, Client
from tests.support.gateway import Cluster, wait_until
from tests.support.servers.authority import Authority

KEY, NEW_KEY = "the-key-of-ada-" * 2, "the-new-key-of-ada"
ADA = {"name": "ada", "api_key": {"value": KEY}}
ALL = {"name": "all", "subjects": ["authenticated"], "allow": ["*"]}


@pytest.fixture(scope="module")
def backends():
    with Backends() as server:
        yield server


@pytest.fixture(scope="module")
def cluster(backends):
    with Cluster({"backends": [backends.config("bank")]}, retrievals=0) as made:
        made.admin = Admin(made)
        yield made


@pytest.fixture
def pool(backends):
    backends.calls.clear()
    backends.release.clear()
    threads = ThreadPoolExecutor(8)
    yield threads
    backends.release.set()
    threads.shutdown(wait=False)


def open_streams(clients, pool):
    """For each client, the lines of its GET stream so far, and a future that ends with the stream."""
    streams = []
    for client in clients:
        assert client.names()
        reply, lines = client.http.send(client.http.build_request("GET", client.url), stream=True), []
        assert reply.status_code == 200
        streams.append(
            (lines, pool.submit(lambda r=reply, seen=lines: [seen.append(x) for x in r.iter_lines()]))
        )
    return streams


def hold_calls(clients, pool, backends):
    calls = [pool.submit(client.call, "bank__refund", hold=True) for client in clients]
    wait_until(lambda: len(backends.calls) == len(clients))
    return calls


def test_a_revoked_key_ends_its_streams_calls_and_sessions(cluster, backends, pool):
    cluster.admin.apply(identities=[ADA], policies=[ALL])
    clients = [Client(url, KEY) for url in cluster.urls]
    streams, calls = open_streams(clients, pool), hold_calls(clients, pool, backends)
    cluster.admin.apply(policies=[ALL])
    assert [client.call("bank__refund")["status"] for client in clients] == [401, 401]
    assert all(ended.result(60) for _, ended in streams)
    assert all("revoked" in str(call.result(60)) for call in calls)


def test_a_stream_that_another_worker_forwards_ends_too(cluster, pool):
    cluster.admin.apply(identities=[ADA], policies=[ALL])
    client = Client(cluster.urls[0], KEY)
    assert client.names()
    client.url = cluster.urls[1]
    ((_, ended),) = open_streams([client], pool)
    cluster.admin.apply(policies=[ALL])
    assert ended.result(60)


def test_a_withdrawn_policy_stops_calls_and_tells_open_streams(cluster, backends, pool):
    cluster.admin.apply(identities=[ADA], policies=[ALL])
    clients = [Client(url, KEY) for url in cluster.urls]
    streams, calls = open_streams(clients, pool), hold_calls(clients, pool, backends)
    cluster.admin.apply(identities=[ADA], policies=[ALL | {"allow": ["bank__read_*"]}])
    assert [client.names() for client in clients] == [["bank__read_balance"]] * 2
    assert all("revoked" in str(call.result(60)) for call in calls)
    wait_until(lambda: all("tools/list_changed" in str(lines) for lines, _ in streams))
    cluster.admin.apply()


def test_a_session_carries_on_under_a_new_key_while_the_old_one_expires(cluster, pool):
    cluster.admin.apply(identities=[ADA], policies=[ALL])
    clients = [Client(url, KEY) for url in cluster.urls]
    streams = open_streams(clients, pool)
    old = {"key": {"value": KEY}, "expires": datetime.fromtimestamp(time.time() + 2, UTC).isoformat()}
    cluster.admin.apply(identities=[ADA | {"api_key": {"value": NEW_KEY}, "api_keys": [old]}], policies=[ALL])
    assert all(ended.result(60) for _, ended in streams)
    for client in clients:
        assert client.call("bank__refund")["status"] == 401
        client.http.headers["authorization"] = f"Bearer {NEW_KEY}"
        assert client.text("bank__refund") == "done for anyone"


def test_a_removed_issuer_ends_its_callers_streams(cluster, pool):
    with Authority() as authority:
        issuer = {"name": "corp", "url": authority.url, "audiences": ["toolway"]}
        cluster.admin.apply(issuers=[issuer], policies=[ALL])
        clients = [Client(url, authority.jwt()) for url in cluster.urls]
        streams = open_streams(clients, pool)
        cluster.admin.apply(policies=[ALL])
        assert all(ended.result(60) for _, ended in streams)
        assert [client.call("bank__refund")["status"] for client in clients] == [401, 401]


@pytest.mark.parametrize("left", [{"identities": [ADA]}, {"policies": [ALL]}], ids=["policy", "identity"])
def test_a_call_that_outlasts_its_key_runs_on_until_its_caller_is_revoked(cluster, backends, pool, left):
    cluster.admin.apply(identities=[ADA], policies=[ALL])
    client = Client(cluster.url, KEY)
    assert client.names()
    # A call keeps the expiry that it began with, so this must be short, and may pass before the call.
    for seconds in (1, 5, 30):
        ends = datetime.fromtimestamp(time.time() + seconds, UTC).isoformat()
        cluster.admin.apply(identities=[ADA | {"expires": ends}], policies=[ALL])
        call = pool.submit(client.call, "bank__refund", hold=True)
        wait_until(lambda call=call: backends.calls or call.done())
        if backends.calls:
            break
    wait_until(lambda: client.call("bank__read_balance").get("status") == 401)
    cluster.admin.apply(identities=[ADA | {"expires": ends, "groups": ["new"]}], policies=[ALL])
    assert not call.done()
    cluster.admin.apply(**{k: [ADA | {"expires": ends}] if k == "identities" else v for k, v in left.items()})
    assert "revoked" in str(call.result(30))


def test_a_new_condition_stops_only_the_running_calls_that_break_it(cluster, backends, pool):
    cluster.admin.apply(identities=[ADA], policies=[ALL])
    small, large = (
        pool.submit(Client(cluster.url, KEY).call, "bank__refund", hold=True, amount=n) for n in (5, 500)
    )
    wait_until(lambda: len(backends.calls) == 2)
    cluster.admin.apply(identities=[ADA], policies=[ALL | {"when": "args.amount <= 100"}])
    assert "revoked" in str(large.result(60))
    backends.release.set()
    assert "done" in str(small.result(60))
