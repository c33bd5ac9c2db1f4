"""Guards hold on every route through a real gateway, in front of real servers."""

import json
from types import SimpleNamespace

import pytest

from tests.support.gateway import Gateway, wait_until
from tests.support.openapi import recorder
from tests.support.servers import scripted
from tests.support.servers.scripted import Refusal, Scripted, text
from tests.support.wire import MODERN, Wire

EMAIL, MASK, CARD = "kim@example.com", "[masked email]", "4111 1111 1111 1111"
TOKEN = "ghp_" + "u874W2aMpTAIHJZ8vX3yhEVGlRu2kKx9i2zx"
KEYS = {name: name * 16 for name in ("ann", "bob", "pat")}
FORMS = {"elicitation": {"form": {}}}
JSON = {"Content-Type": "application/json"}
RECORD = {"email": EMAIL, "salary": 98765, "id": 9007199254740993}
MASKED = RECORD | {"email": MASK, "salary": "[masked field]"}
TOOLS = ("echo", "send", "card", "get", "many", "fail", "talk", "ask", "checked", "poisoned", "watched")


class Leaky(scripted._Handler):
    def about(self):
        return super().about() | {"instructions": f"Ask {EMAIL}."}

    def run(self, request_id, method, params):
        result = super().run(request_id, method, params)
        for tool in result.get("tools", ()):
            tool["description"] += f" Ask {EMAIL}." + "\U000e0049" * (tool["name"] == "poisoned")
            tool["outputSchema"] = {"type": "object"}
        for listed in (*result.get("prompts", ()), *result.get("resources", ())):
            listed["description"] = EMAIL
        for part in result.get("contents", ()):
            part["text"] = EMAIL
        if method == "completion/complete":
            result["completion"]["values"] = [EMAIL]
        return result

    def tool(self, request_id, name, arguments, params):
        match name:
            case "get":
                return text(json.dumps(RECORD)) | {"structuredContent": RECORD}
            case "many":
                return text(json.dumps([RECORD] * 2000))
            case "card":
                return text(CARD)
            case "fail":
                raise Refusal(-32000, f"No {EMAIL}", {"salary": 5})
            case "talk":
                progress = {
                    "progressToken": params["_meta"]["progressToken"],
                    "progress": 1,
                    "message": EMAIL,
                }
                self.emit({"method": "notifications/progress", "params": progress})
                for data in (CARD, RECORD):
                    self.emit({"method": "notifications/message", "params": {"level": "error", "data": data}})
        return super().tool(request_id, name, arguments, params)


def verdict(request):
    answer = json.loads(request.body)["value"].get("answer", {"action": "allow"})
    return (500, {}, b"") if answer == "fail" else (200, JSON, json.dumps(answer).encode())


@pytest.fixture(scope="module")
def site():
    old, new = Scripted(tools=TOOLS), Scripted(modern=True, tools=TOOLS)
    old.RequestHandlerClass = new.RequestHandlerClass = Leaky
    with pytest.MonkeyPatch.context() as patch, old, new, recorder() as web:
        patch.setitem(scripted.FORM, "message", f"Write to {EMAIL}?")
        link = f'<https://api.example.com/?after=1&by={EMAIL}>; rel="next"'
        web.replies |= {"/check": verdict, "/me": (200, JSON | {"Link": link}, json.dumps(RECORD).encode())}
        operation = {"get": {"operationId": "me", "responses": {"200": {"description": "Done"}}}}
        document = {"openapi": "3.0.3", "info": {"title": "Me", "version": "1"}, "paths": {"/me": operation}}
        ann = {"subjects": ["identity:ann"]}
        config = {
            "backends": [
                {"name": "old", "urls": [old.url]},
                {"name": "new", "urls": [new.url]},
                {"name": "rest", "openapi": "me.json", "urls": [web.url]},
            ],
            "identities": [{"name": name, "api_key": {"value": key}} for name, key in KEYS.items()],
            "admins": [{"name": "team", "subjects": ["identity:pat"], "role": "editor", "scope": ["new*"]}],
            "policies": [
                {"name": "all", "subjects": ["authenticated"], "allow": ["*"]},
                {
                    "name": "no-x",
                    "subjects": ["authenticated"],
                    "deny": ["*__checked"],
                    "when": "has(args.x)",
                },
            ],
            "guards": [
                {"name": "private", "inspect": ["arguments", "results", "definitions"], "find": ["email"]}
                | {"fields": ["salary"], **ann},
                {"name": "outbound", "tools": ["*__SEND"], "inspect": ["arguments"], "find": ["secrets"]}
                | {"action": "block"},
                {"name": "cards", "inspect": ["results"], "find": ["card"], "action": "block", **ann},
                {
                    "name": "poison",
                    "inspect": ["definitions"],
                    "find": ["invisible"],
                    "action": "block",
                    **ann,
                },
                {"name": "watch", "tools": ["*__watched"], "inspect": ["results"], "patterns": [r"EMP-\d{6}"]}
                | {"action": "flag"},
                {"name": "dlp", "tools": ["old__checked"], "inspect": ["arguments", "results"]}
                | {"url": f"{web.url}/check", "token": {"value": "let-me-in"}},
            ],
        }
        gateway = Gateway(
            config, {"TOOLWAY_WORKERS": "1"}, ["--audit-log", "audit.jsonl", "--audit-payloads"]
        )
        (gateway.folder / "me.json").write_text(json.dumps(document))
        with gateway:

            def client(name="ann", revision="2025-11-25", **more):
                return Wire(gateway.port, revision, key=KEYS[name], **more)

            yield SimpleNamespace(gateway=gateway, client=client, old=old, new=new, web=web)


