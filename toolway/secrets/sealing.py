"""Authenticated encryption under a ring of keys.

A blob is the key's id, a salt and AES-256-GCM output. Each blob is sealed under a key of its own,
derived from the ring's key and the salt, so a ring may seal any number without repeating a nonce.
"""

import base64
import hmac
import os
from collections.abc import Sequence
from typing import TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

ID_BYTES = 4
SALT_BYTES = 16
_HEAD = ID_BYTES + SALT_BYTES
_NONCE = bytes(12)

T = TypeVar("T")


class BadSeal(Exception):
    """The blob was altered, sealed for another purpose, or sealed under a key that the ring lacks."""


def derive(key: bytes, label: bytes) -> bytes:
    """32 bytes that reveal nothing of the key, or of what another label gives."""
    return hmac.digest(key, label, "sha256")


class KeyRing:
    """The first key seals, and all of them open. Keys are random bytes of any length."""

    def __init__(self, keys: Sequence[bytes]) -> None:
        self._keys = {derive(key, b"id")[:ID_BYTES]: key for key in keys}
        self._current = next(iter(self._keys), b"")

    def seal(self, data: bytes, purpose: bytes) -> bytes:
        head = self._current + os.urandom(SALT_BYTES)
        return head + AESGCM(derive(self._keys[self._current], head)).encrypt(_NONCE, data, purpose)

    def open(self, blob: bytes, purpose: bytes) -> bytes:
        key = self._keys.get(blob[:ID_BYTES])
        if key is None:
            raise BadSeal("sealed under an unknown key")
        try:
            return AESGCM(derive(key, blob[:_HEAD])).decrypt(_NONCE, blob[_HEAD:], purpose)
        except InvalidTag:
            raise BadSeal("altered, or sealed for another purpose") from None

    def is_current(self, blob: bytes) -> bool:
        """False for a blob that a rotation has yet to seal again."""
        return blob[:ID_BYTES] == self._current


def seal_token(keys: KeyRing, value: object, purpose: bytes) -> str:
    """A value as text for a client to carry, which it can neither read nor alter."""
    return base64.urlsafe_b64encode(keys.seal(msgspec.json.encode(value), purpose)).rstrip(b"=").decode()


def open_token(keys: KeyRing, token: bytes, purpose: bytes, kind: type[T]) -> T:
    try:
        blob = base64.b64decode(token + b"=" * (-len(token) % 4), b"-_", validate=True)
    except ValueError:
        raise BadSeal("not base64") from None
    return msgspec.json.decode(keys.open(blob, purpose), type=kind)
