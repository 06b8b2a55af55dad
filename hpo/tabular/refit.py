"""Plan the model that a trial validated in time delivers: which rows it trains on, and for how many steps.

A *break* is a lasting change in how the target depends on the features, after which older rows may mislead.
"""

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
_MIN_RECENT_ROWS = 30  # fewer rows since a break are too few to train and compare on
_CLEAR_GAIN = 0.9  # older rows are dropped only if that leaves less than this share of the loss
_MAX_STEP_GROWTH = 2  # a refit takes at most this many times the steps that were validated


@dataclass(frozen=True)
class Refit:
    """The rows that the delivered model trains on, and its number of steps."""

    rows: Array
    n_steps: int

    @property
    def fold(self) -> Fold:
        """The refit as a fold. Its `valid` rows are training rows too, so they must neither choose nor score."""
        return Fold(self.rows, self.rows[-_N_CHECKED:])


def plan_refit(table: Table, validated: FitContext, try_fold: Callable[[Fold], FoldMonitor]) -> Refit:
    """Plan a refit on every row, unless there was a break and the rows since then predict better alone.

    `try_fold` trains the trial's configuration on one fold. It is only called after a break.
    """
    all_rows = np.arange(len(table.y))
    # The most, because a fold whose period brings a change stops too soon: nothing in its past predicts the change.
    most_steps = max(monitor.best_step for monitor in validated.monitors)
    n_steps = _steps_for_all_rows(most_steps, table.folds[-1])
    on_all_rows = Refit(all_rows, n_steps)

    break_time = _time_of_break(table, validated)
    if break_time is None:
        return on_all_rows
    recent = all_rows[table.groups >= break_time]
    newest = _rows_to_compare_on(recent, table.groups[recent])
    if newest is None:
        return on_all_rows

    recent_fold = Fold(np.setdiff1d(recent, newest), newest)
    from_recent = try_fold(recent_fold)
    from_all = try_fold(Fold(np.setdiff1d(all_rows, newest), newest))
    if from_recent.best_loss < _CLEAR_GAIN * from_all.best_loss:
        return Refit(recent, _steps_for_all_rows(from_recent.best_step, recent_fold))
    return Refit(all_rows, max(n_steps, from_all.best_step))


def _rows_to_compare_on(recent: Array, times: Array) -> Array | None:
    """Return the newest third or so of the recent rows, or None if that would leave too few to train on."""
    if len(recent) < _MIN_RECENT_ROWS:
        return None
    cut = np.sort(times)[len(recent) * 2 // 3]
    if np.count_nonzero(times < cut) < len(recent) / 3:  # most of the rows share one time
        return None
    return np.asarray(recent[times >= cut])


def _steps_for_all_rows(n_steps: int, fold: Fold) -> int:
    """Return the steps for a model that trains on the fold's validation rows too."""
    growth = 1 + len(fold.valid) / len(fold.train)
    return math.ceil(n_steps * min(_MAX_STEP_GROWTH, growth))


def _time_of_break(table: Table, validated: FitContext) -> int | None:
    """Return the time after the latest lasting jump in a regression's validation loss, if there was one."""
    if validated.problem.n_classes:  # a short window may lack a class altogether
        return None
    losses = [monitor.best_loss for monitor in validated.monitors]
    for k in reversed(range(1, len(losses))):
        usual_loss = max(statistics.median(losses[:k]), losses[k - 1])
        limit = _JUMP * usual_loss
        if 0 < limit < losses[k]:
            break_time = _time_of_break_in_fold(table, validated, k, limit)
            if break_time is not None:
                return break_time
    return None


def _time_of_break_in_fold(table: Table, validated: FitContext, k: int, limit: float) -> int | None:
    """Return the time from which fold `k`'s loss stays above `limit` until its period ends, if there is one."""
    problem = validated.problem
    valid = table.folds[k].valid
    in_time_order = np.argsort(table.groups[valid], kind="stable")
    slices = np.array_split(in_time_order, min(_N_SLICES, len(valid)))
    break_time = None
    for positions in reversed(slices):  # a jump that does not last to the period's end is only some outliers
        rows = valid[positions]
        predictions = validated.monitors[k].predictions[positions]
        if problem.loss(table.y[rows], predictions, take(problem.weights, rows)) <= limit:
            break
        # The break may lie inside the slice, so only the rows after it are surely new.
        break_time = int(table.groups[rows].max()) + 1
    return break_time
