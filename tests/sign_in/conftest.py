from types import SimpleNamespace

import pytest

from tests.access.kit import Backends
from tests.sign_in.issuers import CLIENT, SECRET, Issuers
from tests.support.gateway import Gateway

# What docs/access/sign-in.md tells an admin to set for each provider, beside its URL and client.
RECIPES = {
    "corp": {},
    "entra": {
        "subject_claim": "oid",
        "audiences": [CLIENT, f"api://{CLIENT}"],
        "aliases": ["https://sts.windows.net/tenant/"],
        "scope_prefix": f"api://{CLIENT}/",
    },
    "cognito": {"groups_claim": "cognito:groups", "audience_claim": "client_id", "audiences": [CLIENT]},
    "google": {"login": {"params": {"access_type": "offline", "prompt": "consent"}}, "audiences": [CLIENT]},
    "okta": {"audiences": [CLIENT, "api://default"]},
    "keycloak": {"groups_claim": "realm_access.roles", "audiences": [CLIENT]},
}


@pytest.fixture(scope="package")
def world():
    with Issuers() as issuers, Backends() as backend:
        client = {"client_id": CLIENT, "client_secret": {"env": "SECRET"}}
        config = {
            "backends": [backend.config("bank"), backend.config("docs")],
            "issuers": [
                recipe
                | {"name": name, "url": f"{issuers.url}/{name}", "login": client | recipe.get("login", {})}
                for name, recipe in RECIPES.items()
            ],
            "policies": [
                {"name": "finance", "subjects": ["group:finance"], "allow": ["bank__read_*"]},
                {
                    "name": "refunds",
                    "subjects": ["group:refunds"],
                    "allow": ["bank__refund"],
                    "scopes": ["write"],
                },
                {
                    "name": "domain",
                    "subjects": ["jwt:google/*"],
                    "when": 'caller.claims.hd == "example.com"',
                    "allow": ["bank__read_*"],
                },
            ],
        }
        with Gateway(config, {"SECRET": SECRET, "BROWSER": "true"}, ["--workers", "2"]) as gateway:
            yield SimpleNamespace(gateway=gateway, base=gateway.url.removesuffix("/mcp"), issuers=issuers)
            assert not any(secret in gateway.output() for secret in [SECRET, *issuers.issued])
