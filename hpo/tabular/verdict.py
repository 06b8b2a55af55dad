"""Call a trial underfit, a good fit or overfit, from its training and validation scores."""

import math
from functools import lru_cache
from typing import Literal

import numpy as np

from hpo.storage.trials import Trial
from hpo.tabular.metrics import as_loss
from trainers.target_scale import deviation

Verdict = Literal["underfit", "good fit", "overfit"]

_CLEAR_GAP = 0.1  # as a share of the loss that it is measured from
_HARDLY_ANY_GAIN = 0.05  # as a share of a constant's loss


def judge(trial: Trial, best: Trial, metric: str, baseline: float | None) -> Verdict | None:
    """Return the verdict on a complete trial. `baseline` is the score of a constant.

    Nobody knows the lowest loss that the data allows, so the sweep's `best` trial stands in for it.
    """
    if trial.score is None or trial.train_score is None or best.score is None:
        return None
    valid_loss = as_loss(metric, trial.score)
    train_loss = as_loss(metric, trial.train_score)
    best_loss = as_loss(metric, best.score)

    noise = _standard_error(tuple(best.fold_scores))
    is_clearly_behind = valid_loss - best_loss > max(_CLEAR_GAP * abs(best_loss), noise)
    if is_clearly_behind:
        # Either it fits even its own rows worse than the best trial does, or it does not.
        best_train_loss = best_loss if best.train_score is None else as_loss(metric, best.train_score)
        return "underfit" if train_loss > (best_train_loss + best_loss) / 2 else "overfit"

    if baseline is not None:
        constant_loss = as_loss(metric, baseline)
        train_gain = constant_loss - train_loss
        valid_gain = constant_loss - valid_loss
        if train_gain > _CLEAR_GAP * abs(constant_loss) and valid_gain < train_gain / 2:
            return "overfit"
        if valid_gain < _HARDLY_ANY_GAIN * abs(constant_loss):
            return "underfit"
    return "good fit"


@lru_cache(maxsize=1)
def _standard_error(fold_scores: tuple[float | None, ...]) -> float:
    scores = [score for score in fold_scores if score is not None]
    if len(scores) < 2:
        return 0.0
    return deviation(np.array(scores)) / math.sqrt(len(scores) - 1)
