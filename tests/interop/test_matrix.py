"""A real SDK client of each revision against a real SDK server of each revision, on each transport."""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest

from tests.support.gateway import OPEN_TO_ALL, TOOLWAY, Gateway, Process, free_port, is_listening
from tests.support.mcp_tools import REVISIONS, python_with_sdk

pytestmark = pytest.mark.timeout(600)

HERE = Path(__file__).parent
MODERN = REVISIONS[-1]
FIRST_WITH_ELICITATION = "2025-06-18"


def transports(revision):
    return ["http", "stdio"] if revision == MODERN else ["http", "sse", "stdio"]


SERVERS = {f"{kind}-{revision}": revision for revision in REVISIONS for kind in transports(revision)}


@contextlib.contextmanager
def gateway_to_every_server():
    with contextlib.ExitStack() as stack:
        backends, started = [], []
        for revision in REVISIONS:
            command, port = [python_with_sdk(revision), str(HERE / "sdk_server.py")], free_port()
            started.append((stack.enter_context(Process([*command, port, port + 1], HERE)), port))
            ways = {
                "http": {"urls": [f"http://127.0.0.1:{port}/mcp"]},
                "sse": {"urls": [f"http://127.0.0.1:{port + 1}/sse"]},
                "stdio": {"command": [*command, "stdio"]},
            }
            # The newest SDK serves both eras, and would be spoken to in each caller's.
            pin = {"revision": MODERN} if revision == MODERN else {}
            backends += [{"name": f"{kind}-{revision}"} | ways[kind] | pin for kind in transports(revision)]
        for server, port in started:
            server.expect(lambda port=port: is_listening(port) and is_listening(port + 1))
        yield stack.enter_context(Gateway({"backends": backends, "policies": OPEN_TO_ALL}))


def trials_for(client):
    """Each session starts its own stdio servers, so only a client's first transport tries those."""

    def questions(server):
        return ["sampling", "elicitation"][: 1 + (min(client, server) >= FIRST_WITH_ELICITATION)]

    return {
        transport: {
            name: questions(server)
            for name, server in SERVERS.items()
            if transport == "http" or not name.startswith("stdio")
        }
        for transport in transports(client)
    }


def test_every_client_works_with_every_server(subtests):
    # One test, so that parallel test processes do not each start all the servers.
    with gateway_to_every_server() as gateway:
        for client in REVISIONS:
            trials = trials_for(client)
            plan = json.dumps({"url": gateway.url, "command": [*TOOLWAY, "connect"], "trials": trials})
            command = [python_with_sdk(client), HERE / "sdk_client.py", plan]
            done = subprocess.run(command, capture_output=True, text=True, cwd=gateway.folder, timeout=300)
            assert done.returncode == 0, done.stderr
            report = json.loads(done.stdout)
            for transport, backends in trials.items():
                assert report[transport]["revision"] == client
                for name, kinds in backends.items():
                    with subtests.test(client=client, over=transport, server=name):
                        assert f"{name}__ask" in report[transport]["tools"]
                        # The 1 says that the tool ran once.
                        answers = dict.fromkeys(kinds, "answer 1")
                        assert report[transport][name] == {"echo": "héllo", "prompt": "Review this"} | answers
