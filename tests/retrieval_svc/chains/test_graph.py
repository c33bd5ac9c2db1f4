import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from retrieval_svc.chains import Graph, complete
from retrieval_svc.chains.graph import MAX_STEPS, sees_all
from retrieval_svc.chains.profile import MAX_FIELDS, MAX_SENTENCE
from retrieval_svc.chains.service import explain_chain
from retrieval_svc.rewrite import Rewriter
from tests.support.toy_tools import FARM, tool
from toolway.catalog import OperationLink
from toolway.v1.knowledge_pb2 import Prerequisite


def steps(tools, goal, query="", edges=(), hidden=(), from_scratch=True):
    graph = Graph(tools, edges)
    result = complete(graph, query, [goal], 15, lambda name: name not in hidden, from_scratch=from_scratch)
    return dict(result)[goal]


def order(*arguments, **options):
    return [step.name.partition("__")[2] for step in steps(*arguments, **options)]


def test_a_chain_gives_the_calling_order_and_what_each_step_supplies():
    found = steps(FARM, "farm__AttachGrainSilo")
    assert [(step.name, step.supplies, step.kind, step.alternative) for step in found] == [
        ("farm__CreateField", "FieldId", "creates", "farm__ListFields"),
        ("farm__CreateBarn", "BarnId", "creates", "farm__ListBarns"),
        ("farm__CreateGrainSilo", "GrainSiloId", "creates", ""),
    ]


@pytest.mark.parametrize("goal", ["farm__CreateField", "farm__ListBarns", "farm__GetWeather"])
def test_a_tool_that_refers_to_nothing_has_no_chain(goal):
    assert order(FARM, goal, "list barns and create a field") == []


@pytest.mark.parametrize(
    ("maker", "user", "argument"),
    [
        ("CreateHayBale", "WeighHayBale", "HayBaleIds"),
        ("create_hay_bale", "weigh", "hay_bale_name"),
        ("hayBaleCreate", "hayBaleWeigh", "source_hay_bale_id"),
        ("hay-bales-create", "get-hay-bale", "id"),
        ("CreateHaybale", "Weigh", "HayBaleId"),
        ("create_hay_bale", "weigh", "target: The ID of the hay bale to weigh."),
        ("CreateHayBale", "DeleteHayBale", "BaleName"),
        ("create_policy", "apply", "policies: A list of policy ids."),
        ("create_issue", "comment", "issue_number"),
    ],
)
def test_an_argument_finds_its_creator_however_it_is_spelled(maker, user, argument):
    assert order([tool(f"a__{maker}"), tool(f"a__{user}", argument)], f"a__{user}") == [maker]


@pytest.mark.parametrize(
    "argument",
    [
        "count: The number of barns.",
        "BarnColour",
        ("BarnId", {"type": "string", "enum": ["red", "blue"]}),
        ("BarnId", {"type": "boolean"}),
    ],
)
def test_an_argument_that_only_sounds_like_a_reference_makes_no_edge(argument):
    assert order([tool("a__CreateBarn"), tool("a__Paint", argument)], "a__Paint") == []


def test_a_catalogs_own_word_for_id_is_learned():
    tools = [
        tool("a__CreateBarn", returns=["BarnTicket"]),
        tool("a__DeleteBarn", "BarnTicket"),
        tool("a__Paint", "BarnTicket"),
    ]
    assert order(tools, "a__Paint") == ["CreateBarn"]
    assert order(tools[::2], "a__Paint") == []


def test_a_verb_that_may_create_does_so_only_without_the_id():
    tools = [
        tool("a__StartTractors", "TractorIds", returns=["TractorId"]),
        tool("a__RunTractors", returns=["TractorId"]),
        tool("a__StopTractors", "TractorIds"),
    ]
    assert order(tools, "a__StopTractors") == order(tools, "a__StartTractors") == ["RunTractors"]


def test_an_id_is_traced_to_the_tool_that_returns_it_without_taking_it():
    tools = [
        tool("a__Subscribe", returns=["SubscriptionId"]),
        tool("a__Renew", "SubscriptionId", returns=["SubscriptionId"]),
        tool("a__Unsubscribe", "SubscriptionId"),
    ]
    assert order(tools, "a__Unsubscribe") == ["Subscribe"]


def test_what_cannot_be_created_is_looked_up_by_name():
    tools = [tool("a__list_films"), tool("a__search_films", "query"), tool("a__get_cast", "film_id")]
    assert [(step.name, step.kind) for step in steps(tools, "a__get_cast")] == [("a__search_films", "finds")]


def test_a_step_is_a_look_up_and_creating_is_only_its_alternative():
    (step,) = steps(FARM, "farm__CreateBarn", from_scratch=False)
    assert (step.name, step.kind, step.alternative) == ("farm__ListFields", "finds", "farm__CreateField")


def test_an_optional_argument_counts_when_the_query_names_its_noun():
    tools = [*FARM, tool("farm__CreateFence", "FieldId?")]
    assert order(tools, "farm__CreateFence", "build a fence") == []
    assert order(tools, "farm__CreateFence", "build a fence around two fields") == ["CreateField"]


