import json

import pytest

from retrieval_svc.chains import Graph
from retrieval_svc.rewrite.agent import Agent, Case, split
from retrieval_svc.rewrite.proposals import Proposal, read_answer
from retrieval_svc.rewrite.rules import RuleSet
from tests.support.toy_tools import FARM
from toolway.errors import UserError

WEATHER, BARNS = "farm__GetWeather", "farm__ListBarns"
CASES = [Case(f"drizzle on day {day}", frozenset([WEATHER])) for day in range(6)]
CASES += [Case(f"barn for day {day}", frozenset([BARNS])) for day in range(6)]
SHOWN, HELD_OUT = split(CASES)


def search(query, rules):
    """Finds one tool: the first whose word is in the rewritten query."""
    said = " ".join([query, *(rule.words for rule in RuleSet(rules).matching(query))])
    return [name for word, name in (("weather", WEATHER), ("barn", BARNS)) if word in said][:1]


def learn(*answers, cases=CASES, rounds=2, max_questions=50):
    asked, answers = [], iter(answers)

    def ask(_instructions, question):
        asked.append(question)
        return json.dumps({"rules": [{"pattern": one, "words": words} for one, words in next(answers, [])]})

    return Agent(Graph(FARM).profiles, cases, search, ask, "a test").learn(rounds, max_questions), asked


def test_a_rule_that_helps_unseen_queries_is_kept():
    outcome, _ = learn([(r"\bDrizzle\b", "weather")])
    ((rule, helped),) = outcome.kept
    assert (rule.pattern, rule.words, rule.backend) == (r"(?i)\bDrizzle\b", "weather", "farm")
    assert set(helped) == {case.query for case in HELD_OUT if WEATHER in case.relevant}
    assert outcome.before < outcome.after == 1


@pytest.mark.parametrize(
    ("pattern", "words", "reason"),
    [
        ("day", "weather", "harms a labelled query"),
        ("(?=drizzle)", "weather", "not an RE2 pattern"),
        ("(drizzle)?", "weather", "matches every query"),
        ("drizzle", " ", "does not add"),
    ],
)
def test_any_other_rule_is_dropped_with_its_reason(pattern, words, reason):
    outcome, _ = learn([(pattern, words)])
    assert not outcome.kept and outcome.before == outcome.after
    assert [reason in why for _, why in outcome.dropped] == [True]


def test_without_labels_a_rule_is_kept_unless_it_hides_a_tool_from_its_own_summary():
    outcome, _ = learn([("drizzle", "weather"), ("barn", "weather"), ("(?i)drizzle", "weather")], cases=[])
    assert [(rule.pattern, helped) for rule, helped in outcome.kept] == [("(?i)drizzle", [])]
    assert [why for _, why in outcome.dropped] == [
        "hides a tool from its own summary",
        "repeats another rule",
    ]


def test_a_rule_is_judged_on_top_of_those_already_kept():
    outcome, _ = learn([("drizzle", "weather"), ("drizz", "weather")])
    assert [bool(helped) for _, helped in outcome.kept] == [True, False]


def test_the_model_sees_the_catalog_and_its_own_failures_but_no_held_out_query():
    _, asked = learn([("day", "weather")])
    said = "\n".join(asked)
    assert "grain silo" in said and "day: it harms a labelled query" in said
    assert all(case.query in said for case in SHOWN if WEATHER in case.relevant)
    assert not any(case.query in said for case in HELD_OUT)


def test_the_number_of_questions_is_bounded():
    outcome, asked = learn(rounds=9, max_questions=2)
    assert len(asked) == outcome.questions == 2


def test_a_repeated_query_is_never_both_shown_and_held_out():
    twice = [Case("List barns", frozenset([BARNS])), Case("list  barns", frozenset([BARNS]))]
    assert sum(map(len, split(twice))) == 1


@pytest.mark.parametrize(
    "answer",
    [
        r'{"rules": [{"pattern": "\\bx\\d{2}", "words": "y"}]}',
        r'Sure! ```json [{"words": "y", "why": "because", "pattern": "\\bx\\d{2}"}]```',
        r'{"rules": [{"pattern": "\bx\d{2}", "words": "y"}, {"pattern": "cut sh',
        r'{"pattern": 1, "words": "z"} {"pattern": "z"} {"pattern": "\\bx\\d{2}", "words": "y"}',
    ],
)
def test_rules_are_read_from_answers_as_models_really_write_them(answer):
    assert read_answer(answer) == [Proposal(r"\bx\d{2}", "y")]


def test_an_endpoint_that_fails_midway_loses_nothing_that_was_learned():
    answers = ['{"pattern": "drizzle", "words": "weather"}']

    def ask(_instructions, _question):
        if not answers:
            raise UserError("gone")
        return answers.pop()

    outcome = Agent(Graph(FARM).profiles, CASES, search, ask, "").learn(2, 50)
    assert (len(outcome.kept), outcome.interruption, outcome.after) == (1, "gone", 1)
    with pytest.raises(UserError, match="gone"):
        Agent(Graph(FARM).profiles, CASES, search, ask, "").learn(2, 50)
