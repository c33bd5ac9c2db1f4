"""What the holder of a worker token gets from the control plane, and what it is refused."""

import asyncio
import base64
import math
import secrets
from types import SimpleNamespace

import msgspec
import pytest
import zstandard

from controlplane.cluster import credentials
from controlplane.cluster import publisher as publishing
from controlplane.cluster.approvals import records
from controlplane.cluster.approvals.records import MAX_PER_CALLER
from controlplane.cluster.membership import Cluster
from controlplane.cluster.publisher import Publisher
from controlplane.server import SERVICES
from controlplane.store.write_budget import Allowance
from tests.support.control import TOKENS, Follower, allow, control_plane, eventually, identity, mcp, refused
from toolway.audit import CallLine, encode_lines
from toolway.errors import UserError
from toolway.oauth.per_user import Grant
from toolway.policy.approvals import fingerprint
from toolway.secrets.worker_tokens import edge_of
from toolway.v1 import admin_pb2
from toolway.v1.approvals_pb2 import ApprovalClaim, ApprovalRequest
from toolway.v1.config_pb2 import FromMember
from toolway.v1.history_pb2 import CallBatch
from toolway.v1.status_pb2 import BackendReport, Member, Report
from toolway.v1.trial_pb2 import TrialResult

pytestmark = pytest.mark.anyio

# Each of these keeps an edge worker to what is its own. A method joins them only with a test that shows it.
OPEN_TO_EDGES = {
    "Approvals.ClaimApproval",
    "Approvals.DecideInPerson",
    "Approvals.ReturnApproval",
    "Config.Subscribe",
    "Credentials.GetUserCredential",
    "Credentials.PutUserCredential",
    "Credentials.WatchUserCredentials",
    "History.Append",
    "Sessions.GetSession",
    "Sessions.PutSession",
    "Sessions.RenewSessions",
    "Trials.Take",
}
GRANT = base64.b64encode(msgspec.msgpack.encode(Grant(id="1", token="t" * 3000, origins=[]))).decode()


def site(name, **more):
    return mcp(name, workers={"site": name}, **more)


def bearer(secret):
    return {"bearer": {"value": secret}}


async def create(plane, name="lab", **labels):
    made = await plane.call("WorkerTokens.CreateWorkerToken", name=name, labels=labels or {"site": name})
    return made.token


def holder(plane, token, **more):
    follower = Follower(plane, token=token, edge=edge_of(token), **more)
    follower.id = follower.subscriber.member.id = f"{edge_of(token)}.{secrets.token_hex(4)}"
    return follower


@pytest.fixture
async def plane(tmp_path):
    async with control_plane(tmp_path) as running:
        yield running


async def test_every_method_refuses_a_worker_token_unless_it_was_made_safe(plane):
    token = await create(plane)
    for service in map(admin_pb2.DESCRIPTOR.pool.FindServiceByName, SERVICES):
        for name in {f"{service.name}.{method.name}" for method in service.methods} - OPEN_TO_EDGES:
            with refused("PERMISSION_DENIED", "A worker token does not allow this"):
                await plane.call(name, token=token)
    with refused("UNAUTHENTICATED", "unknown or was revoked"):
        await plane.call("Sessions.GetSession", token=token[:-1] + "!", id="one")


async def test_a_token_needs_a_free_name_and_a_label_and_is_shown_once(plane):
    token = await create(plane)
    with refused("ALREADY_EXISTS"):
        await create(plane)
    for faulty in ({"name": "a.b", "labels": {"a": "b"}}, {"name": "a"}, {"name": "a", "labels": {"a": ""}}):
        with refused("INVALID_ARGUMENT"):
            await plane.call("WorkerTokens.CreateWorkerToken", **faulty)
    with refused("PERMISSION_DENIED"):
        await plane.call("WorkerTokens.CreateWorkerToken", token=TOKENS.cluster, name="b", labels={"a": "b"})
    async with holder(plane, token):
        (listed,) = (await plane.call("WorkerTokens.ListWorkerTokens")).worker_tokens
    assert (listed.name, listed.workers, listed.token, listed.hash) == ("lab", 1, "", b"")
    assert token.rpartition(".")[2].encode() not in await plane.export()


async def test_it_gets_its_own_backends_and_keys_and_hears_of_no_other_worker(plane):
    await plane.apply(
        backends=[site("lab", credential=bearer("own-secret")), site("vault"), mcp("office")],
        identities=[identity("ann")],
        admins=[{"name": "ops", "subjects": ["identity:ann"]}],
    )
    lab, twin = await create(plane), await create(plane, "twin", site="lab")
    async with Follower(plane) as centre, holder(plane, twin) as other, holder(plane, lab) as edge:
        assert list(edge.snapshot.backends) == ["lab"]
        assert edge.snapshot.backends["lab"].credential.bearer.value == "own-secret"
        assert not edge.snapshot.admins
        rings = [one.snapshot.sealing_keys for one in (centre, other, edge)]
        assert len({key for ring in rings for key in ring}) == 3
        await eventually(lambda: edge.subscriber.member.labels == {"site": "lab"})
        for one in (centre, other, edge):
            assert [member.id for member in one.subscriber.members] == [one.id]


