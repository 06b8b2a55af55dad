"""The metrics, and how each one steers early stopping, blending and class decisions.

They are written in NumPy because early stopping calls them thousands of times a trial, and scikit-learn's
input checks cost more than a boosting round. The tests compare each with scikit-learn's.

Throughout, `y` holds the true values or class positions, `w` the rows' weights, and `p` the (rows, classes)
probabilities.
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
_TINY = 1e-15  # stands in for 0 under a log or a division
# A mean square between these lost nothing to underflow or overflow.
_MIN_SAFE_SQUARE = 1e-280
_MAX_SAFE_SQUARE = 1e280
_TIE_BREAK = 1e-4  # the weight of Brier's score beside a ranking metric, small enough to matter only in near ties


def _mean(values: Array, w: Weights) -> float:
    if w is None:
        return float(values.mean(dtype=np.float64))
    total = w.sum()
    return float(values @ w / total) if total else math.nan


def _mean_square(values: Array, w: Weights) -> float:
    with np.errstate(over="ignore"):
        if w is None:
            return float(values @ values) / len(values)
        return _mean(values * values, w)


def _is_safe_square(square: float) -> bool:
    return _MIN_SAFE_SQUARE < square < _MAX_SAFE_SQUARE


def _mse(y: Array, predicted: Array, w: Weights) -> float:
    return _mean_square(predicted - y, w)


def _rmse(y: Array, predicted: Array | float, w: Weights) -> float:
    error = predicted - y
    square = _mean_square(error, w)
    if _is_safe_square(square):
        return math.sqrt(square)
    scale = magnitude(error)
    return math.sqrt(_mean_square(error / scale, w)) * scale


def _mae(y: Array, predicted: Array, w: Weights) -> float:
    return _mean(np.abs(predicted - y), w)


def _r2(y: Array, predicted: Array, w: Weights) -> float:
    if not np.ptp(y):  # a constant target has no variance to explain
        return math.nan
    ratio = _rmse(y, predicted, w) / _rmse(y, _mean(y, w), w)
    return 1 - ratio * ratio


def _rmsle(y: Array, predicted: Array, w: Weights) -> float:
    not_negative = np.maximum(predicted, 0)
    return math.sqrt(_mse(np.log1p(y), np.log1p(not_negative), w))


def _of_true_class(y: Array, p: Array) -> Array:
    return np.asarray(p[np.arange(len(y)), y])


def _log_loss(y: Array, p: Array, w: Weights) -> float:
    likelihoods = np.maximum(_of_true_class(y, p), _TINY)
    return -_mean(np.log(likelihoods), w)


def _brier(y: Array, p: Array, w: Weights) -> float:
    """Return the mean squared distance from the one-hot target, expanded so that no such array is needed."""
    return _mean((p * p).sum(axis=1) - 2 * _of_true_class(y, p), w) + 1


def counts_above(positive: Array, score: Array, w: Weights) -> tuple[Array, Array]:
    """Return the counts of true and of false positives at or above each distinct score, from the highest down."""
    order = np.argsort(-score)
    last_of_each_score = np.append(np.flatnonzero(np.diff(score[order])), len(score) - 1)
    if w is None:
        true_positives = np.cumsum(positive[order])[last_of_each_score]
        false_positives = last_of_each_score + 1 - true_positives
    else:
        true_positives = np.cumsum((w * positive)[order])[last_of_each_score]
        false_positives = np.cumsum((w * ~positive)[order])[last_of_each_score]
    return true_positives, false_positives


def _one_against_rest(measure: Callable[[Array, Array], float]) -> Loss:
    """Return a ranking metric, given its measure of the counts from `counts_above`.

    Of two classes it scores the positive one. Of more, it is the mean over those present, each against the rest.
    """

    def score(y: Array, p: Array, w: Weights) -> float:
        n_classes = p.shape[1]
        scored_classes = [1] if n_classes == 2 else range(n_classes)
        scores = []
        for position in scored_classes:
            true_positives, false_positives = counts_above(y == position, p[:, position], w)
            has_both_sides = true_positives[-1] and false_positives[-1]
            if has_both_sides:
                scores.append(measure(true_positives, false_positives))
        return float(np.mean(scores)) if scores else math.nan

    return score


def _auc(true_positives: Array, false_positives: Array) -> float:
    true_positive_rate = np.append(0, true_positives / true_positives[-1])
    false_positive_rate = np.append(0, false_positives / false_positives[-1])
    return float(np.trapezoid(true_positive_rate, false_positive_rate))


def _average_precision(true_positives: Array, false_positives: Array) -> float:
    precision = true_positives / (true_positives + false_positives)
    newly_found = np.diff(true_positives, prepend=0)
    return float(newly_found @ precision / true_positives[-1])


def _accuracy(y: Array, p: Array, w: Weights) -> float:
    return _mean(p.argmax(axis=1) == y, w)


def _counts_by_class(y: Array, p: Array, w: Weights) -> tuple[Array, Array, Array]:
    """Return three weighted counts for each class: rows rightly given it, rows that have it, and rows given it."""
    n_classes = p.shape[1]
    labels = p.argmax(axis=1)
    is_right = labels == y
    weight_if_right = is_right if w is None else is_right * w
    n_right = np.bincount(y, weights=weight_if_right, minlength=n_classes)
    n_actual = np.bincount(y, weights=w, minlength=n_classes)
    n_predicted = np.bincount(labels, weights=w, minlength=n_classes)
    return n_right, n_actual, n_predicted


def _balanced_accuracy(y: Array, p: Array, w: Weights) -> float:
    n_right, n_actual, _ = _counts_by_class(y, p, w)
    present = n_actual > 0
    recalls = n_right[present] / n_actual[present]
    return float(recalls.mean())


def _f1(y: Array, p: Array, w: Weights) -> float:
    """Return the F1 of the positive one of two classes, or else the mean over the classes that occur."""
    n_right, n_actual, n_predicted = _counts_by_class(y, p, w)
    by_class = 2 * n_right / np.maximum(n_actual + n_predicted, _TINY)
    if p.shape[1] == 2:
        return float(by_class[1])
    occurs = n_actual + n_predicted > 0
    return float(by_class[occurs].mean())


def _even_weights(p: Array) -> Array:
    return np.ones(p.shape[1])


def _balancing_weights(p: Array) -> Array:
    class_shares = p.mean(axis=0)
    return np.asarray(1 / np.maximum(class_shares, _TINY))


def _f1_weights(p: Array) -> Array:
    """Return the class weights under which F1 should be highest.

    F1 peaks at a threshold of half its own best value, which the probabilities alone can estimate.
    """
    if p.shape[1] > 2:
        return _even_weights(p)
    descending = np.sort(p[:, 1])[::-1]
    # What to expect if the first 1, 2, ... of those rows are called positive.
    n_predicted = np.arange(1, len(p) + 1)
    n_right = np.cumsum(descending)
    n_actual = descending.sum()
    half_f1 = n_right / (n_predicted + n_actual)
    threshold = half_f1.max()
    return np.array([threshold, 1 - threshold])


@dataclass(frozen=True)
class Metric:
    """A function that scores predictions, with what a sweep must know in order to use it."""

    measure: Loss
    classes: bool | None = False  # whether it scores classes or numbers. None: it takes either kind of target
    maximise: bool = False
    # For metrics on labels: predictions -> class weights. The label is that of the largest weighted probability.
    weigh: Callable[[Array], Array] | None = None
    by_class: bool = False  # a rare class counts as much as a common one


METRICS = {
    "rmse": Metric(_rmse),
    "mse": Metric(_mse),
    "mae": Metric(_mae),
    "rmsle": Metric(_rmsle),
    "r2": Metric(_r2, maximise=True),
    "log_loss": Metric(_log_loss, classes=True),
    "roc_auc": Metric(_one_against_rest(_auc), classes=True, maximise=True, by_class=True),
    "average_precision": Metric(_one_against_rest(_average_precision), classes=True, maximise=True, by_class=True),
    "accuracy": Metric(_accuracy, classes=True, maximise=True, weigh=_even_weights),
    "balanced_accuracy": Metric(
        _balanced_accuracy, classes=True, maximise=True, weigh=_balancing_weights, by_class=True
    ),
    "f1": Metric(_f1, classes=True, maximise=True, weigh=_f1_weights, by_class=True),
}


def function_path(metric: str) -> str:
    """Return the PATH of a user's own metric, named `min:PATH` or `max:PATH`. It is empty for a built-in one."""
    _, _, path = metric.partition(":")
    return path


