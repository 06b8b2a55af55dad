"""Plan the model that a trial validated in time delivers: which rows it trains on, and for how many steps."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hpo.tabular.data.table import Table
from trainers.contract import FitContext
from trainers.monitor import Array, Fold, FoldMonitor, take

_N_CHECKED = 100  # training rows on which a refit is checked for divergence
_JUMP = 3  # a loss this many times that of the earlier periods marks a break
_N_SLICES = 10  # of the period in which a break is looked for
_MIN_RECENT_ROWS = 30
_CLEAR_GAIN = 0.9  # older rows are dropped only if that leaves less than this share of the loss


@dataclass(frozen=True)
class Refit:
    rows: Array
    n_steps: int

    @property
    def fold(self) -> Fold:
        """Its `valid` rows are training rows too, so they must neither choose nor score."""
        return Fold(self.rows, self.rows[-_N_CHECKED:])


def plan_refit(table: Table, validated: FitContext, try_fold: Callable[[Fold], FoldMonitor]) -> Refit:
    """Return every row, unless the target broke with its past and the rows since then predict better alone.

    `try_fold` trains the trial's configuration on one fold. It is only called after a break.
    """
    every = np.arange(len(table.y))
    # The most, because a fold whose period brings a change stops too soon: nothing in its past predicts the change.
    n_steps = _grown(max(monitor.best_step for monitor in validated.monitors), table.folds[-1])
    start = _time_of_break(table, validated)
    if start is None:
        return Refit(every, n_steps)
    recent = every[table.groups >= start]
    if len(recent) < _MIN_RECENT_ROWS:
        return Refit(every, n_steps)
    cut = np.sort(table.groups[recent])[len(recent) * 2 // 3]
    if np.count_nonzero(table.groups[recent] < cut) < len(recent) / 3:  # too few distinct times to compare on
        return Refit(every, n_steps)

    newest = every[table.groups >= cut]
    short_fold = Fold(np.setdiff1d(recent, newest), newest)
    short = try_fold(short_fold)
    long = try_fold(Fold(np.setdiff1d(every, newest), newest))
    if short.best_loss < _CLEAR_GAIN * long.best_loss:
        return Refit(recent, _grown(short.best_step, short_fold))
    return Refit(every, max(n_steps, long.best_step))


def _grown(n_steps: int, fold: Fold) -> int:
    """Return the steps for a model that trains on the fold's validation rows too."""
    return math.ceil(n_steps * min(2, 1 + len(fold.valid) / len(fold.train)))


def _time_of_break(table: Table, validated: FitContext) -> int | None:
    """Return the time after the latest lasting jump in a regression's validation loss, if there was one."""
    problem = validated.problem
    if problem.n_classes:  # a short window may lack a class altogether
        return None
    losses = [monitor.best_loss for monitor in validated.monitors]
    for k in range(len(losses) - 1, 0, -1):
        limit = _JUMP * max(statistics.median(losses[:k]), losses[k - 1])
        if not 0 < limit < losses[k]:
            continue
        valid = table.folds[k].valid
        in_order = np.argsort(table.groups[valid], kind="stable")
        slices = np.array_split(in_order, min(_N_SLICES, len(valid)))
        start = None
        for places in reversed(slices):  # a jump that does not last to the period's end is only some outliers
            rows = valid[places]
            predictions = validated.monitors[k].predictions[places]
            if problem.loss(table.y[rows], predictions, take(problem.weights, rows)) <= limit:
                break
            # The break may lie inside the slice, so only the rows after it are surely new.
            start = int(table.groups[rows].max()) + 1
        if start is not None:
            return start
    return None
