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
_SAMPLE = 100_000
_MAX_COMPARED = 10_000
_FAR_FROM_ZERO = 1e4  # times their own spread; float32 would keep only three digits of the differences
_ORDINARY_SIZES = (1e-4, 1e12)  # numbers of other sizes are rescaled
_ADVICE = "Mend the cell, or name the column in --categorical or --drop."


def infer_column(cells: Cells, conventions: Conventions, *, categorical: bool, insist: bool) -> tuple[Column, Array]:
    """Return the column's meaning, and its parsed values. With `insist`, it is not set aside as an id or as text."""
    if categorical:
        return _categorical(cells, insist=True)
    if cells.is_duration:
        return _durations(cells)

    numbers, mark = conventions.numbers_and_mark(cells)
    if np.isnan(numbers.values).all() and not len(numbers.bad):
        return _categorical(cells, insist)
    if not len(numbers.bad):
        return _from_numbers(cells, numbers.values, mark, insist)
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
    return _categorical(cells, insist)


def refuse_stray_text(cells: Cells, numbers: Parsed, advice: str, what: str = "a number") -> None:
    """A few words among many numbers are a mistake, and reading the column as categories would hide it."""
    present = numbers.values[~np.isnan(numbers.values)]
    n_bad = len(numbers.bad)
    if not n_bad or len(present) < max(3, n_bad):
        return
    row = numbers.bad[0]
    if n_bad == 1 and row in (0, len(numbers.values) - 1):
        kind = "units" if row == 0 else "totals or notes"
        raise cells.error(row, f"is not {what}, unlike the rest. If this row holds {kind}, remove it. {advice}")
    # A short scale with a word in it, such as 1, 2, 3, "4+", is a set of categories.
    if n_bad <= len(present) / 10 and (n_bad == 1 or len(np.unique(present)) > 12):
        raise cells.error(row, f"is not {what}, unlike the rest. {advice}")


def _holds_lettered_codes(cells: Cells) -> bool:
    """Return whether many different cells are codes such as V57, so that the numbers beside them are codes too."""
    return int(matches(cells.text, r"^[A-Z]{1,2}\d+(\.\d+)?$").sum()) >= _MIN_LETTERED_CODES


def _ignored(name: str, missing: int, note: str) -> Column:
    return Column(name=name, kind="ignored", missing=missing, note=note)


def _from_numbers(cells: Cells, values: Array, mark: str | None, insist: bool) -> tuple[Column, Array]:
    """Numbers may still be dates, codes or ids."""
    if _is_compact_date(values):
        dates = Dates(cells).parse(None)
        if not len(dates.bad):
            return _dated(cells, dates, None)
    if holds_long_codes(cells, values):
        return _categorical(cells, insist)
    if not insist and _is_row_id(cells.name, values):
        return _ignored(cells.name, 0, "row id"), values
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


def _sample(values: Array) -> Array:
    return values[:: math.ceil(len(values) / _SAMPLE)]


def _choose_offset(sample: Array, low: float, high: float) -> float:
    """Return what to subtract from numbers that are large and close together, all of them or all but a few."""
    if min(abs(low), abs(high)) > _FAR_FROM_ZERO * (high - low):
        return low
    inner_low, inner_high = np.quantile(sample[:: math.ceil(len(sample) / 2000)], [0.1, 0.9], method="lower").tolist()
    spread = inner_high - inner_low
    return float(inner_low) if spread > 0 and abs(inner_low) > _FAR_FROM_ZERO * spread else 0.0


def _choose_scale(sample: Array) -> float:
    """Return a power of two that brings tiny or huge numbers near 1. It changes none of their digits."""
    sizes = np.abs(sample[sample != 0])
    if not len(sizes):
        return 1.0
    typical = float(np.quantile(sizes[:: math.ceil(len(sizes) / 2000)], 0.5, method="lower"))
    largest = float(sizes.max())
    if typical > _ORDINARY_SIZES[1]:
        size = typical
    elif largest < _ORDINARY_SIZES[0]:  # beside ordinary numbers, tiny ones are as good as zero
        size = largest
    else:
        return 1.0
    return math.ldexp(1, min(-math.frexp(size)[1], 1023))


def _is_row_id(name: str, values: Array) -> bool:
    """Return whether the numbers count up from 0 or 1, or are whole, all different and named like an id."""
    n_rows = len(values)
    if n_rows >= _MIN_ROWS_TO_JUDGE and values[0] in (0, 1) and values[-1] - values[0] == n_rows - 1:
        return bool((np.diff(values) == 1).all()) or _is_named_id(name, values)
    return _is_named_id(name, values)


