"""A pandas data frame as a table, understood just as a file would be."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

from hpo.data.cells import numbers_or_text
from hpo.errors import InputError
from hpo.spec.types import Format


class Frame:
    """An array has no column names, so it gets those of `positions` that are as many. The index is not a column."""

    where, form = "The data frame", Format()
    separator: str | None = None

    def __init__(self, rows: Any, positions: Sequence[Sequence[str]] = ()) -> None:
        self.frame, self.names = (frame := pd.DataFrame(rows)), [str(name).strip() for name in frame.columns]
        if isinstance(frame.columns, pd.RangeIndex):
            self.names = list(next((names for names in positions if len(names) == len(self.names)), self.names))
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise InputError(f"The data frame has several columns named {repeated[0]!r}. Rename them.")
        if frame.empty:
            raise InputError("The data frame is empty.")

    def read(self) -> pa.Table:
        return pa.table([_column(self.frame.iloc[:, i]) for i in range(len(self.names))], self.names)

    def __iter__(self) -> Iterator[pa.Table]:
        yield self.read()


def _column(values: "pd.Series[Any]") -> pa.Array:
    try:
        column = pa.array(values, from_pandas=True)
        column = column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
        return numbers_or_text(column)
    except (pa.ArrowException, OverflowError):  # objects of several types
        return pa.array(values.astype(object).map(str, na_action="ignore"), pa.string(), from_pandas=True)
