"""Ranking on the real model, and without one."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retrieval_svc.embedding.cache import Embeddings
from retrieval_svc.engines.numpy import NumpyEngine
from retrieval_svc.index.scope import Scope
from retrieval_svc.indexing.builder import Index
from retrieval_svc.ranking.ranker import SMALL_SCOPE
from retrieval_svc.ranking.scoring import WEIGHTS
from retrieval_svc.text.addition import Addition
from tests.support.search import TOOLS, fillers, real_model, tool

CATALOG = TOOLS + fillers(SMALL_SCOPE + 50)
ABOUT = {"garage": "Fleet maintenance for Acme"}


@pytest.fixture(scope="module")
def embeddings():
    return Embeddings(real_model(), None)


@pytest.fixture(scope="module")
def hybrid(embeddings):
    return Index.of(CATALOG, ABOUT, embeddings).ranker


@pytest.fixture(scope="module", params=["lexical", "hybrid"])
def ranker(request):
    return request.getfixturevalue("hybrid") if request.param == "hybrid" else Index.of(CATALOG, ABOUT).ranker


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("what is the forecast in Oslo", "weather__get_forecast"),
        ("remove an invoice", "billing__deleteInvoice"),
        ("add an invoice", "billing__createInvoice"),
        ("show invoices", "billing__listInvoices"),
        ("forcast for a ctiy", "weather__get_forecast"),
        ("avif", "media__convert"),
        ("acme fleet", "garage__book_repair"),
        ("我想买火车票", "rail__chaxun"),
        ("РАСПИСАНИЕ", "rail__raspisanie"),
        ("किराया", "rail__samay"),
    ],
)
def test_finds_the_tool_first(ranker, query, best):
    assert ranker.rank(query).names[0] == best


def test_finds_a_tool_that_shares_no_word_with_the_query(hybrid):
    assert hybrid.rank("my car is broken").names[0] == "garage__book_repair"


def test_a_word_that_the_query_may_mean_lifts_a_tool_but_is_not_shown_as_matched():
    for noun, best in (("bill", "shop__get_invoice"), ("directory", "shop__get_folder")):
        tools = [tool("shop__get_folder", "Gets a folder."), tool("shop__get_invoice", "Gets an invoice.")]
        ranking = Index.of(tools).ranker.rank(f"get the {noun}", explain=True)
        assert (ranking.names[0], ranking.reasons[0].terms) == (best, ["get"])


def test_a_name_with_a_noun_that_was_not_asked_for_ranks_lower(embeddings):
    tools = [tool("shop__list_archived_orders", "Lists orders."), tool("shop__list_orders", "Lists orders.")]
    ranker = Index.of([*TOOLS, *tools], {}, embeddings).ranker
    assert ranker.rank("show orders").names[0] == "shop__list_orders"
    assert ranker.rank("show archived orders").names[0] == "shop__list_archived_orders"


def test_without_a_model_a_query_that_matches_nothing_finds_nothing():
    assert Index.of(TOOLS).ranker.rank("my car is broken").names == []


def test_every_name_finds_its_own_tool_first(ranker):
    for one in CATALOG[:40]:
        for query in (
            one.listed,
            one.name,
            f" `{one.listed.upper()}` ",
            f"inspect a ledger with {one.listed}.",
        ):
            assert ranker.rank(query, 1).names == [one.listed], query


def test_a_name_of_stop_words_and_one_that_differs_in_case_are_still_exact():
    ranker = Index.of([tool("a__who", "x"), tool("a__Who", "who"), *CATALOG]).ranker
    assert [ranker.rank(name, 1).names for name in ("who", "Who")] == [["a__who"], ["a__Who"]]


def test_each_task_of_a_query_gets_its_tool(ranker):
    names = ranker.rank("Inspect the walnut. Refund the payment, then check the forecast for Oslo.", 5).names
    assert {"billing__refund", "weather__get_forecast"} <= set(names)


def test_a_caller_with_few_tools_gets_the_best_of_those(hybrid):
    scope = Scope(hybrid.corpus, ["mail__search", "billing__refund", "absent__tool"])
    assert hybrid.rank("inspect a ledger and give money back", scope=scope).names == [
        "billing__refund",
        "mail__search",
    ]


def test_a_large_scope_is_filtered_before_it_is_ranked(ranker):
    allowed = {one.listed for one in CATALOG if "ledger" not in one.name and "sensor" not in one.name}
    assert len(allowed) > SMALL_SCOPE
    names = ranker.rank("inspect a ledger sensor", 30, Scope(ranker.corpus, allowed)).names
    assert len(names) == 30 and set(names) <= allowed


def test_an_exact_name_does_not_reveal_a_hidden_tool(ranker):
    scope = Scope(ranker.corpus, [one.listed for one in CATALOG if one.backend != "billing"])
    assert "billing__refund" not in ranker.rank("billing__refund", scope=scope).names


def test_results_do_not_depend_on_how_the_index_came_about(hybrid, embeddings):
    index = Index()
    index.use(embeddings, NumpyEngine())
    for tools in (
        random.Random(1).sample(CATALOG, 100),
        [tool("mail__search", "Old."), *CATALOG[20:]],
        CATALOG[::-1],
    ):
        index.update(tools, ABOUT)
        while index.embed_some():
            pass
    for query in ("inspect a saddle", "send mail, then refund the customer", "old"):
        fresh, grown = hybrid.rank(query), index.ranker.rank(query)
        assert grown.names == fresh.names
        assert grown.scores == pytest.approx(fresh.scores, rel=0.05)


def test_a_tool_that_is_not_embedded_yet_is_found_beside_those_that_are(embeddings):
    index = Index.of(CATALOG, ABOUT, embeddings)
    index.update([*CATALOG, tool("zoo__feed_penguins", "Feeds the penguins.")], ABOUT)
    assert index.embedded == len(CATALOG)
    assert index.ranker.rank("feed the penguins").names[0] == "zoo__feed_penguins"
    assert index.ranker.rank("my car is broken").names[0] == "garage__book_repair"


def test_an_explanation_accounts_for_the_scores(hybrid):
    ranking = hybrid.rank("remove an invoice", 2, explain=True)
    first, second = (sum(why.contributions.values()) for why in ranking.reasons)
    assert ranking.scores[0] / ranking.scores[1] == pytest.approx(2.718281828 ** (first - second), rel=1e-3)
    assert ranking.reasons[0].terms == ["remov", "invoic"]
    assert ranking.reasons[0].contributions.keys() == WEIGHTS["hybrid"]["single"].keys()


@given(
    query=st.text(max_size=60)
    | st.lists(st.sampled_from(["a", "mail", ",", ".", "and", "__", "\n", "?"])).map(" ".join)
)
def test_any_text_gives_distinct_tools_in_order(ranker, query):
    ranking = ranker.rank(query, 7)
    assert len(set(ranking.names)) == len(ranking.names) <= 7
    assert ranking.scores == sorted(ranking.scores, reverse=True)
    assert all(0 <= score <= 3 for score in ranking.scores)


def test_an_empty_catalog_finds_nothing(embeddings):
    index = Index.of(TOOLS, {}, embeddings)
    index.update([], {})
    assert index.ranker.rank("anything").names == []


def test_among_many_equal_tools_every_replica_finds_the_same_ones():
    copies = [tool(f"tenant{number}__list_items", "Lists items.") for number in range(2 * SMALL_SCOPE)]
    grown = Index.of(copies[SMALL_SCOPE:])
    grown.update(copies, {})
    assert grown.ranker.rank("show the items") == Index.of(copies).ranker.rank("show the items")


def test_a_removed_tool_no_longer_corrects_typos():
    kept, removed = tool("farm__feed", "Feeds geese. Also chickens."), tool("farm__chickens", "Geese.")
    index = Index.of([kept, removed])
    assert "farm__feed" in index.ranker.rank("chickns").names
    index.update([kept], {})
    assert index.ranker.rank("chickns") == Index.of([kept]).ranker.rank("chickns")
    assert index.ranker.rank("gesee").names == ["farm__feed"]


def test_the_model_is_spared_only_where_the_words_leave_no_doubt(embeddings):
    crowd = [
        tool(f"shop__listOrder{number}", f"Lists order number {number}.") for number in range(SMALL_SCOPE)
    ]
    ranker = Index.of([*TOOLS, *crowd, tool("shop__cancelOrder", "Cancels an order.")], {}, embeddings).ranker

    def best(query):
        ranking = ranker.rank(query, explain=True)
        return ranking.names[0], len(ranking.names), "text_cosine" in ranking.reasons[0].contributions

    assert best("cancel an order") == ("shop__cancelOrder", 15, False)
    assert best("call off my order")[1:] == (15, True)


def test_a_deprecated_or_prerelease_twin_ranks_lower_unless_its_version_is_asked_for(embeddings):
    twins = [
        tool("zoo__a_list_V1_pets", "Deprecated. Lists pets."),
        tool("zoo__listV1beta1Pets", "Lists pets."),
        tool("zoo__listV1Pets", "Lists pets."),
    ]
    ranker = Index.of([*TOOLS, *twins], {}, embeddings).ranker
    for query in ("list pets", "list all pets, then count those pets"):
        assert ranker.rank(query).names[0] == "zoo__listV1Pets"
    assert ranker.rank("list v1beta1 pets").names[0] == "zoo__listV1beta1Pets"


def test_a_question_favours_a_tool_that_reads(ranker):
    assert ranker.rank("Which invoice is Ann's?").names[0] == "billing__listInvoices"


def test_each_backend_that_is_named_gets_one_of_the_first_places(ranker):
    names = ranker.rank("inspect a ledger for garage or media", 5).names
    assert {"garage__book_repair", "media__convert"} <= set(names)


def test_the_words_of_a_backends_rule_count_for_its_tools_alone(ranker):
    def first(backend):
        added = [Addition("zork", "refund payment forecast city", backend=backend)]
        return ranker.rank("zork", additions=added).names[0]

    assert (first("billing"), first("weather")) == ("billing__refund", "weather__get_forecast")


def test_doubts_only_a_query_that_no_tool_serves(ranker):
    assert ranker.rank("play jazz on Spotify").doubtful
    assert not ranker.rank("refund a payment").doubtful
