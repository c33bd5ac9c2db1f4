"""Two workers' credentials, against a real control plane."""

import asyncio
import dataclasses
import re
import threading
import time

import grpc
import pytest

from controlplane.cluster import credentials as stored
from dataplane.credentials.accounts import CLAIM_SECONDS
from dataplane.errors import BackendError, Refused
from tests.dataplane.credentials.world import ADA, ADMIN, BOB, DAY, TOKENS, eventually
from tests.support.servers.raw_http import until
from tests.support.snapshots import Clock
from toolway.identity import ANONYMOUS
from toolway.net import rpc
from toolway.v1 import credentials_pb2 as pb
from toolway.v1.admin_pb2 import RotateKeysRequest

pytestmark = pytest.mark.anyio


async def test_each_user_connects_once_and_every_worker_uses_their_own_token(world):
    await world.connect(ADA)
    assert await world.link(BOB)
    await world.connect(BOB)
    tokens = [await world.token(caller, worker) for worker in (0, 1) for caller in (ADA, BOB)]
    assert [token[:3] for token in tokens] == ["ada", "bob"] * 2
    assert (await world.source().authorization(None)).headers == {}
    on_disk = b"".join(path.read_bytes() for path in world.folder.iterdir())
    assert b"credentials/mail/" in on_disk
    assert not any(secret.encode() in on_disk for secret in world.authority.issued)
    with pytest.raises(Refused, match="needs a key or a token"):
        await world.tool(ANONYMOUS)


async def test_a_link_sent_to_someone_else_attaches_nothing(world):
    bobs_link = await world.link(BOB)
    assert "identity:bob" in (await world.visit(bobs_link))[1]
    code = await world.code(await world.callback(bobs_link, "ada"))
    for caller, tried in ((BOB, "AAAA-AAAA-AAAA"), (BOB, "-"), (ADA, code)):
        with pytest.raises(Refused, match="code is wrong"):
            await world.tool(caller, code=tried)
    assert not (await world.tool(BOB))[0]
    assert await world.link(ADA) and await world.link(BOB)


async def test_a_code_works_once(world):
    code = await world.code(await world.callback(await world.link(ADA), "ada"))
    await world.tool(ADA, code=code)
    with pytest.raises(Refused):
        await world.tool(ADA, code=code)


async def test_altered_misplaced_and_late_callbacks_redeem_nothing(world):
    link = await world.link(ADA)
    callback = await world.callback(link, "ada")
    for url in (
        callback.replace("state=", "state=A"),
        callback.replace("/callback/mail", "/callback/other"),
        callback.replace("iss=http", "iss=https"),
        callback.replace("code=", "error=<script>&x="),
        re.sub("state=[^&]*", "state=" + link.rpartition("/")[2], callback),
        link[:-4] + "é",
    ):
        status, page = await world.visit(url)
        assert (status, "<script" in page) == (400, False)
    world.clock.now += 601
    assert [(await world.visit(url))[0] for url in (link, callback)] == [400, 400]
    assert world.authority.requests == []


async def test_a_code_stolen_from_one_sign_in_is_useless_in_another(world):
    adas, bobs = [await world.callback(await world.link(caller), caller.name) for caller in (ADA, BOB)]
    status, page = await world.visit(re.sub("code=[^&]*", re.search("code=[^&]*", adas)[0], bobs))
    assert (status, "invalid_grant" in page, "code_verifier" in page) == (400, False, False)
    assert not (await world.tool(BOB))[0]


async def test_workers_that_all_need_a_refresh_spend_the_refresh_token_once(world):
    await world.connect(ADA)
    world.authority.meanwhile = lambda: time.sleep(0.05)
    seen = {await world.token(ADA, worker) for worker in (0, 1)}
    for round in range(1, 4):
        world.clock.now += 601
        (token,) = set(await asyncio.gather(*(world.token(ADA, n % 2) for n in range(40))))
        assert token not in seen
        assert len(world.authority.grants("refresh_token")) == round
        seen.add(token)


@pytest.mark.parametrize("read_again", [False, True])
async def test_a_rejected_token_is_refreshed_once(world, read_again):
    await world.connect(ADA)
    old = await world.source().authorization(ADA)
    old = dataclasses.replace(old) if read_again else old
    assert world.source().rejected(ADA, old)
    new = await world.source().authorization(ADA)
    assert new.headers != old.headers
    assert not world.source().rejected(ADA, new)


