"""The dashboard and the alert rules, in a real Prometheus that scrapes a gateway with a broken backend."""

import json
import re
import time

import httpx
import pytest
import yaml

from tests.support.containers import DEPLOY, answers, deploy_tool
from tests.support.control import allow, document, identity
from tests.support.gateway import Gateway, Process, free_port, wait_until
from tests.support.servers.authority import JsonServer
from tests.support.servers.scripted import Scripted
from tests.support.wire import MODERN, Wire

RULES = DEPLOY / "monitoring/alerts.yml"
ALERTS = yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
QUERIES = [
    target["expr"].replace("$__rate_interval", "5m").replace("$backend", ".*")
    for panel in PANELS
    for target in panel["targets"]
]
CAUSED = {"ToolwayBackendDown", "ToolwayCallsFailing", "ToolwayCallsLimited", "ToolwayCatalogStale"}


class Failing(JsonServer):
    def answer(self, *request):
        return 500, None


@pytest.fixture(scope="module")
def prometheus():
    program, metrics, web = deploy_tool("prometheus"), f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    nowhere = f"http://127.0.0.1:{free_port()}"
    with Scripted(tools=["echo", "count"]) as desk, Failing() as failing:
        config = {
            "backends": [
                {"name": "desk", "urls": [desk.url]},
                {"name": "gone", "urls": [nowhere]},
                {"name": "bank", "openapi": "shop.json", "urls": [failing.url]},
                {"name": "shop", "openapi": "shop.json", "urls": [nowhere]},
            ],
            "identities": [identity("ann")],
            "policies": [allow("all", subject="identity:ann")],
            "limits": [{"name": "rare", "tools": ["desk__count"], "rate": "1/day"}],
        }
        gateway = Gateway(config, flags=["--metrics-listen", metrics])
        (gateway.folder / "shop.json").write_bytes(document("list"))
        scrape = {"job_name": "toolway", "scrape_interval": "1s", "static_configs": [{"targets": [metrics]}]}
        settings = {
            "global": {"evaluation_interval": "1s"},
            "rule_files": [str(RULES)],
            "scrape_configs": [scrape],
        }
        (gateway.folder / "prometheus.yml").write_text(json.dumps(settings))
        with (
            gateway,
            Process([program, f"--web.listen-address={web}"], gateway.folder) as server,
            httpx.Client(base_url=f"http://{web}/api/v1/", trust_env=False, timeout=90) as api,
        ):
            server.expect(lambda: answers(f"http://{web}/-/ready"))
            yield Prometheus(api, gateway)


class Prometheus:
    def __init__(self, api, gateway):
        self.api, self.port = api, gateway.port

    def traffic(self):
        agent = Wire(self.port, MODERN, key="the-api-key-of-ann")
        for tool in ("desk__echo", "desk__count", "shop__list", "bank__list"):
            agent.call(tool)
        agent.call("search_tools", {"query": "echo"})
        assert Wire(self.port, MODERN).start("tools/list").reply()["error"]

    def get(self, path, **params):
        reply = self.api.get(path, params=params)
        assert reply.is_success, reply.text
        return reply.json()["data"]

    def under_traffic(self, condition, what):
        return wait_until(lambda: self.traffic() or time.sleep(0.3) or condition(), what)


def test_every_panel_has_data(prometheus):
    for query in QUERIES:
        prometheus.under_traffic(lambda query=query: prometheus.get("query", query=query)["result"], query)


def test_every_metric_and_label_that_they_name_is_exported(prometheus):
    texts = [*QUERIES, *(json.dumps([rule["expr"], rule["annotations"]]) for rule in ALERTS)]
    named = set(re.findall(r"\b(?:toolway|mcp|process|http)_\w+", " ".join(texts)))
    assert len(named) > 20
    prometheus.under_traffic(
        lambda: prometheus.get("query", query="toolway_worker_refused_total")["result"], "a scrape"
    )
    assert named <= {*prometheus.get("label/__name__/values"), *prometheus.get("labels")}


def test_the_faults_that_are_there_raise_their_alerts_and_no_other(prometheus):
    def raised():
        return {alert["labels"]["alertname"] for alert in prometheus.get("alerts")["alerts"]}

    prometheus.under_traffic(lambda: raised() == CAUSED, f"exactly {CAUSED}")
    [group] = prometheus.get("rules")["groups"]
    assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(ALERTS)
    summaries = [alert["annotations"]["summary"] for alert in prometheus.get("alerts")["alerts"]]
    assert "The tools of gone cannot be read." in summaries
