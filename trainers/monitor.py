"""Follow one fold's training: its curves, its best step and its out-of-fold predictions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Loss = Callable[[Array, Array, Array | None], float]  # (targets, predictions, weights) -> lower is better

_TRAIN_SAMPLE = 1000  # rows behind the training curve
_CURVE_GROWTH = 1.2  # the training loss is taken at steps this far apart, so long runs stay cheap


@dataclass(frozen=True)
class Fold:
    """Choosing the best step on the validation rows flatters their score, so those rows have two sides.

    crossed: each side is also predicted at the step that the other side chose.
    forward: both are also predicted at the step that the first, earlier side chose.
    inner:   the first side is borrowed from the training rows. It alone chooses, and is not scored.
    """

    train: Array
    valid: Array
    second: Array | None = None  # marks the second side among `valid`; by default, every other row
    stopping: Literal["crossed", "forward", "inner"] = "crossed"


def take(values: Array | None, rows: Array | slice) -> Array | None:
    return None if values is None else values[rows]


class FoldMonitor:
    """Follows one fold. With `keep_last`, the latest step counts as the best, whatever its loss."""

    def __init__(
        self, loss: Loss, y: Array, fold: Fold, weights: Array | None = None, *, keep_last: bool = False
    ) -> None:
        self._loss = loss
        self._stopping = fold.stopping
        self._keep_last = keep_last
        n_train = len(fold.train)
        self.train_positions = np.linspace(0, n_train - 1, min(n_train, _TRAIN_SAMPLE)).astype(np.int64)
        self.train_rows = fold.train[self.train_positions]
        self._y_train = y[self.train_rows]
        self._w_train = take(weights, self.train_rows)
        self._y = y[fold.valid]
        self._w = take(weights, fold.valid)
        self._sides: list[Array | slice] = [slice(0, None, 2), slice(1, None, 2)]
        if fold.second is not None:
            self._sides = [np.flatnonzero(~fold.second), np.flatnonzero(fold.second)]
        self._side_losses = [math.inf, math.inf]
        self._next_train_step = 0.0
        self._latest_train: Array = np.empty(0)
        self.decode: Callable[[Array], Array] = lambda predictions: predictions  # into the units of `y`
        self.best_loss = math.inf
        self.best_step = 0
        self.predictions: Array = np.empty(0)
        self.crossfit: Array = np.empty(0)
        self.train_predictions: Array = np.empty(0)  # of `train_rows`, at the best step or shortly before
        self.train_curve: dict[int, float] = {}
        self.valid_curve: dict[int, float] = {}

    def update(self, step: int, predictions: Array, predict_train: Callable[[], Array]) -> float:
        """Record the validation rows' predictions at `step`, and return their loss.

        `predict_train` predicts `train_rows`.
        """
        if not np.isfinite(predictions).all():  # looked at first, because decoding bounds them
            return math.nan
        predictions = self.decode(predictions)
        everything = slice(None)
        choosing, scored = self._sides if self._stopping == "inner" else (everything, everything)
        loss = self._loss_of(choosing, predictions)
        if not math.isfinite(loss):
            return loss
        self.valid_curve[step] = loss
        if step >= self._next_train_step:
            self._latest_train = self.decode(predict_train())
            self.train_curve[step] = self._loss(self._y_train, self._latest_train, self._w_train)
            self._next_train_step = step * _CURVE_GROWTH
        if loss < self.best_loss or self._keep_last:
            self.best_loss = loss
            self.best_step = step
            self.predictions = predictions[scored].copy()
            self.train_predictions = self._latest_train
        if self._stopping == "inner" or not self.crossfit.size:
            self.crossfit = self.predictions.copy()
        if self._stopping != "inner" and len(predictions) > 1:
            served = [everything] if self._stopping == "forward" else self._sides[::-1]
            for side, rows in enumerate(served):
                side_loss = self._loss_of(self._sides[side], predictions)
                if side_loss < self._side_losses[side]:
                    self._side_losses[side] = side_loss
                    self.crossfit[rows] = predictions[rows]
        return loss

    def _loss_of(self, rows: Array | slice, predictions: Array) -> float:
        return self._loss(self._y[rows], predictions[rows], take(self._w, rows))
