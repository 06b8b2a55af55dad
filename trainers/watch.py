"""Follow one fold's training: its curves, its best step and its out-of-fold predictions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Loss = Callable[[Array, Array], float]  # (targets, predictions) -> lower is better

_TRAIN_SAMPLE = 1000  # rows behind the training curve
_CURVE_GROWTH = 1.2  # the training loss is taken at steps this far apart, so long runs stay cheap


class Watch:
    """Choosing the best step on the validation rows flatters their score. So the rows are also cut in
    two halves, and `crossfit` holds each half's predictions at the step that the other half chose.
    """

    def __init__(self, loss: Loss, y: Array, train: Array, valid: Array) -> None:
        self._loss = loss
        self.train_positions = np.linspace(0, len(train) - 1, min(len(train), _TRAIN_SAMPLE)).astype(np.int64)
        self._y_train, self._y = y[train[self.train_positions]], y[valid]
        self._half_losses = [math.inf, math.inf]
        self._next_train_step = 0.0
        self.best_loss = math.inf
        self.best_step = 0
        self.predictions: Array = np.empty(0)
        self.crossfit: Array = np.empty(0)
        self.train_curve: dict[int, float] = {}
        self.valid_curve: dict[int, float] = {}

    def update(self, step: int, predictions: Array, predict_train: Callable[[], Array]) -> float:
        """Record the validation rows' predictions at `step`, and return their loss.

        `predict_train` predicts the training rows at `train_positions`.
        """
        loss = self._loss(self._y, predictions) if np.isfinite(predictions).all() else math.nan
        if not math.isfinite(loss):
            return loss
        self.valid_curve[step] = loss
        if step >= self._next_train_step:
            self.train_curve[step] = self._loss(self._y_train, predict_train())
            self._next_train_step = step * _CURVE_GROWTH
        if not self.crossfit.size:
            self.crossfit = predictions.copy()
        if loss < self.best_loss:
            self.best_loss, self.best_step, self.predictions = loss, step, predictions.copy()
        for half in range(2 if len(predictions) > 1 else 0):
            half_loss = self._loss(self._y[half::2], predictions[half::2])
            if half_loss < self._half_losses[half]:
                self._half_losses[half] = half_loss
                self.crossfit[1 - half :: 2] = predictions[1 - half :: 2]
        return loss
