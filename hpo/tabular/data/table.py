"""A sweep's table as arrays. Processes on one machine map the same files, so memory does not grow with their number."""

import hashlib
import math
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from hpo.tabular.metrics import Scorer
from trainers.contract import Feature, Objective, Problem, Shape
from trainers.monitor import Array, Fold, take

# What `Table.fold` holds for a row that no fold validates.
TRAIN_ONLY = -1
TEST = -2

_INNER_SHARE = 0.15  # of a fold's training rows or groups, where early stopping has to borrow some
_N_LEFT_OUT_MODELS = 5  # the most fold models that leave-one-out delivers
_MIN_SAMPLED = 30  # a thinned fold keeps about this many rows of each class, if it has them
_FILE_NAMES = {"groups": "units", "test_groups": "test_units", "time_ordered": "forward"}  # part of the stored format
_NOT_HASHED = ("row_numbers", "ids")  # they only label output
_SAVED_WHEN_EMPTY = ("test_x", "test_y")  # they have no default to load in their place


@dataclass(frozen=True)
class Rows:
    """Targets that predictions are scored against, with what is known of how the rows depend on one another."""

    y: Array
    weights: Array | None = None
    groups: Array | None = None  # rows of one group are not independent; if `time_ordered`, each row's rank in time
    time_ordered: bool = False
    folds: Array | None = None  # the fold whose models predicted each row, if the rows were dealt at random

    def __getitem__(self, rows: Array | slice) -> "Rows":
        return Rows(
            y=self.y[rows],
            weights=take(self.weights, rows),
            groups=take(self.groups, rows),
            time_ordered=self.time_ordered,
            folds=take(self.folds, rows),
        )


def _absent() -> Array:
    return np.empty(0)


def _unless_absent(values: Array) -> Array | None:
    return values if len(values) else None


def _ranks(values: Array) -> Array:
    """Return each value's position in sorted order. Equal values keep their order."""
    return np.argsort(np.argsort(values, kind="stable"))


