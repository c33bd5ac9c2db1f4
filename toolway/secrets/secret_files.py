"""Where the tokens and keys that toolway makes are kept.

The default data folder lies beside the config file, which is where `command` backends run, and a file server
among them would hand out whatever it holds. So that folder holds only a note of where its secrets are, in
the user's own state folder. The note moves with the data folder when a project is renamed. A data folder of
any other name is one that somebody chose, and holds its secrets itself.
"""

import contextlib
import os
import secrets
import shutil
import tempfile
from pathlib import Path

from toolway.errors import UserError

DEFAULT_DATA_DIR = Path(".toolway")
NOTE = "secrets-folder"
SECRET_KEY = "secret-key"
NAMES = ("admin-token", "cluster-token", "retrieval-token", "read-only-token", SECRET_KEY, "default.key")


def state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "toolway").absolute()


def secret_file(data_dir: Path, name: str) -> Path:
    """The place to read one from. It may not exist."""
    beside = data_dir / name
    return beside if beside.exists() else _noted(data_dir) / name


def secrets_folder(data_dir: Path) -> Path:
    """The place to write to. This makes the folder, and moves any secrets of the data folder into it."""
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        if data_dir.name == DEFAULT_DATA_DIR.name and not (data_dir / NOTE).exists():
            create(data_dir / NOTE, os.fsencode(state_home() / "secrets" / secrets.token_hex(8)))
        folder = _noted(data_dir)
        if folder != data_dir:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for name in NAMES:
                _move(data_dir / name, folder / name)
    except OSError as error:
        raise UserError(
            f"Cannot keep the secrets of {data_dir} in {error.filename or 'their folder'}: {error.strerror}. "
            "To keep them elsewhere, set XDG_STATE_HOME or give --data-dir."
        ) from None
    return folder


def discard(data_dir: Path) -> None:
    """Remove a data folder that was only just made, with its secrets."""
    for folder in (_noted(data_dir), data_dir):
        shutil.rmtree(folder, ignore_errors=True)


def create(path: Path, data: bytes) -> None:
    """Link a finished file into place unless there is one, so that processes which start together agree."""
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(data)
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def _noted(data_dir: Path) -> Path:
    try:
        noted = os.fsdecode((data_dir / NOTE).read_bytes()).strip()
    except (FileNotFoundError, NotADirectoryError):
        return data_dir
    except OSError as error:
        raise UserError(f"Cannot read {data_dir / NOTE}: {error.strerror}.") from None
    return data_dir / noted


def _both_keys(kept: bytes, found: bytes) -> bytes:
    """The store may be under either: release 0.1.0 makes a stray key before it refuses a newer store.

    The kept key stays the current one, because it is the one that its owner has backed up.
    """
    given = found.strip().split(b",")
    return b",".join([key for key in kept.strip().split(b",") if key not in given] + given)


def _move(old: Path, new: Path) -> None:
    """The old file goes only once its content is on disk in the new place. No other value is overwritten."""
    with contextlib.suppress(FileNotFoundError):
        data = old.read_bytes()
        if new.exists() and new.read_bytes() != data:
            if new.name == SECRET_KEY:
                data = _both_keys(new.read_bytes(), data)
            new.rename(new.with_name(f"{new.name}.replaced-{secrets.token_hex(4)}"))
        create(new, data)
        folder = os.open(new.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        old.unlink()
