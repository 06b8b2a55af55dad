"""The part of gradient boosting that its libraries share: inputs, early stopping and deadlines."""

import itertools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from trainers import checkpoint, encoding, target_stats
from trainers.contract import SMALL_TABLE, FitContext, FoldModels, Predict, Problem, PrunedError, Shape
from trainers.monitor import Array
from trainers.space import Param, Params
from trainers.target_stats import State

PARAMS = {
    "n_estimators": Param(20_000, 1, aliases=("num_iterations", "num_boost_round", "num_round")),
    "early_stopping_rounds": Param(0, aliases=("early_stopping_round",)),  # 0: set by the learning rate
    "target_stats": Param(False),
}
_MIN_GAIN = 3e-4  # of the loss; by default, rounds that gain less do not count as progress
MAX_NATIVE_LEVELS = 64  # with target statistics, splitting on more levels than this only overfits
_ORIGIN_SAMPLE = 2000  # rows


class Booster(Protocol):
    """One fold's model as it grows."""

    def grow(self) -> None: ...
    def predict_valid(self) -> Array: ...
    def predict_train(self) -> Array: ...
    def save(self, stem: Path, n_rounds: int) -> Array:
        """Returns each input's total gain."""


@dataclass(frozen=True)
class Inputs:
    state: State
    train: Array
    valid: Array
    categorical: list[bool]


def fold_inputs(problem: Problem, fold: int, stats: bool) -> Inputs:
    """Return the fold's rows as a booster takes them: numbers counted from their origins, then any statistics."""
    state, extra = target_stats.fit(problem, fold) if stats else ({}, target_stats.transform({}, problem.x))
    features = problem.features
    rows = problem.folds[fold]
    kept = [i for i, f in enumerate(features) if not (stats and f.many_codes and f.n_levels > MAX_NATIVE_LEVELS)]
    categorical = [features[i].n_levels > 0 for i in kept] + [False] * extra.shape[1]
    train = np.hstack([problem.x[rows.train][:, kept], extra[rows.train]])
    valid = np.hstack([problem.x[rows.valid][:, kept], extra[rows.valid]])
    origins = _origins(train)
    origins[categorical] = 0
    train -= origins
    valid -= origins
    return Inputs({**state, "kept": np.array(kept, np.int64), "origins": origins}, train, valid, categorical)


def _origins(train: Array) -> Array:
    """Return each column's least value. LightGBM bins each side of zero apart, so a shift would move its bins.

    A column stays where it is if float32 would merge its values, as it does beside a stand-in such as -1e9.
    """
    lowest = np.nan_to_num(np.fmin.reduce(train, axis=0))
    sample = np.sort(train[:: math.ceil(len(train) / _ORIGIN_SAMPLE)], axis=0)
    n_steps_before = (np.diff(sample, axis=0) > 0).sum(axis=0)
    n_steps_after = (np.diff(sample - lowest, axis=0) > 0).sum(axis=0)
    return np.where(n_steps_after >= 0.99 * n_steps_before, lowest, 0)


def library_params(training: FitContext, fold: int, powers: Mapping[str, int]) -> Params:
    """Return the parameters that the library takes. `powers` names those that are in the target's units."""
    params = {name: value for name, value in training.params.items() if name not in PARAMS}
    if training.problem.objective != "squared":  # other gradients have no unit
        return params
    return training.problem.target_scale(fold).convert(params, powers)


def feature_share(shape: Shape) -> float:
    """Of the features, for each tree: fewer on wide tables, more where many rows can support interactions."""
    return float(max(0.2, min(0.9, 2 / len(shape.features) ** 0.5 * max(1, shape.n_rows / 10_000) ** 0.2)))


def expected_rounds(params: Params, shape: Shape) -> float:
    """Roughly where early stopping ends: later with a lower rate, and with more rows to learn from."""
    factor = 2 if shape.n_classes == 2 or shape.n_rows < SMALL_TABLE else 4.5
    return float(min(params["n_estimators"], factor * shape.n_rows**0.25 / params["learning_rate"]))


class Stopper:
    """Scores one fold every few rounds, and says when it should stop."""

    def __init__(self, training: FitContext, fold: int, ends: float) -> None:
        params = training.params
        self._training = training
        self._fold = fold
        self._ends = ends
        self._patience = params["early_stopping_rounds"] or max(20, round(2.5 / params["learning_rate"]))
        self._min_gain = 0 if params["early_stopping_rounds"] else _MIN_GAIN
        self._max_rounds = min(params["n_estimators"], training.refit_steps or math.inf)
        self._next_look = 1
        self._mark = math.inf
        self._marked_at = 0

    def __call__(self, n_rounds: int, predict_valid: Callable[[], Array], predict_train: Callable[[], Array]) -> bool:
        training = self._training
        monitor = training.monitors[self._fold]
        late = time.time() > self._ends
        last = n_rounds >= self._max_rounds
        if n_rounds < self._next_look and not late and not last:
            return False
        # Scoring every round would cost as much as growing a small tree.
        self._next_look = n_rounds + max(1, min(n_rounds // 8, self._patience // 5))
        if not math.isfinite(monitor.update(n_rounds, predict_valid(), predict_train)):
            raise PrunedError(f"diverged: fold {self._fold}'s loss is not finite at round {n_rounds}")
        training.shrunk |= late
        if monitor.best_loss + abs(monitor.best_loss) * self._min_gain < self._mark:
            self._mark = monitor.best_loss
            self._marked_at = monitor.best_step
        stalled = training.refit_steps is None and n_rounds - self._marked_at >= self._patience
        return bool(late or last or stalled)


def fit(training: FitContext, start: Callable[[FitContext, int], tuple[State, Booster]]) -> None:
    saving = 0.0  # seconds that the last fold took to save
    for fold, monitor in enumerate(training.monitors):
        should_stop = Stopper(training, fold, training.fold_deadline(fold) - saving)
        state, booster = start(training, fold)
        for n_rounds in itertools.count(1):
            booster.grow()
            if should_stop(n_rounds, booster.predict_valid, booster.predict_train):
                break
        training.on_stage(fold < len(training.monitors) - 1)
        saving = time.time()
        gains = booster.save(training.folder / f"fold{fold}", monitor.best_step)
        owners = [*state["kept"], *target_stats.sources(state)]
        importance = encoding.by_feature(owners, gains, len(training.problem.features))
        checkpoint.save_fold(training.folder, fold, state | {checkpoint.IMPORTANCE: importance})
        saving = time.time() - saving


def load(folder: Path, load_fold: Callable[[Path], Predict]) -> FoldModels:
    folds = [(state, load_fold(folder / f"fold{i}")) for i, state in enumerate(checkpoint.load_folds(folder))]

    def inputs(state: State, x: Array) -> Array:
        columns = np.hstack([x[:, state["kept"]], target_stats.transform(state, x)])
        columns -= state.get("origins", 0)  # format 1 has none
        return columns

    return FoldModels(lambda x: [model(inputs(state, x)) for state, model in folds])


def as_predictions(output: Array, classes: bool) -> Array:
    """Both libraries give only the second class's probability when there are two."""
    output = output.astype(np.float64)
    return np.column_stack([1 - output, output]) if classes and output.ndim == 1 else output
