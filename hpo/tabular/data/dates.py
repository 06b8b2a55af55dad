"""Read cells as dates, with the day or the month first."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpo.tabular.data.cells import Cells, Parsed, matches
from trainers.monitor import Array

DAY_FIRST = "day_first"
MONTH_FIRST = "month_first"
AMBIGUOUS = "may have the day or the month first"
STATE_THE_ORDER = "Say which with --dates day_first or --dates month_first."

_MONTH = r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b"
_NAMED_MONTH = rf"^(\w+,? )?(\d\d?\w{{0,2}}[-/ ])?{_MONTH}[-/ .,]+\d"
_YEAR_FIRST = r"^(\d{4})[-/.年](\d{1,2})[-/.月](\d{1,2})日?"
_YEAR_LAST = r"^(?P<first>\d{1,2})(?P<mark>[-/.])(?P<second>\d{1,2})[-/.](?P<year>\d{4}|\d{2})\b"
_COMPACT_TIMESTAMP = r"^(19|20|21)\d\d[01]\d[0-3]\d(T\d\d| \d\d:?\d\d)"
_DATE = rf"(?i){_YEAR_FIRST}|{_YEAR_LAST}|^\d{{4}}-\d\d$|{_NAMED_MONTH}|{_COMPACT_TIMESTAMP}"
# These turn each form into ISO 8601, once the year has been moved to the front.
_TO_ISO = (
    (r"^(\d{4})(\d\d)(\d\d)(\.0+)?$", r"\1-\2-\3"),
    (r"^(\d{4})(\d\d)(\d\d)([T ]\d)", r"\1-\2-\3\4"),
    (r"^([0-6]\d-\d\d?-\d)", r"20\1"),
    (r"^([7-9]\d-\d\d?-\d)", r"19\1"),
    (_YEAR_FIRST, r"\1-\2-\3"),
    (r"^(\d{4})-00\b", r"\1-01"),  # an unknown month or day, as in 20070009, still has a good year
    (r"^(\d{4}-\d\d?)-00\b", r"\1-01"),
)


class Dates:
    """A column's cells, seen as dates. The caller decides whether the day or the month comes first."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells

    @property
    def likely(self) -> bool:
        """Whether nearly every cell has the form of a date."""
        return self.cells.mostly(matches(self.cells.text, _DATE))

    @cached_property
    def _fields(self) -> tuple[Array, Array]:
        """The two numbers before the year, for each distinct cell such as 01/02/2024. They are NaN for any other."""
        found = pc.extract_regex(self.cells.text, _YEAR_LAST)
        first = pc.struct_field(found, "first").cast(pa.float64())
        second = pc.struct_field(found, "second").cast(pa.float64())
        return first.to_numpy(zero_copy_only=False), second.to_numpy(zero_copy_only=False)

    def rows_proving(self, order: str) -> Array:
        """Return the rows that can only be read in this order, such as 25/12/2023."""
        first, second = self._fields
        day, month = (first, second) if order == DAY_FIRST else (second, first)
        return self.cells.rows_where((day > 12) & (month <= 12))

    @property
    def proven_order(self) -> str | None:
        """The order that some cell proves. If cells prove both, it is the one that more rows prove."""
        counts = {order: len(self.rows_proving(order)) for order in (DAY_FIRST, MONTH_FIRST)}
        order = max(counts, key=counts.__getitem__)
        return order if counts[order] else None

    @cached_property
    def ambiguous_rows(self) -> Array:
        """The rows whose date depends on the order, such as 01/02/2024."""
        first, second = self._fields
        return self.cells.rows_where((first <= 12) & (second <= 12) & (first != second))

    @property
    def customary_order(self) -> str | None:
        """DAY_FIRST if the ambiguous dates are all written with points, as in 01.02.2024."""
        has_points = matches(self.cells.text, r"^\d\d?\.")
        pointed = has_points[self.cells.index[self.ambiguous_rows]]
        return DAY_FIRST if len(pointed) and pointed.all() else None

    def parse(self, order: str | None) -> Parsed:
        """Read seconds since 1970, in UTC. A date that is impossible in this order is unreadable."""
        return self._parse(np.full(len(self.cells.text), order == DAY_FIRST))

    def parse_leniently(self, order: str | None) -> Parsed:
        """Read as `parse` does, but also take a date that is possible only in the other order."""
        first, second = self._fields
        must_be_day_first = first > 12
        must_be_month_first = second > 12
        if order == DAY_FIRST:
            return self._parse(must_be_day_first | ~must_be_month_first)
        return self._parse(must_be_day_first)

    def _parse(self, day_first: Array) -> Parsed:
        """Read seconds since 1970. `day_first` gives the order of each distinct cell."""
        import pandas as pd

        text = pc.if_else(
            pa.array(day_first),
            pc.replace_substring_regex(self.cells.text, _YEAR_LAST, r"\4-\3-\1"),
            pc.replace_substring_regex(self.cells.text, _YEAR_LAST, r"\4-\1-\3"),
        )
        for pattern, replacement in _TO_ISO:
            text = pc.replace_substring_regex(text, pattern, replacement)
        # pandas would exchange a month above 12 with the day.
        possible = matches(text, _DATE) & ~matches(text, r"^\d{4}-(1[3-9]|[2-9]\d)")
        series = pd.Series(text.to_pylist(), dtype=object)
        seconds = np.full(len(series), np.nan)
        for form in ("ISO8601", "mixed"):  # the second is slow, so it gets only what the first cannot read
            unread = possible & np.isnan(seconds)
            times = pd.to_datetime(series[unread], format=form, utc=True, errors="coerce").dt.tz_localize(None)
            seconds[unread] = (times.to_numpy("datetime64[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        return self.cells.by_row(seconds)
