"""Predict a file, batch by batch."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from hpo.data.read import Reader
from hpo.data.schema import match_name
from hpo.data.sheet import Sheet
from hpo.data.write import check_output, write_table
from hpo.errors import InputError
from hpo.results.conclude import choose_recipe, open_model
from hpo.results.model import Model
from hpo.spec.types import Format
from hpo.stores.files import Files
from hpo.stores.ledger import Ledger
from hpo.work.trial import import_lean


def _output(model: Model, sheet: Sheet, proba: bool) -> pa.Table:
    schema, names, columns = model.schema, [], []
    if schema.id and (found := match_name(schema.id, sheet.batch.column_names)):
        ids = sheet.batch[found]
        names, columns = [schema.id], [pc.utf8_trim_whitespace(ids) if pa.types.is_string(ids.type) else ids]
    elif schema.id_named:
        raise InputError(f"{sheet.where} lacks the id column {schema.id!r}.")
    predictions = model.predict(schema.encode(sheet))
    if proba:
        return pa.table([*columns, *predictions.T], [*names, *schema.labels])
    if schema.labels:
        predictions = pa.array(schema.labels).take(model.recipe.decided(predictions).argmax(1))
    return pa.table([*columns, predictions], [*names, schema.target])


def predict_file(
    ledger: Ledger, source: Path, out: Path, form: Format, *, choice: str, proba: bool, progress: Callable[[int], None]
) -> int:
    """Return the number of rows written."""
    data, files = ledger.sweep.spec.data, Files(ledger)
    check_output(out, (source, data.path, data.test))
    if proba and ledger.sweep.spec.task == "regression":
        raise InputError(f"--proba needs classes, and {ledger.name!r} is a regression.")
    model, n_rows = open_model(ledger, files, choose_recipe(ledger, files, choice)), 0
    import_lean(model.imports, files.trust)
    schema = model.schema

    def batches() -> Iterator[pa.Table]:
        nonlocal n_rows
        for sheet in Sheet.batches(Reader(source, form, schema.header, schema.positions), schema.decimal):
            yield _output(model, sheet, proba)
            progress(n_rows := n_rows + len(sheet.batch))

    outputs = batches()
    if (first := next(outputs, None)) is None:
        raise InputError(f"{source} has no rows of data.")
    write_table(out, first, outputs)
    return n_rows
