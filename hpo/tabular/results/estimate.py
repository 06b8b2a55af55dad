"""The ensemble, and an honest estimate of its score.

The whole choice (trials, weights, temperature, threshold) is repeated on parts of the rows, and each time
judged on the rows that it did not see. The predictions used were stopped early on other rows too.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from hpo.scores import Interval
from hpo.tabular.data.table import Rows
from hpo.tabular.metrics import Scorer, as_loss
from hpo.tabular.results.blend import Blender, tune
from hpo.tabular.results.decision import fit_class_weights
from hpo.tabular.results.ensemble import Ensemble
from hpo.tabular.results.rarity import why_no_interval
from trainers.monitor import Array
from trainers.target_scale import deviation

_N_PICKS, _N_CUSTOM_PICKS = 30, 8  # a user's metric is called for each trial at each pick
_N_PARTS = 5
_MAX_CELLS = 1_500_000  # trials times rows in one selection, which bounds its time
_MIN_ROWS, _MAX_ROWS = 5000, 30_000
_N_GROUPS, _T_95 = 40, 2.023  # Student's t for 39 degrees of freedom
_N_PERIODS = 10  # few and long, because neighbours in time have like errors
_MIN_RANKED_ROWS = 10  # in a fold, for ranks within it to mean something
_FEW_ROWS = 100  # of a class
Statistic = Callable[[Array | slice], float]  # of some of the rows


def deal(rows: Rows, n_parts: int, seed: int) -> Array:
    """A part for each row. A group stays together, and in time a part is one period. There may be fewer parts."""
    rng = np.random.default_rng(seed)
    if rows.groups is None or not np.ptp(rows.groups):
        return rng.permutation(len(rows.y)) % n_parts
    if rows.time_ordered:
        parts = np.searchsorted(np.sort(rows.groups), rows.groups) * n_parts // len(rows.y)
        return np.unique(parts if parts.any() else rows.groups > rows.groups.min(), return_inverse=True)[1]
    groups = np.unique(rows.groups, return_inverse=True)[1]
    return np.asarray(rng.permutation(groups.max() + 1)[groups] % n_parts)


def build_ensemble(
    scorer: Scorer, rows: Rows, trials: Sequence[int], load: Callable[[int], Array], judged: Array | None = None
) -> tuple[Ensemble, Interval | None]:
    """`load` gives a trial's cross-fitted predictions for `rows`. The estimate is on those marked `judged`."""
    blender = Blender(scorer, rows)
    member = cache(load)
    errors = np.stack([blender.errors(load(trial)) for trial in trials])
    order = np.random.default_rng(0).permutation(len(rows.y))
    scored = np.ones(len(order), bool) if judged is None else judged

    def blend(ensemble: Ensemble, to: Array) -> Array:
        return ensemble.combine({trial: member(trial)[to] for trial in ensemble.members})

    def select(usable: Array) -> tuple[dict[int, float], Rows, Array]:
        """Return the members chosen on the usable rows, with those rows and their blend."""
        chosen = order[usable[order]][: min(_MAX_ROWS, max(_MIN_ROWS, _MAX_CELLS // len(trials)))]
        weights = blender.weights(errors, _N_CUSTOM_PICKS if scorer.custom else _N_PICKS, chosen)
        members = {trial: weight for trial, weight in zip(trials, weights, strict=True) if weight}
        return members, rows[chosen], blend(Ensemble(members=members), chosen)

    def usable_for(part: Array) -> Array:
        if rows.time_ordered and rows.groups is not None:
            return np.asarray(rows.groups < rows.groups[part].min() + ~scored)  # rows that chose a step may tie
        return ~np.isin(np.arange(len(order)), part)

    delivered = tune(scorer, *select(np.ones(len(order), bool)))
    dealt = deal(rows[scored], _N_PARTS, 0)
    parts = [np.flatnonzero(scored)[dealt == i] for i in range(dealt.max() + 1)]
    unseen = []
    for part in parts:
        ensemble = _tune_like(delivered, scorer, *select(usable_for(part)))
        unseen.append(ensemble.decided(blend(ensemble, part)))
    return delivered, interval(scorer, rows[np.concatenate(parts)], np.concatenate(unseen), crossed=True)


def _tune_like(delivered: Ensemble, scorer: Scorer, members: dict[int, float], rows: Rows, blend: Array) -> Ensemble:
    """Tune a recipe that is scored in the same form as the delivered one: as labels, or as probabilities."""
    if delivered.why_no_labels:
        return Ensemble(members=members)
    if delivered.scored_as_labels:
        weights = fit_class_weights(scorer, rows, blend)
        assert weights is not None, "whether a metric takes decisions does not depend on the rows"
        return Ensemble(members=members, class_weights=weights.tolist(), scored_as_labels=True)
    return tune(scorer, members, rows, blend)


def _ranked_within_folds(folds: Array, probabilities: Array) -> Array:
    """Return each probability's rank among those of its fold, as a share.

    A fold that holds a rare class's rows trained on fewer of them, so all its probabilities are lower.
    Ranked against other folds' rows, they would make a good model look worse than chance.
    """
    ranks = np.empty(probabilities.shape)
    for fold in np.unique(folds):
        own = folds == fold
        for position, values in enumerate(probabilities[own].T):
            ordered = np.sort(values)
            middle = (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / 2
            ranks[own, position] = middle / len(values)
    return ranks


def _scoring(scorer: Scorer, rows: Rows, predictions: Array) -> Statistic:
    even = np.ones(predictions.shape[-1]) if scorer.metric.weigh else None
    if scorer.name == "roc_auc" and rows.folds is not None and np.bincount(rows.folds).min() >= _MIN_RANKED_ROWS:
        predictions = _ranked_within_folds(rows.folds, predictions)

    def score(chosen: Array | slice) -> float:
        some = rows[chosen]
        return scorer.score(some.y, predictions[chosen], some.weights, even)

    return score


def _jackknife(statistic: Statistic, rows: Rows) -> tuple[float, float]:
    """Return the standard error, and how many of those make a 95% interval."""
    group = deal(rows, _N_PERIODS if rows.time_ordered else _N_GROUPS, 1)
    n_groups = int(group.max()) + 1
    t = _T_95
    if n_groups < _N_GROUPS:
        from scipy.special import stdtrit

        t = float(stdtrit(n_groups - 1, 0.975))
    values = np.array([statistic(group != g) for g in range(n_groups)])
    values = values[np.isfinite(values)]
    error = deviation(values) * math.sqrt(n_groups - 1) if len(values) else 0.0
    return error, t


def _why_no_interval(scorer: Scorer, rows: Rows, predictions: Array) -> str | None:
    return why_no_interval(scorer, rows, predictions.shape[1]) if predictions.ndim == 2 else None


def interval(scorer: Scorer, rows: Rows, predictions: Array, *, crossed: bool = False) -> Interval | None:
    """Return the score of `decided` predictions, with a 95% interval by the grouped jackknife.

    `crossed` says that each row helped to train the models that predicted the others.
    """
    score = _scoring(scorer, rows, predictions)
    middle = score(slice(None))
    if not math.isfinite(middle):
        return None
    reason = _why_no_interval(scorer, rows, predictions)
    if reason:
        return Interval(score=middle, low=None, high=None, reason=reason)
    error, t = _jackknife(score, rows)
    if scorer.custom:  # nothing is known of its range
        low = middle - t * error
        high = middle + t * error
    elif scorer.metric.classes and scorer.metric.maximise:
        if crossed:
            # A chance likeness between two rows counts twice, once in each one's fold. That doubles the
            # variance where there is only noise to learn, and matters less as the score leaves chance behind.
            shuffled = rows[np.random.default_rng(2).permutation(len(rows.y))]
            chance = _scoring(scorer, shuffled, predictions)(slice(None))
            error *= math.sqrt(1 + min(1, (1 - middle) / max(1 - chance, 1e-9)))
        low, high = _wilson(middle, t, _effective_rows(scorer, rows, middle, error))
    else:  # losses are skewed, so the interval is even on a log scale
        loss = as_loss(scorer.name, middle)
        factor = math.exp(min(t * (error / loss), 50)) if loss > 0 else 1.0
        ends = (loss / factor, min(loss * factor, sys.float_info.max))
        low, high = sorted(as_loss(scorer.name, end) for end in ends)
    return Interval(score=middle, low=low, high=high)


def _effective_rows(scorer: Scorer, rows: Rows, score: float, error: float) -> float:
    """Return how many independent trials would give a share with this standard error."""
    n_independent = len(rows.y if rows.groups is None else np.unique(rows.groups))
    n_effective = score * (1 - score) / error**2 if error > 1e-12 and 0 < score < 1 else n_independent
    counts = np.bincount(rows.y)
    counts = counts[counts > 0]
    if scorer.metric.by_class and counts.min() < _FEW_ROWS:
        # A class's few rows may all happen to be easy, and then show no error to measure. Its share of the score
        # is still known no better than from that many trials.
        n_effective = min(n_effective, len(counts) ** 2 / (1 / counts).sum())
    return float(n_effective)


def _wilson(share: float, t: float, n_trials: float) -> tuple[float, float]:
    """Return Wilson's interval, which stays inside 0 to 1 and keeps a width when every row is right."""
    pull = t**2 / n_trials
    half = math.sqrt(pull * (share * (1 - share) + pull / 4))
    centre = share + pull / 2
    return (centre - half) / (1 + pull), (centre + half) / (1 + pull)


def lead(scorer: Scorer, rows: Rows, first: Array, second: Array) -> Interval:
    """Return how much better `first`'s decided predictions score than `second`'s on the same rows."""
    ours = _scoring(scorer, rows, first)
    theirs = _scoring(scorer, rows, second)

    def difference(chosen: Array | slice) -> float:
        return as_loss(scorer.name, theirs(chosen)) - as_loss(scorer.name, ours(chosen))

    middle = difference(slice(None))
    reason = _why_no_interval(scorer, rows, first)
    if reason:
        return Interval(score=middle, low=None, high=None, reason=reason)
    error, t = _jackknife(difference, rows)
    return Interval(score=middle, low=middle - t * error, high=middle + t * error)
