"""The error that a person is meant to read."""


class UserError(Exception):
    """Bad input or a bad set-up. The message names the cause, and is shown without a traceback."""
