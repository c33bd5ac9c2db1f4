"""A team's questions to a real retrieval service, asked as a caller who sees every tool."""

import grpc
import pytest
from google.protobuf.json_format import MessageToJson

from tests.controlplane.admin.test_teams import PAT, role
from tests.support.control import allow, identity
from tests.support.gateway import Gateway, wait_until
from tests.support.servers.scripted import Scripted
from toolway.net import rpc
from toolway.v1.admin_pb2_grpc import AdminStub
from toolway.v1.knowledge_pb2 import ExplainRequest
from toolway.v1.retrieval_pb2 import SearchRequest
from toolway.v1.trial_pb2 import TryCallRequest


def test_searches_chains_and_trials_name_nothing_outside_the_scope():
    with Scripted() as server:
        config = {
            "backends": [{"name": name, "urls": [server.url]} for name in ("pay-desk", "secret-desk")],
            "identities": [identity("pat")],
            "admins": [role("pat", "editor", "pay-*")],
            "policies": [allow("secret-all", subject="identity:pat")],
            "prerequisites": [
                {"name": "secret-first", "tool": "pay-desk__echo", "requires": "secret-desk__count"},
                {"name": "secret-next", "tool": "pay-desk__echo", "requires": "pay-desk__numbers"},
            ],
        }
        with Gateway(config) as gateway, grpc.insecure_channel(gateway.control) as channel:

            def ask(method, request, token=PAT):
                return MessageToJson(getattr(AdminStub(channel), method)(request, metadata=rpc.bearer(token)))

            search = SearchRequest(query="echo", backend="pay-desk", as_subject="pat", explain=True)
            chain = ExplainRequest(tool="pay-desk__echo", as_subject="pat")
            wait_until(lambda: "pay-desk__echo" in ask("ExplainSearch", search))
            assert "secret-desk__count" in ask("ExplainChain", chain, gateway.admin_token)
            for answer in (ask("ExplainSearch", search), ask("ExplainChain", chain)):
                assert "pay-desk__numbers" in answer and "secret-" not in answer
            tried = ask("TryCall", TryCallRequest(tool="pay-desk__echo", key=PAT))
            assert '"ok"' in tried and "secret-" not in tried
            for method, request in (
                ("ExplainSearch", SearchRequest(query="echo", as_subject="pat")),
                ("ExplainSearch", SearchRequest(query="echo", backend="secret-desk", as_subject="pat")),
                ("ExplainChain", ExplainRequest(tool="secret-desk__echo", as_subject="pat")),
            ):
                with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
                    ask(method, request)
