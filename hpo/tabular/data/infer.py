"""Decide what a training column is. Nothing here looks at the target."""

import math
import re

import numpy as np
import pyarrow.compute as pc

from hpo.tabular.data.cells import EXACT_LIMIT, Cells, Parsed, matches
from hpo.tabular.data.conventions import Conventions
from hpo.tabular.data.dates import Dates
from hpo.tabular.data.durations import likely_durations, parse_durations
from hpo.tabular.data.levels import PANDAS_GAPS, Levels, by_meaning, merge_truth_values
from hpo.tabular.data.numbers import Numbers
from hpo.tabular.data.schema import DAY, Column
from trainers.contract import Feature
from trainers.monitor import Array

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^(index|row|rowid)$|^unnamed|^__index)|[a-z](Id|ID)$")
_MIN_ROWS_TO_JUDGE = 20  # in fewer rows, all values may differ by chance
_MIN_LETTERED_CODES = 10  # fewer may be slips
_MAX_SAMPLE = 100_000  # values from which a column's properties are measured
_MAX_QUANTILE_SAMPLE = 2000
_MAX_COMPARED_LEVELS = 10_000
_ROWS_PER_STRAY_WORD = 10  # words that are commoner than this among numbers are not taken for slips
_MAX_SCALE_POINTS = 12  # distinct numbers in a rating scale
_FAR_FROM_ZERO = 1e4  # times their own spread; float32 would keep only three digits of the differences
# Numbers outside these sizes are rescaled.
_SMALLEST_ORDINARY = 1e-4
_LARGEST_ORDINARY = 1e12
_MAX_EXPONENT = 1023  # of a float64
_EARLIEST_COMPACT_DATE = 1900_00_00
_LATEST_COMPACT_DATE = 2100_12_31
_FREE_TEXT_SHARE = 0.9  # words are free text if more than this share of the cells are distinct
_FREE_SENTENCE_SHARE = 0.5  # the same for sentences
_SENTENCE_WORDS = 4  # on average
_MAX_WORDS_IN_ID = 1.5  # on average
# Above these counts, a feature has `many_codes`.
_MANY_LEVELS = 16
_MANY_WHOLE_NUMBERS = 64
_ADVICE = "Mend the cell, or name the column in --categorical or --drop."


def infer_column(
    cells: Cells, conventions: Conventions, *, categorical: bool, always_keep: bool
) -> tuple[Column, Array]:
    """Return what a column holds, and its parsed values: numbers, seconds or level codes.

    With `always_keep`, the column is not ignored for looking like an id or like free text.
    """
    if categorical:
        return _categorical(cells, always_keep=True)
    if cells.is_duration:
        return _durations(cells)

    numbers, mark = conventions.numbers_and_mark(cells)
    if np.isnan(numbers.values).all() and not len(numbers.bad):
        return _categorical(cells, always_keep=always_keep)
    if not len(numbers.bad):
        return _from_numbers(cells, numbers.values, mark, always_keep=always_keep)
    if not _holds_lettered_codes(cells):
        refuse_stray_text(cells, numbers, _ADVICE)

    dates = Dates(cells)
    if dates.likely:
        order = conventions.date_order(dates)
        parsed = dates.parse(order)
        if len(parsed.bad) < len(parsed.values) / 2:
            return _dated(cells, parsed, order)
    if likely_durations(cells):
        parsed = parse_durations(cells)
        refuse_stray_text(cells, parsed, _ADVICE, what="a duration")
        if not len(parsed.bad):
            return _durations(cells)
    return _categorical(cells, always_keep=always_keep)


def refuse_stray_text(cells: Cells, numbers: Parsed, advice: str, what: str = "a number") -> None:
    """Raise if there are a few words among many numbers. Reading the column as categories would hide the mistake."""
    present = numbers.values[~np.isnan(numbers.values)]
    n_bad = len(numbers.bad)
    if not n_bad or len(present) < max(3, n_bad):
        return
    row = numbers.bad[0]
    is_first_or_last = row in (0, len(numbers.values) - 1)
    if n_bad == 1 and is_first_or_last:
        kind = "units" if row == 0 else "totals or notes"
        raise cells.error(row, f"is not {what}, unlike the rest. If this row holds {kind}, remove it. {advice}")
    if n_bad > len(present) / _ROWS_PER_STRAY_WORD:
        return
    # A short scale with a word in it, such as 1, 2, 3, "4+", is a set of categories.
    if n_bad == 1 or len(np.unique(present)) > _MAX_SCALE_POINTS:
        raise cells.error(row, f"is not {what}, unlike the rest. {advice}")


def _holds_lettered_codes(cells: Cells) -> bool:
    """Return whether many different cells are codes such as V57, so that the numbers beside them are codes too."""
    return int(matches(cells.text, r"^[A-Z]{1,2}\d+(\.\d+)?$").sum()) >= _MIN_LETTERED_CODES