@cache
def find_metric(name: str) -> Metric:
    """Return the built-in or user's own metric of this name. A user's function is not imported until it is called."""
    if name in METRICS:
        return METRICS[name]

    def measure(y: Array, predicted: Array, w: Weights) -> float:
        function = load_object(function_path(name))
        has_two_classes = predicted.shape[1:] == (2,)
        if has_two_classes:  # like scikit-learn's metrics, it gets the positive class's probability
            predicted = predicted[:, 1]
        if w is None:
            return float(function(y, predicted))
        return float(function(y, predicted, sample_weight=w))

    return Metric(measure, classes=None, maximise=name.startswith("max:"), by_class=True)


def as_loss(metric: str, score: float) -> float:
    """Return a score as a loss: lower is better, and for a built-in metric 0 is perfect.

    Applied to a loss, this gives the score back.
    """
    return 1 - score if find_metric(metric).maximise else score


@dataclass(frozen=True)
class Scorer:
    """A metric on targets and predictions in the units that models train in. Scores are in the original units."""

    name: str
    transform: Transform = "none"

    @property
    def metric(self) -> Metric:
        """The metric that `name` stands for."""
        return find_metric(self.name)

    @property
    def custom(self) -> bool:
        """Whether the metric is a user's own function."""
        return self.name not in METRICS

    def to_training(self, y: Array) -> Array:
        """Return targets in the units that models train in."""
        return to_log(y, self.transform)

    def to_original(self, values: Array) -> Array:
        """Return targets or predictions in the target's original units."""
        return from_log(values, self.transform)

    def check_target(self, y: Array) -> None:
        """Raise ValueError if a float cannot hold the scores of this target."""
        if self.name != "mse":
            return
        width = float(np.ptp(self.to_original(y)))
        if width and not _is_safe_square(width * width):
            raise ValueError(f"the target spans {width:.3g}, and a float cannot hold its mse. Use the metric rmse")

    def score(self, y: Array, predictions: Array, w: Weights = None, class_weights: Array | None = None) -> float:
        """Return the metric's value. A metric on labels chooses them with `class_weights`, or else with its own."""
        if self.metric.weigh:
            if class_weights is None:
                class_weights = self.metric.weigh(predictions)
            predictions = predictions * class_weights
        return self.metric.measure(self.to_original(y), self.to_original(predictions), w)

    def stopping_loss(self, y: Array, predictions: Array, w: Weights = None) -> float:
        """Return the loss that early stopping minimises, which is the metric itself where that is smooth."""
        if self.metric.weigh:
            # Counts of right labels are too noisy to stop on. Brier's score follows them, without log loss's early
            # rise on a few confident mistakes.
            return _brier(y, predictions, w)
        if self.name == "r2":  # it is undefined on one row, and rmse puts predictions in the same order
            return _rmse(self.to_original(y), self.to_original(predictions), w)
        loss = as_loss(self.name, self.score(y, predictions, w))
        if predictions.ndim == 1 or self.name == "log_loss":
            return loss
        # A ranking is undefined with one class, and can be perfect long before the probabilities are any good.
        if math.isnan(loss):
            loss = 0
        return loss + _TIE_BREAK * _brier(y, predictions, w)
