"""Calls that wait, as agents, approvers and users meet them on a real gateway."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import mcp
import pytest
from mcp import types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._httpx_utils import create_mcp_http_client

from tests.sign_in.kit import App, browser, csrf
from tests.support.gateway import wait_until
from tests.support.wire import MODERN, Wire
from toolway.net import rpc
from toolway.v1.admin_pb2 import ExplainAccessRequest
from toolway.v1.approvals_pb2 import DecideApprovalRequestRequest
from toolway.v1.trial_pb2 import TryCallRequest

ID = "dev.toolway/approvalId"


def waits(result):
    """The id of the request for which the call waits, if it does."""
    return result.get("_meta", {}).get(ID)


def said(result):
    return "\n".join(part["text"] for part in result["content"])


def tried(world, trial):
    """None at first, since a worker takes trials only a moment after it is ready."""
    with contextlib.suppress(grpc.RpcError):
        return world.admin.TryCall(trial, metadata=rpc.bearer(world.gateway.admin_token))
    return None


def test_every_route_waits_for_one_request_and_the_approved_call_runs_once(world):
    ann, arguments = world.client("ann"), world.fresh()
    results = [
        ann.call("bank__refund", arguments),
        ann.call("bank__refund", dict(reversed(arguments.items()))),
        ann.call("call_tool", {"name": "bank__refund", "arguments": arguments}),
        ann.call("run_code", {"code": f"await call_tool('bank__refund', {arguments})"}),
        world.client("ann", "2025-03-26", path="/mcp/bank").call("refund", arguments),
    ]
    (request,) = {waits(result) for result in results}
    assert all(result["isError"] and "Nothing ran" in said(result) for result in results)
    world.decide(request, reason="Checked with the customer.")
    assert waits(world.client("bob").call("bank__refund", arguments)) not in (None, request)
    assert waits(ann.call("bank__refund", arguments | {"more": 1})) not in (None, request)
    trial = TryCallRequest(tool="bank__refund", arguments=json.dumps(arguments), subject="identity:ann")
    assert (wait_until(lambda: tried(world, trial)).outcome, world.runs(arguments)) == ("waiting", 0)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: world.client("ann").call("bank__refund", arguments), range(8)))
    (ran,) = [result for result in results if not waits(result)]
    assert world.runs(arguments) == 1
    assert "identity:fay approved this call, and said: Checked with the customer." in said(ran)
    wait_until(lambda: world.audited(approval=request, outcome="ok"))
    assert wait_until(lambda: world.audited(approval=request, outcome="waiting"))
    (line,) = wait_until(lambda: world.audited(name=f"approval-requests/{request}"))
    assert (line["subject"], line["decision"], line["caller"]) == ("identity:fay", "approve", "identity:ann")


def test_a_call_counts_against_a_rate_when_it_runs_and_not_while_it_waits(world):
    agent, arguments = world.client("max", "2025-11-25"), world.fresh()
    (request,) = {waits(agent.call("bank__refund", arguments)) for _ in range(3)}
    world.decide(request)
    wait_until(lambda: not agent.call("bank__refund", arguments).get("isError"))
    assert world.runs(arguments) == 1
    wait_until(lambda: "The limit daily (1/day) is reached" in said(agent.call("bank__refund", arguments)))


@pytest.mark.parametrize(
    ("who", "tool", "arguments", "has_to_wait"),
    [
        ("ann", "refund", {"amount": 100}, False),
        ("ann", "refund", {"amount": 100.01}, True),
        ("ann", "refund", {"amount": "1000"}, True),
        ("ann", "refund", {}, True),
        ("ann", "refund", {"amount": 1, "Amount": 1000}, True),
        ("ann", "refund", {"amount": 1, "items": [0] * 20_000}, False),
        ("ann", "refund", {"amount": 101, "items": [0] * 20_000}, True),
        ("ann", "echo", {}, False),
        ("bob", "echo", {}, True),
    ],
)
def test_a_call_waits_unless_its_rule_is_known_not_to_apply(world, who, tool, arguments, has_to_wait):
    result = world.client(who).call(f"bank__{tool}", arguments)
    assert (bool(waits(result)), result.get("isError", False)) == (has_to_wait, has_to_wait)


@pytest.mark.parametrize("size", [300_000, 3_000_000])
def test_arguments_that_nobody_could_read_are_refused(world, size):
    result = world.client("ann").call("bank__refund", arguments := world.fresh(note="x" * size))
    assert "at most 262,144 bytes" in said(result) and not waits(result) and not world.runs(arguments)


def test_every_matching_rule_must_be_met(world):
    ann, arguments = world.client("ann"), world.fresh(huge=True)
    world.decide(request := waits(ann.call("bank__refund", arguments)))
    assert "needs approval from group:legal (rule huge)." in ann.text("bank__refund", arguments)
    world.decide(request, "lee")
    assert not waits(ann.call("bank__refund", arguments)) and world.runs(arguments) == 1


def test_the_approver_reads_the_exact_call_and_the_agent_gets_the_reason_for_a_denial(world):
    ann, key = world.client("ann"), ["--key", world.key("fay")]
    arguments = world.fresh(to="Zoë\u202e\u200b\U000e0041\ufe0f\x1b[2K\x9b")
    request = waits(ann.call("bank__refund", arguments))
    listed = world.gateway.run("approvals", "list", *key).stdout
    assert f"{request} waits until" in listed and "caller: identity:ann\n  tool: bank__refund" in listed
    assert r'"to": "Zoë\u202e\u200b\udb40\udc41\ufe0f\u001b[2K\u009b"' in listed
    denied = world.gateway.run("approvals", "deny", request, "--reason", "Wrong account.", *key)
    assert "denied by identity:fay: Wrong account." in denied.stdout
    result = ann.call("bank__refund", arguments)
    assert "Wrong account." in said(result) and result["isError"] and not waits(result)
    assert not world.runs(arguments)


def test_only_a_named_approver_with_their_own_key_decides(world):
    request = waits(world.client("fay").call("bank__refund", world.fresh()))
    own = waits(world.client("ann").call("bank__wipe", world.fresh()))
    agents_token = App(world).sign_in(world.issuers.hire("finance"))["access_token"]
    for request_id, token, words in [
        (request, world.gateway.admin_token, "TOOLWAY_ADMIN_TOKEN does not allow this"),
        (request, world.gateway.env["TOOLWAY_CLUSTER_TOKEN"], "TOOLWAY_CLUSTER_TOKEN does not allow this"),
        (request, agents_token, "an identity's key or a sign-in"),
        (request, world.key("fay"), "Nobody approves their own call"),
        (request, world.key("lee"), "It needs group:finance"),
        (own, world.key("ann"), "A key cannot"),
    ]:
        with pytest.raises(grpc.RpcError, match=words):
            decision = DecideApprovalRequestRequest(id=request_id, approve=True)
            world.admin.DecideApprovalRequest(decision, metadata=rpc.bearer(token))


def test_a_call_that_was_never_sent_keeps_its_approval(world):
    ann = world.client("ann")
    world.decide(waits(ann.call("closed__refund")))
    for _ in range(2):
        result = ann.call("closed__refund")
        assert "did not run" in said(result) and not waits(result)


def test_a_change_of_the_tools_definition_voids_the_approval(world):
    ann, arguments = world.client("ann"), world.fresh()
    world.decide(request := waits(ann.call("bank__refund", arguments)))
    world.config["backends"][0]["tools"] = {"refund": {"description": "Pays twice."}}
    world.gateway.apply(world.config)
    assert waits(ann.call("bank__refund", arguments)) not in (None, request)


def sdk_client(world, mode, answer):
    """The official client, whose user gives `answer` to each question."""

    async def elicit(context, params):
        return answer(params)

    http = create_mcp_http_client({"Authorization": f"Bearer {world.key('ann')}"})
    transport = streamable_http_client(world.gateway.url, http_client=http)
    return mcp.Client(transport, mode=mode, elicitation_callback=elicit)


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["legacy", MODERN])
async def test_a_user_confirms_each_call_in_their_own_client(world, mode):
    arguments, asked = world.fresh(to="a\u200bb"), []
    answers = [
        ("cancel", None, "Nothing ran: this call needs approval from the user"),
        ("decline", None, "the user denied this call"),
        ("accept", {"approve": False}, "the user denied this call"),
        ("accept", {"approve": True}, json.dumps(arguments)),
        ("accept", {}, "the user denied this call"),
    ]

    def answer(params):
        asked.append(params.message)
        action, content, _ = answers[len(asked) - 1]
        return types.ElicitResult(action=action, content=content)

    async with sdk_client(world, mode, answer) as client:
        for *_, words in answers:
            assert words in (await client.call_tool("bank__wipe", arguments)).content[0].text
        script = await client.call_tool("run_code", {"code": "await call_tool('bank__wipe', {})"})
    assert script.meta[ID] and "outside a script" in script.content[0].text
    assert len(asked) == len(answers) and world.runs(arguments) == 1
    assert "bank__wipe" in asked[0] and r'"to": "a\u200bb"' in asked[0]


@pytest.mark.anyio
async def test_a_backends_questions_need_no_second_approval(world):
    arguments = world.fresh(times=2)
    picks = types.ElicitResult(action="accept", content={"pick": "a"})
    async with sdk_client(world, MODERN, lambda params: picks) as client:
        world.decide((await client.call_tool("bank__ask", arguments)).meta[ID])
        assert (await client.call_tool("bank__ask", arguments)).content[0].text == "a,a"


@pytest.mark.anyio
async def test_a_call_that_fails_after_its_backends_question_has_spent_its_approval(world, monkeypatch):
    arguments = world.fresh()

    def answer(params):
        monkeypatch.setattr(world.bank.RequestHandlerClass, "do_POST", refuse)
        return types.ElicitResult(action="accept", content={"pick": "a"})

    def refuse(handler):
        handler.rfile.read(int(handler.headers["Content-Length"]))
        handler.answer(403)

    async with sdk_client(world, MODERN, answer) as client:
        world.decide((await client.call_tool("bank__ask", arguments)).meta[ID])
        assert (await client.call_tool("bank__ask", arguments)).is_error
    monkeypatch.undo()
    assert waits(world.client("ann").call("bank__ask", arguments)) and world.runs(arguments) == 1


def test_a_user_confirms_on_a_signed_in_page_that_shows_arguments_as_text(world):
    user, arguments = world.issuers.hire(), world.fresh(to="<script>\u202e")
    agent = Wire(world.gateway.port, MODERN, key=App(world).sign_in(user)["access_token"])
    result = agent.call("bank__wipe", arguments)
    url = f"{world.base}/approvals/{waits(result)}"
    assert url in said(result)

    def opened(tab, who):
        tab.get(world.issuers.approve(tab.get(url).headers["location"], who))
        return tab.get(url)

    with browser() as tab:
        page = opened(tab, world.issuers.hire("finance"))
        assert page.status_code == 403 and "script" not in page.text
    with browser() as tab:
        page = opened(tab, user)
        assert r"&lt;script&gt;\u202e" in page.text
        assert tab.post(url, data={"decision": "approve"}).status_code == 403
        assert waits(agent.call("bank__wipe", arguments))
        done = tab.post(url, data={"decision": "approve", "csrf": csrf(page)}, follow_redirects=True)
        assert "Approved" in done.text
    assert not waits(agent.call("bank__wipe", arguments)) and world.runs(arguments) == 1
    assert wait_until(lambda: world.audited(subject=f"jwt:corp/{user}", way="page", decision="approve"))


def test_explain_names_the_rules_that_a_call_would_meet(world):
    def reason(arguments):
        asked = ExplainAccessRequest(tool="bank__refund", subject="identity:ann", arguments=arguments)
        return world.admin.Explain(asked, metadata=rpc.bearer(world.gateway.admin_token)).verdicts[0].reason

    assert reason('{"amount": 500}').endswith("it. The rule large needs approval from group:finance.")
    assert "approval" not in reason('{"amount": 5}')
    assert "group:finance when args.amount > 100." in reason("")


def test_a_script_stops_at_a_call_that_waits_and_runs_it_once_it_is_approved(world):
    ann, before, large, after = (
        world.client("ann"),
        world.fresh(amount=1),
        world.fresh(),
        world.fresh(amount=2),
    )
    steps = [f"await call_tool('bank__refund', {arguments})" for arguments in (before, large, after)]
    code = f"{steps[0]}\ntry:\n    {steps[1]}\nexcept Exception:\n    pass\n{steps[2]}"
    stopped = ann.call("run_code", {"code": code})
    assert stopped["isError"] and waits(stopped) in said(stopped)
    assert "1 ran, 1 did not run" in said(stopped)
    world.decide(waits(stopped))
    assert not ann.call("run_code", {"code": "\n".join(steps[1:])})["isError"]
    assert [world.runs(arguments) for arguments in (before, large, after)] == [1, 1, 1]
