"""From a spec to a sweep's schema and table."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from hpo.data.folds import assign_folds
from hpo.data.infer import describe_feature, infer_column, is_named_like_id
from hpo.data.read import Reader
from hpo.data.roles import find_column, pack_ids, read_class_weights, read_units, read_weights
from hpo.data.schema import Column, Schema, stack
from hpo.data.sheet import Sheet
from hpo.data.table import TEST, Table
from hpo.data.target import Target, choose_transform, read_target
from hpo.errors import InputError
from hpo.metrics import METRICS, Scorer, find_metric
from hpo.spec.code import check_code
from hpo.spec.types import Data, Spec
from hpo.trust import Trust
from trainers.contract import Feature, Shape
from trainers.watch import Array


@dataclass(frozen=True)
class Prepared:
    spec: Spec  # with the task, the metric and the target's exact name filled in, and absolute paths
    schema: Schema
    table: Table
    n_unlabelled: int

    @property
    def shape(self) -> Shape:
        return self.table.shape(self.schema.features, len(self.schema.labels))


def prepare(spec: Spec, trust: Trust | None = None) -> Prepared:
    """With `trust`, the code that the sweep names is checked too."""
    data = spec.data
    sheet = Sheet.whole(Reader(Path(data.path), data, [data.target]))
    name = find_column(data.target, sheet, "target")
    sheet.refuse_totals_label()
    target = read_target(sheet, name, spec)
    metric = spec.metric or ("rmse" if target.task == "regression" else "log_loss")
    if find_metric(metric).classes not in (None, bool(target.labels)):
        fitting = [key for key, known in METRICS.items() if known.classes == bool(target.labels)]
        raise InputError(f"The metric {metric} does not fit a {target.task} task. Choose from {', '.join(fitting)}.")
    scorer = Scorer(metric, choose_transform(spec, metric, name, target))
    (y, weights), n_unlabelled = _labelled(sheet, target.values, data, target, scorer), np.isnan(target.values).sum()
    units, row_numbers = read_units(sheet, spec.validation), sheet.row_numbers.astype(np.int32)
    columns, parts, features, id_name = _features(sheet, spec, name)
    schema = Schema(
        header=tuple(sheet.batch.column_names),
        columns=tuple(columns),
        features=tuple(features),
        target=name,
        task=target.task,
        labels=target.labels,
        numeric_labels=target.numeric_labels,
        transform=scorer.transform,
        decimal=sheet.habits.decimal,
        id=id_name,
        id_named=data.id is not None,
    )
    schema.candidates(spec.selection)  # which checks its names
    by_row = {"y": y, "weights": weights, "units": units, "row_numbers": row_numbers}
    ids = sheet.batch[id_name] if id_name else None
    del sheet
    pa.default_memory_pool().release_unused()  # or the text's memory stays with the process for the whole sweep
    by_row["x"] = stack(parts)
    fold = assign_folds(y, bool(target.labels), spec.validation, spec.seed, units if len(units) else None)
    test = fold[0] == TEST
    test_rows = {f"test_{key}": by_row[key][test] for key in ("x", "y", "weights", "units") if len(by_row[key])}
    table = Table(
        **{key: values[~test] if test.any() else values for key, values in by_row.items() if len(values)},
        **_test_rows(spec, schema, target, scorer) if data.test else test_rows,
        fold=fold[:, ~test],
        ids=np.empty(0) if ids is None else pack_ids(ids.filter(~test) if test.any() else ids),
        forward=np.array(spec.validation.method == "time"),
        class_weights=read_class_weights(data, target),
    )
    paths = {key: str(Path(path).absolute()) for key, path in (("path", data.path), ("test", data.test)) if path}
    update = {"task": target.task, "metric": metric, "data": data.model_copy(update={"target": name} | paths)}
    spec = spec.model_copy(update=update)
    if trust:
        check_code(spec, trust)
    return Prepared(spec, schema, table, int(n_unlabelled))


def _labelled(sheet: Sheet, values: Array, data: Data, target: Target, scorer: Scorer) -> tuple[Array, Array]:
    """Drop the sheet's rows that have no target or no weight. Return the others' targets for training, and weights."""
    known = ~np.isnan(values)
    if len(weights := read_weights(sheet, data, known)):
        known &= weights > 0
        weights = weights[known]
        if not known.any():
            raise InputError(f"{sheet.where}: every weight in {data.weight!r} is 0.")
    if not known.all():
        sheet.keep(known)
    return values[known].astype(np.int64) if target.labels else scorer.to_training(values[known]), weights


def _features(sheet: Sheet, spec: Spec, target: str) -> tuple[list[Column], list[Array], list[Feature], str | None]:
    def named(role: str, names: Sequence[str]) -> set[str]:
        found = {find_column(name, sheet, role) for name in names}
        if target in found:
            raise InputError(f"{target!r} is the target, so it cannot also be in {role}.")
        return found

    data, validation = spec.data, spec.validation
    ids, dropped = named("id", [data.id] if data.id else []), named("drop", data.drop)
    chosen, categorical = named("features", data.features), named("categorical", data.categorical)

    ordering = named("validation.column", [validation.column] if validation.column else [])
    # A group is never seen in training when it is validated, so as a feature it could only mislead.
    roles = dict.fromkeys(ordering if validation.method == "group" else (), "group")
    roles |= dict.fromkeys(named("data.weight", [data.weight] if data.weight else []), "weight")
    aside = dict.fromkeys(dropped, "dropped") | {name: role for name, role in roles.items() if name not in chosen}
    aside |= dict.fromkeys(ids, "row id")

    def understand(name: str) -> tuple[Column, list[tuple[Array, Feature]]]:
        if name in aside or (chosen and name not in chosen):
            note = aside.get(name, "dropped")
            return Column(name=name, kind="ignored", missing=sheet.batch[name].null_count, note=note), []
        column, values = infer_column(sheet, name, categorical=name in categorical, insist=name in chosen)
        expanded = [] if column.kind == "ignored" else column.expand(values)
        return column, [(part, describe_feature(column, part)) for part in expanded]

    with ThreadPoolExecutor(4) as pool:  # pyarrow and NumPy release the interpreter's lock
        understood = list(pool.map(understand, [name for name in sheet.batch.column_names if name != target]))
    columns = [column for column, _ in understood]
    parts = [part for _, pairs in understood for part, _ in pairs]
    features = [feature for _, pairs in understood for _, feature in pairs]
    if not parts:
        reasons = (
            ", ".join(f"{column.name!r} ({column.note})" for column in columns[:10]) or "the target is the only one"
        )
        raise InputError(f"{sheet.where} has no column to learn from: {reasons}. data.features keeps a column in.")
    found = [column.name for column in columns if column.note == "row id" and is_named_like_id(column.name)]
    return columns, parts, features, next(iter([*ids, *found]), None)


def _test_rows(spec: Spec, schema: Schema, target: Target, scorer: Scorer) -> dict[str, Array]:
    data = spec.data
    sheet = Sheet.whole(Reader(Path(str(data.test)), data, schema.header, schema.positions), schema.decimal)
    cells = sheet.cells(find_column(schema.target, sheet, "data.test is scored, so it needs the target"))
    if target.labels:
        values = cells.codes(target.keys)
        bad = np.flatnonzero(np.isnan(values) & ~cells.blank)
    else:
        parsed = sheet.numbers(cells)
        outside = parsed.values <= {"none": -np.inf, "log": 0.0, "log1p": -1e-300}[scorer.transform]
        values, bad = parsed.values, np.union1d(parsed.bad, np.flatnonzero(outside))
    if len(bad):
        raise cells.error(bad[0], "is not a value that the target can take in training.")
    y, weights = _labelled(sheet, values, data, target, scorer)
    if len(y) < 2:
        raise InputError(f"{sheet.where} has {len(y)} rows with a target, too few to score.")
    return {
        "test_x": schema.encode(sheet),
        "test_y": y,
        "test_weights": weights,
        "test_units": read_units(sheet, spec.validation),
    }
