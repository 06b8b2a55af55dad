"""Read the target column: the task, the labels and the values."""

import re
from dataclasses import dataclass

import numpy as np

from hpo.errors import InputError, hint
from hpo.tabular.data.cells import PLACEHOLDERS, Cells, Parsed
from hpo.tabular.data.conventions import Conventions
from hpo.tabular.data.infer import holds_long_codes, refuse_stray_text
from hpo.tabular.data.levels import Levels, merge_truth_values
from hpo.tabular.data.sheet import Sheet
from hpo.tabular.metrics import Task, find_metric
from hpo.tabular.spec.types import TableSpec
from trainers.monitor import Array
from trainers.pipeline import Transform

MAX_CLASSES = 1000
_MAX_INFERRED_CLASSES = 20  # whole numbers with more distinct values than this are a regression
_MIN_ROWS_PER_INFERRED_CLASS = 3  # on average
_MAX_TRUTH_SPELLINGS = 19  # a column with more distinct cells is not worth matching one by one
_MIN_SUMMED_ROWS = 4  # above 0. Among counts that are mostly 0, the last may equal the others' sum by chance
# These mean "no value" among numbers, but may be real classes among words.
_POSSIBLE_CLASSES = {"na", "none", "nil", "unknown", "missing", "-", "nat", "inf"}
_NO_LABEL = set(PLACEHOLDERS) - _POSSIBLE_CLASSES
_POSITIVE_WORDS = {"true", "yes", "y", "t", "1", "positive", "pos", "+"}
_TRUTH_VALUE = re.compile(r"(?i)true|false|[01](\.0)?")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")


@dataclass(frozen=True)
class Target:
    """The target column, as numbers or as classes."""

    values: Array  # numbers or class positions; NaN where there is none
    task: Task
    labels: tuple[str, ...] = ()  # as first written; with two, the second is the positive one
    keys: tuple[str, ...] = ()  # the labels in the normal form of `Levels.keys`
    numeric_labels: bool = False  # Python callers get the labels back as numbers


def read_target(sheet: Sheet, name: str, spec: TableSpec, conventions: Conventions) -> Target:
    """Read the column as the task or the metric asks, or else as its values suggest."""
    cells = sheet.cells(name)
    numbers = conventions.numbers(cells)
    wants_classes = _asks_for_classes(spec)
    if wants_classes is False and len(numbers.bad):
        raise cells.error(numbers.bad[0], "is not a number, and regression needs numbers.")
    if not wants_classes and not _is_true_or_false(cells):
        refuse_stray_text(cells, numbers, "Mend the cell, or give --task if it is a class.")
    if not len(numbers.bad):
        if np.isnan(numbers.values).all():
            raise InputError(f"The target {name!r} has no values.")
        _refuse_totals(cells, numbers.values)
        if not _numbers_are_classes(cells, numbers.values, spec, wants_classes=wants_classes):
            return Target(numbers.values, "regression")
    return _read_classes(cells, numbers, spec, may_be_numbers=sheet.may_hold_numbers(name))


def _asks_for_classes(spec: TableSpec) -> bool | None:
    """Return whether the task or the metric calls for classes, or None if neither says."""
    if spec.task:
        return spec.task != "regression"
    if spec.metric:
        return find_metric(spec.metric).classes
    return None


def _is_true_or_false(cells: Cells) -> bool:
    spellings = cells.text.filter(~cells.is_placeholder)
    if len(spellings) > _MAX_TRUTH_SPELLINGS:
        return False
    return all(_TRUTH_VALUE.fullmatch(spelling) for spelling in spellings.to_pylist())


def _numbers_are_classes(cells: Cells, values: Array, spec: TableSpec, *, wants_classes: bool | None) -> bool:
    """Return whether a target of numbers names classes rather than amounts. Raise if it is constant."""
    if wants_classes is not False and holds_long_codes(cells, values):
        return True
    present = values[~np.isnan(values)]
    if present.min() == present.max():
        raise InputError(f"The target {cells.name!r} is {present[0]:g} in every row, so there is nothing to learn.")
    if wants_classes is not None:
        return wants_classes
    if spec.data.target_transform != "none":
        return False
    n_distinct = len(np.unique(present))
    if n_distinct == 2:
        return True
    has_few_values = n_distinct <= min(_MAX_INFERRED_CLASSES, len(present) / _MIN_ROWS_PER_INFERRED_CLASS)
    return has_few_values and bool((present % 1 == 0).all())


