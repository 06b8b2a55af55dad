"""What a model family is given and what it must provide. `tests/trainers/test_contract.py` enforces it."""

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
_MAX_HELD_CELLS = 100_000_000  # over all folds
_MAX_CACHED_FOLDS = 100


class PrunedError(Exception):
    """The trial is not worth finishing. The message says why."""


@dataclass(frozen=True)
class FoldModels:
    """The models of a checkpoint. Calling it gives the mean of their predictions."""

    predict_each: Callable[[Array], Sequence[Array]]  # rows of features -> each fold's predictions

    def __call__(self, x: Array) -> Array:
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
        return not self.n_levels and not self.binary


@dataclass(frozen=True)
class Shape:
    """What spaces, first configurations and cost estimates may depend on."""

    n_rows: int  # training rows of one fold
    n_folds: int
    n_classes: int  # 0 for regression
    features: Sequence[Feature]
    n_refit_rows: int = 0  # above 0, a trial ends by training one more model, on this many rows

    @property
    def refit_share(self) -> float:
        """The share of a trial's work that goes into its refit."""
        return self.n_refit_rows / (self.n_refit_rows + self.n_rows * self.n_folds)

    @property
    def has_codes(self) -> bool:
        return any(feature.many_codes for feature in self.features)

    @property
    def n_outputs(self) -> int:
        return count_outputs(self.n_classes)


def is_bulky(n_rows: int, n_features: int, n_folds: int) -> bool:
    """Holding an encoding for each fold or setting would multiply the memory, so only one is held at a time."""
    return n_rows >= HUGE_TABLE or n_rows * n_features * n_folds > _MAX_HELD_CELLS


def encoding_seconds(n_rows: int, n_features: int) -> float:
    """To encode and bin rows on one core, roughly. Unlike training, this cannot be cut short."""
    return n_rows * n_features * 3e-7


def count_outputs(n_classes: int) -> int:
    return n_classes if n_classes > 2 else 1


def to_probabilities(raw: Array) -> Array:
    """Logits, (..., 1) for two classes or (..., classes), as (..., classes) probabilities."""
    if raw.shape[-1] == 1:
        positive = 1 / (1 + np.exp(-np.clip(raw.astype(np.float64), -35, 35)))
        return np.concatenate([1 - positive, positive], -1)
    weights = np.exp(raw - raw.max(-1, keepdims=True))
    return cast(Array, weights / weights.sum(-1, keepdims=True))


@dataclass
class Problem:
    """A sweep's table and folds. It lives as long as its process, so trials share what it remembers."""

    x: Array  # (rows, features) float32; NaN is missing or unseen
    y: Array  # (rows,) numbers, or classes 0..n_classes-1
    features: Sequence[Feature]
    folds: Sequence[Fold]
    n_classes: int
    objective: Objective
    loss: Loss  # what early stopping minimises
    weights: Array | None = None  # by row; they count in training and in every loss
    class_weights: Literal["balanced"] | Sequence[float] | None = None  # they count in training only
    groups: Array | None = None  # by row: its group, or with `forward` its rank in time
    time_ordered: bool = False
    logged: bool = False  # `y` is the log of the user's target
    standardised: bool = False  # families learn and predict a regression target in each fold's standard units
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
        """For the fold's training rows. Their mean is 1, so that penalties mean the same as without them."""
        train = self.folds[fold].train
        weights = take(self.weights, train)
        if self.class_weights is not None:
            totals = np.maximum(np.bincount(self.y[train], weights, self.n_classes), 1e-300)
            by_class = 1 / totals if self.class_weights == "balanced" else np.asarray(self.class_weights)
            weights = by_class[self.y[train]] * (1 if weights is None else weights)
        return None if weights is None else weights / weights.mean()

    @property
    def bulky(self) -> bool:
        return is_bulky(len(self.y), len(self.features), len(self.folds))

    def forget(self) -> None:
        self._memory.clear()

    def remember(self, name: str, settings: Hashable, fold: int, build: Callable[[], T]) -> T:
        """Build something once per fold. Only the latest `settings` of each name are kept."""
        known, kept = self._memory.get(name, (settings, {}))  # trials on a GPU share this between threads
        if known == settings and (found := kept.get(fold)) is not None:
            return cast(T, found)
        if self.bulky:
            self.forget()
        if self.bulky or known != settings or len(kept) >= _MAX_CACHED_FOLDS:
            kept = {}
        self._memory[name] = settings, kept  # frees what it replaces before the new one is built
        kept[fold] = built = build()
        self._memory[name] = settings, kept  # `build` may have remembered something itself
        return built


@dataclass
class FitContext:
    """One trial's training: its limits, and where its results go."""

    problem: Problem
    params: Params
    folder: Path  # receives the checkpoint
    seed: int = 0
    device: str = "cpu"  # as asked; the trainer sets what it really used
    n_threads: int = 1
    deadline: float = math.inf  # on time.time(); a trainer shrinks its work to end by then
    # Called after each stage (a fold, or a tenth of the epochs) with whether to allow pruning there.
    on_stage: Callable[[bool], None] = lambda prunable: None
    shrunk: bool = False
    peak_bytes: int | None = None  # on the card, from a trainer that can tell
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
        """From a training that did some or all of this one's work."""
        self.device, self.shrunk = part.device, self.shrunk or part.shrunk
        self.peak_bytes = max(self.peak_bytes or 0, part.peak_bytes or 0) or None

    def share_ends(self, fold: int) -> float:
        """When a fold that starts now should end, to leave the later ones as much time."""
        now = time.time()
        return now + (self.deadline - now) / (len(self.monitors) - fold)


@dataclass(frozen=True)
class Family:
    params: Mapping[str, Param]
    space: Callable[[Shape], Space]
    portfolio: Callable[[Shape], list[Params]]  # strong configurations, cheapest first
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
    replaces: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # naming the key drops these
    widens: Mapping[str, Space] = field(default_factory=dict)  # naming a key changes these; later keys win
