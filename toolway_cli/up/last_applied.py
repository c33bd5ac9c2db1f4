"""Remembers the text of the config file, in order to tell when a later one is only its start."""

import contextlib
from pathlib import Path

from toolway.errors import UserError
from toolway.secrets.cluster_tokens import values
from toolway.secrets.sealing import BadSeal, KeyRing, derive
from toolway_cli import locate

_PURPOSE = b"last applied file"


class LastApplied:
    """The text outlasts a restart. It is stored encrypted, since it may hold secrets."""

    def __init__(self, data_dir: Path, secret_keys: str) -> None:
        self._path = data_dir / "last-applied"
        self._ring = KeyRing([derive(key.encode(), _PURPOSE) for key in values(secret_keys)])
        self._text = self._stored = b""
        with contextlib.suppress(OSError, BadSeal):
            sealed = self._path.read_bytes()
            self._text = self._ring.open(sealed, _PURPOSE)
            self._stored = self._text if self._ring.is_current(sealed) else b""

    def is_cut_short(self, text: bytes) -> bool:
        text = text.rstrip()
        return text != self._text and self._text.startswith(text)

    def remember(self, text: bytes) -> None:
        """The longer text is kept, because a write that stalled may go on and stall again."""
        if not self.is_cut_short(text):
            self._text = text.rstrip()
        if self._text != self._stored:
            # On a full disk the text is still known until `up` ends.
            with contextlib.suppress(UserError):
                locate.write_private(self._path, self._ring.seal(self._text, _PURPOSE))
                self._stored = self._text