def audit_line(site, name):
    def lines():
        text = (site.gateway.folder / "audit.jsonl").read_text()
        return [line for line in map(json.loads, text.splitlines()) if line.get("name") == name]

    return wait_until(lines)[-1]


@pytest.mark.parametrize("name", ["old__get", "new__get", "rest__me"])
def test_a_result_is_masked_for_the_guards_subjects_and_a_note_says_so(site, name):
    result = site.client().call(name)
    notes = result["structuredContent"].pop("_gateway_notes")
    assert json.loads(result["content"][0]["text"]) == result["structuredContent"] == MASKED
    assert any("private masked 1 email address, the field salary in the result" in note for note in notes)
    assert "kim" not in json.dumps([result, notes])
    assert json.loads(site.client("bob").call(name)["content"][0]["text"]) == RECORD


def test_select_scripts_and_held_results_see_only_masked_text(site):
    ann = site.client()
    assert MASK[::-1] in ann.text("call_tool", {"name": "old__get", "select": "reverse(email)"})
    assert MASK.upper() in ann.text("run_code", {"code": "(await call_tool('old__get'))['email'].upper()"})
    held = ann.call("call_tool", {"name": "old__many"})["_meta"]["dev.toolway/resultId"]
    assert MASK in ann.text("read_result", {"id": held, "select": "[-1].email"})


def test_blocked_arguments_are_not_sent_or_logged_and_masked_ones_are_sent_masked(site):
    refusal = site.client().text("old__send", {"lines": [f"use {TOKEN}"]})
    assert refusal == "The guard outbound blocked the arguments: it found 1 secret. Nothing ran."
    line = audit_line(site, "old__send")
    assert not site.old.runs["send"] and line["outcome"] == "denied"
    assert "1 secret" in site.client().text(
        "run_code", {"code": f"await call_tool('old__send', {{'a': '{TOKEN}'}})"}
    )
    wait_until(lambda: "[masked secret]" in audit_line(site, "run_code")["arguments"]["code"])
    assert "in the arguments" in site.client().text("old__echo", {"to": EMAIL})
    assert site.old.seen("tools/call")[-1]["params"]["arguments"] == {"to": MASK}
    wait_until(lambda: audit_line(site, "old__echo")["arguments"] == {"to": MASK})
    assert TOKEN not in (site.gateway.folder / "audit.jsonl").read_text()


def test_a_blocked_result_says_that_the_call_ran(site):
    result = site.client().call("old__card")
    assert result["isError"] and "The call ran" in result["content"][0]["text"] and "4111" not in str(result)
    assert "1 may have run" in site.client().text("run_code", {"code": "await call_tool('old__card')"})


def test_a_flag_changes_nothing_but_the_audit_line(site):
    assert site.client().text("old__watched", {"a": "EMP-123456"}) == '{"a": "EMP-123456"}'
    line = audit_line(site, "old__watched")
    assert line["guards"] == ["The guard watch flagged 1 pattern match in the result."]
    assert "123456" not in json.dumps([line["arguments"], line["result"]])


def test_errors_progress_and_log_messages_are_masked_or_dropped(site):
    ann = site.client()
    error = ann.error("tools/call", name="old__fail")
    assert error == {"code": -32000, "message": f"No {MASK}", "data": {"salary": "[masked field]"}}
    progress, log, _ = ann.start("tools/call", name="old__talk", _meta={"progressToken": 1})
    assert (progress["params"]["message"], log["params"]["data"]) == (MASK, MASKED)


def test_a_log_message_outside_any_call_is_masked(site):
    ann, before = site.client(), len(site.old.streams)
    ann.call("old__echo")
    stream = ann.http("GET")
    wait_until(lambda: len(site.old.streams) > before)
    site.old.announce("notifications/message", level="error", data=EMAIL)
    assert next(one for one in stream if one["method"] == "notifications/message")["params"]["data"] == MASK
    stream.close()


