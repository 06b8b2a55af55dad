"""The ensemble, and an honest estimate of its score.

The whole choice (trials, weights, temperature, threshold) is repeated on parts of the rows, and each time
judged on the rows that it did not see. The predictions used were stopped early on other rows too.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from hpo.metrics import Scorer, as_loss
from hpo.results.blend import Blender, combine, tune
from hpo.stores.records import Interval, Recipe
from trainers.watch import Array

_N_PICKS = 30
_N_PARTS = 5
_MAX_CELLS = 1_500_000  # trials times rows in one selection, which bounds its time
_MIN_ROWS, _MAX_ROWS = 5000, 30_000
_N_GROUPS, _T_95 = 40, 2.023  # Student's t for 39 degrees of freedom


def build_ensemble(
    scorer: Scorer, y: Array, trials: Sequence[int], load: Callable[[int], Array]
) -> tuple[Recipe, Interval | None]:
    """`load` gives a trial's cross-fitted predictions for the rows of `y`."""
    blender, member = Blender(scorer, y), cache(load)
    errors = np.stack([blender.errors(load(trial)) for trial in trials])
    order = np.random.default_rng(0).permutation(len(y))

    def choose(rows: Array) -> Recipe:
        rows = rows[: min(_MAX_ROWS, max(_MIN_ROWS, _MAX_CELLS // len(trials)))]
        weights = blender.weights(errors, _N_PICKS, rows)
        plain = Recipe(members={trial: weight for trial, weight in zip(trials, weights, strict=True) if weight})
        return tune(scorer, plain.members, y[rows], apply(plain, rows))

    def apply(recipe: Recipe, rows: Array) -> Array:
        return decided(recipe, combine(recipe, {trial: member(trial)[rows] for trial in recipe.members}))

    parts = np.array_split(order, _N_PARTS)
    unseen = [apply(choose(np.concatenate(parts[:i] + parts[i + 1 :])), part) for i, part in enumerate(parts)]
    return choose(order), interval(scorer, y[order], np.concatenate(unseen), crossed=True)


def decided(recipe: Recipe, predictions: Array) -> Array:
    """Predictions whose largest entry is the label to give."""
    return predictions if recipe.class_weights is None else predictions * recipe.class_weights


def interval(scorer: Scorer, y: Array, predictions: Array, *, crossed: bool = False) -> Interval | None:
    """The score of `decided` predictions, with a 95% interval by the grouped jackknife.

    `crossed` says that each row helped to train the models that predicted the others.
    """

    def score(rows: Array | slice, y: Array = y) -> float:
        return scorer.score(
            y[rows], predictions[rows], np.ones(predictions.shape[-1:]) if scorer.metric.weigh else None
        )

    if not math.isfinite(middle := score(slice(None))):
        return None
    n_groups = min(_N_GROUPS, len(y))
    group = np.random.default_rng(1).permutation(len(y)) % n_groups
    error = float(np.nanstd([score(group != g) for g in range(n_groups)])) * math.sqrt(n_groups - 1)
    if scorer.metric.classes and scorer.metric.maximise:
        if crossed:
            # A chance likeness between two rows counts twice, once in each one's fold. That doubles the
            # variance where there is only noise to learn, and matters less as the score leaves chance behind.
            chance = score(slice(None), np.random.default_rng(2).permutation(y))
            error *= math.sqrt(1 + min(1, (1 - middle) / max(1 - chance, 1e-9)))
        # Wilson's interval stays inside 0 to 1, and keeps a width when every row is right.
        n = middle * (1 - middle) / error**2 if error > 1e-12 and 0 < middle < 1 else len(y)
        pull = _T_95**2 / n
        half = math.sqrt(pull * (middle * (1 - middle) + pull / 4))
        ends = [(middle + pull / 2 + sign * half) / (1 + pull) for sign in (-1, 1)]
    else:  # losses are skewed, so the interval is even on a log scale
        loss = as_loss(scorer.name, middle)
        factor = math.exp(min(_T_95 * error / loss, 50)) if loss > 0 else 1.0
        ends = sorted(as_loss(scorer.name, end) for end in (loss / factor, loss * factor))
    return Interval(score=middle, low=ends[0], high=ends[1])
