import itertools
import json
from types import SimpleNamespace

import grpc
import pytest

from tests.sign_in.issuers import CLIENT, SECRET, Issuers
from tests.support.gateway import Gateway, free_port
from tests.support.servers.scripted import Scripted
from tests.support.wire import MODERN, Wire
from toolway.net import rpc
from toolway.v1.admin_pb2_grpc import AdminStub
from toolway.v1.approvals_pb2 import DecideApprovalRequestRequest

GROUPS = {"ann": [], "bob": [], "fay": ["finance"], "lee": ["legal"], "max": []}
RULES = [
    {"name": "large", "tools": ["*__REFUND"], "when": "args.amount > 100", "by": ["group:finance"]},
    {"name": "huge", "tools": ["bank__refund"], "when": "has(args.huge)", "by": ["group:legal"]},
    {"name": "ask-me", "tools": ["bank__wipe"], "by": ["caller"]},
    {"name": "questions", "tools": ["bank__ask"], "by": ["group:finance"]},
    {"name": "bobs", "subjects": ["identity:bob"], "tools": ["bank__echo"], "by": ["group:finance"]},
]


class World(SimpleNamespace):
    """One gateway with two workers. Each test takes fresh arguments, and so meets no other's requests."""

    numbers = itertools.count(1)

    def key(self, who):
        return f"the-api-key-of-{who}"

    def client(self, who, revision=MODERN, **options):
        return Wire(self.gateway.port, revision, key=self.key(who), **options)

    def fresh(self, **arguments):
        return {"amount": 500, "order": next(self.numbers)} | arguments

    def runs(self, arguments):
        return sum(call["params"].get("arguments") == arguments for call in self.bank.seen("tools/call"))

    def decide(self, request_id, who="fay", *, approve=True, reason=""):
        decision = DecideApprovalRequestRequest(id=request_id, approve=approve, reason=reason)
        return self.admin.DecideApprovalRequest(decision, metadata=rpc.bearer(self.key(who)))

    def audited(self, **wanted):
        lines = map(json.loads, (self.gateway.folder / "audit.jsonl").read_text().split("\n")[:-1])
        return [line for line in lines if wanted.items() <= line.items()]


@pytest.fixture(scope="package")
def world():
    with Issuers() as issuers, Scripted(modern=True, tools=["refund", "wipe", "echo", "ask"]) as bank:
        document = {
            "openapi": "3.1.0",
            "info": {"title": "Closed"},
            "paths": {"/refunds": {"post": {"operationId": "refund", "responses": {}}}},
        }
        login = {"client_id": CLIENT, "client_secret": {"value": SECRET}}
        config = {
            "backends": [
                {"name": "bank", "urls": [bank.url]},
                {"name": "closed", "openapi": "closed.json", "urls": [f"http://127.0.0.1:{free_port()}"]},
            ],
            "identities": [
                {"name": name, "groups": groups, "api_key": {"value": World().key(name)}}
                for name, groups in GROUPS.items()
            ],
            "issuers": [{"name": "corp", "url": f"{issuers.url}/corp", "login": login}],
            "policies": [{"name": "all", "subjects": ["authenticated"], "allow": ["*"]}],
            "approvals": RULES,
            "limits": [{"name": "daily", "subjects": ["identity:max"], "rate": "1/day"}],
        }
        gateway = Gateway(config, flags=["--workers", "2", "--audit-log", "audit.jsonl"])
        (gateway.folder / "closed.json").write_text(json.dumps(document))
        with gateway, grpc.insecure_channel(gateway.control) as channel:
            base, admin = gateway.url.removesuffix("/mcp"), AdminStub(channel)
            yield World(gateway=gateway, base=base, issuers=issuers, bank=bank, admin=admin, config=config)
