"""What a model family is given and what it must provide. `tests/trainers/test_contract.py` enforces it."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import numpy as np

from trainers.space import Param, Params, Space
from trainers.watch import Array, Loss, Watch

T = TypeVar("T")
Objective = Literal["squared", "absolute", "classes"]
# Rows of features -> the mean over the fold models: (rows,) numbers or (rows, classes) probabilities.
Predict = Callable[[Array], Array]
SMALL_TABLE = 2500  # rows in a fold; below this, models need far more regularisation
# Past this many cells over all folds, keeping every fold's encoding would multiply the memory.
_MAX_CACHED_CELLS = 100_000_000


class PrunedError(Exception):
    """The trial is not worth finishing. The message says why."""


@dataclass(frozen=True)
class Feature:
    """One column of the feature matrix, typed without looking at the target."""

    n_levels: int = 0  # above 0, a category coded 0..n_levels-1
    binary: bool = False
    has_missing: bool = False
    many_codes: bool = False  # many repeated values that may be names rather than amounts


@dataclass(frozen=True)
class Fold:
    train: Array
    valid: Array


@dataclass(frozen=True)
class Shape:
    """What spaces, first configurations and cost estimates may depend on."""

    n_rows: int  # training rows of one fold
    n_folds: int
    n_classes: int  # 0 for regression
    features: Sequence[Feature]

    @property
    def has_codes(self) -> bool:
        return any(feature.many_codes for feature in self.features)

    @property
    def n_outputs(self) -> int:
        return count_outputs(self.n_classes)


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
    _memory: dict[str, tuple[Hashable, dict[int, Any]]] = field(default_factory=dict)

    def remember(self, name: str, settings: Hashable, fold: int, build: Callable[[], T]) -> T:
        """Build something once per fold. Only the latest `settings` of each name are kept."""
        if name not in self._memory or self._memory[name][0] != settings:
            self._memory[name] = (settings, {})
        kept = self._memory[name][1]
        if fold not in kept:
            if self.x.size * len(self.folds) > _MAX_CACHED_CELLS:
                kept.clear()
            kept[fold] = build()
        return cast(T, kept[fold])


@dataclass
class Training:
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
    watches: list[Watch] = field(init=False)

    def __post_init__(self) -> None:
        problem = self.problem
        self.watches = [Watch(problem.loss, problem.y, fold.train, fold.valid) for fold in problem.folds]


@dataclass(frozen=True)
class Family:
    params: Mapping[str, Param]
    space: Callable[[Shape], Space]
    starts: Callable[[Shape], list[Params]]  # strong configurations, cheapest first
    cost: Callable[[Params, Shape], float]  # rough seconds on one core; the search calibrates it
    thrift: tuple[str, float] | None  # multiplying this parameter by this factor makes a trial cheaper
    fit: Callable[[Training], None]
    load: Callable[[Path], Predict]
    modules: tuple[str, ...]  # what `fit` and `load` import, so that a worker can do it ahead of time
    memory: Callable[[Params, Shape], float] = lambda params, shape: 0  # bytes beyond the table itself
    uses_gpu: bool = False
    replaces: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # naming the key drops these
