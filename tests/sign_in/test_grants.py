"""Codes, tokens and their ends, on a gateway with two workers."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import jwt
import pytest

from tests.access.kit import Client
from tests.sign_in.kit import App, allow, query_of, tools
from tests.support.gateway import wait_until
from toolway.net import rpc
from toolway.v1.retrieval_pb2 import SearchRequest
from toolway.v1.retrieval_pb2_grpc import RetrievalStub

READS = ["bank__read_balance"]
ENDED = "The sign-in has ended. Sign in again."


@pytest.fixture
def app(world):
    return App(world, client_name="Editor")


@pytest.fixture
def ada(world):
    return world.issuers.hire("finance")


def test_a_user_gets_their_groups_tools_and_none_of_the_issuers_tokens(world, app, ada):
    answer = query_of(allow(world, app.url(), ada).headers["location"])
    assert (answer["state"], answer["iss"]) == ("a b&c", world.base)
    tokens = app.redeem(answer["code"])
    assert tools(world, tokens) == READS
    assert not any(token in json.dumps(tokens) for token in world.issuers.issued)
    assert tools(world, app.sign_in(world.issuers.hire())) == []


def test_search_knows_a_signed_in_caller(world, app, ada):
    client = Client(world.gateway.url, app.sign_in(ada)["access_token"])
    found = client.post("tools/call", name="search_tools", arguments={"query": "balance"}).json()
    assert [tool["name"] for tool in found["result"]["structuredContent"]["tools"]] == READS
    assert "degraded" not in found["result"]["structuredContent"]


def test_a_code_needs_its_own_client_verifier_and_redirect(world, app, ada):
    code = app.code(ada)
    for wrong in ({"client_id": App(world).id}, {"code_verifier": "v" * 43}, {"code_verifier": "é"}):
        assert app.redeem(code, **wrong)["error"] == "invalid_grant"
    assert app.redeem(code, redirect_uri="http://127.0.0.1:9/other")["error"] == "invalid_grant"
    assert app.refresh({"refresh_token": code})["error"] == "invalid_grant"
    assert tools(world, app.redeem(code)) == READS


def test_a_code_works_once_however_many_workers_get_it(world, app, ada):
    code = app.code(ada)
    with ThreadPoolExecutor(6) as pool:
        [tokens] = [answer for answer in pool.map(app.redeem, [code] * 6) if "access_token" in answer]
    wait_until(lambda: tools(world, tokens) == ENDED)


def test_a_reused_refresh_token_ends_its_family_and_no_other(world, app, ada):
    first, other = app.sign_in(ada), app.sign_in(ada)
    second = app.refresh(first)
    assert tools(world, second) == READS
    assert app.refresh(first)["error"] == app.refresh(second)["error"] == "invalid_grant"
    wait_until(lambda: tools(world, second) == ENDED)
    assert tools(world, app.refresh(other)) == READS


def test_a_refresh_asks_the_issuer(world, app, ada):
    tokens = app.sign_in(ada)
    world.issuers.groups[ada] = []
    tokens = app.refresh(tokens)
    assert tools(world, tokens) == []
    del world.issuers.groups[ada]
    assert app.refresh(tokens)["error"] == "invalid_grant"
    wait_until(lambda: tools(world, tokens) == ENDED)


def test_an_outage_of_the_issuer_ends_nothing_and_holds_up_no_call(world, app, ada, monkeypatch):
    tokens = app.sign_in(ada)
    with monkeypatch.context() as outage:
        outage.setattr(world.issuers, "down", True)
        assert app.refresh(tokens)["error"] == "temporarily_unavailable"
        assert tools(world, tokens) == READS
    assert tools(world, app.refresh(tokens)) == READS


@pytest.mark.parametrize(
    "twist",
    [{"nonce": "other"}, {"aud": "other"}, {"iss": "https://other.example"}, {"exp": 1}, {"sub": None}],
)
def test_an_id_token_for_anything_else_signs_nobody_in(world, app, ada, twist, monkeypatch):
    monkeypatch.setattr(world.issuers, "twist", twist)
    page = allow(world, app.url(), ada)
    assert page.status_code == 403 and "did not sign you in" in page.text


def test_a_client_cannot_give_itself_a_scope(world, app):
    user = world.issuers.hire("refunds")
    refused = Client(world.gateway.url, app.sign_in(user)["access_token"]).post(
        "tools/call", name="bank__refund"
    )
    assert refused.status_code == 403 and "write" in refused.headers["www-authenticate"]
    tokens = app.sign_in(user, scope="write admin")
    assert tokens["scope"] == "write" and "scope" not in app.sign_in(user)
    assert (
        "done for"
        in Client(world.gateway.url, tokens["access_token"]).post("tools/call", name="bank__refund").text
    )


def test_an_altered_token_admits_nobody(world, app):
    head, payload, signature = app.sign_in(world.issuers.hire())["access_token"].rsplit(".", 2)
    claims = jwt.utils.base64url_decode(payload).replace(b'"groups":[]', b'"groups":["finance"]')
    altered = f"{head}.{jwt.utils.base64url_encode(claims).decode()}.{signature}"
    assert tools(world, altered) == "The token is not valid. Sign in again."


def test_an_admins_token_calls_no_tool(world, ada):
    tokens = App(world, "toolway-cli", "http://127.0.0.1:9/signed-in").sign_in(ada)
    assert tools(world, tokens) == "The token's audience is not this gateway."


def test_an_admin_lists_and_ends_sign_ins(world, app, ada):
    first, second = app.sign_in(ada), app.sign_in(ada)
    listed = json.loads(
        world.gateway.run("sign-ins", "list", "--subject", f"jwt:corp/{ada}", "--json").stdout
    )
    assert [(one["client_name"], one["user"]) for one in listed] == [("Editor", f"{ada}@example.com")] * 2
    assert world.gateway.run("sign-ins", "end", f"{ada}@example.com").stdout == "Ended 2 sign-ins.\n"
    wait_until(lambda: tools(world, first) == tools(world, second) == ENDED)
    assert app.refresh(first)["error"] == "invalid_grant"


@pytest.mark.parametrize("kind", ["access_token", "refresh_token"])
def test_a_client_signs_out_with_either_token(world, app, ada, kind):
    tokens = app.sign_in(ada)
    assert app.post("revoke", data={"token": tokens[kind]}).status_code == 200
    wait_until(lambda: tools(world, tokens) == ENDED)


def test_an_ended_sign_in_cannot_search_at_the_retrieval_service_either(world, app, ada):
    tokens = app.sign_in(ada)

    def refusal():
        with grpc.insecure_channel(world.gateway.retrieval) as channel:
            try:
                RetrievalStub(channel).Search(
                    SearchRequest(query="x"), metadata=rpc.bearer(tokens["access_token"])
                )
            except grpc.RpcError as error:
                return error.details()

    wait_until(lambda: refusal() is None)
    app.post("revoke", data={"token": tokens["access_token"]})
    wait_until(lambda: refusal() == ENDED)


def test_sign_ins_outlast_a_rotation_of_the_keys(world, app, ada):
    tokens = app.sign_in(ada)
    assert world.gateway.run("rotate-keys").returncode == 0
    assert tools(world, tokens) == READS
    renewed = app.refresh(tokens)
    wait_until(lambda: tools(world, renewed) == READS)


def test_a_restore_ends_every_sign_in_since_a_backup_cannot_know_which_have_ended(world, app, ada, tmp_path):
    tokens, backup = app.sign_in(ada), str(tmp_path / "backup.bin")
    assert world.gateway.run("export", backup).returncode == 0
    assert world.gateway.run("restore", backup, "--replace").returncode == 0
    assert app.refresh(tokens)["error"] == "invalid_grant"
    renewed = app.sign_in(ada)
    # The two workers take turns, and the tests that follow need both to have the new keys.
    wait_until(lambda: all(tools(world, renewed) == READS != tools(world, tokens) for _ in range(20)))
