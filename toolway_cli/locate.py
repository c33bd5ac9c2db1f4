"""How commands find the gateway that `toolway up` runs on this machine."""

import contextlib
import dataclasses
import fcntl
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from toolway.errors import UserError
from toolway.secrets import secret_files
from toolway_cli.flags import DATA_DIR

RECORD = "up.json"
DEFAULT_KEY = "default.key"


@dataclasses.dataclass(frozen=True)
class Running:
    url: str
    control: str
    retrieval: str
    # The config file that it watches.
    file: str | None


def demo_dir() -> Path:
    return secret_files.state_home() / "demo"


def find_data_dir(given: Path | None) -> Path:
    """The folder named, or else that of a running demo, unless the current folder has a gateway running."""
    return given or (demo_dir() if running(demo_dir()) and not running(DATA_DIR) else DATA_DIR)


def running(data_dir: Path) -> Running | None:
    try:
        with (data_dir / RECORD).open() as record:
            try:
                fcntl.flock(record, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return Running(**json.load(record))
    except (OSError, ValueError):
        pass
    return None


def make_data_dir(data_dir: Path) -> None:
    if not data_dir.exists():
        data_dir.mkdir(mode=0o700, parents=True)
        (data_dir / ".gitignore").write_text("*\n")


@contextlib.contextmanager
def claim(data_dir: Path, gateway: Running, has_started: Callable[[], bool]) -> Iterator[None]:
    """Record the gateway under a lock, which ends with this process however it dies.

    A folder that was made for it is removed again if the block fails before the gateway has started.
    """
    is_new = not data_dir.exists()
    with contextlib.ExitStack() as stack:
        try:
            try:
                make_data_dir(data_dir)
                record = stack.enter_context((data_dir / RECORD).open("ab", buffering=0))
                fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
                record.truncate(0)
                record.write(json.dumps(dataclasses.asdict(gateway)).encode())
            except BlockingIOError:
                is_new = False
                raise UserError(
                    f"Another gateway is running on {data_dir}. Stop it, or choose another --data-dir."
                ) from None
            except OSError as error:
                raise UserError(f"Cannot use {data_dir} as the data folder: {error.strerror}.") from None
            yield
        except Exception:
            if is_new and not has_started():
                secret_files.discard(data_dir)
            raise


def write_private(path: Path, data: bytes) -> None:
    """Replace the file in one step, readable by its owner alone. A failure changes nothing."""
    try:
        with contextlib.ExitStack() as stack:
            handle, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
            stack.callback(Path(draft).unlink, missing_ok=True)
            with open(handle, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(handle)
            os.replace(draft, path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


def default_key(data_dir: Path) -> str | None:
    """The key of the identity `default`, while there is one."""
    try:
        return secret_files.secret_file(data_dir, DEFAULT_KEY).read_text().strip() or None
    except FileNotFoundError:
        return None
