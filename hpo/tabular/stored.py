"""A stored sweep on a table: its settings, its table, and its trials' predictions and checkpoints."""

import hashlib
import shutil
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel
from safetensors.numpy import load_file

from hpo.errors import HpoError, InputError
from hpo.storage.artifact_store import ArtifactStore
from hpo.storage.folder import SweepFolder
from hpo.storage.sweep_storage import SweepStorage
from hpo.storage.trials import Goal, Trial
from hpo.tabular.data.table import Table
from hpo.tabular.imports import own_code_of
from hpo.tabular.metrics import Scorer, find_metric, function_path
from hpo.tabular.spec.types import TableSpec
from hpo.tabular.trial import PREDICTIONS
from trainers import pipeline
from trainers.contract import Shape
from trainers.monitor import Array

if TYPE_CHECKING:
    from hpo.tabular.data.schema import Schema

SCHEMA = "schema.json"  # beside the table's arrays


class TableFacts(BaseModel, frozen=True):
    """What is stored about a sweep's table, beside its settings. Part of the stored format."""

    data_hash: str
    n_rows: int
    n_folds: int
    baseline: float | None  # the score of a constant


class TableSweep(TableFacts, frozen=True):
    """The stored sweep, as a sweep on a table."""

    spec: TableSpec

    @property
    def metric(self) -> str:
        """The name of the metric."""
        return str(self.spec.metric)


def goal_of(spec: TableSpec) -> Goal:
    """Return the goal of a spec whose metric has been filled in."""
    metric = str(spec.metric)
    return Goal(metric, find_metric(metric).maximise)


def data_hash(table: Table, schema: "Schema") -> str:
    """Return a hash that is the same for any file that reads to the same table, whatever its ignored columns hold."""
    columns = [(column.name, column.levels, column.offset) for column in schema.used]
    meaning = (columns, schema.labels)
    return hashlib.sha256(f"{table.digest()}{meaning}".encode()).hexdigest()


class StoredTable:
    """Reads the files of one sweep on a table. Each is fetched from MLflow at first use, if this machine lacks it."""

    def __init__(self, storage: SweepStorage) -> None:
        self.storage = storage
        self.folder = SweepFolder(storage)
        self.artifacts = ArtifactStore(self.folder)

    @property
    def sweep(self) -> TableSweep:
        """The sweep as it was last submitted."""
        return self.storage.sweep_as(TableSweep)

    @cached_property
    def schema(self) -> "Schema":
        """How the table's columns were read."""
        from hpo.tabular.data.schema import Schema

        path = self.artifacts.input_file(SCHEMA, "the table")
        return Schema.model_validate_json(path.read_bytes())

    @cached_property
    def table(self) -> Table:
        """The table. It is then in the working folder, unless the home is read-only."""
        was_here = self.folder.inputs.exists()
        folder = self.artifacts.inputs("the table")
        table = Table.load(folder)
        if not was_here and data_hash(table, self.schema) != self.sweep.data_hash:
            shutil.rmtree(folder)
            raise HpoError(f"The table of {self.storage.name!r} in MLflow does not match the sweep's hash.")
        return table

    @cached_property
    def shape(self) -> Shape:
        """What trainers know about the table before they see it."""
        return self.table.shape(self.schema.features, len(self.schema.labels))

    @property
    def scorer(self) -> Scorer:
        """The sweep's metric. Raises if that is a user's function which is not allowed here."""
        metric = self.sweep.metric
        self.folder.trust.require([function_path(metric)])
        return Scorer(metric, self.schema.transform)

    def predictions_path(self, trial: Trial) -> Path:
        """Return the file of a complete trial's predictions."""
        return self.artifacts.trial_file(trial, PREDICTIONS, f"the predictions of {trial.name}")

    def predictions(self, trial: Trial) -> dict[str, Array]:
        """Return a complete trial's predictions and loss curves, by name."""
        return load_file(self.predictions_path(trial))

    def checkpoint(self, trial: Trial) -> Path:
        """Return a trial's checkpoint, if this version can load it and its code is allowed here."""
        folder = self.artifacts.checkpoint(trial)
        try:
            label = pipeline.read_label(folder)
        except pipeline.NewerFormatError as error:
            raise InputError(str(error)) from None
        self.folder.trust.require([own_code_of(label.family)])
        return folder
