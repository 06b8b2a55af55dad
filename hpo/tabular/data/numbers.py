"""Read cells as numbers, under either decimal mark."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpo.tabular.data.cells import Cells, Parsed, matches
from trainers.monitor import Array

OTHER_MARK = {".": ",", ",": "."}
AMBIGUOUS = "may have a decimal mark or a thousands mark"
STATE_THE_MARK = "Say which is the decimal mark, with --decimal , or --decimal ."
_CURRENCY = r"(?:US|R|A|C|HK)?\p{Sc}|\b(?:USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|CAD|AUD)\b"
_TO_BARE = (
    (rf"\s*(?:{_CURRENCY}|%)\s*", ""),
    ("[\u2212\u2013]", "-"),  # the minus sign and the en dash
    ("\u2019", " "),  # the Swiss thousands mark
    (r"^\((.*)\)$", r"-\1"),  # accountants write -45 as (45)
    (r"^(\d.*)-$", r"-\1"),  # or as 45-
)
_COMMON_GAPS = pa.array(["NA", "N/A", "-", "?", "null"])
_PROBED_ROWS = 1000  # a column of words fails on these, before the whole of it is copied


def _pattern(mark: str) -> str:
    """Return the regular expression of a number whose decimal mark is `mark`."""
    other = OTHER_MARK[mark]
    thousands = rf"([{other}' ]\d{{3}})+"
    lakhs = rf"([{other}]\d\d)+[{other}]\d{{3}}"
    whole = rf"(\d+|[1-9]\d{{0,2}}({thousands}|{lakhs}))"
    return rf"^[-+]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"


class Numbers:
    """A column's cells, seen as numbers. The caller decides which decimal mark they have."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        self._plain: dict[str, Array | None] = {}

    def plain(self, mark: str) -> Array | None:
        """Return the values if every cell is a bare number with this decimal mark. This costs one cast."""
        if mark not in self._plain:
            try:
                _cast(self.cells.column[:_PROBED_ROWS], mark)
                self._plain[mark] = _cast(self.cells.column, mark)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                self._plain[mark] = None
        return self._plain[mark]

    def has(self, mark: str) -> bool:
        """Return whether any cell of text holds this character."""
        return self.cells.is_text and bool(pc.any(pc.match_substring(self.cells.column, mark)).as_py())

    @cached_property
    def _bare(self) -> pa.Array:
        """The distinct cells without currency and percent signs, and with one spelling of minus and of grouping."""
        text = pc.utf8_normalize(self.cells.text, "NFKC")  # full-width digits, and spaces that do not break
        for pattern, replacement in _TO_BARE:
            text = pc.replace_substring_regex(text, pattern, replacement)
        return text

    @cached_property
    def _readable(self) -> dict[str, Array]:
        """By decimal mark, which of the distinct cells are numbers."""
        return {mark: matches(self._bare, _pattern(mark)) for mark in OTHER_MARK}

    @cached_property
    def proven_marks(self) -> set[str]:
        """The decimal marks that the column proves, each by a number that the other mark cannot explain."""
        if not self.cells.is_text:
            return set()
        readable = self._readable
        is_number_or_gap = readable["."] | readable[","] | self.cells.is_placeholder
        if is_number_or_gap.mean() < 0.5:
            return set()  # a column of words
        return {mark for mark, other in OTHER_MARK.items() if (readable[mark] & ~readable[other]).any()}

    @property
    def proven_mark(self) -> str | None:
        """The decimal mark that the column proves, if it proves exactly one."""
        return next(iter(self.proven_marks)) if len(self.proven_marks) == 1 else None

    def ambiguous_rows(self, character: str) -> Array:
        """Return the rows in which this character could be either kind of mark, as in 1,234."""
        either = self._readable["."] & self._readable[","]
        return self.cells.rows_where(either & matches(self._bare, f"[{character}]"))

    def parse(self, mark: str) -> Parsed:
        """Read every cell with this decimal mark."""
        values = self.plain(mark)
        if values is not None:
            return Parsed.clean(values)
        return _without_infinities(self.cells.by_row(self._values(mark)))

    def parse_leniently(self, mark: str) -> Parsed:
        """Read as `parse` does, but also take a number that only the other mark explains, and true and false."""
        values = self.plain(mark)
        if values is not None:
            return Parsed.clean(values)
        values = np.where(self._readable[mark], self._values(mark), self._values(OTHER_MARK[mark]))
        values[matches(self.cells.text, "(?i)^true$")] = 1
        values[matches(self.cells.text, "(?i)^false$")] = 0
        return _without_infinities(self.cells.by_row(values))

    def _values(self, mark: str) -> Array:
        """Return each distinct cell's value, or NaN."""
        digits = pc.replace_substring_regex(self._bare, rf"[^-+eE\d{mark}]", "")
        digits = pc.replace_substring(digits, ",", ".")
        digits = pc.if_else(pa.array(self._readable[mark]), digits, None)
        values = digits.cast(pa.float64()).to_numpy(zero_copy_only=False)
        is_percentage = matches(self.cells.text, "%")
        return np.asarray(values / np.where(is_percentage, 100, 1))


def _without_infinities(parsed: Parsed) -> Parsed:
    return Parsed(_finite(parsed.values), parsed.bad)


def _finite(values: Array) -> Array:
    infinite = np.isinf(values)
    return np.where(infinite, np.nan, values) if infinite.any() else values


def _cast(column: pa.ChunkedArray, mark: str) -> Array:
    """Convert bare numbers. Raise an Arrow error for anything that needs a closer look."""
    if not pa.types.is_string(column.type):
        return _finite(column.cast(pa.float64(), safe=False).to_numpy())
    if mark == ",":
        column = pa.chunked_array([_swap_marks(chunk) for chunk in column.chunks], pa.string())
    try:
        column[:_PROBED_ROWS].cast(pa.float64())  # fails early on most columns that have placeholders
        floats = column.cast(pa.float64())
    except pa.ArrowInvalid:
        floats = pc.if_else(pc.is_in(column, _COMMON_GAPS), None, column).cast(pa.float64())
    return _finite(floats.to_numpy())


def _swap_marks(text: pa.Array) -> pa.Array:
    """Exchange commas and points in the bytes, so that a thousands point still fails the cast."""
    validity, offsets, data = text.buffers()
    swapped = pa.py_buffer(data.to_pybytes().translate(bytes.maketrans(b",.", b".,")))
    return pa.Array.from_buffers(pa.string(), len(text), [validity, offsets, swapped], offset=text.offset)
