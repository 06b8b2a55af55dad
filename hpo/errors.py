"""Errors that are shown to users as a message, without a traceback."""

import difflib
from collections.abc import Iterable


class HpoError(Exception):
    """The run failed."""

    exit_code = 1


class InputError(HpoError):
    """Bad usage, sweep file or data."""

    exit_code = 2


class DataWarning(UserWarning):
    """Rows were predicted, but they are unlike training's, or something had to be assumed to read them."""


def hint(name: str, known: Iterable[str]) -> str:
    """A sentence that gives the nearest of the known names, or else lists some of them."""
    by_case = {candidate.casefold(): candidate for candidate in known}
    if close := difflib.get_close_matches(name.casefold(), by_case, n=1):
        return f"Did you mean {by_case[close[0]]!r}?"
    names = [repr(candidate) for candidate in by_case.values()]
    return f"Choose from {', '.join(names[:25])}{', ...' if len(names) > 25 else '.'}" if names else "There are none."
