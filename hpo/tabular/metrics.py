"""The metrics, and how each one steers early stopping, blending and class decisions.

They are written in NumPy because early stopping calls them thousands of times a trial, and scikit-learn's
input checks cost more than a boosting round. The tests compare each with scikit-learn's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np

from trainers.custom import load_object
from trainers.monitor import Array, Loss
from trainers.pipeline import Transform, from_log, to_log
from trainers.target_scale import magnitude

Task = Literal["regression", "binary", "multiclass"]
Weights = Array | None  # by row
_TINY = 1e-15
_SAFE_SQUARES = (1e-280, 1e280)  # a mean square in this range lost nothing to underflow or overflow


def _mean(values: Array, w: Weights) -> float:
    if w is None:
        return float(values.mean(dtype=np.float64))
    return float(values @ w / total) if (total := w.sum()) else math.nan


def _mean_square(values: Array, w: Weights) -> float:
    with np.errstate(over="ignore"):
        return float(values @ values) / len(values) if w is None else _mean(values * values, w)


def _mse(y: Array, predicted: Array, w: Weights) -> float:
    return _mean_square(predicted - y, w)


def _rmse(y: Array, predicted: Array | float, w: Weights) -> float:
    error = predicted - y
    square = _mean_square(error, w)
    if _SAFE_SQUARES[0] < square < _SAFE_SQUARES[1]:
        return math.sqrt(square)
    unit = magnitude(error)
    return math.sqrt(_mean_square(error / unit, w)) * unit


def _r2(y: Array, predicted: Array, w: Weights) -> float:
    if not np.ptp(y):
        return math.nan
    ratio = _rmse(y, predicted, w) / _rmse(y, _mean(y, w), w)
    return 1 - ratio * ratio


def _rmsle(y: Array, predicted: Array, w: Weights) -> float:
    return math.sqrt(_mse(np.log1p(y), np.log1p(np.maximum(predicted, 0)), w))


def _log_loss(y: Array, p: Array, w: Weights) -> float:
    return -_mean(np.log(np.maximum(p[np.arange(len(y)), y], _TINY)), w)


def _brier(y: Array, p: Array, w: Weights) -> float:
    return _mean((p * p).sum(1) - 2 * p[np.arange(len(y)), y], w) + 1


def counts_above(positive: Array, score: Array, w: Weights) -> tuple[Array, Array]:
    """The true and false positives at or above each distinct score, from the highest down."""
    order = np.argsort(-score)
    ends = np.append(np.flatnonzero(np.diff(score[order])), len(score) - 1)
    if w is None:
        return (true := np.cumsum(positive[order])[ends]), ends + 1 - true
    return np.cumsum((w * positive)[order])[ends], np.cumsum((w * ~positive)[order])[ends]


def _ranking(measure: Callable[[Array, Array], float]) -> Loss:
    """Two classes: the positive one. More: the mean over the classes present, each against the rest."""

    def score(y: Array, p: Array, w: Weights) -> float:
        counts = [counts_above(y == c, p[:, c], w) for c in ([1] if p.shape[1] == 2 else range(p.shape[1]))]
        scores = [measure(true, false) for true, false in counts if true[-1] and false[-1]]
        return float(np.mean(scores)) if scores else math.nan

    return score


def _auc(true: Array, false: Array) -> float:
    return float(np.trapezoid(np.append(0, true / true[-1]), np.append(0, false / false[-1])))


def _average_precision(true: Array, false: Array) -> float:
    return float(np.diff(true, prepend=0) @ (true / (true + false)) / true[-1])


def _tallies(y: Array, p: Array, w: Weights) -> tuple[Array, Array, Array]:
    """Per class: rows rightly given it, rows that have it, rows given it."""
    chosen, n = p.argmax(1), p.shape[1]
    return np.bincount(y, (chosen == y) * (1 if w is None else w), n), np.bincount(y, w, n), np.bincount(chosen, w, n)


def _balanced_accuracy(y: Array, p: Array, w: Weights) -> float:
    right, actual, _ = _tallies(y, p, w)
    return float((right[actual > 0] / actual[actual > 0]).mean())


def _f1(y: Array, p: Array, w: Weights) -> float:
    right, actual, chosen = _tallies(y, p, w)
    each = 2 * right / np.maximum(actual + chosen, _TINY)
    return float(each[1] if p.shape[1] == 2 else each[actual + chosen > 0].mean())


def _even_weights(p: Array) -> Array:
    return np.ones(p.shape[1])


def _balancing_weights(p: Array) -> Array:
    return np.asarray(1 / np.maximum(p.mean(0), _TINY))


def _f1_weights(p: Array) -> Array:
    """F1 peaks at a threshold of half its own best value, which the probabilities alone can estimate."""
    if p.shape[1] > 2:
        return _even_weights(p)
    ordered = np.sort(p[:, 1])[::-1]
    threshold = (np.cumsum(ordered) / (np.arange(1, len(p) + 1) + ordered.sum())).max()
    return np.array([threshold, 1 - threshold])


@dataclass(frozen=True)
class Metric:
    measure: Loss
    classes: bool | None = False  # None: it takes either kind of target
    maximise: bool = False
    # For metrics on labels: predictions -> class weights. The label is that of the largest weighted probability.
    weigh: Callable[[Array], Array] | None = None
    by_class: bool = False  # a rare class counts as much as a common one


METRICS = {
    "rmse": Metric(_rmse),
    "mse": Metric(_mse),
    "mae": Metric(lambda y, predicted, w: _mean(np.abs(predicted - y), w)),
    "rmsle": Metric(_rmsle),
    "r2": Metric(_r2, maximise=True),
    "log_loss": Metric(_log_loss, True),
    "roc_auc": Metric(_ranking(_auc), True, True, by_class=True),
    "average_precision": Metric(_ranking(_average_precision), True, True, by_class=True),
    "accuracy": Metric(lambda y, p, w: _mean(p.argmax(1) == y, w), True, True, _even_weights),
    "balanced_accuracy": Metric(_balanced_accuracy, True, True, _balancing_weights, by_class=True),
    "f1": Metric(_f1, True, True, _f1_weights, by_class=True),
}


def function_path(metric: str) -> str:
    """Of a user's own metric, named `min:PATH` or `max:PATH`. Empty for a built-in one."""
    return metric.partition(":")[2]


