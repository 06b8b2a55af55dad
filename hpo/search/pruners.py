"""Prune a trial that is clearly behind its study's leaders at the same stage.

Each rule takes a study's complete trials, best first. It returns, by stage, the loss above which a trial is pruned.
"""

import math
import statistics
from collections.abc import Sequence

from hpo.storage.trials import Goal, Trial

_N_LEADERS = 4
_MARGIN = 0.03  # of the loss, with one leader; more leaders show the real scatter, and it shrinks
_MIN_FOR_MEDIAN = 5  # trials
_MAX_FOR_MEDIAN = 100


def race(leaders: Sequence[Trial], goal: Goal) -> list[float]:
    """Return the worst leader's loss at each stage, plus how much the leaders still moved against each other."""
    stages = _losses_by_stage(leaders[:_N_LEADERS], goal)
    limits = []
    for losses in stages:
        worst = max(losses)
        margin = abs(worst) * _MARGIN / len(losses)
        later_gains = [loss - final for loss, final in zip(losses, stages[-1], strict=True)]
        limits.append(worst + margin + statistics.pstdev(later_gains))
    return limits


def median(leaders: Sequence[Trial], goal: Goal) -> list[float]:
    """Return the median loss at each stage. Optuna's median pruner does the same with the best loss so far."""
    step = max(1, math.ceil(len(leaders) / _MAX_FOR_MEDIAN))
    stages = _losses_by_stage(leaders[::step], goal)
    return [statistics.median(losses) for losses in stages if len(losses) >= _MIN_FOR_MEDIAN]


def _losses_by_stage(trials: Sequence[Trial], goal: Goal) -> list[list[float]]:
    """Return the trials' losses at each stage. A trial that stopped early keeps its last loss."""
    curves = []
    for trial in trials:
        curve = [goal.loss(score) for score in trial.stages if score is not None]
        if curve and len(curve) == len(trial.stages):
            curves.append(curve)
    n_stages = max(map(len, curves), default=0)
    return [[curve[min(stage, len(curve) - 1)] for curve in curves] for stage in range(n_stages)]


RULES = {"race": race, "median": median}
