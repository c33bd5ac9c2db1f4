"""The errors that a person, or a model, is meant to read."""

import difflib
from collections.abc import Collection


class UserError(Exception):
    """Bad input or a bad set-up. The message names the cause, and is shown without a traceback."""


class Refused(Exception):
    """The call was not made, and the message tells the model what to change. Becomes an `isError` result."""


def nearest(word: str, known: Collection[str], *, or_all: bool = False) -> str:
    """The sentence to add to "there is no such thing", with its leading space, or nothing.

    With `or_all` it lists what is known when none of it is close.
    """
    by_lower_case = {each.lower(): each for each in known}
    if close := difflib.get_close_matches(word.lower(), by_lower_case, n=1):
        return f" Did you mean {by_lower_case[close[0]]!r}?"
    return f" Choose from: {', '.join(known)}." if or_all and known else ""


def first_error(error: BaseException) -> BaseException:
    """Task groups wrap what their tasks raise."""
    return first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