@cache
def find_metric(name: str) -> Metric:
    """A user's function is not imported until it is called."""
    if name in METRICS:
        return METRICS[name]

    def measure(y: Array, predicted: Array, w: Weights) -> float:
        predicted = predicted[:, 1] if predicted.shape[1:] == (2,) else predicted
        return float(load_object(function_path(name))(y, predicted, **{} if w is None else {"sample_weight": w}))

    return Metric(measure, None, name.startswith("max:"), by_class=True)


def as_loss(metric: str, score: float) -> float:
    """Lower is better, and for a built-in metric 0 is perfect. Applied to a loss, it gives the score back."""
    return 1 - score if find_metric(metric).maximise else score


@dataclass(frozen=True)
class Scorer:
    """A metric on targets and predictions in the units that models train in. Scores are in the original units."""

    name: str
    transform: Transform = "none"

    @property
    def metric(self) -> Metric:
        return find_metric(self.name)

    @property
    def custom(self) -> bool:
        return self.name not in METRICS

    def to_training(self, y: Array) -> Array:
        return to_log(y, self.transform)

    def to_original(self, values: Array) -> Array:
        return from_log(values, self.transform)

    def check_target(self, y: Array) -> None:
        """Raise ValueError if a float cannot hold the scores of this target."""
        if self.name != "mse":
            return
        width = float(np.ptp(self.to_original(y)))
        if width and not _SAFE_SQUARES[0] < width * width < _SAFE_SQUARES[1]:
            raise ValueError(f"the target spans {width:.3g}, and a float cannot hold its mse. Use the metric rmse")

    def score(self, y: Array, predictions: Array, w: Weights = None, class_weights: Array | None = None) -> float:
        if self.metric.weigh:
            predictions = predictions * (self.metric.weigh(predictions) if class_weights is None else class_weights)
        return self.metric.measure(self.to_original(y), self.to_original(predictions), w)

    def stopping_loss(self, y: Array, predictions: Array, w: Weights = None) -> float:
        """The metric itself where it is smooth. Counts of right labels are too noisy to stop on; Brier's score
        follows them without log loss's early rise on a few confident mistakes.
        """
        if self.metric.weigh:
            return _brier(y, predictions, w)
        if self.name == "r2":  # undefined on one row, and in the same order as this
            return _rmse(self.to_original(y), self.to_original(predictions), w)
        loss = as_loss(self.name, self.score(y, predictions, w))
        if predictions.ndim == 1 or self.name == "log_loss":
            return loss
        # A ranking is undefined with one class, and can be perfect long before the probabilities are any good.
        return (0 if math.isnan(loss) else loss) + 1e-4 * _brier(y, predictions, w)
