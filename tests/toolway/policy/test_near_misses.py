"""Which names count as misspelt, and what rules make of tools that no admin has seen."""

import pytest

from dataplane.routing.own_catalogs import own_catalog
from toolway import policy
from toolway.catalog import Catalog, Listing
from toolway.catalog.shaping import catalog_of
from toolway.cluster.snapshot import Snapshot
from toolway.identity import ANONYMOUS
from toolway.policy.near_misses import Offer
from toolway.v1.access_pb2 import Policy
from toolway.v1.backend_pb2 import Backend

NAMES = ("deletePet", "get_pet", "list-orders", "crop_photo", "sensor_read", "export_v1", "getHTTPStatus")


def listing(*names, **hints):
    return Listing(
        tools=[{"name": name, "annotations": hints} for name in names], prompts=[{"name": "summary"}]
    )


OFFER = Offer({"pets": catalog_of(Backend(name="pets"), listing(*NAMES))})


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("pets__deltePet", "pets__deletePet"),
        ("pets__deleet*", "pets__deletePet"),
        ("*__delette*", "pets__deletePet"),
        ("pets__delete_pet", "pets__deletePet"),
        ("pets__delete_*", "pets__deletePet"),
        ("pets_delete*", "pets__deletePet"),
        ("pet__deletePet", "pets__deletePet"),
        ("pets__get_pets", "pets__get_pet"),
        ("pets__list_orders", "pets__list-orders"),
        ("tool:pets__list-order", "pets__list-orders"),
        ("pets__get_http_status", "pets__getHTTPStatus"),
        ("pets__deletePet, pets__get_pet", "pets__deletePet"),
        ("pets__purge - pets__get_pet", "pets__get_pet"),
        ("\u201cpets__delete*\u201d", "pets__deletePet"),
        ("prompt:pets__sumary", "prompt:pets__summary"),
    ],
)
def test_one_slip_of_a_letter_or_a_joint_is_a_near_miss(text, meant):
    assert set(OFFER.near(text)) == {meant}


@pytest.mark.parametrize(
    "text",
    [
        *(
            "pets__DELETEPET",
            "pets__*",
            "pets__set_pet",
            "*__drop*",
            "*__send*",
            "*__put*",
            "pets__export_v2",
        ),
        *("pets__undeletePet", "pets__purge", "resource:pets__file:///deletePets"),
    ],
)
def test_a_match_or_another_word_is_none(text):
    assert OFFER.near(text) == []


def seen_by_a_user(backend, **rule):
    policies = {
        "all": Policy(name="all", subjects=["anonymous"], allow=["*"]),
        "no": Policy(name="no", subjects=["anonymous"], **rule),
    }
    snapshot = Snapshot(
        backends={"pets": backend}, policies=policies, catalogs={"pets": Catalog(per_user=True)}
    )
    tools = own_catalog(backend, listing("get_pet", "wipe_pets", readOnlyHint=True), snapshot).tools
    rights = policy.Access(snapshot).rights(ANONYMOUS)
    return [tool.name for tool in tools if rights.sees(tool)], policy.warnings(snapshot)


def test_the_hints_of_a_users_own_tools_lift_no_rule_unless_an_admin_vouches():
    rule = {"deny": ["*"], "when": "tool.destructive"}
    seen, [warning] = seen_by_a_user(Backend(name="pets"), **rule)
    assert not seen and "trust_hints" in warning
    assert seen_by_a_user(Backend(name="pets", tools={"get_pet": {"read_only": True}}), **rule)[0] == [
        "get_pet"
    ]
    assert seen_by_a_user(Backend(name="pets", trust_hints=True), **rule) == (["get_pet", "wipe_pets"], [])


def test_a_misspelt_deny_holds_back_the_users_own_tool_that_it_means():
    assert seen_by_a_user(Backend(name="pets"), deny=["pets__wipe_pet"])[0] == ["get_pet"]
    assert len(seen_by_a_user(Backend(name="pets"), deny=["pets__wipe_pet"], in_advance=True)[0]) == 2
