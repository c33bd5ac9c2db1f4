"""Notices when a config file, or a file that it names, has changed and come to rest."""

import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

# A file may be written in pieces. Half of it would prune the rest, or drop a policy's condition.
STILL_SECONDS = 1.0

Stamp = tuple[int, ...] | None


def stamp(path: Path) -> Stamp:
    """Follows links, so it also changes when a mounted ConfigMap or Secret is swapped."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


class FileWatch:
    def __init__(self, paths: Iterable[Path], clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._stamps: dict[Path, Stamp] = {}
        self._changed_at: float | None = None
        self.add(paths)

    def add(self, paths: Iterable[Path]) -> None:
        self._stamps |= {path: stamp(path) for path in paths if path not in self._stamps}

    def stirred(self) -> bool:
        """Whether anything has changed since it last came to rest."""
        now = {path: stamp(path) for path in self._stamps}
        if now != self._stamps:
            self._stamps, self._changed_at = now, self._clock()
        return self._changed_at is not None

    def settled(self) -> bool:
        """True once for each change, when the files have been still for long enough."""
        if not self.stirred() or self._clock() - (self._changed_at or 0) < STILL_SECONDS:
            return False
        self._changed_at = None
        return True
