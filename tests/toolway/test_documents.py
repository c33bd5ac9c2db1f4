import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from toolway import documents
from toolway.documents import line_of, parse
from toolway.documents.references import gather
from toolway.errors import UserError

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.floats(-1e20, 1e20).map(lambda x: round(x, 9)),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=8), inner, max_size=4),
    max_leaves=12,
)


@given(values, st.booleans(), st.sampled_from([None, 2, "\t"]), st.booleans())
def test_any_json_reads_as_itself(value, ascii_only, indent, last_key_wins):
    data = json.dumps([value], ensure_ascii=ascii_only, indent=indent).encode()
    assert parse(data, "f", last_key_wins=last_key_wins) == [value]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (
            "[on, no, 2026-03-01, 12:30, =, 1_000, 02134]",
            ["on", "no", "2026-03-01", "12:30", "=", "1_000", "02134"],
        ),
        (
            "[~, True, 0x1F, 1e3, -.5, '1', !!str 2, 18446744073709551617]",
            [None, True, 31, 1e3, -0.5, "1", "2", 2**64 + 1],
        ),
        ("{200: a, 1.10: b, null: c}", {"200": "a", "1.10": "b", "null": "c"}),
        ("a: &a {x: 1, y: 1}\nb: {y: 2, <<: *a}", {"a": {"x": 1, "y": 1}, "b": {"x": 1, "y": 2}}),
        ("a: |\n  \tx\n  y\nb: c\x80\u2028d", {"a": "\tx\ny\n", "b": "c\x80\u2028d"}),
        (r"""["\ud83c\udf0a", '\ud83c', "\\ud83c"]""", ["🌊", r"\ud83c", r"\ud83c"]),
        ("---\na: 1\n---\n", {"a": 1}),
        ("# nothing\n", None),
    ],
)
def test_yaml_is_read_as_version_1_2(text, value):
    assert parse(text.encode(), "f") == value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_windows_saved_it(encoding):
    assert parse("a: |\r\n  é\r\n  b\r\n".encode(encoding), "f") == {"a": "é\nb\n"}


def test_scalars_can_be_kept_as_typed():
    assert parse(b"a: [1.10, true]", "f", as_text=True) == {"a": ["1.10", "true"]}


def test_only_another_partys_document_may_have_tags_of_its_own():
    assert parse(b"a: !Ref b", "f", last_key_wins=True) == {"a": "b"}
    with pytest.raises(UserError, match="f:1: YAML reads a leading !"):
        parse(b"a: !Ref b", "f")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a: 1\nb: [\nc: 2", r"f:\d: .*line 2"),
        (b"a: 1\na: 2", "f:2: the key 'a' appears twice"),
        (b'{"a": 1,\n"a": 2}', "f:2: the key 'a' appears twice"),
        (b"a: 1\nb: *.x", "f:2"),
        (b"a:\n\tb: 1", "Line 2 is indented with a tab"),
        ("a:\xa01\nb: 2".encode(), "Line 1 holds a non-breaking space"),
        (b"```yaml\na: 1", "Line 1 is a Markdown fence"),
        (b'// note\n{\n"a": 1}', "Line 1 is a comment"),
        (b"a: [*]", "Line 1 has a value that starts with"),
        (b'a: ["EMP-\\d"]', "Line 1 has a backslash in double quotes"),
        (b'when: "admin" in caller.groups', "Line 1 has a condition"),
        (b"when: !has(args.x) || args.x == 1", "Line 1 has a condition"),
        (b"a: &a [*a]", "f:1: .*names no anchor"),
        (b"a: 1\n---\nb: 2", "f:2: a second YAML document"),
        (b"a: 1\nb: caf\xe9", "f:2: .*UTF-8"),
        (b"a: 1\nb: c\x01", "f:2: .*U\\+0001"),
        (b"[" * 201 + b"]" * 201, "nested deeper"),
        (b"[" * 100_000, "nest"),
        (BOMB.encode(), "aliases expand past"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_bad_file_is_refused_with_its_line(data, message):
    with pytest.raises(UserError, match=message):
        parse(data, "f")


def test_a_document_may_repeat_a_key():
    assert parse(b"a: 1\na: 2", "f", last_key_wins=True) == {"a": 2}


def test_a_path_leads_to_its_line_or_the_nearest_above():
    data = yaml.dump({"a": [{"b": 1}, {"b": 2, "c": 3}]}).encode()
    assert [line_of(data, path) for path in (["a", 1, "c"], ["a", 1, "z"], ["z"])] == [4, 3, 1]


def test_gathering_follows_references_only_within_the_folder(tmp_path):
    folder = tmp_path / "api"
    (folder / "parts").mkdir(parents=True)
    (tmp_path / "secret.yaml").write_text("key: 1")
    (folder / "link.yaml").symlink_to(tmp_path / "secret.yaml")
    outside = [
        "../secret.yaml",
        str(tmp_path / "secret.yaml"),
        "link.yaml",
        "missing.yaml",
        "http://x.test/a",
    ]
    (folder / "api.yaml").write_text(
        json.dumps([{"$ref": each} for each in ["parts/a%20b.yaml#/x", *outside]])
    )
    (folder / "parts/a b.yaml").write_text("x: {$ref: ../shared.yaml}")
    (folder / "shared.yaml").write_text("$ref: api.yaml")
    root, files = gather(folder / "api.yaml")
    assert (root, sorted(files)) == ("api.yaml", ["api.yaml", "parts/a b.yaml", "shared.yaml"])


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.json").open("wb") as file:
        file.truncate(documents.MAX_DOCUMENT_BYTES + 1)
    with pytest.raises(UserError, match="larger than the limit of 128 MiB"):
        gather(tmp_path / "big.json")
