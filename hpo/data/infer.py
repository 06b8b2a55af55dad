"""Decide what each feature column is. Nothing here looks at the target."""

import re

import numpy as np
import pyarrow.compute as pc

from hpo.data.cells import Cells, Parsed, loosely
from hpo.data.schema import Column
from hpo.data.sheet import Sheet
from trainers.contract import Feature
from trainers.watch import Array

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^(index|row|rowid)$|^unnamed|^__index)|[a-z](Id|ID)$")
_MIN_ROWS_TO_JUDGE = 20  # in fewer rows, all values may differ by chance
_SAMPLE = 100_000
_MAX_COMPARED = 10_000
_ADVICE = "Mend the cell, or name the column in --categorical or --drop."


def infer_column(sheet: Sheet, name: str, *, categorical: bool, insist: bool) -> tuple[Column, Array]:
    """The column's meaning, and its parsed values. With `insist`, it is not set aside as an id or as text."""
    cells = sheet.cells(name)
    if not categorical:
        numbers = sheet.numbers(cells)
        if not len(numbers.bad) and not np.isnan(numbers.values).all():
            if _is_compact_date(numbers.values) and not len((dates := cells.dates(None)).bad):
                return _dated(cells, dates, None)
            return _numeric(name, numbers.values, insist), numbers.values
        refuse_stray_text(cells, numbers, _ADVICE)
        if len(numbers.bad) and cells.looks_like_dates():
            dates = sheet.dates(cells)
            if len(dates.bad) < len(dates.values) / 2:
                return _dated(cells, dates, sheet.habits.date_orders.get(name))
    return _categorical(cells, insist or categorical)


def refuse_stray_text(cells: Cells, numbers: Parsed, advice: str) -> None:
    """A few words among many numbers are a mistake, and reading the column as categories would hide it."""
    present = numbers.values[~np.isnan(numbers.values)]
    if not len(numbers.bad) or len(present) < max(3, len(numbers.bad)):
        return
    row, last = numbers.bad[0], len(numbers.values) - 1
    if len(numbers.bad) == 1 and row in (0, last):
        kind = "units" if row == 0 else "totals or notes"
        raise cells.error(row, f"is not a number, unlike the rest. If this row holds {kind}, remove it. {advice}")
    # A short scale with a word in it, such as 1, 2, 3, "4+", is a set of categories.
    if len(numbers.bad) <= len(present) / 10 and (len(numbers.bad) == 1 or len(np.unique(present)) > 12):
        raise cells.error(row, f"is not a number, unlike the rest. {advice}")


def _ignored(name: str, missing: int, note: str) -> Column:
    return Column(name=name, kind="ignored", missing=missing, note=note)


def _numeric(name: str, values: Array, insist: bool) -> Column:
    missing, low, high = int(np.isnan(values).sum()), float(np.nanmin(values)), float(np.nanmax(values))
    if low == high and not missing:
        return _ignored(name, missing, "constant")
    if not insist and not missing:
        n = len(values)
        counts_rows = n >= _MIN_ROWS_TO_JUDGE and low in (0, 1) and high - low == n - 1 and (np.diff(values) == 1).all()
        if counts_rows or (_ID_NAME.search(name) and (values % 1 == 0).all() and len(np.unique(values)) == n):
            return _ignored(name, missing, "row id")
    far_from_zero = min(abs(low), abs(high)) > 1e4 * (high - low)
    return Column(name=name, kind="numeric", missing=missing, offset=low if far_from_zero else 0.0)


def _is_compact_date(values: Array) -> bool:
    """Such as 20070415."""
    if np.nanmin(values) < 19000000 or np.nanmax(values) > 21001231:
        return False
    present = values[~np.isnan(values)]
    month, day = present // 100 % 100, present % 100
    # Round amounts such as 20,000,000 would pass for dates with no month.
    return bool(((present % 1 == 0) & (month <= 12) & (day <= 31)).all() and (month * day > 0).mean() >= 0.5)


def _dated(cells: Cells, dates: Parsed, date_order: str | None) -> tuple[Column, Array]:
    if len(dates.bad):
        raise cells.error(dates.bad[0], f"is not a date, unlike the rest. {_ADVICE}")
    seconds, missing = dates.values, int(np.isnan(dates.values).sum())
    if np.nanmin(seconds) == np.nanmax(seconds) and not missing:
        return _ignored(cells.name, missing, "constant"), seconds
    column = Column(
        name=cells.name,
        kind="datetime",
        missing=missing,
        offset=float(np.nanmin(seconds)),
        date_order=date_order,
        has_time=bool(np.nanmax(seconds % 86_400)),
    )
    return column, seconds


def _categorical(cells: Cells, insist: bool) -> tuple[Column, Array]:
    levels = sorted(set(cells.keys) - {""})
    codes = cells.codes(levels)
    name, missing = cells.name, int(np.isnan(codes).sum())
    n_present = len(codes) - missing
    if len(levels) + bool(missing) < 2:
        return _ignored(name, missing, "constant" if levels else "empty"), codes
    if not insist:
        n_words = pc.mean(pc.count_substring(cells.text, " ")).as_py() + 1
        unique = len(levels) / n_present if n_present >= _MIN_ROWS_TO_JUDGE else 0
        if len(levels) == len(codes) and (_ID_NAME.search(name) or (unique and n_words < 1.5)):
            return _ignored(name, missing, "row id"), codes
        if unique > 0.9 or (unique > 0.5 and n_words >= 4):
            return _ignored(name, missing, "free text"), codes
    return Column(name=name, kind="categorical", missing=missing, levels=tuple(levels), note=_twins(levels)), codes


def _twins(levels: list[str]) -> str:
    """Only the user knows whether `AB` and `Ab` are one thing."""
    first: dict[str, str] = {}
    for level in levels[:_MAX_COMPARED]:
        if (other := first.setdefault(loosely(level), level)) != level:
            return f"{other!r:.30} and {level!r:.30} are different levels"
    return ""


def is_named_like_id(name: str) -> bool:
    return bool(_ID_NAME.search(name)) and not name.lower().startswith(("unnamed", "__index"))


def describe_feature(column: Column, values: Array) -> Feature:
    has_missing = column.missing > 0
    if column.kind == "categorical":
        return Feature(len(column.levels), has_missing=has_missing, many_codes=len(column.levels) > 16)
    sample = values[:: -(-len(values) // _SAMPLE)]
    distinct = np.unique(sample[~np.isnan(sample)])
    repeats = 64 < len(distinct) < len(sample) / 3
    coded = column.kind == "numeric" and repeats and bool((distinct % 1 == 0).all())
    return Feature(binary=len(distinct) <= 2, has_missing=has_missing, many_codes=coded)
