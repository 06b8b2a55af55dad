"""Rows in memory as a table: a pandas, Polars or Arrow frame, an array, or plain Python values."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from hpo.errors import InputError
from hpo.tabular.data.cells import from_arrow, from_objects
from hpo.tabular.data.header import Expected
from hpo.tabular.spec.types import Format

WHERE = "The data frame"


class Frame:
    """Rows in memory as a `Source`. Columns are known by name whenever they have names. An index is not a column."""

    where = WHERE
    separator: str | None = None
    encoding: str | None = None
    notices: Sequence[str] = ()
    has_fixed_types = True
    n_blank_rows = 0

    def __init__(
        self, rows: Any, expected: Expected | None = None, form: Format | None = None, *, by_position: bool = False
    ) -> None:
        """Convert the rows. With `by_position`, the columns get the expected names, whatever they are called."""
        self.form = form or Format()
        expected = expected or Expected()
        frame = as_frame(rows)
        if isinstance(frame, pd.DataFrame):
            self._columns = [_from_pandas(frame.iloc[:, i]) for i in range(frame.shape[1])]
            labels: list[object] = list(frame.columns)
        else:
            self._columns = [from_arrow(column) for column in frame.columns]
            labels = frame.column_names
        if 0 in frame.shape:
            raise InputError(f"{WHERE} is empty.")

        self._names = [str(label).strip() or f"unnamed {i + 1}" for i, label in enumerate(labels)]
        # pandas numbers the columns of an array from 0. Those are names only if training's columns had them too.
        numbered = labels == list(range(len(labels)))
        named_by_number = isinstance(rows, pd.DataFrame | Mapping) and "0" in expected.names
        if by_position or (numbered and not named_by_number):
            self._names = list(expected.names_for(len(labels)) or self._names)
        repeated = [name for name, count in Counter(self._names).items() if count > 1]
        if repeated:
            raise InputError(f"{WHERE} has several columns named {repeated[0]!r}. Rename them.")

    def read(self) -> pa.Table:
        """Return the whole table."""
        return pa.table(self._columns, self._names)

    def __iter__(self) -> Iterator[pa.Table]:
        yield self.read()


def as_frame(rows: Any) -> pd.DataFrame | pa.Table:
    """Convert another library's frame to Arrow, and anything else to pandas."""
    if isinstance(rows, pd.DataFrame | pa.Table):
        return rows
    import narwhals  # an exported model is always given pandas, and does not need it

    frame = narwhals.from_native(rows, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, narwhals.DataFrame):
        return frame.to_arrow()
    if isinstance(rows, pa.RecordBatch):
        return pa.Table.from_batches([rows])

    if isinstance(rows, pd.Series) and rows.index.inferred_type == "string":
        rows = rows.to_dict()  # one row of a frame
    if isinstance(rows, Mapping) and all(pd.api.types.is_scalar(value) for value in rows.values()):
        rows = [rows]
    try:
        # As objects, whole numbers stay exact beside a gap.
        return pd.DataFrame(rows, dtype=object if isinstance(rows, list | tuple | Mapping) else None)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Expected a data frame, an array, a mapping of columns or a list of rows; this {type(rows).__name__} "
            f"cannot be read as a table: {error}"
        ) from None


def category_names(rows: Any) -> list[str]:
    """Return the columns that a frame itself types as categories. Their values may be numbers."""
    frame = as_frame(rows)
    if isinstance(frame, pd.DataFrame):
        return [str(name).strip() for name in frame.select_dtypes("category")]
    return [field.name.strip() for field in frame.schema if pa.types.is_dictionary(field.type)]


def _from_pandas(values: "pd.Series[Any]") -> pa.Array | pa.ChunkedArray:
    if isinstance(values.dtype, pd.CategoricalDtype):
        codes = values.cat.codes.to_numpy()
        return _from_pandas(values.cat.categories.to_series()).take(pa.array(codes, mask=codes < 0))
    if values.dtype != object:
        try:
            return from_arrow(pa.array(values, from_pandas=True))
        except (pa.ArrowException, TypeError):
            pass  # a type that Arrow lacks, such as sparse or complex numbers
    objects = np.where(values.isna(), None, values.astype(object))  # type: ignore[call-overload]
    return from_objects(objects.tolist())
