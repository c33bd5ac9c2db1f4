import subprocess
import sys

import pytest

from controlplane.admin.health import judge
from tests.support.gateway import free_port, toolway
from tests.support.needs import ROOT
from toolway import numbers
from toolway.cluster.problems import problems
from toolway.errors import UserError
from toolway.v1.status_pb2 import Status
from toolway_cli import output
from toolway_cli.client import call_arguments
from toolway_cli.commands import manage
from toolway_cli.main import command
from toolway_cli.views import listing

SCHEMA = {
    "properties": {
        "id": {"type": "string"},
        "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "page.size": {"type": "integer"},
        "body": {"properties": {"zip": {"type": "string"}, "paid": {"type": "boolean"}}},
    }
}


def commands(group, path=()):
    for name, member in getattr(group, "commands", {}).items():
        yield (*path, name), member
        yield from commands(member, (*path, name))


def test_help_loads_no_heavy_library():
    script = (
        "import sys, toolway_cli.main as m; m.command()(['-h'], standalone_mode=False);print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "Usage:" in loaded
    assert not {"grpc", "google.protobuf", "httpx", "rich", "numpy", "asyncio", "yaml", "msgspec"} & set(
        loaded
    )


def test_every_flag_has_a_variable_and_every_command_is_in_the_manual():
    manual = (ROOT / "docs/reference/cli.md").read_text("utf-8")
    for path, member in commands(command()):
        assert f"`{path[0]}" in manual
        for parameter in member.params:
            if parameter.opts[0].startswith("--"):
                assert parameter.envvar.startswith("TOOLWAY_"), (path, parameter.opts)


@pytest.mark.parametrize(("typed", "offered"), [("sta", "status"), ("get pol", "policies")])
def test_the_shell_completes_commands_and_kinds(tmp_path, typed, offered):
    env = {"COMP_WORDS": f"toolway {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert toolway(cwd=tmp_path, env=env | {"_TOOLWAY_COMPLETE": "complete_bash"}).stdout.split() == [offered]


def test_help_names_every_kind_of_resource():
    assert sorted(map(listing.kind_of, manage.KINDS)) == sorted(listing.KINDS)


@pytest.mark.parametrize(("words", "variable"), [(["status"], "CONTROL"), (["search", "x"], "URL")])
def test_a_gateway_that_is_not_there_exits_with_3(tmp_path, words, variable):
    address = f"127.0.0.1:{free_port()}"
    env = {f"TOOLWAY_{variable}": address if variable == "CONTROL" else f"http://{address}/mcp"}
    done = toolway(*words, cwd=tmp_path, env=env | {"TOOLWAY_ADMIN_TOKEN": "t"})
    assert (done.returncode, done.stderr.count("\n")) == (3, 1)
    assert address in done.stderr


def test_arguments_take_the_types_of_the_schema():
    words = [
        "id=007",
        "count=3",
        "tags=1",
        "tags=b",
        "page.size=5",
        "body.zip=123",
        "body.paid=true",
        'x:={"a": [1]}',
    ]
    assert call_arguments.parse(words, lambda: SCHEMA) == {
        "id": "007",
        "count": 3,
        "tags": ["1", "b"],
        "page.size": 5,
        "body": {"zip": "123", "paid": True},
        "x": {"a": [1]},
    }


@pytest.mark.parametrize("words", [["id"], ["{broken"], ["x:=NaN"], ["id=1", "id=2"], ["id=1", "id.x=2"]])
def test_unclear_arguments_are_refused(words):
    with pytest.raises(UserError):
        call_arguments.parse(words, lambda: SCHEMA)


def test_a_backends_escape_sequences_do_not_reach_the_terminal(capsys):
    output.table(("tool", "description"), [("a", "\x1b[2Jclean\nslate")])
    assert capsys.readouterr().out == "TOOL  DESCRIPTION\na     \ufffd[2Jclean slate\n"


def test_status_names_each_problem_with_what_to_do():
    replicas = {
        "name": "pets",
        "replicas": 2,
        "healthy_replicas": 1,
        "last_error": "Connection refused",
        "error_kind": "ERROR_KIND_CONNECT",
    }
    state = Status(
        backends=[
            {"name": "pets", "pending_change": "7"},
            {"name": "docs", "error": "It answered 401", "error_kind": "ERROR_KIND_CREDENTIAL"},
            {"name": "files", "kind": "command", "error": "It is silent", "error_kind": "ERROR_KIND_TIMEOUT"},
        ],
        members=[{"member": {"role": "worker", "release": "0.2.0"}, "report": {"backends": [replicas]}}],
    )
    found = [(each.about, each.serious, each.advice.split()[:3]) for each in problems(judge(state))]
    assert found == [
        ("search", True, ["Start", "`toolway", "retrieval`,"]),
        ("backend pets", True, ["Check", "that", "it"]),
        ("backend pets", False, ["Read", "it", "with"]),
        ("backend docs", True, ["Check", "its", "`credential`,"]),
        ("backend files", True, ["Run", "its", "`command`"]),
    ]


def test_help_puts_commands_and_flags_in_groups(tmp_path):
    def sections(*words):
        parts = toolway(*words, "--help", cwd=tmp_path).stdout.split("\n\n")
        return dict(part.split(":\n", 1) for part in parts if ":\n" in part)

    commands, flags = sections(), sections("up")
    assert "demo" in commands["Run a gateway"] and "approvals" in commands["People and keys"]
    assert "--etcd-ca" in flags["Storage"] and "--etcd" not in flags["Options"]
    assert "FILE" in flags["Arguments"] and "--listen " in flags["Options"]


@pytest.mark.parametrize("words", [["n=0.10000000000000000001"], ['{"n": 0.10000000000000000001}']])
def test_a_typed_number_keeps_its_digits(words):
    assert numbers.encode(call_arguments.parse(words, dict)) == b'{"n":0.10000000000000000001}'
