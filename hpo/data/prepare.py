"""From a spec to a sweep's schema and table."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hpo.data.folds import assign_folds
from hpo.data.infer import describe_feature, infer_column, is_named_like_id
from hpo.data.read import Reader
from hpo.data.schema import Column, Schema, match_name, stack
from hpo.data.sheet import Sheet
from hpo.data.table import TEST, Table
from hpo.data.target import Target, choose_transform, read_target
from hpo.errors import InputError, hint
from hpo.metrics import METRICS, Scorer
from hpo.spec.types import Data, Spec
from trainers.contract import Feature, Shape
from trainers.watch import Array


@dataclass(frozen=True)
class Prepared:
    spec: Spec  # with the task, the metric and the target's exact name filled in
    schema: Schema
    table: Table
    n_unlabelled: int

    @property
    def shape(self) -> Shape:
        return self.table.shape(self.schema.features, len(self.schema.labels))


def _find(name: str, sheet: Sheet, role: str) -> str:
    names = sheet.batch.column_names
    if (match := match_name(name, names)) is None:
        advice = hint(name, names)
        if role == "target" and not advice.startswith("Did"):
            advice += " If the file has no header, give --no-header and the column's number."
        raise InputError(f"{sheet.where} has no column {name!r} ({role}). {advice}")
    return match


def prepare(spec: Spec) -> Prepared:
    data = spec.data
    sheet = Sheet.whole(Reader(Path(data.path), data, [data.target]))
    name = _find(data.target, sheet, "target")
    sheet.refuse_totals_label()
    target = read_target(sheet, name, spec)
    metric = spec.metric or ("rmse" if target.task == "regression" else "log_loss")
    if METRICS[metric].classes != bool(target.labels):
        fitting = [key for key, known in METRICS.items() if known.classes == bool(target.labels)]
        raise InputError(f"The metric {metric} does not fit a {target.task} task. Choose from {', '.join(fitting)}.")
    scorer = Scorer(metric, choose_transform(spec, metric, name, target))
    y, n_unlabelled = _labelled(sheet, target.values, target, scorer), int(np.isnan(target.values).sum())
    columns, parts, features, id_name = _features(sheet, data, name)
    schema = Schema(
        header=tuple(sheet.batch.column_names),
        columns=tuple(columns),
        features=tuple(features),
        target=name,
        task=target.task,
        labels=target.labels,
        transform=scorer.transform,
        decimal=sheet.habits.decimal,
        id=id_name,
        id_named=data.id is not None,
    )
    del sheet
    x, fold = stack(parts), assign_folds(y, bool(target.labels), spec.validation, spec.seed)
    test = fold == TEST
    test_x, test_y = _test_rows(data, schema, target, scorer) if data.test else (x[test], y[test])
    table = Table(x[~test] if test.any() else x, y[~test], fold[~test], test_x, test_y)
    update = {"task": target.task, "metric": metric, "data": data.model_copy(update={"target": name})}
    return Prepared(spec.model_copy(update=update), schema, table, n_unlabelled)


def _labelled(sheet: Sheet, values: Array, target: Target, scorer: Scorer) -> Array:
    """Drop the sheet's rows that have no target, and return the others' targets for training."""
    if not (known := ~np.isnan(values)).all():
        sheet.keep(known)
    return values[known].astype(np.int64) if target.labels else scorer.to_training(values[known])


def _features(sheet: Sheet, data: Data, target: str) -> tuple[list[Column], list[Array], list[Feature], str | None]:
    def named(role: str, names: Sequence[str]) -> set[str]:
        found = {_find(name, sheet, role) for name in names}
        if target in found:
            raise InputError(f"{target!r} is the target, so it cannot also be in {role}.")
        return found

    ids, dropped = named("id", [data.id] if data.id else []), named("drop", data.drop)
    chosen, categorical = named("features", data.features), named("categorical", data.categorical)

    def understand(name: str) -> tuple[Column, list[tuple[Array, Feature]]]:
        if name in ids or name in dropped or (chosen and name not in chosen):
            note = "row id" if name in ids else "dropped"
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


def _test_rows(data: Data, schema: Schema, target: Target, scorer: Scorer) -> tuple[Array, Array]:
    sheet = Sheet.whole(Reader(Path(str(data.test)), data, schema.header, schema.positions), schema.decimal)
    cells = sheet.cells(_find(schema.target, sheet, "data.test is scored, so it needs the target"))
    if target.labels:
        values = cells.codes(target.keys)
        bad = np.flatnonzero(np.isnan(values) & ~cells.blank)
    else:
        parsed = sheet.numbers(cells)
        outside = parsed.values <= {"none": -np.inf, "log": 0.0, "log1p": -1e-300}[scorer.transform]
        values, bad = parsed.values, np.union1d(parsed.bad, np.flatnonzero(outside))
    if len(bad):
        raise cells.error(bad[0], "is not a value that the target can take in training.")
    y = _labelled(sheet, values, target, scorer)
    if len(y) < 2:
        raise InputError(f"{sheet.where} has {len(y)} rows with a target, too few to score.")
    return schema.encode(sheet), y
