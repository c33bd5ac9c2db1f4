"""Tasks of real servers: FastMCP has those of the extension, and the TypeScript SDK those of 2025-11-25."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.control import identity
from tests.support.gateway import PATIENCE, Cluster, Process, free_port, is_listening, wait_until
from tests.support.mcp_tools import installed, loopback_only, python_with_sdk
from tests.support.wire import META, MODERN, Wire

HERE = Path(__file__).parent
LEGACY = "2025-11-25"
TASKS = {"extensions": {META + "tasks": {}}}
FORMS = {"elicitation": {"form": {}}}
QUIET = {"FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_TELEMETRY_MODE": "off"}
RESEARCH = "lab__simulate-research-query"
KEYS = {name: identity(name)["api_key"]["value"] for name in ("rita", "sam")}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, jobs, lab = tmp_path_factory.mktemp("tasks"), free_port(), free_port()
    fastmcp = [installed("fastmcp/bin/python"), str(HERE / "fastmcp_server.py")]
    script = installed("npm/node_modules/@modelcontextprotocol/server-everything/dist/index.js")
    everything = [installed("node/bin/node"), script, "streamableHttp"]
    config = {
        "backends": [
            {"name": "jobs", "urls": [f"http://127.0.0.1:{jobs}/mcp"]},
            {
                "name": "child",
                "command": fastmcp,
                "env": {key: {"value": value} for key, value in QUIET.items()},
            },
            {"name": "hasty", "urls": [f"http://127.0.0.1:{jobs}/mcp"], "max_timeout": "3s", "timeout": "3s"},
            {"name": "lab", "urls": [f"http://127.0.0.1:{lab}/mcp"]},
        ],
        "guards": [
            {
                "name": "private",
                "subjects": ["identity:sam"],
                "inspect": ["results"],
                "find": ["email"],
                "action": "mask",
            },
            {"name": "names", "subjects": ["identity:sam"], "tools": ["jobs__greet"]}
            | {"inspect": ["arguments"], "fields": ["name"]},
            {"name": "notes", "tools": ["jobs__note"], "inspect": ["arguments"], "find": ["email"]},
        ],
        "approvals": [{"name": "notes", "tools": ["jobs__note"], "by": ["identity:sam"]}],
        "identities": [identity(name) for name in KEYS],
        "policies": [{"name": "all", "subjects": ["identity:rita", "identity:sam"], "allow": ["*"]}],
    }
    with (
        Process([*fastmcp, jobs], folder, QUIET) as first,
        Process(everything, folder, loopback_only(folder) | {"PORT": str(lab)}) as second,
        Cluster(retrievals=0) as cluster,
    ):
        first.expect(lambda: is_listening(jobs))
        second.expect(lambda: is_listening(lab))
        cluster.config = config
        cluster.apply(config)
        yield cluster


def client(cluster, revision, capabilities=None, *, who="rita", worker=0, **more):
    port = list(cluster.workers)[worker]
    return Wire(port, revision, key=KEYS[who], capabilities=capabilities, timeout=PATIENCE, **more)


def status(wire, task_id, *wanted):
    def reached():
        state = wire.request("tasks/get", taskId=task_id)
        return state["status"] in wanted and state

    return wait_until(reached, f"a task to be {wanted}")


def result_of_task(wire, tool, arguments=None):
    if wire.revision == MODERN:
        return status(wire, wire.call(tool, arguments)["taskId"], "completed")["result"]
    return wire.request("tasks/result", taskId=wire.call(tool, arguments, task={})["task"]["taskId"])


def happened(cluster, event):
    return client(cluster, MODERN).call("jobs__count", {"event": event})["structuredContent"]["result"]


def answering(wire, answer, content):
    """The result at the end of a legacy client's stream, whose questions all get this answer."""
    for message in answer:
        if message.get("method") == "elicitation/create":
            wire.asked = message["params"]
            wire.send(id=message["id"], result={"action": "accept", "content": content})
    return message["result"]


