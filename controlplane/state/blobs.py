"""Values of any size, stored in chunks under the hash of their content."""

import hashlib
from collections.abc import Mapping

from controlplane.errors import FailedPrecondition
from controlplane.store import Store, batches

PREFIX = "blobs/"
# Two chunks fit in one transaction.
CHUNK_BYTES = 512 * 1024


class MissingBlob(FailedPrecondition):
    def __init__(self, digest: str) -> None:
        super().__init__(
            f"The store is damaged: blob {digest} is missing or altered. Restore a backup, into a new "
            "--data-dir or --etcd-prefix if the control plane does not start."
        )


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:40]


def digest_in(key: str) -> str:
    return key.split("/")[1]


async def write(store: Store, blobs: Mapping[str, bytes]) -> None:
    chunks = (
        (f"{PREFIX}{digest}/{at // CHUNK_BYTES:06}", data[at : at + CHUNK_BYTES])
        for digest, data in blobs.items()
        for at in range(0, len(data), CHUNK_BYTES)
    )
    for batch in batches(chunks):
        await store.commit({}, batch)


async def size(store: Store, digest: str) -> int:
    return sum(len(chunk.value) for chunk in (await store.scan(f"{PREFIX}{digest}/"))[1])


async def read(store: Store, digest: str) -> bytes:
    _, chunks = await store.scan(f"{PREFIX}{digest}/")
    data = b"".join(chunk.value for chunk in chunks)
    if digest_of(data) != digest:
        raise MissingBlob(digest)
    return data
