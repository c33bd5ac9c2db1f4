"""The Milvus engine against the real server, with TLS and a password."""

from importlib.util import find_spec
from urllib.parse import quote

import numpy as np
import pytest

from retrieval_svc.embedding.models import unit
from retrieval_svc.engines import Filter
from retrieval_svc.engines.choice import dense_engines
from retrieval_svc.engines.milvus_address import MilvusAddress
from retrieval_svc.engines.numpy import NumpyEngine
from tests.support.certificates import authority
from tests.support.gateway import wait_until
from tests.support.needs import missing
from tests.support.servers.milvus import RealMilvus
from toolway.errors import UserError

PASSWORD = "p/w@d#1?x"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not find_spec("pymilvus"):
        missing("the extra `milvus` is not installed")
    from pymilvus import MilvusClient, MilvusException

    def add_user():
        try:
            root = MilvusClient(**MilvusAddress.parse(uri(server, "root:Milvus"), server.tls.ca).arguments())
            root.create_user("ann", PASSWORD)
        except MilvusException:
            return False
        root.grant_role("ann", "admin")
        root.close()
        return True

    folder = tmp_path_factory.mktemp("milvus")
    with RealMilvus(folder, authority(folder, "milvus")) as server:
        wait_until(add_user)
        yield server


def uri(server, credential):
    return f"https://{credential}@127.0.0.1:{server.port}/default"


def test_wide_vectors_are_written_and_found_as_numpy_finds_them(server):
    """Together they are larger than one request may be."""
    vectors = unit(np.random.default_rng(0).normal(size=(4200, 4096)))
    ids, backends = list(range(4200)), ["a", "b", "c"] * 1400
    real = dense_engines(uri(server, f"ann:{quote(PASSWORD, safe='')}"), server.tls.ca)("wide", 4096)
    exact = NumpyEngine()
    for engine in (real, exact):
        engine.add(ids, backends, vectors)
    assert real.ids() == set(ids)
    for within in (None, Filter(["a"], []), Filter(["b"], range(0, 20_000, 2))):
        assert real.search(vectors[:3], 10, within) == exact.search(vectors[:3], 10, within)
    real.close()


def test_a_password_may_be_typed_without_escapes(server):
    engine = dense_engines(uri(server, f"ann:{PASSWORD}"), server.tls.ca)("plain", 4)
    assert engine.ids() == set()
    engine.close()


def test_a_wrong_password_is_named_as_the_cause_and_never_quoted(server):
    with pytest.raises(UserError, match="auth") as refusal:
        dense_engines(uri(server, "ann:hunter/two"), server.tls.ca)("plain", 4).ids()
    assert "hunter" not in str(refusal.value)
