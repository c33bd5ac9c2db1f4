"""The manual's examples work. Servers on loopback stand in for every host that they name."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from controlplane.state import validation
from tests.support import manual
from tests.support.gateway import PATIENCE, TOKENS, TOOLWAY, Gateway, environment
from tests.support.manual import PAGES
from tests.support.needs import program
from tests.support.openapi import recorder
from tests.support.servers.scripted import Scripted
from toolway import documents
from toolway.errors import UserError
from toolway.secrets.secret_files import secret_file
from toolway_cli.config.file import ConfigFile
from toolway_cli.demo import HERE, shop
from toolway_cli.main import command

CLI = command()
# What a page takes to be mounted already, and what following it must print.
SCENES = {
    "README.md": (("shop",), ["(after shop__listOrders)", '"status": "refunded"']),
    "docs/access/policies.md": (("billing",), ["Nothing to change", "small-refunds"]),
    "docs/reference/admin-api.md": ((), ['"name": "docs__read_page"', '"score"', '"name": "team-a"']),
    "docs/access/approvals.md": (("billing",), ["No call waits for you."]),
    "docs/reference/cli.md": (
        ("shop",),
        ["backends/github, backends/linear", "files serves 4 tools", "ord_1002"],
    ),
    "docs/operations/cluster.md": ((), ["Nothing to change"]),
    "docs/operations/console.md": (("shop",), ["shop__refundOrder"]),
    "docs/backends/credentials.md": (("helpdesk",), ["identity:helpdesk"]),
    "docs/search/eval.md": (("billing",), ["lexical"]),
    "docs/large-results.md": (("shop",), ['{"customers":["cus_']),
    "docs/backends/openapi.md": ((), []),
    "docs/search/ranking.md": (("shop",), ['"name": "shop__refundOrder"', "shop__refundOrder 0."]),
    "docs/operations/storage.md": (("shop",), ["Restored"]),
}
ANY_SCENE = (("shop", "pets", "billing"), [])
# These are only parsed: services, which other tests start, and what needs a chat model or a cluster.
RUN = re.compile(r"admin|grpcurl |curl |mkdir -p -m 700 ~|toolway (?!up|demo|control|worker |retrieval)")
NOT_RUN = re.compile(r"toolway (login|sign-ins)|(approve|deny) ID|--chat-url|--tls-ca|~/toolway.yaml")
# Examples of a refusal. grpcurl exits with 64 plus the gRPC code.
EXITS = {"toolway explain billing__refund amount=250": 4, "admin AcceptChange": 64 + 9}


def operation(name, *parameters, body=None):
    found = {"operationId": name, "tags": ["pet"], "parameters": parameters, "responses": {}}
    content = {"application/json": {"schema": {"type": "object", "properties": body}}}
    return found | ({"requestBody": {"content": content}} if body else {})


def query(name, kind):
    return {"name": name, "in": "query", "schema": {"type": kind}}


def api(title, url, paths):
    schemes = {"key": {"type": "apiKey", "in": "header", "name": "X-Key"}}
    head = {"openapi": "3.1.0", "info": {"title": title}, "servers": [{"url": url}], "paths": paths}
    return json.dumps(head | {"components": {"securitySchemes": schemes}, "security": [{"key": []}]})


PETS = {
    "/pets": {
        "get": operation("findPetsByStatus", query("status", "string")),
        "post": operation("addPet", body={"id": {"type": "integer"}, "category": {"type": "object"}}),
    },
    "/admin/reset": {"post": operation("reset")},
}
BILLING = {
    "/refunds": {"post": operation("refund", query("amount", "integer"))},
    "/invoices": {"post": operation("createInvoice")},
    "/messages": {"post": operation("send_message")},
}


def furnish(folder, text, rest="http://127.0.0.1:1"):
    """Write the files that examples name, and give the variables that they name."""
    support = [sys.executable, str(HERE / "support.py")]
    server = {"command": support[0], "args": support[1:]}
    files = {
        "petstore.yaml": api("Petstore", rest, PETS),
        "tracker.yaml": api("Tracker", rest, PETS),
        "billing.json": api("Billing", rest, BILLING),
        ".cursor/mcp.json": json.dumps({"mcpServers": {"github": server, "linear": server}}),
        "queries.jsonl": "".join(block for kind, block in manual.blocks(text) if '"relevant"' in block),
        "bin/npx": f"#!/bin/sh\nexec {shlex.join(support)}\n",
        "bin/toolway": f'#!/bin/sh\nexec {shlex.join(TOOLWAY)} "$@"\n',
    }
    for place, name in re.findall(r"(?:~/([\w./]+/))?\b([\w-]+\.(?:key|crt|pem|txt))\b", text):
        files[place + name] = f"the-text-of-the-file-{name}"
    files |= manual.saved_files(text)
    if "signing.pem" in text:
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        pem = files["signing.pem"] = ec.generate_private_key(ec.SECP256R1()).private_bytes(*form).decode()
        account = {"client_email": "bot@example.com", "private_key_id": "1", "token_uri": rest}
        files["service-account.json"] = json.dumps(account | {"private_key": pem})
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
        (folder / name).chmod(0o700 if name.startswith("bin/") else 0o600)
    variables = re.findall(r"(?:\{env: |-env )([A-Z_]+)", text)
    return {name: rest if name.endswith("WEBHOOK") else f"the-value-of-{name}-variable" for name in variables}


def configs(text):
    """An indented example goes on with the last backend of the example before it."""
    found = []
    for kind, block in manual.blocks(text):
        if kind == "yaml":
            found.append(found[-1] + block if block.startswith(" ") else block)
    return found


def check_config(text):
    Path("toolway.yaml").write_text(text)
    for kind, resources in ConfigFile(Path("toolway.yaml")).load().ListFields():
        for resource in resources:
            validation.check_name(kind.name, resource.name)
            validation.check(resource)


def find_command(words):
    found, words = CLI, list(words)
    while hasattr(found, "commands") and words and not words[0].startswith("-"):
        assert words[0] in found.commands, f"there is no command {words[0]}"
        found = found.commands[words.pop(0)]
    return found, words


def check_command(words):
    found, rest = find_command(words)
    try:
        found.make_context("toolway", rest)
    except Exception as error:
        raise AssertionError(f"toolway {shlex.join(words)}: {error!r}") from None


def flags_of(found):
    context = found.context_class(found, help_option_names=["--help"])
    return {name for each in found.get_params(context) for name in each.opts}


def every_flag(group=CLI):
    return flags_of(group).union(*map(every_flag, getattr(group, "commands", {}).values()))


def check_mention(span):
    """Running text may leave out arguments, but names no command or flag that is not there."""
    if span.startswith("toolway ") and "COMMAND" not in span:
        found, rest = find_command(span.split()[1:])
        unknown = {word for word in rest if word.startswith("--")} - flags_of(found)
        assert not unknown, f"{span}: no such flag"
    elif span.startswith("--"):
        of_other_programs = {"--all-extras", "--auto-compaction-retention", "--upgrade"}
        assert re.split("[ =]", span)[0] in every_flag() | of_other_programs, f"{span}: no such flag"


def check_page(text):
    for config in configs(text):
        check_config(config)
    for kind, block in manual.blocks(text):
        has_command = re.search("^toolway (?!is )", block, re.MULTILINE)
        assert kind == "sh" or not has_command, f"mark this as sh: {block}"
        if kind == "sh":
            for statement in manual.statements(block):
                for words in manual.commands(statement):
                    check_command(words)
        elif kind == "json":
            for value in json.loads("[" + block.replace("}\n{", "},{") + "]"):
                for server in value.get("mcpServers", {}).values():
                    if server.get("command") == "toolway":
                        check_command(server["args"])
    for span in manual.spans(text):
        check_mention(span)


@pytest.fixture
def check(tmp_path, monkeypatch):
    def with_its_files(text):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HOME", str(tmp_path))
        for name, value in furnish(tmp_path, text).items():
            monkeypatch.setenv(name, value)
        check_page(text)

    return with_its_files


class Reader:
    """Follows a page from top to bottom, adding each config example to the file of one gateway."""

    def __init__(self, stack, text, mounted):
        self.rest = stack.enter_context(recorder())
        self.mcp = stack.enter_context(Scripted(tools=["read_page", "search"]))
        self.gateway = gateway = Gateway({})
        stack.callback(gateway.__exit__, None, None, None)
        # As for a new user, they are made in the data folder.
        for name in TOKENS:
            del gateway.env[name]
        gateway.env |= furnish(gateway.folder, text, self.rest.url) | {
            "HOME": str(gateway.folder),
            "PATH": f"{gateway.folder}/bin:{os.environ['PATH']}",
            "TOOLWAY_TOKENIZER": "none",
        }
        as_json = {"Content-Type": "application/json"}
        self.rest.replies["/openapi.json"] = 200, as_json, (gateway.folder / "billing.json").read_bytes()
        self.rest.replies["/v3/pets"] = 200, as_json, b'[{"name": "Rex"}]'
        shop_url = stack.enter_context(shop.serve("token"))
        known = {
            "shop": {"openapi": str(HERE / "shop.yaml"), "urls": shop_url, "credential": {"bearer": "token"}},
            "pets": {"openapi": "petstore.yaml"},
            "billing": {"openapi": "billing.json"},
        }
        self.config = {"backends": {name: known[name] for name in mounted if name in known}}
        if "helpdesk" in mounted:
            self.config["identities"] = {"helpdesk": {"api_key": "the-key-of-the-helpdesk"}}
        self.served = None
        self.functions = self.printed = ""

    def local(self, text):
        text = text.replace("other-host:8401", "127.0.0.1:8401 --replace")
        text = re.sub(r"(?<=127\.0\.0\.1:)840(\d)", lambda at: str(self.gateway.port + int(at[1])), text)
        text = re.sub(r"https?://([\w.:-]+)/mcp", lambda at: f"{self.mcp.url}?for={at[1]}", text)
        text = re.sub(r"https://[\w.-]+\.example\.com", self.rest.url, text)
        ports = (self.rest.url.rpartition(":")[2], self.mcp.server_port, self.gateway.port + 3)
        assert set(re.findall(r"://([\w.:-]+)", text)) <= {f"127.0.0.1:{port}" for port in ports}, text
        return text

    def add(self, example):
        for kind, entries in documents.parse(self.local(example).encode(), "example").items():
            for entry in entries:
                self.config.setdefault(kind, {}).setdefault(entry.pop("name"), {}).update(entry)

    def serve(self):
        wanted = json.dumps(self.config)
        if self.served is None:
            self.gateway.write(wanted)
            self.gateway.start()
        elif wanted != self.served:
            self.gateway.apply(wanted)
        self.served = wanted

    def run(self, *words, code=0):
        self.serve()
        folder = self.gateway.folder
        key = self.gateway.key if secret_file(self.gateway.data, "default.key").exists() else None
        env = environment(folder, self.gateway.env | {"KEY": key or "", "NO_PROXY": "127.0.0.1"})
        done = subprocess.run(
            words, cwd=folder, env=env, input="", capture_output=True, text=True, timeout=PATIENCE
        )
        assert done.returncode == code, f"{words[-1]}\n{done.stdout}{done.stderr}"
        self.printed += done.stdout + done.stderr

    def type_in(self, statement):
        for name in re.findall(r"\b(grpcurl|curl|jq) ", statement):
            program(name)
        if "() {" in statement:
            self.functions += self.local(statement) + "\n"
        else:
            code = next((code for start, code in EXITS.items() if statement.startswith(start)), 0)
            self.run("bash", "-ec", self.functions + self.local(statement), code=code)


def to_run(script):
    return [each for each in manual.statements(script) if RUN.match(each) and not NOT_RUN.search(each)]


def follow(text, mounted):
    """What the page's commands print."""
    with contextlib.ExitStack() as stack:
        reader = Reader(stack, text, mounted)
        examples = iter(configs(text))
        for kind, block in manual.blocks(text):
            if kind == "yaml":
                reader.add(next(examples))
            elif kind == "python":
                reader.run(sys.executable, "-c", reader.local(block))
            elif kind == "sh":
                for statement in to_run(block):
                    reader.type_in(statement)
        reader.serve()
        return reader.printed


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    assert manual.broken_links(PAGES[page]) == []


