import json
from types import SimpleNamespace

import pytest

from tests.support.gateway import OPEN_TO_ALL, Gateway
from tests.support.openapi import document
from tests.support.servers.odd import command, odd_servers

KEY = "ann-" + "k" * 32
HEX = {"name": "hex", "in": "query", "schema": {"type": "string"}}
ROWS = {"application/json": {"schema": {"type": "array", "items": {"type": "object"}}}}
API = {
    "/say": {"get": {"operationId": "say", "parameters": [HEX]}},
    "/things": {"get": {"operationId": "things", "responses": {"200": {"description": "", "content": ROWS}}}},
    "/export": {"get": {"operationId": "export"}},
}


@pytest.fixture(scope="session")
def odd(tmp_path_factory):
    """One gateway before all the odd servers. A call that waits out its timeout fails its client first."""
    folder = tmp_path_factory.mktemp("odd")
    (folder / "api.json").write_text(json.dumps(document(API)))
    with odd_servers() as url:
        habits = ("json", "stream", "sse", "picky", "partial", "catalog")
        backends = [
            *({"name": habit, "urls": [f"{url}/{habit}"]} for habit in habits),
            *({"name": habit, "command": command(habit)} for habit in ("stdio", "strict", "chatty")),
            {"name": "locked", "command": command(lock=folder / "lock"), "isolation": "shared"},
            {"name": "reviewed", "urls": [f"{url}/stream"], "changes": "review"},
            {"name": "narrow", "urls": [f"{url}/stream"], "exclude": {"names": ["e*"]}},
            {
                "name": "rest",
                "urls": [f"{url}/rest"],
                "openapi": str(folder / "api.json"),
                "output_schemas": True,
            },
        ]
        config = {
            "backends": [backend | {"timeout": "10m"} for backend in backends],
            "toolsets": [{"name": "pinned", "tools": ["rest__*", "catalog__*"], "pinned_for": ["anonymous"]}],
            "identities": [{"name": "ann", "api_key": {"env": "ANN"}}],
            "policies": [*OPEN_TO_ALL, {"name": "ann", "subjects": ["identity:ann"], "allow": ["*"]}],
        }
        with Gateway(config, {"ANN": KEY}) as gateway:
            yield SimpleNamespace(gateway=gateway, port=gateway.port, url=url, key=KEY, lock=folder / "lock")
            assert "Traceback" not in gateway.output(), gateway.output()
