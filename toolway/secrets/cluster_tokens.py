"""The tokens that open the control plane, and the key that encrypts its store."""

import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from toolway.errors import UserError
from toolway.secrets.secret_files import create, secret_file, secrets_folder


@dataclass(frozen=True, slots=True, repr=False)
class ClusterTokens:
    """Each is empty if unset, and may list several values with commas so that it can be rotated."""

    admin: str = ""
    cluster: str = ""
    retrieval: str = ""
    secret_key: str = ""
    # Opens the admin calls that change nothing. Never generated.
    read_only: str = ""


VARIABLES = {
    "admin": "TOOLWAY_ADMIN_TOKEN",
    "cluster": "TOOLWAY_CLUSTER_TOKEN",
    "retrieval": "TOOLWAY_RETRIEVAL_TOKEN",
    "secret_key": "TOOLWAY_SECRET_KEY",
    "read_only": "TOOLWAY_READ_ONLY_TOKEN",
}
REQUIRED = ("admin", "cluster", "retrieval", "secret_key")
# The embedded store's file in the data folder.
DATABASE = "toolway.db"


def values(listed: str) -> list[str]:
    """The values of a comma-separated token or key, the current one first."""
    return [value.strip() for value in listed.split(",") if value.strip()]


def load_tokens(data_dir: Path | None, generate: bool) -> ClusterTokens:
    """Read each from its variable, or else from the file that `data_dir` has for it or `generate` makes."""
    found = {}
    if generate and data_dir is not None:
        # A new key would open nothing, and would hide that the old one is missing.
        if (data_dir / DATABASE).exists() and not load_tokens(data_dir, generate=False).secret_key:
            raise UserError(
                f"The store in {data_dir} has lost its secret key, which was in "
                f"{secret_file(data_dir, file_name('secret_key'))}. "
                "Put that file back, or set TOOLWAY_SECRET_KEY."
            )
        secrets_folder(data_dir)
    for field, variable in VARIABLES.items():
        value = os.environ.get(variable, "").strip()
        if not value and data_dir is not None:
            value = _from_file(secret_file(data_dir, file_name(field)), generate and field in REQUIRED)
        if not (value.isascii() and value.isprintable()):
            raise UserError(f"{variable} must be printable ASCII on one line.")
        found[field] = value
    return ClusterTokens(**found)


def file_name(field: str) -> str:
    """Such as `admin-token` and `secret-key`."""
    return VARIABLES[field].removeprefix("TOOLWAY_").lower().replace("_", "-")


def _from_file(path: Path, generate: bool) -> str:
    try:
        if generate and not path.exists():
            create(path, f"{secrets.token_hex(32)}\n".encode())
        return path.read_text("utf-8-sig", errors="replace").strip() if path.exists() else ""
    except OSError as error:
        raise UserError(f"Cannot use {path}: {error.strerror}.") from None


def new_key() -> str:
    """A random API key, token or secret key."""
    return f"tw_{secrets.token_urlsafe(32)}"
