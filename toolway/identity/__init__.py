"""Who is calling: API keys, and JWTs from OpenID Connect issuers."""

from toolway.identity.authenticator import Authenticator
from toolway.identity.caller import ANONYMOUS, Caller, IssuerUnavailable, Unauthenticated
from toolway.identity.keys import hash_key

__all__ = ["ANONYMOUS", "Authenticator", "Caller", "IssuerUnavailable", "Unauthenticated", "hash_key"]
