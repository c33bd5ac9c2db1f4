"""The signed JWTs by which a client proves itself with a private key (RFC 7523).

Reading an RSA key takes far longer than a call may be held up, so callers on a loop use a thread.
"""

from functools import lru_cache
from typing import Any

import jwt
import msgspec
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from jwt.utils import base64url_encode

from toolway.errors import UserError

# Leaves room for clocks that differ. Entra ID advises ten minutes at most.
ASSERTION_SECONDS = 300
_CURVES = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}

PrivateKey = rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey


class ServiceAccountKey(msgspec.Struct):
    """The JSON file that Google gives for a service account."""

    client_email: str
    private_key: str
    private_key_id: str
    token_uri: str


def service_account_key(text: str) -> ServiceAccountKey:
    try:
        return msgspec.json.decode(text, type=ServiceAccountKey)
    except msgspec.DecodeError as error:
        raise UserError(f"this is not the JSON key file of a service account: {error}.") from None


@lru_cache(64)
def private_key(pem: str) -> PrivateKey:
    try:
        key = load_pem_private_key(pem.encode(), None)
    except (TypeError, ValueError, UnsupportedAlgorithm):
        raise UserError("this is not an unencrypted PEM private key.") from None
    if isinstance(key, rsa.RSAPrivateKey):
        return key
    if isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in _CURVES:
        return key
    raise UserError("the key must be RSA, or EC on P-256, P-384 or P-521.")


def assertion(pem: str, claims: dict[str, Any], now: float, key_id: str = "", certificate: str = "") -> str:
    """`key_id`, or the thumbprints of `certificate`, tell the server which of its keys verifies this."""
    key, header = private_key(pem), {"kid": key_id} if key_id else {}
    if certificate:
        leaf = x509.load_pem_x509_certificates(certificate.encode())[0]
        for name, digest in (("x5t", hashes.SHA1()), ("x5t#S256", hashes.SHA256())):
            header[name] = base64url_encode(leaf.fingerprint(digest)).decode()
    algorithm = "RS256" if isinstance(key, rsa.RSAPrivateKey) else _CURVES[key.curve.name]
    return jwt.encode(claims | {"iat": int(now), "exp": int(now) + ASSERTION_SECONDS}, key, algorithm, header)
