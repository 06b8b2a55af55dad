"""From a spec to a sweep's schema and table."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Prepared:
    spec: TableSpec  # with the task, the metric and the target's exact name filled in, and absolute paths
    schema: Schema
    table: Table
    n_unlabelled: int
    copies: Copies = Copies()  # noqa: RUF009
    notices: tuple[str, ...] = ()  # what the user should know about the files

    @property
    def shape(self) -> Shape:
        return self.table.shape(self.schema.features, len(self.schema.labels))


@dataclass(frozen=True)
class _Understood:
    """One column, and the features that it gives."""

    column: Column
    values: Sequence[Array] = ()
    features: Sequence[Feature] = ()


def prepare(spec: TableSpec, trust: Trust | None = None, *, format_1: Schema | None = None) -> Prepared:
    """Read a sweep's table and deal its folds. With `trust`, the code that the sweep names is checked too.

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
        understood = _understand_columns(sheet, spec, conventions)
        schema = _describe(sheet, spec, target, scorer, conventions, understood)
        features = [values for each in understood for values in each.values]
    schema.candidates(spec.selection)  # which checks its names
    ids = sheet.batch[schema.id] if schema.id else None
    notices = list(sheet.source.notices)
    del sheet
    pa.default_memory_pool().release_unused()  # or the text's memory stays with the process for the whole sweep

    copies = Copies() if format_1 else find_copies(features, rows["y"])
    fold, rows["groups"] = _deal(spec, rows["y"], rows["groups"], copies)
    rows["x"] = stack(features)
    held_out = fold[0] == TEST
    if data.test:
        test_rows, test_notices = _read_test_rows(spec, schema, target, scorer)
        notices += test_notices + _copies_among_test_rows(rows, test_rows, copies)
    else:
        test_rows = {key: rows[key][held_out] for key in ("x", "y", "weights", "groups") if len(rows[key])}
    if held_out.any():
        rows = {key: values[~held_out] for key, values in rows.items() if len(values)}
        ids = None if ids is None else ids.filter(~held_out)
    leaves_out_copies = spec.validation.method == "leave_one_out" and copies.originals is not None
    table = Table(
        **{key: values for key, values in rows.items() if len(values)},
        **{f"test_{key}": values for key, values in test_rows.items()},
        fold=fold[:, ~held_out],
        ids=np.empty(0) if ids is None else pack_ids(ids),
        time_ordered=np.array(spec.validation.method == "time"),
        class_weights=read_class_weights(data, target),
        copies_left_out=np.array([True] if leaves_out_copies else []),
    )
    if trust:
        check_code(spec, trust)
    n_unlabelled = int(np.isnan(target.values).sum())
    return Prepared(spec, schema, table, n_unlabelled, copies, tuple(notices))


def _choose_scorer(spec: TableSpec, target_name: str, target: Target) -> Scorer:
    has_classes = bool(target.labels)
    metric = spec.metric or ("log_loss" if has_classes else "rmse")
    if find_metric(metric).classes not in (None, has_classes):
        fitting = [name for name, known in METRICS.items() if known.classes == has_classes]
        raise InputError(f"The metric {metric} does not fit a {target.task} task. Choose from {', '.join(fitting)}.")
    return Scorer(metric, choose_transform(spec, metric, target_name, target))


def _resolved(spec: TableSpec, target_name: str, target: Target, scorer: Scorer) -> TableSpec:
    """Fill in what was inferred, and make the paths absolute."""
    update = {"target": target_name, "path": str(Path(spec.data.path).absolute())}
    if spec.data.test:
        update["test"] = str(Path(spec.data.test).absolute())
    data = spec.data.model_copy(update=update)
    return spec.model_copy(update={"task": target.task, "metric": scorer.name, "data": data})


def _keep_labelled(
    sheet: Sheet, values: Array, data: Data, scorer: Scorer, read_numbers: Callable[[Cells], Parsed], *, classes: bool
) -> dict[str, Array]:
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


