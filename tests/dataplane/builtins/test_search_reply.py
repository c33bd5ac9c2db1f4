import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataplane.builtins.inventory import Inventory
from dataplane.builtins.search.reply import reply_of
from tests.support.snapshots import tool
from toolway.v1.retrieval_pb2 import Hit, SearchResponse, Step

TEXT = {"type": "string"}
KEYS = st.sampled_from(["type", "properties", "required", "enum", "items", "anyOf", "$ref", "$defs", "body"])
JSON = st.recursive(
    st.none() | st.integers() | KEYS,
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
    max_leaves=15,
)


def reply(*definitions, hits=None, **remarks):
    tools = {
        f"a__t{n}": tool(f"a__t{n}", definition=json.dumps(one).encode()) for n, one in enumerate(definitions)
    }
    shared_by = Inventory(tools.values()).shared_parameters
    found = SearchResponse(tools=hits or [Hit(name=name) for name in tools], **remarks)
    return json.loads(reply_of(found, tools.get, shared_by))


def taking(properties, required=(), **more):
    return {"inputSchema": {"type": "object", "properties": properties, "required": list(required)} | more}


@pytest.mark.parametrize(
    ("definition", "brief"),
    [
        (taking({"tag": TEXT, "id": {"type": "integer"}}, ["id"]), "id: integer, tag?: string"),
        (taking({"order": {"enum": ["asc", "desc", 1]}}), "order?: asc|desc|1"),
        (taking({"ids": {"type": "array", "items": TEXT}}), "ids?: string[]"),
        (taking({"at": {"anyOf": [TEXT, {"type": "null"}]}}), "at?: string"),
        (taking({"body": taking({"name": TEXT}, ["name"])["inputSchema"]}), "body?: {name: string}"),
        (
            taking(
                {"pet": {"$ref": "#/$defs/Pet"}}, ["pet"], **{"$defs": {"Pet": {"properties": {"age": TEXT}}}}
            ),
            "pet: {age?: string}",
        ),
        (taking({"loop": {"$ref": "#/$defs/L"}}, **{"$defs": {"L": {"$ref": "#/$defs/L"}}}), "loop?: any"),
    ],
)
def test_gives_arguments_in_brief(definition, brief):
    assert reply(definition)["tools"][0]["arguments"] == brief


def test_the_body_shows_however_many_other_arguments_there_are():
    many = {f"argument_{n}": TEXT for n in range(100)}
    data = taking({"title": TEXT}, ["title"])["inputSchema"]
    body = taking({"data": data})["inputSchema"]
    for required in ([], list(many)):
        line = reply(taking(many | {"body": body}, required))["tools"][0]["arguments"]
        assert "body?: {data?: {title: string}}" in line


def test_parameters_that_most_tools_take_come_last():
    tools = [taking({"alt": TEXT, "pretty": TEXT, f"own_{n}": TEXT}) for n in range(6)]
    assert reply(*tools)["tools"][0]["arguments"] == "own_0?: string, alt?: string, +1 more"


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("Move a file\nMoves a file to\nthe Trash folder.", "Moves a file to the Trash folder."),
        ('Bin it\nMoves it. For more details, see "[Bins](/bins)." Fast.', "Bin it. Moves it. Fast."),
        (
            "Get a task\n<b>Required scope: </b><code>tasks:read</code>\nReturns it.",
            "Get a task. Returns it.",
        ),
        ("Lists keys. Tokens need the `read:key` scope. Newest first.", "Lists keys. Newest first."),
        ("Tells who needs a permission.", "Tells who needs a permission."),
        ("Adds a **new** [user](https://a.example/u_(x)), e.g. `bob`.", "Adds a new user, e.g. bob."),
        ("## Usage\n- reads\n- writes\n\n```\ncode\n```\n| a | b |", "Usage. reads; writes."),
        ("Sets these:\n* the name.\n* the state.\n\nFast.", "Sets these: the name; the state. Fast."),
        ("Gets it.\n**[Permissions](#p) required:**\n* Browse it.\n* See it.\nIs fast.", "Gets it. Is fast."),
        ("Bin it. **It takes a bin_id.** See [bins][all_bins].", "Bin it. It takes a bin_id. See bins."),
        ('Bin it. {% note type="info" %} Fast. {% /note %}<aside>Safe</aside>', "Bin it. Fast. Safe."),
        ("Sets tags[a][b] or items[0][id].", "Sets tags[a][b] or items[0][id]."),
        ("Gets it. *Rate limits*: `3/s`\n**Scopes:**\n`it:read`", "Gets it."),
        ("Gets it. Set `IT_READ` for the OAuth scope. This call requires authentication.", "Gets it."),
        ("ListBarns\nGives every building.", "Gives every building."),
        ("**This endpoint allows you to paint a barn.**", "Paint a barn."),
        ("Deprecated. Bin it\n<!-- theme: warning -->\n> ### 🚧 Deprecated", "Deprecated. Bin it."),
        (
            "Matches *.py or __init__.py in max_page_size * 2",
            "Matches *.py or __init__.py in max_page_size * 2",
        ),
        ("查询订单。返回列表。", "查询订单。 返回列表。"),
    ],
)
def test_a_description_is_plain_sentences(written, shown):
    assert reply({"description": written})["tools"][0]["description"] == shown


