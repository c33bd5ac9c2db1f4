"""How phrases share the hits of one search, and how personal tools join them."""

import pytest

from retrieval_svc.embedding.cache import Embeddings
from retrieval_svc.index.personal import EMBEDDED_PER_SEARCH, PersonalIndex
from retrieval_svc.index.scope import Scope
from retrieval_svc.indexing.builder import Index
from retrieval_svc.search import DEFAULT_LIMIT, Knowledge, Search
from tests.support.search import TOOLS, fillers, real_model, tool
from tests.support.snapshots import snapshot
from tests.support.toy_tools import FARM

CATALOG = [*TOOLS, *FARM, *fillers(60)]


@pytest.fixture(scope="module")
def search():
    ranker = Index.of(CATALOG, {}, Embeddings(real_model(), None)).ranker
    knowledge = Knowledge.of(snapshot(CATALOG))

    def search(*phrases, limit=0, visible=None, personal=None):
        scope, depth = Scope(ranker.corpus, visible), limit or DEFAULT_LIMIT
        return Search(ranker, knowledge, scope, phrases, depth, personal=personal).response(limit)

    return search


def names(found):
    return [hit.name for hit in found.tools]


def test_each_phrases_best_comes_first_in_the_order_of_the_phrases(search):
    found = search("get forecast", " ", "refund payment", "forecast for a city", limit=4)
    assert [(hit.name, list(hit.best_of)) for hit in found.tools[:2]] == [
        ("weather__get_forecast", [1, 4]),
        ("billing__refund", [3]),
    ]
    assert len(found.tools) == 4


def test_a_clear_best_leaves_few_hits_unless_a_limit_is_set(search):
    assert len(search("refund payment").tools) < 4
    assert len(search("refund payment", limit=12).tools) == 12
    assert len(search("inspect something").tools) == DEFAULT_LIMIT


def test_doubt_names_the_phrase_that_nothing_fits(search):
    assert not search("refund payment", "send email").doubt
    doubt = search("refund payment", "spotify play jazz").doubt
    assert '"spotify play jazz"' in doubt and "refund" not in doubt


def test_personal_tools_are_ranked_like_the_others(search):
    own = [tool("crm__find_contact", "Finds a person in the address book."), tool("crm__refund_policy", "")]
    personal = PersonalIndex([*own, *fillers(200)[-2 * EMBEDDED_PER_SEARCH :]], {})
    assert names(search("find a contact", personal=personal))[0] == "crm__find_contact"
    assert names(search("refund a payment", personal=personal))[0] == "billing__refund"
    assert names(search("find a contact", personal=personal, visible=[]))[0] == "crm__find_contact"
    assert names(search("somebody's phone number", personal=personal))[0] == "crm__find_contact"


def test_a_personal_tool_with_a_hidden_tools_name_does_not_get_its_chain(search):
    (real,) = search("farm__AttachGrainSilo", limit=1).tools
    assert real.requires
    visible = [one.listed for one in CATALOG if one.listed != real.name]
    found = search(
        real.name, limit=1, visible=visible, personal=PersonalIndex([tool(real.name, "Mine.")], {})
    )
    assert [(hit.name, hit.description, list(hit.requires)) for hit in found.tools] == [
        (real.name, "Mine.", [])
    ]
