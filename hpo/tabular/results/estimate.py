"""Build the ensemble, and estimate its score without flattering it.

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

_N_PICKS = 30  # in one greedy selection
_N_CUSTOM_PICKS = 8  # fewer, because a user's metric is called for each trial at each pick
_N_PARTS = 5  # how often the selection is repeated for the estimate
# A selection looks at a sample of the rows, which bounds its time.
_MAX_CELLS = 1_500_000  # trials times rows
_MIN_SAMPLE_ROWS = 5000
_MAX_SAMPLE_ROWS = 30_000

_N_JACKKNIFE_PARTS = 40
_T_95 = 2.023  # Student's t for their 39 degrees of freedom, which spares importing SciPy
_N_JACKKNIFE_PERIODS = 10  # few and long, because neighbours in time have like errors
_MIN_RANKED_ROWS = 10  # in a fold, for ranks within it to mean something
_FEW_ROWS = 100  # of a class
_MAX_LOG_FACTOR = 50  # between a loss and the ends of its interval; keeps the exponential finite
_NEGLIGIBLE_ERROR = 1e-12  # a standard error this small is only rounding

Statistic = Callable[[Array | slice], float]  # takes the rows to measure it on
_ALL_ROWS = slice(None)


def build_ensemble(
    scorer: Scorer, rows: Rows, trials: Sequence[int], load: Callable[[int], Array], judged: Array | None = None
) -> tuple[Ensemble, Interval | None]:
    """Return the ensemble chosen among `trials`, and the score to expect of it on new rows.

    `load` returns a trial's cross-fitted predictions for `rows`. The mask `judged` limits the estimate to some rows.
    """
    every_row = np.ones(len(rows.y), bool)
    if judged is None:
        judged = every_row
    selector = _Selector(scorer, rows, trials, load)
    delivered = tune(scorer, *selector.select(every_row))

    part_of_row = _partition(rows[judged], _N_PARTS, seed=0)
    judged_positions = np.flatnonzero(judged)
    parts = [judged_positions[part_of_row == number] for number in range(part_of_row.max() + 1)]
    predictions = []
    for part in parts:
        usable = _usable_to_predict(part, rows, judged)
        ensemble = _tune_like(delivered, scorer, *selector.select(usable))
        predictions.append(ensemble.decided(selector.blend(ensemble, part)))
    estimate = interval(scorer, rows[np.concatenate(parts)], np.concatenate(predictions), crossed=True)
    return delivered, estimate


class _Selector:
    """Chooses members among the same trials again and again, each time on different rows."""

    def __init__(self, scorer: Scorer, rows: Rows, trials: Sequence[int], load: Callable[[int], Array]) -> None:
        self._rows = rows
        self._trials = trials
        self._load_member = cache(load)  # only members are cached: all the trials' predictions may not fit in memory
        self._blender = Blender(scorer, rows)
        self._errors = np.stack([self._blender.errors(load(trial)) for trial in trials])
        self._n_picks = _N_CUSTOM_PICKS if scorer.custom else _N_PICKS
        self._shuffled = np.random.default_rng(0).permutation(len(rows.y))
        self._sample_size = min(_MAX_SAMPLE_ROWS, max(_MIN_SAMPLE_ROWS, _MAX_CELLS // len(trials)))

    def select(self, usable: Array) -> tuple[dict[int, float], Rows, Array]:
        """Choose members on a sample of the rows in the mask `usable`. Return them, that sample, and its blend."""
        shuffled_usable = self._shuffled[usable[self._shuffled]]
        sample = shuffled_usable[: self._sample_size]
        weights = self._blender.weights(self._errors, self._n_picks, sample)
        members = {trial: weight for trial, weight in zip(self._trials, weights, strict=True) if weight}
        return members, self._rows[sample], self.blend(Ensemble(members=members), sample)

    def blend(self, ensemble: Ensemble, positions: Array) -> Array:
        """Return an ensemble's predictions for the rows at these positions."""
        return ensemble.combine({trial: self._load_member(trial)[positions] for trial in ensemble.members})


def _partition(rows: Rows, n_parts: int, seed: int) -> Array:
    """Return the number of each row's part, of which there are at most `n_parts`.

    A group stays in one part. In time, each part is one period.
    """
    rng = np.random.default_rng(seed)
    if rows.groups is None or rows.groups.min() == rows.groups.max():
        return rng.permutation(len(rows.y)) % n_parts
    if rows.time_ordered:
        return _periods(rows.groups, n_parts)
    distinct, group_of_row = np.unique(rows.groups, return_inverse=True)
    part_of_group = rng.permutation(len(distinct)) % n_parts
    return np.asarray(part_of_group[group_of_row])


