import contextlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.openapi import recorder
from toolway.errors import UserError
from toolway.secrets.secret_files import secrets_folder, state_home
from toolway_cli.config.file import ConfigFile
from toolway_cli.main import command
from toolway_cli.mounting import names
from toolway_cli.mounting.append import append
from toolway_cli.mounting.client_files import ClientFile
from toolway_cli.mounting.detect import detect

DOCUMENT = json.dumps({"openapi": "3.1.0", "info": {"title": "Billing API v2"}, "paths": {}})
VS_CODE = """// Servers of this workspace
{
  "inputs": [{"type": "promptString", "id": "github-token", "password": true},],
  "servers": {
    /* hosted */
    "GitHub": {
      "type": "http",
      "url": "https://mcp.example.com/a//b", // not a comment inside the string
      "headers": {"Authorization": "Bearer ${input:github-token}"},
    },
    "my_files": {
      "command": "cmd",
      "args": ["/c", "npx", "-y", "files", "${workspaceFolder}/data", 8080, ",]"],
      "env": {"KEY": "${env:FILES_KEY}", "DEBUG": true},
    },
    "old": {"command": "old", "disabled": true},
  },
}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def toolway(*words):
    command()(list(words), standalone_mode=False)
    return ConfigFile(Path("toolway.yaml")).load().backends


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_editors_file_is_read_with_comments_commas_and_placeholders(tmp_path, encoding):
    file = ClientFile(Path(".vscode/mcp.json"), VS_CODE.replace("\n", "\r\n").encode(encoding))
    assert file.backends() == [
        {
            "name": "github",
            "urls": ["https://mcp.example.com/a//b"],
            "headers": {"Authorization": "Bearer ${env:GITHUB_TOKEN}"},
        },
        {
            "name": "my-files",
            "command": ["npx", "-y", "files", f"{tmp_path}/data", "8080", ",]"],
            "env": {"KEY": "${env:FILES_KEY}", "DEBUG": "true"},
        },
    ]
    assert "Left out 'old', which is disabled." in file.notes


@pytest.mark.parametrize(
    "text",
    [
        '{"mcpServers": {"a": {"command": "run", "args": ["x"]}}, "theme": "dark"}',
        '{"mcp": {"servers": {"a": {"command": "run x"}}}}',
        '"mcpServers": {"a": {"command": ["run", "x"]}},',
        '"a": {"command": "run", "args": "x", "env": null}',
    ],
)
def test_servers_are_found_wherever_clients_keep_them(text):
    assert ClientFile(Path("f.json"), text.encode()).backends() == [{"name": "a", "command": ["run", "x"]}]


def test_a_piece_that_was_copied_with_its_markdown_fence_is_read():
    text = b'```json\r\n{"mcpServers": {"a": {"command": "b", "args": ["```"]}}}\r\n```\r\n'
    [backend] = ClientFile(Path("f.json"), text).backends()
    assert backend["command"] == ["b", "```"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('/* a\nb */\n{"servers": {"a" 1}}', "f.json:3: this is not JSON"),
        ('{"theme": "dark"}', "lists no MCP servers"),
        ('{"servers": {"a": {"args": []}}}', "'a': it has neither a command nor a url"),
    ],
)
def test_a_bad_client_file_is_refused_with_the_cause(text, message):
    with pytest.raises(UserError, match=message):
        ClientFile(Path("f.json"), text.encode()).backends()


@given(st.lists(st.text(st.sampled_from('/*"\\,]}\n a')), min_size=1, max_size=3))
def test_stripping_comments_and_commas_never_alters_a_string(words):
    text = f'{{"servers": /* c */ {{"a": {{"command": "run", "args": {json.dumps(words)}, }} // d\n}}}}'
    assert ClientFile(Path("f.json"), text.encode()).backends()[0]["command"] == ["run", *words]


def test_importing_keeps_literal_secrets_out_of_the_config_file(capsys):
    env = {"API_KEY": "abc", "DATABASE_URL": "postgres://u:pw@db/x", "LEVEL": "1e3"}
    Path("mcp.json").write_text(json.dumps({"mcpServers": {"db": {"command": "sh", "env": env}}}))
    [backend] = toolway("import", "mcp.json")
    assert {name: secret.value for name, secret in backend.env.items()} == env
    assert "abc" not in Path("toolway.yaml").read_text()
    assert "pw@" not in Path("toolway.yaml").read_text()
    folder = secrets_folder(Path(".toolway"))
    assert folder.is_relative_to(state_home())
    assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o600}
    capsys.readouterr()
    assert len(toolway("import", "mcp.json", "--json")) == 1
    assert json.loads(capsys.readouterr().out) == {"added": []}


def imported(path, tree):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(tree if isinstance(tree, str) else json.dumps(tree))
    return {backend.name: backend for backend in toolway("import", path)}


def values(secrets):
    return {name: secret.value for name, secret in secrets.items()}


@pytest.mark.parametrize(
    ("path", "words", "wanted"),
    [
        (".mcp.json", ["Auth:${OWN}", "${PASSED}", "${SET}", "$SET"], ["Auth:${OWN}", "yes", "yes", "$SET"]),
        (".mcp.json", ["-c", "SET=/a; cd ${SET} ${SET%/*} ${1} ${UNSET}"], None),
        (".mcp.json", ["SET=${SET}", "${UNSET:-no}"], ["SET=yes", "no"]),
        (".cursor/mcp.json", ["${env:SET}", "${UNSET}"], ["yes", "${UNSET}"]),
        ("claude_desktop_config.json", ["${SET}", "${UNSET}"], None),
        (".gemini/settings.json", ["$SET/${SET}", "$OWN", "$UNSET"], ["yes/yes", "$OWN", "$UNSET"]),
    ],
)
def test_a_commands_placeholders_are_read_as_their_own_client_reads_them(monkeypatch, path, words, wanted):
    monkeypatch.setenv("SET", "yes")
    monkeypatch.setenv("PASSED", "yes")
    server = {"command": "sh", "args": words, "env": {"OWN": "mine", "PASSED": "${PASSED}"}}
    assert imported(path, {"mcpServers": {"a": server}})["a"].command == ["sh", *(wanted or words)]


def test_an_env_file_gives_its_values_exactly():
    lines = [r'PEM="one\ntwo\n"', "UNSET= # fill me in", "export app.port=80", "PASS='a${b}c'", "HASH=$ABC"]
    Path(".env").write_text("\r\n".join(lines), "utf-8-sig")
    found = imported("mcp.json", {"servers": {"a": {"command": "sh", "envFile": "${workspaceFolder}/.env"}}})
    wanted = {"PEM": "one\ntwo\n", "UNSET": "", "app.port": "80", "PASS": "a${b}c", "HASH": "$ABC"}
    assert values(found["a"].env) == wanted
    assert "a${b}c" not in Path("toolway.yaml").read_text()


def test_servers_that_a_client_has_turned_off_are_left_out():
    servers = {"mcpServers": {name: {"command": "sh"} for name in "abc"}}
    Path(".claude").mkdir()
    Path(".claude/settings.local.json").write_text('{"disabledMcpjsonServers": ["a", "b"]}')
    files = {
        ".mcp.json": servers,
        ".claude.json": servers | {"projects": {str(Path.cwd()): {"disabledMcpServers": ["a", "b"]}}},
        "settings.json": servers | {"mcp": {"allowed": ["b", "c"], "excluded": ["b"]}},
    }
    for name, tree in files.items():
        assert [each["name"] for each in ClientFile(Path(name), json.dumps(tree).encode()).backends()] == [
            "c"
        ]


def test_gemini_clis_variables_filters_and_timeout_are_carried_over(monkeypatch):
    monkeypatch.setenv("TOKEN", "t")
    server = {"httpUrl": "https://a.test/mcp", "headers": {"X-Key": "Key $TOKEN"}, "timeout": 1500}
    found = imported("copy.json", {"mcpServers": {"a": server | {"excludeTools": ["drop"]}}})["a"]
    assert (values(found.headers), found.exclude.names) == ({"X-Key": "Key t"}, ["drop"])
    assert found.timeout.ToMilliseconds() == 1500


CODEX = """
model = "any"
[mcp_servers.local]
command = "sh"
args = ["${TOKEN}"]
env_vars = ["TOKEN", { name = "UNSET" }]
env = { RAW = "${TOKEN}" }
enabled_tools = ["read"]
tool_timeout_sec = 90
[mcp_servers.hosted]
url = "https://a.test/mcp"
bearer_token_env_var = "TOKEN"
http_headers = { X-Region = "eu" }
env_http_headers = { X-Key = "TOKEN" }
[mcp_servers.off]
command = "sh"
enabled = false
"""


def test_codexs_file_is_read(monkeypatch):
    monkeypatch.setenv("TOKEN", "t")
    local, hosted = imported(".codex/config.toml", CODEX).values()
    assert (local.command, local.include.names, local.timeout.seconds) == (["sh", "${TOKEN}"], ["read"], 90)
    assert values(local.env) == {"TOKEN": "t", "UNSET": "", "RAW": "${TOKEN}"}
    assert (hosted.credential.bearer.value, values(hosted.headers)) == ("t", {"X-Region": "eu", "X-Key": "t"})


def test_flags_after_a_program_belong_to_the_program():
    [backend] = toolway("add", "--env", "A=b", sys.executable, "-m", "weather", "--name", "x")
    assert (backend.name, backend.env["A"].value) == ("weather", "b")
    assert backend.command == [sys.executable, "-m", "weather", "--name", "x"]


def test_a_document_is_added_with_its_replica_and_a_taken_name_is_refused():
    Path("openapi.json").write_text(DOCUMENT)
    [backend] = toolway("add", "openapi.json", "--server", "http://127.0.0.1:1")
    assert (backend.name, backend.openapi, backend.urls) == (
        "billing",
        "openapi.json",
        ["http://127.0.0.1:1"],
    )
    with pytest.raises(UserError, match="'billing' already"):
        toolway("add", "openapi.json")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("# mine", "# mine\nbackends:\n  - {name: new}\n"),
        ("backends: # none\npolicies: []\n", "backends: # none\n  - {name: new}\npolicies: []\n"),
        ("backends: []\n", "backends:\n  - {name: new}\n"),
        ("backends: [{name: a}]\n", 'backends: [{name: a}, {"name": "new"}]\n'),
        (
            "backends:\r\n- name: a  # old\r\n\r\n# who\r\npolicies: []\r\n",
            "backends:\r\n- name: a  # old\r\n- {name: new}\r\n\r\n# who\r\npolicies: []\r\n",
        ),
        (
            "backends:\n  - description: |\n      text\npolicies: []\n",
            "backends:\n  - description: |\n      text\n  - {name: new}\npolicies: []\n",
        ),
    ],
)
def test_adding_to_a_file_leaves_its_text_alone(before, after):
    Path("t.yaml").write_bytes(before.encode())
    append(Path("t.yaml"), [{"name": "new"}])
    assert Path("t.yaml").read_bytes() == after.encode()


def test_a_file_that_cannot_be_edited_safely_is_left_untouched():
    Path("t.yaml").write_text("x-all: &all [{name: a}]\nbackends: *all\n")
    with pytest.raises(UserError, match="Cannot edit"):
        append(Path("t.yaml"), [{"name": "new"}])
    assert Path("t.yaml").read_text() == "x-all: &all [{name: a}]\nbackends: *all\n"


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("npx -y @modelcontextprotocol/server-filesystem@1.2 /srv", "filesystem"),
        ("npx -y @playwright/mcp@latest", "playwright"),
        ("uvx mcp-server-git", "git"),
        ("docker run -i --rm -e TOKEN ghcr.io/github/github-mcp-server:v1", "github"),
        ("node weather/dist/index.js", "weather"),
        ("python3.12 notes.py", "notes"),
    ],
)
def test_a_command_is_named_after_what_it_serves(words, name):
    assert names.of_command(words.split()) == name


@given(st.lists(st.text(), max_size=4))
def test_any_titles_give_valid_and_distinct_names(titles):
    taken = []
    for title in titles * 2:
        taken.append(names.valid(title, taken))
    assert len(set(taken)) == len(taken)
    assert all(name[0].isalpha() and len(name) <= 32 and name == names.valid(name) for name in taken)


@contextlib.contextmanager
def site(pages):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, kind, body = pages.get(
                (self.path, self.headers["Authorization"]), pages.get(self.path, (404, "", ""))
            )
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Location", "/login")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("pages", "path", "key", "found"),
    [
        ({"/spec": (200, "text/plain", DOCUMENT)}, "/spec", "openapi", "/spec"),
        (
            {"/docs": (200, "text/html", "<p>: [</p>"), "/openapi.json": (200, "", DOCUMENT)},
            "/docs",
            "openapi",
            "/openapi.json",
        ),
        ({"/swagger.v1.json": (200, "", DOCUMENT)}, "/api/v1", "openapi", "/swagger.v1.json"),
        ({"/api/schema/": (200, "", DOCUMENT)}, "", "openapi", "/api/schema/"),
        ({"/api/schema/": (200, "", DOCUMENT)}, "/api/schema/swagger-ui/", "openapi", "/api/schema/"),
        ({"/events": (200, "text/event-stream", "")}, "/events", "urls", "/events"),
        ({"/rpc": (406, "", '{"jsonrpc": "2.0"}')}, "/rpc", "urls", "/rpc"),
        ({"/mcp": (405, "", "")}, "", "urls", "/mcp"),
    ],
)
def test_a_url_is_told_apart_by_what_it_answers(pages, path, key, found):
    with site(pages) as url:
        entry = detect([url + path], None)
    assert entry.keys() == {"name", key}
    assert entry[key] in (url + found, [url + found])


@pytest.mark.parametrize(
    "refusal", [(401, "", ""), (302, "", ""), (404, "", ""), (200, "text/html", "Sign in")]
)
@pytest.mark.parametrize(
    ("flags", "sent"),
    [
        (["--bearer-env", "KEY"], "Bearer hunter2"),
        (["--bearer-env", "KEY", "--kind", "openapi"], "Bearer hunter2"),
        (["--api-key-env", "KEY"], "Token hunter2"),
        (["--header", "Authorization: token hunter2"], "token hunter2"),
    ],
)
def test_a_protected_document_is_fetched_with_the_credential(monkeypatch, refusal, flags, sent):
    monkeypatch.setenv("KEY", "hunter2")
    pages = {
        "/spec.yaml": refusal,
        "/login": (200, "text/html", "<p>"),
        ("/spec.yaml", sent): (200, "", DOCUMENT),
    }
    with site(pages) as url:
        with pytest.raises(UserError, match="--bearer-env"):
            toolway("add", f"{url}/spec.yaml")
        [backend] = toolway("add", f"{url}/spec.yaml", *flags)
    credential = backend.openapi_credential
    assert (credential.header.value.value or f"Bearer {credential.bearer.value}") == sent
    assert backend.credential == credential or backend.headers
    assert "hunter2" not in Path("toolway.yaml").read_text()


@pytest.mark.parametrize(("paths", "needs_key"), [("{/a: {}}", False), ("{/a: {}, /private: {}}", True)])
def test_a_document_that_shows_more_to_its_user_is_fetched_with_the_credential(monkeypatch, paths, needs_key):
    monkeypatch.setenv("KEY", "hunter2")
    pages = {
        "/spec.yaml": (200, "", "openapi: 3.0.3\npaths: {/a: {}}"),
        ("/spec.yaml", "Token hunter2"): (200, "", f"openapi: 3.0.3\npaths: {paths}"),
    }
    with site(pages) as url:
        [backend] = toolway("add", f"{url}/spec.yaml", "--api-key-env", "KEY")
    assert backend.HasField("openapi_credential") == needs_key


def test_looking_for_a_document_takes_the_credential_to_no_other_origin():
    with recorder() as typed, recorder() as other:
        typed.replies["/spec.json"] = 302, {"Location": f"{other.url}/login"}, b""
        with pytest.raises(UserError, match="not with an OpenAPI document"):
            toolway("add", f"{typed.url}/spec.json", "--header", "X-Key=hunter2")
    assert [each.headers["X-Key"] for each in (*typed.seen, *other.seen)] == [None, "hunter2", None, None]


@pytest.mark.parametrize("typed", ["localhost:8000", "127.0.0.1:8000/openapi.json"])
def test_a_url_without_its_scheme_is_shown_with_one(typed):
    with pytest.raises(UserError, match=f"as in http://{typed}"):
        detect([typed], None)


def test_an_ordinary_web_page_is_refused():
    with site({"/": (200, "text/html", "<p>Hello</p>")}) as url, pytest.raises(UserError, match="neither"):
        detect([url], None)
