"""The indirect ways out of a scope: refreshes, edits in two steps, and answers that tell of other things."""

import base64
import json

import pytest
from google.protobuf.json_format import MessageToJson

from controlplane.admin.teams import views
from controlplane.api.roles import EVERYTHING, Scope
from tests.controlplane.admin.test_teams import CI, DENIED, PAT, PIA, api, apply, deny, role, server
from tests.controlplane.admin.test_teams import company as company
from tests.support.certificates import authority
from tests.support.control import Follower, refused
from tests.support.servers.authority import JsonServer

pytestmark = pytest.mark.anyio


class Site(JsonServer):
    def answer(self, *_):
        return 200, self.body


@pytest.fixture
def site():
    with Site() as serving:
        yield serving


def published(port, operations=None):
    return json.loads(base64.b64decode(api("", port, operations)["files"]["api.json"]))


async def names(plane, backend):
    return [tool.own_name for tool in (await plane.call("ListTools", backend=backend)).tools]


@pytest.mark.parametrize(
    ("later", "reason"),
    [(published(1), "same server"), (published(5, {"read": "get /items", "clean": "delete /items"}), "lift")],
    ids=["server", "name"],
)
async def test_a_refresh_does_nothing_that_an_edit_may_not(company, site, later, reason):
    site.body = published(5)
    await apply(company, backends=[{"name": "pay-web", "openapi": site.url}])
    site.body = published(5, {"read": "get /items", "wipe": "delete /items", "more": "get /more"})
    assert not (await company.call("RefreshBackend", token=PAT, name="pay-web")).pending_change
    site.body = later
    change = (await company.call("RefreshBackend", token=PAT, name="pay-web")).pending_change
    assert change and await names(company, "pay-web") == ["more", "read", "wipe"]
    with refused(DENIED, reason):
        await company.call("AcceptChange", token=PAT, name="pay-web", id=change)
    await company.call("AcceptChange", name="pay-web", id=change)


async def test_a_tool_that_a_wider_rule_names_is_not_dropped_and_added_anew(company):
    await company.apply("more.yaml", policies=[deny("no-reading", "pay-api__read")])
    for backend in (
        api("pay-api", 2, {"wipe": "delete /items"}),
        api("pay-api", 2, {"wipe": "delete /items", "look": "get /v2/items"}),
        server("pay-api", 2),
        api("pay-api", 2, exclude={"names": ["read"]}),
    ):
        with refused(DENIED, "a wider rule names read"):
            await apply(company, backends=[backend])
    await apply(company, backends=[api("pay-api", 2, {"read": "get /items"})])
    await company.call("UpdateAdminRole", admin=role("pat", "editor", "pay-api"))
    with refused(DENIED, "a wider rule names read"):
        await company.call("DeleteBackend", token=PAT, name="pay-api")


async def test_an_operation_that_a_wider_rule_names_is_not_offered_a_second_time(company, site):
    served = {"read": "get /items", "wipe": "delete /items"}
    site.body = published(5, served)
    await apply(company, backends=[{"name": "pay-web", "openapi": site.url}])
    guard = {
        "name": "mask",
        "tools": ["pay-api__re*", "pay-web__read"],
        "inspect": ["results"],
        "find": ["email"],
    }
    await company.apply("more.yaml", guards=[guard])
    await apply(company, backends=[api("pay-api", 2, served | {"add": "post /items"})])
    with refused(DENIED, "only an owner may add a tool"):
        await apply(company, backends=[api("pay-api", 2, served | {"look": "get /v2/items"})])
    with refused(DENIED, "a new name for wipe"):
        await apply(company, backends=[api("pay-api", 2, {"read": "get /items", "tidy": "delete /v2/items"})])
    site.body = published(5, served | {"look": "get /v2/items"})
    change = (await company.call("RefreshBackend", token=PAT, name="pay-web")).pending_change
    with refused(DENIED, "only an owner may add a tool"):
        await company.call("AcceptChange", token=PAT, name="pay-web", id=change)
    await company.call("AcceptChange", name="pay-web", id=change)


async def test_a_refresh_takes_a_client_certificate_to_no_new_origin(company, site, tmp_path):
    made, site.body = authority(tmp_path, "ca"), published(5)
    tls = {"cert": {"value": made.cert.read_text()}, "key": {"value": made.key.read_text()}}
    await company.call("CreateBackend", backend={"name": "pay-web", "openapi": site.url, "tls": tls})
    site.body = published(7)
    status = await company.call("RefreshBackend", token=PAT, name="pay-web")
    assert "now sends the credential to" in MessageToJson(status)


async def test_a_tool_that_a_wider_rule_names_is_not_renamed_at_its_server(company):
    await company.apply("more.yaml", policies=[deny("no-drops", "pay-mcp__drop")])
    async with Follower(company, offers={"pay-mcp": ["drop"]}) as worker:
        await apply(company, backends=[server("pay-mcp", 5)])
        await company.call("WaitForVersion", token=PAT, backends_tried=True)
        worker.offers["pay-mcp"] = ["tidy"]
        change = (await company.call("RefreshBackend", token=PAT, name="pay-mcp")).pending_change
        assert change
        with refused(DENIED, "a wider rule names drop"):
            await company.call("AcceptChange", token=PAT, name="pay-mcp", id=change)


async def test_an_exclusion_does_not_tell_which_tools_others_have(company):
    for guess in ("secret-hr__secret_s*", "secret-hr__secret_z*"):
        with refused("INVALID_ARGUMENT", "matches no tool"):
            toolset = {"name": "pay-set", "tools": ["pay-*"], "exclude": [guess]}
            await apply(company, PIA, dry_run=True, toolsets=[toolset])


async def test_a_planner_cannot_test_guesses_of_a_stored_secret(company):
    def guessing(guess):
        return api("pay-api", 2, credential={"bearer": {"value": guess}})

    for planner in (PIA, CI):
        answers = set()
        for backend in map(guessing, ("the-stored-secret", "a-wrong-guess")):
            applied = await apply(company, planner, dry_run=True, backends=[backend])
            updated = await company.call("UpdateBackend", token=planner, backend=backend, validate_only=True)
            answers.add((MessageToJson(applied), MessageToJson(updated)))
        assert len(answers) == 1 and "does not compare" in applied.warnings[0]
    assert (await apply(company, dry_run=True, backends=[guessing("a-new-one")])).updated


def test_a_call_names_no_rule_outside_the_scope():
    line = {"name": "pay-api__wipe", "outcome": "denied", "policy": "secret-wipes", "reason": "secret-wipes"}
    team = Scope(frozenset(["pay-*"]))
    assert "secret" not in str(views.call(line, team))
    assert views.call(line, EVERYTHING) == line
    assert views.call(own := line | {"policy": "pay-closed"}, team) == own
