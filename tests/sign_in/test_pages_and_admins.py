"""The gateway's own pages, callers of the control plane, and time, with both halves in the test's process."""

import asyncio
import re
import subprocess
import sys
import time
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from controlplane.cluster.sign_in import grants, records
from controlplane.cluster.sign_in.service import SignInsService
from controlplane.errors import FailedPrecondition
from controlplane.state.callers import Callers
from controlplane.state.token_keys import for_verifiers
from dataplane.http.asgi import Request
from dataplane.http.pages import PageError
from dataplane.http.sign_in import SignIn
from tests.sign_in.issuers import CLIENT, SECRET, Issuers, digest
from tests.sign_in.kit import query_of
from tests.support.control import TOKENS, Follower, control_plane, eventually, refused
from toolway.audit import Audit
from toolway.identity import Authenticator, Unauthenticated
from toolway.net import rpc
from toolway.v1 import sign_in_pb2 as pb

pytestmark = pytest.mark.anyio

BASE, KEY, VERIFIER = "https://tools.example.com", "a-key-that-is-long-enough", "v" * 43


class Site:
    """A control plane, and a sign-in service on its store whose clock the test moves."""

    def __init__(self, plane, issuers):
        self.plane, self.issuers, self.skipped = plane, issuers, 0
        self.service = SignInsService(plane.config, Audit(None), None, lambda: time.time() + self.skipped)
        self.callers = Callers(plane.config, self.service.records.ended)

    async def configure(self, kind="corp", **login):
        login = {"client_id": CLIENT, "client_secret": {"value": SECRET}} | login
        issuer = {"name": "corp", "url": f"{self.issuers.url}/{kind}", "login": login}
        await self.plane.apply(issuers=[issuer], identities=[{"name": "ci", "api_key": {"value": KEY}}])

    async def code(self, user, client_id="editor"):
        request = pb.IssuerRequest(
            issuer="corp", redirect_uri=BASE, state="s", nonce="n", code_verifier=VERIFIER
        )
        client = pb.ClientRequest(client_id=client_id, code_challenge=digest(VERIFIER), gateway=BASE)
        service = await self.service.grants()
        started = await service.start(pb.StartSignInRequest(request=request, client=client))
        answer = query_of(self.issuers.approve(started.url, user))
        return (
            await service.finish(pb.FinishSignInRequest(request=request, client=client, answer=answer))
        ).code

    async def grant(self, client_id="editor", **grant):
        request = pb.GrantTokensRequest(client_id=client_id, code_verifier=VERIFIER, **grant)
        return await (await self.service.grants()).grant(request)

    async def tokens(self, user, client_id="editor"):
        return await self.grant(client_id, code=await self.code(user, client_id))

    def snapshot(self):
        state = self.plane.config.state
        issuers = {"corp": for_verifiers(state.tables["issuers"]["corp"], state)}
        return state.snapshot(issuers=issuers, sealing_keys=tuple(state.keys.sealing))


@pytest.fixture
async def site(tmp_path):
    with Issuers() as issuers:
        async with control_plane(tmp_path) as plane:
            made = Site(plane, issuers)
            await made.configure()
            yield made


class Tab:
    """A browser at a worker that has one page of its own, /page."""

    def __init__(self, site):
        link = SimpleNamespace(channel=site.plane.channel, metadata=rpc.bearer(TOKENS.cluster))
        self.sign_in, self.cookies = SignIn(link, BASE, lambda: None), {"other": '{"a": 1}'}
        self.sign_in.apply(site.snapshot(), Authenticator(site.snapshot(), BASE))

    async def open(self, url, form=None):
        place, cookie = urlsplit(url), "; ".join(map("=".join, self.cookies.items()))
        request = Request(
            "POST" if form else "GET", place.path, place.query.encode(), {b"cookie": cookie.encode()}
        )
        request.body = (form or "").encode()
        try:
            page = await self.sign_in.serve(request) or await self._own_page(request)
        except PageError as error:
            page = error.page
        for name, value in page.headers:
            if name == b"set-cookie":
                assert value.startswith(b"__Host-") and b"; Secure" in value and b"; HttpOnly" in value
                self.cookies.update([value.decode().partition(";")[0].split("=")])
        return dict(page.headers).get(b"location", page.body).decode()

    async def _own_page(self, request):
        visit = await self.sign_in.browsers.signed_in(request)
        return visit.page("Page", f"{visit.user.subject} {visit.user.groups} {visit.form} {visit.csrf_field}")


async def test_a_page_sends_a_stranger_through_the_issuer_and_back(site):
    tab, user = Tab(site), site.issuers.hire("finance")
    at_issuer = await tab.open("/page?id=7")
    assert "prompt" not in query_of(at_issuer) and "offline_access" not in at_issuer
    assert await tab.open(site.issuers.approve(at_issuer, user)) == f"{BASE}/page?id=7"
    page = await tab.open("/page")
    assert f"jwt:corp/{user} ('finance',)" in page
    token = re.search('name="csrf" value="(.*?)"', page)[1]
    assert "{'do': 'it'}" in await tab.open("/page", f"csrf={token}&do=it")
    assert "Nothing was changed" in await tab.open("/page", "do=it")

    await site.plane.call("SignIns.EndSignIns", name=f"jwt:corp/{user}")
    assert "Your sign-in has expired" in await tab.open("/page", f"csrf={token}&do=it")


async def test_a_clients_tokens_do_not_stand_for_a_user_at_a_browser(site):
    tab, user = Tab(site), site.issuers.hire()
    tokens = await site.tokens(user)
    for held in (tokens.access_token, tokens.refresh_token, await site.code(user)):
        tab.cookies["__Host-toolway-user"] = held
        assert (await tab.open("/page")).startswith(site.issuers.url)


