"""A sweep's table as arrays. Processes on one machine map the same files, so memory does not grow with them."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from hpo.metrics import Scorer
from trainers.contract import Feature, Fold, Objective, Problem, Shape
from trainers.watch import Array

TRAIN_ONLY = -1
TEST = -2
_ARRAYS = ("x", "y", "fold", "test_x", "test_y")


@dataclass(frozen=True)
class Table:
    """Test rows are kept apart, so that nothing which trains or chooses can reach them."""

    x: Array  # (rows, features) float32
    y: Array  # numbers in the units that models train in, or class positions
    fold: Array  # the fold in which each row is validated, or TRAIN_ONLY
    test_x: Array
    test_y: Array

    @cached_property
    def folds(self) -> list[Fold]:
        return [
            Fold(np.flatnonzero(self.fold != k), np.flatnonzero(self.fold == k)) for k in range(self.fold.max() + 1)
        ]

    @property
    def validated(self) -> Array:
        """The rows that have out-of-fold predictions, in table order."""
        return np.flatnonzero(self.fold >= 0)

    def out_of_fold(self, by_fold: list[Array]) -> Array:
        """Each fold's validation predictions, put in the order of `validated`."""
        return np.concatenate(by_fold)[np.argsort(np.concatenate([fold.valid for fold in self.folds]))]

    def shape(self, features: tuple[Feature, ...], n_classes: int) -> Shape:
        return Shape(len(self.folds[0].train), len(self.folds), n_classes, features)

    def problem(self, shape: Shape, scorer: Scorer) -> Problem:
        objective: Objective = "classes" if shape.n_classes else "absolute" if scorer.name == "mae" else "squared"
        return Problem(self.x, self.y, shape.features, self.folds, shape.n_classes, objective, scorer.stopping_loss)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name in _ARRAYS:
            digest.update(np.ascontiguousarray(getattr(self, name)).ravel().data)
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        for name in _ARRAYS:
            np.save(folder / f"{name}.npy", getattr(self, name))

    @classmethod
    def load(cls, folder: Path) -> "Table":
        return cls(*(np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in _ARRAYS))