async def test_it_claims_no_other_label_and_no_other_workers_id(plane):
    token = await create(plane)
    with pytest.raises(UserError, match="does not give the label site=vault"):
        await holder(plane, token, labels={"site": "vault"}).__aenter__()
    with pytest.raises(UserError, match="only for the workers that hold it"):
        await Follower(plane, token=token).__aenter__()
    with refused("PERMISSION_DENIED"):
        await plane.call("Trials.Take", iter([TrialResult(worker="0123456789ab")]), token=token)


async def test_it_hides_no_central_workers_silence_by_claiming_its_address():
    place = {"host": "centre", "listen": "0.0.0.0:8400"}
    publisher = Publisher(config=None)
    publisher.silent["lost"] = Member(id="lost", role="worker", **place), math.inf
    cluster = Cluster(SimpleNamespace(), publisher)
    for edge, silent in (("lab.1", ["lost"]), ("", [])):
        cluster.others = {"plane": [Member(id=f"{edge}.new", role="worker", edge=edge, **place)]}
        cluster.set_worker_tokens([])
        assert [member.id for member in cluster.silent_members()] == silent


async def test_it_reports_on_and_lists_only_its_own_backends(plane):
    await plane.apply(backends=[site("lab"), mcp("office")])
    edge = holder(plane, await create(plane), offers={"lab": ["probe"], "office": ["forged"]})
    edge.state = Report(backends=[BackendReport(name="lab"), BackendReport(name="office")])

    async def reported():
        return [one.name for one in (await plane.call("GetStatus")).members[0].report.backends]

    async with edge:
        edge.subscriber.stale("office")
        assert await eventually(reported) == ["lab"]
        await eventually(lambda: edge.snapshot.tools)
        assert list(edge.snapshot.tools) == ["lab__probe"]
        assert set(edge.discovered) == {"lab"}


async def test_its_session_records_are_apart_from_all_others(plane):
    token = await create(plane)
    owner, record = f"{edge_of(token)}.one", {"id": "shared", "subject": "identity:ann"}
    await plane.call("Sessions.PutSession", token=TOKENS.cluster, owner="centre", **record)
    with refused("NOT_FOUND"):
        await plane.call("Sessions.GetSession", token=token, id="shared")
    with refused("PERMISSION_DENIED"):
        await plane.call("Sessions.PutSession", token=token, owner="centre", **record)
    await plane.call("Sessions.PutSession", token=token, owner=owner, epoch=9, **record)
    for who, expected in ((token, owner), (TOKENS.cluster, "centre")):
        found = await plane.call("Sessions.GetSession", token=who, id="shared")
        renewed = await plane.call("Sessions.RenewSessions", token=who, owner="other", ids=["shared"])
        assert (found.id, found.owner) == ("shared", expected)
        assert [(moved.id, moved.owner) for moved in renewed.moved] == [("shared", expected)]


async def test_it_reads_writes_and_watches_only_the_credentials_for_its_own_backends(plane):
    own = {"credential": {"user_secret": {}}}
    await plane.apply(backends=[site("lab", **own), mcp("office", **own)], identities=[identity("ann")])
    token = await create(plane)
    watch = plane.start("Credentials.WatchUserCredentials", token=token)
    await watch.read()
    for backend in ("office", "lab"):
        secret = {"value": f"secret-for-{backend}"}
        await plane.call("Credentials.SetUserSecret", backend=backend, subject="ann", secret=secret)
    while not (change := await watch.read()).name.backend:
        pass
    assert change.name.backend == "lab"
    found = await plane.call("Credentials.GetUserCredential", change.name, token=token)
    assert b"secret-for-lab" in found.grant
    other = {"backend": "office", "subject": "identity:ann"}
    with refused("PERMISSION_DENIED"):
        await plane.call("Credentials.GetUserCredential", token=token, **other)
    with refused("PERMISSION_DENIED"):
        await plane.call("Credentials.PutUserCredential", token=token, name=other)

    await plane.call("WorkerTokens.RevokeWorkerToken", name="lab")
    with refused("UNAUTHENTICATED", "revoked"):
        await watch.read()


async def test_a_revoked_token_stops_its_worker_and_no_restore_brings_it_back_unasked(plane):
    await plane.apply(policies=[allow("all")])
    token = await create(plane)
    backup = await plane.export()
    edge = await holder(plane, token).__aenter__()
    await plane.call("WorkerTokens.RevokeWorkerToken", name="lab")
    await create(plane)
    with pytest.raises(UserError, match="revoked"):
        await asyncio.wait_for(edge._task, 60)
    with refused("FAILED_PRECONDITION", "the worker token lab"):
        await plane.restore(backup, replace=True)