def _ignored(name: str, missing: int, note: str) -> Column:
    return Column(name=name, kind="ignored", missing=missing, note=note)


def _from_numbers(cells: Cells, values: Array, mark: str | None, *, always_keep: bool) -> tuple[Column, Array]:
    """Infer a column whose cells are all numbers, which may still stand for dates, codes or ids."""
    if _is_compact_date(values):
        dates = Dates(cells).parse(order=None)
        if not len(dates.bad):
            return _dated(cells, dates, date_order=None)
    if holds_long_codes(cells, values):
        return _categorical(cells, always_keep=always_keep)
    if not always_keep and _is_row_id(cells.name, values):
        return _ignored(cells.name, missing=0, note="row id"), values
    thousands_points = mark == "," and Numbers(cells).has(".")
    return _numeric(cells.name, values, decimal=mark, thousands_points=thousands_points), values


def _durations(cells: Cells) -> tuple[Column, Array]:
    seconds = parse_durations(cells).values
    if np.isnan(seconds).all():
        return _ignored(cells.name, len(seconds), "empty"), seconds
    return _numeric(cells.name, seconds, duration=True), seconds


def _numeric(
    name: str, values: Array, *, decimal: str | None = None, thousands_points: bool = False, duration: bool = False
) -> Column:
    missing = int(np.isnan(values).sum())
    low = float(np.nanmin(values))
    high = float(np.nanmax(values))
    if low == high and not missing:
        return _ignored(name, missing, "constant")
    sample = _sample(values[~np.isnan(values)] if missing else values)
    offset = _choose_offset(sample, low, high)
    return Column(
        name=name,
        kind="numeric",
        missing=missing,
        note="durations in seconds" if duration else "",
        offset=offset,
        scale=_choose_scale(sample - offset),
        extremes=(low, high),
        decimal=decimal,
        thousands_points=thousands_points,
        duration=duration,
    )


def _sample(values: Array, max_size: int = _MAX_SAMPLE) -> Array:
    """Return evenly spaced values, at most `max_size` of them."""
    stride = math.ceil(len(values) / max_size)
    return values[::stride]


def _quantile(values: Array, share: float) -> float:
    return float(np.quantile(_sample(values, _MAX_QUANTILE_SAMPLE), share, method="lower"))


def _choose_offset(sample: Array, low: float, high: float) -> float:
    """Return what to subtract from numbers that are large and close together, all of them or all but a few."""
    if min(abs(low), abs(high)) > _FAR_FROM_ZERO * (high - low):
        return low
    inner_low = _quantile(sample, 0.1)
    inner_spread = _quantile(sample, 0.9) - inner_low
    if inner_spread > 0 and abs(inner_low) > _FAR_FROM_ZERO * inner_spread:
        return inner_low
    return 0.0


def _choose_scale(sample: Array) -> float:
    """Return a power of two that brings tiny or huge numbers near 1. It changes none of their digits."""
    sizes = np.abs(sample[sample != 0])
    if not len(sizes):
        return 1.0
    typical = _quantile(sizes, 0.5)
    largest = float(sizes.max())
    if typical > _LARGEST_ORDINARY:
        size = typical
    elif largest < _SMALLEST_ORDINARY:  # beside ordinary numbers, tiny ones are as good as zero
        size = largest
    else:
        return 1.0
    _, exponent = math.frexp(size)
    return math.ldexp(1, min(-exponent, _MAX_EXPONENT))


def _is_row_id(name: str, values: Array) -> bool:
    """Return whether the numbers count up from 0 or 1, or are whole, all different and named like an id."""
    return _counts_rows(values) or _is_named_id(name, values)


def _counts_rows(values: Array) -> bool:
    if len(values) < _MIN_ROWS_TO_JUDGE or values[0] not in (0, 1):
        return False
    if values[-1] - values[0] != len(values) - 1:  # this spares most columns a pass over their values
        return False
    return bool((np.diff(values) == 1).all())


def _is_named_id(name: str, values: Array) -> bool:
    if not _ID_NAME.search(name):
        return False
    are_whole = bool((values % 1 == 0).all())
    return are_whole and len(np.unique(values)) == len(values)


def holds_long_codes(cells: Cells, values: Array) -> bool:
    """Return whether these are whole numbers too long for a float, and so names rather than amounts."""
    if np.nanmax(np.abs(values)) < EXACT_LIMIT:
        return False
    text = cells.text.filter(~cells.is_placeholder)
    are_whole = matches(text, r"^-?\d+(\.0)?$").all()
    if not are_whole:
        return False
    n_as_floats = len(np.unique(values[~np.isnan(values)]))
    if n_as_floats < 0.9 * len(text):
        return True  # floats would merge them
    # Amounts and times this large are round, or nearly all differ.
    are_round = matches(text, r"(^0|000)(\.0)?$").all()
    often_repeat = len(text) <= len(values) / 2
    return often_repeat and not are_round


