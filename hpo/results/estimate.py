"""The ensemble, and an honest estimate of its score.

The whole choice (trials, weights, temperature, threshold) is repeated on parts of the rows, and each time
judged on the rows that it did not see. The predictions used were stopped early on other rows too.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from hpo.data.table import Rows
from hpo.metrics import Scorer, as_loss
from hpo.results.blend import Blender, tune
from hpo.results.interval import Interval
from hpo.results.recipe import Recipe
from trainers.watch import Array

_N_PICKS, _N_CUSTOM_PICKS = 30, 8  # a user's metric is called for each trial at each pick
_N_PARTS = 5
_MAX_CELLS = 1_500_000  # trials times rows in one selection, which bounds its time
_MIN_ROWS, _MAX_ROWS = 5000, 30_000
_N_GROUPS, _T_95 = 40, 2.023  # Student's t for 39 degrees of freedom
_N_PERIODS = 10  # few and long, because neighbours in time have like errors
Statistic = Callable[[Array | slice], float]  # of some of the rows


def deal(rows: Rows, n_parts: int, seed: int) -> Array:
    """A part for each row. A group stays together, and in time a part is one period. There may be fewer parts."""
    rng = np.random.default_rng(seed)
    if rows.units is None or not np.ptp(rows.units):
        return rng.permutation(len(rows.y)) % n_parts
    if rows.forward:
        parts = np.searchsorted(np.sort(rows.units), rows.units) * n_parts // len(rows.y)
        return np.unique(parts if parts.any() else rows.units > rows.units.min(), return_inverse=True)[1]
    groups = np.unique(rows.units, return_inverse=True)[1]
    return np.asarray(rng.permutation(groups.max() + 1)[groups] % n_parts)


def build_ensemble(
    scorer: Scorer, rows: Rows, trials: Sequence[int], load: Callable[[int], Array], judged: Array | None = None
) -> tuple[Recipe, Interval | None]:
    """`load` gives a trial's cross-fitted predictions for `rows`. The estimate is on those marked `judged`."""
    blender, member = Blender(scorer, rows), cache(load)
    errors = np.stack([blender.errors(load(trial)) for trial in trials])
    order = np.random.default_rng(0).permutation(len(rows.y))

    def choose(usable: Array) -> Recipe:
        chosen = order[usable[order]][: min(_MAX_ROWS, max(_MIN_ROWS, _MAX_CELLS // len(trials)))]
        weights = blender.weights(errors, _N_CUSTOM_PICKS if scorer.custom else _N_PICKS, chosen)
        plain = Recipe(members={trial: weight for trial, weight in zip(trials, weights, strict=True) if weight})
        return tune(scorer, plain.members, rows[chosen], apply(plain, chosen))

    def apply(recipe: Recipe, to: Array) -> Array:
        return recipe.decided(recipe.combine({trial: member(trial)[to] for trial in recipe.members}))

    def usable_for(part: Array) -> Array:
        if rows.forward and rows.units is not None:
            return np.asarray(rows.units < rows.units[part].min() + ~scored)  # rows that chose a step may tie
        return ~np.isin(np.arange(len(order)), part)

    scored = np.ones(len(order), bool) if judged is None else judged
    dealt = deal(rows[scored], _N_PARTS, 0)
    parts = [np.flatnonzero(scored)[dealt == i] for i in range(dealt.max() + 1)]
    unseen = np.concatenate([apply(choose(usable_for(part)), part) for part in parts])
    return choose(np.ones(len(order), bool)), interval(scorer, rows[np.concatenate(parts)], unseen, crossed=True)


def _scoring(scorer: Scorer, rows: Rows, predictions: Array) -> Statistic:
    even = np.ones(predictions.shape[-1]) if scorer.metric.weigh else None

    def score(chosen: Array | slice) -> float:
        return scorer.score((some := rows[chosen]).y, predictions[chosen], some.weights, even)

    return score


def _jackknife(statistic: Statistic, rows: Rows) -> tuple[float, float]:
    """The standard error, and how many of those make a 95% interval."""
    group = deal(rows, _N_PERIODS if rows.forward else _N_GROUPS, 1)
    n_groups, t = int(group.max()) + 1, _T_95
    if n_groups < _N_GROUPS:
        from scipy.special import stdtrit

        t = float(stdtrit(n_groups - 1, 0.975))
    values = [value for g in range(n_groups) if math.isfinite(value := statistic(group != g))]
    return float(np.std(values or [0])) * math.sqrt(n_groups - 1), t


def interval(scorer: Scorer, rows: Rows, predictions: Array, *, crossed: bool = False) -> Interval | None:
    """The score of `decided` predictions, with a 95% interval by the grouped jackknife.

    `crossed` says that each row helped to train the models that predicted the others.
    """
    score = _scoring(scorer, rows, predictions)
    if not math.isfinite(middle := score(slice(None))):
        return None
    error, t = _jackknife(score, rows)
    if scorer.custom:  # nothing is known of its range
        ends = [middle - t * error, middle + t * error]
    elif scorer.metric.classes and scorer.metric.maximise:
        if crossed:
            # A chance likeness between two rows counts twice, once in each one's fold. That doubles the
            # variance where there is only noise to learn, and matters less as the score leaves chance behind.
            chance = _scoring(scorer, rows[np.random.default_rng(2).permutation(len(rows.y))], predictions)(slice(None))
            error *= math.sqrt(1 + min(1, (1 - middle) / max(1 - chance, 1e-9)))
        # Wilson's interval stays inside 0 to 1, and keeps a width when every row is right.
        n_independent = len(rows.y if rows.units is None else np.unique(rows.units))
        pull = t**2 / (middle * (1 - middle) / error**2 if error > 1e-12 and 0 < middle < 1 else n_independent)
        half = math.sqrt(pull * (middle * (1 - middle) + pull / 4))
        ends = [(middle + pull / 2 + sign * half) / (1 + pull) for sign in (-1, 1)]
    else:  # losses are skewed, so the interval is even on a log scale
        loss = as_loss(scorer.name, middle)
        factor = math.exp(min(t * error / loss, 50)) if loss > 0 else 1.0
        ends = sorted(as_loss(scorer.name, end) for end in (loss / factor, loss * factor))
    return Interval(score=middle, low=ends[0], high=ends[1])


def lead(scorer: Scorer, rows: Rows, first: Array, second: Array) -> Interval:
    """How much better `first`'s decided predictions score than `second`'s on the same rows."""
    ours, theirs = _scoring(scorer, rows, first), _scoring(scorer, rows, second)

    def difference(chosen: Array | slice) -> float:
        return as_loss(scorer.name, theirs(chosen)) - as_loss(scorer.name, ours(chosen))

    middle, (error, t) = difference(slice(None)), _jackknife(difference, rows)
    return Interval(score=middle, low=middle - t * error, high=middle + t * error)
