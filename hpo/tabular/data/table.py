"""A sweep's table as arrays. Processes on one machine map the same files, so memory does not grow with them."""

import hashlib
import math
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from hpo.tabular.metrics import Scorer
from trainers.contract import Feature, Objective, Problem, Shape
from trainers.monitor import Array, Fold, take

TRAIN_ONLY = -1
TEST = -2
_INNER_SHARE = 0.15
_N_LEFT_OUT_MODELS = 5
_MIN_SAMPLED = 30  # a thinned fold keeps about this many rows of each class, if it has them
_FILE_NAMES = {"groups": "units", "test_groups": "test_units", "time_ordered": "forward"}  # part of the stored format
_absent = partial(np.empty, 0)


@dataclass(frozen=True)
class Rows:
    """Targets that predictions are scored against."""

    y: Array
    weights: Array | None = None
    groups: Array | None = None  # rows with the same one are not independent; with `forward`, it is the rank in time
    time_ordered: bool = False
    folds: Array | None = None  # where rows were dealt at random: the fold whose models predicted each

    def __getitem__(self, rows: Array | slice) -> "Rows":
        return Rows(
            self.y[rows], take(self.weights, rows), take(self.groups, rows), self.time_ordered, take(self.folds, rows)
        )


def _given(values: Array) -> Array | None:
    return values if len(values) else None


