import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.state import validation
from dataplane.builtins import BUILT_IN_TOOLS
from dataplane.builtins.scripts.values import to_json
from dataplane.errors import Refused
from dataplane.fairness.memory import Memory
from dataplane.held import replies
from dataplane.held.contents import Contents
from dataplane.held.outline import outline
from dataplane.held.store import HOLD_SECONDS, ResultStore, open_id
from dataplane.peers import Peer
from dataplane.protocol.results import Result
from toolway.catalog.names import BUILT_IN_NAMES
from toolway.errors import UserError
from toolway.secrets.sealing import KeyRing
from toolway.v1.access_pb2 import Policy
from toolway.v1.backend_pb2 import Backend


class Worker:
    def __init__(self):
        self.now, self.memory = 0, Memory(1_000_000)
        self.store = ResultStore(Peer("me", "127.0.0.1:1"), self.memory, lambda: self.now)

    def view(self, subject):
        config = SimpleNamespace(keys=KeyRing([b"key"]))
        return SimpleNamespace(caller=SimpleNamespace(subject=subject), config=config, rights=None)

    def put(self, size, subject="ann"):
        call = SimpleNamespace(
            view=self.view(subject), request=SimpleNamespace(body=b""), script=None, permits=()
        )
        number, held_id = self.store.new_id(call.view, repeatable=True)
        return held_id if asyncio.run(self.store.put(call, number, b"{}", b"x" * size, 32_000)) else None

    def size_of(self, held_id, subject="ann"):
        view = self.view(subject)
        return len(self.store.get(view, open_id(view, held_id)).text)


def test_a_result_expires_and_gives_its_memory_back():
    worker = Worker()
    held = worker.put(100_000)
    worker.now = HOLD_SECONDS - 1
    assert worker.size_of(held) == 100_000 <= worker.memory.held_by("ann")
    worker.now = HOLD_SECONDS
    with pytest.raises(Refused, match=r"no longer held.* it is safe to repeat"):
        worker.size_of(held)
    assert worker.memory.held_by("ann") == 0


def test_a_full_share_costs_its_own_caller_the_oldest_result():
    worker = Worker()
    bobs, oldest, *newer = worker.put(50_000, "bob"), *(worker.put(200_000) for _ in range(3))
    with pytest.raises(Refused, match="no longer held"):
        worker.size_of(oldest)
    assert [*map(worker.size_of, newer), worker.size_of(bobs, "bob")] == [200_000, 200_000, 50_000]
    assert worker.put(600_000) is None


@settings(max_examples=50)
@given(st.text(), st.integers(1, 60))
def test_the_parts_of_any_text_give_each_character_once(text, room):
    data, offset, parts = (text * 5).encode(), 0, []
    while offset is not None:
        result = json.loads(replies.part(data, offset, replies.CONTINUATION_BYTES + 4 + room))
        parts.append(result["content"][0]["text"])
        offset = result.get("_meta", {}).get(replies.NEXT_OFFSET_KEY)
    assert "".join(parts) == text * 5


def _text(text):
    return {"type": "text", "text": text}


_FILE = {"type": "resource", "resource": {"uri": "a://b", "blob": "QUJD" * 100}}
_LARGE = {
    "control characters": {"content": [_text("\x01" * 50_000)]},
    "many small blocks": {"content": [_text('{"id": 1}')] * 9000},
    "many links": {"content": [{"type": "resource_link", "uri": "a://b", "name": "b"}] * 2000},
    "many files": {"content": [_FILE] * 2000},
    "keys that are data": {"content": [], "structuredContent": {f"名前 {n}": {"a": n} for n in range(9000)}},
    "an embedded text": {
        "content": [{"type": "resource", "resource": {"uri": "a://b", "text": "é" * 50_000}}]
    },
    "text beside a file": {"content": [_text("x" * 31_990), _FILE]},
}


