"""The part of gradient boosting that its libraries share: inputs, early stopping and deadlines.

A library's module provides a function that starts one fold's `Booster`, and one that loads it. `fit` and `load` here
do the rest. Beside the library's own file, a fold's checkpoint has these keys and those of `target_stats`:

    kept      the features that the booster takes; the target statistics follow them
    origins   for each of those inputs, what is subtracted from it
"""

import itertools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from trainers import checkpoint, encoding, target_stats
from trainers.contract import SMALL_TABLE, Feature, FitContext, FoldModels, Predict, Problem, PrunedError, Shape
from trainers.monitor import Array
from trainers.space import Param, Params
from trainers.target_stats import State

# The parameters that this module acts on. The libraries never see them.
PARAMS = {
    "n_estimators": Param(20_000, low=1, aliases=("num_iterations", "num_boost_round", "num_round")),
    "early_stopping_rounds": Param(0, aliases=("early_stopping_round",)),  # 0: set by the learning rate
    "target_stats": Param(False),
}
MAX_NATIVE_LEVELS = 64  # with target statistics, splitting on more levels than this only overfits

_MIN_GAIN = 3e-4  # of the loss; by default, rounds that gain less do not count as progress
_PATIENCE_TIMES_RATE = 2.5  # a lower learning rate needs proportionally more rounds to show progress
_MIN_PATIENCE = 20  # rounds
_ORIGIN_SAMPLE = 2000  # rows
_MIN_DISTINCT_SHARE = 0.99  # of a column's distinct values, which must stay apart when it is shifted


class Booster(Protocol):
    """One fold's model as it grows."""

    def grow(self) -> None:
        """Add one round of trees."""

    def predict_valid(self) -> Array:
        """Return the current predictions for the fold's validation rows."""

    def predict_train(self) -> Array:
        """Return the current predictions for the monitor's sample of training rows."""

    def save(self, stem: Path, n_rounds: int) -> Array:
        """Write the first `n_rounds` to `stem` plus the library's suffix, and return each input's total gain."""


@dataclass(frozen=True)
class Inputs:
    """One fold's rows as a booster takes them."""

    state: State  # what makes the same inputs from new rows
    train: Array  # (training rows, inputs)
    valid: Array  # (validation rows, inputs)
    categorical: list[bool]  # for each input


def fold_inputs(problem: Problem, fold: int, stats: bool) -> Inputs:
    """Return the fold's rows as a booster takes them: numbers counted from their origins, then any statistics."""
    stats_state, statistics = target_stats.fit_if_wanted(problem, fold, wanted=stats)
    features = problem.features
    rows = problem.folds[fold]
    kept = [i for i, feature in enumerate(features) if not (stats and _has_too_many_levels(feature))]
    categorical = [features[i].n_levels > 0 for i in kept] + [False] * statistics.shape[1]
    train = np.hstack([problem.x[rows.train][:, kept], statistics[rows.train]])
    valid = np.hstack([problem.x[rows.valid][:, kept], statistics[rows.valid]])

    origins = _origins(train)
    origins[categorical] = 0
    train -= origins
    valid -= origins
    state = {**stats_state, "kept": np.array(kept, np.int64), "origins": origins}
    return Inputs(state=state, train=train, valid=valid, categorical=categorical)


def _has_too_many_levels(feature: Feature) -> bool:
    """Return whether a feature's target statistics should take its place, rather than stand beside it."""
    return feature.many_codes and feature.n_levels > MAX_NATIVE_LEVELS


def _origins(train: Array) -> Array:
    """Return each column's least value. LightGBM bins each side of zero apart, so a shift would move its bins.

    A column stays where it is if float32 would merge its values, as it does beside a stand-in such as -1e9.
    """
    lowest = np.nan_to_num(np.fmin.reduce(train, axis=0))
    sample = np.sort(train[:: math.ceil(len(train) / _ORIGIN_SAMPLE)], axis=0)
    n_steps_before = (np.diff(sample, axis=0) > 0).sum(axis=0)
    n_steps_after = (np.diff(sample - lowest, axis=0) > 0).sum(axis=0)
    return np.where(n_steps_after >= _MIN_DISTINCT_SHARE * n_steps_before, lowest, 0)


def library_params(context: FitContext, fold: int, powers: Mapping[str, int]) -> Params:
    """Return the parameters that the library takes. `powers` names those that are in the target's units."""
    params = {name: value for name, value in context.params.items() if name not in PARAMS}
    if context.problem.objective != "squared":  # other gradients have no unit
        return params
    return context.problem.target_scale(fold).convert(params, powers)


def feature_share(shape: Shape) -> float:
    """Return the share of the features that each tree should see, as a first guess."""
    by_width = 2 / len(shape.features) ** 0.5  # fewer on a wide table
    by_rows = max(1, shape.n_rows / 10_000) ** 0.2  # more where many rows can support interactions
    return float(max(0.2, min(0.9, by_width * by_rows)))