async def test_a_server_that_is_down_costs_no_account_but_an_ended_grant_asks_again(world):
    await world.connect(ADA)
    world.clock.now += 601
    world.authority.down = True
    with pytest.raises(BackendError):
        await world.token(ADA)
    world.authority.down = False
    assert await world.token(ADA, 1)
    world.authority.end_grants()
    world.clock.now += 601
    assert await world.link(ADA)
    assert "has expired or was revoked" in (await world.tool(ADA))[1]


async def test_held_tokens_outlast_the_store_and_a_refresh_that_it_missed_is_stored_later(world):
    await world.connect(ADA)
    old, mends = await world.token(ADA), []
    mend = world.cut_store()
    world.clock.now += 590
    assert await world.token(ADA) == old
    mend()
    world.clock.now += 11
    world.authority.meanwhile = lambda: mends.append(world.cut_store())
    new = await world.token(ADA)
    assert await world.token(ADA) == new != old
    mends[0]()
    assert await world.token(ADA, 1) == new
    assert len(world.authority.grants("refresh_token")) == 1


async def test_a_held_token_is_used_while_the_store_is_frozen(world):
    await world.connect(ADA)
    old, thawed, store = await world.token(ADA), asyncio.Event(), world.plane.config.store
    asked, get = [], store.get

    async def frozen(*arguments):
        asked.append(arguments)
        await thawed.wait()
        return await get(*arguments)

    store.get = frozen
    # As after a new link to the control plane, which may have missed a change.
    world.workers[0]._grants._changed(pb.UserCredential())
    assert await world.token(ADA) == old
    await until(lambda: asked)
    assert world.workers[0]._flights.running
    thawed.set()


async def test_the_claim_of_a_dead_worker_lapses(world):
    await world.connect(ADA)
    world.clock.now += 601
    grants, key = world.workers[0]._grants, ("mail", ADA.subject)
    held = await grants.get(key)
    held.grant.claimed_until = world.clock.now + CLAIM_SECONDS
    await grants.put(key, held.grant, held.revision)
    other, reads = world.workers[1]._grants, []
    read = other.get
    other.get = lambda key: reads.append(key) or read(key)
    waiting = asyncio.create_task(world.token(ADA, 1))
    # A second read shows that the other worker has seen the claim, and is waiting.
    await until(lambda: len(reads) > 1)
    assert world.authority.grants("refresh_token") == []
    world.clock.now += CLAIM_SECONDS
    assert (await waiting).startswith("ada")


async def test_a_revocation_reaches_every_worker_and_no_other_user(world):
    ended = []
    world.workers[1].on_disconnect = lambda *key: ended.append(key)
    for caller in (ADA, BOB):
        await world.connect(caller)
        await world.token(caller, 1)
    reply = await world.service.RevokeUserCredentials(pb.UserCredentialName(subject="ada"), metadata=ADMIN)
    for worker in (0, 1):
        await eventually(lambda worker=worker: world.link(ADA, worker))
    assert (reply.revoked, ended, await world.listed()) == (1, [("mail", "identity:ada")], ["identity:bob"])
    await world.tool(BOB, disconnect="true")
    await eventually(lambda: world.link(BOB, 1))
    assert world.authority.revoked == world.authority.issued[-1:]


async def test_another_account_ends_the_users_sessions_and_a_refresh_does_not(world):
    ended = []
    world.workers[1].on_disconnect = lambda *key: ended.append(key)
    await world.connect(ADA)
    await world.token(ADA, 1)
    world.clock.now += 601
    assert await world.token(ADA, 0) == await world.token(ADA, 1)
    assert ended == []
    link = re.search(r"http\S+", (await world.tool(ADA))[1])[0]
    await world.tool(ADA, code=await world.code(await world.callback(link, "work")))
    await eventually(lambda: asyncio.sleep(0, ended))
    assert (await world.token(ADA, 1)).startswith("work")