@dataclass(frozen=True)
class Table:
    """Test rows are kept apart, so that nothing which trains or chooses can reach them. An empty array is absent."""

    x: Array  # (rows, features) float32
    y: Array  # numbers in the units that models train in, or class positions
    fold: Array  # (repeats, rows): the fold in which each row is validated, or TRAIN_ONLY
    test_x: Array
    test_y: Array
    weights: Array = field(default_factory=_absent)
    test_weights: Array = field(default_factory=_absent)
    groups: Array = field(default_factory=_absent)  # each row's group, or its rank in time
    test_groups: Array = field(default_factory=_absent)
    time_ordered: Array = field(default_factory=lambda: np.array(False))  # folds train on earlier rows only
    class_weights: Array = field(default_factory=_absent)  # by class; NaN balances them in each fold
    copies_left_out: Array = field(default_factory=_absent)  # [True] if each fold is one row with its copies
    row_numbers: Array = field(default_factory=_absent)  # in the file. This and `ids` only label output.
    ids: Array = field(default_factory=_absent)  # see `roles.pack_ids`

    @cached_property
    def folds(self) -> list[Fold]:
        return [
            self._fold(np.flatnonzero(fold < k if self.time_ordered else fold != k), np.flatnonzero(fold == k))
            for fold in self.fold
            for k in range(fold.max() + 1)
        ]

    def _fold(self, train: Array, valid: Array) -> Fold:
        if not len(self.groups):
            return Fold(train, valid)
        if self.time_ordered:
            return Fold(
                train, valid, np.argsort(np.argsort(self.groups[valid], kind="stable")) >= len(valid) // 2, "forward"
            )
        _, group, sizes = np.unique(self.groups[valid], return_inverse=True, return_counts=True)
        return Fold(train, valid, (np.argsort(np.argsort(sizes, kind="stable")) % 2 == 1)[group])

    def _with_rows_to_stop_on(self, fold: Fold, seed: int) -> Fold:
        """One row or one group has no two sides, and would choose the step that suits it. Training rows do so."""
        if len(fold.valid) > 1 and (fold.second is None or fold.second.any()):
            return fold
        groups = self.groups[fold.train] if len(self.groups) else fold.train
        distinct = np.random.default_rng(seed).permutation(np.unique(groups))
        inner = np.isin(groups, distinct[: max(1, round(len(distinct) * _INNER_SHARE))])
        valid = np.concatenate([fold.train[inner], fold.valid])
        return Fold(fold.train[~inner], valid, np.arange(len(valid)) >= inner.sum(), "inner")

    @property
    def pooled(self) -> bool:
        """Leave-one-out: a fold has no score of its own."""
        one_row_each = len(self.folds) == len(self.y) and len(self.fold) == 1
        return one_row_each or bool(self.copies_left_out.any())

    @property
    def delivered(self) -> list[int]:
        """The folds whose models may be kept. In time, earlier folds have seen little; left out, all are alike."""
        every = list(range(len(self.folds)))
        if self.time_ordered:
            return every[-1:]
        if self.pooled:
            return every[:: math.ceil(len(every) / _N_LEFT_OUT_MODELS)]
        return every

    @cached_property
    def validated(self) -> Array:
        """The rows that have out-of-fold predictions: in table order, once for each repeat."""
        return np.nonzero(self.fold >= 0)[1]

    def out_of_fold(self, by_fold: list[Array]) -> Array:
        """Something for each fold's validation rows, put in the order of `validated`."""
        per_repeat = len(self.folds) // len(self.fold)
        places = [fold.valid + k // per_repeat * len(self.y) for k, fold in enumerate(self.folds)]
        return np.concatenate(by_fold)[np.argsort(np.concatenate(places))]

    @property
    def rows(self) -> Rows:
        repeated = np.arange(len(self.y)) if len(self.fold) > 1 else None
        return Rows(
            self.y, _given(self.weights), self.groups if len(self.groups) else repeated, bool(self.time_ordered)
        )

    @property
    def validated_rows(self) -> Rows:
        """The targets of `validated`."""
        rows = self.rows[self.validated]
        return rows if len(self.groups) else replace(rows, folds=self.validated_folds)

    @property
    def validated_folds(self) -> Array:
        """The fold in which each of `validated` was predicted."""
        return self.out_of_fold([np.full(len(fold.valid), k) for k, fold in enumerate(self.folds)])

    @property
    def test_rows(self) -> Rows:
        return Rows(self.test_y, _given(self.test_weights), _given(self.test_groups), bool(self.time_ordered))

    @property
    def judged(self) -> Array:
        """Marks, among `validated`, the rows whose `crossfit` predictions had no say in early stopping."""
        if not self.time_ordered:
            return np.ones(len(self.validated), bool)
        return self.out_of_fold([np.asarray(fold.second) for fold in self.folds])

    def shape(self, features: tuple[Feature, ...], n_classes: int) -> Shape:
        n_rows = sum(len(fold.train) for fold in self.folds) // len(self.folds)
        # In time, no fold trains on the newest rows, which are the most like those to come.
        n_refit_rows = len(self.y) if self.time_ordered else 0
        return Shape(n_rows, len(self.folds), n_classes, features, n_refit_rows)

    def problem(self, shape: Shape, scorer: Scorer, *, stops_early: bool = True) -> Problem:
        objective: Objective = "absolute" if scorer.name == "mae" else "squared"
        folds = [self._with_rows_to_stop_on(f, k) for k, f in enumerate(self.folds)] if stops_early else self.folds
        return Problem(
            x=self.x,
            y=self.y,
            features=shape.features,
            folds=folds,
            n_classes=shape.n_classes,
            objective="classes" if shape.n_classes else objective,
            loss=scorer.stopping_loss,
            weights=_given(self.weights),
            class_weights="balanced" if np.isnan(self.class_weights).any() else self.class_weights.tolist() or None,
            groups=_given(self.groups),
            time_ordered=bool(self.time_ordered),
            logged=scorer.transform != "none",
        )

    def part_of(self, rows: Array, share: float) -> Array:
        """Random rows; or whole groups; or the latest times. A larger share holds every smaller one."""
        groups = self.groups[rows] if len(self.groups) else rows
        keys = -groups if self.time_ordered else np.random.default_rng(0).permutation(groups.max() + 1)[groups]
        ordered = np.sort(keys)
        least = np.searchsorted(ordered, ordered[0], "right") + 1  # two units, since one may be needed to stop on
        return np.asarray(rows[keys <= ordered[min(len(keys), max(least, math.ceil(len(keys) * share))) - 1]])

    def thinned(self, rows: Array, share: float) -> Array:
        """As `part_of`, with more rows of the classes that it would leave too few of."""
        part, y = self.part_of(rows, share), self.y[rows]
        if y.dtype.kind != "i":
            return part
        return np.union1d(part, rows[np.random.default_rng(0).random(len(y)) * np.bincount(y)[y] < _MIN_SAMPLED])

    def digest(self) -> str:
        digest = hashlib.sha256()
        for each in fields(self):
            if each.name not in ("row_numbers", "ids"):
                digest.update(np.ascontiguousarray(getattr(self, each.name)).ravel().data)
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        for each in fields(self):
            if (array := getattr(self, each.name)).size or each.name.startswith(("test_x", "test_y")):
                np.save(folder / _file_name(each.name), array)

    @classmethod
    def load(cls, folder: Path) -> "Table":
        paths = {each.name: folder / _file_name(each.name) for each in fields(cls)}
        return cls(**{name: np.asarray(np.load(path, mmap_mode="r")) for name, path in paths.items() if path.exists()})


def _file_name(field_name: str) -> str:
    return f"{_FILE_NAMES.get(field_name, field_name)}.npy"