def _read_classes(cells: Cells, numbers: Parsed, spec: TableSpec, *, may_be_numbers: bool) -> Target:
    levels = Levels(cells)
    spellings: dict[str, str] = {}  # by key, as first written
    for key, text in zip(levels.keys, cells.text.to_pylist(), strict=True):
        spellings.setdefault(key, text)
    are_words = len(numbers.bad) > 0
    keys = _word_classes(levels) if are_words else _number_classes(levels, numbers.values)
    if not 2 <= len(keys) <= MAX_CLASSES:
        raise InputError(f"The target {cells.name!r} has {len(keys):,} classes; from 2 to {MAX_CLASSES:,} are allowed.")
    task: Task = "binary" if len(keys) == 2 else "multiclass"
    if spec.task == "binary" and task != "binary":
        raise InputError(f"The task is binary, but the target {cells.name!r} has {len(keys)} classes: {keys[:10]}.")

    if spec.data.positive is not None:
        keys = _with_stated_positive_last(keys, spellings, spec.data.positive)
    elif task == "binary" and are_words:
        keys = _with_likely_positive_last(keys, levels)
    labels = tuple(spellings[key] for key in keys)
    numeric_labels = may_be_numbers and all(_PLAIN_NUMBER.fullmatch(label) for label in labels)
    return Target(levels.codes(keys), task, labels, tuple(keys), numeric_labels=numeric_labels)


def _with_stated_positive_last(keys: list[str], spellings: dict[str, str], positive: str) -> list[str]:
    wanted = positive.casefold()
    matching = [key for key in keys if wanted in (key.casefold(), spellings[key].casefold())]
    if len(keys) != 2 or not matching:
        raise InputError(f"data.positive must be one of exactly two classes. {hint(positive, keys)}")
    return sorted(keys, key=lambda key: key == matching[0])


def _with_likely_positive_last(keys: list[str], levels: Levels) -> list[str]:
    """Order two classes so that the last is the one that says yes, or else the rarer one."""
    codes = levels.codes(keys)
    counts = {key: int((codes == position).sum()) for position, key in enumerate(keys)}
    return sorted(keys, key=lambda key: (key.lower() in _POSITIVE_WORDS, -counts[key]))


def _word_classes(levels: Levels) -> list[str]:
    """Return the keys of the classes in alphabetical order."""
    keys = [key for key in dict.fromkeys(levels.keys) if key.lower() not in _NO_LABEL]
    words_first = sorted(keys, key=str.isdigit)  # so that True and 1 are both called True
    keys = sorted(merge_truth_values(words_first))
    _refuse_near_twins(levels, keys)
    return keys


def _number_classes(levels: Levels, values: Array) -> list[str]:
    """Return the keys of the classes in the order of their values."""
    distinct_values = np.empty(len(levels.keys))
    distinct_values[levels.cells.index] = values
    by_key = {}
    for key, value in zip(levels.keys, distinct_values, strict=True):
        if not np.isnan(value):
            by_key[key] = value
    return sorted(by_key, key=lambda key: (by_key[key], key))


def _refuse_near_twins(levels: Levels, keys: list[str]) -> None:
    """Raise if two classes differ only in case, which is nearly always a slip unless they are single letters."""
    seen: dict[str, str] = {}
    for key in keys:
        twin = seen.setdefault(key.casefold(), key)
        if len(key) > 1 and twin != key:
            row = np.argmax(levels.codes([key, twin]) == 0)
            raise levels.cells.error(row, f"differs from the class {twin!r} only in case. Spell them alike.")


def _refuse_totals(cells: Cells, values: Array) -> None:
    """Raise if the last value is the sum of the others, as in a spreadsheet's row of totals."""
    others = values[:-1]
    last = values[-1]
    if np.isnan(last) or np.count_nonzero(others > 0) < _MIN_SUMMED_ROWS:
        return
    with np.errstate(over="ignore"):
        total = np.nansum(others)
    if np.isclose(last, total, rtol=1e-4, atol=0) and last > np.nanmax(others):
        raise cells.error(len(others), "looks like the total of the rows above. Remove that row.")


def choose_transform(spec: TableSpec, metric: str, name: str, target: Target) -> Transform:
    """Return what is applied to the target for training. RMSLE is squared error after log1p, so it needs that."""
    if metric != "rmsle" and spec.data.target_transform == "none":
        return "none"
    if target.task != "regression":
        raise InputError("data.target_transform applies to regression only.")
    low = np.nanmin(target.values)
    if low < 0:
        cause = "The metric rmsle" if metric == "rmsle" else f"target_transform: {spec.data.target_transform}"
        raise InputError(f"{cause} needs a target of 0 or more, but {name!r} goes down to {low:g}.")
    if spec.data.target_transform == "search":  # each trial takes the log itself, or not
        if metric == "rmsle":
            raise InputError("With the metric rmsle, models always train on the log. Remove target_transform.")
        return "none"
    if metric == "rmsle" or low == 0:
        return "log1p"
    return "log"
