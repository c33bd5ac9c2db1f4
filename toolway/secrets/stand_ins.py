"""Values that take the place of secrets which `toolway validate` or a dry run was not given."""

import secrets

_PREFIX = "toolway-stand-in-"


def stand_in() -> str:
    """Each differs, so that two missing API keys are not taken for the same key."""
    return _PREFIX + secrets.token_hex(8)


def is_stand_in(value: str) -> bool:
    return _PREFIX in value
