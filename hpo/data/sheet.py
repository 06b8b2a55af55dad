"""Batches of rows from a file, with what is known so far of how that file writes numbers and dates."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa

from hpo.data.cells import Cells, Parsed, matches
from hpo.spec.types import Format
from trainers.watch import Array

_TOTALS = {"total", "totals", "total:", "grand total", "sum", "summe", "gesamt", "合计", "总计"}
_HEAD_ROWS = 500


class Source(Protocol):
    """A file or a data frame, as batches whose columns are text or numbers."""

    where: str
    form: Format
    separator: str | None  # of a text file, once iteration starts

    def __iter__(self) -> Iterator[pa.Table]: ...
    def read(self) -> pa.Table: ...


@dataclass
class Habits:
    """What earlier batches proved, or else training did. A short last batch may prove nothing itself."""

    decimal: str | None = None
    date_orders: dict[str, str] = field(default_factory=dict)


class Sheet:
    def __init__(self, reader: Source, batch: pa.Table, first_row: int, habits: Habits) -> None:
        self.batch, self.where, self.habits, self._reader = batch, reader.where, habits, reader
        self.row_numbers = np.arange(first_row, first_row + len(batch))
        found = reader.form.decimal or self._proven_decimal() or habits.decimal
        habits.decimal = found or ("." if reader.separator in (",", None) else None)

    @classmethod
    def whole(cls, reader: Source, usual_decimal: str | None = None) -> "Sheet":
        return cls(reader, reader.read(), 1, _habits(reader, usual_decimal))

    @classmethod
    def batches(cls, reader: Source, usual_decimal: str | None) -> Iterator["Sheet"]:
        """For bounded memory."""
        first_row, habits = 1, None
        for batch in filter(len, reader):
            habits = habits or _habits(reader, usual_decimal)
            yield cls(reader, batch, first_row, habits)
            first_row += len(batch)

    def _proven_decimal(self) -> str | None:
        head = self.batch[:_HEAD_ROWS]
        texts = [chunk for column in head.columns if pa.types.is_string(column.type) for chunk in column.chunks]
        # One pass over all cells spares most files a look at each column.
        if not texts or not (
            self._reader.separator == ";"
            or self.habits.decimal == ","
            or matches(pa.concat_arrays(texts).drop_null(), r"\d,\d|\d\.\d{3}\.").any()
        ):
            return None
        votes = [m for name in head.column_names for m in Cells(name, head[name], "", self.row_numbers).decimal_marks()]
        return max(".,", key=votes.count) if votes else None

    def cells(self, name: str) -> Cells:
        return Cells(name, self.batch[name], self.where, self.row_numbers)

    def may_hold_numbers(self, name: str) -> bool:
        """False where the source itself calls the column text."""
        return self._reader.separator is not None or not pa.types.is_string(self.batch[name].type)

    def numbers(self, cells: Cells) -> Parsed:
        stated, european = self._reader.form.decimal is not None, self._reader.separator == ";"
        return cells.numbers(self.habits.decimal, stated=stated, doubt_points=european)

    def dates(self, cells: Cells, usual_order: str | None = None) -> Parsed:
        orders = self.habits.date_orders
        if (proven := cells.date_order()) not in (None, "unsure"):
            orders[cells.name] = str(proven)
        elif order := self._reader.form.dates or orders.get(cells.name) or usual_order:
            orders[cells.name] = order
        return cells.dates(orders.get(cells.name))

    def refuse_totals_label(self) -> None:
        """The first cell of the last row says so, and no other row's does."""
        name = self.batch.column_names[0]
        if len(self.batch) > 1 and str(self.batch[name][-1].as_py()).strip().lower() in _TOTALS:
            cells = self.cells(name)
            if cells.index[-1] not in cells.index[:-1]:
                raise cells.error(len(self.batch) - 1, "marks a row of totals. Remove that row.")

    def keep(self, rows: Array) -> None:
        self.batch, self.row_numbers = self.batch.filter(pa.array(rows)), self.row_numbers[rows]


def _habits(reader: Source, usual_decimal: str | None) -> Habits:
    """Training's decimal mark carries over only to a file whose separator leaves the question open."""
    return Habits(None if reader.separator in (",", None) else usual_decimal)
