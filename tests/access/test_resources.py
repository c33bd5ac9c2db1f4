"""A denied resource shows on none of the routes that name resources."""

import json

import pytest

from tests.access.kit import Backends, Client
from tests.support.gateway import Gateway

FILES = ("public/a", "private/b")


class Files(Backends):
    def answer(self, method, path, headers, body):
        status, reply = super().answer(method, path, headers, body)
        if reply:
            parts = [{"uri": f"file:///{name}", "name": name, "text": name} for name in FILES]
            reply["result"] |= {
                "initialize": {"capabilities": {"resources": {}, "completions": {}}},
                "resources/list": {"resources": parts},
                "resources/templates/list": {"resourceTemplates": []},
                "resources/read": {"contents": parts},
                "completion/complete": {"completion": {"values": FILES, "total": 2}},
            }.get(json.loads(body)["method"], {})
        return status, reply


@pytest.fixture(scope="module")
def site():
    policy = {
        "name": "p",
        "subjects": ["anonymous"],
        "allow": ["*"],
        "deny": ["resource:docs__file:///private/*"],
    }
    with Files() as files, Gateway({"backends": [files.config("docs")], "policies": [policy]}) as gateway:
        gateway.files = files
        yield gateway


@pytest.mark.parametrize("path", ["", "/docs"])
def test_a_denied_resource_is_in_no_list_folder_or_completion(site, path):
    client = Client(site.url + path)
    ref = {"type": "ref/resource", "uri": "file:///{+path}", "URI": "file:///private/{path}"}
    for answer in (
        client.ask("resources/list"),
        client.ask("resources/read", uri="file:///"),
        client.ask("completion/complete", ref=ref, argument={"name": "path", "value": ""}),
    ):
        assert "public/a" in str(answer)
        assert "private" not in str(answer)
    for uri in ("file:/private/b", "file:///public/a%2fb/../../private/b", "file:///private/" + "b" * 10**6):
        assert client.ask("resources/read", uri=uri)["isError"]
    assert "private" not in "".join(site.files.heads)
