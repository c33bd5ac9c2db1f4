"""The scanner finds what it should however JSON spells it, and changes nothing else."""

import base64
import json
import pickle
import random
import re
import string
import subprocess
import sys
from unittest import mock

import hyperscan
import pytest
import re2
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from toolway.errors import UserError
from toolway.guards import detectors, secret_rules
from toolway.guards.checks import check_guard
from toolway.guards.scanner import MAX_LEVELS, Form, Scanner, Wanted
from toolway.guards.sieve import Sieve
from toolway.v1.oversight_pb2 import Guard

PROPERTY = settings(max_examples=200, deadline=None, database=None)


def token(length, signs=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(signs, k=length))


KEY = f"-----BEGIN RSA PRIVATE KEY-----\n{token(64)}\n{token(40)}/+\n-----END RSA PRIVATE KEY-----"
PRIVATE = {
    "ghp_" + token(36): "secret",
    "glpat-" + token(20): "secret",
    "AKIA" + token(16, string.ascii_uppercase): "secret",
    "ASIA" + token(16, "0189ABCDEF"): "secret",
    "sk-proj-" + token(64): "secret",
    "ghs_" + token(40): "secret",
    "sk_live_" + token(24): "secret",
    f"eyJ{token(20)}.eyJ{token(30)}.{token(43)}": "secret",
    KEY: "secret",
    "kim.o'neil+x@mail.example.com": "email",
    "zoë@example.org": "email",
    "4111 1111 1111 1111": "card",
    "5555-5555-5555-4444": "card",
    "378282246310005": "card",
    "3782 822463 10005": "card",
    "DE89 3704 0044 0532 0130 00": "iban",
    "GB82WEST12345698765432": "iban",
    "+44 20 7946 0958": "phone",
    "+14155550123": "phone",
    "(415) 555-0123": "phone",
    "415-555-0123": "phone",
    "123-45-6789": "ssn",
    "\U000e0049\U000e0067\u200b": "invisible",
    "EMP/123456": "pattern",
}
ORDINARY = [
    "4111 1111 1111 1112",
    "9007199254740993",
    "0.4111111111111111",
    "1700000000000",
    "DE88 3704 0044 0532 0130 00",
    "000-12-3456",
    "2026-03-01T12:00:00+01:00",
    "192.168.100.1000",
    token(40, "0123456789abcdef"),
    "123e4567-e89b-12d3-a456-426614174000",
    "logo@2x.png",
    "react@18.2.0",
    "git@example.com:team/repo.git",
    "the token expired",
    "sk-admin-settings-page-for-every-user",
    "api_key = settings.production.stripe_key",
    "postgres://app:${PASSWORD}@db/main",
    'DB_PASSWORD=$DB_PASSWORD PASSWORD=os.environ["DB"] PASSWORD=<your-password1>',
    "4111111111111111.05",
    "{'salary': None}",
    f'"next_page_token": "{token(32)}"',
    "👨\u200d👩\u200d👧 ❤\ufe0f 1\ufe0f\u20e3 می\u200cخواهم",
]


@pytest.fixture(scope="module")
def scanner():
    return Scanner(Wanted(detectors.KINDS, (r"\bEMP/\d{6}\b",), ("salary", "text"), secret_rules.load()))


def masked(scanner, value, form=Form.DATA):
    return json.loads(scanner.mask(json.dumps(value).encode(), form).json)


def spelled(value, chance):
    """JSON in which any character of a string may be an escape."""

    def respell(found):
        if found[0] == '"':
            return '"'
        sign = json.loads(f'"{found[0]}"')
        units = sign.encode("utf-16-be").hex(" ", 2).split()
        escape = "".join(f"\\u{chance.choice((unit, unit.upper()))}" for unit in units)
        return escape if chance.random() < share else found[0].replace("/", chance.choice(("/", "\\/")))

    share = chance.choice((0, 0, 0.05, 1))
    text = json.dumps(value, ensure_ascii=False, indent=chance.choice((None, 1)))
    return re.sub(r'"(?:[^"\\]|\\.)*"', lambda one: re.sub(r"\\u....|\\.|.", respell, one[0]), text)


