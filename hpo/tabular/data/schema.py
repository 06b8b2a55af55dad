"""What each column means. It is settled in training, stored with the sweep, and applied to every later table."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from hpo.errors import InputError, hint
from hpo.tabular.data.header import Expected, match_name
from hpo.tabular.data.levels import PANDAS_GAPS
from hpo.tabular.metrics import Task
from hpo.tabular.spec.types import Selection
from trainers.contract import Feature
from trainers.monitor import Array
from trainers.pipeline import Transform
from trainers.selection import Candidates

DAY = 86_400  # seconds
_HOUR = 3600
_LARGEST = 1e30  # features are clipped to this, which leaves room for float32 arithmetic
_STACKED_ROWS = 4096  # in one block


class Column(BaseModel, frozen=True):
    """How one column is read and turned into features.

    This is part of the stored format. A field that an older sweep lacks has a default that reads its tables as before.
    """

    name: str
    kind: Literal["numeric", "categorical", "datetime", "ignored"]
    missing: int = 0  # rows in training
    note: str = ""

    # Categories.
    levels: tuple[str, ...] = ()
    gap_level: str | None = None  # a level such as NA that a gap is read as, since pandas turns it into one
    n_gap_level: int = 0  # rows in training that had it
    n_single_levels: int = 0  # levels that one row had, which says how many new ones to expect

    # Numbers and dates. A feature is (value - offset) * scale, so that float32 keeps the differences between values.
    offset: float = 0.0
    scale: float = 1.0
    extremes: tuple[float, float] | None = None  # the lowest and the highest number in training
    decimal: str | None = None  # None: the table's
    thousands_points: bool = False  # training wrote 1234 as 1.234
    duration: bool | None = None  # the numbers are seconds. None: not recorded, so numbers and durations both pass
    date_order: str | None = None
    has_time: bool = False

    def expand(self, values: Array) -> list[Array]:
        """Turn parsed values (numbers, level codes or seconds) into float32 feature columns."""
        if self.kind == "datetime":
            return [part.astype(np.float32, copy=False) for part in self._date_parts(values)]
        with np.errstate(over="ignore"):  # an infinity is clipped below
            if self.offset:
                values = values - self.offset
            if self.scale != 1:
                values = values * self.scale
        feature = np.empty(len(values), np.float32)
        return [np.clip(values, -_LARGEST, _LARGEST, out=feature, casting="same_kind")]

    def _date_parts(self, seconds: Array) -> list[Array]:
        """Return elapsed days, month, day, weekday and perhaps hour. A missing date is NaN in each."""
        encoded = pa.array(np.floor(seconds / DAY)).dictionary_encode()  # so that each distinct day is converted once
        distinct = encoded.dictionary.to_numpy()
        index = encoded.indices.to_numpy()
        days = np.nan_to_num(distinct).astype(np.int64)
        months = days.astype("datetime64[D]").astype("datetime64[M]")
        month = months.astype(np.int64) % 12 + 1
        day = days - months.astype("datetime64[D]").astype(np.int64) + 1
        weekday = (days + 3) % 7  # 1970 began on a Thursday

        parts = [(seconds - self.offset) / DAY]
        for part in (month, day, weekday):
            parts.append(np.where(np.isnan(distinct), np.nan, part).astype(np.float32)[index])
        if self.has_time:
            parts.append(seconds % DAY / _HOUR)
        return parts

    @property
    def has_levels_like_gaps(self) -> bool:
        """Whether a gap from `pandas.read_csv` could be either of two things that this column tells apart."""
        return self.gap_level is None and not PANDAS_GAPS.isdisjoint(self.levels)

    @property
    def feature_names(self) -> list[str]:
        """The name of each feature that `expand` returns."""
        if self.kind != "datetime":
            return [self.name]
        parts = ["days", "month", "day", "weekday"]
        if self.has_time:
            parts.append("hour")
        return [f"{self.name} ({part})" for part in parts]


class Schema(BaseModel, frozen=True):
    """The columns, the target and the conventions of a training table. This is part of the stored format."""

    header: tuple[str, ...]  # the training file's columns, in order
    columns: tuple[Column, ...]  # all but the target
    features: tuple[Feature, ...]
    target: str
    task: Task
    labels: tuple[str, ...] = ()  # as first written; with two, the second is the positive one
    numeric_labels: bool = False  # Python callers get them back as numbers
    transform: Transform = "none"
    decimal: str | None = None
    separator: str | None = None  # a table that is not a text file counts as separated by commas. None: not recorded
    encoding: str | None = None  # only if it was not Unicode
    n_rows: int | None = None  # how many rows the columns were inferred from
    id: str | None = None  # the column that labels rows in the output
    id_named: bool = False  # the user named that column; otherwise it was found

    @property
    def in_format_1(self) -> bool:
        """Whether this was stored by the first release, which read some columns and dealt some folds another way."""
        return self.n_rows is None

    @property
    def used(self) -> list[Column]:
        """The columns that become features."""
        return [column for column in self.columns if column.kind != "ignored"]

    @property
    def spans(self) -> list[tuple[Column, range]]:
        """Each used column, with the positions of its features."""
        spans = []
        start = 0
        for column in self.used:
            end = start + len(column.feature_names)
            spans.append((column, range(start, end)))
            start = end
        return spans

    @property
    def expected(self) -> Expected:
        """What a new table should be like. With no header, it has training's columns, with or without the target."""
        without_target = [name for name in self.header if name != self.target]
        return Expected(names=self.header, orders=(self.header, without_target), encoding=self.encoding)

    def candidates(self, selection: Selection | None) -> Candidates:
        """Return the columns that `selection` ranks, and those that it keeps whatever their rank."""
        if selection is None:
            return Candidates()
        names = [column.name for column in self.used]
        kept_names = set()
        for name in selection.keep:
            match = match_name(name, names)
            if not match:
                raise InputError(f"selection.keep: {name!r} is not a feature. {hint(name, names)}")
            kept_names.add(match)
        ranked = []
        kept: list[int] = []
        for column, span in self.spans:
            if column.name in kept_names:
                kept += span
            elif selection.among in ("all", column.kind):
                ranked.append(tuple(span))
        if not ranked:
            raise InputError("selection: no column is left to choose among.")
        return Candidates(tuple(ranked), tuple(kept))


def stack(parts: Sequence[Array]) -> Array:
    """Join feature columns into a row-major matrix, in blocks that stay in cache."""
    matrix = np.empty((len(parts[0]), len(parts)), np.float32)
    for first in range(0, len(matrix), _STACKED_ROWS):
        rows = slice(first, first + _STACKED_ROWS)
        np.stack([part[rows] for part in parts], axis=1, out=matrix[rows])
    return matrix
