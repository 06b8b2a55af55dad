"""What a model family is given and what it must provide. `tests/trainers/test_contract.py` enforces it.

A family is described by a `Family`. Its `fit` takes a `FitContext`, which holds the `Problem`. It trains one model
for each fold, reports to that fold's monitor, and writes a checkpoint. Its `load` reads that back as `FoldModels`.
"""

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import numpy as np

from trainers.monitor import Array, Fold, FoldMonitor, Loss, take
from trainers.space import Param, Params, Space
from trainers.target_scale import TargetScale

T = TypeVar("T")
Objective = Literal["squared", "absolute", "classes"]
# Rows of features -> the mean over the fold models: (rows,) numbers or (rows, classes) probabilities.
Predict = Callable[[Array], Array]

SMALL_TABLE = 2500  # rows in a fold; below this, models need far more regularisation
HUGE_TABLE = 1_000_000  # rows
ABSENT_CLASS_LOGIT = -30.0  # for a class that a fold's training rows lack: its probability is tiny, but not 0
_MAX_LOGIT = 35  # within this, neither of two classes' probabilities rounds to 0 in float64
_MAX_HELD_CELLS = 100_000_000  # over all folds
_MAX_CACHED_FOLDS = 100
_ENCODING_SECONDS_PER_CELL = 3e-7
_MIN_CLASS_TOTAL = 1e-300  # avoids dividing by 0 for a class that a fold lacks


class PrunedError(Exception):
    """The trial is not worth finishing. The message says why."""


@dataclass(frozen=True)
class FoldModels:
    """The models of a checkpoint. Calling it gives the mean of their predictions."""

    predict_each: Callable[[Array], Sequence[Array]]  # rows of features -> each fold's predictions

    def __call__(self, x: Array) -> Array:
        """Return the mean of the folds' predictions for these rows."""
        return np.asarray(np.mean(self.predict_each(x), axis=0, dtype=np.float64))


@dataclass(frozen=True)
class Feature:
    """One column of the feature matrix, typed without looking at the target."""

    n_levels: int = 0  # above 0, a category coded 0..n_levels-1
    binary: bool = False
    has_missing: bool = False
    many_codes: bool = False  # many repeated values that may be names rather than amounts

    @property
    def continuous(self) -> bool:
        """Return whether the feature is a number with more than two values."""
        return not self.n_levels and not self.binary


@dataclass(frozen=True)
class Shape:
    """The facts about a table that spaces, portfolios and cost estimates may depend on."""

    n_rows: int  # training rows of one fold
    n_folds: int
    n_classes: int  # 0 for regression
    features: Sequence[Feature]
    n_refit_rows: int = 0  # above 0, a trial ends by training one more model, on this many rows

    @property
    def refit_share(self) -> float:
        """Return the share of a trial's work that goes into its refit."""
        return self.n_refit_rows / (self.n_refit_rows + self.n_rows * self.n_folds)

    @property
    def has_codes(self) -> bool:
        """Return whether any feature can be given target statistics."""
        return any(feature.many_codes for feature in self.features)

    @property
    def n_outputs(self) -> int:
        """Return how many numbers a model computes for each row."""
        return count_outputs(self.n_classes)


def is_bulky(n_rows: int, n_features: int, n_folds: int) -> bool:
    """Return whether a table is too large to hold an encoding of it for each fold or setting at once."""
    return n_rows >= HUGE_TABLE or n_rows * n_features * n_folds > _MAX_HELD_CELLS


def encoding_seconds(n_rows: int, n_features: int) -> float:
    """Return roughly how long one core takes to encode and bin rows. Unlike training, that cannot be cut short."""
    return n_rows * n_features * _ENCODING_SECONDS_PER_CELL


def count_outputs(n_classes: int) -> int:
    """Return how many numbers a model computes for each row. Regression needs one, and so do two classes."""
    return n_classes if n_classes > 2 else 1


def to_probabilities(logits: Array) -> Array:
    """Return (..., classes) probabilities from logits, which are (..., 1) for two classes and else (..., classes)."""
    if logits.shape[-1] == 1:
        bounded = np.clip(logits.astype(np.float64), -_MAX_LOGIT, _MAX_LOGIT)
        positive = 1 / (1 + np.exp(-bounded))
        return np.concatenate([1 - positive, positive], axis=-1)
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return cast(Array, weights / weights.sum(axis=-1, keepdims=True))


