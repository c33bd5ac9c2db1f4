"""The Retrieval API on a real gRPC server, fed with snapshots as its subscriber would."""

import contextlib
import itertools
from dataclasses import replace

import anyio
import pytest
from huggingface_hub import try_to_load_from_cache

from retrieval_svc.embedding.download import DEFAULT_MODEL, open_model
from retrieval_svc.indexing.indexer import Indexer
from retrieval_svc.ranking.query import MAX_QUERY_CHARS
from retrieval_svc.ranking.ranker import SMALL_SCOPE
from retrieval_svc.service import RetrievalService
from tests.support.control import Client, eventually, refused
from tests.support.search import TOOLS, Endpoint, fillers, real_model, tool
from tests.support.servers.milvus import MilvusServer
from tests.support.snapshots import snapshot
from toolway.cluster.config_version import ConfigVersion
from toolway.errors import UserError
from toolway.identity import hash_key
from toolway.net import rpc
from toolway.options import RetrievalOptions, Tls
from toolway.v1.access_pb2 import Identity
from toolway.v1.backend_pb2 import Backend
from toolway.v1.retrieval_pb2_grpc import add_RetrievalServicer_to_server

pytestmark = pytest.mark.anyio

MANY = TOOLS + fillers(SMALL_SCOPE)
POLICIES = [
    {"name": "all", "subjects": ["identity:owner"], "allow": ["*"]},
    {"name": "mail", "subjects": ["group:clerks"], "allow": ["mail__*", "billing__listInvoices"]},
]
VERSIONS = itertools.count(1)


def config(tools=TOOLS):
    identities = {
        name: Identity(name=name, groups=groups, api_key={"sealed": hash_key(f"{name}-key")})
        for name, groups in {"owner": [], "clerk": ["clerks"], "guest": []}.items()
    }
    return replace(snapshot(tools, policies=POLICIES), identities=identities)


class Service(Client):
    async def serve(self, made):
        await self.handlers.apply(made := replace(made, version=ConfigVersion.of("store", next(VERSIONS))))
        await eventually(lambda: self.report().version == made.version)
        return made

    def report(self):
        return self.handlers.report().index

    async def whole(self):
        await eventually(lambda: not self.report().degraded)

    async def search(self, query, who="owner", **fields):
        return await self.call("Retrieval.Search", token=who and f"{who}-key", query=query, **fields)

    async def first_when_whole(self, query):
        """A busy machine can make one search of Milvus time out."""

        async def whole():
            found = await self.search(query)
            return not found.degraded and found.tools[0].name

        return await eventually(whole)

    async def names(self, query, who="owner", **fields):
        return [hit.name for hit in (await self.search(query, who, **fields)).tools]


@contextlib.asynccontextmanager
async def running(folder, endpoint=None, **settings):
    defaults = {"model": "one", "embedding_url": endpoint.url} if endpoint else {"model": "none"}
    options = RetrievalOptions(
        listen="", control=(), token="retrieval-key", data_dir=folder, **defaults | settings
    )
    indexer = Indexer(options)
    server, port = rpc.server("127.0.0.1:0", Tls())
    service = Service(f"127.0.0.1:{port}")
    service.handlers, service.indexer = RetrievalService(options, indexer), indexer
    add_RetrievalServicer_to_server(service.handlers, server)
    await server.start()
    indexer.start(lambda: None)
    try:
        async with service.channel:
            yield service
    finally:
        await server.stop(None)
        service.handlers.close()
        await anyio.to_thread.run_sync(indexer.stop)


@pytest.fixture
def endpoint():
    with Endpoint() as made:
        yield made


@pytest.fixture
async def service(tmp_path):
    async with running(tmp_path) as made:
        made.config = await made.serve(config())
        await made.whole()
        yield made


async def test_is_unavailable_until_it_has_a_config(tmp_path):
    async with running(tmp_path) as service:
        with refused("UNAVAILABLE", "no config yet"):
            await service.search("mail")


async def test_needs_a_key_and_takes_no_cluster_token_for_one(service):
    for who in ("", "wrong", "retrieval"):
        with refused("UNAUTHENTICATED"):
            await service.search("mail", who)


async def test_each_caller_gets_their_own_tools_also_from_the_cache(service):
    for _ in range(2):
        assert (await service.names("delete an invoice"))[0] == "billing__deleteInvoice"
        assert await service.names("delete an invoice", "clerk") == ["billing__listInvoices"]
        assert await service.names("delete an invoice", "guest") == []


async def test_a_revocation_holds_while_the_index_is_stuck(service):
    assert await service.names("email", "clerk")
    service.indexer.stop()
    revoked = snapshot([*TOOLS, tool("new__email", "")], service.config, policies=POLICIES[:1])
    await service.handlers.apply(replace(revoked, version=ConfigVersion("store/1000000")))
    assert await service.names("email", "clerk") == []
    behind = await service.search("email")
    assert (behind.version, behind.degraded) == (
        service.config.version,
        "the newest tools are not indexed yet",
    )


