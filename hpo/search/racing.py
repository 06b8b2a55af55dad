"""Drop a trial that is clearly behind its study's leaders at the same stage, on the same rows."""

import statistics
from collections.abc import Sequence

from hpo.metrics import as_loss
from hpo.stores.records import Trial

N_LEADERS = 4
_MARGIN = 0.03  # of the loss, with one leader; more leaders show the real scatter, and it shrinks


def limits(leaders: Sequence[Trial], metric: str) -> list[float]:
    """For each stage, the loss above which a trial is pruned.

    That is the worst leader's loss there, plus how much leaders still moved against each other afterwards.
    """
    curves = [[as_loss(metric, value) for value in trial.stages if value is not None] for trial in leaders]
    curves = [curve for curve, trial in zip(curves, leaders, strict=True) if 0 < len(curve) == len(trial.stages)]
    found = []
    for stage in range(max(map(len, curves), default=0)):
        there = [curve[min(stage, len(curve) - 1)] for curve in curves]  # a leader may have stopped early
        scatter = statistics.pstdev(loss - curve[-1] for loss, curve in zip(there, curves, strict=True))
        found.append(max(there) * (1 + _MARGIN / len(curves)) + scatter)
    return found
