"""Read cells as lengths of time, in seconds."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpo.tabular.data.cells import Cells, Parsed, matches, to_seconds
from trainers.monitor import Array

_AMOUNT = r"\d+(?:\.\d+)?"
# As pandas, Python and spreadsheets write them: "2 days 03:04:05", "-1 day, 23:00:00", "2 days" or "3:04:05".
_CLOCK = (
    r"^(?P<sign>-?)(?:(?P<days>\d+) days?,? ?\+?)?"
    r"(?:(?P<hours>\d+):(?P<minutes>[0-5]\d):(?P<seconds>[0-5]\d(?:\.\d+)?))?$"
)
# ISO 8601, without years and months, which have no fixed length: "P2DT3H4M5S".
_ISO = (
    rf"^(?P<sign>-?)P(?:(?P<weeks>{_AMOUNT})W)?(?:(?P<days>-?{_AMOUNT})D)?"
    rf"(?:T(?:(?P<hours>{_AMOUNT})H)?(?:(?P<minutes>{_AMOUNT})M)?(?:(?P<seconds>{_AMOUNT})S)?)?$"
)
_SECONDS = {"weeks": 604_800, "days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}


def likely_durations(cells: Cells) -> bool:
    """Return whether nearly every cell has the form of a duration."""
    if cells.is_duration:
        return True
    return cells.mostly(_has_form(cells.text, _CLOCK) | _has_form(cells.text, _ISO))


def parse_durations(cells: Cells) -> Parsed:
    """Read seconds. A bare number is unreadable, because it has no unit."""
    if cells.is_duration:
        return Parsed.clean(to_seconds(cells.column).to_numpy())
    clock = _seconds(cells.text, _CLOCK)
    iso = _seconds(cells.text, _ISO)
    return cells.by_row(np.where(np.isnan(clock), iso, clock))


def _has_form(text: pa.Array, pattern: str) -> Array:
    """Return a mask of the texts that match. Every part of a pattern is optional, so a digit is required too."""
    return np.asarray(matches(text, pattern) & matches(text, r"\d"))


def _seconds(text: pa.Array, pattern: str) -> Array:
    """Return the length of each text that has this form, and NaN for the others."""
    found = pc.extract_regex(text, pattern)
    parts = {}
    for unit in _SECONDS:
        if f"<{unit}>" in pattern:
            digits = pc.struct_field(found, unit)
            amounts = pc.replace_substring_regex(digits, "^$", "0").cast(pa.float64())
            parts[unit] = amounts.to_numpy(zero_copy_only=False) * _SECONDS[unit]
    total = np.sum(list(parts.values()), axis=0)
    negated = -total
    if pattern == _CLOCK:  # in "-1 days +23:00:00", only the days are negative
        negated = np.where(parts["days"] > 0, total - 2 * parts["days"], negated)
    signed = np.where(matches(text, "^-"), negated, total)
    return np.where(_has_form(text, pattern), signed, np.nan)
