import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema_rs
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.needs import ROOT
from toolway import documents
from toolway.config_keys import fields
from toolway.config_keys.schema import json_schema
from toolway.errors import UserError
from toolway.v1.resources_pb2 import Resources
from toolway_cli.config.file import ConfigFile
from toolway_cli.up.watch import STILL_SECONDS, FileWatch

CLEAN = """\
backends:
  - name: docs
    urls: [https://docs.example.com/mcp]
    timeout: 90s
    credential: {bearer: {env: DOCS_TOKEN}}
  - name: files
    command: [serve, --root, /srv/my files]
    env: {PORT: {value: "8080"}}
    trust_hints: true
policies:
  - name: all
    subjects: [anonymous]
    allow: ["*"]
"""
LOOSE = """\
x-shared: &shared {timeout: 1m30s}
backends:
  docs:
    <<: *shared
    urls: https://docs.example.com/mcp
    credential: {bearer: "${DOCS_TOKEN}"}
  files:
    command: serve --root "/srv/my files"
    env: {PORT: 8080}
    trustHints: yes
identities:
policies: {name: all, subjects: anonymous, allow: "*"}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOCS_TOKEN", "s3cret")
    monkeypatch.delenv("ABSENT", raising=False)


def load(content, name="toolway.yaml"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return ConfigFile(Path(name)).load()


def backend(line):
    return load(f"backends:\n  - name: a\n    {line}\n").backends[0]


def test_a_clean_file_gives_its_resources_with_secrets_resolved():
    docs, files = load(CLEAN).backends
    assert (docs.credential.bearer.value, docs.timeout.seconds) == ("s3cret", 90)
    assert (files.command, files.env["PORT"].value) == (["serve", "--root", "/srv/my files"], "8080")


@pytest.mark.parametrize(
    "saved",
    [
        LOOSE,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        LOOSE.replace("\n", "\r\n").encode("utf-16"),
        json.dumps(documents.parse(LOOSE.encode(), ""), indent="\t"),
    ],
    ids=["loose", "bom-crlf", "utf-16", "json-with-tabs"],
)
def test_a_file_as_people_write_it_means_the_same(saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize("typed", ["1.10", "007", "1e3", "True", "no", "0x1F", "12345678901234567890123"])
def test_an_unquoted_value_reaches_the_environment_as_typed(typed):
    assert backend(f"env: {{V: {typed}}}").env["V"].value == typed


@pytest.mark.parametrize(
    ("typed", "milliseconds"),
    [
        ("30", 30_000),
        ("0.5", 500),
        ("250ms", 250),
        ("5m", 300_000),
        ("1h 30m", 5_400_000),
        ("2 minutes", 120_000),
    ],
)
def test_durations_take_seconds_or_units(typed, milliseconds):
    assert backend(f"timeout: {typed}").timeout.ToMilliseconds() == milliseconds


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("credentail: {bearer: x}", "unknown key 'credentail'. Did you mean 'credential'?"),
        ("url: http://a", "Did you mean 'urls'?"),
        ("metadata: {}", "unknown key 'metadata'"),
        (
            "credential: {bearer: {env: ABSENT}}",
            "credential.bearer: the environment variable ABSENT is not set",
        ),
        ("credential: {bearer: {file: nowhere}}", "nowhere: No such file"),
        ("credential: {bearer: $DOCS_TOKEN}", "write {env: DOCS_TOKEN}"),
        ("credential: {bearer: a, api_key: b}", "only one of 'bearer' and 'api_key'"),
        ("credential:", "has no value"),
        ("env: {TOKEN: {user_secret: {}}}", "`credential: {user_secret: {variable: TOKEN}}`"),
        ("headers: {X-Key: {user_secret: true}}", "`credential: {user_secret: {header: X-Key}}`"),
        ("openapi: nowhere.yaml", "nowhere.yaml: No such file"),
        ("isolation: sharred", "Did you mean 'shared'?"),
        ("timeout: 5 fortnights", "is not a duration"),
        ("timeout: -5", "is not a duration"),
        ("max_calls: -1", "whole number from 0"),
        ("max_calls: 1.000", "without a point or comma"),
        ("max_calls: 1,000", "without a point or comma"),
        ("credential: {bearer: !env DOCS_TOKEN}", "a leading ! as a tag"),
        ("trust_hints: maybe", "true or false"),
        ("command: a 'b", "no closing quotation"),
        ("tools: {t: {fixed: {id: 9007199254740993}}}", "too large to keep exactly"),
    ],
)
def test_a_fault_names_the_file_the_line_and_the_cause(line, message):
    with pytest.raises(UserError) as raised:
        backend(line)
    assert str(raised.value).startswith("toolway.yaml:3: ")
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (f"```yaml\n{CLEAN}```", "Line 1 is a Markdown fence"),
        (CLEAN.replace("    ", "\t"), "Line 3 is indented with a tab"),
    ],
)
def test_what_pasting_leaves_behind_is_named(text, advice):
    with pytest.raises(UserError, match=advice):
        load(text)


@pytest.mark.parametrize(
    ("kind", "line", "message"),
    [
        ("policies", "when: !tool.destructive", "single quotes"),
        ("policies", "when: ! tool.destructive", "single quotes"),
        ("policies", 'when: ""', "has no value"),
        ("policies", "deny: a__b, a__c", r"as \[a, b\]"),
        ("identities", "groups: staff,interns", r"as \[a, b\]"),
        ("guards", "fields: salary, ssn", r"as \[a, b\]"),
        ("admins", "scope:", "has no value"),
        ("admins", "scope: []", "has no value"),
    ],
)
def test_a_slip_that_would_weaken_a_rule_is_refused(kind, line, message):
    with pytest.raises(UserError, match=f"toolway.yaml:3: .*{message}"):
        load(f"{kind}:\n  - name: a\n    {line}\n")


def test_quotes_keep_a_negation_and_a_comma():
    found = load(
        "policies: {name: a, when: '!tool.destructive', subjects: ['group:CN=a,OU=b']}\n"
        "guards: {name: a, patterns: 'x{1,2}'}"
    )
    assert (found.policies[0].when, found.policies[0].subjects) == ("!tool.destructive", ["group:CN=a,OU=b"])
    assert found.guards[0].patterns == ["x{1,2}"]


def test_a_secret_in_the_wrong_place_is_not_echoed():
    with pytest.raises(UserError) as raised:
        backend("credential: hunter2")
    assert "hunter2" not in str(raised.value)


def test_variables_expand_in_text_but_not_in_a_literal_or_for_a_shell():
    found = load(
        """backends:
        - name: a
          command: [sh, -c, "echo ${HOME} ${env:DOCS_TOKEN}"]
          headers: {A: "Bearer ${DOCS_TOKEN}", B: {value: "${DOCS_TOKEN}"}, C: "${ABSENT:-none}"}"""
    ).backends[0]
    assert found.command[2] == "echo ${HOME} s3cret"
    assert [found.headers[name].value for name in "ABC"] == ["Bearer s3cret", "${DOCS_TOKEN}", "none"]


def test_paths_are_relative_to_the_file_and_every_input_is_recorded(tmp_path):
    home = tmp_path / "conf"
    home.mkdir()
    (home / "api.yaml").write_text("paths: {$ref: paths.yaml}")
    (home / "paths.yaml").write_text("{}")
    (home / "token").write_bytes(b"\xef\xbb\xbfabc\r\n")
    (home / "server.py").touch()
    (home / "toolway.yaml").write_text(
        """backends:
        - {name: a, openapi: api.yaml, credential: {bearer: {file: token}}}
        - {name: b, command: [python, server.py]}
        - {name: c, command: [npx, some-server]}"""
    )
    file = ConfigFile(Path("conf/toolway.yaml"))
    rest, beside, installed = file.load().backends
    assert (sorted(rest.files), rest.credential.bearer.value) == (["api.yaml", "paths.yaml"], "abc")
    assert (beside.cwd, installed.cwd) == (str(home), "")
    assert {path.name for path in file.inputs} == {"toolway.yaml", "api.yaml", "paths.yaml", "token"}


def test_a_refusal_from_the_control_plane_gets_its_lines():
    load(CLEAN)
    file = ConfigFile(Path("toolway.yaml"))
    file.load()
    assert file.locate("backends/files: bad\npolicies/all: worse\nbackends/other: not here").splitlines() == [
        "toolway.yaml:6: backends/files: bad",
        "toolway.yaml:11: policies/all: worse",
        "backends/other: not here",
    ]


def _keys(message, seen=()):
    for name, field in fields.keys(message).items():
        yield name
        if field.message_type and field.message_type not in seen:
            yield from _keys(field.message_type, (*seen, field.message_type))


KEYS = st.sampled_from(sorted(set(_keys(Resources.DESCRIPTOR))))
TREES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=6,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(st.data())
def test_any_value_under_any_key_is_read_or_refused_with_a_line(data):
    kind = data.draw(st.sampled_from(list(Resources.DESCRIPTOR.fields)))
    key = data.draw(st.sampled_from(sorted(fields.keys(kind.message_type))))
    try:
        resources = load(json.dumps({kind.name: [{key: data.draw(TREES)}]}))
    except UserError as error:
        assert str(error).startswith("toolway.yaml:1: ")
    else:
        assert len(getattr(resources, kind.name)) == 1


def test_the_published_schema_and_reference_are_current():
    script = [sys.executable, ROOT / "scripts/generate_reference.py", "--check"]
    done = subprocess.run(script, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_examples_in_the_reference_are_read(monkeypatch):
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/config.md").read_text("utf-8"), re.DOTALL)
    for name in re.findall(r"[A-Z]+_[A-Z]+", "".join(examples)):
        monkeypatch.setenv(name, "a-value-from-the-environment")
    Path("petstore.yaml").write_text("openapi: 3.1.0")
    assert examples
    assert all(load(example).backends for example in examples)


def test_the_schema_takes_a_good_file_marks_a_typo_and_explains_fields():
    schema = json_schema()
    validator = jsonschema_rs.validator_for(schema)
    assert validator.is_valid(documents.parse(CLEAN.encode(), ""))
    assert not validator.is_valid(documents.parse(CLEAN.replace("timeout", "timout").encode(), ""))
    assert "Replicas" in schema["definitions"]["Backend"]["properties"]["urls"]["description"]


def test_a_change_counts_only_once_the_files_have_been_still():
    now = [0.0]
    path = Path("toolway.yaml")
    watch = FileWatch([path], lambda: now[0])
    seen = []
    for text in ("a", "ab", "abc", None, None, None):
        if text:
            path.write_text(text)
        seen.append(watch.settled())
        now[0] += STILL_SECONDS * 0.6
    assert seen == [False, False, False, False, True, False]
