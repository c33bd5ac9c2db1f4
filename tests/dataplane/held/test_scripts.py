"""A script makes its calls as its caller, inside its sandbox, and is safe to go on from when it fails."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.gateway import wait_until
from tests.support.wire import MODERN

ID, APPROVAL = "dev.toolway/resultId", "dev.toolway/approvalId"
FORMS = {"elicitation": {"form": {}}}
TRACE = "1" * 32
PICKED = {"action": "accept", "content": {"pick": "red"}}


def run(client, code):
    return client.call("run_code", {"code": code})


def value(client, code):
    result = run(client, code)
    assert not result["isError"], result
    return result["structuredContent"].get("result", result["structuredContent"])


def failure(client, code):
    result = run(client, code)
    assert result["isError"], result
    return result["content"][0]["text"]


@pytest.fixture
def seen(site):
    site.seen.clear()
    return site.seen


def test_a_script_gets_whole_results_and_gives_its_last_value_and_what_it_printed(site):
    code = "issues = (await call_tool('tracker__list'))['result']\n"
    code += "print('got', len(issues))\nissues[-1]['owner']"
    note = "The script printed:\ngot 500"
    assert run(site.client(), code)["structuredContent"] == {"_gateway_notes": [note], "login": "user2"}
    assert value(site.client(), "len(await call_tool('tracker__log'))") == len(site.log)


@pytest.mark.parametrize("worker", [0, 1])
def test_a_large_value_is_held_and_a_script_on_any_worker_reads_it(site, worker):
    held = run(site.client("bob"), "await call_tool('tracker__list')")["_meta"][ID]
    assert value(site.client("bob", worker), f"len((await read_result('{held}'))['result'])") == 500
    assert "No result has this id" in failure(site.client(), f"await read_result('{held}')")


def test_calls_run_side_by_side(site):
    """The backend answers only once three calls are waiting."""
    code = "import asyncio\nawait asyncio.gather(*[call_tool('tracker__meet') for _ in range(3)])"
    assert sorted(reply["result"] for reply in value(site.client(), code)) == [0, 1, 2]


def test_an_indented_script_runs(site):
    assert value(site.client(), "\n    one = 1\n    one + 1\n") == 2


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("import asyncio\nawait asyncio.gather(return_exceptions=True)", "catch its error"),
        ("call_tool('tracker__get', {'number': 2})['number']", "Put `await`"),
        ("import decimal, json\njson.dumps(decimal.Decimal(1))", "Return the value itself"),
        ("await call_tool('search_tools', {'query': 'a'})", "outside the script"),
    ],
)
def test_a_common_slip_comes_with_advice(site, code, advice):
    assert advice in failure(site.client(), code)


def test_a_script_takes_no_slot_of_a_concurrency_limit(site):
    assert value(site.client("bob"), "(await call_tool('tracker__get', {'number': 2}))['number']") == 2


def test_a_script_reaches_only_what_its_caller_sees_at_its_endpoint(site, seen):
    code = "await call_tool('tracker__delete', {'number': 1})"
    assert "Unknown tool" in failure(site.client("bob"), code)
    assert "Unknown tool" in failure(site.client(path="/mcp/logs"), code)
    assert "Unknown tool" in failure(site.client(), "await call_tool('run_code', {'code': '1'})")
    assert not seen


def test_a_failure_gives_the_line_the_cause_and_each_write(site, seen):
    client = site.client()
    client.headers["traceparent"] = f"00-{TRACE}-{'2' * 16}-01"
    code = "await call_tool('tracker__get', {'number': 1})\nfor n in range(2, 9):\n"
    lines = failure(client, code + "    await call_tool('tracker__delete', {'number': n})").splitlines()
    assert seen == ["GET /issues/1", "DELETE /issues/2", "DELETE /issues/3"]
    assert lines[0] == "The script failed at line 3: await call_tool('tracker__delete', {'number': n})"
    assert "The policy few denies it" in lines[1]
    assert [line.partition(": ")[0] for line in lines[4:]] == [
        '1. tracker__delete {"number":2} ran',
        '2. tracker__delete {"number":3} ran',
        '3. tracker__delete {"number":4} did not run',
        "Read-only calls",
    ]

    def audited():
        lines = (site.cluster.folder / "audit.jsonl").read_text().splitlines()
        return [
            (line["name"], line["outcome"])
            for line in map(json.loads, lines)
            if line.get("trace_id") == TRACE
        ][1:]

    wanted = [*[("tracker__delete", "ok")] * 2, ("tracker__delete", "denied"), ("run_code", "error")]
    wait_until(lambda: audited() == wanted, "the audit lines")


def test_the_account_of_calls_side_by_side_is_what_the_backend_saw(site, seen):
    calls = "[call_tool('tracker__delete', {'number': n}) for n in [404, *range(10, 70)]]"
    report = failure(site.client(), f"import asyncio\nawait asyncio.gather(*{calls})")
    assert "HTTP 404" in report
    ran = {line for line in report.splitlines() if "} ran" in line}
    assert len(ran) == len(seen) - 1
    assert "may have run" not in report


def test_a_failure_that_changed_nothing_says_so(site):
    assert "safe to run the script again" in failure(site.client(), "(await call_tool('tracker__list'))['x']")
    assert failure(site.client(), "x = 1\ndef f(:").startswith("The script failed at line 2")


def test_a_script_can_catch_a_failed_call(site):
    code = "try:\n    await call_tool('tracker__get', {'number': 404})\n"
    code += "except Exception as e:\n    why = str(e)\nwhy"
    assert "no such issue" in value(site.client(), code)


def test_a_call_that_was_not_awaited_still_ends_before_the_script_does(site, seen):
    assert value(site.client(), "call_tool('tracker__delete', {'number': 7})\n1") == 1
    assert seen == ["DELETE /issues/7"]


def test_a_call_that_was_not_awaited_and_failed_long_before_the_end_fails_the_script(site):
    code = "call_tool('tracker__remove', {'number': 7})\nawait call_tool('tracker__list')\n'done'"
    assert "did not await a call, and tracker__remove failed" in failure(site.client(), code)


def test_reads_that_never_started_are_not_listed_as_writes(site):
    calls = "[call_tool('tracker__list') for _ in range(199)]"
    report = failure(site.client(), f"waiting = {calls}\n1 / 0")
    assert report.endswith("safe to run the script again.\nRead-only calls: tracker__list (199).")


def test_numbers_keep_their_value_on_the_way_through_a_script(site):
    code = "got = await call_tool('tracker__balance')\ngot['plain'] = sum(got['plain'])\n"
    text = site.client().text("run_code", {"code": code + "await call_tool('tracker__pay', {'body': got})"})
    assert text == '{"exact":[12345678901234567890.12,0.123456789012345678901],"plain":20.0}'


@pytest.mark.parametrize("part", ["float('nan')", "{'a': 1}.keys()", "map(str, [1])", "len"])
def test_an_argument_that_json_cannot_hold_is_not_sent_as_something_else(site, seen, part):
    code = f"await call_tool('tracker__pay', {{'body': {{'to': {part}}}}})"
    assert "arguments cannot be sent" in failure(site.client(), code)
    assert not seen


def test_the_notes_on_a_reply_reach_the_script_or_else_the_model(site):
    note = 'HTTP 200 OK\nlink: </page?after=2>; rel="next"'
    assert value(site.client(), "await call_tool('tracker__page', notes=True)") == [
        {"result": [1, 2]},
        [note],
    ]
    shown = run(site.client(), "len((await call_tool('tracker__page'))['result'])")["structuredContent"]
    assert shown["result"] == 2 and note in shown["_gateway_notes"][0]


def test_a_script_that_the_gateway_stops_still_names_its_writes(site, seen):
    client = site.client(revision="2025-11-25", capabilities=FORMS)
    code = "await call_tool('tracker__delete', {'number': 1})\nawait call_tool('old__ask')"
    answer = client.start("tools/call", name="run_code", arguments={"code": code})
    next(answer)
    denial = {"name": "stop", "subjects": ["identity:ann"], "deny": ["tracker__delete"]}
    site.cluster.apply(site.config | {"policies": [*site.config["policies"], denial]})
    try:
        lines = answer.reply()["error"]["message"].splitlines()
    finally:
        site.cluster.apply(site.config)
    assert "revoked" in lines[0]
    assert lines[-2:] == ['1. tracker__delete {"number":1} ran', "2. old__ask {} may have run"]
    assert "Do not repeat" not in (site.cluster.folder / "audit.jsonl").read_text()


def test_a_call_that_waits_for_approval_stops_even_a_script_that_catches_everything(site, seen):
    code = "try:\n    await call_tool('new__waiting')\nexcept BaseException:\n    pass\n"
    result = run(site.client(), code + "await call_tool('tracker__delete', {'number': 1})")
    assert result["isError"] and result["_meta"][APPROVAL] == "a1"
    assert "new__waiting {} did not run" in result["content"][0]["text"]
    assert not seen


@pytest.mark.parametrize("backend", ["old", "new"])
@pytest.mark.parametrize("revision", [MODERN, "2025-11-25"])
def test_a_backends_question_reaches_the_client_and_no_call_runs_twice(site, seen, revision, backend):
    client = site.client(revision=revision, capabilities=FORMS)
    asked = {
        "code": f"await call_tool('tracker__delete', {{'number': 1}})\nawait call_tool('{backend}__ask')"
    }
    if revision == MODERN:
        first = client.call("run_code", asked)
        answers = dict.fromkeys(first["inputRequests"], PICKED)
        retry = site.client(worker=1, capabilities=FORMS)
        result = retry.call("run_code", asked, inputResponses=answers, requestState=first["requestState"])
    else:
        answer = client.start("tools/call", name="run_code", arguments=asked)
        client.send(id=next(answer)["id"], result=PICKED)
        result = answer.reply()["result"]
    assert result["structuredContent"] == {"result": "red"}
    assert seen == ["DELETE /issues/1"]


def test_a_script_runs_once_beside_its_backend_session_whichever_worker_gets_it(site, seen):
    code = "await call_tool('tracker__delete', {'number': 1})\nint(await call_tool('old__count'))"
    first, second = (value(site.client(worker=worker), code) for worker in (0, 1))
    assert second == first + 1
    assert seen == ["DELETE /issues/1"] * 2


def test_cancelling_stops_the_script_and_its_call(site, seen):
    client, before = site.client(revision="2025-11-25"), site.old.runs["hang ended"]
    code = "await call_tool('old__hang')\nawait call_tool('tracker__delete', {'number': 1})"
    params = {"name": "run_code", "arguments": {"code": code}}
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(lambda: list(client.start("tools/call", id=77, **params)))
        wait_until(lambda: site.old.runs["hang"] > before, "the call to start")
        client.send(method="notifications/cancelled", params={"requestId": 77})
        assert answer.result() == []
    wait_until(lambda: site.old.runs["hang ended"] > before, "the call to end")
    assert not seen


def test_a_running_script_is_held_to_a_new_policy(site, seen):
    client = site.client(revision="2025-11-25", capabilities=FORMS)
    code = "await call_tool('old__ask')\nawait call_tool('tracker__delete', {'number': 1})"
    answer = client.start("tools/call", name="run_code", arguments={"code": code})
    question = next(answer)
    denial = {"name": "stop", "subjects": ["identity:ann"], "deny": ["tracker__delete"]}
    site.cluster.apply(site.config | {"policies": [*site.config["policies"], denial]})
    try:
        client.send(id=question["id"], result=PICKED)
        assert "Unknown tool" in answer.reply()["result"]["content"][0]["text"]
        assert not seen
    finally:
        site.cluster.apply(site.config)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("open('toolway.yaml').read()", "PermissionError"),
        ("import os\nos.environ", "not supported"),
        (" ", "empty"),
        ("import socket", "No module"),
        ("call_tool('old__echo')", "lacks `await`"),
        ("async def main():\n    return 1\nmain()", "lacks `await`"),
        ("x = []\nwhile True:\n    x.append('a' * 10**7)", "MemoryError"),
        ("while True:\n    print('a' * 10**5)", "may print"),
        ("import time\ntime.sleep(1000)", "TimeoutError"),
        ("x = [1]\nfor _ in range(60):\n    x = [x, x]\nx", "too large"),
        ("await call_tool('old__echo', {'a': ['a' * 10**6] * 10**4})", "too large"),
        (
            "while True:\n    try:\n        await read_result('x')\n    except Exception:\n        pass",
            "1000 calls",
        ),
    ],
)
def test_the_sandbox_and_the_limits_hold(site, code, cause):
    assert cause in failure(site.client(), code)


def test_nothing_is_left_of_an_earlier_script(site):
    run(site.client(), "left = 1")
    assert "NameError" in failure(site.client(), "left")


def test_a_worker_loads_the_sandbox_for_its_first_script_and_leaves_no_process_behind(site):
    port = site.cluster.start_worker()
    worker, client = site.cluster.workers[port], site.client("bob", -1)

    def is_loaded():
        return any("monty" in part.path for part in psutil.Process(worker.child.pid).memory_maps())

    client.tool_names()
    assert not is_loaded() and not worker.descendants()
    assert value(client, "6 * 7") == 42
    assert is_loaded()
    [child] = worker.descendants()
    assert site.cluster.workers.pop(port).stop() == 0
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, "the sandbox to end")


def test_the_command_line_runs_a_file_as_editors_save_it(site):
    flags = ("--url", site.cluster.url, "--key", site.keys["ann"])
    code = "print('é')\r\n(await call_tool('tracker__list'))['result']\r\n"
    (site.cluster.folder / "all.py").write_bytes(code.encode("utf-8-sig"))
    done = site.cluster.run("run", "all.py", *flags)
    assert (json.loads(done.stdout), done.stderr) == (site.issues, "The script printed:\né\n")
    failed = site.cluster.run("run", "-", *flags, input="1 / 0")
    assert failed.returncode == 1 and "line 1" in failed.stderr
