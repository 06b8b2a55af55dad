"""Parse one column's cells as numbers, dates or category keys. The work is done once per distinct value."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import SupportsInt

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpo.errors import InputError
from trainers.watch import Array

# What stands for "no value" among numbers or dates. Among words, these are categories like any other.
PLACEHOLDERS = ("", "-", "--", "---", "\u2013", "\u2014", ".", "..", "?", "na", "n/a", "n.a.", "nan", "nat", "null",
                "none", "nil", "<na>", "\\n", "missing", "unknown", "#n/a", "#div/0!", "#value!", "#ref!", "#num!",
                "#name?", "#null!", "inf", "-inf", "+inf", "infinity", "-infinity")  # fmt: skip
_CURRENCY = r"(?:US|R|A|C|HK)?\p{Sc}|\b(?:USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|CAD|AUD)\b"
# By decimal mark: a whole number as it may be written, and a spelling that only this mark explains.
_NUMBER = {
    mark: rf"^[-+]?((\d+|[1-9]\d{{0,2}}(([{other}' ]\d{{3}})+|(,\d\d)+,\d{{3}}))([{mark}]\d*)?|[{mark}]\d+)"
    r"([eE][-+]?\d+)?$"
    for mark, other in (".,", ",.")
}
_MONTH = r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b"
_YEAR_FIRST = r"^(\d{4})[-/.年](\d{1,2})[-/.月](\d{1,2})日?"
_YEAR_LAST = r"^(?P<first>\d{1,2})(?P<mark>[-/.])(?P<second>\d{1,2})[-/.](?P<year>\d{4}|\d{2})\b"
_DATE = rf"(?i){_YEAR_FIRST}|{_YEAR_LAST}|^\d{{4}}-\d\d$|^(\w+,? )?(\d\d?\w{{0,2}}[-/ ])?{_MONTH}[-/ .,]+\d"


def matches(text: pa.Array, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False))


def numbers_or_text(column: pa.Array) -> pa.Array:
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column
    if pa.types.is_duration(column.type):
        return pc.divide(column, pa.scalar(1, pa.duration("s")))
    if pa.types.is_nested(column.type):
        return pa.array([None if cell is None else str(cell) for cell in column.to_pylist()], pa.string())
    return column.cast(pa.string())


@dataclass(frozen=True)
class Parsed:
    values: Array  # per row, NaN where missing or unreadable
    bad: Array  # the rows that hold something unreadable


class Cells:
    def __init__(self, name: str, column: pa.ChunkedArray, where: str, row_numbers: Array) -> None:
        self.name, self.column, self._where, self._row_numbers = name, column, where, row_numbers

    def error(self, row: SupportsInt, problem: str) -> InputError:
        found = self.column[int(row)].as_py()
        return InputError(
            f"{self._where}, data row {self._row_numbers[int(row)]}, column {self.name!r}: {found!r:.60} {problem}"
        )

    @cached_property
    def _distinct(self) -> tuple[pa.Array, Array]:
        encoded = self.column.cast(pa.string()).fill_null("").combine_chunks().dictionary_encode()
        # After ", " a parser leaves the quotes on.
        unquoted = pc.replace_substring_regex(encoded.dictionary, r'^\s+"(.*)"\s*$', r"\1")
        return pc.utf8_trim_whitespace(unquoted), encoded.indices.to_numpy()

    @property
    def text(self) -> pa.Array:
        """The distinct cells, trimmed."""
        return self._distinct[0]

    @property
    def index(self) -> Array:
        """Each row's position in `text`."""
        return self._distinct[1]

    @cached_property
    def _placeholder(self) -> Array:
        return np.asarray(pc.is_in(pc.utf8_lower(self.text), pa.array(PLACEHOLDERS)).to_numpy(zero_copy_only=False))

    @property
    def blank(self) -> Array:
        """The rows that are empty or hold a placeholder."""
        return self._placeholder[self.index]

    def _spread(self, values: Array) -> Parsed:
        return Parsed(values[self.index], np.flatnonzero((np.isnan(values) & ~self._placeholder)[self.index]))

    @cached_property
    def _bare(self) -> pa.Array:
        """The cells without currency and percent signs, and with one spelling of minus and of grouping."""
        text = pc.utf8_normalize(self.text, "NFKC")  # full-width digits, and spaces that do not break
        for pattern, replacement in (
            (rf"\s*(?:{_CURRENCY}|%)\s*", ""),
            ("[\u2212\u2013]", "-"),
            ("\u2019", " "),
            (r"^\((.*)\)$", r"-\1"),
            (r"^(\d.*)-$", r"-\1"),
        ):
            text = pc.replace_substring_regex(text, pattern, replacement)
        return text

    def decimal_marks(self) -> set[str]:
        """The decimal marks that this column proves, by a number that the other mark cannot explain."""
        if not pa.types.is_string(self.column.type):
            return set()
        point, comma = (matches(self._bare, _NUMBER[mark]) for mark in ".,")
        if (point | comma | self._placeholder).mean() < 0.5:
            return set()
        return {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}

    def numbers(self, decimal: str | None, *, stated: bool = False, doubt_points: bool = False) -> Parsed:
        """`decimal` is the file's mark, if known. Unless it was `stated`, the column's own proof comes first.

        With no mark known, 1,234 is ambiguous; with `doubt_points`, 1.234 is too.
        """
        doubtful = "[.,]" if doubt_points and decimal is None else ","
        if doubtful == "," or not pc.any(pc.match_substring(self.column, ".")).as_py():
            with suppress(pa.ArrowInvalid):
                _plain_numbers(self.column[:1000], decimal)  # fails fast on a column of words
                return Parsed(_plain_numbers(self.column, decimal), np.empty(0, np.int64))
        marks = set() if stated else self.decimal_marks()
        mark = next(iter(marks)) if len(marks) == 1 else decimal or "."
        readable = matches(self._bare, _NUMBER[mark])
        unsure = matches(self._bare, doubtful) & readable & readable[~self._placeholder].all()
        if decimal is None and unsure.any() and not marks:
            problem = "may have a decimal mark or a thousands mark. Say which with --decimal , or --decimal ."
            raise self.error(unsure[self.index].argmax(), problem)
        digits = pc.replace_substring_regex(self._bare, rf"[^-+eE\d{mark}]", "")
        digits = pc.if_else(pa.array(readable), pc.replace_substring(digits, ",", "."), None)
        values = digits.cast(pa.float64()).to_numpy(zero_copy_only=False) / np.where(matches(self.text, "%"), 100, 1)
        parsed = self._spread(values)
        return Parsed(np.where(np.isfinite(parsed.values), parsed.values, np.nan), parsed.bad)

    def looks_like_dates(self) -> bool:
        return bool((dated := matches(self.text, _DATE)).any() and dated[self.index][~self.blank].mean() > 0.9)

    def date_order(self) -> str | None:
        """`day_first` or `month_first` if the cells prove one, `unsure` if they need one, else None."""
        parts = pc.extract_regex(self.text, _YEAR_LAST).drop_null()
        if not len(parts):
            return None
        first, second = (parts.field(name).cast(pa.int64()).to_numpy() for name in ("first", "second"))
        if (first > 12).any() or (not (second > 12).any() and parts.field("mark")[0].as_py() == "."):
            return "day_first"
        return "month_first" if (second > 12).any() else "unsure" if (first != second).any() else None

    def dates(self, order: str | None) -> Parsed:
        """Seconds since 1970, in UTC. `order` is `day_first`, `month_first`, or None if it is not known."""
        import pandas as pd

        if order is None and self.date_order():
            row = matches(self.text, _YEAR_LAST)[self.index].argmax()
            raise self.error(
                row, "may have the day or the month first. Say which with --dates day_first or --dates month_first."
            )
        day_first = order == "day_first"
        text = pc.replace_substring_regex(self.text, r"^(\d{4})(\d\d)(\d\d)(\.0+)?$", r"\1-\2-\3")
        text = pc.replace_substring_regex(text, _YEAR_LAST, r"\4-\3-\1" if day_first else r"\4-\1-\3")
        for pattern, replacement in (
            (r"^([0-6]\d-\d\d?-\d)", r"20\1"),
            (r"^([7-9]\d-\d\d?-\d)", r"19\1"),
            (_YEAR_FIRST, r"\1-\2-\3"),
            (r"-00\b", "-01"),  # an unknown month or day, as in 20070009, still has a good year
        ):
            text = pc.replace_substring_regex(text, pattern, replacement)
        series = pd.Series(pc.if_else(pa.array(matches(text, _DATE)), text, None).to_pylist(), dtype=object)
        seconds = np.full(len(series), np.nan)
        for form in ("ISO8601", "mixed"):  # the second is slow, and gets only what is not in the first's order
            todo = np.isnan(seconds) & ((form == "ISO8601") | ~matches(text, r"^\d{4}-(1[3-9]|[2-9]\d)"))
            times = pd.to_datetime(series[todo], format=form, utc=True, errors="coerce").dt.tz_localize(None)
            seconds[todo] = (times.to_numpy("datetime64[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        return self._spread(seconds)

    @cached_property
    def keys(self) -> list[str]:
        """Each of `text` as a category: 7, 7.0 and 7,0 are one. The empty key is a missing value."""
        whole = pc.replace_substring_regex(self.text, r"^(-?\d+)[.,]0{1,2}$", r"\1")
        pointed = pc.replace_substring_regex(whole, r"^(-?\d+),(\d+)$", r"\1.\2")
        return [unicodedata.normalize("NFKC", key) for key in pointed.to_pylist()]

    def codes(self, levels: Sequence[str]) -> Array:
        """Each row's position in `levels`, or NaN. A respelling (TRUE, `yes.`, 7 for 007) still matches."""
        exact = {level: code for code, level in enumerate(levels)}
        if any(key and key not in exact for key in self.keys):
            loose = {loosely(level): code for level, code in exact.items()}
            exact = {key: loose[loosely(key)] for key in self.keys if key and loosely(key) in loose} | exact
        return np.array([exact.get(key, np.nan) for key in self.keys], np.float64)[self.index]


def _plain_numbers(column: pa.ChunkedArray, decimal: str | None) -> Array:
    """The common case, at the speed of one cast. Raises ArrowInvalid for anything that needs a closer look."""
    if decimal == "," and pa.types.is_string(column.type):
        column = pa.chunked_array([_swap_marks(chunk) for chunk in column.chunks], pa.string())
    try:
        column[:1000].cast(pa.float64(), safe=False)
        numbers = column.cast(pa.float64(), safe=False)
    except pa.ArrowInvalid:
        numbers = pc.if_else(pc.is_in(column, pa.array(["NA", "N/A", "-", "?", "null"])), None, column).cast(
            pa.float64()
        )
    values = numbers.to_numpy()
    return np.asarray(np.where(np.isinf(values), np.nan, values) if np.isinf(values).any() else values)


def _swap_marks(text: pa.Array) -> pa.Array:
    """Exchange commas and points in the bytes, so that a thousands point still fails the cast."""
    validity, offsets, data = text.buffers()
    swapped = pa.py_buffer(data.to_pybytes().translate(bytes.maketrans(b",.", b".,")))
    return pa.Array.from_buffers(pa.string(), len(text), [validity, offsets, swapped], offset=text.offset)


def loosely(key: str) -> str:
    return re.sub(r"^0+(?=\d+$)", "", key.casefold().removesuffix("."))