def _understand_columns(sheet: Sheet, spec: TableSpec, conventions: Conventions) -> list[_Understood]:
    """Understand every column but the target."""
    data = spec.data

    def named(role: str, *names: str | None) -> set[str]:
        found = {find_column(name, sheet, role) for name in names if name is not None}
        if data.target in found:
            raise InputError(f"{data.target!r} is the target, so it cannot also be in {role}.")
        return found

    ids = named("id", data.id)
    set_aside = dict.fromkeys(named("drop", *data.drop), "dropped")
    chosen = named("features", *data.features)
    categorical = named("categorical", *data.categorical)
    ordering = named("validation.column", spec.validation.column)
    if spec.validation.method == "group":  # a validated group is never one seen in training, so it could only mislead
        set_aside |= dict.fromkeys(ordering - chosen, "group")
    set_aside |= dict.fromkeys(named("data.weight", data.weight) - chosen, "weight")
    set_aside |= dict.fromkeys(ids, "row id")

    def understand(name: str) -> _Understood:
        if name in set_aside or (chosen and name not in chosen):
            note = set_aside.get(name, "dropped")
            return _Understood(Column(name=name, kind="ignored", missing=sheet.batch[name].null_count, note=note))
        cells = sheet.cells(name)
        column, parsed = infer_column(cells, conventions, categorical=name in categorical, insist=name in chosen)
        if column.kind == "ignored":
            return _Understood(column)
        values = column.expand(parsed)
        return _Understood(column, values, [describe_feature(column, part) for part in values])

    with ThreadPoolExecutor(4) as pool:  # pyarrow and NumPy release the interpreter's lock
        understood = list(pool.map(understand, [name for name in sheet.names if name != data.target]))
    if not any(each.features for each in understood):
        notes = [f"{each.column.name!r} ({each.column.note})" for each in understood[:10]]
        reasons = ", ".join(notes) or "the target is the only one"
        raise InputError(f"{sheet.where} has no column to learn from: {reasons}. data.features keeps a column in.")
    return understood


def _describe(
    sheet: Sheet,
    spec: TableSpec,
    target: Target,
    scorer: Scorer,
    conventions: Conventions,
    understood: list[_Understood],
) -> Schema:
    columns = tuple(each.column for each in understood)
    if spec.data.id is not None:
        id_name: str | None = find_column(spec.data.id, sheet, "id")
    else:
        id_name = next((c.name for c in columns if c.note == "row id" and is_named_like_id(c.name)), None)
    encoding = sheet.source.encoding
    return Schema(
        header=tuple(sheet.names),
        columns=columns,
        features=tuple(feature for each in understood for feature in each.features),
        target=spec.data.target,
        task=target.task,
        labels=target.labels,
        numeric_labels=target.numeric_labels,
        transform=scorer.transform,
        decimal=conventions.decimal,
        separator=sheet.source.separator or ",",
        encoding=None if encoding is None or is_unicode(encoding) else encoding,
        n_rows=len(sheet.batch),
        id=id_name,
        id_named=spec.data.id is not None,
    )


def _deal(spec: TableSpec, y: Array, groups: Array, copies: Copies) -> tuple[Array, Array]:
    """Return each row's fold, and its unit: its group, its rank in time, or its set of copies."""
    classes = spec.task != "regression"
    if copies.originals is None or spec.validation.method == "time":  # rows of one time stay together anyway
        return assign_folds(y, classes, spec.validation, spec.seed, groups if len(groups) else None), groups
    if spec.validation.method == "group":
        groups = join_copied_groups(groups, copies.originals)
        return assign_folds(y, classes, spec.validation, spec.seed, groups), groups
    return assign_folds_to_copies(y, classes, spec.validation, spec.seed, copies.originals)


def _read_test_rows(
    spec: TableSpec, schema: Schema, target: Target, scorer: Scorer
) -> tuple[dict[str, Array], list[str]]:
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
        outside = values <= {"none": -np.inf, "log": 0.0, "log1p": -1e-300}[scorer.transform]
        bad = np.union1d(parsed.bad, np.flatnonzero(outside))
    if len(bad):
        raise cells.error(bad[0], "is not a value that the target can take in training.")
    rows = _keep_labelled(sheet, values, data, scorer, read_numbers, classes=bool(target.labels))
    if len(rows["y"]) < 2:
        raise InputError(f"{sheet.where} has {len(rows['y'])} rows with a target, too few to score.")
    rows["x"] = encoder.encode(sheet)
    rows["groups"] = read_groups(sheet, spec.validation, Conventions(sheet, _date_order_of_time(spec, schema)))
    return rows, [f"In the test rows: {notice}" for notice in encoder.notices]


def _date_order_of_time(spec: TableSpec, schema: Schema) -> str | None:
    """Return the order that training found for the column that puts rows in time, or else the stated one."""
    name = str(spec.validation.column).casefold()
    return next((c.date_order for c in schema.used if c.name.casefold() == name), None) or spec.data.dates


def _copies_among_test_rows(rows: dict[str, Array], test_rows: dict[str, Array], copies: Copies) -> list[str]:
    if copies.expected:
        return []
    training_hashes = hash_rows([*rows["x"].T, rows["y"]])
    n_copied = int(np.isin(hash_rows([*test_rows["x"].T, test_rows["y"]]), training_hashes).sum())
    if not n_copied:
        return []
    return [f"Test rows that are copies of training rows, and so flatter the test score: {n_copied:,}."]
