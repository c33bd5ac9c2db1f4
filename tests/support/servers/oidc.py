"""A real OpenID Connect provider: npm's oidc-provider. Any name signs in, with any password."""

import json
from pathlib import Path

from tests.support.gateway import Process, is_listening
from tests.support.needs import ROOT, missing

CLIENT, SECRET = "gateway", "the secret: of the gateway"


class Oidc(Process):
    """`url` is its issuer, which may be a proxy before `port`. `groups` gives each user's groups.

    Like a company's provider, it registers no clients and gives opaque access tokens. With `scopes` it also
    serves resources: it registers clients, and gives JWTs with those scopes for any resource.
    """

    def __init__(self, port, url, redirect, folder, *, groups=None, scopes=(), clients=()):
        if not (ROOT / ".tools/oidc/node_modules").exists():
            missing("oidc-provider is not installed: run scripts/install_test_tools.sh")
        grants = ["authorization_code", "refresh_token", *["client_credentials"] * bool(scopes)]
        own = {
            "client_id": CLIENT,
            "client_secret": SECRET,
            "redirect_uris": [redirect],
            "grant_types": grants,
        }
        settings = {
            "port": port,
            "url": url,
            "clients": [own, *clients],
            "groups": groups or {},
            "scopes": scopes,
        }
        script = Path(__file__).with_suffix(".mjs")
        super().__init__(
            [ROOT / ".tools/node/bin/node", script, ROOT / ".tools/oidc", json.dumps(settings)], folder
        )
        self.expect(lambda: is_listening(port))