@pytest.mark.parametrize("budget", [2_000, 32_000])
@pytest.mark.parametrize("kind", _LARGE)
def test_the_reply_fits_the_budget_whatever_made_the_result_large(kind, budget):
    result = Result(json.dumps(_LARGE[kind]).encode())
    contents = Contents(result.json)
    assert not contents.fits(budget)
    reply = replies.abridged(result, contents, budget, "i" * 110, replies.Ways(has_scripts=True))
    assert Contents(reply.json).fits(replies.room_in(budget, reply))


def test_a_short_text_beside_large_structured_content_is_shown_and_an_error_stays_one():
    whole = {"content": [_text("3 failed")], "structuredContent": {"a": [0] * 30_000}, "isError": True}
    result = Result(json.dumps(whole).encode())
    reply = json.loads(replies.abridged(result, Contents(result.json), 32_000, "id", replies.Ways()).json)
    assert reply["isError"] and reply["structuredContent"]["text"] == "3 failed"
    assert json.loads(replies.paged_text(Contents(result.json), 32_000)) == whole["structuredContent"]


def test_an_outline_merges_the_items_of_a_list_and_spells_an_object_out_once():
    user = {"id": 1, "login": "a", "e-mail": "", "admin": False}
    issues = [
        {"by": user, "to": None, "tags": [], "body": "x" * 300},
        {"by": user, "to": user, "tags": [1.5]},
    ]
    assert outline(issues, 1000) == (
        '[2 of {by: {id: integer, login: string, "e-mail": string, admin: boolean}, to: like [].by, '
        "tags: [0-1 of number], body: string (up to 300 characters)}]"
    )
    assert outline(issues, 20) == "[2 of {by: {…}, +3 more}]"


def test_any_python_value_becomes_json():
    value = {(1, "a"): {2}, None: b"ab", 3: 10**30, "e": KeyError("x")}
    assert json.loads(to_json(value)) == {'[1,"a"]': [2], "null": "YWI=", "3": 10**30, "e": "'x'"}


def test_a_policy_can_name_each_built_in_tool():
    assert tuple(tool.name for tool in BUILT_IN_TOOLS) == BUILT_IN_NAMES


@pytest.mark.parametrize(
    ("resource", "cause"),
    [
        (Backend(urls=["http://a"], max_result=32), "max_result: it counts bytes"),
        (Backend(urls=["http://a"], tools={"t": {"select": "items["}}), "tools.t.select: it is not JMESPath"),
        (Policy(subjects=["anonymous"], built_ins={"deny": ["runcode"]}), "not a built-in tool"),
        (Policy(subjects=["anonymous"], deny=["run_code"]), "with `built_ins`"),
        (Policy(subjects=["anonymous"], built_ins={"deny": ["run_code"]}, when="args.a"), "only `caller`"),
    ],
)
def test_a_setting_that_could_not_work_is_refused(resource, cause):
    with pytest.raises(UserError, match=cause):
        validation.check(resource)


def test_an_outline_gives_the_values_of_an_object_whose_keys_are_data():
    days = {f"2026-{n}": {"sold": n} for n in range(60)}
    assert outline({"days": days}, 1000) == '{days: {60 keys such as "2026-0", each {sold: integer}}}'
    words = {"a" * length: True for length in range(1, 601)}
    assert outline(words, 1000) == '{600 keys such as "a", each boolean}'
    assert outline(dict(list(words.items())[:60]), 1000).startswith("{a: boolean, aa: boolean")


def test_a_deeply_nested_value_has_an_outline():
    value = 1
    for _ in range(900):
        value = {"a": value}
    assert outline(value, 2400).startswith("{a: {a: ")


def test_a_result_that_is_passed_on_while_small_can_be_held_and_read_by_a_script():
    odd = {"type": "text", "text": {"id": 7}}
    contents = Contents(json.dumps({"content": [odd], "_meta": []}).encode())
    assert contents.for_script() == [odd]
