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
_CURVE_GROWTH = 1.2  # the training loss is taken at steps this factor apart, so long runs stay cheap
_ALL_ROWS = slice(None)


@dataclass(frozen=True)
class Fold:
    """The rows that one model trains on, and those that it is validated on.

    Choosing the best step on the validation rows flatters their score, so those rows have two sides.
    `stopping` says how the sides give predictions that are free of that bias:

    crossed: each side is also predicted at the step that the other side chose.
    forward: both are also predicted at the step that the first, earlier side chose.
    inner:   the first side is borrowed from the training rows. It alone chooses, and is not scored.
    """

    train: Array
    valid: Array
    second: Array | None = None  # marks the second side among `valid`; by default, every other row
    stopping: Literal["crossed", "forward", "inner"] = "crossed"


def take(values: Array | None, rows: Array | slice) -> Array | None:
    """Return these rows of an optional array, such as the weights."""
    return None if values is None else values[rows]


class FoldMonitor:
    """Records one fold's losses as it trains, and keeps the predictions of its best step.

    A family calls `update` after each step that it wants scored. With `keep_last`, the latest step counts as the
    best, whatever its loss.
    """

    def __init__(
        self, loss: Loss, y: Array, fold: Fold, weights: Array | None = None, *, keep_last: bool = False
    ) -> None:
        self._loss = loss
        self._stopping = fold.stopping
        self._keep_last = keep_last
        self.decode: Callable[[Array], Array] = lambda predictions: predictions  # into the units of `y`

        # The training curve follows an evenly spaced sample of the training rows.
        n_train = len(fold.train)
        n_sampled = min(n_train, _TRAIN_SAMPLE)
        self.train_positions = np.linspace(0, n_train - 1, n_sampled).astype(np.int64)  # within `fold.train`
        self.train_rows = fold.train[self.train_positions]  # within the table
        self._train_y = y[self.train_rows]
        self._train_weights = take(weights, self.train_rows)
        self._next_train_step = 0.0
        self._latest_train_predictions: Array = np.empty(0)

        self._valid_y = y[fold.valid]
        self._valid_weights = take(weights, fold.valid)
        self._sides: list[Array | slice] = [slice(0, None, 2), slice(1, None, 2)]
        if fold.second is not None:
            self._sides = [np.flatnonzero(~fold.second), np.flatnonzero(fold.second)]
        self._best_side_losses = [math.inf, math.inf]

        self.best_loss = math.inf
        self.best_step = 0  # 0 until a step has been scored
        self.predictions: Array = np.empty(0)  # of the scored validation rows, at the best step
        self.crossfit: Array = np.empty(0)  # of the same rows, at the steps that `Fold.stopping` describes
        self.train_predictions: Array = np.empty(0)  # of `train_rows`, at the best step or shortly before
        self.train_curve: dict[int, float] = {}  # step -> loss
        self.valid_curve: dict[int, float] = {}

    def update(self, step: int, predictions: Array, predict_train: Callable[[], Array]) -> float:
        """Record the validation rows' predictions at `step`, and return their loss.

        `predict_train` predicts `train_rows`, and is called only at some steps. If the returned loss is not finite,
        nothing was recorded.
        """
        if not np.isfinite(predictions).all():  # looked at first, because decoding bounds them
            return math.nan
        predictions = self.decode(predictions)
        if self._stopping == "inner":
            choosing_rows, scored_rows = self._sides
        else:
            choosing_rows = scored_rows = _ALL_ROWS
        loss = self._loss_of(choosing_rows, predictions)
        if not math.isfinite(loss):
            return loss

        self.valid_curve[step] = loss
        if step >= self._next_train_step:
            self._update_train_curve(step, predict_train())
        if loss < self.best_loss or self._keep_last:
            self.best_loss = loss
            self.best_step = step
            self.predictions = predictions[scored_rows].copy()
            self.train_predictions = self._latest_train_predictions
        self._update_crossfit(predictions)
        return loss

    def _update_train_curve(self, step: int, predictions: Array) -> None:
        predictions = self.decode(predictions)
        self._latest_train_predictions = predictions
        self.train_curve[step] = self._loss(self._train_y, predictions, self._train_weights)
        self._next_train_step = step * _CURVE_GROWTH

    def _update_crossfit(self, predictions: Array) -> None:
        if self._stopping == "inner":  # the scored rows had no say in the best step
            self.crossfit = self.predictions.copy()
            return
        if not self.crossfit.size:
            self.crossfit = self.predictions.copy()
        if len(predictions) < 2:  # one side is empty
            return
        if self._stopping == "forward":
            self._let_side_choose(0, _ALL_ROWS, predictions)
        else:
            self._let_side_choose(0, self._sides[1], predictions)
            self._let_side_choose(1, self._sides[0], predictions)

    def _let_side_choose(self, side: int, rows: Array | slice, predictions: Array) -> None:
        """Keep the predictions of `rows` if this is the best step so far for `side`."""
        loss = self._loss_of(self._sides[side], predictions)
        if loss < self._best_side_losses[side]:
            self._best_side_losses[side] = loss
            self.crossfit[rows] = predictions[rows]

    def _loss_of(self, rows: Array | slice, predictions: Array) -> float:
        return self._loss(self._valid_y[rows], predictions[rows], take(self._valid_weights, rows))
