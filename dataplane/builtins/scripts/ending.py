"""What the sandbox reports of a script."""

from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Ending:
    """How a script ended."""

    value: Any = None
    printed: str = ""
    # Such as `KeyError: 'id'`. It is empty if the script ran to its end.
    error: str = ""
    # Where the error arose, from the outermost call inwards: each line's number and text.
    lines: tuple[tuple[int, str], ...] = ()
