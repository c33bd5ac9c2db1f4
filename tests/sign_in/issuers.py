"""Stand-ins for identity providers, each under its own path. They differ as those providers' manuals say."""

import base64
import hashlib
import secrets
import time
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from tests.support.servers.authority import Authority

CLIENT, SECRET = "the-gateway", "the secret: of the gateway"
SCOPES = {
    "corp": ["openid", "email", "offline_access", "write"],
    "entra": ["openid", "profile", "email", "offline_access"],
    "cognito": ["openid", "email", "phone", "profile", "write"],
    "google": ["openid", "email", "profile"],
    "okta": ["openid", "email", "profile", "address", "phone", "offline_access", "groups"],
    "keycloak": ["openid", "email", "profile", "roles", "offline_access"],
}


def digest(text, size=32):
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()[:size]).rstrip(b"=").decode()


class Issuers(Authority):
    """`groups` holds the users who may sign in. `twist` changes the claims of each ID token."""

    def __init__(self):
        super().__init__()
        self.groups, self.twist, self._grants = {}, {}, {}
        self.user_info_status = 200

    def hire(self, *groups):
        user = f"user-{secrets.token_hex(4)}"
        self.groups[user] = list(groups)
        return user

    def approve(self, url, user):
        kind, asked = urlsplit(url).path.split("/")[1], dict(parse_qsl(urlsplit(url).query))
        scopes, answer = asked["scope"].split(), {"code": secrets.token_hex(8)}
        lasts = {
            "cognito": True,
            "keycloak": True,
            "google": (asked.get("access_type"), asked.get("prompt")) == ("offline", "consent"),
        }.get(kind, "offline_access" in scopes)
        if user not in self.groups:
            answer = {"error": "access_denied"}
        elif set(scopes) - set(SCOPES[kind]):
            answer = {"error": "invalid_scope"}
        elif kind == "entra" and asked.get("prompt") == "consent":
            answer = {"error": "consent_required"}
        else:
            self._grants[answer["code"]] = user, asked, lasts
        return f"{asked['redirect_uri']}?{urlencode(answer | {'state': asked['state']})}"

    def answer(self, method, path, headers, body):
        _, kind, rest = path.split("/", 2)
        issuer = f"{self.url}/{kind}"
        if self.down:
            return 503, None
        if rest == ".well-known/openid-configuration":
            about = {
                f"{name}_endpoint": f"{issuer}/{name}" for name in ("authorization", "token", "userinfo")
            }
            about |= {"issuer": issuer, "jwks_uri": f"{issuer}/keys", "scopes_supported": SCOPES[kind]}
            return 200, about | ({"cloud_instance_name": "microsoftonline.com"} if kind == "entra" else {})
        if rest == "keys":
            return super().answer(method, "/keys", headers, body)
        if rest == "userinfo":
            user, scope = headers["authorization"].split()[1].split(".")[:2]
            has_groups = kind == "okta" and "groups" in scope and self.groups[user]
            return self.user_info_status, {"sub": user} | (
                {"groups": self.groups[user]} if has_groups else {}
            )
        return self._tokens(kind, dict(parse_qsl(body)), headers.get("authorization", "Basic "))

    def _tokens(self, kind, form, basic):
        self.requests.append(form)
        self.meanwhile()
        if unquote(base64.b64decode(basic[6:]).decode()) != f"{CLIENT}:{SECRET}":
            return 401, {"error": "invalid_client"}
        is_first, grant = "code" in form, form.get("code") or form["refresh_token"]
        rotates = kind not in ("cognito", "google")
        held = self._grants.pop(grant, None) if is_first or rotates else self._grants.get(grant)
        user, asked, lasts = held or (None, {}, False)
        if user not in self.groups or (is_first and digest(form["code_verifier"]) != asked["code_challenge"]):
            return 400, {"error": "invalid_grant"}
        access = f"{user}.{asked['scope'].replace(' ', '+')}.{secrets.token_hex(8)}"
        if kind == "cognito":
            access = self.jwt(user, token_use="access", scope=asked["scope"])
        nonce = {"nonce": asked["nonce"]} if is_first else {}
        tokens = {"access_token": access, "id_token": self.id_token(kind, user, access, **nonce)}
        if lasts and (is_first or rotates):
            tokens["refresh_token"] = secrets.token_hex(16)
            self._grants[tokens["refresh_token"]] = held
        self.issued += tokens.values()
        return 200, tokens | ({} if kind == "cognito" else {"scope": asked["scope"]})

    def id_token(self, kind, user, access="any", **more):
        groups, at_hash = self.groups[user], digest(access, 16)
        claims = {
            "corp": {"groups": groups},
            "entra": {"groups": groups, "oid": f"oid-{user}", "tid": "tenant", "ver": "2.0"},
            "cognito": {"cognito:groups": groups, "token_use": "id", "at_hash": at_hash},
            "google": {"hd": "example.com", "azp": CLIENT, "at_hash": at_hash, "email_verified": True},
            "okta": {"amr": ["pwd"], "jti": "ID.1", "ver": 1, "at_hash": at_hash},
            "keycloak": {"typ": "ID", "azp": CLIENT, "realm_access": {"roles": groups}, "at_hash": at_hash},
        }[kind]
        usual = {
            "iss": f"{self.url}/{kind}",
            "aud": CLIENT,
            "iat": int(time.time()),
            "email": f"{user}@example.com",
        }
        return self.jwt(**{"sub": user} | usual | claims | more | self.twist)
