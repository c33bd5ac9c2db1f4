from types import SimpleNamespace

import pytest

from tests.support.gateway import Gateway
from tests.support.servers.scripted import Scripted
from tests.support.wire import Wire

KEYS = {"alice": "alice-" + "k" * 32, "bob": "bob-" + "k" * 32}


@pytest.fixture(scope="session")
def site():
    """One gateway before a legacy and a modern backend. Alice may use all, and Bob nothing private."""
    with Scripted() as old, Scripted(modern=True) as new:
        config = {
            "backends": [
                {"name": "old", "urls": [old.url], "forward_headers": ["X-Tenant"]},
                {"name": "new", "urls": [new.url]},
                {"name": "common", "urls": [old.url], "isolation": "shared", "include": {"names": ["count"]}},
                {"name": "fresh", "urls": [old.url], "isolation": "call", "include": {"names": ["count"]}},
            ],
            "identities": [{"name": name, "api_key": {"env": name.upper()}} for name in KEYS],
            "policies": [
                {"name": "alice", "subjects": ["identity:alice"], "allow": ["*"]},
                {"name": "bob", "subjects": ["identity:bob"], "allow": ["old__*", "common__count"]},
                {
                    "name": "private",
                    "subjects": ["identity:bob"],
                    "deny": ["prompt:*private", "resource:*private"],
                },
                {"name": "open", "subjects": ["anonymous"], "allow": ["old__count"]},
            ],
        }
        env = {name.upper(): key for name, key in KEYS.items()}
        with Gateway(config, env, ["--allowed-origin", "https://app.example.com"]) as gateway:

            def client(revision="2025-11-25", who="alice", **options):
                return Wire(gateway.port, revision, key=KEYS.get(who), **options)

            yield SimpleNamespace(gateway=gateway, client=client, old=old, new=new, keys=KEYS)
            assert "Traceback" not in gateway.output(), gateway.output()
