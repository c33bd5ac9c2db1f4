import json

import pytest

from controlplane.openapi.source.document import Document
from tests.support.openapi import catalog, document
from toolway.errors import UserError
from toolway_cli.config.file import ConfigFile

PETS = b"""
openapi: 3.1.0
paths:
  /pets:
    get: &shared
      tags: [a, b, a, c]
      parameters: [{name: limit, in: query, schema: {type: string}}]
    put: *shared
"""


def overlay(*actions, version="1.1.0"):
    return json.dumps({"overlay": version, "info": {"title": "t", "version": "1"}, "actions": actions})


def paths_after(*actions, **settings):
    return Document("api", {"api": PETS}, [overlay(*actions, **settings)]).root["paths"]


@pytest.mark.parametrize(
    ("action", "tags"),
    [
        ({"target": "$.paths.*.get.tags[?@ == 'a']", "remove": True}, ["b", "c"]),
        ({"target": "$.paths.*.get.tags[0, 0, -1]", "remove": True}, ["b", "a"]),
        ({"target": "$.paths['/pets'].get.tags", "update": "d"}, ["a", "b", "a", "c", "d"]),
        ({"target": "$.paths['/pets'].get", "update": {"tags": ["d"]}}, ["a", "b", "a", "c", "d"]),
        ({"target": "$.paths['/pets'].get.tags[1]", "update": "z"}, ["a", "z", "a", "c"]),
        ({"target": "$..get.tags[0]", "copy": "$.openapi"}, ["3.1.0", "b", "a", "c"]),
    ],
)
def test_an_action_changes_its_target_and_no_alias_of_it(action, tags):
    item = paths_after(action)["/pets"]
    assert (item["get"]["tags"], item["put"]["tags"]) == (tags, ["a", "b", "a", "c"])


def test_values_of_different_kinds_merge_only_in_version_1_0():
    action = {"target": "$..get.parameters[?(@.name == 'limit')].schema", "update": {"type": ["integer"]}}
    assert paths_after(action, version="1.0.0")["/pets"]["get"]["parameters"][0]["schema"] == action["update"]
    with pytest.raises(UserError, match=r"overlays\[0\], action 1: .*\['type'\] is a plain value"):
        paths_after(action)


def test_an_overlay_that_keeps_doubling_the_document_is_refused():
    doubling = [{"target": "$..get.tags", "update": "x" * 100_000}]
    doubling += [{"target": "$..get.tags", "copy": "$..get.tags"}] * 40
    with pytest.raises(UserError, match="more than the limit"):
        paths_after(*doubling)


def test_an_overlay_applies_again_at_a_refresh_and_reports_a_target_that_is_gone():
    overlays = [overlay({"target": "$.paths['/a'].get", "update": {"operationId": "mended"}})]
    first = catalog(document({"/a": {"get": {}}}), overlays=overlays)
    second = catalog(document({"/a": {"get": {}}, "/b": {"get": {}}}), first, overlays=overlays)
    assert ([tool.name for tool in second.tools], second.skipped) == (["mended", "get_b"], [])
    third = catalog(document({"/b": {"get": {}}}), second, overlays=overlays)
    assert third.skipped == ["overlays[0], action 1: the target $.paths['/a'].get matches nothing"]


def load(folder, overlays):
    backend = {"name": "api", "openapi": "https://api.test/openapi.json", "overlays": overlays}
    (folder / "toolway.yaml").write_text(json.dumps({"backends": [backend]}))
    file = ConfigFile(folder / "toolway.yaml")
    return file, list(file.load().backends[0].overlays)


def test_a_config_file_names_an_overlay_or_holds_it(tmp_path):
    text = overlay({"target": "$.info", "remove": True})
    (tmp_path / "fix.json").write_text(text, "utf-16")
    file, texts = load(tmp_path, ["fix.json", json.loads(text), text])
    assert list(map(json.loads, texts)) == [json.loads(text)] * 3
    assert tmp_path / "fix.json" in file.inputs


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("openapi: 3.1.0", "not an OpenAPI Overlay"),
        ("overlay: 2.0.0\nactions: []", "has version 2.0.0"),
        ("overlay: 1.0.0\nactions:\n- {target: $.a, remvoe: true}", "fix.yaml:3: .* 'remove'"),
        ("overlay: 1.0.0\nactions:\n- {target: $.a}", "needs one of"),
        ("overlay: 1.0.0\nactions:\n- {target: '$.a[', remove: true}", "not a JSONPath query"),
    ],
)
def test_a_faulty_overlay_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "fix.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load(tmp_path, "fix.yaml")
