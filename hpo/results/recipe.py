"""How to turn trials' predictions into one."""

from collections.abc import Mapping

import numpy as np
from pydantic import BaseModel

from trainers.watch import Array


class Recipe(BaseModel, frozen=True):
    """Part of the stored format."""

    members: dict[int, float]  # trial id -> weight
    sharpness: float = 1.0  # probabilities are raised to this power
    class_weights: list[float] | None = None

    def combine(self, predictions: Mapping[int, Array]) -> Array:
        weighted = (weight * predictions[member].astype(np.float64) for member, weight in self.members.items())
        return sharpened(blend, self.sharpness) if (blend := np.asarray(sum(weighted))).ndim == 2 else blend

    def decided(self, predictions: Array) -> Array:
        """Predictions whose largest entry is the label to give."""
        return predictions if self.class_weights is None else predictions * self.class_weights


def sharpened(probabilities: Array, power: float) -> Array:
    powered = probabilities**power
    return np.asarray(powered / powered.sum(1, keepdims=True))