def test_a_description_can_make_an_optional_argument_required():
    fence = tool("farm__CreateFence", "FieldId?", about="Creates a fence. You must specify a field ID.")
    assert order([*FARM, fence], "farm__CreateFence") == ["CreateField"]


def test_a_required_object_is_searched_for_references():
    place = {"type": "object", "properties": {"fieldId": {"type": "string"}}, "required": ["fieldId"]}
    (step,) = steps([*FARM, tool("farm__Sow", ("place", place))], "farm__Sow")
    assert (step.name, step.supplies) == ("farm__CreateField", "place.fieldId")


def test_another_backend_supplies_an_argument_only_if_this_one_speaks_of_it():
    stranger = tool("shop__Sell", "BarnId: The barn to sell.")
    partner = tool("bank__Insure", "BarnId: The ID of the Farm barn.")
    assert order([*FARM, stranger, partner], "shop__Sell") == []
    assert order([*FARM, stranger, partner], "bank__Insure") == ["CreateField", "CreateBarn"]


def test_rest_paths_give_the_chain_when_names_say_nothing():
    tools = [
        tool("a__op1", route="POST /shelves"),
        tool("a__op2", route="GET /shelves"),
        tool("a__op3", "s", route="POST /shelves/{s}/books"),
        tool("a__op4", "x", "y", route="DELETE /shelves/{x}/books/{y}"),
        tool("a__op5", "x", route="POST /shelves/{x}"),
    ]
    found = [(step.name, step.supplies, step.alternative) for step in steps(tools, "a__op4")]
    assert found == [("a__op1", "x", "a__op2"), ("a__op3", "y", "")]


def test_an_openapi_link_is_an_edge():
    tools = [
        tool("a__begin", route="POST /begin", links=[OperationLink("finish", ["ticket"])]),
        tool("a__finish", "ticket?", route="POST /finish"),
    ]
    assert [(step.name, step.supplies) for step in steps(tools, "a__finish")] == [("a__begin", "ticket")]


@pytest.mark.parametrize(
    ("about", "argument", "expected"),
    [
        ("", "handle: The value returned by OpenGate.", True),
        ("", "handle: Use `OpenGate` to get one.", True),
        ("You must call OpenGate first.", "x", True),
        ("Before you call this tool, call OpenGate.", "x", True),
        ("Afterwards, call OpenGate.", "x", False),
        ("Call this before you use OpenGate.", "x", False),
        ("Do not call OpenGate first.", "x", False),
        ("", "handle: Unlike in OpenGate, any text will do.", False),
    ],
)
def test_a_description_makes_an_edge_only_where_it_puts_the_other_tool_first(about, argument, expected):
    tools = [tool("a__OpenGate"), tool("a__Drive", argument, about=about)]
    assert order(tools, "a__Drive") == ["OpenGate"] * expected


def ladder(length):
    nouns = [f"{chr(97 + at // 26)}{chr(97 + at % 26)}x" for at in range(length + 1)]
    return [
        tool(f"a__create_{noun}", *(f"{below}_id" for below in nouns[at - 1 : at]))
        for at, noun in enumerate(nouns)
    ]


def test_a_long_chain_comes_back_whole_and_in_order():
    tools = ladder(12)
    result = complete(Graph(tools), "", [tools[-1].listed], 15, sees_all, from_scratch=True)
    assert [step.name for step in result[0][1]] == [one.listed for one in tools[:-1]]
    assert len(result) == 13


def test_an_endless_chain_is_cut_at_the_limit():
    tools = ladder(600)
    assert len(steps(tools, tools[-1].listed)) == MAX_STEPS


def test_a_cycle_is_broken_by_looking_one_thing_up():
    tools = [tool("a__CreateHen", "EggId"), tool("a__CreateEgg", "HenId"), tool("a__ListHens")]
    assert order(tools, "a__CreateHen") == ["ListHens", "CreateEgg"]
    assert order(tools[:2], "a__CreateHen") == ["CreateEgg"]


def test_an_admins_edge_replaces_the_derived_one_for_its_argument():
    edge = Prerequisite(name="e", tool="farm__CreateBarn", requires="farm__GetWeather", argument="FieldId")
    assert order(FARM, "farm__CreateBarn", edges=[edge]) == ["GetWeather"]
    edge.argument = ""
    assert order(FARM, "farm__CreateBarn", edges=[edge]) == ["CreateField", "GetWeather"]


def test_an_admin_removes_either_way_to_get_an_argument_and_the_other_stays():
    edge = Prerequisite(name="e", tool="farm__CreateBarn", requires="farm__CreateField", remove=True)
    (step,) = steps(FARM, "farm__CreateBarn", edges=[edge])
    assert (step.name, step.alternative) == ("farm__ListFields", "")
    edge.requires = "farm__ListFields"
    (step,) = steps(FARM, "farm__CreateBarn", edges=[edge])
    assert (step.name, step.alternative) == ("farm__CreateField", "")


