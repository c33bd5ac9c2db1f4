"""One contract for each kind of engine, run on the embedded one and on the real one."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest

from retrieval_svc.embedding.models import unit
from retrieval_svc.engines import Filter
from retrieval_svc.engines.choice import dense_engines, lexical_engine
from tests.support.needs import missing
from tests.support.servers.milvus import MilvusServer
from toolway.errors import UserError

LARGEST_ID = 2**63 - 1


@pytest.fixture(scope="module")
def milvus(tmp_path_factory):
    with MilvusServer(tmp_path_factory.mktemp("milvus")) as server:
        yield server


class Lexical:
    """Tool n has "common" in its headline, and so does best for it where n is small."""

    def __init__(self, engine):
        self.engine = engine

    def add(self, ids, backend="a"):
        texts = [(" ".join(["common"] + ["filler"] * min(id, 30)), "") for id in ids]
        self.engine.add(ids, [backend] * len(ids), texts)

    def search(self, limit=100, within=None):
        return self.engine.search(["common"], limit, within)


class Dense:
    """Tool n lies further from the query as n grows."""

    def __init__(self, engine):
        self.engine = engine

    def add(self, ids, backend="a"):
        self.engine.add(ids, [backend] * len(ids), unit(np.array([[10, min(id, 30), 0, 0] for id in ids])))

    def search(self, limit=100, within=None):
        return self.engine.search(np.eye(1, 4, dtype=np.float32), limit, within)[0]


def make(request, kind):
    if kind == "lucene" and not (find_spec("jnius") and find_spec("pyserini")):
        missing("the extras `lucene` and `pyserini` are not installed")
    if kind in ("tantivy", "lucene"):
        driver = Lexical(lexical_engine("pyserini" if kind == "lucene" else None))
    else:
        uri = request.getfixturevalue("milvus").uri if kind == "milvus" else None
        driver = Dense(dense_engines(uri)(uuid.uuid4().hex, 4))
    request.addfinalizer(driver.engine.close)
    return driver


@pytest.fixture(params=["tantivy", "lucene", "numpy", "milvus"])
def driver(request):
    return make(request, request.param)


@pytest.fixture(params=["tantivy", "lucene"])
def lexical(request):
    return make(request, request.param).engine


@pytest.fixture(params=["numpy", "milvus"])
def dense(request):
    return make(request, request.param).engine


def test_a_new_engine_is_empty(driver):
    assert driver.engine.ids() == set()
    assert driver.search() == []


def test_gives_the_best_first_and_no_more_than_the_limit(driver):
    driver.add([9, 3, LARGEST_ID])
    driver.add([6, 0])
    assert driver.search() == [0, 3, 6, 9, LARGEST_ID]
    assert driver.search(2) == [0, 3]
    assert driver.engine.ids() == {0, 3, 6, 9, LARGEST_ID}


def test_a_removed_tool_is_gone_and_can_come_back(driver):
    driver.add([1, 2, 3, LARGEST_ID])
    driver.engine.remove({1, LARGEST_ID})
    driver.engine.remove({3})
    assert (driver.search(), driver.engine.ids()) == ([2], {2})
    driver.add([1])
    assert driver.search() == [1, 2]


def test_filters_before_it_ranks(driver):
    driver.add(list(range(20)), "a")
    driver.add([21, 22], "b-2")
    driver.add([23, LARGEST_ID], "c")
    assert driver.search(2, Filter(["b-2"], [])) == [21, 22]
    assert driver.search(3, Filter(["b-2"], [LARGEST_ID])) == [21, 22, LARGEST_ID]
    assert driver.search(3, Filter([], [19])) == [19]
    assert driver.search(3, Filter(["b"], [])) == []
    assert driver.search(3, Filter([], [])) == []


def test_a_filter_follows_later_writes(driver):
    within = Filter(["b"], [])
    driver.add([5], "b")
    assert driver.search(within=within) == [5]
    driver.add([1], "a")
    driver.add([2], "b")
    driver.engine.remove({5})
    assert driver.search(within=within) == [2]


def test_is_searched_from_other_threads_while_it_is_written(driver):
    driver.add([0])
    with ThreadPoolExecutor(3) as threads:
        searches = [threads.submit(driver.search, 1) for _ in range(30)]
        for id in (1, 2, 3):
            driver.add([id])
    assert [search.result() for search in searches] == [[0]] * 30


def test_a_headline_counts_for_more_than_the_rest(lexical):
    lexical.add([1, 2, 3], ["a"] * 3, [("other", "bucket"), ("bucket", "other"), ("none", "none")])
    assert lexical.search(["bucket", "absent"], 10, None) == [2, 1]
    assert lexical.search([], 10, None) == []


def test_terms_are_never_query_syntax(lexical):
    terms = ["天气", "OR", "a*", 'x:"y', "𠀀𠀁"]
    lexical.add(range(len(terms)), ["a"] * len(terms), [(term, "") for term in terms])
    assert [lexical.search([term], 10, None) for term in terms] == [[0], [1], [2], [3], [4]]


def test_each_vector_gets_its_own_hits(dense):
    axes = np.eye(4, dtype=np.float32)
    dense.add([10, 11, 12, 13], ["a"] * 4, axes)
    assert dense.search(axes[[2, 0]], 1, None) == [[12], [10]]


def test_lists_more_tools_than_one_page_of_milvus(milvus, monkeypatch):
    monkeypatch.setattr("retrieval_svc.engines.milvus.PAGE_ROWS", 7)
    driver = Dense(dense_engines(milvus.uri)("pages", 4))
    driver.add(list(range(30)))
    assert driver.engine.ids() == set(range(30))


def test_replicas_share_a_space_in_milvus_and_other_spaces_stay_apart(milvus):
    first, second, other = (Dense(dense_engines(milvus.uri)(space, 4)) for space in ("one", "one", "two"))
    first.add([1, 2])
    second.add([2, 3])
    assert (first.search(), other.search()) == ([1, 2, 3], [])


def test_names_what_is_wrong_with_an_engine_flag(milvus, tmp_path):
    from retrieval_svc.engines.lucene import find_jars

    with pytest.raises(UserError, match="takes a URL"):
        dense_engines("localhost:19530")
    with pytest.raises(UserError, match="there is no folder"):
        dense_engines(str(tmp_path / "absent" / "tools.db"))
    with pytest.raises(UserError, match="there is no jar"):
        find_jars(str(tmp_path))
