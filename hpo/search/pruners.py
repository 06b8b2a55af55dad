"""Drop a trial that is clearly behind its study's leaders at the same stage, on the same rows."""

import math
import statistics
from collections.abc import Sequence

from hpo.storage.records import Trial
from hpo.tabular.metrics import as_loss

SCREENED_ROWS = 80_000  # in a fold's training rows; from here, a tenth of them ranks trials well enough
_N_LEADERS = 4
_N_FOR_MEDIAN = 5
_MARGIN = 0.03  # of the loss, with one leader; more leaders show the real scatter, and it shrinks


def limits(leaders: Sequence[Trial], metric: str) -> list[float]:
    """For each stage, the loss above which a trial is pruned.

    That is the worst leader's loss there, plus how much leaders still moved against each other afterwards.
    """
    found, stages = [], _by_stage(leaders[:_N_LEADERS], metric)
    for there in stages:
        scatter = statistics.pstdev(loss - last for loss, last in zip(there, stages[-1], strict=True))
        found.append(max(there) + abs(max(there)) * _MARGIN / len(there) + scatter)
    return found


def medians(complete: Sequence[Trial], metric: str) -> list[float]:
    """The rule of Optuna's median pruner, but on each stage's own loss rather than the best so far."""
    stages = _by_stage(complete[:: -(-len(complete) // 100) or 1], metric)
    return [statistics.median(there) for there in stages if len(there) >= _N_FOR_MEDIAN]


def promotion(sample_losses: Sequence[float]) -> float:
    """The loss on the sample that puts a trial in the best third so far, as in successive halving."""
    return sorted(sample_losses)[len(sample_losses) // 3] if sample_losses else math.inf


def _by_stage(trials: Sequence[Trial], metric: str) -> list[list[float]]:
    """A trial that stopped early keeps its last loss."""
    curves = [[as_loss(metric, value) for value in trial.stages if value is not None] for trial in trials]
    curves = [curve for curve, trial in zip(curves, trials, strict=True) if 0 < len(curve) == len(trial.stages)]
    return [
        [curve[min(stage, len(curve) - 1)] for curve in curves] for stage in range(max(map(len, curves), default=0))
    ]


RULES = {"race": limits, "median": medians}
