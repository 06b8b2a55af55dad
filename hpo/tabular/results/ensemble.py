"""How to turn trials' predictions into one, and probabilities into labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from hpo.errors import InputError
from trainers.monitor import Array


class Ensemble(BaseModel, frozen=True):
    """The trials whose predictions are blended, and what is done to the blend. This is part of the stored format."""

    members: dict[int, float]  # trial id -> weight
    sharpness: float = 1.0  # probabilities are raised to this power
    class_weights: list[float] | None = None  # the label is that of the largest weighted probability
    # With a user's own metric on classes, one of these two is set.
    scored_as_labels: bool = False  # its scores are those of its labels, given to the metric as 0 and 1
    why_no_labels: str | None = None  # tells the user why it gives only probabilities

    @model_serializer(mode="wrap")
    def _without_unused_fields(self, serialise: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out the optional fields that are unset.

        A logged model is found by the hash of this, which must stay the same for ensembles stored without them.
        """
        optional = ("scored_as_labels", "why_no_labels")
        return {name: value for name, value in serialise(self).items() if name not in optional or value}

    def combine(self, predictions: Mapping[int, Array]) -> Array:
        """Return the blend of the members' predictions."""
        weighted = (weight * predictions[member].astype(np.float64) for member, weight in self.members.items())
        blend = np.asarray(sum(weighted))
        return sharpened(blend, self.sharpness) if blend.ndim == 2 else blend

    def decided(self, predictions: Array) -> Array:
        """Return a blend as the metric is to score it. For classes, the largest entry is the one chosen."""
        if self.class_weights is None:
            return predictions
        if self.scored_as_labels:
            return hardened(predictions, np.array(self.class_weights))
        return np.asarray(predictions * self.class_weights)

    def labels(self, probabilities: Array) -> Array:
        """Return each row's class position. Raise InputError if labels would not reach the expected score."""
        if self.why_no_labels:
            raise InputError(
                f"This model gives no labels: {self.why_no_labels}. "
                "Ask for probabilities instead, with --proba or predict_proba."
            )
        return np.asarray(self.decided(probabilities).argmax(axis=1))


def sharpened(probabilities: Array, power: float) -> Array:
    """Return the probabilities raised to a power, and scaled to sum to 1 again in each row."""
    powered = probabilities**power
    return np.asarray(powered / powered.sum(axis=1, keepdims=True))


def hardened(probabilities: Array, class_weights: Array) -> Array:
    """Return 1 for the class with the largest weighted probability, and 0 for the others."""
    chosen = (probabilities * class_weights).argmax(axis=1)
    return np.asarray(np.eye(probabilities.shape[1])[chosen])