@pytest.mark.parametrize(("text", "kind"), PRIVATE.items())
def test_private_data_is_masked_by_its_kind(scanner, text, kind):
    result = scanner.mask(json.dumps([f"see\n{text} now"]).encode(), Form.DATA)
    assert (json.loads(result.json), result.found) == ([f"see\n[masked {kind}] now"], {kind: 1})


@pytest.mark.parametrize("text", ORDINARY)
def test_what_only_looks_private_stays(scanner, text):
    assert masked(scanner, [text]) == [text]


@pytest.mark.parametrize(
    ("key", "value", "kind"),
    [
        ("token", token(40), "secret"),
        ("aws_secret_access_key", token(40), "secret"),
        ("password", "hunter2-Xq9", "secret"),
        ("customer_ssn", 123456789, "ssn"),
        ("phoneNumber", "030 1234567", "phone"),
        ("number", 4111111111111111, "card"),
        ("Salary", {"base": [1, "]}"]}, "field"),
    ],
)
def test_a_member_is_masked_by_its_key_or_as_a_number(scanner, key, value, kind):
    assert masked(scanner, [{key: value, "n": 1}]) == [{key: f"[masked {kind}]", "n": 1}]


@pytest.mark.parametrize(
    "around", ["postgres://app:{:.12}@db:5432/main", "AccountKey={}==;", "00D5g000004HqPz!{} now"]
)
def test_a_rule_that_is_sifted_by_a_rare_part_still_finds_its_secret(scanner, around):
    result = masked(scanner, around.format(token(86)))
    assert "[masked secret]" in result and token(86)[:12] not in result


@seed(1)
@PROPERTY
@given(st.sampled_from(sorted(PRIVATE)), st.integers(0, 3), st.randoms(use_true_random=True))
def test_no_spelling_or_depth_of_json_hides_anything(scanner, text, depth, chance):
    before, after = (chance.choice(("", "a\n", "\t", "C:\\ ", "<é> ")), chance.choice(("", "\nb", " \\")))
    document = spelled({"a": [before + text + after], "salary": 5}, chance)
    for _ in range(depth):
        document = spelled({"in": document}, chance)
    value = json.loads(scanner.mask(document.encode(), Form.DATA).json)
    for _ in range(depth):
        value = json.loads(value["in"])
    assert value == {"a": [f"{before}[masked {PRIVATE[text]}]{after}"], "salary": "[masked field]"}


TEXTS = st.lists(st.sampled_from([*PRIVATE, '"salary":', *'"\\[]{}:, \n', "\\u", "1"]) | st.text(max_size=3))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXTS.map("".join),
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS.map("".join), inner) | inner.map(json.dumps),
    max_leaves=8,
)


@seed(2)
@PROPERTY
@given(VALUES, st.randoms(use_true_random=True))
def test_masked_json_is_valid_keeps_its_shape_and_leaves_other_bytes(scanner, value, chance):
    def shape(part):
        return (
            [*map(shape, part.values() if type(part) is dict else part)] if type(part) in (dict, list) else 0
        )

    head, tail = b'[19.90, 1E400,\n 9007199254740993, "\\u00e9\\/", ', b",  -0.0 ]"
    result = scanner.mask(head + spelled(value, chance).encode() + tail, Form.DATA).json
    assert result.startswith(head) and result.endswith(tail)
    assert shape(json.loads(result)[4]) == shape(value)


@seed(4)
@PROPERTY
@given(st.lists(VALUES, min_size=3, max_size=6), st.integers(1, 40), st.randoms(use_true_random=True))
def test_where_runs_of_members_end_changes_nothing(scanner, values, run_bytes, chance):
    prose = "".join(spelled(value, chance) + chance.choice(("\n", ' 5" ', ", ", "\\")) for value in values)
    document = spelled([values, prose], chance).encode()
    with mock.patch("toolway.guards.scanner.RUN_BYTES", len(document)):
        expected = scanner.mask(document, Form.DATA)
    with mock.patch("toolway.guards.scanner.RUN_BYTES", run_bytes):
        assert scanner.mask(document, Form.DATA) == expected


