"""What a model is told to call first, unless it asks to start from scratch."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from retrieval_svc.chains import Graph, complete
from retrieval_svc.chains.graph import sees_all
from tests.support.toy_tools import FARM, tool
from toolway.catalog import OperationLink
from toolway.v1.knowledge_pb2 import Prerequisite


def advised(tools, edges=()):
    """The steps of the last tool."""
    goal = tools[-1].listed
    steps = dict(complete(Graph(tools, edges), "", [goal], 15, sees_all))[goal]
    return [step.name.partition("__")[2] for step in steps]


def rest(route, *arguments, name="", **options):
    """An operation that is named after its route, and takes the parameters of its path."""
    parameters = [part.partition("}")[0] for part in route.split("{")[1:]]
    return tool(f"a__{name or route}", *parameters, *arguments, route=route, **options)


def test_what_can_only_be_created_is_no_step():
    assert advised([tool("a__CreateSilo"), tool("a__DeleteSilo", "SiloId")]) == []


def test_a_link_from_a_write_is_no_step():
    begin = tool("a__begin", route="POST /begin", links=[OperationLink("show", ["ticket"])])
    assert advised([begin, tool("a__show", "ticket", route="GET /show")]) == []


def test_a_tool_that_may_create_is_no_look_up():
    assert advised([tool("a__get_or_create_silos"), tool("a__delete_silo", "silo_id")]) == []


@pytest.mark.parametrize("method", ["POST", "DELETE"])
def test_a_write_to_a_list_is_no_look_up(method):
    assert advised([rest(f"{method} /cows", name="listCows"), rest("GET /cows/{cow_id}")]) == []


def test_a_write_is_a_step_where_a_description_or_an_admin_demands_it():
    assert advised([tool("a__OpenGate"), tool("a__Drive", about="You must call OpenGate first.")]) == [
        "OpenGate"
    ]
    assert advised([tool("a__StartScan"), tool("a__GetFindings", "job: Returned by StartScan.")]) == [
        "StartScan"
    ]
    edge = Prerequisite(name="e", tool="farm__GetWeather", requires="farm__CreateField")
    assert advised(FARM, [edge]) == ["CreateField"]


@pytest.mark.parametrize("name", ["DeleteSilo", "UpdateSilo", "GetSilo"])
def test_saying_where_an_id_came_from_does_not_ask_for_a_new_thing(name):
    assert (
        advised([tool("a__CreateSilo"), tool(f"a__{name}", "SiloId: The ID returned by CreateSilo.")]) == []
    )


@pytest.mark.parametrize(
    ("look_up", "goal"),
    [
        ("GET /barns/", "DELETE /barns/{id}/"),
        ("GET /Barns.json", "DELETE /Barns/{Sid}.json"),
        ("GET /barns/json", "GET /barns/{id}/json"),
        ("GET /barns/list", "POST /barns/{id}:paint"),
        ("POST /barns/search", "PUT /barns/{id}"),
        ("GET /farmers/me/barns", "DELETE /barns/{barn_id}"),
        ("GET /barns", "PUT /barns/{barn_id}"),
        ("GET /barns", "GET /roofs/{barn_id}"),
    ],
)
def test_a_path_parameter_is_looked_up_in_its_collection(look_up, goal):
    assert advised([rest(look_up), rest(goal)]) == [look_up]


@pytest.mark.parametrize("parameter", ["barnIdOrKey", "barn_id_or_slug", "idBarn"])
def test_an_id_is_known_however_it_is_spelled(parameter):
    assert advised([rest("GET /barns"), rest(f"GET /roofs/{{{parameter}}}")]) == ["GET /barns"]


@pytest.mark.parametrize(
    "write",
    [
        rest("POST /barnList", name="barnList_insert"),
        rest("POST /barnList", name="barnList", about="Adds a barn to the list."),
    ],
)
def test_a_write_to_a_thing_that_is_called_a_list_is_no_look_up(write):
    assert advised([write, rest("DELETE /barnList/{id}")]) == []


def test_a_search_at_the_top_of_a_versioned_api_finds_what_its_name_says():
    search = rest("GET /rest/api/3/search", name="searchForBarnsUsingSql")
    assert advised([search, rest("GET /rest/api/3/barn/{barnId}")]) == ["searchForBarnsUsingSql"]


def test_a_list_that_a_path_narrows_gives_way_or_is_left_out():
    lists = [rest("GET /reports/cows"), rest("GET /herds/{herd}/cows")]
    assert advised([*lists, rest("DELETE /cows/{cow_id}")]) == ["GET /herds/{herd}/cows"]
    barns = [rest("POST /barns"), rest("GET /barns/colours")]
    assert advised([*barns, rest("POST /fences", "colour_id")]) == []
    assert advised([*barns, rest("POST /fences", "barn_colour_id")]) == ["GET /barns/colours"]


def test_each_of_two_parameters_in_a_row_has_its_own_look_up():
    tools = [rest("GET /farms"), rest("GET /buildings"), rest("GET /buildings/{farm}", about="List them.")]
    goal = rest("DELETE /buildings/{farm}/{build_slug}")
    assert advised([*tools, goal]) == ["GET /farms", "GET /buildings/{farm}"]


def test_a_part_without_a_list_is_found_in_its_whole():
    goal = rest("DELETE /barns/{barn}/doors/{door_id}")
    assert advised([rest("GET /barns/{id}", returns=["doors"]), goal]) == ["GET /barns/{id}"]
    assert advised([rest("GET /barns/{id}", returns=["id"]), goal]) == []


def test_a_parameter_that_no_listed_thing_has_is_not_looked_up_among_them():
    tractors = rest("GET /farms/{farm}/tractors", returns=["serial"])
    assert advised([tractors, rest("GET /tractors/{serial}")]) == ["GET /farms/{farm}/tractors"]
    assert advised([tractors, rest("GET /tractors/{weekday}")]) == []


def test_the_callers_own_account_is_no_way_to_find_users():
    assert advised([rest("GET /users/me", name="findMyUser"), rest("POST /invites", "user_id")]) == []


def test_a_deprecated_list_gives_way():
    lists = [rest("GET /barns", about="Deprecated. Lists barns."), rest("GET /barns/search")]
    assert advised([*lists, rest("DELETE /barns/{id}")]) == ["GET /barns/search"]


def test_one_word_in_two_parts_of_an_api_means_two_things():
    assert advised([rest("GET /bank/entries"), rest("GET /tax/entries/{entry}")]) == []
    assert advised([rest("GET /barn_sessions"), rest("GET /sessions/{session}")]) == []


def test_a_read_of_one_thing_is_no_way_to_find_its_parts():
    assert advised([rest("GET /sales/{id}", returns=["barn_id"]), rest("GET /barns/{barn_id}")]) == []


def test_what_is_added_to_a_collection_is_not_looked_up_in_it():
    tools = [rest("GET /cows"), rest("GET /herds/{herd}/cows")]
    assert advised([*tools, rest("PUT /herds/{herd}/cows/{cow_id}")]) == ["GET /cows"]
    assert advised([*tools, rest("POST /herds/{herd}/cows", "cow_id")]) == ["GET /cows"]
    assert advised([*tools, rest("DELETE /herds/{herd}/cows/{cow_id}")]) == ["GET /herds/{herd}/cows"]


@pytest.mark.parametrize(
    "search",
    [
        rest("GET /search", "query", name="search", about="Searches for barns and silos."),
        rest("GET /typeahead", ("resource_type", {"enum": ["barn", "silo"]}), name="search"),
    ],
)
def test_a_general_search_finds_the_kinds_of_thing_that_it_names(search):
    assert advised([search, rest("DELETE /barns/{barn_id}")]) == ["search"]
    assert advised([search, rest("DELETE /cows/{cow_id}")]) == []


def test_an_optional_id_counts_if_it_is_that_of_the_thing_acted_on():
    tools = [rest("GET /rooms.list"), rest("GET /guests.list")]
    arguments = "guest?: ID of the guest who asks.", "room?: ID of the room."
    assert advised([*tools, rest("POST /rooms.rename", *arguments)]) == ["GET /rooms.list"]
    assert advised([*tools, rest("GET /rooms.keys", *arguments)]) == ["GET /rooms.list"]
    assert advised([*tools, rest("POST /rooms.create", *arguments)]) == []


def test_a_listing_is_found_under_the_other_word_that_it_uses_for_its_things():
    listing = tool("a__list_rooms", about="Lists all chambers.", returns=["chambers"])
    assert advised([listing, tool("a__sweep", "chamber_id")]) == ["list_rooms"]


@pytest.mark.parametrize("argument", ["name", "barn_name", ("barn", {"type": "string", "format": "binary"})])
def test_a_new_value_is_not_looked_up(argument):
    assert advised([rest("GET /barns"), rest("POST /barns"), rest("POST /barns.rename", argument)]) == []


NOUNS = ["hen", "egg", "nest"]
NAMES = [f"{backend}__{verb}_{noun}" for backend in "ab" for verb in ("create", "list") for noun in NOUNS]
CATALOGS = st.dictionaries(st.sampled_from(NAMES), st.sets(st.sampled_from(NOUNS), max_size=2))


def tools_of(catalog):
    return [
        tool(name, *(f"{noun}_id: The ID of the A {noun}." for noun in sorted(nouns)))
        for name, nouns in sorted(catalog.items())
    ]


@given(CATALOGS)
def test_no_catalog_gets_a_write_as_a_step(catalog):
    for _, steps in complete(Graph(tools_of(catalog)), "a new egg", list(catalog), 15, sees_all):
        assert all("list" in step.name for step in steps)


@settings(max_examples=150)
@given(CATALOGS, CATALOGS)
def test_a_graph_after_a_change_equals_one_that_is_derived_anew(before, change):
    others = {name: nouns for name, nouns in before.items() if name.startswith("b")}
    after = tools_of(others | {name: nouns for name, nouns in change.items() if name.startswith("a")})
    assert Graph(after, previous=Graph(tools_of(before))).needs == Graph(after).needs


def test_a_change_derives_nothing_again_for_an_unrelated_backend():
    old = Graph([*FARM, tool("shop__ListCarts")])
    new = Graph([*FARM, tool("shop__ListCarts"), tool("shop__Pay", "CartId")], previous=old)
    assert new.needs["farm__CreateBarn"] is old.needs["farm__CreateBarn"]
    assert "shop__Pay" in new.needs


def test_the_filter_id_of_a_list_is_not_the_id_of_a_thing_in_its_name():
    tools = [
        rest("GET /api/farm/barns/", "id?", name="farm_barns_list"),
        rest("POST /api/farm/barns/", name="farm_barns_create", returns=["id"]),
        rest("GET /api/farm/barns/{id}/", name="farm_barns_retrieve"),
        rest("GET /api/farm/barn-types/{id}/", name="farm_barn_types_retrieve"),
        rest("GET /api/farm/barn-types/", "id?", name="farm_barn_types_list"),
    ]
    goal = tools[-1].listed
    assert not dict(complete(Graph(tools, ()), "list barn types", [goal], 15, sees_all))[goal]
