"""Read the table that a spec names, and turn it into a sweep's schema, arrays and folds."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from hpo.errors import InputError
from hpo.tabular.data.cells import Cells, Parsed
from hpo.tabular.data.conventions import Conventions
from hpo.tabular.data.copies import Copies, find_copies, hash_rows, join_copied_groups
from hpo.tabular.data.decoding import is_unicode
from hpo.tabular.data.encoder import Encoder
from hpo.tabular.data.folds import assign_folds, assign_folds_to_copies
from hpo.tabular.data.header import Expected
from hpo.tabular.data.infer import describe_feature, infer_column, is_named_like_id
from hpo.tabular.data.levels import Levels
from hpo.tabular.data.read import Reader
from hpo.tabular.data.roles import find_column, pack_ids, read_class_weights, read_groups, read_weights
from hpo.tabular.data.schema import Column, Schema, stack
from hpo.tabular.data.sheet import Sheet
from hpo.tabular.data.table import TEST, Table
from hpo.tabular.data.target import Target, choose_transform, read_target
from hpo.tabular.metrics import METRICS, Scorer, find_metric
from hpo.tabular.spec.code import check_code
from hpo.tabular.spec.types import Data, TableSpec
from hpo.trust import Trust
from trainers.contract import Feature, Shape
from trainers.monitor import Array

_N_THREADS = 4  # that infer columns; pyarrow and NumPy release the interpreter's lock
_TEST_FIELDS = ("x", "y", "weights", "groups")  # the fields of `Table` that also exist for the test rows
_TARGET_FLOORS = {"none": -np.inf, "log": 0.0, "log1p": -1e-300}  # by transform; a target must lie above it

# Arrays with an entry for each row, under their names in `Table`. An empty one is absent.
_RowArrays = dict[str, Array]


@dataclass(frozen=True)
class Prepared:
    """A table that is ready for a sweep, with what was found while reading it."""

    spec: TableSpec  # with the task, the metric and the target's exact name filled in, and absolute paths
    schema: Schema
    table: Table
    n_unlabelled: int  # rows that were dropped for having no target
    copies: Copies = field(default_factory=Copies)
    notices: tuple[str, ...] = ()  # what the user should know about the files

    @property
    def shape(self) -> Shape:
        """The sizes from which model families choose their search spaces."""
        return self.table.shape(self.schema.features, len(self.schema.labels))


@dataclass(frozen=True)
class _InferredColumn:
    """One column, and the features that it gives."""

    column: Column
    values: Sequence[Array] = ()
    features: Sequence[Feature] = ()


def prepare(spec: TableSpec, trust: Trust | None = None, *, format_1: Schema | None = None) -> Prepared:
    """Read a sweep's table and assign its folds. With `trust`, the code that the sweep names is checked too.

    `format_1` is the schema of a sweep stored in that format. The table is then made as that sweep's was: with its
    reading of the columns, and with folds that take no account of copies.
    """
    data = spec.data
    sheet = Sheet.whole(Reader(Path(data.path), data, Expected([data.target])))
    target_name = find_column(data.target, sheet, "target")
    sheet.refuse_totals_label()
    conventions = Conventions(sheet)
    target = read_target(sheet, target_name, spec, conventions)
    scorer = _choose_scorer(spec, target_name, target)
    spec = _resolved(spec, target_name, target, scorer)

    rows = _keep_labelled(sheet, target.values, data, scorer, conventions.numbers, classes=bool(target.labels))
    rows["groups"] = read_groups(sheet, spec.validation, conventions)
    rows["row_numbers"] = sheet.row_numbers.astype(np.int32)
    if format_1:
        schema = format_1.model_copy(update={"header": tuple(sheet.names), "labels": target.labels})
        features = list(Encoder(format_1, sheet.source).encode(sheet).T)
    else:
        inferred = _infer_columns(sheet, spec, conventions)
        schema = _build_schema(sheet, spec, target, scorer, conventions, inferred)
        features = [values for each in inferred for values in each.values]
    schema.candidates(spec.selection)  # raises if the selection names an unknown column
    ids = sheet.batch[schema.id] if schema.id else None
    notices = list(sheet.source.notices)
    del sheet
    pa.default_memory_pool().release_unused()  # or the text's memory stays with the process for the whole sweep

    copies = Copies() if format_1 else find_copies(features, rows["y"])
    fold, rows["groups"] = _assign_folds(spec, rows["y"], rows["groups"], copies)
    rows["x"] = stack(features)
    test_rows = None
    if data.test:
        test_rows, test_notices = _read_test_rows(spec, schema, target, scorer)
        notices += test_notices
        notices += _copies_among_test_rows(rows, test_rows, copies)
    table = _build_table(spec, target, rows, test_rows, fold, ids, copies)
    if trust:
        check_code(spec, trust)
    n_unlabelled = int(np.isnan(target.values).sum())
    return Prepared(spec, schema, table, n_unlabelled, copies, tuple(notices))


def _build_table(
    spec: TableSpec,
    target: Target,
    rows: _RowArrays,
    test_rows: _RowArrays | None,
    fold: Array,
    ids: pa.ChunkedArray | None,
    copies: Copies,
) -> Table:
    """Return the table. Without `test_rows` from a file of their own, its test rows are those that `fold` holds out."""
    rows = {name: values for name, values in rows.items() if len(values)}
    held_out = fold[0] == TEST
    if test_rows is None:
        test_rows = {name: rows[name][held_out] for name in _TEST_FIELDS if name in rows}
    if held_out.any():
        rows = {name: values[~held_out] for name, values in rows.items()}
        if ids is not None:
            ids = ids.filter(~held_out)
    leaves_out_copies = spec.validation.method == "leave_one_out" and copies.originals is not None
    return Table(
        **rows,
        **{f"test_{name}": values for name, values in test_rows.items()},
        fold=fold[:, ~held_out],
        ids=np.empty(0) if ids is None else pack_ids(ids),
        time_ordered=np.array(spec.validation.method == "time"),
        class_weights=read_class_weights(spec.data, target),
        copies_left_out=np.array([True] if leaves_out_copies else []),
    )


def _choose_scorer(spec: TableSpec, target_name: str, target: Target) -> Scorer:
    has_classes = bool(target.labels)
    metric = spec.metric or ("log_loss" if has_classes else "rmse")
    if find_metric(metric).classes not in (None, has_classes):
        fitting = [name for name, known in METRICS.items() if known.classes == has_classes]
        raise InputError(f"The metric {metric} does not fit a {target.task} task. Choose from {', '.join(fitting)}.")
    return Scorer(metric, choose_transform(spec, metric, target_name, target))


def _resolved(spec: TableSpec, target_name: str, target: Target, scorer: Scorer) -> TableSpec:
    """Return the spec with what was inferred filled in, and with absolute paths."""
    update = {"target": target_name, "path": str(Path(spec.data.path).absolute())}
    if spec.data.test:
        update["test"] = str(Path(spec.data.test).absolute())
    data = spec.data.model_copy(update=update)
    return spec.model_copy(update={"task": target.task, "metric": scorer.name, "data": data})


def _keep_labelled(
    sheet: Sheet, values: Array, data: Data, scorer: Scorer, read_numbers: Callable[[Cells], Parsed], *, classes: bool
) -> _RowArrays:
    """Drop the sheet's rows that have no target or no weight. Return the others' `y` for training, and `weights`."""
    known = ~np.isnan(values)
    weights = read_weights(sheet, data, known, read_numbers)
    if len(weights):
        known &= weights > 0
        weights = weights[known]
        if not known.any():
            raise InputError(f"{sheet.where}: every weight in {data.weight!r} is 0.")
    if not known.all():
        sheet.keep(known)
    y = values[known].astype(np.int64) if classes else scorer.to_training(values[known])
    return {"y": y, "weights": weights}


def _infer_columns(sheet: Sheet, spec: TableSpec, conventions: Conventions) -> list[_InferredColumn]:
    """Infer what every column but the target holds, and turn it into features."""
    data = spec.data

    def named(role: str, *names: str | None) -> set[str]:
        """Return the sheet's spellings of the columns that the user gave this role."""
        found = {find_column(name, sheet, role) for name in names if name is not None}
        if data.target in found:
            raise InputError(f"{data.target!r} is the target, so it cannot also be in {role}.")
        return found

    ids = named("id", data.id)
    dropped = named("drop", *data.drop)
    chosen = named("features", *data.features)
    categorical = named("categorical", *data.categorical)
    validated_by = named("validation.column", spec.validation.column)
    weights = named("data.weight", data.weight)

    set_aside = dict.fromkeys(dropped, "dropped")  # column -> the note that says why
    if spec.validation.method == "group":  # a validated group is never one seen in training, so it could only mislead
        set_aside |= dict.fromkeys(validated_by - chosen, "group")
    set_aside |= dict.fromkeys(weights - chosen, "weight")
    set_aside |= dict.fromkeys(ids, "row id")

    def infer(name: str) -> _InferredColumn:
        if name in set_aside or (chosen and name not in chosen):
            note = set_aside.get(name, "dropped")
            column = Column(name=name, kind="ignored", missing=sheet.batch[name].null_count, note=note)
            return _InferredColumn(column)
        cells = sheet.cells(name)
        column, parsed = infer_column(cells, conventions, categorical=name in categorical, always_keep=name in chosen)
        if column.kind == "ignored":
            return _InferredColumn(column)
        values = column.expand(parsed)
        return _InferredColumn(column, values, [describe_feature(column, part) for part in values])

    names = [name for name in sheet.names if name != data.target]
    with ThreadPoolExecutor(_N_THREADS) as pool:
        inferred = list(pool.map(infer, names))
    if not any(each.features for each in inferred):
        notes = [f"{each.column.name!r} ({each.column.note})" for each in inferred[:10]]
        reasons = ", ".join(notes) or "the target is the only one"
        raise InputError(f"{sheet.where} has no column to learn from: {reasons}. data.features keeps a column in.")
    return inferred