def expected_rounds(params: Params, shape: Shape) -> float:
    """Return roughly where early stopping ends: later with a lower rate, and with more rows to learn from."""
    stops_soon = shape.n_classes == 2 or shape.n_rows < SMALL_TABLE
    factor = 2 if stops_soon else 4.5
    n_rounds = factor * shape.n_rows**0.25 / params["learning_rate"]
    return float(min(params["n_estimators"], n_rounds))


class Stopper:
    """Scores one fold every few rounds, and says when it should stop."""

    def __init__(self, context: FitContext, fold: int, deadline: float) -> None:
        params = context.params
        self._context = context
        self._fold = fold
        self._deadline = deadline
        if params["early_stopping_rounds"]:
            self._patience = params["early_stopping_rounds"]
            self._min_gain = 0.0
        else:
            self._patience = max(_MIN_PATIENCE, round(_PATIENCE_TIMES_RATE / params["learning_rate"]))
            self._min_gain = _MIN_GAIN
        self._max_rounds = min(params["n_estimators"], context.refit_steps or math.inf)
        self._next_scored_round = 1
        # The latest loss that counted as progress, and its round.
        self._progress_loss = math.inf
        self._progress_round = 0

    def __call__(self, n_rounds: int, predict_valid: Callable[[], Array], predict_train: Callable[[], Array]) -> bool:
        """Return whether to stop after `n_rounds`. Raise PrunedError if the model has diverged."""
        context = self._context
        monitor = context.monitors[self._fold]
        out_of_time = time.time() > self._deadline
        out_of_rounds = n_rounds >= self._max_rounds
        if n_rounds < self._next_scored_round and not out_of_time and not out_of_rounds:
            return False

        # Scoring every round would cost as much as growing a small tree.
        interval = max(1, min(n_rounds // 8, self._patience // 5))
        self._next_scored_round = n_rounds + interval
        loss = monitor.update(n_rounds, predict_valid(), predict_train)
        if not math.isfinite(loss):
            raise PrunedError(f"diverged: fold {self._fold}'s loss is not finite at round {n_rounds}")
        if out_of_time:
            context.shrunk = True

        if monitor.best_loss + abs(monitor.best_loss) * self._min_gain < self._progress_loss:
            self._progress_loss = monitor.best_loss
            self._progress_round = monitor.best_step
        stalled = context.refit_steps is None and n_rounds - self._progress_round >= self._patience
        return bool(out_of_time or out_of_rounds or stalled)


def fit(context: FitContext, start: Callable[[FitContext, int], tuple[State, Booster]]) -> None:
    """Train and save each fold in turn. `start` gives a fold's `Inputs.state`, and its booster with no trees yet."""
    seconds_to_save = 0.0  # as the previous fold took
    for fold, monitor in enumerate(context.monitors):
        should_stop = Stopper(context, fold, deadline=context.fold_deadline(fold) - seconds_to_save)
        state, booster = start(context, fold)
        for n_rounds in itertools.count(1):
            booster.grow()
            if should_stop(n_rounds, booster.predict_valid, booster.predict_train):
                break
        context.end_fold(fold)

        started_saving = time.time()
        gains = booster.save(context.folder / f"fold{fold}", monitor.best_step)
        owners = [*state["kept"], *target_stats.sources(state)]
        importance = encoding.by_feature(owners, gains, len(context.problem.features))
        checkpoint.save_fold(context.folder, fold, state | {checkpoint.IMPORTANCE: importance})
        seconds_to_save = time.time() - started_saving


def load(folder: Path, load_fold: Callable[[Path], Predict]) -> FoldModels:
    """Return a checkpoint's fold models. `load_fold` reads what `Booster.save` wrote to a stem."""
    states = checkpoint.load_folds(folder)
    models = [load_fold(folder / f"fold{fold}") for fold in range(len(states))]

    def predict_each(x: Array) -> list[Array]:
        return [model(_transform(state, x)) for state, model in zip(states, models, strict=True)]

    return FoldModels(predict_each)


def _transform(state: State, x: Array) -> Array:
    """Return new rows of features as the inputs that a fold's booster trained on."""
    inputs = np.hstack([x[:, state["kept"]], target_stats.transform(state, x)])
    inputs -= state.get("origins", 0)  # format 1 has none
    return inputs


def as_predictions(output: Array, is_classifier: bool) -> Array:
    """Return a library's output as (rows,) numbers or (rows, classes) probabilities."""
    output = output.astype(np.float64)
    if is_classifier and output.ndim == 1:  # of two classes, both libraries give only the second's probability
        return np.column_stack([1 - output, output])
    return output
