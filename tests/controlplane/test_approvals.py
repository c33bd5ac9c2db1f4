"""Requests for approval in the store, with the test in the place of the workers."""

import asyncio
import json
import os
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as MockServer
from hypothesis import given
from hypothesis import strategies as st

from controlplane.cluster.approvals import records, webhook
from tests.support.control import TOKENS, control_plane, eventually, identity, mcp, refused
from toolway.invisible import spelled_out
from toolway.policy.approvals import MAX_ARGUMENT_BYTES, fingerprint
from toolway.v1.approvals_pb2 import ApprovalClaim, ApprovalRequest

pytestmark = pytest.mark.anyio

RULE = {"name": "refunds", "by": ["group:finance"]}
PEOPLE = [identity("ann"), identity("fay", groups=["finance"]), identity("flo", groups=["finance"])]
WAITING, SPENT = ApprovalRequest.STATE_WAITING, ApprovalRequest.STATE_SPENT


async def configure(plane, **changes):
    await plane.apply(identities=PEOPLE, approvals=[RULE | changes])


async def a_claim(plane, arguments='{"iban":"planted"}', subject="identity:ann", **more):
    rule = await plane.call("GetApproval", name="refunds")
    needs = [ApprovalRequest.Need(rule=rule.name, fingerprint=fingerprint(rule))]
    request = ApprovalRequest(subject=subject, tool="bank__refund", arguments=arguments, needs=needs, **more)
    return ApprovalClaim(request=request, id=os.urandom(16))


async def claim(plane, *call, **more):
    return await plane.call("Approvals.ClaimApproval", await a_claim(plane, *call, **more), TOKENS.cluster)


async def decide(plane, request, who="fay", approve=True):
    return await plane.call(
        "DecideApprovalRequest", None, f"the-api-key-of-{who}", id=request.id, approve=approve
    )


async def listed(plane, who, **fields):
    return await plane.call("ListApprovalRequests", None, f"the-api-key-of-{who}", **fields)


async def test_one_of_many_claims_on_two_control_planes_spends_the_approval(tmp_path, on_etcd):
    async with control_plane(tmp_path, **on_etcd) as one, control_plane(tmp_path, **on_etcd) as other:
        await configure(one)
        for _ in range(5):
            await decide(one, await claim(other))
            claims = await asyncio.gather(*(claim(plane) for plane in [one, other] * 4))
            assert sorted(request.state for request in claims) == [WAITING] * 7 + [SPENT]