@dataclass(frozen=True)
class Table:
    """The features, targets and folds of a sweep. An empty array stands for a field that is absent.

    Test rows are kept apart, so that nothing which trains or chooses can reach them. The order of the fields is part
    of the stored format, because `digest` hashes them in this order.
    """

    x: Array  # (rows, features) float32
    y: Array  # numbers in the units that models train in, or class positions
    fold: Array  # (repeats, rows): the fold in which each row is validated, or TRAIN_ONLY
    test_x: Array
    test_y: Array
    weights: Array = field(default_factory=_absent)
    test_weights: Array = field(default_factory=_absent)
    groups: Array = field(default_factory=_absent)  # each row's group, its set of copies, or its rank in time
    test_groups: Array = field(default_factory=_absent)
    time_ordered: Array = field(default_factory=lambda: np.array(False))  # folds train on earlier rows only
    class_weights: Array = field(default_factory=_absent)  # by class; NaN balances them in each fold
    copies_left_out: Array = field(default_factory=_absent)  # [True] if each fold is one row with its copies
    row_numbers: Array = field(default_factory=_absent)  # each row's number in the file
    ids: Array = field(default_factory=_absent)  # see `roles.pack_ids`

    @property
    def _n_repeats(self) -> int:
        return len(self.fold)

    @cached_property
    def folds(self) -> list[Fold]:
        """The training and validation rows of every fold, one repeat after another."""
        folds = []
        for assigned in self.fold:
            for k in range(assigned.max() + 1):
                trains = assigned < k if self.time_ordered else assigned != k
                folds.append(self._make_fold(np.flatnonzero(trains), np.flatnonzero(assigned == k)))
        return folds

    def _make_fold(self, train: Array, valid: Array) -> Fold:
        """Return a fold whose validation rows are split into the two sides that early stopping needs."""
        if not len(self.groups):
            return Fold(train, valid)
        if self.time_ordered:
            is_later = _ranks(self.groups[valid]) >= len(valid) // 2
            return Fold(train, valid, is_later, "forward")
        # Taking every other group in order of size keeps groups whole, and the two sides about equal.
        _, group_of_row, sizes = np.unique(self.groups[valid], return_inverse=True, return_counts=True)
        is_second_group = _ranks(sizes) % 2 == 1
        return Fold(train, valid, is_second_group[group_of_row])

    def _with_rows_to_stop_on(self, fold: Fold, seed: int) -> Fold:
        """Return the fold, with some training rows set aside for early stopping if it has no two sides.

        A single validation row or group would otherwise choose the step that suits it.
        """
        has_two_sides = len(fold.valid) > 1 and (fold.second is None or fold.second.any())
        if has_two_sides:
            return fold
        groups = self.groups[fold.train] if len(self.groups) else fold.train
        shuffled = np.random.default_rng(seed).permutation(np.unique(groups))
        n_borrowed = max(1, round(len(shuffled) * _INNER_SHARE))
        is_borrowed = np.isin(groups, shuffled[:n_borrowed])
        valid = np.concatenate([fold.train[is_borrowed], fold.valid])
        is_scored = np.arange(len(valid)) >= is_borrowed.sum()
        return Fold(fold.train[~is_borrowed], valid, is_scored, "inner")

    @property
    def pooled(self) -> bool:
        """Whether validation is leave-one-out, so that the folds are scored together and none has its own score."""
        one_row_each = len(self.folds) == len(self.y) and self._n_repeats == 1
        return one_row_each or bool(self.copies_left_out.any())

    @property
    def delivered(self) -> list[int]:
        """The positions of the folds whose models may be kept for prediction."""
        every = list(range(len(self.folds)))
        if self.time_ordered:  # the earlier folds have seen few rows
            return every[-1:]
        if self.pooled:  # the models are nearly the same, so a few are enough
            stride = math.ceil(len(every) / _N_LEFT_OUT_MODELS)
            return every[::stride]
        return every

    @cached_property
    def validated(self) -> Array:
        """The rows that have out-of-fold predictions: in table order, once for each repeat."""
        return np.nonzero(self.fold >= 0)[1]

    def out_of_fold(self, by_fold: list[Array]) -> Array:
        """Join arrays that have an entry for each fold's validation rows into one, in the order of `validated`."""
        folds_per_repeat = len(self.folds) // self._n_repeats
        positions = []
        for k, fold in enumerate(self.folds):
            repeat = k // folds_per_repeat
            positions.append(repeat * len(self.y) + fold.valid)
        order = np.argsort(np.concatenate(positions))
        return np.concatenate(by_fold)[order]

    @property
    def rows(self) -> Rows:
        """The targets of all but the test rows."""
        groups = _unless_absent(self.groups)
        if groups is None and self._n_repeats > 1:  # the repeats of one row are not independent
            groups = np.arange(len(self.y))
        return Rows(self.y, _unless_absent(self.weights), groups, time_ordered=bool(self.time_ordered))

    @property
    def validated_rows(self) -> Rows:
        """The targets of the rows in `validated`."""
        rows = self.rows[self.validated]
        if len(self.groups):
            return rows
        return replace(rows, folds=self.validated_folds)

    @property
    def validated_folds(self) -> Array:
        """The fold in which each row of `validated` was predicted."""
        return self.out_of_fold([np.full(len(fold.valid), k) for k, fold in enumerate(self.folds)])

    @property
    def test_rows(self) -> Rows:
        """The targets of the test rows."""
        weights = _unless_absent(self.test_weights)
        groups = _unless_absent(self.test_groups)
        return Rows(self.test_y, weights, groups, time_ordered=bool(self.time_ordered))

    @property
    def judged(self) -> Array:
        """A mask over `validated` of the rows that had no say in the step of their own `crossfit` predictions."""
        if not self.time_ordered:
            return np.ones(len(self.validated), bool)
        return self.out_of_fold([np.asarray(fold.second) for fold in self.folds])

    def shape(self, features: tuple[Feature, ...], n_classes: int) -> Shape:
        """Return the sizes from which model families choose their search spaces and estimate their costs."""
        mean_training_rows = sum(len(fold.train) for fold in self.folds) // len(self.folds)
        # In time, no fold trains on the newest rows, which are the most like those to come.
        n_refit_rows = len(self.y) if self.time_ordered else 0
        return Shape(mean_training_rows, len(self.folds), n_classes, features, n_refit_rows)

    def problem(self, shape: Shape, scorer: Scorer, *, stops_early: bool = True) -> Problem:
        """Return the table as trainers take it, without the test rows."""
        folds = self.folds
        if stops_early:
            folds = [self._with_rows_to_stop_on(fold, seed=k) for k, fold in enumerate(folds)]
        return Problem(
            x=self.x,
            y=self.y,
            features=shape.features,
            folds=folds,
            n_classes=shape.n_classes,
            objective=_training_objective(shape, scorer),
            loss=scorer.stopping_loss,
            weights=_unless_absent(self.weights),
            class_weights=self._class_weights_for_trainers(),
            groups=_unless_absent(self.groups),
            time_ordered=bool(self.time_ordered),
            logged=scorer.transform != "none",
        )

    def _class_weights_for_trainers(self) -> list[float] | Literal["balanced"] | None:
        if np.isnan(self.class_weights).any():
            return "balanced"
        return self.class_weights.tolist() or None

    def part_of(self, rows: Array, share: float) -> Array:
        """Return about this share of `rows`: random rows, whole groups, or the latest times.

        The rows of a larger share include those of every smaller one.
        """
        groups = self.groups[rows] if len(self.groups) else rows
        # Rows are taken from the lowest key up, and rows with the same key are taken together.
        if self.time_ordered:
            keys = -groups
        else:
            random_keys = np.random.default_rng(0).permutation(groups.max() + 1)
            keys = random_keys[groups]
        sorted_keys = np.sort(keys)
        n_in_first_group = int(np.searchsorted(sorted_keys, sorted_keys[0], "right"))
        # At least two groups are taken, since early stopping may need one of them.
        n_wanted = max(n_in_first_group + 1, math.ceil(len(keys) * share))
        last_key = sorted_keys[min(n_wanted, len(keys)) - 1]
        return np.asarray(rows[keys <= last_key])

    def thinned(self, rows: Array, share: float) -> Array:
        """Return the rows of `part_of`, with more rows of the classes that it would leave too few of."""
        part = self.part_of(rows, share)
        y = self.y[rows]
        has_classes = y.dtype.kind == "i"
        if not has_classes:
            return part
        class_sizes = np.bincount(y)[y]  # by row
        draws = np.random.default_rng(0).random(len(y))
        return np.union1d(part, rows[draws * class_sizes < _MIN_SAMPLED])

    def digest(self) -> str:
        """Return a hash of everything that affects training. A sweep resumes only on a table with the same one."""
        digest = hashlib.sha256()
        for each in fields(self):
            if each.name not in _NOT_HASHED:
                array = np.ascontiguousarray(getattr(self, each.name))
                digest.update(array.ravel().data)
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        """Write each field to a file of its own in `folder`."""
        for each in fields(self):
            array = getattr(self, each.name)
            if array.size or each.name in _SAVED_WHEN_EMPTY:
                np.save(folder / _file_name(each.name), array)

    @classmethod
    def load(cls, folder: Path) -> "Table":
        """Map the files that `save` wrote into memory, read-only."""
        arrays = {}
        for each in fields(cls):
            path = folder / _file_name(each.name)
            if path.exists():
                arrays[each.name] = np.asarray(np.load(path, mmap_mode="r"))
        return cls(**arrays)


def _training_objective(shape: Shape, scorer: Scorer) -> Objective:
    if shape.n_classes:
        return "classes"
    return "absolute" if scorer.name == "mae" else "squared"


def _file_name(field_name: str) -> str:
    return f"{_FILE_NAMES.get(field_name, field_name)}.npy"
