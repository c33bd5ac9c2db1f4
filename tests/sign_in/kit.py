"""An OAuth client of the gateway, and a browser without a screen. Each request takes a new connection."""

import html
import re
import secrets
from urllib.parse import parse_qsl, urlsplit

import httpx

from tests.access.kit import Client
from tests.sign_in.issuers import digest

CALLBACK = "http://127.0.0.1:9/callback"


def browser():
    return httpx.Client(trust_env=False, verify=False, timeout=60, headers={"connection": "close"})


def csrf(page):
    return html.unescape(re.search('name="csrf" value="(.*?)"', page.text)[1])


def query_of(url):
    return dict(parse_qsl(urlsplit(url).query))


def allow(world, url, user, issuer="corp"):
    """Opens an authorization URL as this user, and gives the gateway's last answer."""
    with browser() as tab:
        leaving = tab.post(url, data={"csrf": csrf(tab.get(url)), "allow": issuer})
        return tab.get(world.issuers.approve(leaving.headers["location"], user))


class App:
    def __init__(self, world, client_id=None, redirect=CALLBACK, **metadata):
        self.world, self.redirect, self.verifier = world, redirect, secrets.token_urlsafe(40)
        self.id = (
            client_id
            or self.post("register", json={"redirect_uris": [redirect]} | metadata).json()["client_id"]
        )

    def post(self, endpoint, **body):
        with browser() as http:
            return http.post(f"{self.world.base}/oauth/{endpoint}", **body)

    def url(self, **changes):
        asked = {
            "client_id": self.id,
            "redirect_uri": self.redirect,
            "response_type": "code",
            "state": "a b&c",
        }
        asked |= {"code_challenge": digest(self.verifier), "code_challenge_method": "S256"}
        return str(httpx.URL(f"{self.world.base}/oauth/authorize", params=asked | changes))

    def code(self, user, issuer="corp", **changes):
        return query_of(allow(self.world, self.url(**changes), user, issuer).headers["location"])["code"]

    def redeem(self, code, **changes):
        form = {"grant_type": "authorization_code", "client_id": self.id, "code": code}
        return self.post("token", data=form | {"code_verifier": self.verifier} | changes).json()

    def sign_in(self, user, issuer="corp", **changes):
        return self.redeem(self.code(user, issuer, **changes))

    def refresh(self, tokens):
        form = {"grant_type": "refresh_token", "client_id": self.id, "refresh_token": tokens["refresh_token"]}
        return self.post("token", data=form).json()


def tools(world, token):
    """The names that a token's bearer sees, or the reason for their 401."""
    client = Client(world.gateway.url, token["access_token"] if isinstance(token, dict) else token)
    with client.http:
        reply = client.post("tools/list").json()
    return (
        reply["error"]["message"] if "error" in reply else [tool["name"] for tool in reply["result"]["tools"]]
    )