async def test_a_change_of_tools_or_rules_is_never_hidden_by_the_cache(service):
    assert await service.names("penguins") == []
    zoo = await service.serve(snapshot([tool("zoo__feed", "Feeds penguins.")], service.config))
    await service.whole()
    assert await service.names("penguins") == ["zoo__feed"]
    assert await service.names("tux") == await service.names("email") == []
    await service.serve(
        snapshot(base=zoo, rewrite_rules=[{"name": "r", "pattern": "tux", "words": "penguin"}])
    )
    await service.whole()
    assert await service.names("tux") == ["zoo__feed"]


async def test_narrows_to_a_backend_a_toolset_or_what_a_worker_is_offered(service):
    backends = {
        "mail": Backend(name="mail", workers={"zone": "a"}),
        "billing": Backend(name="billing", command=["x"]),
    }
    made = snapshot(base=service.config, toolsets=[{"name": "set", "tools": ["billing__refund"]}])
    await service.serve(replace(made, backends={**made.backends, **backends}))
    query = "email a refund"
    assert await service.names(query, backend="mail") == ["mail__send_message"]
    assert await service.names(query, toolset="set") == ["billing__refund"]
    assert await service.names(query, backend="absent") == await service.names(query, toolset="absent") == []
    assert await service.names(query, worker={}) == []
    assert await service.names(query, worker={"labels": {"zone": "a"}}) == ["mail__send_message"]
    assert await service.names(query, worker={"allow_commands": True}) == ["billing__refund"]


async def test_only_the_retrieval_token_may_search_as_another(service):
    as_guest = {"as_subject": "identity:guest"}
    assert await service.names("invoice", "retrieval", **as_guest) == []
    assert await service.names("invoice", "retrieval", as_groups=["clerks"], **as_guest) == [
        "billing__listInvoices"
    ]
    with refused("PERMISSION_DENIED"):
        await service.search("invoice", "guest", as_subject="identity:owner")
    with refused("PERMISSION_DENIED"):
        await service.search("invoice", "guest", as_groups=["clerks"])
    with refused("NOT_FOUND", "identity:nobody"):
        await service.search("invoice", "retrieval", as_subject="identity:nobody")


async def test_explains_a_hit_only_on_request(service):
    assert not (await service.search("refund")).tools[0].HasField("explanation")
    hit = (await service.search("refund", explain=True)).tools[0]
    assert (hit.description, list(hit.explanation.terms)) == (
        "Returns a payment to the customer.",
        ["refund"],
    )
    assert hit.explanation.exact_name and hit.explanation.features["bm25"] > 0


async def test_the_chain_of_a_hidden_tool_is_as_missing_as_the_tool(service):
    assert (await service.call("Retrieval.Explain", token="owner-key", tool="billing__refund")).tool
    for name in ("billing__refund", "billing__absent"):
        with refused("NOT_FOUND", name):
            await service.call("Retrieval.Explain", token="clerk-key", tool=name)