def _is_compact_date(values: Array) -> bool:
    """Return whether the numbers are dates such as 20070415."""
    if np.nanmin(values) < _EARLIEST_COMPACT_DATE or np.nanmax(values) > _LATEST_COMPACT_DATE:
        return False
    present = values[~np.isnan(values)]
    month = present // 100 % 100
    day = present % 100
    possible = (present % 1 == 0) & (month <= 12) & (day <= 31)
    # Round amounts such as 20,000,000 would pass for dates with no month.
    complete = (month > 0) & (day > 0)
    return bool(possible.all() and complete.mean() >= 0.5)


def _dated(cells: Cells, dates: Parsed, date_order: str | None) -> tuple[Column, Array]:
    if len(dates.bad):
        raise cells.error(dates.bad[0], f"is not a date, unlike the rest. {_ADVICE}")
    seconds = dates.values
    missing = int(np.isnan(seconds).sum())
    if np.nanmin(seconds) == np.nanmax(seconds) and not missing:
        return _ignored(cells.name, missing, "constant"), seconds
    column = Column(
        name=cells.name,
        kind="datetime",
        missing=missing,
        offset=float(np.nanmin(seconds)),
        date_order=date_order,
        has_time=bool(np.nanmax(seconds % DAY)),
    )
    return column, seconds


def _categorical(cells: Cells, *, always_keep: bool) -> tuple[Column, Array]:
    name = cells.name
    reader = Levels(cells)
    levels = merge_truth_values(sorted(set(reader.keys) - {""}))
    codes = reader.codes(levels)
    counts = np.bincount(codes[~np.isnan(codes)].astype(np.int64), minlength=len(levels))
    missing = len(codes) - int(counts.sum())
    if not levels:
        return _ignored(name, missing, "empty"), codes
    if len(levels) == 1 and not missing:
        return _ignored(name, missing, "constant"), codes
    reason = None if always_keep else _reason_to_ignore(cells, len(levels), missing)
    if reason:
        return _ignored(name, missing, reason), codes

    # pandas turns a level such as NA into a gap. That can be undone if a gap could stand for nothing else.
    gap_levels = PANDAS_GAPS.intersection(levels)
    gap_level = next(iter(gap_levels)) if len(gap_levels) == 1 and not missing else None
    column = Column(
        name=name,
        kind="categorical",
        missing=missing,
        note=_note_on_lookalikes(levels),
        levels=tuple(levels),
        gap_level=gap_level,
        n_gap_level=int(counts[levels.index(gap_level)]) if gap_level else 0,
        n_single_levels=int((counts == 1).sum()),
    )
    return column, codes


def _reason_to_ignore(cells: Cells, n_levels: int, missing: int) -> str | None:
    """Return "row id" or "free text" if nearly every cell differs, or None if the cells are categories."""
    n_rows = len(cells.index)
    n_present = n_rows - missing
    mean_words = pc.mean(pc.count_substring(cells.text, " ")).as_py() + 1
    has_enough_rows = n_present >= _MIN_ROWS_TO_JUDGE
    if n_levels == n_rows:
        looks_like_ids = has_enough_rows and mean_words < _MAX_WORDS_IN_ID
        if looks_like_ids or _ID_NAME.search(cells.name):
            return "row id"
    free_share = _FREE_SENTENCE_SHARE if mean_words >= _SENTENCE_WORDS else _FREE_TEXT_SHARE
    if has_enough_rows and n_levels / n_present > free_share:
        return "free text"
    return None


def _note_on_lookalikes(levels: list[str]) -> str:
    """Point out two levels that differ only in spelling. Only the user knows whether `AB` and `Ab` are one thing."""
    for alike in by_meaning(levels[:_MAX_COMPARED_LEVELS]).values():
        if len(alike) > 1:
            return f"{alike[0]!r:.30} and {alike[1]!r:.30} are different levels"
    return ""


def is_named_like_id(name: str) -> bool:
    """Return whether a column has the name of an id, other than the names that an unnamed index is saved under."""
    return bool(_ID_NAME.search(name)) and not name.lower().startswith(("unnamed", "__index"))


def describe_feature(column: Column, values: Array) -> Feature:
    """Return what models need to know about one of a column's features."""
    has_missing = column.missing > 0
    if column.kind == "categorical":
        return Feature(len(column.levels), has_missing=has_missing, many_codes=len(column.levels) > _MANY_LEVELS)
    sample = _sample(values)
    distinct = np.unique(sample[~np.isnan(sample)])
    # Many whole numbers that each repeat, such as postcodes, may be codes rather than amounts.
    many_that_repeat = _MANY_WHOLE_NUMBERS < len(distinct) < len(sample) / 3
    many_codes = column.kind == "numeric" and many_that_repeat and bool((distinct % 1 == 0).all())
    return Feature(binary=len(distinct) <= 2, has_missing=has_missing, many_codes=many_codes)