def _is_named_id(name: str, values: Array) -> bool:
    return bool(_ID_NAME.search(name) and (values % 1 == 0).all() and len(np.unique(values)) == len(values))


def holds_long_codes(cells: Cells, values: Array) -> bool:
    """Return whether these are whole numbers too long for a float, and so names rather than amounts."""
    if np.nanmax(np.abs(values)) < EXACT_LIMIT:
        return False
    text = cells.text.filter(~cells.is_placeholder)
    if not pc.all(pc.match_substring_regex(text, r"^-?\d+(\.0)?$")).as_py():
        return False
    n_as_floats = len(np.unique(values[~np.isnan(values)]))
    if n_as_floats < 0.9 * len(text):
        return True  # floats would merge them
    # Amounts and times this large are round, or nearly all differ.
    is_round = pc.all(pc.match_substring_regex(text, r"(^0|000)(\.0)?$")).as_py()
    return not is_round and len(text) <= len(values) / 2


def _is_compact_date(values: Array) -> bool:
    """Return whether the numbers are dates such as 20070415."""
    if np.nanmin(values) < 19000000 or np.nanmax(values) > 21001231:
        return False
    present = values[~np.isnan(values)]
    month = present // 100 % 100
    day = present % 100
    possible = (present % 1 == 0) & (month <= 12) & (day <= 31)
    # Round amounts such as 20,000,000 would pass for dates with no month.
    return bool(possible.all() and (month * day > 0).mean() >= 0.5)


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


def _categorical(cells: Cells, insist: bool) -> tuple[Column, Array]:
    name = cells.name
    reader = Levels(cells)
    levels = merge_truth_values(sorted(set(reader.keys) - {""}))
    codes = reader.codes(levels)
    counts = np.bincount(codes[~np.isnan(codes)].astype(np.int64), minlength=len(levels))
    missing = len(codes) - int(counts.sum())
    if len(levels) + bool(missing) < 2:
        return _ignored(name, missing, "constant" if levels else "empty"), codes
    reason = None if insist else _reason_to_set_aside(cells, len(levels), missing)
    if reason:
        return _ignored(name, missing, reason), codes

    gap_levels = PANDAS_GAPS.intersection(levels)
    gap_level = next(iter(gap_levels)) if len(gap_levels) == 1 and not missing else None
    column = Column(
        name=name,
        kind="categorical",
        missing=missing,
        note=_twins(levels),
        levels=tuple(levels),
        gap_level=gap_level,
        n_gap_level=int(counts[levels.index(gap_level)]) if gap_level else 0,
        n_single_levels=int((counts == 1).sum()),
    )
    return column, codes


def _reason_to_set_aside(cells: Cells, n_levels: int, missing: int) -> str | None:
    """Tell ids and free text, in which nearly every cell differs, from categories."""
    n_rows = len(cells.index)
    n_present = n_rows - missing
    n_words = pc.mean(pc.count_substring(cells.text, " ")).as_py() + 1
    distinct_share = n_levels / n_present if n_present >= _MIN_ROWS_TO_JUDGE else 0
    if n_levels == n_rows and (_ID_NAME.search(cells.name) or (distinct_share and n_words < 1.5)):
        return "row id"
    if distinct_share > 0.9 or (distinct_share > 0.5 and n_words >= 4):
        return "free text"
    return None


def _twins(levels: list[str]) -> str:
    """Point out two levels that differ only in spelling. Only the user knows whether `AB` and `Ab` are one thing."""
    for alike in by_meaning(levels[:_MAX_COMPARED]).values():
        if len(alike) > 1:
            return f"{alike[0]!r:.30} and {alike[1]!r:.30} are different levels"
    return ""


def is_named_like_id(name: str) -> bool:
    return bool(_ID_NAME.search(name)) and not name.lower().startswith(("unnamed", "__index"))


def describe_feature(column: Column, values: Array) -> Feature:
    """Say what models need to know about one of a column's features."""
    has_missing = column.missing > 0
    if column.kind == "categorical":
        return Feature(len(column.levels), has_missing=has_missing, many_codes=len(column.levels) > 16)
    sample = _sample(values)
    distinct = np.unique(sample[~np.isnan(sample)])
    repeats = 64 < len(distinct) < len(sample) / 3
    coded = column.kind == "numeric" and repeats and bool((distinct % 1 == 0).all())
    return Feature(binary=len(distinct) <= 2, has_missing=has_missing, many_codes=coded)
