"""Call a trial underfit, a good fit or overfit, from its training and validation scores."""

import math
from functools import lru_cache
from typing import Literal

import numpy as np

from hpo.storage.records import Sweep, Trial
from hpo.tabular.metrics import as_loss
from trainers.target_scale import deviation

Verdict = Literal["underfit", "good fit", "overfit"]


@lru_cache(maxsize=1)
def _standard_error(fold_scores: tuple[float | None, ...]) -> float:
    scores = [score for score in fold_scores if score is not None]
    return deviation(np.array(scores)) / math.sqrt(len(scores) - 1) if len(scores) > 1 else 0.0


def judge(trial: Trial, best: Trial, sweep: Sweep) -> Verdict | None:
    """Nobody knows the lowest loss that the data allows, so the sweep's `best` trial stands in for it."""
    if trial.score is None or trial.train_score is None or best.score is None:
        return None
    valid, train, lowest = (as_loss(sweep.metric, score) for score in (trial.score, trial.train_score, best.score))
    if valid - lowest > max(0.1 * abs(lowest), _standard_error(tuple(best.fold_scores))):
        # Clearly behind. Either it fits even its own rows worse than the best trial does, or it does not.
        reference = (as_loss(sweep.metric, best.score if best.train_score is None else best.train_score) + lowest) / 2
        return "underfit" if train > reference else "overfit"
    if sweep.baseline is not None:
        constant = as_loss(sweep.metric, sweep.baseline)
        learned, carried_over = constant - train, constant - valid
        if learned > 0.1 * abs(constant) and carried_over < learned / 2:
            return "overfit"
        if carried_over < 0.05 * abs(constant):
            return "underfit"
    return "good fit"
