"""What a session has under way, or has gathered, when its worker goes."""

import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from dataplane.methods.subscriptions import MAX_URI_CHARACTERS
from tests.support.gateway import OPEN_TO_ALL, Cluster, wait_until
from tests.support.servers.scripted import Scripted
from tests.support.wire import Wire


@pytest.fixture(scope="module")
def site():
    with Scripted() as old:
        config = {"backends": [{"name": "old", "urls": [old.url]}], "policies": OPEN_TO_ALL}
        with Cluster(config, workers=1, retrievals=0, worker_flags=["--drain-seconds", "120"]) as cluster:
            yield SimpleNamespace(cluster=cluster, old=old, stayer=next(iter(cluster.workers)))


@pytest.fixture
def leaver(site):
    port = site.cluster.start_worker()
    wait_until(lambda: site.cluster.members("worker") == 2)
    yield port
    site.cluster.workers[port].kill()
    wait_until(lambda: site.cluster.members("worker") == 1)


def unread(client, body):
    """Send a request, and leave its response for later."""
    return ThreadPoolExecutor(1).submit(lambda: list(client.http(body=body)))


def hang(request_id):
    return {"jsonrpc": "2.0", "id": request_id, "method": "tools/call", "params": {"name": "old__hang"}}


def test_a_cancellation_reaches_a_call_that_a_draining_worker_still_runs(site, leaver):
    client, began, ended = Wire(leaver), site.old.runs["hang"], site.old.runs["hang ended"]
    stream = client.http("GET")
    unread(client, hang(7))
    wait_until(lambda: site.old.runs["hang"] > began)
    site.cluster.workers[leaver].child.send_signal(signal.SIGTERM)
    # The stream ends when the session is handed over.
    list(stream)
    client.port = site.stayer
    assert client.send(method="notifications/cancelled", params={"requestId": 7}) == 202
    wait_until(lambda: site.old.runs["hang ended"] > ended, "the cancellation", 20)


def test_each_call_of_a_batch_hears_that_its_worker_was_lost(site, leaver):
    client, began = Wire(leaver, "2025-03-26"), site.old.runs["hang"]
    client.port = site.stayer
    messages = unread(client, [hang(1), hang(2)])
    wait_until(lambda: site.old.runs["hang"] == began + 2)
    site.cluster.workers[leaver].kill()
    replies = [one for sent in messages.result() for one in (sent if isinstance(sent, list) else [sent])]
    assert {reply["id"]: reply["error"]["code"] for reply in replies} == {1: -31001, 2: -31001}


def test_subscriptions_never_crowd_a_sessions_state_out_of_its_record(site, leaver):
    client = Wire(leaver, path="/mcp/old")
    for number in range(140):
        uri = f"note://{number}/".ljust(MAX_URI_CHARACTERS, "x")
        if "error" in client.start("resources/subscribe", uri=uri).reply():
            break
    # The backend forgets the session, so the binding changes after the record has grown.
    site.old.sessions.clear()
    wait_until(lambda: client.text("count") == "1")
    site.cluster.workers[leaver].kill()
    client.port = site.stayer
    assert client.text("count") == "2"
