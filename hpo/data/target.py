"""Read the target column: the task, the labels and the values."""

import re
from dataclasses import dataclass, replace

import numpy as np

from hpo.data.cells import PLACEHOLDERS, Cells
from hpo.data.infer import refuse_stray_text
from hpo.data.sheet import Sheet
from hpo.errors import InputError, hint
from hpo.metrics import Task, find_metric
from hpo.spec.types import Spec
from trainers.pipeline import Transform
from trainers.watch import Array

MAX_CLASSES = 1000
_MAX_INFERRED_CLASSES = 20  # among whole numbers
# These can be the names of classes.
_NO_LABEL = set(PLACEHOLDERS) - {"na", "none", "nil", "unknown", "missing", "-", "nat", "inf"}
_YES = {"true", "yes", "y", "t", "1", "positive", "pos", "+"}


@dataclass(frozen=True)
class Target:
    values: Array  # numbers or class positions; NaN where there is none
    task: Task
    labels: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()  # the labels as categories
    numeric_labels: bool = False


def read_target(sheet: Sheet, name: str, spec: Spec) -> Target:
    cells = sheet.cells(name)
    numbers = sheet.numbers(cells)
    present = numbers.values[~np.isnan(numbers.values)]
    wants_classes = (
        spec.task != "regression" if spec.task else find_metric(spec.metric).classes if spec.metric else None
    )
    if wants_classes is False and len(numbers.bad):
        raise cells.error(numbers.bad[0], "is not a number, and regression needs numbers.")
    if not wants_classes:
        refuse_stray_text(cells, numbers, "Mend the cell, or give --task if it is a class.")
    if not len(numbers.bad):
        if not len(present):
            raise InputError(f"The target {name!r} has no values.")
        _refuse_totals(cells, numbers.values)
        if present.min() == present.max():
            raise InputError(f"The target {name!r} is {present[0]:g} in every row, so there is nothing to learn.")
        if wants_classes is None:
            n_distinct = len(np.unique(present))
            few = n_distinct <= min(_MAX_INFERRED_CLASSES, len(present) / 3) and (present % 1 == 0).all()
            wants_classes = (few or n_distinct == 2) and spec.data.target_transform == "none"
        if not wants_classes:
            return Target(numbers.values, "regression")
    found = _classes(cells, None if len(numbers.bad) else numbers.values, spec)
    plain = all(re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", label) for label in found.labels)
    return replace(found, numeric_labels=plain and sheet.may_hold_numbers(name))


def _classes(cells: Cells, numbers: Array | None, spec: Spec) -> Target:
    spelling = dict(zip(reversed(cells.keys), reversed(cells.text.to_pylist()), strict=True))
    if numbers is None:
        found = sorted(key for key in spelling if key.lower() not in _NO_LABEL)
        _refuse_near_twins(cells, found)
    else:
        value = np.empty(len(cells.keys))
        value[cells.index] = numbers
        by_key = {key: v for key, v in zip(cells.keys, value, strict=True) if not np.isnan(v)}
        found = sorted(by_key, key=by_key.__getitem__)
    if not 2 <= len(found) <= MAX_CLASSES:
        raise InputError(
            f"The target {cells.name!r} has {len(found):,} classes; from 2 to {MAX_CLASSES:,} are allowed."
        )
    task: Task = "binary" if len(found) == 2 else "multiclass"
    if spec.task == "binary" != task:
        raise InputError(f"The task is binary, but the target {cells.name!r} has {len(found)} classes: {found[:10]}.")
    if spec.data.positive is not None:
        chosen = [key for key in found if spec.data.positive.casefold() in (key.casefold(), spelling[key].casefold())]
        if task != "binary" or not chosen:
            raise InputError(f"data.positive must be one of exactly two classes. {hint(spec.data.positive, found)}")
        found.sort(key=lambda key: key == chosen[0])
    elif task == "binary" and numbers is None:  # the positive class says yes, or else is the rarer
        codes = cells.codes(found)
        counts = {key: int((codes == i).sum()) for i, key in enumerate(found)}
        found.sort(key=lambda key: (key.lower() in _YES, -counts[key]))
    return Target(cells.codes(found), task, tuple(spelling[key] for key in found), tuple(found))


def _refuse_near_twins(cells: Cells, keys: list[str]) -> None:
    """`yes` and `Yes` as two classes are nearly always a slip. Single letters may well differ by case."""
    seen: dict[str, str] = {}
    for key in keys:
        if len(key) > 1 and seen.setdefault(key.casefold(), key) != key:
            row = int((cells.codes([key, seen[key.casefold()]]) == 0).argmax())
            raise cells.error(row, f"differs from the class {seen[key.casefold()]!r} only in case. Spell them alike.")


def _refuse_totals(cells: Cells, values: Array) -> None:
    others, last = values[:-1], values[-1]
    if len(others) < 4 or np.isnan(last) or np.isnan(others).all():
        return
    # Among counts that are mostly 0, a last value may equal the others' sum by chance.
    if (
        np.count_nonzero(others > 0) >= 4
        and np.isclose(last, np.nansum(others), rtol=1e-4)
        and last > np.nanmax(others)
    ):
        raise cells.error(len(others), "looks like the total of the rows above. Remove that row.")


def choose_transform(spec: Spec, metric: str, name: str, target: Target) -> Transform:
    """RMSLE is squared error after log1p, so models train on exactly that."""
    if metric != "rmsle" and spec.data.target_transform == "none":
        return "none"
    if target.task != "regression":
        raise InputError("data.target_transform applies to regression only.")
    if (low := np.nanmin(target.values)) < 0:
        cause = "The metric rmsle" if metric == "rmsle" else f"target_transform: {spec.data.target_transform}"
        raise InputError(f"{cause} needs a target of 0 or more, but {name!r} goes down to {low:g}.")
    if spec.data.target_transform == "search":  # each trial takes the log itself, or not
        if metric == "rmsle":
            raise InputError("With the metric rmsle, models always train on the log. Remove target_transform.")
        return "none"
    return "log" if metric != "rmsle" and low > 0 else "log1p"
