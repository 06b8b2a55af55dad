"""The model that a sweep delivers. It needs neither Optuna nor MLflow, so an exported model runs this same code."""

import json
import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hpo.errors import InputError
from hpo.tabular.data.encoder import Encoder
from hpo.tabular.data.schema import Schema
from hpo.tabular.data.sheet import Sheet, Source
from hpo.tabular.results.ensemble import Ensemble
from trainers import find_family, pipeline
from trainers.contract import Predict
from trainers.monitor import Array

FORMAT = 2  # the version of what `describe_in` writes
FORMAT_PARAMS = ("decimal", "dates")  # what a caller of an exported model may state about its rows
_DESCRIPTION = "model.json"
_ENSEMBLE_KEY = "recipe"  # in that file; part of the stored format
_BATCH_CELLS = 2_000_000  # rows times features that are predicted at once, which bounds the members' memory


class Model:
    """Predicts new rows, from a table's schema, an ensemble, and the checkpoint of each of its members."""

    def __init__(self, schema: Schema, ensemble: Ensemble, checkpoints: Mapping[int, Path]) -> None:
        self.schema = schema
        self.ensemble = ensemble
        self._checkpoints = checkpoints

    @property
    def families(self) -> list[str]:
        """The keys of the members' model families."""
        return sorted({pipeline.read_label(folder).family for folder in self._checkpoints.values()})

    @property
    def imports(self) -> list[str]:
        """The modules that the members import as they load."""
        return sorted({module for key in self.families for module in find_family(key).loads})

    @cached_property
    def members(self) -> dict[int, Predict]:
        """Each member's prediction function, by trial. Once these are loaded, the checkpoints are no longer needed."""
        return {trial: pipeline.load(folder) for trial, folder in self._checkpoints.items()}

    def predict(self, x: Array) -> Array:
        """Return numbers in the target's own units, or (rows, classes) probabilities, for encoded features."""
        n_batches = min(len(x), int(np.ceil(x.size / _BATCH_CELLS)))
        blends = []
        for batch in np.array_split(x, n_batches):
            by_member = {trial: predict(batch) for trial, predict in self.members.items()}
            blends.append(self.ensemble.combine(by_member))
        return pipeline.from_log(np.concatenate(blends), self.schema.transform)

    def predict_rows(self, source: Source, *, proba: bool = False) -> tuple[Array, list[str]]:
        """Return numbers, labels in their Python type, or probabilities; and what to tell the user about the rows."""
        if proba and not self.schema.labels:
            raise InputError("Probabilities need classes, and this model is a regression.")
        encoder = Encoder(self.schema, source)
        batches = [self.predict(encoder.encode(sheet)) for sheet in Sheet.batches(source)]
        if not batches:
            raise InputError(f"{source.where} has no rows of data.")
        predictions = np.concatenate(batches)
        if self.schema.labels and not proba:
            predictions = self.classes[self.ensemble.labels(predictions)]
        return predictions, encoder.notices

    @property
    def classes(self) -> Array:
        """The labels in their Python type: numbers, booleans or text."""
        labels: list[Any] = list(self.schema.labels)
        are_booleans = {label.lower() for label in labels} == {"true", "false"}
        if self.schema.numeric_labels or are_booleans:
            return np.array([json.loads(label.lower()) for label in labels])
        return np.array(labels, object)

    def describe_in(self, folder: Path) -> Path:
        """Create `folder`, write the schema and the ensemble there, and return it. `load` also needs `copy_members`."""
        folder.mkdir()
        parts = {"format": FORMAT, "schema": self.schema.model_dump(), _ENSEMBLE_KEY: self.ensemble.model_dump()}
        (folder / _DESCRIPTION).write_text(json.dumps(parts))
        return folder

    def copy_members(self, folder: Path) -> None:
        """Copy each member's checkpoint into `folder`, where `load` looks for it."""
        for trial, checkpoint in self._checkpoints.items():
            shutil.copytree(checkpoint, folder / str(trial))

    @classmethod
    def load(cls, folder: Path) -> "Model":
        """Open the model that `describe_in` and `copy_members` wrote in `folder`."""
        parts = json.loads((folder / _DESCRIPTION).read_text())
        if parts["format"] > FORMAT:
            raise InputError(f"The model in {folder} was stored by a newer version of hpo. Upgrade to open it.")
        ensemble = Ensemble(**parts[_ENSEMBLE_KEY])
        checkpoints = {trial: folder / str(trial) for trial in ensemble.members}
        return cls(Schema(**parts["schema"]), ensemble, checkpoints)
