import json
import unicodedata

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retrieval_svc.index.corpus import Corpus
from retrieval_svc.ranking.query import MAX_KEYWORDS, MAX_TASKS, QueryReader
from retrieval_svc.text.actions import CREATE, DELETE, READ, UPDATE, actions_asked
from retrieval_svc.text.addition import Addition
from retrieval_svc.text.analysis import NORMALIZED_CHARS, STOP_WORDS, sentences, stem, terms, words
from retrieval_svc.text.document import MAX_EMBEDDED_CHARS, Field, read, texts_to_embed
from retrieval_svc.text.thesaurus import MEANINGS, related_terms
from tests.support import snapshots
from tests.support.search import TOOLS, tool

CORPUS = Corpus([*TOOLS, tool("route-53__x", ""), tool("rds__x", "")], {})
KEYS = st.sampled_from(
    ["description", "title", "inputSchema", "properties", "enum", "items", "anyOf", "$defs"]
)
JSON = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


def parsed(text, *additions):
    reader = QueryReader([CORPUS], lambda word: word == "paying")
    return reader.query(reader.tasks(text), additions)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("listDBInstances", "list db instances"),
        ("GetS3Bucket", "get s3 bucket"),
        ("describeACLs", "describe acls"),
        ("assignIPv6", "assign ipv6"),
        ("repos/get-by_id", "repos get by id"),
        ("Ｇｅｔ Straße", "get strasse"),
    ],
)
def test_splits_identifiers_into_words(name, expected):
    assert words(name) == expected.split()


def test_indexes_a_camel_case_word_both_split_and_whole():
    assert set(terms("GitHub")) == {*terms("git hub"), *terms("github")}


def test_forms_of_one_word_give_one_term():
    assert terms("the invoices") == terms("An INVOICE")
    assert terms("café") == terms("cafe\u0301") == terms("cafe")


def test_a_sentence_does_not_end_at_an_abbreviation_or_in_a_file_name():
    assert sentences("Reads a.txt, e.g. notes. Fast!\n好。是") == [
        "Reads a.txt, e.g. notes.",
        "Fast!",
        "好。",
        "是",
    ]


@given(st.text())
def test_every_term_is_one_word_to_an_engine(text):
    assert " ".join(terms(text)).split() == terms(text)


@given(st.dictionaries(KEYS, JSON))
def test_reads_a_definition_of_any_shape(definition):
    odd = snapshots.tool("odd__do_it", definition=json.dumps(definition).encode())
    assert read(odd, "").fields[Field.BACKEND] == ["odd"]
    name, description = texts_to_embed(odd)
    assert name == "odd do it" and description


def test_a_name_that_says_nothing_is_replaced_by_the_summary():
    assert read(tool("a__t9f3b27c41", "Deletes a bucket. Slow."), "").name_words == ["deletes", "bucket"]


@pytest.mark.parametrize("typo", ["invocie", "invoce", "invoiice", "invoive"])
def test_corrects_one_slip(typo):
    assert parsed(f"delete an {typo}").texts == ["delete an invoice"]


@pytest.mark.parametrize("text", ["refund", "paying", "ask Invocie", "bob@invocie", "/tmp/invocie"])
def test_leaves_real_words_names_paths_and_addresses_alone(text):
    assert parsed(text).texts == [text]


def test_splits_a_query_into_its_tasks():
    assert parsed("Refund the payment and send an email. Any storm warnings?").texts[1:] == [
        "Refund the payment",
        "send an email.",
        "Any storm warnings?",
    ]
    assert len(parsed("create and delete an invoice").texts) == 1


@pytest.mark.parametrize(
    ("text", "backend"),
    [
        ("zones in Route 53", "route-53"),
        ("route53 zones", "route-53"),
        ("Relational Database Service", "rds"),
    ],
)
def test_knows_a_backend_however_its_name_is_spelled(text, backend):
    assert parsed(text).backends[0] == [backend]


def test_a_long_query_is_bounded_and_keeps_its_last_task():
    query = parsed("Send an email. " * 100 + "Book a mechanic.", Addition("mechanic", "repair"))
    assert len(query.texts) <= MAX_TASKS + 1
    assert len(query.terms[0]) <= MAX_KEYWORDS
    assert query.terms[0][-2:] == terms("mechanic repair")


@pytest.mark.parametrize("read", [words, terms])
def test_a_long_run_of_accents_is_never_normalized_at_once(read, monkeypatch):
    sizes, normalize = [], unicodedata.normalize
    monkeypatch.setattr(
        unicodedata, "normalize", lambda form, text: sizes.append(len(text)) or normalize(form, text)
    )
    assert read("a" + "\u0301\u0316" * 5000 + " \uff47oat")[-1] == "goat"
    assert max(sizes) == NORMALIZED_CHARS


