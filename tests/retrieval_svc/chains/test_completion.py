from retrieval_svc.chains import Graph, complete
from retrieval_svc.chains.graph import sees_all
from tests.support.toy_tools import FARM, tool

FILLERS = [f"farm__Other{number}" for number in range(4)]
GRAPH = Graph([*FARM, *map(tool, FILLERS)])
CHAIN = ["farm__CreateField", "farm__CreateBarn", "farm__CreateGrainSilo"]
RANKED = ["farm__AttachGrainSilo", *FILLERS]
CLEAR = [0.99, 0.004, 0.003, 0.002, 0.001]


def names(ranked, scores, query="attach a silo", limit=5):
    return [name for name, _ in complete(GRAPH, query, ranked, limit, sees_all, scores, from_scratch=True)]


def test_a_clear_winners_chain_takes_the_places_of_the_least_likely_hits():
    assert names(RANKED, [0.95, 0.03, 0.003, 0.002, 0.001]) == [*RANKED[:2], *CHAIN]


def test_an_unlikely_hits_chain_displaces_nothing_but_is_still_stated():
    ranked = [*FILLERS, "farm__AttachGrainSilo"]
    result = complete(GRAPH, "", ranked, 5, sees_all, [0.6, 0.2, 0.1, 0.05, 0.05], from_scratch=True)
    assert [name for name, _ in result] == ranked
    assert [step.name for step in result[-1][1]] == CHAIN


def test_the_best_hit_stays_even_when_its_chain_cannot_fit():
    assert names(RANKED, CLEAR, limit=1) == RANKED[:1]


def test_a_query_that_gives_an_id_spends_no_places_on_making_things():
    assert names(RANKED, CLEAR, "attach gs-0a1b2c3d4e") == RANKED


def test_hits_that_the_graph_does_not_know_yet_pass_through():
    assert names(["new__Tool", "farm__DeleteGrainSilo"], [0.6, 0.4]) == [
        "new__Tool",
        "farm__DeleteGrainSilo",
        "farm__CreateGrainSilo",
    ]
    assert names([], []) == []
