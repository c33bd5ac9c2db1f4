"""`toolway eval`, and search through a real gateway."""

import json
import urllib.request
from importlib.util import find_spec

import pytest

from tests.support.gateway import OPEN_TO_ALL, Cluster, Gateway, wait_until
from tests.support.needs import missing
from tests.support.search import TOOLS, Endpoint, fillers, real_model
from toolway.errors import UserError
from toolway_cli.evaluate.queries import read_queries, resolve
from toolway_cli.evaluate.recall import Estimate
from toolway_cli.evaluate.selection import picked

CONFIG = {
    "backends": [{"name": "shop", "openapi": "shop.json", "urls": ["http://127.0.0.1:9"]}],
    "policies": OPEN_TO_ALL,
}
LABELLED = [
    {"query": "my car is broken", "relevant": ["book_repair"]},
    {"query": "send an email", "relevant": ["shop__send_message"]},
    {"query": "inspect a saddle", "relevant": ["shop__raspisanie"]},
]


def with_document(deployment):
    paths = {
        f"/{one.name}": {
            "post": {"operationId": one.name, "summary": json.loads(one.definition)["description"]}
        }
        for one in TOOLS + fillers(220)
    }
    document = {"openapi": "3.1.0", "info": {"title": "Shop", "version": "1"}, "paths": paths}
    (deployment.folder / "shop.json").write_text(json.dumps(document))
    return deployment


def search(url, query):
    params = {"name": "search_tools", "arguments": {"query": query}}
    headers = {"content-type": "application/json", "accept": "application/json, text/event-stream"}

    def post(method, params):
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
        with urllib.request.urlopen(urllib.request.Request(url, body, headers), timeout=60) as reply:
            headers.update({name: value for name, value in reply.headers.items() if name == "mcp-session-id"})
            return json.load(reply)["result"]

    post(
        "initialize",
        {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}},
    )
    return post("tools/call", params)["structuredContent"]


@pytest.fixture(scope="module")
def gateway():
    real_model()
    with with_document(Gateway(CONFIG, {"TOOLWAY_MODEL": ""})) as made:
        wait_until(lambda: "degraded" not in search(made.url, "anything"), "the index")
        (made.folder / "queries.jsonl").write_text("\n".join(map(json.dumps, LABELLED)))
        yield made


def test_scores_queries_counts_tokens_and_asks_a_chat_model(gateway):
    from huggingface_hub import try_to_load_from_cache

    tokenizer = try_to_load_from_cache("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    with Endpoint(
        lambda prompt: "Use `shop__send_message`." if "Task: send" in prompt else "No idea"
    ) as chat:
        flags = ["--tokenizer", tokenizer, "--chat-url", chat.url, "--chat-model", "m"]
        done = gateway.run("eval", "queries.jsonl", "--json", *flags)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    recall = {method: round(3 * by["15"]["mean"]) for method, by in report["recall"].items()}
    assert recall == {"lexical": 1, "dense": 2, "rrf": 2, "default": 2}
    assert list(report["recall"]["default"]) == ["1", "5", "15", "30", "60"]
    assert [(miss["tool"], miss["query"]) for miss in report["misses"]] == [
        ("shop__raspisanie", "inspect a saddle")
    ]
    assert report["tokens"]["saving"] > 2
    assert (round(3 * report["selection"]["right"]["mean"]), report["selection"]["unusable"]) == (1, 2)


def test_prints_a_table_and_the_misses_without_a_model(gateway):
    done = gateway.run("eval", "queries.jsonl", "--model", "none", "--tokenizer", "none")
    assert done.returncode == 0, done.stderr
    rows = [line.split()[:2] for line in done.stdout.splitlines()]
    assert ["default", "33.3"] in rows and ["shop__book_repair", ">60"] in rows and "dense" not in done.stdout


def test_milvus_and_lucene_rank_as_the_embedded_engines_do(gateway):
    if not all(map(find_spec, ("milvus_lite", "jnius", "pyserini"))):
        missing("the extras `milvus`, `lucene` and `pyserini` are not installed")
    flags = ["--milvus", "tools.db", "--lucene", "pyserini"]
    with with_document(Gateway(CONFIG, {"TOOLWAY_MODEL": ""}, flags)) as real:
        wait_until(lambda: "degraded" not in search(real.url, "anything"), "the index")
        for query in ("my car is broken", "remove an invoice", "refund him, then send an email"):
            whole = wait_until(lambda query=query: "degraded" not in (one := search(real.url, query)) and one)
            assert whole["tools"][:2] == search(gateway.url, query)["tools"][:2]
        assert real.process.stop() == 0
        assert "Traceback" not in real.output()


def test_workers_fail_over_between_retrieval_services():
    with with_document(Cluster(CONFIG, workers=1, retrievals=2)) as cluster:
        wait_until(lambda: "degraded" not in search(cluster.url, "anything"), "the index")
        first, second = cluster.retrievals.values()
        first.kill()
        for _ in range(6):
            assert search(cluster.url, "storm warnings")["tools"][0]["name"] == "shop__list_alerts"
        second.kill()
        assert "only names" in search(cluster.url, "storm warnings")["degraded"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("q.jsonl", '\ufeff{"query": "pay, back", "relevant": ["refund", "mail__search"]}\r\n\r\n'),
        ("q.json", '[{"query": "pay, back", "relevant": ["refund", "mail__search"]}]'),
        ("q.yaml", "- query: pay, back\n  relevant: refund, mail__search\n"),
        ("q.csv", '\ufeffQuery,Relevant\r\n"pay, back",refund,mail__search\r\n,\r\n'),
        ("q.csv", "sep=;\nChecks, May;\n;\nquery;relevant\n  \npay, back;refund;mail__search\n"),
        ("q.tsv", "\tquery\trelevant\n0\tpay, back\trefund mail__search\n"),
        ("q.csv", "query;relevant\npay, back;refund mail__search\n"),
    ],
)
def test_reads_queries_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    (labelled,) = resolve(read_queries(tmp_path / name), {one.listed: one for one in TOOLS})
    assert (labelled.query, labelled.relevant) == ("pay, back", ("billing__refund", "mail__search"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"", "holds no queries"),
        (b"\xff\xfe{", "not UTF-8"),
        (b'{"query": "a", "relevant": ["refund"]}\n{"query"', r"q\.jsonl:2: each line"),
        (b'{"query": "a", "relevant": []}', "`relevant` must name"),
        (b'{"question": "a"}', "`query` must hold"),
        (b'{"query": "a", "relevant": ["billing__refnud"]}', "Did you mean 'billing__refund'"),
    ],
)
def test_names_the_fault_in_a_file_of_queries(tmp_path, text, cause):
    (tmp_path / "q.jsonl").write_bytes(text)
    with pytest.raises(UserError, match=cause):
        resolve(read_queries(tmp_path / "q.jsonl"), {one.listed: one for one in TOOLS})


def test_intervals_are_wilsons():
    assert str(Estimate.of([1] * 81 + [0] * 182)) == "30.8 (25.5-36.6)"
    assert str(Estimate.of([1] * 10)) == "100.0 (72.2-100.0)"


def test_a_pick_is_a_whole_name_after_any_reasoning():
    assert picked("<think>a__get</think> a__get_all", ["a__get", "a__get_all"]) == "a__get_all"
