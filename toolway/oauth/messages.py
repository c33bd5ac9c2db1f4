"""OAuth requests as Authlib writes them. Authlib is slow to import, so `client` loads this module on demand.

Only the parts of Authlib that do no I/O are used. `http` sends the requests, within the gateway's limits.
"""

from collections.abc import Mapping
from typing import Any

from authlib.common.urls import add_params_to_qs, add_params_to_uri
from authlib.oauth2 import ClientAuth
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri
from authlib.oauth2.rfc7636 import create_s256_code_challenge


def authorization_url(
    endpoint: str, client_id: str, redirect: str, state: str, verifier: str, extra: Mapping[str, str]
) -> str:
    """Asks for a code, with PKCE. `extra` cannot replace the parameters that protect the exchange."""
    pkce = {"code_challenge": create_s256_code_challenge(verifier), "code_challenge_method": "S256"}
    fixed = {"response_type", "client_id", "redirect_uri", "state", *pkce}
    url = prepare_grant_uri(endpoint, client_id, "code", redirect, None, state, **pkce)
    return add_params_to_uri(url, [(name, value) for name, value in extra.items() if name not in fixed])


def form_post(url: str, form: Mapping[str, str], client_id: str, secret: str, method: str) -> dict[str, Any]:
    """httpx's arguments for a form from this client. `method` is a `token_endpoint_auth_method`."""
    headers = {"content-type": "application/x-www-form-urlencoded"}
    body = add_params_to_qs("", list(form.items()))
    if client_id:
        _, _, body = ClientAuth(client_id, secret, method).prepare("POST", url, headers, body)
    return {"headers": headers, "content": body}
