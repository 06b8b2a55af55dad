"""Predict a file, batch by batch, and write the output whole or not at all."""

import csv
import tempfile
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hpo.data.read import Reader
from hpo.data.schema import match_name
from hpo.data.sheet import Sheet
from hpo.errors import InputError
from hpo.metrics import Scorer
from hpo.results.blend import combine
from hpo.results.conclude import choose_recipe
from hpo.results.estimate import decided
from hpo.spec.types import Format
from hpo.stores.files import Files
from hpo.stores.ledger import Ledger
from hpo.work.trial import import_family
from trainers import FAMILIES
from trainers.watch import Array

_BATCH_CELLS = 2_000_000
# Text that a spreadsheet would run. Labels such as "-1", "+" and "<=50K" are not, and stay as they are.
_FORMULA = r"^([=@]\S|[=@]\s+\S|[-+].*[(|!])"


class Model:
    """The trials that a sweep delivers, loaded and ready to predict."""

    def __init__(self, ledger: Ledger, choice: str) -> None:
        files = Files(ledger)
        self.recipe, self.schema = choose_recipe(ledger, files, choice), files.schema
        self._scorer = Scorer(ledger.sweep.metric, self.schema.transform)
        self._members = {}
        for trial in (ledger.trials[member] for member in self.recipe.members):
            import_family(trial.model)
            self._members[trial.id] = FAMILIES[trial.model].load(files.checkpoint(trial))

    def predict(self, x: Array) -> Array:
        """Numbers in the target's own units, or (rows, classes) probabilities."""
        batches = np.array_split(x, min(len(x), -(-x.size // _BATCH_CELLS)))
        blends = [combine(self.recipe, {trial: f(batch) for trial, f in self._members.items()}) for batch in batches]
        return self._scorer.to_original(np.concatenate(blends))

    def output(self, sheet: Sheet, proba: bool) -> pa.Table:
        schema, names, columns = self.schema, [], []
        if schema.id and (found := match_name(schema.id, sheet.batch.column_names)):
            ids = sheet.batch[found]
            names, columns = [schema.id], [pc.utf8_trim_whitespace(ids) if pa.types.is_string(ids.type) else ids]
        elif schema.id_named:
            raise InputError(f"{sheet.where} lacks the id column {schema.id!r}.")
        predictions = self.predict(schema.encode(sheet))
        if proba:
            return pa.table([*columns, *predictions.T], [*names, *schema.labels])
        if schema.labels:
            predictions = pa.array(schema.labels).take(decided(self.recipe, predictions).argmax(1))
        return pa.table([*columns, predictions], [*names, schema.target])


def predict_file(
    ledger: Ledger, source: Path, out: Path, form: Format, *, choice: str, proba: bool, progress: Callable[[int], None]
) -> int:
    """Return the number of rows written."""
    data = ledger.sweep.spec.data
    if any(out.exists() and path.exists() and out.samefile(path) for path in (source, Path(data.path))):
        raise InputError(f"The output would overwrite the input table {out}. Choose another name.")
    if out.suffix.lower() not in _WRITERS or out.is_dir():
        raise InputError(f"The output must be a file ending in {', '.join(_WRITERS)}; found {out}.")
    if not out.parent.is_dir():
        raise InputError(f"The output's folder {out.parent} does not exist.")
    if proba and ledger.sweep.spec.task == "regression":
        raise InputError(f"--proba needs classes, and {ledger.name!r} is a regression.")
    model, n_rows = Model(ledger, choice), 0
    schema = model.schema

    def batches() -> Iterator[pa.Table]:
        nonlocal n_rows
        for sheet in Sheet.batches(Reader(source, form, schema.header, schema.positions), schema.decimal):
            yield model.output(sheet, proba)
            progress(n_rows := n_rows + len(sheet.batch))

    outputs = batches()
    if (first := next(outputs, None)) is None:
        raise InputError(f"{source} has no rows of data.")
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".hpo") as scratch:
        _WRITERS[out.suffix.lower()](draft := Path(scratch, out.name), first.schema, chain([first], outputs))
        draft.replace(out)
    return n_rows


def _as_text(column: pa.Array) -> list[object]:
    if pa.types.is_string(column.type):
        column = pc.replace_substring_regex(column, _FORMULA, r"'\1")
    return list(column.to_pylist())


def _write_csv(path: Path, schema: pa.Schema, batches: Iterator[pa.Table]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n", delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        writer.writerow(_as_text(pa.array(schema.names)))
        for batch in batches:
            writer.writerows(zip(*map(_as_text, batch.columns), strict=True))


def _write_parquet(path: Path, schema: pa.Schema, batches: Iterator[pa.Table]) -> None:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for batch in batches:
            writer.write_table(batch)


_WRITERS = {".csv": _write_csv, ".tsv": _write_csv, ".parquet": _write_parquet}