def test_a_huge_name_gives_texts_that_an_endpoint_takes():
    huge = msgspec.structs.replace(TOOLS[0], name="x" * 100_000)
    assert max(map(len, [*texts_to_embed(huge), *read(huge, "").name_words])) <= MAX_EMBEDDED_CHARS


@pytest.mark.parametrize(
    ("text", "topic"),
    [
        ('refund the "Storm and rail, 2" payment', "refund the payment"),
        ("refund ann@mail.example $49.50 on Friday", "refund email amount on"),
        ("post in #storm-alerts, @ann", "post in channel, user"),
        ("call +1 415 555 0100", "call phone"),
        ("convert forecast-2.pdf", "convert pdf file"),
        ("delete invoice INV-20931", "delete invoice"),
        ("open https://mail.example/invoices/17?storm=1", "open invoices"),
        ("don't refund Ann's payment", "don't refund Ann's payment"),
        ('"storm warnings"', '"storm warnings"'),
        ("20931", "20931"),
    ],
)
def test_names_and_values_are_not_the_topic(text, topic):
    assert parsed(text).texts == [topic]


@pytest.mark.parametrize(
    ("text", "english"),
    [
        ("Lösche die Rechnungen", "delete invoice"),
        ("Kundenrechnung stornieren", "customer invoice cancel"),
        ("supprimer la facture de Ann", "delete invoice Ann"),
        ("Удалить счёт", "delete invoice"),
        ("請求書削除", "invoice delete"),
        ("send the red card to Ann", "send the red card to Ann"),
        ("Konto invoice", "Konto invoice"),
    ],
)
def test_another_language_is_put_into_english_and_english_is_left_alone(text, english):
    assert parsed(text).texts == [english]


@pytest.mark.parametrize(
    ("description", "deprecated"),
    [
        ("Deprecated. Lists pets.", True),
        ("Watches pets. deprecated: use list instead.", True),
        ("Lists pets.\nThis endpoint is **deprecated**.", True),
        ("Lists pets. The `kind` filter is deprecated.", False),
        ("Lists deprecated pets.", False),
    ],
)
def test_knows_a_deprecated_tool_from_one_that_only_uses_the_word(description, deprecated):
    assert read(tool("a__pets", description), "").traits.deprecated == deprecated


@pytest.mark.parametrize(
    ("name", "summary", "expected"),
    [
        ("Listopenorders", "List the shop's open orders.", "list open orders"),
        ("get_usergroups", "Gets the groups of a user.", "get user groups"),
        ("listopenorders", "List orders.", "listopenorders"),
        ("get_marketplace", "Gets the marketplace, a place for each market.", "get marketplace"),
    ],
)
def test_words_that_a_name_runs_together_are_split_as_its_summary_spells_them(name, summary, expected):
    document = read(tool(f"a__{name}", summary), "")
    assert document.name_words == expected.split()
    assert {*terms(expected), *terms(name)} == set(document.fields[Field.NAME])


@pytest.mark.parametrize(
    ("name", "summary", "actions"),
    [
        ("pets_update", "Put a pet.", UPDATE),
        ("put_pets", "Create a pet.", CREATE),
        ("put_pets", "Put a pet.", CREATE | UPDATE),
        ("post_pets", "Update a pet.", UPDATE),
    ],
)
def test_a_verb_of_two_meanings_is_settled_by_the_tools_other_verb(name, summary, actions):
    assert read(tool(f"a__{name}", summary), "").traits.actions == actions


@pytest.mark.parametrize(
    ("text", "actions"),
    [("Get rid of it", DELETE), ("Get it", READ), ("Set up a shop", CREATE), ("Set a price", UPDATE)],
)
def test_a_verb_of_two_words_has_a_meaning_of_its_own(text, actions):
    assert actions_asked(text) == actions


def test_the_thesaurus_gives_terms_for_words_and_phrases_but_none_that_was_said():
    assert related_terms(terms("money back for the bills")) == terms("invoice refund")
    assert related_terms(terms("back money")) == related_terms(terms("bill or invoice")) == []


def test_every_phrase_of_the_thesaurus_can_occur_among_the_terms_of_a_query():
    stop_terms = set(map(stem, STOP_WORDS))
    assert [phrase for phrase in MEANINGS if len(phrase) > 2 or stop_terms.intersection(phrase)] == []
