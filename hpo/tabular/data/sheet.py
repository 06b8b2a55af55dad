"""A batch of rows, with the place that it came from."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa

from hpo.tabular.data.cells import Cells
from hpo.tabular.spec.types import Format
from trainers.monitor import Array

_TOTALS = {"total", "totals", "total:", "grand total", "sum", "summe", "gesamt", "合计", "总计"}


class Source(Protocol):
    """A file or a data frame, as batches of cells. All but `where` and `form` is known once reading starts."""

    where: str  # its name in messages
    form: Format  # what the user has stated
    separator: str | None  # of a text file
    encoding: str | None  # of a text file
    has_fixed_types: bool  # a column has the same type in every batch
    n_blank_rows: int  # how many empty rows have been left out so far

    @property
    def notices(self) -> Sequence[str]:
        """What had to be assumed in order to read it."""

    def __iter__(self) -> Iterator[pa.Table]:
        """Yield the rows a batch at a time."""

    def read(self) -> pa.Table:
        """Return all the rows at once."""


class Sheet:
    """Some or all of a source's rows."""

    def __init__(self, source: Source, batch: pa.Table, first_row: int = 1) -> None:
        self.source = source
        self.where = source.where
        self.batch = batch
        self.row_numbers = np.arange(first_row, first_row + len(batch))

    @classmethod
    def whole(cls, source: Source) -> "Sheet":
        """Read all rows at once."""
        return cls(source, source.read())

    @classmethod
    def batches(cls, source: Source) -> Iterator["Sheet"]:
        """Read the rows a batch at a time, so that memory stays bounded."""
        first_row = 1
        for batch in filter(len, source):
            yield cls(source, batch, first_row)
            first_row += len(batch)

    @property
    def names(self) -> list[str]:
        """The names of the columns, in order."""
        return list(self.batch.column_names)

    def cells(self, name: str) -> Cells:
        """Return the cells of the column with exactly this name."""
        return Cells(name, self.batch[name], self.where, self.row_numbers)

    def may_hold_numbers(self, name: str) -> bool:
        """Return whether the column may hold numbers. It may not if a source with typed columns calls it text."""
        return self.source.separator is not None or not self.cells(name).is_text

    def refuse_totals_label(self) -> None:
        """Raise if the first cell of the last row calls it a total, and no other row's does."""
        name = self.names[0]
        if len(self.batch) <= 1:
            return
        label = str(self.batch[name][-1].as_py()).strip().lower()
        if label not in _TOTALS:
            return
        cells = self.cells(name)
        if cells.index[-1] not in cells.index[:-1]:
            raise cells.error(len(self.batch) - 1, "marks a row of totals. Remove that row.")

    def keep(self, rows: Array) -> None:
        """Drop the rows that are not marked."""
        self.batch = self.batch.filter(pa.array(rows))
        self.row_numbers = self.row_numbers[rows]
