"""The errors that a person, or a model, is meant to read."""


class UserError(Exception):
    """Bad input or a bad set-up. The message names the cause, and is shown without a traceback."""


class Refused(Exception):
    """The call was not made, and the message tells the model what to change. Becomes an `isError` result."""