def _periods(times: Array, n_periods: int) -> Array:
    """Return each row's period. The periods are of about equal size, and the rows of one time stay together."""
    n_earlier_rows = np.searchsorted(np.sort(times), times)
    periods = n_earlier_rows * n_periods // len(times)
    if not periods.any():  # nearly every row has the last time, but there must be two periods
        periods = times > times.min()
    _, numbered_without_gaps = np.unique(periods, return_inverse=True)
    return numbered_without_gaps


def _usable_to_predict(part: Array, rows: Rows, judged: Array) -> Array:
    """Return a mask of the rows that may choose the ensemble which predicts the rows at the positions `part`."""
    if rows.time_ordered and rows.groups is not None:
        start = rows.groups[part].min()
        # Rows that are not judged have chosen a step already, and may share the part's first time.
        return np.asarray(np.where(judged, rows.groups < start, rows.groups <= start))
    usable = np.ones(len(rows.y), bool)
    usable[part] = False
    return usable


def _tune_like(delivered: Ensemble, scorer: Scorer, members: dict[int, float], rows: Rows, blend: Array) -> Ensemble:
    """Tune an ensemble that is scored in the same form as the delivered one: as labels, or as probabilities."""
    if delivered.why_no_labels:
        return Ensemble(members=members)
    if delivered.scored_as_labels:
        weights = fit_class_weights(scorer, rows, blend)
        assert weights is not None, "whether a metric takes decisions does not depend on the rows"
        return Ensemble(members=members, class_weights=weights.tolist(), scored_as_labels=True)
    return tune(scorer, members, rows, blend)


def interval(scorer: Scorer, rows: Rows, predictions: Array, *, crossed: bool = False) -> Interval | None:
    """Return the score of predictions with a 95% interval by the grouped jackknife, or None if it is not finite.

    The predictions are as `Ensemble.decided` returns them. `crossed` says that each row helped to train the
    models that predicted the others.
    """
    score_on = _score_statistic(scorer, rows, predictions)
    score = score_on(_ALL_ROWS)
    if not math.isfinite(score):
        return None
    reason = _why_no_interval(scorer, rows, predictions)
    if reason:
        return Interval(score=score, low=None, high=None, reason=reason)

    error, t = _jackknife(score_on, rows)
    if scorer.custom:  # nothing is known of its range
        low = score - t * error
        high = score + t * error
    elif scorer.metric.classes and scorer.metric.maximise:  # a share, from 0 to 1
        if crossed:
            error *= _cross_validation_factor(scorer, rows, predictions, score)
        low, high = _wilson(score, t, _effective_rows(scorer, rows, score, error))
    else:
        low, high = _log_scale_interval(scorer, score, t, error)
    return Interval(score=score, low=low, high=high)


def lead(scorer: Scorer, rows: Rows, first: Array, second: Array) -> Interval:
    """Return how much better the predictions `first` score than `second` on the same rows, with a 95% interval.

    Both are as `Ensemble.decided` returns them.
    """
    first_score_on = _score_statistic(scorer, rows, first)
    second_score_on = _score_statistic(scorer, rows, second)

    def difference_on(chosen: Array | slice) -> float:
        return as_loss(scorer.name, second_score_on(chosen)) - as_loss(scorer.name, first_score_on(chosen))

    difference = difference_on(_ALL_ROWS)
    reason = _why_no_interval(scorer, rows, first)
    if reason:
        return Interval(score=difference, low=None, high=None, reason=reason)
    error, t = _jackknife(difference_on, rows)
    return Interval(score=difference, low=difference - t * error, high=difference + t * error)


def _why_no_interval(scorer: Scorer, rows: Rows, predictions: Array) -> str | None:
    if predictions.ndim != 2:  # only classes can be too rare
        return None
    return why_no_interval(scorer, rows, n_classes=predictions.shape[1])


def _score_statistic(scorer: Scorer, rows: Rows, predictions: Array) -> Statistic:
    """Return a function that scores the predictions on any choice of the rows."""
    # The predictions have their class weights already, so the scorer must not apply its own.
    class_weights = np.ones(predictions.shape[-1]) if scorer.metric.weigh else None
    if scorer.name == "roc_auc" and rows.folds is not None and np.bincount(rows.folds).min() >= _MIN_RANKED_ROWS:
        predictions = _ranked_within_folds(rows.folds, predictions)

    def score_on(chosen: Array | slice) -> float:
        targets = rows[chosen]
        return scorer.score(targets.y, predictions[chosen], targets.weights, class_weights)

    return score_on


