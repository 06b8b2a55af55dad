"""Take the unit out of a regression target, and put it back into predictions.

Libraries hold targets in float32 and compare gains with fixed thresholds, so they need numbers near 1.
"""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from trainers.monitor import Array
from trainers.space import Params

_LARGEST = sys.float_info.max / 2  # leaves room for rounding in a weighted mean
_LARGEST_PARAMETER = 1e30  # libraries hold parameters in float32
_LOG_MARGIN = math.log(100)  # a logged target may be extrapolated by a factor of 100


def magnitude(values: Array) -> float:
    """Return a power of two near the largest of the values. Dividing by it is exact, and makes squaring safe."""
    _, exponent = math.frexp(float(np.abs(values).max()))
    return math.ldexp(0.5, exponent)


def deviation(values: Array) -> float:
    """Return the standard deviation, even of values whose squares a float cannot hold."""
    unit = magnitude(values)
    return float(np.std(values / unit)) * unit


@dataclass(frozen=True)
class TargetScale:
    """One fold's standardisation of the target, and the bounds on its predictions. It is stored in checkpoints."""

    centre: float = 0.0
    spread: float = 1.0
    low: float = -_LARGEST
    high: float = _LARGEST

    @classmethod
    def fit(cls, y: Array) -> "TargetScale":
        """Measure a fold's training targets. Centring on the median keeps the bulk precise beside an outlier."""
        low = float(y.min())
        high = float(y.max())
        spread = deviation(y) if low < high else magnitude(y)
        return cls(centre=float(np.median(y)), spread=spread, low=low, high=high)

    def widened(self, *, logged: bool) -> "TargetScale":
        """Return the bounds for a model that extrapolates. On a log scale a straight line would soon explode."""
        if logged:
            return replace(self, low=self.low - _LOG_MARGIN, high=self.high + _LOG_MARGIN)
        return replace(self, low=-_LARGEST, high=_LARGEST)

    def encode(self, y: Array) -> Array:
        """Return targets in standard units."""
        return (y - self.centre) / self.spread

    def decode(self, predictions: Array) -> Array:
        """Return predictions in the target's units and within the bounds. NaN stays NaN."""
        with np.errstate(over="ignore"):
            restored = np.asarray(predictions, np.float64) * self.spread + self.centre
        return np.clip(restored, self.low, self.high)

    def convert(self, params: Params, powers: Mapping[str, int]) -> Params:
        """Return `params` in standard units. Those named in `powers` are in that power of the target's unit."""
        converted = dict(params)
        for name, power in powers.items():
            for _ in range(power):  # one at a time, because the spread's square may overflow
                converted[name] /= self.spread
            converted[name] = min(converted[name], _LARGEST_PARAMETER)
        return converted
