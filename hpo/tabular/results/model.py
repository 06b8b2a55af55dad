"""The model that a sweep delivers. It needs neither store, so an exported model runs this same code."""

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

FORMAT = 2
FORMAT_PARAMS = ("decimal", "dates")  # what a caller of an exported model may state about its rows
_DESCRIPTION = "model.json"
_BATCH_CELLS = 2_000_000


class Model:
    def __init__(self, schema: Schema, ensemble: Ensemble, checkpoints: Mapping[int, Path]) -> None:
        self.schema, self.ensemble, self._checkpoints = schema, ensemble, checkpoints

    @property
    def families(self) -> list[str]:
        return sorted({pipeline.read_label(folder).family for folder in self._checkpoints.values()})

    @property
    def imports(self) -> list[str]:
        """What its members import as they load."""
        return sorted({module for key in self.families for module in find_family(key).loads})

    @cached_property
    def members(self) -> dict[int, Predict]:
        """Once these are loaded, the checkpoints are no longer needed."""
        return {trial: pipeline.load(folder) for trial, folder in self._checkpoints.items()}

    def predict(self, x: Array) -> Array:
        """Numbers in the target's own units, or (rows, classes) probabilities."""
        batches = np.array_split(x, min(len(x), -(-x.size // _BATCH_CELLS)))
        blends = [self.ensemble.combine({trial: f(batch) for trial, f in self.members.items()}) for batch in batches]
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
        labels: list[Any] = list(self.schema.labels)
        if self.schema.numeric_labels or {label.lower() for label in labels} == {"true", "false"}:
            return np.array([json.loads(label.lower()) for label in labels])
        return np.array(labels, object)

    def describe_in(self, folder: Path) -> Path:
        """With `copy_members`, this writes what `load` reads."""
        folder.mkdir()
        parts = {"format": FORMAT, "schema": self.schema.model_dump(), "recipe": self.ensemble.model_dump()}
        (folder / _DESCRIPTION).write_text(json.dumps(parts))
        return folder

    def copy_members(self, folder: Path) -> None:
        for trial, checkpoint in self._checkpoints.items():
            shutil.copytree(checkpoint, folder / str(trial))

    @classmethod
    def load(cls, folder: Path) -> "Model":
        parts = json.loads((folder / _DESCRIPTION).read_text())
        if parts["format"] > FORMAT:
            raise InputError(f"The model in {folder} was stored by a newer version of hpo. Upgrade to open it.")
        ensemble = Ensemble(**parts["recipe"])
        return cls(Schema(**parts["schema"]), ensemble, {trial: folder / str(trial) for trial in ensemble.members})
