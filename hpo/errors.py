"""Errors that are shown to users as a message, without a traceback."""

import difflib
from collections.abc import Iterable

_MAX_NAMES_LISTED = 25


class HpoError(Exception):
    """The run failed."""

    exit_code = 1


class InputError(HpoError):
    """Bad usage, sweep file or data."""

    exit_code = 2


class MissingFileError(InputError):
    """A file that a sweep once stored in MLflow is not there."""


class DataWarning(UserWarning):
    """Rows were predicted, but they are unlike training's, or something had to be assumed to read them."""


def hint(name: str, known: Iterable[str]) -> str:
    """Return a sentence that gives the nearest of the known names, or else lists some of them."""
    by_case = {candidate.casefold(): candidate for candidate in known}
    if close := difflib.get_close_matches(name.casefold(), by_case, n=1):
        return f"Did you mean {by_case[close[0]]!r}?"
    names = [repr(candidate) for candidate in by_case.values()]
    if not names:
        return "There are none."
    ending = ", ..." if len(names) > _MAX_NAMES_LISTED else "."
    return f"Choose from {', '.join(names[:_MAX_NAMES_LISTED])}{ending}"
