"""An authorization server that tests can script and break. tests/access/test_sign_in.py uses a real one."""

import base64
import contextlib
import hashlib
import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import ec


class JsonHandler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0))).decode(errors="replace")
        status, reply = self.server.answer(self.command, self.path, self.headers, body)
        data = b"" if reply is None else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


class JsonServer(ThreadingHTTPServer):
    """Subclasses give `answer(method, path, headers, body) -> (status, value)`."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), JsonHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Authority(JsonServer):
    """Each refresh token works once. Spent twice, it ends its user's grant."""

    def __init__(self):
        super().__init__()
        self.keys = {}
        self.add_key("first")
        self.down = False
        self.lifetime = 600
        self.more_metadata = {}
        # Called while a token request is being answered.
        self.meanwhile = lambda: None
        self.requests, self.issued, self.revoked = [], [], []
        self.key_fetches = 0
        self._codes, self._live, self._spent = {}, {}, {}

    def add_key(self, name):
        self.keys[name] = ec.generate_private_key(ec.SECP256R1())

    def jwt(self, sub="ada", kid="first", key=None, **claims):
        claims = {"iss": self.url, "sub": sub, "aud": "toolway", "exp": int(time.time()) + 600} | claims
        claims = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode(claims, key or self.keys[kid], "ES256", headers={"kid": kid})

    def approve(self, url, user):
        """Where the user's browser is sent after signing in."""
        asked = dict(parse_qsl(urlsplit(url).query))
        code = secrets.token_hex(8)
        self._codes[code] = user, asked
        return (
            f"{asked['redirect_uri']}?{urlencode({'code': code, 'state': asked['state'], 'iss': self.url})}"
        )

    def end_grants(self):
        self._live.clear()

    def grants(self, kind):
        return [form for form in self.requests if form["grant_type"].endswith(kind)]

    def answer(self, method, path, headers, body):
        form = dict(parse_qsl(body))
        if self.down:
            return 503, None
        if path == "/.well-known/oauth-authorization-server":
            names = ("token", "authorization", "revocation", "registration")
            described = {f"{name}_endpoint": f"{self.url}/{name}" for name in names}
            return 200, described | {"issuer": self.url, "jwks_uri": f"{self.url}/keys"} | self.more_metadata
        if path == "/keys":
            self.key_fetches += 1
            public = jwt.algorithms.ECAlgorithm.to_jwk
            return 200, {
                "keys": [public(k.public_key(), True) | {"kid": name} for name, k in self.keys.items()]
            }
        if path == "/registration":
            return 201, {"client_id": f"registered-{secrets.token_hex(4)}"}
        if path == "/revocation":
            self.revoked.append(form["token"])
            return 200, None
        if path != "/token":
            return 404, None
        self.requests.append(form | {"authorization": headers.get("authorization")})
        self.meanwhile()
        user = self._user(form)
        if user is None:
            return 400, {"error": "invalid_grant", "error_description": f"Refused: {body}"}
        access, refresh = f"{user}.{secrets.token_hex(12)}", secrets.token_hex(16)
        self._live[refresh] = user
        self.issued += [access, refresh]
        return 200, {"access_token": access, "refresh_token": refresh, "expires_in": self.lifetime}

    def _user(self, form):
        match form["grant_type"]:
            case "client_credentials":
                return "service"
            case "authorization_code":
                user, asked = self._codes.pop(form["code"], (None, {}))
                digest = hashlib.sha256(form["code_verifier"].encode()).digest()
                proven = base64.urlsafe_b64encode(digest).rstrip(b"=").decode() == asked.get("code_challenge")
                return user if proven and form["redirect_uri"] == asked["redirect_uri"] else None
            case "refresh_token":
                if thief := self._spent.get(form["refresh_token"]):
                    self._live = {token: user for token, user in self._live.items() if user != thief}
                self._spent[form["refresh_token"]] = user = self._live.pop(form["refresh_token"], None)
                return user
        return jwt.decode(form["subject_token"], options={"verify_signature": False})["sub"]
