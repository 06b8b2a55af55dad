"""One column's cells, whatever they were read from.

A column is held in one of four Arrow types: whole numbers, floats, durations or text. The parsers in `numbers`,
`dates`, `durations` and `levels` work on its distinct cells, so a value that repeats is parsed once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import SupportsInt

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpo.errors import InputError
from trainers.monitor import Array

# What stands for "no value" among numbers or dates. Among words, these are categories like any other.
PLACEHOLDERS = ("", "-", "--", "---", "\u2013", "\u2014", ".", "..", "?", "na", "n/a", "n.a.", "nan", "nat", "null",
                "none", "nil", "<na>", "\\n", "missing", "unknown", "#n/a", "#div/0!", "#value!", "#ref!", "#num!",
                "#name?", "#null!", "inf", "-inf", "+inf", "infinity", "-infinity")  # fmt: skip
EXACT_LIMIT = 2**53  # a float holds every whole number below this
_NEARLY_ALL = 0.9


def matches(text: pa.Array, pattern: str) -> Array:
    """Return a mask of the texts in which the regular expression is found."""
    return np.asarray(pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False))


def from_arrow(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Convert any Arrow column to whole numbers, floats, durations or text."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        values = pa.chunked_array([column]) if isinstance(column, pa.Array) else column
        decoded = [from_arrow(chunk.dictionary).take(chunk.indices) for chunk in values.chunks]
        return pa.chunked_array(decoded)
    if pa.types.is_float16(kind):
        return column.cast(pa.float32())
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_duration(kind):
        return column
    if pa.types.is_decimal(kind) and kind.scale > 0:
        return column.cast(pa.string()).cast(pa.float64())  # the direct cast does not round to the nearest float
    if isinstance(kind, pa.BaseExtensionType) and kind.extension_name.startswith("pandas."):  # periods and intervals
        return pa.array(column.to_pandas().map(str, na_action="ignore"), pa.string(), from_pandas=True)
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        return from_objects(column.to_pylist())
    return column.cast(pa.string())


def from_objects(values: Sequence[object]) -> pa.Array:
    """Convert Python values, with None for a gap, to numbers if they all are, and otherwise to text."""
    kinds = set(map(type, values)) - {type(None)}
    all_numbers = bool not in kinds and all(issubclass(kind, Real) for kind in kinds)
    if all_numbers or kinds in ({str}, {bytes}, {bool}):
        try:
            return from_arrow(pa.array(values))
        except (pa.ArrowException, OverflowError):
            pass  # a whole number that no Arrow type holds exactly, or bytes that are not UTF-8
    return pa.array([_spelled(value) for value in values], pa.string())


def _spelled(value: object) -> str | None:
    if value is None:
        return None
    text = str(value)
    has_three_decimals = text[-4:-3] == "."
    if has_three_decimals and isinstance(value, Real | Decimal):
        return text + "0"  # as text, 1.234 could be taken for a number with a thousands point
    return text


@dataclass(frozen=True)
class Parsed:
    """A column read as numbers, dates or durations."""

    values: Array  # by row; NaN where missing or unreadable
    bad: Array  # the rows that hold something unreadable

    @classmethod
    def clean(cls, values: Array) -> "Parsed":
        """Wrap values of which none was unreadable."""
        return cls(values, np.empty(0, np.int64))


class Cells:
    """A named column, which knows where it came from so that errors can point at a cell."""

    def __init__(self, name: str, column: pa.ChunkedArray, where: str, row_numbers: Array) -> None:
        self.name = name
        self.column = column
        self._where = where
        self._row_numbers = row_numbers

    @property
    def is_text(self) -> bool:
        """Whether the source gave the column as text."""
        return bool(pa.types.is_string(self.column.type))

    @property
    def is_duration(self) -> bool:
        """Whether the source typed the column as durations."""
        return bool(pa.types.is_duration(self.column.type))

    def error(self, row: SupportsInt, problem: str) -> InputError:
        """Make an error that gives the cell's place and content, followed by `problem`."""
        found = self.column[int(row)].as_py()
        place = f"{self._where}, data row {self._row_numbers[int(row)]}, column {self.name!r}"
        return InputError(f"{place}: {found!r:.60} {problem}")

    @cached_property
    def _distinct(self) -> tuple[pa.Array, Array]:
        encoded = self.column.combine_chunks().dictionary_encode(null_encoding="encode")
        text = _as_text(encoded.dictionary).fill_null("")
        unquoted = pc.replace_substring_regex(text, r'^\s+"(.*)"\s*$', r"\1")  # after ", " a parser leaves them on
        return pc.utf8_trim_whitespace(unquoted), encoded.indices.to_numpy()

    @property
    def text(self) -> pa.Array:
        """The distinct cells as trimmed text. A gap is the empty text."""
        return self._distinct[0]

    @property
    def index(self) -> Array:
        """Each row's position in `text`."""
        return self._distinct[1]

    @cached_property
    def is_placeholder(self) -> Array:
        """A mask of the entries of `text` that stand for no value."""
        found = pc.is_in(pc.utf8_lower(self.text), pa.array(PLACEHOLDERS))
        return np.asarray(found.to_numpy(zero_copy_only=False))

    @property
    def blank(self) -> Array:
        """A mask of the rows that are empty or hold a placeholder."""
        return self.is_placeholder[self.index]

    def rows_where(self, marked: Array) -> Array:
        """Return the rows whose entry in `text` is marked."""
        return np.flatnonzero(marked[self.index])

    def by_row(self, values: Array) -> Parsed:
        """Give each row the value of its entry in `text`. NaN is unreadable, unless the cell is a placeholder."""
        unreadable = np.isnan(values) & ~self.is_placeholder
        return Parsed(values[self.index], self.rows_where(unreadable))

    def mostly(self, marked: Array) -> bool:
        """Return whether over nine in ten of the rows that hold something have a marked entry in `text`."""
        if not marked.any():
            return False
        by_row = marked[self.index]
        return bool(by_row[~self.blank].mean() > _NEARLY_ALL)


def to_seconds(durations: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Convert Arrow durations to floats."""
    return pc.divide(durations, pa.scalar(1, pa.duration("s")))


def _as_text(values: pa.Array) -> pa.Array:
    """Convert cells to text. 7.0 is written as 7, so that a code reads the same after a gap has made it a float."""
    if pa.types.is_duration(values.type):
        values = to_seconds(values)
    if not pa.types.is_floating(values.type):
        return values.cast(pa.string())
    floats = values.to_numpy(zero_copy_only=False)
    whole = (np.abs(floats) < EXACT_LIMIT) & (floats == np.floor(floats))
    as_whole = pa.array(np.where(whole, floats, 0).astype(np.int64)).cast(pa.string())
    text = pc.if_else(pa.array(whole), as_whole, values.cast(pa.string()))
    return pc.if_else(pa.array(np.isnan(floats)), None, text)
