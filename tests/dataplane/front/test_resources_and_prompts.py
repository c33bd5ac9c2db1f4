import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.gateway import wait_until
from tests.support.wire import META, MODERN

LEGACY = "2025-11-25"
both_clients = pytest.mark.parametrize("revision", [LEGACY, MODERN])


def all_uris(client):
    page, uris = {}, []
    while True:
        page = client.request("resources/list", **({"cursor": page["nextCursor"]} if page else {}))
        uris += [resource["uri"] for resource in page["resources"]]
        if "nextCursor" not in page:
            return uris


@both_clients
def test_merged_resources_page_through_every_backend_and_can_be_read(site, revision):
    client = site.client(revision)
    uris = all_uris(client)
    assert {f"{backend}+note://{name}" for backend in ("old", "new") for name in ("one", "two")} <= set(uris)
    assert len(uris) == len(set(uris))
    for uri in uris:
        assert client.request("resources/read", uri=uri)["contents"] == [{"uri": uri, "text": "hello"}]


def test_one_backends_endpoint_keeps_its_own_names(site):
    client = site.client(path="/mcp/old")
    assert all_uris(client) == ["note://one", "note://two", "note://private"]
    assert "echo" in client.tool_names()
    assert [prompt["name"] for prompt in client.request("prompts/list")["prompts"]] == ["greet", "private"]


@both_clients
def test_a_hidden_prompt_or_resource_answers_as_a_missing_one(site, revision):
    bob = site.client(revision, "bob")
    assert all_uris(bob) == ["old+note://one", "old+note://two"]
    assert [prompt["name"] for prompt in bob.request("prompts/list")["prompts"]] == ["old__greet"]
    for method, key, hidden, missing in (
        ("prompts/get", "name", "old__private", "old__nothing"),
        ("resources/read", "uri", "old+note://private", "old+note://nothing"),
    ):
        errors = [json.dumps(bob.error(method, **{key: name})) for name in (hidden, missing)]
        assert errors[0].replace("private", "nothing") == errors[1]
    reference = {"type": "ref/prompt", "name": "old__private"}
    assert (
        bob.error("completion/complete", ref=reference, argument={"name": "a", "value": ""})["code"] == -32602
    )


@both_clients
@pytest.mark.parametrize("backend", ["old", "new"])
def test_prompts_templates_and_completions_are_renamed_both_ways(site, revision, backend):
    client = site.client(revision)
    [message] = client.request("prompts/get", name=f"{backend}__greet", arguments={"a": "b"})["messages"]
    assert message["content"]["resource"] == {"uri": f"{backend}+note://one", "text": '{"a": "b"}'}
    templates = [
        one["uriTemplate"] for one in client.request("resources/templates/list")["resourceTemplates"]
    ]
    reference = {"type": "ref/resource", "uri": f"{backend}+note://{{name}}"}
    assert reference["uri"] in templates
    completed = client.request("completion/complete", ref=reference, argument={"name": "name", "value": ""})
    assert completed["completion"]["values"] == ["note://{name}"]


def test_modern_results_carry_cache_hints_that_never_cross_callers(site):
    client = site.client(MODERN)
    hints = [client.request("resources/read", uri=f"{name}+note://one") for name in ("old", "new")]
    assert [(one["ttlMs"], one["cacheScope"]) for one in hints] == [(0, "private"), (5000, "private")]
    assert client.error("resources/read", uri="old+note://nothing")["code"] == -32602


@both_clients
@pytest.mark.parametrize("backend", ["old", "new"])
def test_a_subscriber_hears_of_its_resource_and_no_other(site, revision, backend):
    server, client, uri = getattr(site, backend), site.client(revision), f"{backend}+note://one"
    if revision == MODERN:
        stream = client.start("subscriptions/listen", id=9, notifications={"resourceSubscriptions": [uri]})
        assert next(stream)["params"]["notifications"] == {"resourceSubscriptions": [uri]}
    else:
        stream = client.http("GET")
        client.request("resources/subscribe", uri=uri)
    with ThreadPoolExecutor(1) as pool:
        heard = pool.submit(next, stream)

        def announce():
            for name in ("two", "one"):
                server.announce("notifications/resources/updated", uri=f"note://{name}")
            return heard.done()

        wait_until(announce)
    params = heard.result()["params"]
    assert params["uri"] == uri
    assert params.get("_meta", {}).get(META + "subscriptionId") == (9 if revision == MODERN else None)
    stream.close()
    client.http("DELETE")
