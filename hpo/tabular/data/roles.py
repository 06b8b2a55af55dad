"""Read the columns that are neither the target nor features: weights, groups, times and ids."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpo.errors import InputError, hint
from hpo.tabular.data.cells import Cells, Parsed
from hpo.tabular.data.conventions import Conventions
from hpo.tabular.data.header import match_name
from hpo.tabular.data.infer import infer_column
from hpo.tabular.data.sheet import Sheet
from hpo.tabular.data.target import Target
from hpo.tabular.spec.types import Data, Validation
from trainers.monitor import Array

_ID_SCHEMA = pa.schema([("id", pa.string())])


def find_column(name: str, sheet: Sheet, role: str) -> str:
    """Return the sheet's own spelling of a column name. If there is none, the error names the column's `role`."""
    match = match_name(name, sheet.names)
    if match is None:
        advice = hint(name, sheet.names)
        if role == "target" and not advice.startswith("Did you mean"):
            advice += " If the file has no header, give --no-header and the column's number."
        raise InputError(f"{sheet.where} has no column {name!r} ({role}). {advice}")
    return match


def read_weights(sheet: Sheet, data: Data, labelled: Array, read_numbers: Callable[[Cells], Parsed]) -> Array:
    """Return each row's weight, or an empty array if there are none. A row that is not `labelled` needs none."""
    if data.weight is None:
        return np.empty(0)
    cells = sheet.cells(find_column(data.weight, sheet, "data.weight"))
    weights = read_numbers(cells).values
    is_valid = weights >= 0  # false for NaN too
    bad = np.flatnonzero(labelled & ~is_valid)
    if len(bad):
        raise cells.error(bad[0], "is not a weight: expected a number of 0 or more.")
    return weights


def read_groups(sheet: Sheet, validation: Validation, conventions: Conventions) -> Array:
    """Return each row's group, or its rank in time, or an empty array if the rows are independent."""
    if validation.column is None:
        return np.empty(0)
    cells = sheet.cells(find_column(validation.column, sheet, "validation.column"))
    in_time = validation.method == "time"
    column, values = infer_column(cells, conventions, categorical=not in_time, always_keep=True)
    if in_time and column.kind == "categorical":
        parsed = conventions.numbers(cells)  # nanoseconds since 1970 have so many digits that they pass for codes
        if len(parsed.bad):
            raise cells.error(parsed.bad[0], "is neither a date nor a number, so the rows cannot be put in time order.")
        values = parsed.values
    missing = np.flatnonzero(np.isnan(values))
    if len(missing):
        raise cells.error(missing[0], f"leaves the row's {validation.method} unknown. Fill it in or remove the row.")
    _, ranks = np.unique(values, return_inverse=True)
    return ranks.astype(np.int32)


def pack_ids(column: pa.ChunkedArray) -> Array:
    """Return ids as bytes that a `Table` can hold, with no Python object for each."""
    ids = column.cast(pa.string()).combine_chunks()
    batch = pa.record_batch([ids], _ID_SCHEMA)
    return np.frombuffer(batch.serialize(), np.uint8)


def unpack_ids(packed: Array) -> pa.Array:
    """Return the ids that `pack_ids` packed, as trimmed text."""
    ids = pa.ipc.read_record_batch(pa.py_buffer(packed), _ID_SCHEMA)[0]
    ids.validate(full=True)
    return pc.utf8_trim_whitespace(ids)


def read_class_weights(data: Data, target: Target) -> Array:
    """Return each class's weight: NaN for each if they are to be balanced, or an empty array if there are none."""
    if data.class_weight is None:
        return np.empty(0)
    if not target.labels:
        raise InputError("data.class_weight needs classes, and this is a regression. data.weight weighs rows.")
    if isinstance(data.class_weight, str):  # "balanced"
        return np.full(len(target.labels), np.nan)
    weights = np.ones(len(target.labels))
    for label, weight in data.class_weight.items():
        match = match_name(label, target.labels)
        if match is None:
            raise InputError(f"data.class_weight: there is no class {label!r}. {hint(label, target.labels)}")
        weights[target.labels.index(match)] = weight
    return weights
