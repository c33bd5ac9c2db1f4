from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from retrieval_svc.rewrite import Rewriter
from retrieval_svc.rewrite.rewriter import MAX_ADDITIONS
from retrieval_svc.rewrite.rules import RULES_PER_SET
from tests.support.toy_tools import FARM, tool
from toolway.catalog import Catalog
from toolway.v1.knowledge_pb2 import RewriteRule

TOOLS = [
    *FARM,
    tool("farm__ListGreenSheds", about="Lists sheds. Each has a Combine Harvester Unit inside."),
    tool("farm__PaintGreenShed", "GreenShedId"),
    tool(
        "farm__ListTractors",
        about="Lists tractors with a power take-off (PTO) or a ROPS (roll over bar set).",
    ),
    tool("farm__SellTractor", ("TractorId", {"type": "string", "pattern": "^zq-[0-9a-f]{8}$"})),
    tool("farm__FeedGoat", ("id", {"type": "string", "examples": ["an_9f8e7d6c5b"]})),
    tool("farm__ShearSheep", "SheepId: For example, W0123456789."),
    tool("farm__ListIrrigationGateways"),
    tool("farm__DeleteFertilization"),
    tool("route66__ListStops"),
]
REWRITER = Rewriter(TOOLS, {"route66": Catalog(description="The Mother Road Atlas (MRA).")})


def added(rewriter, *query):
    return " ".join(dict.fromkeys(one.words for one in rewriter.additions(*query)))


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("which have a PTO", "power take off"),
        ("list PTOs", "power take off"),
        ("open the MRA", "mother road atlas"),
        ("scrap zq-0a1b2c3d", "tractor"),
        ("weigh an_11aa22bb33", "goat"),
        ("weigh W9876543210", "sheep"),
        ("remove barn-0a1b2c3d", ""),
        ("empty f-0a1b2c3d4e5f", "field"),
        ("close igw-0a1b2c3d4e5f", "irrigation gateway"),
        ("list IGs", "irrigation gateway"),
        ("list igs", "irrigation gateway"),
        ("sell trac", "tractor"),
        ("sell trctr", "tractor"),
        ("undo the f11n", "fertilization"),
        ("R66 stops", "route66"),
        ("start the CHU", "combine harvester unit"),
    ],
)
def test_ids_and_short_forms_get_the_catalogs_words(query, words):
    assert added(REWRITER, query).split()[: len(words.split()) or None] == words.split()


def test_the_rest_of_the_query_decides_between_two_meanings():
    assert added(REWRITER, "attach gs-0a1b2c3d4e").startswith("grain silo")
    assert added(REWRITER, "paint gs-0a1b2c3d4e").startswith("green shed")


@pytest.mark.parametrize(
    "query",
    [
        "list the barns",
        "LIST THE BARNS",
        "what is the weather like on the far side of the big fie today",
        "a bar in town",
        "list FER",
        "list fer",
        "please list what the IG has said about it so far",
        'rename it to "PTO"',
        "weigh W98765",
        "トラクターを売る",
        "",
    ],
)
def test_plain_words_are_left_alone(query):
    assert added(REWRITER, query) == ""


@pytest.mark.parametrize(
    "query", ["list PTOs", "scrap zq-0a1b2c3d", "sell trctr", "list IGs", "open the MRA"]
)
def test_nothing_is_added_from_tools_that_the_caller_cannot_see(query):
    assert added(REWRITER, query)
    assert added(REWRITER, query, lambda name: name == "farm__GetWeather") == ""


def test_an_admins_rule_adds_its_words_beside_the_extracted_ones():
    rules = [RewriteRule(name="rain", pattern=r"(?i)\bwill it rain\b", words="weather forecast")]
    rewriter = Rewriter(TOOLS, {}, rules, previous=REWRITER)
    assert added(rewriter, "Will it rain on the PTO") == "weather forecast power take off"
    assert added(rewriter, "will it rainbow") == ""


def test_every_one_of_many_rules_applies():
    rules = [RewriteRule(name=f"r{n}", pattern=rf"\bx{n}\b", words=f"w{n}") for n in range(3 * RULES_PER_SET)]
    rewriter = Rewriter([], {}, rules)
    assert all(added(rewriter, f"see x{n}") == f"w{n}" for n in range(len(rules)))
    assert len(added(rewriter, " ".join(f"x{n}" for n in range(99))).split()) == MAX_ADDITIONS


def test_a_pattern_that_would_backtrack_for_ever_still_ends():
    rewriter = Rewriter([], {}, [RewriteRule(name="r", pattern="^(a+)+$", words="all")])
    assert added(rewriter, "a" * 50_000 + "!") == ""
    assert added(rewriter, "a" * 50_000) == "all"


@settings(max_examples=300)
@given(st.lists(st.text("gsiwfGSIW0169-_é", min_size=1, max_size=14), max_size=8).map(" ".join))
def test_any_query_gets_only_words_from_the_catalog(query):
    catalog = " ".join(f"{one.listed} {one.definition}" for one in TOOLS).lower()
    assert all(word in catalog for word in added(REWRITER, query).split())


def test_hidden_meanings_do_not_crowd_out_the_one_that_a_caller_sees():
    others = [
        tool(f"big__{verb}Gr{a}S{b}") for verb in ("Get", "Put", "List") for a in "abcdef" for b in "ghijk"
    ]
    rewriter = Rewriter([*others, tool("farm__PaintGreenShed")], {})
    assert added(rewriter, "paint the GS", lambda name: name.startswith("farm__")) == "green shed"


@pytest.mark.parametrize("query", ["sell tracé", "sell étrac", "sell trac\u0327a"])
def test_a_part_of_an_accented_word_is_no_short_form(query):
    assert added(REWRITER, query) == ""


def test_a_short_form_is_read_inside_text_without_spaces():
    assert added(REWRITER, "すべてのPTOを表示") == "power take off"


@pytest.mark.parametrize("nouns", list(permutations(["Goat", "Hen", "Pig"])))
def test_an_id_shape_of_several_fields_gets_the_same_meaning_in_every_process(nouns):
    shape = {"type": "string", "pattern": "^zq-[0-9a-f]{8}$"}
    tools = [
        tool("a__Swap", *((f"{noun}Id", shape) for noun in nouns)),
        *(tool(f"a__List{n}s") for n in nouns),
    ]
    assert added(Rewriter(tools, {}), "zq-0a1b2c3d") == nouns[-1].lower()
