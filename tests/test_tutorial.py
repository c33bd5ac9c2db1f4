"""The tutorial and examples/ work word for word, and print what they show. Only their ports are changed."""

import contextlib
import json
import shlex
import shutil
import subprocess
import sys

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support import manual
from tests.support.gateway import (
    PATIENCE,
    TOOLWAY,
    Process,
    environment,
    free_port,
    is_listening,
    wait_until,
)
from tests.support.needs import ROOT
from tests.support.openapi import recorder
from toolway_cli.demo import HERE

EXAMPLES = ROOT / "examples"


class Terminals(contextlib.ExitStack):
    """A reader's terminals in one folder. A command that serves keeps running in a terminal of its own."""

    def __init__(self, home, folder):
        super().__init__()
        self.folder, self.gateway_port, self.api_port = folder, free_port(), free_port()
        self.printed = ""
        folder.mkdir(exist_ok=True)
        (home / "bin").mkdir()
        # The demo's MCP server stands in for the one that npx would download.
        programs = {"toolway": TOOLWAY, "npx": [sys.executable, str(HERE / "support.py")]}
        for name, words in programs.items():
            (home / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
            (home / "bin" / name).chmod(0o700)
        self.env = {
            "HOME": str(home),
            "XDG_STATE_HOME": str(home / "state"),
            "PATH": f"{home}/bin:{environment(home)['PATH']}",
            "TOOLWAY_LISTEN": f"127.0.0.1:{self.gateway_port}",
            "NO_PROXY": "127.0.0.1",
        }

    def local(self, text):
        return text.replace("8400", str(self.gateway_port)).replace("8000", str(self.api_port))

    def serve(self, statement):
        return self.enter_context(Process(["bash", "-c", statement], self.folder, self.env))

    def type_in(self, statement):
        """A statement whose comment starts with "fails" must fail."""
        if "http.server" in statement:
            self.serve(statement).expect(lambda: is_listening(self.api_port))
        elif statement == "toolway up":
            gateway = self.serve(statement)
            gateway.expect(lambda: "mcpServers" in gateway.output())
            self.printed += gateway.output()
        else:
            # The assignments of earlier statements hold in later ones.
            script = f"set -a -o pipefail; . ~/variables 2>/dev/null\n{statement}\nended=$?\n"
            done = subprocess.run(
                ["bash", "-c", script + "export -p | grep -v PWD > ~/variables; exit $ended"],
                cwd=self.folder,
                env=environment(self.folder, self.env),
                input="",
                capture_output=True,
                text=True,
                timeout=PATIENCE,
            )
            self.printed += done.stdout + done.stderr
            assert done.returncode == int("# fails" in statement), f"{statement}\n{self.printed}"
        return self.printed

    def follow(self, page):
        text = self.local(page.read_text())
        names = {content: name for name, content in manual.saved_files(text).items()}
        self.printed = ""
        for kind, block in manual.blocks(text):
            if block in names:
                (self.folder / names[block]).write_text(block)
            elif kind == "sh":
                for statement in manual.statements(block):
                    self.type_in(statement)
            elif kind == "text":
                for line in block.splitlines():
                    assert " ".join(line.split()) in " ".join(self.printed.split()), self.printed
                self.printed = ""


def add_own_api(reader, page, api):
    """Do the tutorial's last step, in which the reader edits the config by hand."""
    paths = {"/invoices": {"get": {"operationId": "listInvoices", "responses": {}}}}
    document = {"openapi": "3.1.0", "info": {"title": "Billing"}, "servers": [{"url": "/"}], "paths": paths}
    api.replies["/openapi.json"] = 200, {}, json.dumps(document).encode()
    api.replies["/invoices"] = 200, {}, b"[]"
    *_, backends = (block for kind, block in manual.blocks(page.read_text()) if kind == "yaml")
    backends = backends.replace("https://billing.example.com", api.url)
    reader.type_in("echo the-token-of-billing > ~/.config/toolway/billing.key")
    file = reader.folder / "toolway.yaml"
    file.write_text(file.read_text().replace("backends:\n", backends).replace("__*", "__*, billing__*"))
    reader.type_in("toolway apply toolway.yaml --wait")


@pytest.mark.anyio
async def test_the_tutorial_ends_with_an_agent_that_uses_the_api(tmp_path):
    page = manual.PAGES["docs/tutorial.md"]
    with Terminals(tmp_path, tmp_path / "tutorial") as reader:
        reader.follow(page)
        [config] = [block for _, block in manual.blocks(page.read_text()) if "mcpServers" in block]
        key = (tmp_path / ".config/toolway/assistant.key").read_text().strip()
        server = json.loads(reader.local(config).replace("YOUR_KEY", key))["mcpServers"]["toolway"]
        async with (
            httpx2.AsyncClient(headers=server["headers"], timeout=PATIENCE) as http,
            Client(streamable_http_client(server["url"], http_client=http)) as agent,
        ):
            names = {tool.name for tool in (await agent.list_tools()).tools}
            assert names == {"notes__listNotes", "notes__readNote"}
            [note] = (await agent.call_tool("notes__listNotes", {})).structured_content["notes"]
            answer = await agent.call_tool("notes__readNote", {"noteId": note["id"]})
            assert "Lobby" in answer.content[0].text

            own = reader.enter_context(recorder())
            add_own_api(reader, page, own)
            assert not (await agent.call_tool("billing__listInvoices", {})).is_error
            assert own.seen[-1].headers["Authorization"] == "Bearer the-token-of-billing"
        reader.printed = ""
        wait_until(lambda: "notes__readNote" in reader.type_in("toolway calls --subject assistant"))


def test_every_example_runs(tmp_path):
    """One gateway serves each in turn. Those without a policy go first, while the default key works."""
    folders = [config.parent for config in EXAMPLES.glob("*/toolway.yaml")]
    folders.sort(key=lambda folder: ("policies:" in (folder / "toolway.yaml").read_text(), folder))
    assert {folder.name for folder in folders} >= {"rest-api", "policies"}
    copy = shutil.copytree(EXAMPLES, tmp_path / "examples", ignore=shutil.ignore_patterns(".toolway"))
    with Terminals(tmp_path, copy) as reader:
        reader.env["CORP_SECRET"] = "the-secret-of-the-client"
        reader.follow(EXAMPLES / "README.md")
        reader.folder = copy / "rest-api"
        reader.type_in("toolway up")
        for folder in folders:
            config = reader.local((folder / "toolway.yaml").read_text())
            (reader.folder / "toolway.yaml").write_text(config)
            # An example that needs the reader's own identity provider only validates itself.
            if "issuers:" not in config:
                reader.type_in("toolway apply toolway.yaml --prune --wait")
            reader.follow(folder / "README.md")


@pytest.mark.parametrize("page", sorted(EXAMPLES.rglob("README.md")), ids=lambda page: page.parent.name)
def test_the_links_of_an_example_resolve(page):
    assert manual.broken_links(page) == []
