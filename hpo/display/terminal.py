"""Write to the terminal: results to stdout, progress to stderr. Users' text is never markup or control codes."""

import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console

errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

# Control codes other than the line feed, and the marks that change the direction of text.
_CONTROL_CODES = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
_COLUMN_GAP = "  "
# A job that is quick or small prints no counts.
_COUNTER_INTERVAL_SECONDS = 2
_COUNTER_THRESHOLD = 10_000


def plain(text: str, *, keep_lines: bool = False) -> str:
    """Return the text with its control codes written as escapes, so that a terminal does not act on them."""
    pattern = _CONTROL_CODES if keep_lines else _CONTROL_CODES + r"|\n"
    return re.sub(pattern, _escape, text)


def _escape(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()


def say(message: str) -> None:
    """Print a message to stderr."""
    errors.print(plain(message, keep_lines=True))


def show(document: Any, view: Callable[[Any], str], as_json: bool) -> None:
    """Print a command's result to stdout: as JSON, or as the text that `view` makes of it."""
    if as_json:
        indent = 2 if sys.stdout.isatty() else None
        text = json.dumps(document, indent=indent)
    else:
        text = view(document)
    print(plain(text, keep_lines=True), flush=True)


def show_text(document: Any, text: str, as_json: bool) -> None:
    """Print a command's result to stdout: the document as JSON, or else the text."""
    show(document, lambda _: text, as_json)


def duration(seconds: float) -> str:
    """Return a duration as short text, such as 1.5s, 42s, 3m05s or 2h10m."""
    if seconds < 10:
        return f"{seconds:.1f}s"
    whole_seconds = math.ceil(seconds)
    if whole_seconds < 100:
        return f"{whole_seconds}s"
    minutes, extra_seconds = divmod(whole_seconds, 60)
    if minutes < 100:
        return f"{minutes}m{extra_seconds:02}s"
    hours, extra_minutes = divmod(minutes, 60)
    return f"{hours}h{extra_minutes:02}m"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return the rows as aligned columns of plain text. A heading that starts with > aligns its column right."""
    # Rich's Table takes 3.6 s to lay out 5,000 trials, and this takes 0.1 s.
    aligns_right = [heading.startswith(">") for heading in header]
    cells = [[heading.lstrip(">") for heading in header]]
    for row in rows:
        cells.append([plain(str(cell)) for cell in row])
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    lines = []
    for row in cells:
        padded = map(_pad, row, widths, aligns_right)
        lines.append(_COLUMN_GAP.join(padded).rstrip())
    return "\n".join(lines)


def _pad(text: str, width: int, align_right: bool) -> str:
    """Return the text padded to a width in terminal cells, of which some characters take two."""
    padding = " " * (width - cell_len(text))
    return padding + text if align_right else text + padding


def counter(what: str) -> Callable[[int], None]:
    """Return a function that prints a growing count of `what` now and then."""
    next_print_time = time.time() + _COUNTER_INTERVAL_SECONDS

    def report(count: int) -> None:
        nonlocal next_print_time
        if time.time() > next_print_time and count > _COUNTER_THRESHOLD:
            next_print_time = time.time() + _COUNTER_INTERVAL_SECONDS
            say(f"{count:,} {what}")

    return report