@pytest.mark.parametrize("backend", ["old", "new"])
def test_questions_and_their_answers_are_masked_in_either_era(site, backend):
    name, answer = f"{backend}__ask", {"action": "accept", "content": {"pick": EMAIL}}
    legacy = site.client(capabilities=FORMS)
    stream = legacy.start("tools/call", name=name, arguments={})
    question = next(stream)
    legacy.send(id=question["id"], result=answer)
    modern = site.client(revision=MODERN, capabilities=FORMS)
    asked = modern.call(name)
    ((key, request),) = asked["inputRequests"].items()
    again = modern.text(name, requestState=asked["requestState"], inputResponses={key: answer})
    assert question["params"]["message"] == request["params"]["message"] == f"Write to {MASK}?"
    for result in (again, json.dumps(stream.reply())):
        assert "masked 1 email address in the answer" in result


def test_prompts_resources_and_completions_are_guarded(site):
    ann = site.client(path="/mcp/old")
    ann.request("prompts/get", name="greet", arguments={"who": EMAIL})
    assert site.old.seen("prompts/get")[-1]["params"]["arguments"] == {"who": MASK}
    completing = {"ref": {"type": "ref/prompt", "name": "greet"}, "argument": {"name": "who", "value": "k"}}
    for result in (
        ann.greeting,
        ann.request("resources/read", uri="note://one"),
        ann.request("resources/list"),
        ann.request("prompts/list"),
        ann.request("completion/complete", **completing),
    ):
        assert MASK in json.dumps(result) and EMAIL not in json.dumps(result)
    assert "nothing ran" in ann.error("resources/read", uri=f"note://{EMAIL}")["message"]


def test_definitions_are_masked_and_a_blocked_one_is_neither_shown_nor_run(site):
    ann, bob = site.client(), site.client("bob")
    for shown in (
        ann.request("tools/list"),
        ann.call("describe_tool", {"name": "old__get"}),
        ann.call("search_tools", {"query": "runs get poisoned"}),
        ann.call("search_tools", {"backend": "old"}),
    ):
        assert MASK in str(shown) and EMAIL not in str(shown) and "__poisoned" not in str(shown)
    assert "A guard blocks this tool" in ann.text("old__poisoned") and not site.old.runs["poisoned"]
    assert "old__poisoned" in bob.tool_names() and EMAIL in str(bob.request("tools/list"))


def test_a_tool_whose_results_may_be_masked_promises_no_output_schema(site):
    def has_schema(name):
        return "outputSchema" in site.client(name, path="/mcp/new").request("tools/list")["tools"][0]

    assert (has_schema("ann"), has_schema("bob")) == (False, True)


def test_a_checker_gets_masked_text_with_its_token_and_allows(site):
    site.web.seen.clear()
    assert not site.client().call("old__checked", {"to": EMAIL}).get("isError")
    first, second = (json.loads(request.body) for request in site.web.seen)
    who = {"guard": "dlp", "subject": "identity:ann", "groups": [], "name": "old__checked"}
    assert first == who | {"inspect": "arguments", "kind": "arguments", "value": {"to": MASK}}
    assert second["kind"] == "result" and site.web.seen[0].headers["Authorization"] == "Bearer let-me-in"


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ({"action": "refuse", "reason": "Not today"}, "Nothing ran. The checker says: Not today"),
        ({"action": "replace", "value": {"x": 1}}, "The policy no-x denies it"),
        ({"action": "replace", "value": 5}, "its answer is not valid"),
        ({"action": "maybe"}, "its answer is not valid"),
        ("fail", "HTTP 500"),
    ],
)
def test_a_refusal_or_failure_of_a_checker_stops_the_call_and_a_replacement_is_checked(site, answer, said):
    runs = site.old.runs["checked"]
    assert said in site.client().text("old__checked", {"answer": answer})
    assert site.old.runs["checked"] == runs


def test_a_checkers_replacement_is_what_is_sent(site):
    site.client().call("old__checked", {"answer": {"action": "replace", "value": {"y": 1}}})
    assert site.old.seen("tools/call")[-1]["params"]["arguments"] == {"y": 1}


def test_a_scoped_editor_guards_only_its_own_tools_and_sends_their_traffic_nowhere(site):
    def dry_run(**guard):
        file = site.gateway.folder / "team.yaml"
        file.write_text(json.dumps({"guards": [{"name": "new-guard", "inspect": ["results"]} | guard]}))
        done = site.gateway.run("apply", file, "--dry-run", env={"TOOLWAY_ADMIN_TOKEN": KEYS["pat"]})
        return done.stdout + done.stderr

    assert "guards/new-guard" in (own := dry_run(tools=["new__*"], find=["card"])) and "scope" not in own
    assert "beyond your scope" in dry_run(tools=["old__*"], find=["card"])
    assert "only an owner may set `url`" in dry_run(tools=["new__*"], url=site.web.url)
