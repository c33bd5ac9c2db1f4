"""Turns a resource's secrets between their three forms: plain, stored and redacted.

API keys are stored as hashes and so have no plain form afterwards. All other secrets are encrypted.
"""

import hmac
from collections.abc import Iterator
from typing import Any, TypeVar

from google.protobuf.message import Message

from controlplane.state.version import State
from toolway.errors import UserError
from toolway.identity import hash_key
from toolway.net.url_secrets import without_tokens
from toolway.secrets.sealing import KeyRing
from toolway.secrets.stand_ins import is_stand_in, stand_in
from toolway.v1.access_pb2 import Identity
from toolway.v1.backend_pb2 import Backend
from toolway.v1.common_pb2 import Secret

M = TypeVar("M", bound=Message)

# Room for a bundle of CA certificates. Every worker holds every secret in memory.
MAX_SECRET_BYTES = 1024 * 1024
# Shorter values, such as "1" in an environment, would blot out unrelated text.
MIN_SCRUBBED_CHARACTERS = 6


def children(message: Message, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every message of ours inside this one, with a path such as `headers.X-Key` or `keys[0].key`."""
    for field, value in message.ListFields():
        kind = field.message_type
        if kind is None or kind.file.package != "toolway.v1":
            continue
        if kind.GetOptions().map_entry:
            holds_messages = kind.fields_by_name["value"].message_type is not None
            found = [(f"{path}{field.name}.{key}", value[key]) for key in value] if holds_messages else []
        elif field.is_repeated:
            found = [(f"{path}{field.name}[{index}]", item) for index, item in enumerate(value)]
        else:
            found = [(path + field.name, value)]
        for where, child in found:
            yield where, child
            if not isinstance(child, Secret):
                yield from children(child, where + ".")


def secrets_in(resource: Message | None) -> dict[str, Secret]:
    return (
        {path: child for path, child in children(resource) if isinstance(child, Secret)} if resource else {}
    )


def copy_of(message: M) -> M:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def opened(resource: M, ring: KeyRing) -> M:
    copy = copy_of(resource)
    if not isinstance(resource, Identity):
        for secret in secrets_in(copy).values():
            secret.value = ring.open(secret.sealed, _purpose(resource)).decode()
    return copy


def redacted(resource: M, state: State) -> M:
    copy = copy_of(resource)
    for secret in secrets_in(copy).values():
        secret.redacted = _reference(secret, state)
    return copy


def blanked(resource: M) -> M:
    """Says which secrets there are, and nothing of them."""
    copy = copy_of(resource)
    for secret in secrets_in(copy).values():
        secret.Clear()
    return copy


def urls_of(backend: Backend) -> list[str]:
    """Those that may hold a token."""
    return [*backend.urls, *[backend.openapi] * ("://" in backend.openapi)]


def scrub(text: str, plain: Backend) -> str:
    """Remove a backend's secrets from what it said, which may quote them."""
    for value in sorted((secret.value for secret in secrets_in(plain).values()), key=len, reverse=True):
        if len(value) >= MIN_SCRUBBED_CHARACTERS:
            text = text.replace(value, "[secret]")
    return without_tokens(text, urls_of(plain))


def fill_in(resource: Message, stored: Message | None, state: State, *, by_path: bool = False) -> list[str]:
    """Replace each secret that was sent back redacted, and refuse the forms that only a file may use.

    Gives the paths of those that were replaced. With `by_path`, no secret moves to another field.
    """
    replaced = []
    for path, secret in secrets_in(resource).items():
        source = secret.WhichOneof("source")
        if source in ("env", "file"):
            raise UserError(
                f"{path}: only the command line resolves `{source}`. The API takes the secret as `value`."
            )
        if source == "value":
            if len(secret.value.encode()) > MAX_SECRET_BYTES:
                raise UserError(f"{path}: a secret may have at most {MAX_SECRET_BYTES} bytes.")
            continue
        held = secrets_in(stored)
        same = (old for old in held.values() if not by_path and _reference(old, state) == secret.redacted)
        kept = next(same, None)
        # Items of a list shift when one is removed, so their place does not say which secret is meant.
        if kept is None and "[" not in path:
            kept = held.get(path)
        if kept is None:
            raise UserError(f"{path}: there is no stored secret to keep. Give its value.")
        take_over(secret, kept, resource, state.ring)
        replaced.append(path)
    return replaced


def take_over(secret: Secret, stored: Secret, resource: Message, ring: KeyRing) -> None:
    """Give one of a resource's secrets the value of one that is stored for it."""
    if isinstance(resource, Identity):
        secret.sealed = stored.sealed
    else:
        secret.value = ring.open(stored.sealed, _purpose(resource)).decode()


def with_stand_ins(resource: M) -> M:
    """For checks without a store, where a redacted secret has no value to take."""
    copy = copy_of(resource)
    for secret in secrets_in(copy).values():
        if not secret.HasField("value"):
            secret.value = stand_in()
    return copy


def stand_ins(resource: Message) -> dict[str, Secret]:
    return {path: secret for path, secret in secrets_in(resource).items() if is_stand_in(secret.value)}


def seal(resource: Message, ring: KeyRing, stored: Message | None = None) -> None:
    """Put each plain secret in its stored form. One that `stored` holds already keeps its bytes."""
    held = {} if isinstance(resource, Identity) else secrets_in(stored)
    for path, secret in secrets_in(resource).items():
        if not secret.HasField("value"):
            continue
        if isinstance(resource, Identity):
            secret.sealed = hash_key(secret.value)
        elif path in held and ring.open(held[path].sealed, _purpose(resource)) == secret.value.encode():
            secret.sealed = held[path].sealed
        else:
            secret.sealed = ring.seal(secret.value.encode(), _purpose(resource))


def _purpose(resource: Any) -> bytes:
    """Binds a secret to its resource, so that write access to the store cannot move it to another."""
    return f"secret/{resource.DESCRIPTOR.name}/{resource.name}".encode()


def _reference(secret: Secret, state: State) -> str:
    """Keyed, so that it does not let a reader test guesses of an API key."""
    return hmac.digest(state.keys.data[-1], b"reference/" + secret.sealed, "sha256").hex()[:12]
