"""Blend trials by greedy selection on their out-of-fold predictions."""

import numpy as np

from hpo.tabular.data.table import Rows
from hpo.tabular.metrics import Scorer
from hpo.tabular.results.decision import choose_labels
from hpo.tabular.results.ensemble import Ensemble, sharpened
from trainers.monitor import Array, take
from trainers.target_scale import deviation


class Blender:
    """Selects on a smooth loss: log loss for classes, and the metric's own squared or absolute error otherwise.

    Each needs one number per row from a trial, and a blend's number is the mean of its members'.
    A user's own metric is called on the blended predictions themselves.
    """

    def __init__(self, scorer: Scorer, rows: Rows) -> None:
        self._scorer = scorer
        self._rows = rows
        self._y = rows.y
        self._unit = deviation(rows.y) or 1.0  # keeps squares inside float32
        self._sizes = None
        if scorer.transform != "none" and scorer.name != "rmsle":
            self._unit = 1.0
            self._sizes = np.exp(rows.y - rows.y.max()).astype(np.float32)

    def errors(self, predictions: Array) -> Array:
        """The true class's probability, or the residual in training units."""
        if self._scorer.custom:
            return predictions
        if predictions.ndim == 2:
            return np.asarray(np.maximum(predictions[np.arange(len(self._y)), self._y], 1e-15), np.float32)
        return np.asarray(np.clip((predictions - self._y) / self._unit, -1e6, 1e6), np.float32)

    def _losses(self, blends: Array, rows: Rows, sizes: Array | None) -> Array:
        if self._scorer.custom:
            return np.nan_to_num([self._scorer.stopping_loss(rows.y, b, rows.weights) for b in blends], nan=np.inf)
        if sizes is not None:
            blends = np.expm1(np.minimum(blends, 30)) * sizes
        classes = self._scorer.metric.classes
        each = (np.log if classes else np.abs if self._scorer.name == "mae" else np.square)(blends, out=blends)
        totals = np.asarray(each.sum(1) if rows.weights is None else each @ rows.weights)
        return -totals if classes else totals

    def weights(self, errors: Array, n_picks: int, rows: Array | slice = slice(None)) -> Array:
        """`errors` is (trials, rows). Trials are added with replacement, and the best blend on the way is kept."""
        errors, sizes = np.ascontiguousarray(errors[:, rows]), take(self._sizes, rows)
        chosen = self._rows[rows]
        total, blends = np.zeros_like(errors[0]), np.empty_like(errors)
        picks, losses = [], []
        for n in range(1, n_picks + 1):
            np.add(errors, total, out=blends)
            blends *= blends.dtype.type(1 / n)
            each = self._losses(blends, chosen, sizes)
            picks.append(int(each.argmin()))
            losses.append(each[picks[-1]])
            total += errors[picks[-1]]
        best = picks[: int(np.argmin(losses)) + 1]
        return np.bincount(best, minlength=len(errors)) / len(best)


def tune(scorer: Scorer, members: dict[int, float], rows: Rows, blend: Array) -> Ensemble:
    """Fit the last step to the metric: a temperature for log loss, or the rule that gives labels."""
    if scorer.custom and blend.ndim == 2:
        return choose_labels(scorer, members, rows, blend)
    y = rows.y
    w = rows.weights
    if scorer.name == "log_loss" and len(members) > 1:  # averaging makes probabilities too timid
        power = min(
            (0.9, 1.0, 1.1, 1.2, 1.35, 1.5),
            key=lambda p: scorer.score(y, sharpened(blend, p), w) + 2 * (p != 1) / len(y),
        )
        return Ensemble(members=members, sharpness=power)
    if not scorer.metric.weigh:
        return Ensemble(members=members)
    weights = scorer.metric.weigh(blend)
    if blend.shape[1] == 2:
        shifts = np.linspace(-2, 2, 33)  # in log odds, from the threshold that the probabilities themselves suggest
        scores = np.array([scorer.score(y, blend, w, weights * [1, np.exp(shift)]) for shift in shifts])
        # The score is a ragged step function of the threshold, and its smoothed peak carries over better.
        kernel = np.exp(-((shifts[:, None] - shifts) ** 2) / (2 * 0.25**2))
        weights = weights * [1, np.exp(shifts[(kernel @ scores / kernel.sum(1) - 1e-4 * np.abs(shifts)).argmax()])]
    return Ensemble(members=members, class_weights=list(weights / weights.sum()))