async def test_the_control_plane_knows_keys_and_admins_tokens_and_no_others(site):
    user = site.issuers.hire("admins")
    assert (await site.callers.caller_of(KEY)).subject == "identity:ci"
    for client in ("toolway-console", "toolway-cli"):
        token = (await site.tokens(user, client)).access_token
        caller = await site.callers.caller_of(token)
        assert (caller.subject, caller.groups) == (f"jwt:corp/{user}", ("admins",))
    await site.service.records.end([caller.sign_in])
    issuers_own = site.issuers.jwt(user, iss=f"{site.issuers.url}/corp", aud="urn:toolway:admin")
    for other in (token, (await site.tokens(user)).access_token, issuers_own, ""):
        with pytest.raises(Unauthenticated):
            await site.callers.caller_of(other)


async def test_members_get_neither_the_clients_secret_nor_a_key_that_signs(site):
    async with Follower(site.plane) as worker:
        issuer = await eventually(lambda: worker.snapshot.issuers.get("corp"))
    assert [field.name for field, _ in issuer.login.ListFields()] == ["client_id", "token_keys"]
    assert not set(site.plane.config.state.keys.data) & set(worker.snapshot.sealing_keys)
    with refused("PERMISSION_DENIED"):
        await site.plane.call("SignIns.GrantTokens", token=TOKENS.retrieval)
    with refused("PERMISSION_DENIED"):
        await site.plane.call("SignIns.EndSignIns", token=TOKENS.cluster, name="anyone")


async def test_another_issuer_under_the_same_name_inherits_no_sign_in(site):
    tokens = await site.tokens(site.issuers.hire())
    assert await Authenticator(site.snapshot(), BASE).authenticate(tokens.access_token)
    await site.configure("okta")
    with pytest.raises(Unauthenticated):
        await Authenticator(site.snapshot(), BASE).authenticate(tokens.access_token)
    with pytest.raises(FailedPrecondition):
        await site.grant(refresh_token=tokens.refresh_token)
    assert not site.issuers.grants("refresh_token")


async def test_a_wrong_client_secret_is_named_and_ends_no_sign_in(site):
    tokens = await site.tokens(site.issuers.hire())
    await site.configure(client_secret={"value": "expired"})
    with refused("DEADLINE_EXCEEDED", "client_secret"):
        asked = {"client_id": "editor", "refresh_token": tokens.refresh_token}
        await site.plane.call("SignIns.GrantTokens", token=TOKENS.cluster, **asked)
    await site.configure()
    assert (await site.grant(refresh_token=tokens.refresh_token)).access_token


async def test_refreshes_that_overlap_spend_the_issuers_token_once(site):
    tokens = await site.tokens(site.issuers.hire())
    answers = await asyncio.gather(*(site.grant(refresh_token=tokens.refresh_token) for _ in range(4)))
    assert len(site.issuers.grants("refresh_token")) == 1
    assert (await site.grant(refresh_token=answers[-1].refresh_token)).access_token


async def test_groups_that_user_info_would_not_tell_count_as_unknown(site, monkeypatch):
    await site.configure("okta")
    await site.plane.apply("other", policies=[{"name": "no", "subjects": ["group:temps"], "deny": ["*"]}])
    monkeypatch.setattr(site.issuers, "user_info_status", 403)
    tokens = await site.tokens(site.issuers.hire("temps"))
    with pytest.raises(Unauthenticated, match="does not tell its bearer's groups"):
        await Authenticator(site.snapshot(), BASE).authenticate(tokens.access_token)


async def test_without_the_issuers_refresh_token_a_sign_in_lasts_an_hour(site):
    await site.configure(scopes=["email"])
    tokens = await site.tokens(site.issuers.hire())
    assert not tokens.refresh_token and 3500 < tokens.expires_in <= 3600


async def test_codes_tokens_and_idle_sign_ins_expire_and_leave_the_store(site):
    user = site.issuers.hire()
    code, tokens, ended = await site.code(user), await site.tokens(user), await site.tokens(user)
    await (await site.service.grants()).sign_out(pb.SignInProof(token=ended.refresh_token))
    with pytest.raises(Unauthenticated, match="expired"):
        await Authenticator(site.snapshot(), BASE, clock=lambda: time.time() + 700).authenticate(
            tokens.access_token
        )
    for site.skipped, grant in (
        (grants.CODE_SECONDS + 1, {"code": code}),
        (grants.IDLE_SECONDS + 1, {"refresh_token": tokens.refresh_token}),
    ):
        with pytest.raises(FailedPrecondition, match="has ended"):
            await site.grant(**grant)
    await site.service.records.sweep()
    for prefix in (records.PREFIX, records.ENDED_PREFIX):
        assert (await site.plane.config.store.scan(prefix))[1] == []


async def test_one_user_has_only_so_many_sign_ins(site):
    held, soon = site.service.records, int(time.time()) + 1000
    for number in range(records.MAX_PER_SUBJECT + 2):
        sign_in = pb.SignIn(id=records.new_id("ada"), subject="ada", expire_time=soon + number)
        await held.add(pb.StoredSignIn(sign_in=sign_in))
    left = sorted(one.sign_in.expire_time - soon for one in await held.list("ada"))
    assert left == list(range(2, records.MAX_PER_SUBJECT + 2))


def test_services_load_no_oauth_library_until_it_is_needed():
    program = "import sys, dataplane.worker, controlplane.server; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert not {"authlib", "joserfc", "jwt"} & set(loaded.split())
