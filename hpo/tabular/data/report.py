"""Describe how a table was understood. This is shown to the user, and never used in training."""

import math
from typing import Any

import numpy as np

from hpo.tabular.data.prepare import Prepared
from trainers.monitor import Array
from trainers.target_scale import magnitude

LIKELY_LEAK = 0.94
_SAMPLE = 20_000
_N_BINS = 20


def describe_table(prepared: Prepared) -> dict[str, Any]:
    schema, table, found = prepared.schema, prepared.table, _associations(prepared)
    columns = {}
    for column in schema.columns:
        correlation, leak = found.get(column.name, (None, False))
        columns[column.name] = {
            "kind": column.kind,
            "missing": column.missing,
            "levels": len(column.levels) or None,
            "correlation": correlation,
            "likely_leak": leak,
            "note": column.note or None,
        }
    counts = np.bincount(table.y, minlength=len(schema.labels)).tolist() if schema.labels else []
    return {
        "rows": len(table.y) + (0 if prepared.spec.data.test else len(table.test_y)),
        "task": schema.task,
        "target": schema.target,
        "metric": prepared.spec.metric,
        "id": schema.id,
        "classes": dict(zip(schema.labels, counts, strict=True)) or None,
        "rows_without_target": prepared.n_unlabelled,
        "repeated_rows": prepared.copies.count,
        "repeats_expected": prepared.copies.expected,
        "encoding": schema.encoding,
        "notices": list(prepared.notices),
        "test_rows": len(table.test_y),
        "folds": len(table.folds),
        "validation": prepared.spec.validation.describe(len(table.folds)),
        "columns": columns,
    }


def _associations(prepared: Prepared) -> dict[str, tuple[float, bool]]:
    """By column: its correlation with the target, and whether it is a likely leak.

    The correlation is Pearson's, or the correlation ratio (0 to 1) where either side has unordered classes.
    """
    table, n_classes = prepared.table, len(prepared.schema.labels)
    step = math.ceil(len(table.y) / _SAMPLE)
    x = table.x[::step]
    y = table.y[::step]
    if not n_classes:
        y = y / magnitude(y)  # or its squares may overflow
    found = {}
    for column, span in prepared.schema.spans:
        values = x[:, span[0]].astype(np.float64)
        known = ~np.isnan(values)
        groups = values
        if column.kind != "categorical" and known.any():
            edges = np.quantile(values[known], np.linspace(0, 1, _N_BINS + 1))
            groups = np.where(known, np.searchsorted(edges, values) + np.searchsorted(edges, values, "right"), np.nan)
        ratio = _ratio(np.unique(groups, return_inverse=True)[1], y, n_classes)
        linear = column.kind != "categorical" and n_classes <= 2 and known.sum() > 2
        varies = linear and values[known].std() > 0 and y[known].std() > 0
        pearson = float(np.corrcoef(values[known], y[known])[0, 1]) if varies else 0.0
        strong = max(ratio, abs(pearson) * (known.mean() > 0.5)) >= LIKELY_LEAK
        found[column.name] = (pearson if linear else ratio, bool(strong))
    return found


def _ratio(groups: Array, y: Array, n_classes: int) -> float:
    """The root of the share of variance that the groups explain, less what so many groups explain by chance."""
    sizes, n = np.bincount(groups), len(y)
    if n_classes:
        cells, counts = np.unique(groups * n_classes + y, return_counts=True)
        within, total = n - (counts**2 / sizes[cells // n_classes]).sum(), n - (np.bincount(y) ** 2).sum() / n
    else:
        within, total = ((y - (np.bincount(groups, y) / sizes)[groups]) ** 2).sum(), y.var() * n
    if len(sizes) > n / 2 or not total:
        return 0.0
    return float(np.sqrt(max(0, 1 - within / (n - len(sizes)) / (total / (n - 1)))))
