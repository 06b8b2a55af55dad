"""Say when a class is too rare for a score to have an interval.

An interval is measured from how much the rows' errors vary, and a handful of rows cannot show that.
"""

import numpy as np

from hpo.tabular.data.table import Rows
from hpo.tabular.metrics import Scorer
from trainers.monitor import Array

MIN_EXAMPLES = 10


def why_no_interval(scorer: Scorer, rows: Rows, n_classes: int) -> str | None:
    """Return the reason why these rows' score can have no interval, or None if it can."""
    if scorer.name == "accuracy":  # every row counts alike, and Wilson's interval allows for few mistakes
        return None
    if scorer.metric.by_class or n_classes == 2:
        subject = "a class has"
        scarce = [rows.y == position for position in range(n_classes)]
    else:  # a rare class is a small part of the loss, unless all but one are rare
        subject = "all classes but the commonest have"
        scarce = [rows.y != np.bincount(rows.y).argmax()]
    for chosen in sorted(scarce, key=np.count_nonzero):
        shortage = _shortage(rows, chosen)
        if shortage:
            return f"{subject} {shortage}"
    return None


def _shortage(rows: Rows, chosen: Array) -> str | None:
    """Return what the chosen rows have too little of, if anything."""
    n_rows = int(chosen.sum())
    if rows.groups is not None and not rows.time_ordered:
        # The rows of a group, or a row's repeats, are one example. Few groups in all only widen the interval.
        n_groups = len(np.unique(rows.groups[chosen]))
        if n_groups < min(MIN_EXAMPLES, len(np.unique(rows.groups)) / 2):
            n_rows = n_groups
    if n_rows < MIN_EXAMPLES:
        return f"{n_rows} of the {MIN_EXAMPLES} independent rows needed"
    if rows.weights is not None:
        weights = rows.weights[chosen] / rows.weights[chosen].max()
        n_effective = int(weights.sum() ** 2 / (weights**2).sum())  # Kish's effective sample size
        if n_effective < MIN_EXAMPLES:
            return f"weights that are worth {n_effective} of the {MIN_EXAMPLES} independent rows needed"
    return None