def _build_schema(
    sheet: Sheet,
    spec: TableSpec,
    target: Target,
    scorer: Scorer,
    conventions: Conventions,
    inferred: list[_InferredColumn],
) -> Schema:
    columns = tuple(each.column for each in inferred)
    encoding = sheet.source.encoding
    return Schema(
        header=tuple(sheet.names),
        columns=columns,
        features=tuple(feature for each in inferred for feature in each.features),
        target=spec.data.target,
        task=target.task,
        labels=target.labels,
        numeric_labels=target.numeric_labels,
        transform=scorer.transform,
        decimal=conventions.decimal,
        separator=sheet.source.separator or ",",
        encoding=None if encoding is None or is_unicode(encoding) else encoding,
        n_rows=len(sheet.batch),
        id=_find_id(sheet, spec.data, columns),
        id_named=spec.data.id is not None,
    )


def _find_id(sheet: Sheet, data: Data, columns: Sequence[Column]) -> str | None:
    """Return the column that the user named as the id, or else the first that both looks and is named like one."""
    if data.id is not None:
        return find_column(data.id, sheet, "id")
    for column in columns:
        if column.note == "row id" and is_named_like_id(column.name):
            return column.name
    return None


def _assign_folds(spec: TableSpec, y: Array, groups: Array, copies: Copies) -> tuple[Array, Array]:
    """Return the values of `Table.fold` and `Table.groups`, keeping the copies of a row in one fold."""
    validation = spec.validation
    classes = spec.task != "regression"
    if copies.originals is not None and validation.method != "time":  # rows of one time stay together anyway
        if validation.method != "group":
            return assign_folds_to_copies(y, validation, spec.seed, copies.originals, classes=classes)
        groups = join_copied_groups(groups, copies.originals)
    fold = assign_folds(y, validation, spec.seed, groups if len(groups) else None, classes=classes)
    return fold, groups