def test_whole_schemas_go_to_each_phrases_best_hit_and_to_a_close_runner_up():
    definition = taking({"id": TEXT | {"description": "Which one."}})
    kinds = [{"best_of": [1]}, {"score": 0.3}, {"score": 0.01}, {"best_of": [2]}]
    found = reply(*[definition] * 4, hits=[Hit(name=f"a__t{n}", **kind) for n, kind in enumerate(kinds)])
    whole = definition["inputSchema"]
    assert [entry.get("inputSchema") for entry in found["tools"]] == [whole, whole, None, whole]


def test_a_wordy_schema_keeps_every_field_and_only_the_start_of_its_prose():
    prose = "Which one. " + "It is explained at great length " * 20
    field = {"type": "object", "description": prose, "default": {"description": prose}}
    few, many = (taking({f"field_{n}": field for n in range(count)}) for count in (1, 8))
    assert reply(few)["tools"][0]["inputSchema"] == few["inputSchema"]
    shortened = taking(
        dict.fromkeys(many["inputSchema"]["properties"], field | {"description": "Which one. …"})
    )
    assert reply(many)["tools"][0]["inputSchema"] == shortened["inputSchema"]


def test_fifteen_huge_tools_make_a_small_reply_that_keeps_required_arguments():
    wide = {f"argument_{n}": TEXT | {"description": "x" * 200} for n in range(300)}
    found = reply(*[taking(wide, ["argument_299"]) | {"description": "Does it. " * 500}] * 15)
    assert len(json.dumps(found)) < 12_000
    last = found["tools"][-1]
    assert last["arguments"].startswith("argument_299: string, ") and last["arguments"].endswith(" more")
    assert last["description"].endswith("Does it.")


def test_names_only_tools_that_it_was_given():
    steps = [Step(name="a__t1", supplies="id", alternative="a__hidden"), Step(name="a__hidden")]
    found = reply({}, {}, hits=[Hit(name="a__hidden"), Hit(name="a__t0", requires=steps)])
    assert [(one["name"], one["requires"]) for one in found["tools"]] == [
        ("a__t0", [{"name": "a__t1", "supplies": "id"}])
    ]


def test_says_that_it_is_degraded_or_in_doubt_only_when_it_is():
    assert reply({}).keys() == {"tools"}
    assert reply().keys() == {"tools", "doubt"}
    assert reply(degraded="why", doubt="what") == {"tools": [], "degraded": "why", "doubt": "what"}


@given(JSON, JSON)
def test_a_schema_of_any_shape_comes_through_whole(schema, description):
    assert reply({"inputSchema": schema, "description": description})["tools"][0]["inputSchema"] == schema


def test_a_doubtful_first_hit_does_not_bring_a_large_schema():
    large = taking({f"filter_{n}": TEXT for n in range(300)})
    assert "inputSchema" in reply(large)["tools"][0]
    assert "inputSchema" not in reply(large, doubt="Nothing fits.")["tools"][0]
