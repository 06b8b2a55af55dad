"""The metrics, and how each one steers early stopping, blending and class decisions.

They are written in NumPy because early stopping calls them thousands of times a trial, and scikit-learn's
input checks cost more than a boosting round. The tests compare each with scikit-learn's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trainers.watch import Array, Loss

Task = Literal["regression", "binary", "multiclass"]
Transform = Literal["none", "log", "log1p"]
_TINY = 1e-15
_MAX_EXPONENT = 300  # keeps a wild prediction's square finite


def _mse(y: Array, predicted: Array) -> float:
    error = predicted - y
    return float(error @ error) / len(y)


def _r2(y: Array, predicted: Array) -> float:
    return 1 - _mse(y, predicted) / variance if (variance := float(y.var())) else math.nan


def _rmsle(y: Array, predicted: Array) -> float:
    return math.sqrt(_mse(np.log1p(y), np.log1p(np.maximum(predicted, 0))))


def _log_loss(y: Array, p: Array) -> float:
    return -float(np.log(np.maximum(p[np.arange(len(y)), y], _TINY)).mean(dtype=np.float64))


def _brier(y: Array, p: Array) -> float:
    return float(((p * p).sum(1) - 2 * p[np.arange(len(y)), y]).mean()) + 1


def counts_above(positive: Array, score: Array) -> tuple[Array, Array, Array]:
    """Each distinct score from the highest down, with the true and false positives at or above it."""
    order = np.argsort(-score)
    ends = np.append(np.flatnonzero(np.diff(score[order])), len(score) - 1)
    true = np.cumsum(positive[order])[ends]
    return score[order][ends], true, ends + 1 - true


def _ranking(measure: Callable[[Array, Array], float]) -> Loss:
    """Two classes: the positive one. More: the mean over the classes present, each against the rest."""

    def score(y: Array, p: Array) -> float:
        counts = [counts_above(y == c, p[:, c])[1:] for c in ([1] if p.shape[1] == 2 else range(p.shape[1]))]
        scores = [measure(true, false) for true, false in counts if true[-1] and false[-1]]
        return float(np.mean(scores)) if scores else math.nan

    return score


def _auc(true: Array, false: Array) -> float:
    return float(np.trapezoid(np.append(0, true / true[-1]), np.append(0, false / false[-1])))


def _average_precision(true: Array, false: Array) -> float:
    return float(np.diff(true, prepend=0) @ (true / (true + false)) / true[-1])


def _tallies(y: Array, p: Array) -> tuple[Array, Array, Array]:
    """Per class: rows rightly given it, rows that have it, rows given it."""
    chosen, n = p.argmax(1), p.shape[1]
    return np.bincount(y[chosen == y], minlength=n), np.bincount(y, minlength=n), np.bincount(chosen, minlength=n)


def _balanced_accuracy(y: Array, p: Array) -> float:
    right, actual, _ = _tallies(y, p)
    return float((right[actual > 0] / actual[actual > 0]).mean())


def _f1(y: Array, p: Array) -> float:
    right, actual, chosen = _tallies(y, p)
    each = 2 * right / np.maximum(actual + chosen, 1)
    return float(each[1] if p.shape[1] == 2 else each[actual + chosen > 0].mean())


def _even_weights(p: Array) -> Array:
    return np.ones(p.shape[1])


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
    classes: bool = False
    maximise: bool = False
    # For metrics on labels: predictions -> class weights. The label is that of the largest weighted probability.
    weigh: Callable[[Array], Array] | None = None


METRICS = {
    "rmse": Metric(lambda y, predicted: math.sqrt(_mse(y, predicted))),
    "mse": Metric(_mse),
    "mae": Metric(lambda y, predicted: float(np.abs(predicted - y).mean())),
    "rmsle": Metric(_rmsle),
    "r2": Metric(_r2, maximise=True),
    "log_loss": Metric(_log_loss, True),
    "roc_auc": Metric(_ranking(_auc), True, True),
    "average_precision": Metric(_ranking(_average_precision), True, True),
    "accuracy": Metric(lambda y, p: float((p.argmax(1) == y).mean()), True, True, _even_weights),
    "balanced_accuracy": Metric(_balanced_accuracy, True, True, lambda p: 1 / np.maximum(p.mean(0), _TINY)),
    "f1": Metric(_f1, True, True, _f1_weights),
}


def as_loss(metric: str, score: float) -> float:
    """Lower is better, and 0 is perfect. Applied to a loss, it gives the score back."""
    return 1 - score if METRICS[metric].maximise else score


@dataclass(frozen=True)
class Scorer:
    """A metric on targets and predictions in the units that models train in. Scores are in the original units."""

    name: str
    transform: Transform = "none"

    @property
    def metric(self) -> Metric:
        return METRICS[self.name]

    def to_training(self, y: Array) -> Array:
        return y if self.transform == "none" else np.log(y) if self.transform == "log" else np.log1p(y)

    def to_original(self, values: Array) -> Array:
        if self.transform == "none":
            return values
        values = np.minimum(values, _MAX_EXPONENT, dtype=np.float64)
        return np.exp(values) if self.transform == "log" else np.expm1(np.maximum(values, 0))

    def score(self, y: Array, predictions: Array, class_weights: Array | None = None) -> float:
        if self.metric.weigh:
            predictions = predictions * (self.metric.weigh(predictions) if class_weights is None else class_weights)
        return self.metric.measure(self.to_original(y), self.to_original(predictions))

    def stopping_loss(self, y: Array, predictions: Array) -> float:
        """The metric itself where it is smooth. Counts of right labels are too noisy to stop on; Brier's score
        follows them without log loss's early rise on a few confident mistakes.
        """
        if self.metric.weigh:
            return _brier(y, predictions)
        if self.name == "r2":
            return _mse(self.to_original(y), self.to_original(predictions))
        loss = as_loss(self.name, self.score(y, predictions))
        if not self.metric.maximise:
            return loss
        # A ranking is undefined with one class, and can be perfect long before the probabilities are any good.
        return (0 if math.isnan(loss) else loss) + 1e-4 * _brier(y, predictions)
