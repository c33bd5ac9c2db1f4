"""The keys that sign the gateway's own access tokens.

They are derived from the store's data keys, which no member is ever sent. Members get the public halves.
Each issuer has keys of its own, bound to its URL, so its tokens stop working if it is pointed elsewhere.
They are bound to the store's id too. A store that is restored gets a new one, since it may have forgotten
which sign-ins have ended.
"""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from controlplane.state.secret_fields import copy_of
from controlplane.state.version import State
from toolway.secrets.sealing import derive
from toolway.v1.access_pb2 import Issuer

# The current key and the one before it, so that a rotation refuses no token that is in use.
KEYS_ACCEPTED = 2


def signing_keys(issuer: Issuer, state: State) -> list[Ed25519PrivateKey]:
    """The current key comes first."""
    label = f"access tokens/{state.root.store_id}/{issuer.name}/{issuer.url}".encode()
    return [
        Ed25519PrivateKey.from_private_bytes(derive(key, label)) for key in state.keys.data[:KEYS_ACCEPTED]
    ]


def for_verifiers(issuer: Issuer, state: State) -> Issuer:
    """The issuer with the public keys of its users' tokens, and without its client's secret."""
    if not issuer.HasField("login"):
        return issuer
    shown = copy_of(issuer)
    shown.login.Clear()
    shown.login.client_id = issuer.login.client_id
    shown.login.token_keys.extend(key.public_key().public_bytes_raw() for key in signing_keys(issuer, state))
    return shown


def issuers_for_verifiers(state: State) -> dict[str, Issuer]:
    return {name: for_verifiers(issuer, state) for name, issuer in state.tables["issuers"].items()}