def _read_test_rows(spec: TableSpec, schema: Schema, target: Target, scorer: Scorer) -> tuple[_RowArrays, list[str]]:
    """Read `data.test` as any new table is. Return its arrays, and what the user should know about it."""
    data = spec.data
    form = data.model_copy(update={"dates": None})  # the schema has each column's own order
    sheet = Sheet.whole(Reader(Path(str(data.test)), form, schema.expected))
    encoder = Encoder(schema, sheet.source)
    cells = sheet.cells(find_column(schema.target, sheet, "data.test is scored, so it needs the target"))
    read_numbers = encoder.reader_of_numbers(sheet)
    if target.labels:
        values = Levels(cells).codes(target.keys)
        bad = np.flatnonzero(np.isnan(values) & ~cells.blank)
    else:
        parsed = read_numbers(cells)
        values = parsed.values
        outside = values <= _TARGET_FLOORS[scorer.transform]
        bad = np.union1d(parsed.bad, np.flatnonzero(outside))
    if len(bad):
        raise cells.error(bad[0], "is not a value that the target can take in training.")
    rows = _keep_labelled(sheet, values, data, scorer, read_numbers, classes=bool(target.labels))
    if len(rows["y"]) < 2:
        raise InputError(f"{sheet.where} has {len(rows['y'])} rows with a target, too few to score.")
    rows["x"] = encoder.encode(sheet)
    conventions = Conventions(sheet, _date_order_of_time(spec, schema))
    rows["groups"] = read_groups(sheet, spec.validation, conventions)
    return rows, [f"In the test rows: {notice}" for notice in encoder.notices]


def _date_order_of_time(spec: TableSpec, schema: Schema) -> str | None:
    """Return the order that training found for the column that puts rows in time, or else the stated one."""
    name = str(spec.validation.column).casefold()
    for column in schema.used:
        if column.name.casefold() == name:
            return column.date_order or spec.data.dates
    return spec.data.dates


def _copies_among_test_rows(rows: _RowArrays, test_rows: _RowArrays, copies: Copies) -> list[str]:
    """Return a notice if test rows repeat training rows, unless repeats are to be expected in this table."""
    if copies.expected:
        return []
    training_hashes = hash_rows([*rows["x"].T, rows["y"]])
    test_hashes = hash_rows([*test_rows["x"].T, test_rows["y"]])
    n_copied = int(np.isin(test_hashes, training_hashes).sum())
    if not n_copied:
        return []
    return [f"Test rows that are copies of training rows, and so flatter the test score: {n_copied:,}."]
