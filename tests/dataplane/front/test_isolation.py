"""Who shares a backend's state. The tool `count` counts the calls of its backend session."""

from tests.support.gateway import wait_until
from tests.support.wire import MODERN


def counts(client, backend="old", times=3):
    return [int(client.text(f"{backend}__count")) for _ in range(times)]


def test_each_legacy_session_has_its_own_state(site):
    assert counts(site.client()) == counts(site.client()) == [1, 2, 3]


def test_a_modern_caller_keeps_its_state_and_shares_it_with_nobody(site):
    own = {"experimental": {"isolation": {}}}
    assert counts(site.client(MODERN, capabilities=own)) == [1, 2, 3]
    assert counts(site.client(MODERN, "bob", capabilities=own)) == [1, 2, 3]
    assert counts(site.client(MODERN, capabilities=own)) == [4, 5, 6]


def test_anonymous_callers_are_strangers(site):
    assert counts(site.client(MODERN, None)) == [1, 1, 1]
    assert counts(site.client(who=None)) == counts(site.client(who=None)) == [1, 2, 3]


def test_the_config_can_share_a_session_or_end_it_with_each_call(site):
    assert counts(site.client(), "common", 2) + counts(site.client(MODERN, "bob"), "common", 2) == [
        1,
        2,
        3,
        4,
    ]
    assert counts(site.client(), "fresh") == counts(site.client(MODERN), "fresh") == [1, 1, 1]


def test_a_session_id_serves_only_its_own_caller_and_endpoint(site):
    alice = site.client()
    assert alice.start("ping", headers={"Authorization": f"Bearer {site.keys['bob']}"}).status == 404
    alice.path = "/mcp/old"
    assert alice.start("ping").status == 404


def test_deleting_a_session_ends_it_here_and_at_the_backend(site):
    client = site.client()
    counts(client)
    session = site.old.requests[-1][1]["Mcp-Session-Id"]
    assert client.http("DELETE").status == 200
    assert client.start("ping").status == 404
    wait_until(lambda: session not in site.old.sessions)


def test_an_endpoint_without_rights_looks_like_none(site):
    bob = site.client(MODERN, "bob")
    replies = []
    for bob.path in ("/mcp/new", "/mcp/neu"):
        answer = bob.start("tools/list")
        replies.append((answer.status, answer.reply()["error"]["message"].replace(bob.path[5:], "")))
    assert replies[0] == replies[1]
    assert replies[0][0] == 404