async def test_a_request_is_encrypted_and_outlasts_a_restart_and_a_rotation(tmp_path):
    async with control_plane(tmp_path) as plane:
        await configure(plane)
        await decide(plane, await claim(plane))
        await plane.call("RotateKeys")
    assert not any(b"planted" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    async with control_plane(tmp_path) as plane:
        await records.Records(plane.config, time.time).sweep()
        _, [entry] = await plane.config.store.scan(records.PREFIX)
        assert plane.config.state.ring.is_current(entry.value)
        assert (await claim(plane)).state == SPENT


@pytest.mark.parametrize(
    "fay", [[], [identity("fay")], [identity("fay", groups=["finance"], suspended=True)]]
)
async def test_an_approval_ends_with_its_approvers_right_to_give_it(plane, fay):
    await configure(plane)
    hers = await decide(plane, await claim(plane))
    await decide(plane, await claim(plane, "{}"), "flo")
    await plane.apply(identities=[PEOPLE[0], PEOPLE[2], *fay], approvals=[RULE], prune=True)
    again = await claim(plane)
    assert (again.state, (await claim(plane, "{}")).state) == (WAITING, SPENT)
    assert again.id != hers.id
    await decide(plane, again, "flo")
    assert (await claim(plane)).state == SPENT


async def test_a_restore_brings_back_no_approval(plane):
    await configure(plane)
    await decide(plane, await claim(plane))
    backup = await plane.export()
    assert (await claim(plane)).state == SPENT
    await decide(plane, await claim(plane))
    await plane.restore(backup, replace=True)
    assert (await claim(plane)).state == WAITING


async def test_only_the_claim_that_spent_an_approval_returns_it_and_only_once(plane):
    await configure(plane)
    await decide(plane, await claim(plane))
    first = await a_claim(plane)
    await plane.call("Approvals.ClaimApproval", first, TOKENS.cluster)
    for state in (SPENT, WAITING):
        await plane.call("Approvals.ReturnApproval", first, TOKENS.cluster)
        assert (await claim(plane)).state == state


async def test_a_changed_rule_voids_its_approvals(plane):
    await configure(plane)
    await decide(plane, request := await claim(plane))
    stale = await a_claim(plane)
    await configure(plane, by=["identity:flo"])
    with refused("ABORTED", "have just changed"):
        await plane.call("Approvals.ClaimApproval", stale, TOKENS.cluster)
    with refused("FAILED_PRECONDITION", "is void"):
        await decide(plane, request)
    assert (await claim(plane)).state == WAITING


async def test_a_denial_takes_an_approval_back_and_only_its_author_lifts_it(plane):
    await configure(plane)
    await decide(plane, request := await claim(plane))
    await decide(plane, request, "flo", approve=False)
    with refused("FAILED_PRECONDITION", "identity:flo has denied it"):
        await decide(plane, request)
    assert (await claim(plane)).state == ApprovalRequest.STATE_DENIED
    await decide(plane, request, "flo")
    assert (await claim(plane)).state == SPENT
    with refused("FAILED_PRECONDITION", "has been sent"):
        await decide(plane, request)


async def test_requests_expire_and_one_caller_has_only_so_many(plane):
    await configure(plane, expires="600s")
    burst = (claim(plane, f'{{"n":{n}}}') for n in range(records.MAX_PER_CALLER + 5))
    made = [
        one for one in await asyncio.gather(*burst, return_exceptions=True) if type(one) is ApprovalRequest
    ]
    assert len(made) == records.MAX_PER_CALLER
    with refused("RESOURCE_EXHAUSTED", "50 requests"):
        await claim(plane)
    assert (await claim(plane, "{}", "identity:flo")).state == WAITING
    await decide(plane, made[0])
    await claim(plane, made[0].arguments)
    await decide(plane, approved := await claim(plane))
    assert await records.Records(plane.config, lambda: time.time() + 300).find(approved.id)
    later = records.Records(plane.config, lambda: time.time() + 601)
    assert not await later.find(approved.id)
    await later.sweep()
    assert (await plane.config.store.scan(records.PREFIX))[1] == []


async def test_only_approvers_and_owners_read_a_request(plane):
    await configure(plane)
    large = [json.dumps({"n": n, "text": "x" * (MAX_ARGUMENT_BYTES - 99)}) for n in range(20)]
    ids, seen, token = [(await claim(plane, arguments)).id for arguments in large], [], None
    while token != "":
        page = await listed(plane, "fay", page_token=token)
        assert page.ByteSize() < 4 << 20 and all(request.may_decide for request in page.requests)
        seen, token = seen + [request.id for request in page.requests], page.next_page_token
    assert seen == sorted(ids)
    assert not (await listed(plane, "ann")).requests
    assert not (await plane.call("ListApprovalRequests", id=ids[0])).requests[0].may_decide
    with refused("PERMISSION_DENIED"):
        await listed(plane, "ann", id=ids[0])
    with refused("PERMISSION_DENIED"):
        await plane.call("ListApprovalRequests", None, TOKENS.read_only)


async def test_a_webhook_hears_of_each_request_once_with_no_markup_and_no_arguments(plane):
    heard = []

    async def receive(request):
        heard.append(await request.json())
        return web.Response(status=429 if len(heard) == 1 else 202)

    app = web.Application()
    app.router.add_post("/hook", receive)
    async with MockServer(app, host="127.0.0.1") as server:
        await configure(plane, webhook={"value": str(server.make_url("/hook"))})
        await plane.call("RotateKeys")
        request, _ = [await claim(plane, email="<!channel> [pay](x) &") for _ in range(2)]
        await eventually(lambda: len(heard) == 2)
        other = await claim(plane, "{}")
        await eventually(lambda: len(heard) == 3)
    assert [body["approval"]["id"] for body in heard] == [request.id, request.id, other.id]
    assert "&lt;!channel&gt; [pay](x) &amp;" in heard[0]["text"] and "planted" not in str(heard)
    (run,) = heard[0]["attachments"][0]["content"]["body"][0]["inlines"]
    assert run["type"] == "TextRun" and "<!channel> [pay](x) &" in run["text"]
    assert "attachments" not in webhook.message("https://hooks.slack.com/services/x", request, "")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"by": []}, "needs `by`"),
        ({"by": ["anonymous"]}, "cannot approve"),
        ({"by": ["finance"]}, "is not a subject"),
        ({"when": "arg.amount > 1"}, "does not compile"),
        ({"tools": ["prompt:bank__greet"]}, "names no tool"),
        ({"expires": "0s"}, "`expires` must lie"),
        ({"webhook": {"value": "http://chat.example/hook"}}, "HTTPS"),
    ],
)
async def test_a_rule_that_cannot_work_is_refused(plane, change, words):
    with refused("INVALID_ARGUMENT", words):
        await configure(plane, **change)


async def test_an_editor_writes_rules_only_within_its_scope(plane):
    role = {"name": "pay", "subjects": ["identity:ann"], "role": "editor", "scope": ["pay-*"]}
    await plane.apply(identities=PEOPLE, admins=[role], backends=[mcp("pay-api")])
    rule = RULE | {"name": "pay-refunds", "tools": ["pay-api__*"]}
    for change in ({"tools": []}, {"tools": ["*__refund"]}, {"webhook": {"value": "https://chat.example/"}}):
        with refused("PERMISSION_DENIED"):
            await plane.call("CreateApproval", None, "the-api-key-of-ann", approval=rule | change)
    await plane.call("CreateApproval", None, "the-api-key-of-ann", approval=rule)


@given(st.dictionaries(st.text(), st.text()))
def test_json_that_is_spelled_out_keeps_its_value_and_hides_nothing(value):
    shown = spelled_out(json.dumps(value, ensure_ascii=False))
    assert shown.isprintable() and json.loads(shown) == value
