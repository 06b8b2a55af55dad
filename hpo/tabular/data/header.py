"""Find a table's header among its first rows, and match column names."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from hpo.errors import InputError

MAX_COLUMNS = 10_000
HEAD_ROWS = 100  # the header is among these


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).casefold()


def match_name(name: str, names: Collection[str]) -> str | None:
    """Return `name` itself, or else the only one of `names` that differs from it just in case."""
    if name in names:
        return name
    alike = [candidate for candidate in names if _folded(candidate) == _folded(name)]
    return alike[0] if len(alike) == 1 else None


@dataclass(frozen=True)
class Expected:
    """What is known of a table before it is read."""

    names: Sequence[str] = ()  # the header should hold some of these
    orders: Sequence[Sequence[str]] = ()  # columns with no names get the list of names that is as long
    encoding: str | None = None  # of the training table, if that was not Unicode

    def names_for(self, n_columns: int) -> Sequence[str] | None:
        """Return the names for this many columns that have none, if they are known."""
        return next((names for names in self.orders if len(names) == n_columns), None)


class HeaderFinder:
    """Tells the header from titles above it and from data below it."""

    def __init__(self, where: str, expected: Expected, *, has_header: bool) -> None:
        self._where = where
        self._expected = expected
        self._has_header = has_header
        self._wanted = {_folded(name) for name in expected.names}

    def count_wanted(self, row: Sequence[str]) -> int:
        """Return how many of a row's cells are names that the header should hold."""
        return sum(_folded(cell) in self._wanted for cell in row)

    def find(self, rows: list[list[str]]) -> tuple[int, list[str]]:
        """Return the number of rows before the data, and the column names."""
        filled = {i: row for i, row in enumerate(rows) if any(cell.strip() for cell in row)}
        if not filled:
            raise InputError(f"{self._where} is empty.")
        widths = Counter(len(row) for row in reversed(filled.values()))  # in a tie, later rows win over titles
        width, _ = widths.most_common(1)[0]
        if not self._has_header:
            first = next(i for i, row in filled.items() if len(row) == width)
            numbered = [str(i + 1) for i in range(width)]
            return first, self.checked(self._expected.names_for(width) or numbered)

        # Below two whole rows, a cell that matches a wanted name is data, not a heading.
        candidates = list(filled)
        whole_rows = [i for i, row in filled.items() if len(row) == width and all(row)]
        if width > 2 and len(whole_rows) >= 2:
            candidates = [i for i in candidates if i <= whole_rows[1]]

        def likeness_to_header(i: int) -> tuple[bool, int, bool, int]:
            # A title has one cell, though a spreadsheet pads it; it may even be the target's name.
            row = filled[i]
            has_several_cells = sum(1 for cell in row if cell) > 1
            has_usual_width = len(row) == width
            return has_several_cells, self.count_wanted(row), has_usual_width, -i

        position = max(candidates, key=likeness_to_header)
        return position + 1, self.checked(filled[position])

    def checked(self, header: Sequence[str]) -> list[str]:
        """Return the names trimmed, with one made up for each blank. Raise for too many, or for a repeat."""
        if len(header) > MAX_COLUMNS:
            raise InputError(f"{self._where} has {len(header):,} columns; the limit is {MAX_COLUMNS:,}.")
        names = [name.strip().lstrip("\ufeff") or f"unnamed {i + 1}" for i, name in enumerate(header)]
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            is_header = self.count_wanted(names) > 0
            advice = "Rename one." if is_header else "If the file has no header, say so with --no-header."
            raise InputError(f"{self._where}: {count} columns are named {name!r}. {advice}")
        return names