async def test_takes_a_pasted_document_and_refuses_a_query_past_the_limit(service):
    assert await service.names("email, " * (MAX_QUERY_CHARS // 7))
    with refused("INVALID_ARGUMENT", "100,000"):
        await service.search("x" * (MAX_QUERY_CHARS + 1))


async def test_the_cache_drops_the_least_recently_used(tmp_path, endpoint, monkeypatch):
    monkeypatch.setattr("retrieval_svc.service.MAX_CACHED_HITS", 32)
    async with running(tmp_path, endpoint) as service:
        await service.serve(config())
        await service.whole()
        endpoint.texts.clear()
        for query in ("one", "two", "one", "six", "one", "two"):
            await service.search(query, limit=1)
        assert endpoint.texts == ["one", "two", "six", "two"]


async def test_is_lexical_and_says_so_until_the_model_answers(tmp_path, endpoint):
    endpoint.open.clear()
    async with running(tmp_path, endpoint, embedding_key="secret") as service:
        await service.serve(config())
        found = await service.search("refund")
        assert found.tools[0].name == "billing__refund" and "lexical only" in found.degraded
        endpoint.open.set()
        await service.whole()
        found = await service.search("car")
        assert (found.tools[0].name, found.degraded) == ("garage__book_repair", "")
        assert (service.report().embedded, endpoint.keys) == (len(TOOLS), {"Bearer secret"})


async def test_goes_on_while_the_model_fails_and_tells_only_admins_why(tmp_path, endpoint):
    async with running(tmp_path, endpoint) as service:
        await service.serve(config())
        await service.whole()
        endpoint.status = 500
        found = await service.search("refund")
        assert found.tools[0].name == "billing__refund"
        assert found.degraded == "the embedding model is unavailable; search is lexical only"
        assert "answered 500" in service.report().degraded
        endpoint.status, endpoint.width = 200, 8
        await eventually(lambda: "another model now answers" in service.report().degraded)
        endpoint.width = 256
        await service.whole()
        assert not (await service.search("refund")).degraded


async def test_embeds_only_what_is_new_also_after_a_restart(tmp_path, endpoint):
    for tools, embedded in (
        (TOOLS, None),
        (TOOLS, []),
        ([*TOOLS, tool("mail__send", "Posts.")], ["mail send", "Posts."]),
    ):
        endpoint.texts.clear()
        async with running(tmp_path, endpoint) as service:
            await service.serve(config(tools))
            await service.whole()
        assert embedded is None or endpoint.texts == embedded


@pytest.mark.parametrize("change", ["another model", "a damaged file"])
async def test_embeds_everything_again_for(change, tmp_path, endpoint):
    counts = []
    for model in ("one", "two" if change == "another model" else "one"):
        endpoint.texts.clear()
        async with running(tmp_path, endpoint, model=model) as service:
            await service.serve(config())
            await service.whole()
            counts.append(len(endpoint.texts))
            assert (await service.names("car"))[0] == "garage__book_repair"
        for file in (tmp_path / "embeddings").iterdir() if change == "a damaged file" else ():
            file.unlink()
            file.write_bytes(b"not a database" * 100)
    assert counts[0] == counts[1] > 2 * len(TOOLS)


async def test_loads_a_model_from_a_folder_or_says_what_it_lacks(tmp_path):
    identity = real_model().identity
    folder = try_to_load_from_cache(DEFAULT_MODEL, "tokenizer.json").removesuffix("tokenizer.json")
    assert open_model(folder).identity == identity
    with pytest.raises(UserError, match=r"must hold tokenizer\.json"):
        open_model(str(tmp_path))
    for settings, cause in (
        ({"model": "./absent"}, "neither a folder"),
        ({"model": None, "embedding_url": "http://x"}, "needs --model"),
    ):
        with pytest.raises(UserError, match=cause):
            async with running(tmp_path, **settings):
                pass


def test_offline_a_cached_model_loads_and_another_names_the_cause(monkeypatch):
    identity = real_model().identity
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert open_model().identity == identity
    with pytest.raises(UserError, match=r"cannot download nobody/nothing: .*OFFLINE"):
        open_model("nobody/nothing")


async def test_goes_on_without_the_lexical_engine(tmp_path, endpoint, monkeypatch):
    async with running(tmp_path, endpoint) as service:
        await service.serve(config(MANY))
        await service.whole()
        with monkeypatch.context() as patch:
            for method in ("search", "ids"):
                patch.setattr(service.indexer.index.ranker.lexical, method, None)
            found = await service.search("refund a payment")
        assert (found.tools[0].name, found.degraded) == (
            "billing__refund",
            "the lexical index is unavailable",
        )
        await service.whole()


async def test_replicas_share_milvus_go_on_without_it_and_refill_it(tmp_path, endpoint):
    with MilvusServer(tmp_path / "milvus") as milvus:
        async with (
            running(tmp_path / "a", endpoint, milvus=milvus.uri) as first,
            running(tmp_path / "b", endpoint, milvus=milvus.uri) as second,
        ):
            for service in (first, second):
                await service.serve(config(MANY))
                await service.whole()
                assert await service.first_when_whole("car") == "garage__book_repair"
            assert len(first.indexer.index.ranker.dense.ids()) == len(MANY)
            milvus.stop()
            found = await first.search("refund a payment")
            assert (found.tools[0].name, found.degraded) == (
                "billing__refund",
                "the vector index is unavailable",
            )
            milvus.folder = tmp_path / "emptied"
            await anyio.to_thread.run_sync(milvus.start)
            await first.whole()
            assert await first.first_when_whole("a car") == "garage__book_repair"


async def test_takes_phrases_and_personal_tools_up_to_their_limits(service):
    own = {"name": "crm__feed", "backend": "crm", "description": "Feeds penguins."}
    assert await service.names("refund", queries=["penguins"]) == ["billing__refund"]
    both = await service.names("refund", queries=["penguins"], personal_tools=[own])
    assert both == ["billing__refund", "crm__feed"]
    assert await service.names("penguins", personal_tools=[own], backend="mail") == []
    with refused("INVALID_ARGUMENT", "9 phrases"):
        await service.search("", queries=["mail"] * 9)
    with refused("INVALID_ARGUMENT", "1,001 personal tools"):
        await service.search("mail", personal_tools=[own] * 1001)