def _ranked_within_folds(folds: Array, probabilities: Array) -> Array:
    """Return each probability's rank among those of its fold, as a share.

    A fold that holds a rare class's rows trained on fewer of them, so all its probabilities are lower.
    Ranked against other folds' rows, they would make a good model look worse than chance.
    """
    ranks = np.empty(probabilities.shape)
    for fold in np.unique(folds):
        in_fold = folds == fold
        for position, values in enumerate(probabilities[in_fold].T):
            ordered = np.sort(values)
            n_below = np.searchsorted(ordered, values, "left")
            n_at_or_below = np.searchsorted(ordered, values, "right")
            ranks[in_fold, position] = (n_below + n_at_or_below) / 2 / len(values)
    return ranks


def _jackknife(statistic: Statistic, rows: Rows) -> tuple[float, float]:
    """Return a statistic's standard error, and how many of those lie either side of it in a 95% interval."""
    n_wanted = _N_JACKKNIFE_PERIODS if rows.time_ordered else _N_JACKKNIFE_PARTS
    part_of_row = _partition(rows, n_wanted, seed=1)
    n_parts = int(part_of_row.max()) + 1
    t = _T_95
    if n_parts < _N_JACKKNIFE_PARTS:
        from scipy.special import stdtrit

        t = float(stdtrit(n_parts - 1, 0.975))
    values = np.array([statistic(part_of_row != left_out) for left_out in range(n_parts)])
    values = values[np.isfinite(values)]
    error = deviation(values) * math.sqrt(n_parts - 1) if len(values) else 0.0
    return error, t


def _cross_validation_factor(scorer: Scorer, rows: Rows, predictions: Array, score: float) -> float:
    """Return what to multiply a standard error by, because each row trained the models that predict the others.

    A chance likeness between two rows counts twice, once in each one's fold. That doubles the variance where there
    is only noise to learn, and matters less as the score leaves chance behind.
    """
    shuffled = rows[np.random.default_rng(2).permutation(len(rows.y))]
    chance_score = _score_statistic(scorer, shuffled, predictions)(_ALL_ROWS)
    loss_by_chance = max(1 - chance_score, 1e-9)
    share_of_noise = min(1, (1 - score) / loss_by_chance)
    return math.sqrt(1 + share_of_noise)


def _log_scale_interval(scorer: Scorer, score: float, t: float, error: float) -> tuple[float, float]:
    """Return an interval that is symmetric in the log of the loss, because losses are skewed."""
    loss = as_loss(scorer.name, score)
    factor = 1.0
    if loss > 0:
        relative_error = error / loss
        factor = math.exp(min(t * relative_error, _MAX_LOG_FACTOR))
    losses = (loss / factor, min(loss * factor, sys.float_info.max))
    low, high = sorted(as_loss(scorer.name, end) for end in losses)  # `as_loss` also turns a loss into a score
    return low, high


def _effective_rows(scorer: Scorer, rows: Rows, score: float, error: float) -> float:
    """Return how many independent rows, each right or wrong, would give a share with this standard error."""
    if error > _NEGLIGIBLE_ERROR and 0 < score < 1:
        n_effective = score * (1 - score) / error**2
    elif rows.groups is None:
        n_effective = len(rows.y)
    else:
        n_effective = len(np.unique(rows.groups))
    class_sizes = np.bincount(rows.y)
    class_sizes = class_sizes[class_sizes > 0]
    if scorer.metric.by_class and class_sizes.min() < _FEW_ROWS:
        # A class's few rows may all happen to be easy, and then show no error to measure. Its share of the score
        # is still known no better than from that many rows.
        n_for_mean_of_classes = len(class_sizes) ** 2 / (1 / class_sizes).sum()
        n_effective = min(n_effective, n_for_mean_of_classes)
    return float(n_effective)


def _wilson(share: float, t: float, n_rows: float) -> tuple[float, float]:
    """Return Wilson's interval, which stays inside 0 to 1 and keeps a width when every row is right."""
    shrinkage = t**2 / n_rows  # towards one half
    half_width = math.sqrt(shrinkage * (share * (1 - share) + shrinkage / 4))
    centre = share + shrinkage / 2
    low = (centre - half_width) / (1 + shrinkage)
    high = (centre + half_width) / (1 + shrinkage)
    return low, high