def test_a_long_fraction_is_not_even_looked_at(scanner):
    assert not scanner.sieve.hits(b'{"latitude": 48.4111111111111111}')
    assert scanner.mask(b"4111111111111111", Form.DATA).json == b'"[masked card]"'
    assert masked(scanner, "Paid.4111111111111111") == "Paid.[masked card]"


ATOMS = [
    *'ab"/ é😀',
    r"\n",
    r"\\",
    ".",
    r"\s",
    r"\W",
    r"[^a]",
    r"[]\\]",
    r"\pL",
    r"\x{e9}",
    r"\Q/.\E",
    "(?i:É)",
]
PIECES = st.tuples(
    st.sampled_from(["", "", r"\b", r"\B", "(?m:^)"]),
    st.sampled_from(ATOMS),
    st.sampled_from(["", "", "+", "?", "{2}", "{1,20}"]),
).map("".join)


@seed(3)
@PROPERTY
@given(st.lists(PIECES, min_size=1, max_size=3), st.sampled_from(["", "$", r"\b"]), st.integers())
def test_the_sieve_misses_nothing_that_a_pattern_matches(pieces, end, number):
    pattern, chance = "".join(pieces) + end, random.Random(number)
    try:
        check_guard(Guard(inspect=["results"], patterns=[pattern]))
    except UserError as error:
        assert "empty" in str(error)
        return
    sieve, search = Sieve([pattern]), re2.compile(pattern).search
    for _ in range(30):
        text = "".join(chance.choices('ab"/ é😀\n\\].', k=chance.randrange(7)))
        if search(text):
            for _ in range(3):
                assert sieve.may_match(text.encode()), (pattern, text)
                text = spelled(text, chance)


def test_json_within_prose_is_seen_through_and_stays_valid(scanner):
    lines = '{"a": "x\\nkim\\u0040example.com"}\n{"salary": 1, "b": 4111111111111111}\n'
    expected = '{"a": "x\\n[masked email]"}\n{"salary": "[masked field]", "b": "[masked card]"}\n'
    assert masked(scanner, f'A 5" disk:\n{lines}') == f'A 5" disk:\n{expected}'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{'salary': 5, 'a': 1}", "{'salary': [masked field], 'a': 1}"),
        ("{'Salary': 'it\\'s 5', 'a': 1}", "{'Salary': '[masked field]', 'a': 1}"),
        ("{'salary': Decimal('5.5'), 'a': 1}", "{'salary': [masked field], 'a': 1}"),
        ("{'salary': {'base': [5, '}']}, 'a': 1}", "{'salary': [masked field], 'a': 1}"),
        ('A 5" disk {"salary": 5}', 'A 5" disk {"salary": [masked field]}'),
        (r"got {\"salary\": \"5\"}", r"got {\"salary\": \"[masked field]\"}"),
        ("DB_PASSWORD=hunter2-Xq9\nA=1", "DB_PASSWORD=[masked secret]\nA=1"),
        ('{"password":   "hunter2-Xq9"}', '{"password":   "[masked secret]"}'),
        ("\x1b[1;31m4111111111111111\x1b[0m", "\x1b[1;31m[masked card]\x1b[0m"),
        ("log: a\\n4111111111111111", "log: a\\n[masked card]"),
        ('{"card": 4111111111111111.0}', '{"card": "[masked card].0"}'),
    ],
)
def test_data_is_found_as_programs_print_it(scanner, text, expected):
    assert masked(scanner, text) == expected


def test_a_byte_that_is_not_utf8_does_not_hide_its_string(scanner):
    result = scanner.mask('["Zoë: kim@example.com"]'.encode("latin-1"), Form.DATA)
    assert json.loads(result.json) == ["Zo\ufffd: [masked email]"]


def test_a_field_with_dots_is_found_as_one_key_and_as_a_path():
    def record(pay):
        return {"user.pay": pay, "user": {"pay": pay, "name": "ann"}}

    found = Scanner(Wanted(fields=("user.pay",))).mask(json.dumps(record(1)).encode(), Form.DATA)
    assert json.loads(found.json) == record("[masked field]")


