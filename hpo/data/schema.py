"""What each column means. It is settled in training, stored with the sweep, and applied to every later file."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from hpo.data.cells import Cells
from hpo.data.sheet import Sheet
from hpo.errors import InputError, hint
from hpo.metrics import Task
from hpo.spec.types import Selection
from trainers.contract import Feature
from trainers.pipeline import Transform
from trainers.selection import Candidates
from trainers.watch import Array

_DAY = 86_400
_LARGEST = 1e30  # room for float32 arithmetic


class Column(BaseModel, frozen=True):
    name: str
    kind: Literal["numeric", "categorical", "datetime", "ignored"]
    missing: int = 0
    note: str = ""
    levels: tuple[str, ...] = ()
    offset: float = 0.0  # taken off large numbers, so that float32 keeps their differences
    date_order: str | None = None
    has_time: bool = False

    def expand(self, values: Array) -> list[Array]:
        """Parsed values (numbers, level codes or seconds) as feature columns."""
        if self.kind != "datetime":
            shifted = values - self.offset if self.offset else values
            return [np.clip(shifted, -_LARGEST, _LARGEST, out=np.empty(len(values), np.float32), casting="same_kind")]
        # The calendar is worked out once for each distinct day. A missing date stays NaN.
        encoded = pa.array(np.floor(values / _DAY)).dictionary_encode()
        distinct, index = encoded.dictionary.to_numpy(), encoded.indices.to_numpy()
        days = np.nan_to_num(distinct).astype(np.int64)
        months = days.astype("datetime64[D]").astype("datetime64[M]")
        calendar = [months.astype(np.int64) % 12 + 1, days - months.astype("datetime64[D]").astype(np.int64) + 1]
        calendar.append((days + 3) % 7)  # 1970 began on Thursday
        parts = [np.where(np.isnan(distinct), np.nan, part).astype(np.float32)[index] for part in calendar]
        parts = [(values - self.offset) / _DAY, *parts, *([values % _DAY / 3600] if self.has_time else [])]
        return [part.astype(np.float32, copy=False) for part in parts]

    @property
    def feature_names(self) -> list[str]:
        parts = ["days", "month", "day", "weekday", *["hour"] * self.has_time]
        return [f"{self.name} ({part})" for part in parts] if self.kind == "datetime" else [self.name]

    def parse(self, sheet: Sheet, cells: Cells) -> Array:
        if self.kind == "categorical":
            return cells.codes(self.levels)
        parsed = sheet.dates(cells, self.date_order) if self.kind == "datetime" else sheet.numbers(cells)
        if len(parsed.bad):
            what = "dates" if self.kind == "datetime" else "numbers"
            raise cells.error(parsed.bad[0], f"cannot be read, and this column held {what} in training.")
        return parsed.values


class Schema(BaseModel, frozen=True):
    header: tuple[str, ...]  # the training file's columns, in order
    columns: tuple[Column, ...]  # all but the target
    features: tuple[Feature, ...]
    target: str
    task: Task
    labels: tuple[str, ...] = ()  # as first written; with two, the second is the positive one
    numeric_labels: bool = False  # Python callers get them back as numbers
    transform: Transform = "none"
    decimal: str | None = None
    id: str | None = None
    id_named: bool = False  # by the user, rather than found

    @property
    def used(self) -> list[Column]:
        return [column for column in self.columns if column.kind != "ignored"]

    @property
    def spans(self) -> list[tuple[Column, range]]:
        """Each used column, with its features."""
        ends = accumulate(len(column.feature_names) for column in self.used)
        return [(c, range(end - len(c.feature_names), end)) for c, end in zip(self.used, ends, strict=True)]

    def candidates(self, selection: Selection | None) -> Candidates:
        if selection is None:
            return Candidates()
        names = [column.name for column in self.used]
        if unknown := [name for name in selection.keep if not match_name(name, names)]:
            raise InputError(f"selection.keep: {unknown[0]!r} is not a feature. {hint(unknown[0], names)}")
        kept = {match_name(name, names) for name in selection.keep}
        others = [(column, span) for column, span in self.spans if column.name not in kept]
        ranked = tuple(tuple(span) for column, span in others if selection.among in ("all", column.kind))
        if not ranked:
            raise InputError("selection: no column is left to choose among.")
        return Candidates(ranked, tuple(i for column, span in self.spans if column.name in kept for i in span))

    @property
    def positions(self) -> list[list[str]]:
        """What the columns of a file with no header are: those of training, with or without the target."""
        return [list(self.header), [name for name in self.header if name != self.target]]

    def encode(self, sheet: Sheet) -> Array:
        """(rows, features) float32."""
        names = sheet.batch.column_names
        if not any(column.name == names[0] and column.levels for column in self.used):
            sheet.refuse_totals_label()
        found = {column.name: match_name(column.name, names) for column in self.used}
        if absent := [name for name, match in found.items() if match is None]:
            others = [name for name in names if name not in self.header]
            advice = hint(absent[0], others) if others and len(absent) < len(found) else ""
            advice = (
                advice
                if advice.startswith("Did")
                else "If it has no header, say so with --no-header." * (len(absent) == len(found))
            )
            listed = ", ".join(map(repr, absent[:10])) + (", ..." if len(absent) > 10 else "")
            raise InputError(f"{sheet.where} lacks columns that the model was trained on: {listed}. {advice}".strip())
        parts = [
            part
            for column in self.used
            for part in column.expand(column.parse(sheet, sheet.cells(str(found[column.name]))))
        ]
        return stack(parts)


def stack(parts: Sequence[Array]) -> Array:
    """Columns as a row-major matrix, filled in blocks that stay in cache."""
    matrix, step = np.empty((len(parts[0]), len(parts)), np.float32), 4096
    for first in range(0, len(matrix), step):
        np.stack([part[first : first + step] for part in parts], 1, out=matrix[first : first + step])
    return matrix


def match_name(name: str, names: Sequence[str]) -> str | None:
    """`name` itself, or the only one of `names` that differs from it just in case."""
    if name in names:
        return name
    same = [candidate for candidate in names if candidate.casefold() == name.strip().casefold()]
    return same[0] if len(same) == 1 else None