async def test_no_trial_takes_a_callers_key_to_an_edge_worker(plane):
    await plane.apply(backends=[site("lab")])
    async with holder(plane, token := await create(plane)) as edge:
        more = asyncio.Event()

        async def results():
            yield TrialResult(worker=edge.id)
            await more.wait()

        taking = plane.start("Trials.Take", results(), token=token)

        async def is_refused_for_the_key():
            with refused("FAILED_PRECONDITION") as caught:
                await plane.call("TryCall", tool="lab__probe", key="the-api-key-of-ann")
            return "no key is sent" in caught.value.details()

        await eventually(is_refused_for_the_key)
        taking.cancel()


async def test_it_asks_for_approval_of_its_own_tools_alone_and_speaks_for_no_approver(plane):
    rule = {"name": "four-eyes", "by": ["identity:fay", "caller"]}
    await plane.apply(backends=[site("lab"), mcp("office")], identities=[identity("fay")], approvals=[rule])
    token = await create(plane)
    need = {
        "rule": "four-eyes",
        "fingerprint": fingerprint(plane.config.state.tables["approvals"]["four-eyes"]),
    }

    def claim(tool, token, **forged):
        request = ApprovalRequest(subject="identity:ann", tool=tool, needs=[need | forged])
        return plane.call("Approvals.ClaimApproval", ApprovalClaim(request=request, id=b"1"), token=token)

    def decide(request, subject):
        decision = {"id": request.id, "approve": True}
        return plane.call("Approvals.DecideInPerson", token=token, decision=decision, subjects=[subject])

    with refused("PERMISSION_DENIED"):
        await claim("office__wipe", token)
    others, own = await claim("office__wipe", TOKENS.cluster), await claim("lab__wipe", token, approved=True)
    assert own.state == ApprovalRequest.STATE_WAITING
    for request, subject in ((others, "identity:ann"), (own, "identity:fay")):
        with refused("PERMISSION_DENIED"):
            await decide(request, subject)
    assert (await decide(own, "identity:ann")).state == ApprovalRequest.STATE_APPROVED

    # Its requests use up none of the allowance that the caller has elsewhere.
    with refused("RESOURCE_EXHAUSTED"):
        for number in range(MAX_PER_CALLER):
            await claim(f"lab__tool{number}", token)
    assert (await claim("office__other", TOKENS.cluster)).state == ApprovalRequest.STATE_WAITING


async def test_what_it_stores_is_bounded_whichever_callers_it_names(plane, monkeypatch):
    monkeypatch.setattr(credentials, "MAX_SITE_BYTES", 10_000)
    monkeypatch.setattr(records, "MAX_PER_SITE", 3)
    backends = [site(name, credential={"user_secret": {}}) for name in ("lab", "shop")]
    await plane.apply(backends=backends, approvals=[{"name": "four-eyes", "by": ["caller"]}])
    rule = plane.config.state.tables["approvals"]["four-eyes"]
    tokens = {name: await create(plane, name) for name in ("lab", "shop")}

    def store_credential(name, number):
        whose = {"backend": name, "subject": f"jwt:corp/{number}"}
        return plane.call("Credentials.PutUserCredential", token=tokens[name], name=whose, grant=GRANT)

    def ask_approval(name, number):
        request = ApprovalRequest(subject=f"jwt:corp/{number}", tool=f"{name}__wipe")
        request.needs.add(rule=rule.name, fingerprint=fingerprint(rule))
        return plane.call(
            "Approvals.ClaimApproval", ApprovalClaim(request=request, id=b"1"), token=tokens[name]
        )

    for write in (store_credential, ask_approval):
        with refused("RESOURCE_EXHAUSTED", "site"):
            for number in range(50):
                await write("lab", number)
        await write("shop", 0)


async def test_it_cannot_rewrite_the_roster_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "RECORDS", Allowance(burst=1, per_hour=1, overhead=0))
    async with control_plane(tmp_path) as plane, holder(plane, token := await create(plane)):
        hello = FromMember(hello={"member": {"id": f"{edge_of(token)}.two", "role": "worker"}})
        with refused("RESOURCE_EXHAUSTED", "writes too much"):
            await plane.call("Config.Subscribe", iter([hello]), token=token)


async def test_the_history_takes_only_calls_of_its_own_tools_and_marks_them(plane):
    await plane.apply(backends=[site("lab"), mcp("office")])
    token = await create(plane)
    lines = [
        CallLine("identity:ann", "tools/call", f"{name}__wipe", None, "ok", 1, edge="vault")
        for name in ("lab", "office")
    ]
    batch = CallBatch(id="one", lines=zstandard.compress(encode_lines(lines)))
    batch.part = (await plane.call("History.Append", batch, token=token)).part
    assert (await plane.call("History.Append", batch, token=token)).stored
    calls = (await plane.call("ListCalls")).calls
    assert [(call["name"], call["edge"]) for call in calls] == [("lab__wipe", "lab")]