async def test_a_refresh_under_way_does_not_undo_a_revocation(world):
    await world.connect(ADA)
    world.clock.now += 601
    asked, revoked = threading.Event(), threading.Event()
    world.authority.meanwhile = lambda: (asked.set(), revoked.wait(60))
    call = asyncio.create_task(world.link(ADA))
    await asyncio.to_thread(asked.wait, 60)
    await world.service.RevokeUserCredentials(pb.UserCredentialName(backend="mail"), metadata=ADMIN)
    revoked.set()
    assert await call
    assert await world.listed() == []


async def test_a_backend_that_takes_over_a_name_inherits_no_account(world):
    await world.connect(ADA)
    await world.mount(url="http://127.0.0.1:2/mcp")
    assert await world.link(ADA)
    await world.mount({"oauth": world.oauth | {"issuer": "http://127.0.0.1:2"}})
    assert await world.link(ADA)
    await world.mount({"user_secret": {}})
    assert await world.link(ADA)
    await world.mount()
    assert await world.token(ADA)


async def test_accounts_outlive_a_pruned_backend_by_thirty_days(world):
    clock = Clock(time.time())
    keeper = stored.CredentialsService(world.plane.config, clock)

    async def after(days, names):
        await world.mount(names=names)
        await keeper.sweep()
        clock.now += days * DAY
        await keeper.sweep()
        return await world.listed()

    await world.connect(ADA)
    assert await after(29, ["other"]) == await after(90, ["mail"]) == ["identity:ada"]
    assert await world.token(ADA, 1)
    assert await after(31, ["other"]) == []


async def test_accounts_move_to_a_rotated_key(world):
    await world.connect(ADA)
    await world.admin.RotateKeys(RotateKeysRequest(), metadata=ADMIN)
    config = world.plane.config
    await stored.CredentialsService(config).sweep()
    entry, _pending = (await config.store.scan(stored.PREFIX))[1]
    assert config.state.ring.is_current(pb.UserCredential.FromString(entry.value).grant)
    assert await world.token(ADA, 1)


async def test_a_record_copied_to_another_user_does_not_open(world):
    await world.connect(ADA)
    entry, _pending = (await world.plane.config.store.scan(stored.PREFIX))[1]
    await world.plane.config.store.commit({}, {entry.key.replace("ada", "bob"): entry.value})
    assert await world.link(BOB)


async def test_a_client_that_one_worker_registered_serves_the_others(world):
    await world.mount({"oauth": {"issuer": world.authority.url}})
    await world.connect(ADA)
    world.clock.now += 601
    await world.token(ADA, 0)
    first, second = (asked["client_id"] for asked in world.authority.requests)
    assert first == second and first.startswith("registered-")


async def test_a_users_secret_comes_from_the_page_or_from_an_admin(world):
    await world.mount({"user_secret": {"instructions": "Make one under <Settings>."}})
    link = await world.link(ADA)
    assert "&lt;Settings&gt;" in (await world.visit(link))[1]
    assert (await world.visit(link, {"secret": "a\r\nX-Other: b"}))[0] == 400
    await world.tool(ADA, code=await world.code(link, {"secret": " her+token \r\n"}))
    assert await world.token(ADA, 1) == "her+token"
    request = pb.SetUserSecretRequest(backend="mail", subject="ada", secret={"value": "newer\n"})
    await world.service.SetUserSecret(request, metadata=ADMIN)

    async def replaced():
        return await world.token(ADA, 1) == "newer"

    await eventually(replaced)
    assert world.source(1).rejected(ADA, await world.source(1).authorization(ADA))
    assert await world.link(ADA, 1)
    assert await world.token(ADA, 1) == "newer"


async def test_only_workers_read_credentials_and_only_admins_revoke_them(world):
    name = pb.UserCredentialName(backend="mail", subject="identity:ada")
    for call, tokens in (
        (world.service.GetUserCredential, (TOKENS.admin, TOKENS.read_only, TOKENS.retrieval, "ada" * 10)),
        (world.service.RevokeUserCredentials, (TOKENS.cluster, TOKENS.read_only, TOKENS.retrieval)),
    ):
        for token in tokens:
            with pytest.raises(grpc.aio.AioRpcError) as caught:
                await call(name, metadata=rpc.bearer(token))
            assert caught.value.code().name in ("PERMISSION_DENIED", "UNAUTHENTICATED")