def test_every_page_is_one_or_two_links_from_the_readme():
    def linked(page):
        paths = re.findall(r"\]\(([\w./-]+\.md)", PAGES[page].read_text())
        return {os.path.normpath(Path(page).parent / path) for path in paths} & PAGES.keys()

    near = linked("README.md")
    assert PAGES.keys() - near.union(*map(linked, near)) <= {"README.md"}


@pytest.mark.parametrize("page", PAGES)
def test_configs_are_valid_and_commands_parse(check, page):
    check(PAGES[page].read_text())


def has_commands(page):
    return any(to_run(block) for kind, block in manual.blocks(PAGES[page].read_text()) if kind == "sh")


# test_tutorial.py follows the tutorial, which starts a gateway of its own.
FOLLOWED = [page for page in PAGES if page != "docs/tutorial.md" and (page in SCENES or has_commands(page))]


@pytest.mark.parametrize("page", FOLLOWED)
def test_a_page_can_be_followed_on_a_real_gateway(page):
    mounted, expected = SCENES.get(page, ANY_SCENE)
    printed = follow(PAGES[page].read_text(), mounted)
    assert [words for words in expected if words not in printed] == [], printed


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("```yaml\nbackends: [{name: a, url: http://a}]\n```", "unknown key 'url'"),
        ("```yaml\npolicies: [{name: a, subjects: [ann], allow: ['*']}]\n```", "not a subject"),
        ("```sh\nA=b toolway up --port 1\n```", "--port"),
        ("```sh\ntrue && toolway apply  # no file\n```", "MissingParameter"),
        ("```sh\nadmin Get '{\n```", "not valid shell"),
        ("```\ntoolway up\n```", "mark this as sh"),
        ("Run `toolway rules lsit`.", "no command lsit"),
        ("Run `toolway status --prune`.", "no such flag"),
        ("Give `--tls-authority FILE`.", "no such flag"),
    ],
)
def test_a_wrong_example_is_caught(check, text, cause):
    with pytest.raises((AssertionError, UserError), match=cause):
        check(text)


def test_a_command_that_parses_but_fails_is_caught():
    with pytest.raises(AssertionError, match="Unknown tool"):
        follow("```sh\ntoolway call pets__findPets\n```", ["pets"])


def test_an_example_cannot_reach_a_host_that_has_no_stand_in():
    with pytest.raises(AssertionError, match=r"host\.invalid"):
        follow("```sh\ntoolway add https://host.invalid\n```", [])


def test_a_broken_link_is_caught(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# One: `two`\n[a](#one-two) [b](#three) [c](gone.md) [d](page.md#one-two)")
    assert manual.broken_links(page) == ["#three", "gone.md"]
