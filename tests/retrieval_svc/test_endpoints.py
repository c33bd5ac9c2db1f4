"""Embedding endpoints as they really behave."""

import json

import numpy as np
import pytest

from retrieval_svc.embedding.models import unit
from retrieval_svc.embedding.remote import RemoteModel
from tests.support.openapi import recorder
from toolway.errors import UserError

TEXTS = [f"{number} shelves" for number in range(300)]
VECTORS = unit(np.array([[1, number] for number in range(300)]))


def endpoint(site, *, batch=2048, characters=1000, status=413, arrange=lambda rows: rows):
    def answer(request):
        texts = json.loads(request.body)["input"]
        if len(texts) > batch or max(map(len, texts)) > characters:
            return status, {}, b"Too large"
        numbers = [int(word) if (word := text.split()[0]).isdigit() else 0 for text in texts]
        rows = [{"index": at, "embedding": [1, number]} for at, number in enumerate(numbers)]
        return 200, {}, json.dumps({"data": arrange(rows)}).encode()

    site.replies["/v1/embeddings"] = answer
    return RemoteModel(f"{site.url}/v1/?api-version=1", "any", None)


@pytest.fixture
def site():
    with recorder() as server:
        yield server


@pytest.mark.parametrize(("batch", "status", "requests"), [(32, 413, 10), (100, 400, 5), (8, 422, 38)])
def test_a_small_batch_is_found_and_remembered(site, batch, status, requests):
    model = endpoint(site, batch=batch, status=status)
    assert np.allclose(model.embed(TEXTS), VECTORS)
    site.seen.clear()
    model.embed(TEXTS)
    assert [each.target for each in site.seen] == ["/v1/embeddings?api-version=1"] * requests
    assert np.allclose(model.read(TEXTS[:40]).texts, VECTORS[:40])


def test_a_text_that_is_too_long_is_shortened_and_the_batches_stay_large(site):
    model = endpoint(site, characters=200)
    assert np.allclose(model.embed([TEXTS[0], TEXTS[1] * 60, *TEXTS[2:]]), VECTORS)
    site.seen.clear()
    model.embed(TEXTS)
    assert len(site.seen) == 1


def test_a_refusal_of_everything_is_reported_and_teaches_nothing(site):
    model = endpoint(site, batch=0, status=400)
    with pytest.raises(UserError, match="answered 400"):
        model.embed(TEXTS)
    endpoint(site)
    site.seen.clear()
    model.embed(TEXTS)
    assert len(site.seen) == 1


@pytest.mark.parametrize(
    "arrange",
    [
        lambda rows: [{"embedding": row["embedding"]} for row in rows],
        lambda rows: [{key: value for key, value in row.items() if value} for row in reversed(rows)],
    ],
)
def test_rows_without_an_index_find_their_texts(site, arrange):
    assert np.allclose(endpoint(site, arrange=arrange).embed(TEXTS), VECTORS)