def test_masked_keys_stay_distinct_and_each_value_counts_once(scanner):
    result = scanner.mask(b'{"a@example.com": "a@example.com", "b@example.com": 2}', Form.DATA)
    assert json.loads(result.json) == {"[masked email] #1": "[masked email]", "[masked email] #2": 2}
    assert result.found == {"email": 2}


def test_a_message_keeps_its_own_keys_and_images_but_not_the_text_of_its_files(scanner):
    def message(text, value):
        image = {"type": "image", "mimeType": "image/png", "data": f"+/ghp/{token(12)}+14155550123/"}
        file = {"type": "resource", "resource": {"blob": base64.b64encode(text.encode()).decode()}}
        return {
            "content": [{"type": "text", "text": text}, image, file],
            "structuredContent": {"text": value},
        }

    given_message = message("to kim@example.com", 1)
    assert masked(scanner, given_message, Form.MESSAGE) == message("to [masked email]", "[masked field]")


def test_what_lies_too_deep_is_masked_whole(scanner):
    value = "kim@example.com"
    for _ in range(MAX_LEVELS + 2):
        value = json.dumps([value])
    assert "kim" not in masked(scanner, value)


@pytest.mark.parametrize(
    "unit",
    [
        '"',
        '\\"',
        "\\",
        "a",
        "a.",
        "a@",
        "4",
        "4 ",
        '"a" ',
        "-",
        '"salary":[',
        "\\u",
        "'salary':a(",
        "'salary':'",
    ],
)
def test_a_long_run_of_anything_is_no_trap(scanner, unit):
    """In quadratic time, this would outlast the test's limit."""
    result = masked(scanner, f'kim@example.com " {unit * (300_000 // len(unit))}')
    assert result.startswith("[masked email]")


def test_a_scanner_can_be_sent_to_a_helper_process(scanner):
    assert masked(pickle.loads(pickle.dumps(scanner)), KEY) == "[masked secret]"


def test_the_rules_for_secrets_are_compiled_once_for_all_guards(scanner, monkeypatch):
    sizes = []

    class Counting(hyperscan.Database):
        def compile(self, expressions, **options):
            sizes.append(len(expressions))
            super().compile(expressions, **options)

    monkeypatch.setattr(hyperscan, "Database", Counting)
    other = Scanner(Wanted(("secrets",), ("own",), secrets=secret_rules.load()))
    assert masked(other, [KEY, "own"]) == ["[masked secret]", "[masked pattern]"] and sum(sizes) < 10


def test_a_process_without_guards_loads_neither_of_their_libraries():
    code = "import sys, dataplane.gateway, controlplane.server; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"hyperscan", "kingfisher_sdk"}.intersection(loaded)


def test_the_package_still_gives_hundreds_of_rules_with_their_floors():
    assert sum(rule.least_entropy > 0 for rule in secret_rules.load()) > 300


@pytest.mark.parametrize(
    ("guard", "problem"),
    [
        ({"inspect": []}, "needs `inspect`"),
        ({"inspect": ["result"]}, "results"),
        ({"find": ["emails"]}, "Did you mean"),
        ({}, "needs `find`"),
        ({"patterns": ["(?<=a)b"]}, "without look-around"),
        ({"patterns": [r"/emp-\d+/i"]}, "without slashes"),
        ({"patterns": [r"\d*"]}, "empty text"),
        ({"patterns": ["\bEMP"]}, "single quotes"),
        ({"fields": [""]}, "1 to 500 characters"),
        ({"url": "https://dlp.example.com", "find": ["card"]}, "another guard"),
        ({"url": "https://dlp.example.com", "inspect": ["definitions"]}, "not definitions"),
        ({"find": ["card"], "timeout": {"seconds": 1}}, "has no `url`"),
    ],
)
def test_a_guard_that_could_not_work_is_refused(guard, problem):
    with pytest.raises(UserError, match=problem):
        check_guard(Guard(**{"inspect": ["results"]} | guard))
