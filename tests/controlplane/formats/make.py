"""Writes the store and backup of the current format: `python -m tests.controlplane.formats.make`.

Run it once, when the format rises. The files of a format that was released never change.
"""

import base64
import json
import shutil
import tempfile
from pathlib import Path

import anyio

from controlplane.state.version import FORMAT
from tests.support.control import TOKENS, Follower, control_plane, identity
from toolway.secrets.cluster_tokens import DATABASE

OPERATION = {
    "operationId": "pets.rename",
    "parameters": [
        {"name": "id", "in": "path", "required": True, "schema": {"type": "integer"}},
        {"name": "tags[]", "in": "query", "schema": {"type": "array", "items": {"type": "string"}}},
        {"name": "tenant", "in": "query", "schema": {"type": "string"}},
    ],
    "requestBody": {
        "content": {
            "application/json": {"schema": {"type": "object", "properties": {"name": {"type": "string"}}}}
        }
    },
    "responses": {},
}
DOCUMENT = {
    "openapi": "3.1.0",
    "info": {"title": "Pets", "version": "1"},
    "servers": [{"url": "http://pets.test/v1"}],
    "paths": {"/pets/{id}": {"put": OPERATION}},
}
PETS = {
    "openapi": "api.json",
    "files": {"api.json": base64.b64encode(json.dumps(DOCUMENT).encode()).decode()},
}
RESOURCES = {
    "backends": [
        PETS
        | {
            "name": "pets",
            "credential": {"bearer": {"value": "shared-token"}},
            "tools": {"pets.rename": {"fixed": {"tenant": "north"}}},
        },
        PETS | {"name": "own", "credential": {"user_secret": {}}},
        {"name": "docs", "urls": ["http://docs.test/mcp"], "changes": "review"},
    ],
    "identities": [identity("ann", groups=["staff"]), identity("bob", groups=["staff"], suspended=True)],
    "policies": [
        {"name": "staff", "subjects": ["group:staff"], "allow": ["*"]},
        {"name": "low-ids", "subjects": ["group:staff"], "deny": ["pets__*"], "when": "args.id > 100"},
    ],
    "issuers": [{"name": "sso", "url": "https://sso.test", "audiences": ["toolway"]}],
    "toolsets": [{"name": "all", "tools": ["*"]}],
    "limits": [{"name": "few", "subjects": ["group:staff"], "concurrency": 10}],
    "admins": [{"name": "team", "subjects": ["group:staff"], "role": "editor", "scope": ["pets"]}],
    "approvals": [{"name": "odd", "tools": ["pets__*"], "when": "args.id == 13", "by": ["group:staff"]}],
    "guards": [{"name": "mail", "inspect": ["arguments"], "find": ["email"], "action": "block"}],
    "rewrite_rules": [{"name": "dog", "pattern": "dog", "words": "pet"}],
    "prerequisites": [{"name": "first", "tool": "pets__pets_rename", "requires": "docs__find"}],
}


async def make(folder):
    with tempfile.TemporaryDirectory() as data:
        async with control_plane(Path(data)) as plane, Follower(plane, offers={"docs": ["find"]}) as worker:
            await plane.apply(**RESOURCES)
            await plane.settle()
            worker.offers["docs"] = ["find", "erase"]
            await plane.call("RefreshBackend", name="docs")
            secret = {"value": "token-of-ann"}
            await plane.call("Credentials.SetUserSecret", backend="own", subject="ann", secret=secret)
            await plane.call("RotateKeys")
            # So far ahead that the record never expires.
            plane.sessions._clock = lambda: 1e11
            await plane.call("Sessions.PutSession", token=TOKENS.cluster, id="s", subject="identity:ann")
            with (folder / f"{FORMAT}.backup").open("xb") as file:
                file.write(await plane.export())
        shutil.copyfile(Path(data) / DATABASE, folder / f"{FORMAT}.db")


if __name__ == "__main__":
    anyio.run(make, Path(__file__).parent)
