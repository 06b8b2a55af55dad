"""Find the labels that go with a user's own metric, which is given probabilities and may cut them anywhere."""

import math
from functools import lru_cache

import numpy as np

from hpo.tabular.data.table import Rows
from hpo.tabular.metrics import Scorer, as_loss, function_path
from hpo.tabular.results.ensemble import Ensemble, hardened
from trainers.monitor import Array

_ROWS_PER_CLASS = 10  # in the made-up rows that the metric is tried on
_N_HALVINGS = 36  # in the search for a threshold
_DECIMALS = 9  # of a threshold; the halvings place it more finely than this
_EDGE = 1e-5  # a metric that changes only this near to 0 or 1 has no threshold
_TOLERANCE = 0.02  # labels may add this share to the loss that probabilities have above a perfect score
_FACTORS = (1 / 4, 1 / 2, 2 / 3, 5 / 6, 6 / 5, 3 / 2, 2, 4)  # tried on each class's weight
_N_PASSES = 2  # over the classes


def choose_labels(scorer: Scorer, members: dict[int, float], rows: Rows, blend: Array) -> Ensemble:
    """Return an ensemble whose labels score as the out-of-fold probabilities `blend` do, or one that gives none."""
    name = function_path(scorer.name)
    weights = fit_class_weights(scorer, rows, blend)
    if weights is None:
        reason = f"the metric {name} scores the probabilities themselves, so labels would not reach its expected score"
        return Ensemble(members=members, why_no_labels=reason)
    perfect = _loss(scorer, rows, np.eye(blend.shape[1])[rows.y])
    of_probabilities = _loss(scorer, rows, blend)
    of_labels = _loss(scorer, rows, hardened(blend, weights))
    if of_labels <= of_probabilities + _TOLERANCE * abs(of_probabilities - perfect):
        return Ensemble(members=members, class_weights=weights.tolist(), scored_as_labels=True)
    reason = (
        f"by the metric {name}, the best labels found score {as_loss(scorer.name, of_labels):.5g} "
        f"where probabilities score {as_loss(scorer.name, of_probabilities):.5g}"
    )
    return Ensemble(members=members, why_no_labels=reason)


def fit_class_weights(scorer: Scorer, rows: Rows, blend: Array) -> Array | None:
    """Return the class weights that come nearest to the metric's own decisions, or None if it takes none."""
    odds = _metric_odds(scorer, blend.shape[1], weighted=rows.weights is not None)
    if odds is None:
        return None
    weights = np.array(odds)
    best = _loss(scorer, rows, hardened(blend, weights))
    if math.isclose(best, _loss(scorer, rows, blend), rel_tol=1e-9):  # these are the metric's own decisions
        return weights
    # Other rules, such as a matrix of costs, can only be approached.
    for _ in range(_N_PASSES):
        for position in range(len(weights)):
            start = weights
            for factor in _FACTORS:
                changed = start.copy()
                changed[position] *= factor
                loss = _loss(scorer, rows, hardened(blend, changed))
                if loss < best:
                    best = loss
                    weights = changed
    return weights


@lru_cache(maxsize=4)
def _metric_odds(scorer: Scorer, n_classes: int, *, weighted: bool) -> tuple[float, ...] | None:
    """Return the weight that the metric gives each class against the first. No real row is looked at."""
    y = np.repeat(np.arange(n_classes), _ROWS_PER_CLASS)
    rows = Rows(y, np.ones(len(y)) if weighted else None)
    odds = [1.0]
    for position in range(1, n_classes):
        threshold = _threshold(scorer, rows, position)
        if threshold is None:
            return None
        odds.append((1 - threshold) / threshold)
    return tuple(odds)


def _threshold(scorer: Scorer, rows: Rows, position: int) -> float | None:
    """Return the probability at which the metric takes a row for this class rather than for the first.

    A ranking metric is content with any probability above 0, and a calibration metric only with 1. They give None.
    """
    certain = np.eye(rows.y.max() + 1)[rows.y]
    perfect = _loss(scorer, rows, certain)
    if math.isinf(perfect):
        return None

    def is_taken(probability: float) -> bool:
        doubtful = certain.copy()
        doubtful[rows.y == position, position] = probability
        doubtful[rows.y == position, 0] = 1 - probability
        return _loss(scorer, rows, doubtful) == perfect

    if is_taken(0):  # the metric does not tell these two classes apart
        return 0.5
    low = 0.0
    high = 1.0
    for _ in range(_N_HALVINGS):
        middle = (low + high) / 2
        if is_taken(middle):
            high = middle
        else:
            low = middle
    threshold = round(high, _DECIMALS)
    if not _EDGE < threshold < 1 - _EDGE:
        return None
    # A probability may be exactly the threshold, and must then fall on the metric's side of it.
    nudge = 0.1 ** (_DECIMALS + 1)
    return threshold - nudge if is_taken(threshold) else threshold + nudge


def _loss(scorer: Scorer, rows: Rows, probabilities: Array) -> float:
    """Return the metric as a loss, or infinity where it cannot score these probabilities."""
    try:
        with np.errstate(all="ignore"):
            loss = as_loss(scorer.name, scorer.score(rows.y, probabilities, rows.weights))
    except (ArithmeticError, AssertionError, LookupError, ValueError):  # such as the log of 0
        return math.inf
    return loss if math.isfinite(loss) else math.inf
