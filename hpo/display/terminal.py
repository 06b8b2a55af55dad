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
_CONTROL = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"


def plain(text: str, *, keep_lines: bool = False) -> str:
    return re.sub(_CONTROL if keep_lines else _CONTROL + r"|\n", lambda found: ascii(found[0])[1:-1], text)


def say(message: str) -> None:
    errors.print(plain(message, keep_lines=True))


def show(document: Any, draw: Callable[[Any], str], as_json: bool) -> None:
    text = json.dumps(document, indent=2 if sys.stdout.isatty() else None) if as_json else draw(document)
    print(plain(text, keep_lines=True), flush=True)


def duration(seconds: float) -> str:
    whole = math.ceil(seconds)
    if whole < 100:
        return f"{seconds:.1f}s" if seconds < 10 else f"{whole}s"
    return f"{whole // 60}m{whole % 60:02}s" if whole < 6000 else f"{whole // 3600}h{whole // 60 % 60:02}m"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Plain aligned columns, which stay fast at thousands of rows. A heading that starts with > aligns right."""
    lines = [[title.lstrip(">") for title in header], *([plain(str(cell)) for cell in row] for row in rows)]
    widths = [max(cell_len(line[i]) for line in lines) for i in range(len(header))]

    def pad(i: int, cell: str) -> str:
        space = " " * (widths[i] - cell_len(cell))
        return space + cell if header[i].startswith(">") else cell + space

    return "\n".join("  ".join(pad(i, cell) for i, cell in enumerate(line)).rstrip() for line in lines)


def counter(what: str) -> Callable[[int], None]:
    """A function that reports a count, at most every two seconds."""
    due = time.time() + 2

    def report(count: int) -> None:
        nonlocal due
        if time.time() > due and count > 10_000:
            due = time.time() + 2
            say(f"{count:,} {what}")

    return report
