"""Models that are published as safetensors alone."""

import json

import pytest

from retrieval_svc.embedding.cache import Embeddings
from retrieval_svc.embedding.download import open_model
from retrieval_svc.indexing.builder import Index
from tests.support.needs import missing
from tests.support.search import TOOLS, real_model
from toolway.errors import UserError

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def opened(name):
    try:
        return open_model(name)
    except UserError as error:
        return missing(str(error)) if "cannot download" in str(error) else pytest.fail(str(error))


def test_the_default_models_own_safetensors_give_the_vectors_of_its_onnx_export():
    texts = ["Refunds a payment.", "list pods", "Books a mechanic for an automobile, by the day."]
    exact = opened("sentence-transformers/all-MiniLM-L6-v2").embed(texts)
    assert (exact * real_model().embed(texts)).sum(axis=1).min() > 0.98


def test_a_multilingual_model_finds_english_tools_by_words_that_no_glossary_has():
    ranker = Index.of(TOOLS, {}, Embeddings(opened(MULTILINGUAL), None)).ranker
    for query, best in [
        ("Jaka będzie jutro pogoda?", "weather__get_forecast"),
        ("arabam bozuldu, tamirci lazım", "garage__book_repair"),
    ]:
        assert ranker.rank(query).names[0] == best


def test_another_architecture_is_refused_with_the_way_out(tmp_path):
    for name in ("model.safetensors", "tokenizer.json"):
        (tmp_path / name).touch()
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mpnet"}))
    with pytest.raises(UserError, match="export this mpnet model to ONNX"):
        open_model(str(tmp_path))