def test_an_admins_edge_to_a_missing_tool_is_ignored():
    edge = Prerequisite(name="e", tool="farm__GetWeather", requires="farm__Gone")
    assert order(FARM, "farm__GetWeather", edges=[edge]) == []


def test_a_caller_who_may_not_create_is_given_the_look_up():
    assert order(FARM, "farm__AttachGrainSilo", hidden={"farm__CreateBarn"}) == [
        "ListBarns",
        "CreateGrainSilo",
    ]


def test_explain_answers_alike_for_a_hidden_tool_and_a_missing_one():
    graph = Graph(FARM)
    assert explain_chain(graph, "farm__Gone", sees_all) is None
    assert explain_chain(graph, "farm__CreateBarn", lambda name: False) is None


def test_explain_does_not_quote_a_sentence_that_names_a_hidden_tool():
    tools = [
        tool("a__OpenGate"),
        tool("a__PickLock"),
        tool("a__Drive", "handle: The value returned by OpenGate, or obtained from PickLock."),
    ]
    explained = explain_chain(Graph(tools), "a__Drive", lambda name: name != "a__PickLock")
    assert list(explained.order) == ["a__OpenGate"]
    assert "PickLock" not in str(explained)


def test_a_new_version_reads_only_the_tools_that_changed():
    old = Graph(FARM)
    new = Graph([*FARM[:2], tool("farm__CreateBarn"), *FARM[3:]], previous=old)
    assert new.profiles["farm__CreateField"] is old.profiles["farm__CreateField"]
    assert "farm__CreateBarn" in old.needs and "farm__CreateBarn" not in new.needs


NOUNS = ["hen", "egg", "nest", "coop", "yard"]
NAMES = [f"a__{verb}_{noun}" for verb in ("create", "list", "delete") for noun in NOUNS]


@settings(max_examples=150)
@given(
    st.dictionaries(st.sampled_from(NAMES), st.sets(st.sampled_from(NOUNS), max_size=3), min_size=1),
    st.sets(st.sampled_from(NAMES)),
    st.integers(1, 8),
)
def test_any_catalog_gives_sound_results_that_show_no_hidden_tool(catalog, hidden, limit):
    graph = Graph([tool(name, *(f"{noun}_id" for noun in sorted(nouns))) for name, nouns in catalog.items()])
    ranked = [name for name in catalog if name not in hidden]
    # Another caller goes first, so that whatever is cached was cached with more rights.
    complete(graph, "", list(catalog), len(catalog), sees_all)
    result = complete(graph, "my egg", ranked, limit, lambda name: name not in hidden)
    names = [name for name, _ in result]
    assert min(limit, len(ranked)) == len(names) == len(set(names))
    assert names[:1] == ranked[:1]
    for name, requires in result:
        called = [step.name for step in requires]
        assert name not in called and len(called) == len(set(called))
        explained = explain_chain(graph, name, lambda name: name not in hidden)
        assert not any(one in f"{name} {requires} {explained}" for one in hidden)
        place = {one: at for at, one in enumerate([*explained.order, name])}
        assert all(place[one.requires] < place[one.tool] for one in explained.edges if not one.alternative)


KEYWORDS = ["properties", "items", "required", "anyOf", "allOf", "type", "enum", "description"]
KEYWORDS += ["$ref", "$defs", "pattern", "examples", "id", "_"]
SCHEMAS = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 1) | st.sampled_from([*KEYWORDS, "string", "", "é"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=300)
@given(st.sampled_from(["_", "get", "create", "a_the", "1", "to", "list_of", "delete_id"]), SCHEMAS, SCHEMAS)
def test_a_malformed_definition_costs_the_other_tools_nothing(name, schema, other):
    wrapped = {"properties": {"id": schema, "name": other, "_": other}, "required": ["id", "name", "_"]}
    odd = [
        msgspec.structs.replace(
            tool(f"farm__{name}{at}"),
            name=name,
            definition=json.dumps({"description": other, "inputSchema": one, "outputSchema": one}).encode(),
        )
        for at, one in enumerate((schema, wrapped))
    ]
    assert order([*FARM, *odd], "farm__CreateBarn") == ["CreateField"]
    assert Rewriter([*FARM, *odd], {}).additions("attach the GS")[0].words == "grain silo"


def test_only_the_first_fields_of_a_huge_schema_are_read():
    fields = [f"part{number}_id" for number in range(10 * MAX_FIELDS)]
    profile = Graph([tool("a__GetAll", *fields, returns=fields)]).profiles["a__GetAll"]
    assert len(profile.arguments) == len(profile.returns) == MAX_FIELDS
    assert all(argument.required for argument in profile.arguments)


def test_a_noun_that_ends_like_alias_is_found_in_the_plural():
    tools = [tool("a__ListCafeterias"), tool("a__DeleteCafeteria", "CafeteriaId")]
    assert order(tools, "a__DeleteCafeteria") == ["ListCafeterias"]


def test_only_the_start_of_a_huge_name_is_read():
    huge = tool("a__get_" + "_".join(f"w{number}" for number in range(5000)), returns=["id"])
    assert len(Graph([huge]).profiles[huge.listed].words) < MAX_SENTENCE
