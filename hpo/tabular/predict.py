"""Predict a file, batch by batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from hpo.errors import InputError
from hpo.tabular.data.drift import Drift
from hpo.tabular.data.encoder import Encoder
from hpo.tabular.data.header import match_name
from hpo.tabular.data.read import Reader
from hpo.tabular.data.sheet import Sheet
from hpo.tabular.data.write import check_output, write_table
from hpo.tabular.finalize import choose_ensemble, open_model
from hpo.tabular.imports import import_lean
from hpo.tabular.results.model import Model
from hpo.tabular.spec.types import Format
from hpo.tabular.stored import StoredTable


@dataclass(frozen=True)
class Written:
    """How predicting a file went."""

    n_rows: int
    notices: list[str]  # for people; they include the drift
    drift: list[Drift]


def predict_file(
    stored: StoredTable,
    source: Path,
    out: Path,
    form: Format,
    *,
    choice: str,
    proba: bool,
    progress: Callable[[int], None],
) -> Written:
    """Write a prediction for each row of `source` to `out`. `progress` gets the number of rows done."""
    spec = stored.sweep.spec
    check_output(out, (source, spec.data.path, spec.data.test))
    if proba and spec.task == "regression":
        raise InputError(f"--proba needs classes, and {spec.name!r} is a regression.")
    model = open_model(stored, choose_ensemble(stored, choice))
    import_lean(model.imports, stored.folder.trust)
    reader = Reader(source, form, model.schema.expected)
    encoder = Encoder(model.schema, reader)
    n_rows = 0

    def outputs() -> Iterator[pa.Table]:
        nonlocal n_rows
        for sheet in Sheet.batches(reader):
            yield _output(model, encoder, sheet, proba)
            n_rows += len(sheet.batch)
            progress(n_rows)

    batches = outputs()
    first = next(batches, None)
    if first is None:
        raise InputError(f"{source} has no rows of data.")
    write_table(out, first, batches)
    return Written(n_rows, encoder.notices, encoder.drift.findings())


def _output(model: Model, encoder: Encoder, sheet: Sheet, proba: bool) -> pa.Table:
    schema = model.schema
    columns = _ids(model, sheet)
    predictions = model.predict(encoder.encode(sheet))
    if proba:
        columns += zip(schema.labels, predictions.T, strict=True)
    elif schema.labels:
        columns.append((schema.target, pa.array(schema.labels).take(model.ensemble.labels(predictions))))
    else:
        columns.append((schema.target, predictions))
    return pa.table([values for _, values in columns], [name for name, _ in columns])


def _ids(model: Model, sheet: Sheet) -> list[tuple[str, object]]:
    """Return the id column with its name, if there is one."""
    schema = model.schema
    found = match_name(schema.id, sheet.names) if schema.id else None
    if found is None:
        if schema.id_named:
            raise InputError(f"{sheet.where} lacks the id column {schema.id!r}.")
        return []
    ids = sheet.batch[found]
    if pa.types.is_string(ids.type):
        ids = pc.utf8_trim_whitespace(ids)
    elif not sheet.source.has_fixed_types:
        cells = sheet.cells(found)
        ids = cells.text.take(cells.index)  # a later batch may hold words
    return [(str(schema.id), ids)]
