"""What any release stored opens in this one, and is served as it was. make.py wrote the files."""

import json
import shutil
from pathlib import Path

import pytest
from google.protobuf.json_format import MessageToDict

from controlplane.state.version import FORMAT
from tests.support.control import TOKENS, Client
from tests.support.gateway import Cluster
from tests.support.openapi import recorder
from tests.support.wire import MODERN, Wire
from toolway.secrets.cluster_tokens import VARIABLES

pytestmark = pytest.mark.anyio

FILES = [f"{number}.{kind}" for number in range(1, FORMAT + 1) for kind in ("db", "backup")]


@pytest.mark.parametrize("name", FILES)
async def test_a_store_or_backup_of_each_format_is_served_without_an_apply(name):
    file = Path(__file__).with_name(name)
    with recorder() as backends:
        # The stored URLs are fixed, so the recorder stands in for them as their proxy.
        env = {"http_proxy": backends.url, "no_proxy": "localhost"}
        env |= {variable: getattr(TOKENS, field) for field, variable in VARIABLES.items()}
        backends.replies["http://pets.test/v1/pets/7"] = 200, {"Content-Type": "application/json"}, b"{}"
        cluster = Cluster(env=env, workers=1, retrievals=0)
        if file.suffix == ".db":
            cluster.data.mkdir()
            shutil.copyfile(file, cluster.data / "toolway.db")
        with cluster:
            admin = Client(cluster.control)
            async with admin.channel:
                if file.suffix == ".backup":
                    await admin.restore(file.read_bytes())
                await admin.call("WaitForVersion", workers=1)
                agent = Wire(*cluster.workers, MODERN, key="the-api-key-of-ann")
                assert_calls_arrive(agent, backends)
                if int(file.stem) >= 2:
                    await assert_oversight_holds(agent, admin)
                await assert_nothing_is_missing(admin)


def assert_calls_arrive(agent, backends):
    arguments = {"id": 7, "tags": ["a", "b"], "body": {"name": "Rex"}}
    for tool, query, token in (("pets", "&tenant=north", "shared-token"), ("own", "", "token-of-ann")):
        result = agent.call("call_tool", {"name": f"{tool}__pets_rename", "arguments": arguments})
        assert not result.get("isError"), result
        seen = [request for request in backends.seen if request.method == "PUT"][-1]
        assert seen.target == f"http://pets.test/v1/pets/7?tags%5B%5D=a&tags%5B%5D=b{query}"
        assert (seen.headers["Authorization"], json.loads(seen.body)) == (f"Bearer {token}", {"name": "Rex"})
    denied = {"name": "pets__pets_rename", "arguments": {"id": 101}}
    assert agent.call("call_tool", denied)["isError"]
    assert not any("/101" in request.target for request in backends.seen)


async def assert_oversight_holds(agent, admin):
    assert "dev.toolway/approvalId" in agent.call("pets__pets_rename", {"id": 13})["_meta"]
    assert "mail" in agent.text("pets__pets_rename", {"id": 7, "body": {"name": "rex@example.com"}})
    assert (await admin.call("GetIdentity", name="bob")).suspended
    assert (await admin.call("ListAdmins")).admins[0].scope == ["pets"]


async def assert_nothing_is_missing(admin):
    for kind in ("issuers", "toolsets", "limits", "rewrite_rules", "prerequisites"):
        assert getattr(await admin.call(f"List{kind.title().replace('_', '')}"), kind)
    assert (await admin.call("Sessions.GetSession", token=TOKENS.cluster, id="s")).subject == "identity:ann"
    (change,) = (await admin.call("ListChanges", name="docs")).changes
    assert (await admin.call("AcceptChange", name="docs", id=change.id)).tools == 2
    # A change of settings compiles the stored document again, under the stored names.
    pets = await admin.call("GetBackend", name="pets")
    pets.description = "Changed."
    await admin.call("UpdateBackend", backend=MessageToDict(pets))
    assert (await admin.call("GetTool", name="pets__pets_rename")).path == "/pets/{id}"
