"""Blend trials by greedy selection on their out-of-fold predictions, and tune the blend to the metric."""

import numpy as np

from hpo.tabular.data.table import Rows
from hpo.tabular.metrics import Scorer
from hpo.tabular.results.decision import choose_labels
from hpo.tabular.results.ensemble import Ensemble, sharpened
from trainers.monitor import Array, take
from trainers.target_scale import deviation

_MIN_PROBABILITY = 1e-15  # keeps its log finite
_MAX_RESIDUAL = 1e6  # in standard deviations of the target; keeps sums of squares inside float32
_MAX_LOG_RESIDUAL = 30  # the square of its exponential still fits in float32
_POWERS = (0.9, 1.0, 1.1, 1.2, 1.35, 1.5)  # tried on blended probabilities
_POWER_PENALTY = 2  # a power other than 1 must lower the log loss, summed over the rows, by more than this
_SHIFTS = np.linspace(-2, 2, 33)  # tried on a threshold, in log odds
_SHIFT_BANDWIDTH = 0.25  # of the Gaussian kernel that smooths their scores
_SHIFT_PENALTY = 1e-4  # breaks ties in favour of the smaller shift


class Blender:
    """Chooses the weights of trials by greedy ensemble selection.

    It selects on a smooth loss: log loss for classes, and the metric's own squared or absolute error otherwise.
    Each needs only one number per row from a trial, and a blend's number is the mean of its members'.
    A user's own metric is called on the blended predictions themselves.
    """

    def __init__(self, scorer: Scorer, rows: Rows) -> None:
        self._scorer = scorer
        self._rows = rows
        self._y = rows.y
        self._scale = deviation(rows.y) or 1.0  # residuals are divided by it, which keeps squares inside float32
        # If models train on logs but are scored in the original units: each target, as a share of the largest.
        self._target_sizes = None
        if scorer.transform != "none" and scorer.name != "rmsle":
            self._scale = 1.0
            self._target_sizes = np.exp(rows.y - rows.y.max()).astype(np.float32)

    def errors(self, predictions: Array) -> Array:
        """Return what `weights` needs of a trial: for each row, the true class's probability or the residual."""
        if self._scorer.custom:
            return predictions
        if predictions.ndim == 2:
            of_true_class = predictions[np.arange(len(self._y)), self._y]
            return np.asarray(np.maximum(of_true_class, _MIN_PROBABILITY), np.float32)
        residuals = (predictions - self._y) / self._scale
        return np.asarray(np.clip(residuals, -_MAX_RESIDUAL, _MAX_RESIDUAL), np.float32)

    def weights(self, errors: Array, n_picks: int, rows: Array | slice = slice(None)) -> Array:
        """Return each trial's weight, from the trials' stacked `errors` at the positions `rows`.

        Trials are added one at a time with replacement, and the best blend on the way is kept.
        """
        errors = np.ascontiguousarray(errors[:, rows])  # (trials, rows)
        targets = self._rows[rows]
        target_sizes = take(self._target_sizes, rows)
        sum_of_picks = np.zeros_like(errors[0])
        blends = np.empty_like(errors)  # for each trial, the blend if it is picked next; reused at every pick
        picks = []
        losses_after_pick = []
        for n_members in range(1, n_picks + 1):
            np.add(errors, sum_of_picks, out=blends)
            blends *= blends.dtype.type(1 / n_members)
            losses = self._losses(blends, targets, target_sizes)
            pick = int(losses.argmin())
            picks.append(pick)
            losses_after_pick.append(losses[pick])
            sum_of_picks += errors[pick]
        n_kept = int(np.argmin(losses_after_pick)) + 1
        return np.bincount(picks[:n_kept], minlength=len(errors)) / n_kept

    def _losses(self, blends: Array, rows: Rows, target_sizes: Array | None) -> Array:
        """Return the loss of each blend. To save time and memory, this may overwrite `blends`."""
        scorer = self._scorer
        if scorer.custom:
            losses = [scorer.stopping_loss(rows.y, blend, rows.weights) for blend in blends]
            return np.nan_to_num(losses, nan=np.inf)
        if target_sizes is not None:  # turn residuals of logs into residuals of the target itself
            blends = np.expm1(np.minimum(blends, _MAX_LOG_RESIDUAL)) * target_sizes
        if scorer.metric.classes:
            return -_sum_over_rows(np.log(blends, out=blends), rows)
        if scorer.name == "mae":
            return _sum_over_rows(np.abs(blends, out=blends), rows)
        return _sum_over_rows(np.square(blends, out=blends), rows)


def _sum_over_rows(values: Array, rows: Rows) -> Array:
    if rows.weights is None:
        return np.asarray(values.sum(axis=1))
    return np.asarray(values @ rows.weights)


def tune(scorer: Scorer, members: dict[int, float], rows: Rows, blend: Array) -> Ensemble:
    """Return the members as an ensemble whose last step is fitted to the metric, on their `blend` for `rows`.

    That step is a temperature for log loss, or the rule that gives labels. Other metrics have none.
    """
    if scorer.custom and blend.ndim == 2:
        return choose_labels(scorer, members, rows, blend)
    if scorer.name == "log_loss" and len(members) > 1:  # averaging makes probabilities too timid
        return Ensemble(members=members, sharpness=_best_power(scorer, rows, blend))
    if not scorer.metric.weigh:
        return Ensemble(members=members)
    class_weights = scorer.metric.weigh(blend)
    if blend.shape[1] == 2:
        class_weights = _with_best_threshold(scorer, rows, blend, class_weights)
    return Ensemble(members=members, class_weights=list(class_weights / class_weights.sum()))


def _best_power(scorer: Scorer, rows: Rows, blend: Array) -> float:
    def penalised_loss(power: float) -> float:
        penalty = 0 if power == 1 else _POWER_PENALTY / len(rows.y)
        return scorer.score(rows.y, sharpened(blend, power), rows.weights) + penalty

    return min(_POWERS, key=penalised_loss)


def _with_best_threshold(scorer: Scorer, rows: Rows, blend: Array, class_weights: Array) -> Array:
    """Return two classes' weights, shifted from those that the probabilities suggest to those that score best."""

    def shifted(log_odds: float) -> Array:
        return np.asarray(class_weights * [1, np.exp(log_odds)])

    scores = np.array([scorer.score(rows.y, blend, rows.weights, shifted(shift)) for shift in _SHIFTS])
    # The score is a ragged step function of the threshold, and its smoothed peak carries over better to new rows.
    distances = _SHIFTS[:, None] - _SHIFTS
    kernel = np.exp(-(distances**2) / (2 * _SHIFT_BANDWIDTH**2))
    smoothed = kernel @ scores / kernel.sum(axis=1)
    best = np.argmax(smoothed - _SHIFT_PENALTY * np.abs(_SHIFTS))
    return shifted(_SHIFTS[best])