@dataclass
class Problem:
    """A sweep's table and folds. It lives as long as its process, so trials share what it remembers."""

    x: Array  # (rows, features) float32; NaN is missing or unseen
    y: Array  # (rows,) numbers, or classes 0..n_classes-1
    features: Sequence[Feature]
    folds: Sequence[Fold]
    n_classes: int  # 0 for regression
    objective: Objective
    loss: Loss  # what early stopping minimises
    weights: Array | None = None  # by row; they count in training and in every loss
    class_weights: Literal["balanced"] | Sequence[float] | None = None  # they count in training only
    groups: Array | None = None  # by row: its group, or with `time_ordered` its rank in time
    time_ordered: bool = False
    logged: bool = False  # `y` is the log of the user's target
    standardised: bool = False  # families learn and predict a regression target in each fold's standard units
    # The cache of `remember`: name -> (settings, fold -> what was built).
    _memory: dict[str, tuple[Hashable, dict[int, Any]]] = field(default_factory=dict, init=False)
    _scales: dict[int, TargetScale] = field(default_factory=dict, init=False)

    def target_scale(self, fold: int) -> TargetScale:
        """Return what turns `y` into the fold's `targets`. It is measured on the fold's training rows."""
        if not self.standardised:
            return TargetScale()
        if fold not in self._scales:
            self._scales[fold] = TargetScale.fit(self.y[self.folds[fold].train])
        return self._scales[fold]

    def targets(self, fold: int, rows: Array | slice) -> Array:
        """Return what a family learns in this fold, for these rows of the table."""
        y = self.y[rows]
        if not self.standardised:
            return y
        # Rounding removes the last bits, which depend on the unit and would break ties between splits.
        return self.target_scale(fold).encode(y).astype(np.float32).astype(np.float64)

    def train_weights(self, fold: int) -> Array | None:
        """Return the weights of the fold's training rows, or None if there are neither row nor class weights.

        Their mean is 1, so that penalties mean the same as without them.
        """
        train = self.folds[fold].train
        weights = take(self.weights, train)
        if self.class_weights is not None:
            labels = self.y[train]
            if self.class_weights == "balanced":
                totals = np.bincount(labels, weights=weights, minlength=self.n_classes)
                by_class = 1 / np.maximum(totals, _MIN_CLASS_TOTAL)
            else:
                by_class = np.asarray(self.class_weights)
            weights = by_class[labels] if weights is None else by_class[labels] * weights
        return None if weights is None else weights / weights.mean()

    @property
    def bulky(self) -> bool:
        """Return whether the table is so large that only one encoding of it is held at a time."""
        return is_bulky(len(self.y), len(self.features), len(self.folds))

    def forget(self) -> None:
        """Free everything that `remember` has cached."""
        self._memory.clear()

    def remember(self, name: str, settings: Hashable, fold: int, build: Callable[[], T]) -> T:
        """Return the result of `build`, cached for each fold. Only the latest `settings` of each name are kept."""
        # Trials on a GPU share the cache between threads, so an entry is read and replaced in one piece.
        cached_settings, by_fold = self._memory.get(name, (settings, {}))
        same_settings = cached_settings == settings
        if same_settings and fold in by_fold:
            return cast(T, by_fold[fold])
        if self.bulky:
            self.forget()
        if self.bulky or not same_settings or len(by_fold) >= _MAX_CACHED_FOLDS:
            by_fold = {}
        self._memory[name] = (settings, by_fold)  # frees the old entry before the new one is built
        built = build()
        by_fold[fold] = built
        self._memory[name] = (settings, by_fold)  # `build` may have called `remember`, and so emptied the cache
        return built


@dataclass
class FitContext:
    """What a family's `fit` is given for one trial: the problem, the limits, and where the results go."""

    problem: Problem
    params: Params
    folder: Path  # receives the checkpoint
    seed: int = 0
    device: str = "cpu"  # as asked; the family sets what it really used
    n_threads: int = 1
    deadline: float = math.inf  # on time.time(); a family shrinks its work to end by then
    # Called after each stage (a fold, or a tenth of the epochs) with whether to allow pruning there.
    on_stage: Callable[[bool], None] = lambda prunable: None
    shrunk: bool = False  # the work was cut down to meet the deadline
    peak_bytes: int | None = None  # on the GPU, from a family that can tell
    monitors: list[FoldMonitor] = field(default_factory=list)  # one for each fold
    # Set for a refit, which has no rows to stop on: a family that stops early takes this many steps and keeps the last.
    refit_steps: int | None = None

    def __post_init__(self) -> None:
        problem = self.problem
        keep_last = self.refit_steps is not None
        if not self.monitors:
            self.monitors = [
                FoldMonitor(problem.loss, problem.y, fold, problem.weights, keep_last=keep_last)
                for fold in problem.folds
            ]

    def take_report(self, part: "FitContext") -> None:
        """Take over the device, peak memory and `shrunk` of a context that did some or all of this one's work."""
        self.device = part.device
        self.shrunk = self.shrunk or part.shrunk
        peak_bytes = max(self.peak_bytes or 0, part.peak_bytes or 0)
        self.peak_bytes = peak_bytes or None

    def fold_deadline(self, fold: int) -> float:
        """Return when a fold that starts now should end, so that each later fold gets as much time."""
        now = time.time()
        n_folds_left = len(self.monitors) - fold
        return now + (self.deadline - now) / n_folds_left

    def end_fold(self, fold: int) -> None:
        """Report a trained fold as a stage. The trial may be pruned there, unless that fold was the last."""
        more_to_come = fold < len(self.monitors) - 1
        self.on_stage(more_to_come)


@dataclass(frozen=True)
class Family:
    """A kind of model: what may be tuned, how to search it, and how to train and load it."""

    params: Mapping[str, Param]  # every parameter that a sweep may set
    space: Callable[[Shape], Space]  # the built-in search space
    portfolio: Callable[[Shape], list[Params]]  # strong configurations to try first, cheapest first
    cost: Callable[[Params, Shape], float]  # rough seconds on one core; the search calibrates it
    cost_parameter: tuple[str, float] | None  # multiplying this parameter by this factor makes a trial cheaper
    fit: Callable[[FitContext], None]
    load: Callable[[Path], FoldModels]
    modules: tuple[str, ...]  # what `fit` imports, so that a worker can do it ahead of time
    loads: tuple[str, ...] = ()  # what `load` imports, which an exported model needs
    stops_early: bool = True  # it looks at the validation rows to choose a step
    extrapolates: Callable[[], bool] = lambda: False  # its predictions may leave the training targets' range
    packs_folds: bool = False  # it trains all folds at once, and so holds all their encodings
    memory: Callable[[Params, Shape], float] = lambda params, shape: 0  # bytes beyond the table itself
    gains_from_gpu: Callable[[Shape], bool] = lambda shape: False
    # When a sweep names the key, these parameters are dropped from the built-in space.
    replaces: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # When a sweep names the key, these domains take the place of the built-in ones. Later keys win.
    widens: Mapping[str, Space] = field(default_factory=dict)