@pytest.mark.parametrize("revision", ["2025-03-26", LEGACY, MODERN])
def test_a_client_without_tasks_gets_progress_and_an_ordinary_result(cluster, revision):
    wire = client(cluster, revision)
    answer = wire.start(
        "tools/call", name="jobs__reindex", arguments={"gate": revision}, _meta={"progressToken": 7}
    )
    progress = [next(answer)["params"] for _ in range(2)]
    assert [(each["progressToken"], each["progress"]) for each in progress] == [(7, 1), (7, 2)]
    wire.call("jobs__open_gate", {"gate": revision})
    assert answer.reply()["result"]["structuredContent"]["state"] == "reindexed"
    assert happened(cluster, f"started {revision}") == 1


def test_a_tool_that_needs_no_task_is_given_none_unless_the_client_takes_it(cluster):
    assert client(cluster, MODERN).text("jobs__either") == "at once"
    assert client(cluster, MODERN, TASKS).call("jobs__either")["resultType"] == "task"


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
def test_the_task_is_cancelled_when_a_client_without_tasks_leaves(cluster, revision):
    wire, gate = client(cluster, revision), f"left in {revision}"
    answer = wire.start(
        "tools/call", id=9, name="jobs__reindex", arguments={"gate": gate}, _meta={"progressToken": 1}
    )
    wait_until(lambda: happened(cluster, f"started {gate}"))
    if revision == LEGACY:
        wire.send(method="notifications/cancelled", params={"requestId": 9})
    answer.close()
    wait_until(lambda: happened(cluster, f"cancelled {gate}"), "the task to be cancelled")


def test_a_task_that_outlasts_max_timeout_is_cancelled(cluster):
    text = client(cluster, MODERN).text("hasty__reindex", {"gate": "never opened"})
    assert "max_timeout" in text and "may have run" in text
    wait_until(lambda: happened(cluster, "cancelled never opened"), "the task to be cancelled")


def test_a_failed_task_says_why(cluster):
    result = client(cluster, LEGACY).call("jobs__crash")
    assert result["isError"] and "the disk is full" in result["content"][0]["text"]


def test_a_script_and_a_child_process_get_the_result_of_a_task(cluster):
    code = '(await call_tool("jobs__reindex", {}))["state"]'
    assert "reindexed" in client(cluster, MODERN, TASKS).text("run_code", {"code": code})
    assert "reindexed" in client(cluster, LEGACY).text("child__reindex")


