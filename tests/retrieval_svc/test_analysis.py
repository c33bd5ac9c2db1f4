"""The file that spares a restart the reading of its tools."""

import shutil
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from retrieval_svc.index import corpus, term_cache
from retrieval_svc.index.corpus import Corpus
from retrieval_svc.index.term_cache import AnalysisFile
from retrieval_svc.indexing import indexer
from retrieval_svc.search import Knowledge
from tests.support.gateway import wait_until
from tests.support.search import TOOLS, fillers, tool
from tests.support.snapshots import snapshot
from toolway.options import RetrievalOptions

MANY = TOOLS + fillers(corpus.READ_SIZE)


@pytest.fixture
def path(tmp_path):
    AnalysisFile(tmp_path / "analysis.cache").save(Corpus(MANY, {}).analysis())
    return tmp_path / "analysis.cache"


@pytest.fixture
def reads(monkeypatch):
    names, read = [], corpus.read
    monkeypatch.setattr(corpus, "read", lambda tool, about: names.append(tool.listed) or read(tool, about))
    return names


def content(made):
    """All that was read of each tool, whatever numbers its terms have."""
    terms = [made.terms.strings[term] for term in made.entry_terms]
    rows = np.repeat(np.arange(len(made)), made.sizes).tolist()
    return (
        sorted(
            zip(rows, terms, made.entry_counts.tolist(), made.idf[made.entry_terms].tolist(), strict=True)
        ),
        [[made.words.strings[word] for word in name] for name in made.name_words],
        made.ids.tolist(),
        made.field_lengths.tolist(),
        made.summaries,
        made.spellings,
    )


def start(folder, tools, **timings):
    made = indexer.Indexer(
        RetrievalOptions(listen="", control=(), token="", data_dir=folder, model="none"), **timings
    )
    made.start(lambda: None)
    made.follow(replace(snapshot(tools), version="store/1"))
    return made


def test_an_unchanged_catalog_is_not_read_again(path, reads):
    warm = Corpus(MANY, {}, stored=AnalysisFile(path).load())
    assert reads == []
    assert content(warm) == content(Corpus(MANY, {}))


def test_only_what_changed_between_runs_is_read(path, reads):
    tools = [tool("zoo__feed", "Feeds a walrus."), *MANY[:2:-1], tool(MANY[0].listed, "Tells the tides.")]
    about = {"mail": "A post office"}
    warm = Corpus(tools, about, stored=AnalysisFile(path).load())
    assert reads == ["zoo__feed", "mail__search", "mail__send_message", MANY[0].listed]
    assert content(warm) == content(Corpus(tools, about))


@pytest.mark.parametrize("count", [0, 1, 5])
def test_keeps_nothing_of_removed_tools(path, count):
    left = TOOLS[3 : 3 + count]
    AnalysisFile(path).save(Corpus(left, {}, Corpus(MANY, {})).analysis())
    stored, fresh = AnalysisFile(path).load(), Corpus(left, {})
    assert set(stored.terms) <= set(fresh.terms)
    assert set(stored.words) == set(fresh.words)
    assert content(Corpus(MANY, {}, stored=stored)) == content(Corpus(MANY, {}))


def test_a_torn_or_altered_file_is_ignored_and_replaced(path):
    whole = path.read_bytes()
    for at in [*range(0, len(whole), 97), len(whole) - 1]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert AnalysisFile(path).load() is None
    AnalysisFile(path).save(Corpus(MANY, {}).analysis())
    assert path.read_bytes() == whole


@pytest.mark.parametrize("module", ["text/analysis.py", "text/actions.py", "index/corpus.py"])
def test_a_file_written_by_other_code_is_ignored(path, module, monkeypatch):
    copy = shutil.copytree(Path(term_cache.__file__).parents[1], path.parent / "code")
    monkeypatch.setattr(term_cache, "__file__", str(copy / "index" / "term_cache.py"))
    assert AnalysisFile(path).load()
    (copy / module).write_text("changed")
    assert AnalysisFile(path).load() is None


def test_a_folder_that_cannot_be_written_is_only_a_warning(path, caplog):
    blocked = AnalysisFile(path / "inside")
    blocked.save(Corpus(TOOLS, {}).analysis())
    assert blocked.load() is None
    assert "next start reads the tools again" in caplog.text


def test_gives_an_engine_the_terms_of_each_row():
    made = Corpus([tool("a1__go", "Fly. Far far."), tool("b1__run", "")], {})
    assert made.texts(np.array([1, 0])) == [("run run b1 b1", ""), ("go go a1 a1 fli", "far far")]


@pytest.mark.parametrize("rests", [False, True])
def test_a_restarted_service_reads_no_tool(tmp_path, reads, rests):
    first = start(tmp_path, TOOLS)
    try:
        wait_until(lambda: first.report().version)
        if rests:
            wait_until((tmp_path / "analysis.cache").exists)
    finally:
        first.stop()
    assert len(reads) == len(TOOLS)
    second = start(tmp_path, TOOLS)
    try:
        wait_until(lambda: second.report().version)
        assert content(second.index.ranker.corpus) == content(first.index.ranker.corpus)
    finally:
        second.stop()
    assert len(reads) == len(TOOLS)


def test_a_large_catalog_is_reported_before_its_chains_are_derived(tmp_path, monkeypatch):
    released, derive = threading.Event(), Knowledge.of
    monkeypatch.setattr(
        Knowledge, "of", lambda new, old=None: (not old or released.wait()) and derive(new, old)
    )
    monkeypatch.setattr(indexer, "MAX_AWAITED_TOOLS", len(TOOLS) - 1)
    service = start(tmp_path, TOOLS, knowledge_seconds=3600)
    try:
        wait_until(lambda: service.report().version)
        assert "being derived" in service.degraded()
    finally:
        released.set()
        service.stop()
