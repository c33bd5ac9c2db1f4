"""Two workers' credentials, against a real control plane."""

import asyncio
import contextlib
import dataclasses
import html
import re
import threading
import time
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

import anyio
import grpc
import pytest
from google.protobuf.json_format import ParseDict

from controlplane.cluster import credentials as stored
from controlplane.server import running
from controlplane.store import Unavailable
from dataplane.credentials import Credentials, NeedsConnection
from dataplane.credentials.accounts import CLAIM_SECONDS
from dataplane.errors import BackendError, Refused
from tests.support.servers.authority import Authority
from tests.support.servers.raw_http import until
from tests.support.snapshots import Clock, snapshot
from toolway.identity import ANONYMOUS, Caller
from toolway.net import rpc
from toolway.options import ControlOptions, Tls, WorkerOptions
from toolway.secrets.cluster_tokens import ClusterTokens
from toolway.v1 import credentials_pb2 as pb
from toolway.v1.admin_pb2 import ApplyRequest, RotateKeysRequest
from toolway.v1.admin_pb2_grpc import AdminStub
from toolway.v1.credentials_pb2_grpc import CredentialsStub

pytestmark = pytest.mark.anyio
ADA, BOB = Caller("identity:ada"), Caller("identity:bob")
TOKENS = ClusterTokens(
    admin="a" * 32, cluster="c" * 32, retrieval="r" * 32, secret_key="s" * 32, read_only="o" * 32
)
ADMIN = rpc.bearer(TOKENS.admin)
OPTIONS = WorkerOptions(listen="127.0.0.1:1", control=(), token="", public_url="https://tools.example.com")
DAY = 24 * 3600


class World:
    def __init__(self, plane, channel, authority, folder):
        self.plane, self.authority, self.folder, self.clock = plane, authority, folder, Clock(time.time())
        self.admin, self.service = AdminStub(channel), CredentialsStub(channel)
        link = SimpleNamespace(
            channel=channel, metadata=rpc.bearer(TOKENS.cluster), link_ended=anyio.sleep_forever
        )
        self.workers = [Credentials(link, OPTIONS, self.clock) for _ in range(2)]
        self.oauth = {"issuer": authority.url, "client_id": "gateway", "client_secret": {"value": "hush"}}

    async def mount(self, credential=None, url="http://127.0.0.1:1/mcp", names=("mail", "other")):
        credential = credential or {"oauth": self.oauth}
        backends = [{"name": name, "urls": [url], "credential": credential} for name in names]
        people = [{"name": name, "api_key": {"value": name * 10}} for name in ("ada", "bob")]
        request = {"resources": {"backends": backends, "identities": people}, "source": "file", "prune": True}
        await self.admin.Apply(ParseDict(request, ApplyRequest()), metadata=ADMIN)
        self.config = snapshot(backends=backends)
        for worker in self.workers:
            worker.apply(self.config)

    def source(self, worker=0):
        return self.workers[worker].source(self.config.backends["mail"])

    async def token(self, caller, worker=0):
        return (
            (await self.source(worker).authorization(caller)).headers["authorization"].removeprefix("Bearer ")
        )

    async def link(self, caller, worker=0):
        """The link that a call gives, or None if the caller is connected."""
        try:
            await self.token(caller, worker)
        except NeedsConnection as needed:
            return needed.url

    async def visit(self, url, form=None):
        parts, body = urlsplit(url), urlencode(form or {}).encode()
        status, _, page = await self.workers[1].route(
            "POST" if form else "GET", parts.path, parts.query, {}, body
        )
        return status, page.decode()

    async def callback(self, link, user):
        _, page = await self.visit(link)
        return self.authority.approve(html.unescape(re.search('href="(.*?)"', page)[1]), user)

    async def code(self, url, form=None):
        return re.search('id="code">(.*?)<', (await self.visit(url, form))[1])[1]

    async def tool(self, caller, **arguments):
        return await self.workers[0].connect(self.config.backends["mail"], caller, arguments)

    async def connect(self, caller):
        code = await self.code(await self.callback(await self.link(caller), caller.name))
        assert (await self.tool(caller, code=f" {code.lower()}\n"))[0]

    async def listed(self):
        found = await self.service.ListUserCredentials(pb.ListUserCredentialsRequest(), metadata=ADMIN)
        return [one.name.subject for one in found.credentials]

    def cut_store(self):
        """Gives the function that mends it."""
        store = self.plane.config.store

        async def fail(*_):
            raise Unavailable("cut")

        store.get = store.commit = fail
        return lambda: (delattr(store, "get"), delattr(store, "commit"))


@contextlib.asynccontextmanager
async def opened(folder):
    with Authority() as authority:
        async with (
            running(ControlOptions(listen="127.0.0.1:0", data_dir=folder), TOKENS) as plane,
            rpc.channel(f"127.0.0.1:{plane.port}", Tls()) as channel,
            anyio.create_task_group() as tasks,
        ):
            world = World(plane, channel, authority, folder)
            for worker in world.workers:
                tasks.start_soon(worker.run)
            await world.mount()
            yield world
            tasks.cancel_scope.cancel()


@pytest.fixture
async def world(tmp_path):
    async with opened(tmp_path) as made:
        yield made


async def eventually(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.01)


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
    assert (status, "invalid_grant" in page, "code_verifier" in page) == (400, True, False)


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
    assert await world.listed() == []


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
    await world.tool(BOB, disconnect=True)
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
    (entry,) = (await config.store.scan(stored.PREFIX))[1]
    assert config.state.ring.is_current(pb.UserCredential.FromString(entry.value).grant)
    assert await world.token(ADA, 1)


async def test_a_record_copied_to_another_user_does_not_open(world):
    await world.connect(ADA)
    (entry,) = (await world.plane.config.store.scan(stored.PREFIX))[1]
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