def test_real_clients_of_either_form_run_the_tasks_of_either_form(cluster):
    def run(case):
        kind, tool, arguments = case
        python = installed("fastmcp/bin/python") if kind == "fastmcp" else python_with_sdk(LEGACY)
        command = [python, HERE / "clients.py", kind, cluster.url, KEYS["sam"], tool, json.dumps(arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, env=QUIET)
        return done.stdout or done.stderr

    calls = [("jobs__reindex", {}), (RESEARCH, {"topic": "tea"})]
    cases = [(kind, *call) for kind in ("fastmcp", "sdk") for call in calls]
    with ThreadPoolExecutor(len(cases)) as pool:
        printed = list(pool.map(run, cases))
    for text, expected in zip(printed, ["reindexed", "Research Report: tea"] * 2, strict=True):
        assert expected in text


def test_the_questions_of_an_extension_task_reach_every_kind_of_client(cluster):
    wire = client(cluster, LEGACY, FORMS)
    result = answering(wire, wire.start("tools/call", name="jobs__greet"), {"name": "Ann"})
    assert result["content"][0]["text"] == "Hello, Ann"

    task_id = wire.call("jobs__greet", task={})["task"]["taskId"]
    status(wire, task_id, "input_required")
    result = answering(wire, wire.start("tasks/result", taskId=task_id), {"name": "Bo"})
    assert result["content"][0]["text"] == "Hello, Bo"
    assert (
        wire.asked["_meta"][META + "related-task"]
        == result["_meta"][META + "related-task"]
        == {"taskId": task_id}
    )

    wire = client(cluster, MODERN, FORMS)
    asked = wire.call("jobs__greet")
    answers = {key: {"action": "accept", "content": {"name": "Di"}} for key in asked["inputRequests"]}
    assert wire.text("jobs__greet", requestState=asked["requestState"], inputResponses=answers) == "Hello, Di"

    wire = client(cluster, MODERN, TASKS | FORMS)
    task_id = wire.call("jobs__greet")["taskId"]
    [key] = status(wire, task_id, "input_required")["inputRequests"]
    wire.request(
        "tasks/update", taskId=task_id, inputResponses={key: {"action": "accept", "content": {"name": "Cy"}}}
    )
    assert status(wire, task_id, "completed")["result"]["content"][0]["text"] == "Hello, Cy"


def test_a_guard_masks_the_fields_of_an_answer_to_a_task(cluster):
    wire = client(cluster, MODERN, TASKS | FORMS, who="sam")
    task_id = wire.call("jobs__greet")["taskId"]
    [key] = status(wire, task_id, "input_required")["inputRequests"]
    wire.request(
        "tasks/update", taskId=task_id, inputResponses={key: {"action": "accept", "content": {"name": "Cy"}}}
    )
    assert status(wire, task_id, "completed")["result"]["content"][0]["text"] == "Hello, [masked field]"


def test_the_questions_of_a_legacy_task_reach_every_kind_of_client(cluster):
    arguments, choice = {"topic": "python", "ambiguous": True}, {"interpretation": "snake"}

    def without_tasks():
        wire = client(cluster, "2025-06-18", FORMS)
        return answering(wire, wire.start("tools/call", name=RESEARCH, arguments=arguments), choice)

    def with_legacy_tasks():
        wire = client(cluster, LEGACY, FORMS)
        task_id = wire.call(RESEARCH, arguments, task={"ttl": 60_000})["task"]["taskId"]
        return answering(wire, wire.start("tasks/result", taskId=task_id), choice)

    def with_the_extension():
        task_id = client(cluster, MODERN, TASKS | FORMS).call(RESEARCH, arguments)["taskId"]
        # A later request may reach another worker, and declare less.
        wire = client(cluster, MODERN, TASKS, worker=1)
        [key] = status(wire, task_id, "input_required")["inputRequests"]
        wire.request(
            "tasks/update", taskId=task_id, inputResponses={key: {"action": "accept", "content": choice}}
        )
        return status(wire, task_id, "completed")["result"]

    with ThreadPoolExecutor(3) as pool:
        running = [pool.submit(run) for run in (without_tasks, with_legacy_tasks, with_the_extension)]
    for run in running:
        assert "Research Report: python (snake)" in run.result()["content"][0]["text"]


def test_a_legacy_client_is_offered_tasks_and_never_needs_them(cluster):
    wire = client(cluster, LEGACY, path="/mcp?tools=all")
    assert wire.greeting["result"]["capabilities"]["tasks"]["requests"] == {"tools": {"call": {}}}
    support = {tool["name"]: tool.get("execution") for tool in wire.request("tools/list")["tools"]}
    assert support[RESEARCH] == support["jobs__reindex"] == {"taskSupport": "optional"}


@pytest.mark.parametrize(
    ("tool", "arguments", "text"),
    [("jobs__open_gate", {"gate": "any"}, "open"), ("call_tool", {"name": "nothing"}, "Unknown tool")],
)
def test_a_legacy_client_that_asks_for_a_task_gets_one_though_the_call_ends_at_once(
    cluster, tool, arguments, text
):
    wire = client(cluster, LEGACY)
    task_id = wire.call(tool, arguments, task={})["task"]["taskId"]
    assert wire.request("tasks/get", taskId=task_id)["status"] == "completed"
    assert text in wire.request("tasks/result", taskId=task_id)["content"][0]["text"]
    assert wire.error("tasks/cancel", taskId=task_id)["code"] == -32602


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
def test_a_client_cancels_its_task(cluster, revision):
    wire, gate = client(cluster, revision, TASKS), f"cancelled in {revision}"
    created = wire.call("jobs__reindex", {"gate": gate}, **({"task": {}} if revision == LEGACY else {}))
    task_id = created.get("task", created)["taskId"]
    wait_until(lambda: happened(cluster, f"started {gate}"))
    reply = wire.request("tasks/cancel", taskId=task_id)
    assert reply.get("status") == ("cancelled" if revision == LEGACY else None)
    assert status(wire, task_id, "cancelled")["taskId"] == task_id


def test_the_result_of_a_task_passes_select_and_the_budget(cluster):
    wire = client(cluster, MODERN, TASKS)

    def result(**arguments):
        task_id = wire.call("call_tool", {"name": "jobs__reindex"} | arguments)["taskId"]
        return status(wire, task_id, "completed")["result"]

    assert result(select="{s: state}")["structuredContent"] == {"s": "reindexed"}
    held = result(arguments={"size": 20_000})["_meta"]["dev.toolway/resultId"]
    assert "20000" in wire.text("read_result", {"id": held, "select": "length(rows)"})


def test_the_result_of_a_task_passes_guards_on_every_way_out(cluster):
    modern, legacy = client(cluster, MODERN, TASKS, who="sam"), client(cluster, LEGACY, who="sam")
    results = [
        result_of_task(modern, "jobs__reindex"),
        result_of_task(legacy, "jobs__reindex"),
        legacy.call("jobs__reindex"),
    ]
    for text in map(json.dumps, results):
        assert "reindexed" in text and "rita@example.com" not in text and "guard private masked" in text


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
def test_the_result_of_a_task_has_the_approvers_reason_and_says_what_a_guard_hid(cluster, revision):
    arguments = {"text": f"kim@example.com, {revision}"}
    request = client(cluster, LEGACY).call("jobs__note", arguments)["_meta"]["dev.toolway/approvalId"]
    done = cluster.run("approvals", "approve", request, "--key", KEYS["sam"], "--reason", "Only today.")
    assert done.returncode == 0, done.stderr
    text = json.dumps(result_of_task(client(cluster, revision, TASKS), "jobs__note", arguments))
    assert "Only today." in text and "guard notes masked" in text and "kim@" not in text


@pytest.mark.parametrize(("revision", "method"), [(LEGACY, "tasks/result"), (MODERN, "tasks/get")])
def test_the_history_shows_that_a_task_failed(cluster, revision, method):
    wire = client(cluster, revision, TASKS, who="sam")
    result_of_task(wire, "jobs__either")
    assert result_of_task(wire, "jobs__crash")["isError"]

    def reads():
        lines = json.loads(cluster.run("calls", "--subject", "sam", "--json").stdout)
        return [(line["name"], line["outcome"]) for line in lines if line["method"] == method]

    assert wait_until(reads) == [("jobs__crash", "error")]


def test_a_poll_that_fails_does_not_say_that_the_task_never_ran(cluster):
    wire, port = client(cluster, MODERN, TASKS), free_port()
    task_id = wire.call("hasty__reindex")["taskId"]
    moved = [
        each | {"urls": [f"http://127.0.0.1:{port}/mcp"]} if each["name"] == "hasty" else each
        for each in cluster.config["backends"]
    ]
    cluster.write(cluster.config | {"backends": moved})
    try:
        cluster.run("apply", cluster.file)
        failure = wait_until(lambda: wire.start("tasks/get", taskId=task_id).reply().get("error"))
    finally:
        cluster.apply(cluster.config)
    assert failure["message"].endswith("The task had started, so do not repeat its call.")


def test_a_task_belongs_to_its_caller_while_they_may_use_the_tool(cluster):
    wire = client(cluster, MODERN, TASKS, who="sam")
    task_id = wire.call("jobs__reindex")["taskId"]
    status(wire, task_id, "completed")
    missing = wire.error("tasks/get", taskId="made-up")
    assert missing["code"] == -32602
    for method in ("tasks/get", "tasks/cancel"):
        assert client(cluster, MODERN, TASKS).error(method, taskId=task_id) == missing
    assert client(cluster, MODERN, who="sam").error("tasks/get", taskId=task_id)["code"] == -32021

    denial = {"name": "no", "subjects": ["identity:sam"], "deny": ["jobs__reindex"]}
    cluster.apply(cluster.config | {"policies": [*cluster.config["policies"], denial]})
    assert wire.error("tasks/get", taskId=task_id) == missing


def test_a_task_outlives_the_worker_that_started_it(cluster):
    modern, legacy = client(cluster, MODERN, TASKS), client(cluster, LEGACY)
    first = modern.call("jobs__reindex", {"gate": "outlives"})["taskId"]
    second = legacy.call(RESEARCH, {"topic": "rust"}, task={})["task"]["taskId"]
    lost, left = cluster.workers
    cluster.workers[lost].kill()
    modern.port = legacy.port = left
    assert modern.request("tasks/get", taskId=first)["status"] == "working"
    modern.call("jobs__open_gate", {"gate": "outlives"})
    assert status(modern, first, "completed")["result"]["structuredContent"]["state"] == "reindexed"
    assert "Research Report: rust" in legacy.request("tasks/result", taskId=second)["content"][0]["text"]
    cluster.start_worker(lost, wait=False)
