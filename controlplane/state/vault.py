"""The keys of the store. TOOLWAY_SECRET_KEY seals two rings of random keys, and those do all the work."""

import hashlib
import hmac
import os

from controlplane.errors import FailedPrecondition
from toolway.errors import UserError
from toolway.secrets.cluster_tokens import values
from toolway.secrets.sealing import KeyRing
from toolway.v1.stored_pb2 import Keys, Root

KEY_BYTES = 32
# A stolen store lets the key be guessed offline, so a password will not do.
MIN_SECRET_KEY_CHARACTERS = 16
# A session id stops opening once its key is this many rotations old.
SEALING_KEYS_KEPT = 16

_PURPOSE = b"store keys"


class Vault:
    def __init__(self, secret_keys: str) -> None:
        given = values(secret_keys)
        if min(map(len, given), default=0) < MIN_SECRET_KEY_CHARACTERS:
            raise UserError(
                f"TOOLWAY_SECRET_KEY needs at least {MIN_SECRET_KEY_CHARACTERS} random characters. "
                "Make one with `openssl rand -hex 32`."
            )
        keys = [hmac.digest(key.encode(), b"toolway secret key", "sha256") for key in given]
        self._rings = {hashlib.sha256(key).hexdigest()[:16]: KeyRing([key]) for key in keys}
        # Of the first key, which seals. The others only open.
        self.fingerprint = next(iter(self._rings))

    def lock(self, root: Root, keys: Keys) -> None:
        root.key_fingerprint = self.fingerprint
        root.keys = self._rings[self.fingerprint].seal(keys.SerializeToString(), _PURPOSE)

    def unlock(self, root: Root, what: str = "store") -> Keys:
        if root.key_fingerprint not in self._rings:
            raise FailedPrecondition(
                f"TOOLWAY_SECRET_KEY is not the key of this {what}, whose fingerprint is "
                f"{root.key_fingerprint}. To move to a new key, give both: TOOLWAY_SECRET_KEY=NEW,OLD."
            )
        return Keys.FromString(self._rings[root.key_fingerprint].open(root.keys, _PURPOSE))


def rotated(keys: Keys) -> Keys:
    """Old data keys all stay, because users' own credentials are sealed anew only by a later sweep."""
    return Keys(
        data=[os.urandom(KEY_BYTES), *keys.data],
        sealing=[os.urandom(KEY_BYTES), *keys.sealing][:SEALING_KEYS_KEPT],
    )
