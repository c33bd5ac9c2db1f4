"""Chains and rules through a running gateway, with a scripted chat endpoint."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.gateway import Gateway, wait_until

KEYS = {"farmer": "farmer-key-0123456789abcdef", "visitor": "visitor-key-0123456789abcdef"}
OPERATIONS = [
    ("post", "/fields", "createField", "Creates a field."),
    ("get", "/fields", "listFields", "Lists the fields."),
    ("get", "/fields/{field}/barns", "listBarns", "Lists the barns."),
    ("post", "/fields/{field}/barns", "createBarn", "Creates a barn."),
    ("post", "/fields/{field}/barns/{barn}/paint", "paintBarn", "Paints a barn."),
    ("get", "/weather", "getWeather", "Reports the weather, from the local forecast office (LFO)."),
]
ANSWER = {
    "rules": [
        {"pattern": r"\bdrizzl(e|in')", "words": "weather"},
        {"pattern": r"\bday\b", "words": "get weather local forecast office"},
        {"pattern": "(unclosed", "words": "barn"},
    ]
}
QUERIES = [{"query": f"drizzle on day {day}", "relevant": ["getWeather"]} for day in range(6)]
QUERIES += [{"query": f"paint on day {day}", "relevant": ["paintBarn"]} for day in range(6)]


def document():
    paths = {}
    for method, path, name, summary in OPERATIONS:
        parameters = [
            {"name": part[1:-1], "in": "path", "required": True, "schema": {"type": "string"}}
            for part in path.split("/")
            if "{" in part
        ]
        operation = {"operationId": name, "summary": summary, "parameters": parameters, "responses": {}}
        paths.setdefault(path, {})[method] = operation
    return {"openapi": "3.0.3", "info": {"title": "Farm", "version": "1"}, "paths": paths}


@pytest.fixture(scope="module")
def gateway():
    gateway = Gateway(
        {
            "backends": [{"name": "farm", "openapi": "farm.json", "urls": ["http://farm.invalid"]}],
            "identities": [{"name": name, "api_key": {"env": name.upper()}} for name in KEYS],
            "policies": [
                {"name": "all", "subjects": [f"identity:{name}" for name in KEYS], "allow": ["*"]},
                {"name": "no-land", "subjects": ["identity:visitor"], "deny": ["farm__createField"]},
            ],
        },
        env={name.upper(): key for name, key in KEYS.items()},
    )
    (gateway.folder / "farm.json").write_text(json.dumps(document()))
    (gateway.folder / "queries.jsonl").write_text("\n".join(map(json.dumps, QUERIES)))
    with gateway:
        # The graph is built after the index that makes a gateway ready.
        wait_until(lambda: "farm__createBarn" in search(gateway, "paint"))
        yield gateway


@pytest.fixture(scope="module")
def chat():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            body = json.dumps({"choices": [{"message": {"content": json.dumps(ANSWER)}}]}).encode()
            self.send_response(200)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield "--chat-url", f"http://127.0.0.1:{server.server_port}/v1", "--chat-model", "scripted"
        server.shutdown()


def run(gateway, *words):
    done = gateway.run(*words)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def search(gateway, query, who="farmer"):
    return gateway.run("search", query, "--json", "--key", KEYS[who]).stdout


def test_one_search_gives_the_chain_that_the_caller_may_use(gateway):
    best = json.loads(search(gateway, "paint"))["tools"][0]
    assert [step["name"] for step in best["requires"]] == ["farm__listFields", "farm__listBarns"]
    assert best["requires"][0]["alternative"] == "farm__createField"
    seen = search(gateway, "paint", "visitor")
    assert "farm__listFields" in seen and "createField" not in seen


def test_explain_draws_the_chain_with_its_evidence(gateway):
    drawn = run(gateway, "explain", "farm__paintBarn", "--key", KEYS["farmer"]).stdout
    assert "1. farm__listFields\n2. farm__listBarns\n3. farm__paintBarn" in drawn
    assert "POST /fields/{field}/barns" in drawn
    drawn = run(gateway, "explain", "farm__paintBarn", "--from-scratch", "--key", KEYS["farmer"]).stdout
    assert "1. farm__createField\n2. farm__createBarn\n3. farm__paintBarn" in drawn


def test_extracted_rules_can_be_listed_and_tried(gateway):
    assert "local forecast office" in run(gateway, "rules", "list").stdout
    assert json.loads(run(gateway, "rules", "try", "ask", "the", "LFO", "--json").stdout) == [
        {
            "for": "LFO",
            "words": "local forecast office",
            "backend": "",
            "origin": "spelled out in farm__getWeather",
        }
    ]


def test_learned_rules_are_shown_as_a_diff_and_stored_only_when_accepted(gateway, chat):
    reviewed = run(gateway, "rules", "learn", "queries.jsonl", *chat)
    added = [line for line in reviewed.stdout.splitlines() if line.startswith("+ ")]
    assert [line for line in added if "pattern" in line] == [r"+    pattern: '(?i)\bdrizzl(e|in'')'"]
    assert "3 rules: 1 kept" in reviewed.stderr and "Nothing was stored" in reviewed.stderr

    run(gateway, "rules", "learn", "queries.jsonl", *chat, "--out", "rules.yaml")
    assert "learned-weather" in run(gateway, "apply", "rules.yaml", "--dry-run").stdout
    assert json.loads(search(gateway, "drizzle"))["tools"] == []

    run(gateway, "rules", "learn", "queries.jsonl", *chat, "--yes")
    wait_until(lambda: "farm__getWeather" in search(gateway, "drizzle"))


def test_rules_are_learned_without_labelled_queries(gateway, chat):
    learned = run(gateway, "rules", "learn", *chat)
    assert "backend: 'farm'" in learned.stdout and "held-out" not in learned.stderr


def test_search_takes_phrases_or_gives_an_overview(gateway):
    who = ("--key", KEYS["visitor"])
    found = run(gateway, "search", "-q", "get weather", "-q", "list fields", "--json", *who).stdout
    assert [one["name"] for one in json.loads(found)["tools"][:2]] == ["farm__getWeather", "farm__listFields"]
    assert "farm__paintBarn" in run(gateway, "search", "--backend", "farm", *who).stdout
    assert "Say what to search for" in gateway.run("search", *who).stderr


def test_learning_never_overwrites_a_file(gateway, chat):
    done = gateway.run("rules", "learn", "queries.jsonl", *chat, "--out", "farm.json")
    assert done.returncode and "must name a new file" in done.stderr
