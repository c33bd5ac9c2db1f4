"""Trial calls and searches, asked of a control plane that no member is connected to."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.control import allow, identity
from tests.support.gateway import Cluster, free_port, wait_until
from tests.support.needs import program
from tests.support.servers.etcd import Etcd
from tests.support.servers.scripted import Scripted
from tests.support.wire import MODERN, Wire
from toolway.cluster.limits import MAX_TRIAL_BYTES

ANN, ANNS_KEY = "identity:ann", "the-api-key-of-ann"


@pytest.fixture(scope="module")
def cluster():
    with Etcd() as etcd, Scripted() as server:
        config = {
            "backends": [
                {"name": "desk", "urls": [server.url]},
                {"name": "own", "urls": [server.url], "credential": {"user_secret": {}}},
            ],
            "identities": [identity("ann", scopes=["count"]), identity("old", expires="2001-01-01")],
            "policies": [
                allow("all", subject=ANN),
                {"name": "small", "subjects": [ANN], "deny": ["desk__echo"], "when": "args.n > 9"},
            ],
        }
        flags = ["--audit-log", "worker.log"]
        with Cluster(config, etcd=etcd.urls[0], workers=1, worker_flags=flags) as cluster:
            port = free_port()
            far = ["--listen", f"127.0.0.1:{port}", "--console-listen", f"127.0.0.1:{port + 1}"]
            store = ["--etcd", etcd.urls[0], "--etcd-prefix", f"/{cluster.folder.name}/"]
            plane = cluster.spawn("control", *far, *store, "--audit-log", "control.log")
            plane.expect(lambda: "Control plane on" in plane.output())
            headers = {"authorization": f"Bearer {cluster.admin_token}"}
            url = f"http://127.0.0.1:{port + 1}/api/"
            with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=90) as cluster.api:
                wait_until(lambda: len(cluster.api.post("GetStatus").json()["members"]) == 2)
                cluster.server, cluster.etcd, cluster.config = server, etcd, config
                yield cluster


def trial(cluster, tool, arguments="", **caller):
    request = {"tool": tool, "arguments": arguments} | (caller or {"subject": ANN})
    return cluster.api.post("TryCall", json=request).json()


def text(answer):
    return json.loads(answer["result"])["content"][0]["text"]


def audited(cluster, file, **wanted):
    def found():
        lines = [json.loads(line) for line in (cluster.folder / file).read_text().splitlines()]
        return [line for line in lines if wanted.items() <= line.items()]

    return wait_until(found, f"an audit line with {wanted}")


def test_a_trial_runs_once_is_audited_twice_and_leaves_nothing_readable_in_the_store(cluster):
    before = cluster.server.runs["echo"]
    answer = trial(cluster, "desk__echo", '{"n": 1, "word": "confidential"}')
    assert (answer["outcome"], answer["subject"], answer["policy"]) == ("ok", ANN, "all")
    assert "confidential" in answer["result"]
    assert cluster.server.runs["echo"] == before + 1
    audited(cluster, "worker.log", subject=ANN, name="desk__echo", outcome="ok", trial=True)
    audited(cluster, "control.log", subject="admin#1", method="TryCall", name="tools/desk__echo", caller=ANN)
    command = [program("etcdctl"), "--endpoints", cluster.etcd.urls[0], "get", "--prefix", "/"]
    stored = subprocess.check_output(command, env=os.environ | {"ETCDCTL_API": "3"})
    assert b"notes/trial-result" in stored and b"confidential" not in stored


def test_what_the_caller_may_not_do_does_not_run(cluster):
    before = cluster.server.runs.copy()
    for tool, arguments, caller, outcome, words in (
        ("desk__echo", '{"n": 10}', {}, "denied", "small"),
        ("desk__echo", "", {"subject": "anonymous"}, "denied", "Unknown tool"),
        ("desk__echo", "", {"subject": "identity:nobody"}, "refused", "names no identity"),
        ("desk__echo", "", {"subject": "identity:old"}, "refused", "expired"),
        ("desk__echo", "", {"key": "wrong"}, "refused", "not valid"),
        ("desk__echo", "[1]", {}, "refused", "not a JSON object"),
        ("own__connect", "", {}, "refused", "the user's key"),
    ):
        answer = trial(cluster, tool, arguments, **caller)
        assert answer["outcome"] == outcome and words in answer["error"] + answer["policy"], answer
    assert cluster.server.runs == before


def test_a_key_says_who_calls_and_is_not_logged(cluster):
    assert trial(cluster, "desk__numbers", key=ANNS_KEY)["subject"] == ANN
    audited(cluster, "control.log", name="tools/desk__numbers", caller=ANN)
    assert ANNS_KEY not in (cluster.folder / "control.log").read_text()


def test_a_trial_neither_touches_the_callers_backend_state_nor_leaves_any(cluster):
    agent = Wire(next(iter(cluster.workers)), MODERN, key=ANNS_KEY)
    assert agent.text("desk__count") == "1"
    open_sessions = set(cluster.server.sessions)
    assert [text(trial(cluster, "desk__count")) for _ in range(2)] == ["1", "1"]
    assert agent.text("desk__count") == "2"
    wait_until(lambda: set(cluster.server.sessions) <= open_sessions, "the trials' sessions to end")


def test_sizes_past_the_limit_are_named(cluster):
    refusal = trial(cluster, "desk__echo", json.dumps({"n": 1, "text": "x" * MAX_TRIAL_BYTES}))
    assert "Send larger ones over MCP" in refusal["message"]
    answer = trial(cluster, "desk__large", json.dumps({"size": MAX_TRIAL_BYTES}))
    assert (answer["outcome"], answer["result"]) == ("ok", "") and "a trial shows" in answer["error"]


def test_search_shows_each_subject_only_its_own_tools(cluster):
    def found(subject):
        return cluster.api.post("ExplainSearch", json={"query": "echo", "asSubject": subject})

    assert found(ANN).json()["tools"][0]["name"] == "desk__echo"
    assert found("anonymous").json()["tools"] == []
    assert found("identity:nobody").is_client_error


def test_a_running_trial_outlasts_other_changes_and_ends_with_its_policy(cluster):
    with ThreadPoolExecutor() as threads:
        running = threads.submit(trial, cluster, "desk__hang")
        wait_until(lambda: cluster.server.runs["hang"])
        cluster.api.post("CreateIdentity", json={"identity": identity("new")}).raise_for_status()
        cluster.api.post("WaitForVersion").raise_for_status()
        assert trial(cluster, "desk__count")["outcome"] == "ok" and not running.done()
        denial = {"name": "no-hang", "subjects": [ANN], "deny": ["desk__hang"]}
        cluster.api.post("CreatePolicy", json={"policy": denial}).raise_for_status()
        assert "revoked" in running.result()["error"]


def test_trials_go_on_after_the_workers_control_plane_restarts(cluster):
    [(port, plane)] = cluster.controls.items()
    plane.stop()
    cluster.start_control(port)
    request = {"tool": "desk__count", "subject": ANN}
    wait_until(lambda: cluster.api.post("TryCall", json=request).json().get("outcome") == "ok")
    assert "Traceback" not in next(iter(cluster.workers.values())).output()
