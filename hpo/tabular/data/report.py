"""Describe how a table was understood. This is shown to the user, and never used in training."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpo.tabular.data.prepare import Prepared
from hpo.tabular.data.schema import Column
from trainers.monitor import Array
from trainers.target_scale import magnitude

LIKELY_LEAK = 0.94  # a column this strongly associated with the target probably gives it away
_MAX_SAMPLED_ROWS = 20_000
_N_BINS = 20


@dataclass(frozen=True)
class _Association:
    """How closely one column follows the target."""

    # Pearson's correlation, or the correlation ratio (0 to 1) where either side has unordered classes.
    correlation: float | None = None
    likely_leak: bool = False


def describe_table(prepared: Prepared) -> dict[str, Any]:
    """Return what `hpo check` shows: the task, the validation, and what was found in each column."""
    schema = prepared.schema
    table = prepared.table
    n_rows = len(table.y)
    if not prepared.spec.data.test:  # any test rows were held out from the same file
        n_rows += len(table.test_y)
    return {
        "rows": n_rows,
        "task": schema.task,
        "target": schema.target,
        "metric": prepared.spec.metric,
        "id": schema.id,
        "classes": _count_classes(prepared),
        "rows_without_target": prepared.n_unlabelled,
        "repeated_rows": prepared.copies.count,
        "repeats_expected": prepared.copies.expected,
        "encoding": schema.encoding,
        "notices": list(prepared.notices),
        "test_rows": len(table.test_y),
        "folds": len(table.folds),
        "validation": prepared.spec.validation.describe(len(table.folds)),
        "columns": _describe_columns(prepared),
    }


def _count_classes(prepared: Prepared) -> dict[str, int] | None:
    labels = prepared.schema.labels
    if not labels:
        return None
    counts = np.bincount(prepared.table.y, minlength=len(labels)).tolist()
    return dict(zip(labels, counts, strict=True))


def _describe_columns(prepared: Prepared) -> dict[str, dict[str, Any]]:
    associations = _associations(prepared)
    columns = {}
    for column in prepared.schema.columns:
        association = associations.get(column.name, _Association())
        columns[column.name] = {
            "kind": column.kind,
            "missing": column.missing,
            "levels": len(column.levels) or None,
            "correlation": association.correlation,
            "likely_leak": association.likely_leak,
            "note": column.note or None,
        }
    return columns


def _associations(prepared: Prepared) -> dict[str, _Association]:
    """Return each used column's association with the target, by name, measured on a sample of the rows."""
    table = prepared.table
    n_classes = len(prepared.schema.labels)
    stride = math.ceil(len(table.y) / _MAX_SAMPLED_ROWS)
    x = table.x[::stride]
    y = table.y[::stride]
    if not n_classes:
        y = y / magnitude(y)  # or its squares may overflow
    associations = {}
    for column, span in prepared.schema.spans:
        values = x[:, span[0]].astype(np.float64)  # a date has several features, and the first is its elapsed days
        associations[column.name] = _association(column, values, y, n_classes)
    return associations


def _association(column: Column, values: Array, y: Array, n_classes: int) -> _Association:
    present = ~np.isnan(values)
    is_ordered = column.kind != "categorical"
    bins = _quantile_bins(values, present) if is_ordered and present.any() else values
    _, groups = np.unique(bins, return_inverse=True)  # the missing values are one group
    ratio = _correlation_ratio(groups, y, n_classes)

    has_pearson = is_ordered and n_classes <= 2 and present.sum() > 2
    if not has_pearson:
        return _Association(ratio, likely_leak=ratio >= LIKELY_LEAK)
    pearson = _pearson(values[present], y[present])
    # Pearson's correlation says nothing of the rows with no value, so it shows a leak only if most rows have one.
    strength = max(ratio, abs(pearson)) if present.mean() > 0.5 else ratio
    return _Association(pearson, likely_leak=strength >= LIKELY_LEAK)


def _quantile_bins(values: Array, present: Array) -> Array:
    """Return each value's bin, or NaN. A value that lies on an edge, as a common one does, has a bin to itself."""
    edges = np.quantile(values[present], np.linspace(0, 1, _N_BINS + 1))
    bins = np.searchsorted(edges, values, "left") + np.searchsorted(edges, values, "right")
    return np.where(present, bins, np.nan)


def _pearson(values: Array, y: Array) -> float:
    both_vary = values.std() > 0 and y.std() > 0
    return float(np.corrcoef(values, y)[0, 1]) if both_vary else 0.0


def _correlation_ratio(groups: Array, y: Array, n_classes: int) -> float:
    """Return the root of the share of variance that the groups explain, less what so many explain by chance."""
    n_rows = len(y)
    sizes = np.bincount(groups)
    n_groups = len(sizes)
    if n_classes:  # the sums of squares of the one-hot target, worked out from counts
        pairs, counts = np.unique(groups * n_classes + y, return_counts=True)
        group_of_pair = pairs // n_classes
        within = n_rows - (counts**2 / sizes[group_of_pair]).sum()
        total = n_rows - (np.bincount(y) ** 2).sum() / n_rows
    else:
        means = np.bincount(groups, weights=y) / sizes
        within = ((y - means[groups]) ** 2).sum()
        total = y.var() * n_rows
    if n_groups > n_rows / 2 or not total:
        return 0.0
    within_variance = within / (n_rows - n_groups)
    total_variance = total / (n_rows - 1)
    return float(np.sqrt(max(0, 1 - within_variance / total_variance)))
