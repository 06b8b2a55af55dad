"""A sweep's files on this machine: its table, and each trial's output until MLflow has it.

    HOME/work/owner                   names this folder among the homes that share a sweep
    HOME/work/KEY/trust.json          the code that whoever ran or submitted the sweep here named
    HOME/work/KEY/table/              the arrays, and schema.json
    HOME/work/KEY/trials/ID/          curves.json, predictions.safetensors, checkpoint/

Anything missing is fetched from MLflow.
"""

import hashlib
import json
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from safetensors.numpy import load_file

from hpo.data.table import Table
from hpo.errors import HpoError, InputError
from hpo.metrics import Scorer, function_path
from hpo.stores.ledger import Ledger
from hpo.stores.records import Trial
from hpo.trust import Trust
from hpo.work.aside import call_aside
from hpo.work.trial import CHECKPOINT, PREDICTIONS
from trainers import pipeline
from trainers.watch import Array

if TYPE_CHECKING:
    from hpo.data.schema import Schema


def data_hash(table: Table, schema: "Schema") -> str:
    """The same for any file that reads to the same table, whatever its set-aside columns hold."""
    meaning = [(column.name, column.levels, column.offset) for column in schema.used], schema.labels
    return hashlib.sha256(f"{table.digest()}{meaning}".encode()).hexdigest()


def _download(*arguments: object) -> Path:
    """Importing MLflow changes a process's logging and environment, and this one may be a user's notebook."""
    name = "hpo.stores.client"
    return Path(
        sys.modules[name].download(*arguments) if name in sys.modules else call_aside(f"{name}:download", *arguments)
    )


class Files:
    def __init__(self, ledger: Ledger, key: str | None = None) -> None:
        self._ledger, self._settings = ledger, ledger.database.settings
        self.root = self._settings.home / "work" / (key or ledger.sweep.key)
        self.table_folder = self.root / "table"

    @cached_property
    def owner(self) -> str:
        path = self.root.with_name("owner")
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists() or not path.read_text():
                path.write_text(uuid.uuid4().hex[:12])
        return path.read_text()

    def save_trust(self, trust: Trust) -> None:
        if trust.modules:
            (self.root / "trust.json").write_text(
                json.dumps(asdict(replace(trust | self._saved_trust(), closed=False)))
            )

    def _saved_trust(self) -> Trust:
        return Trust(**json.loads(path.read_text())) if (path := self.root / "trust.json").exists() else Trust()

    @property
    def trust(self) -> Trust:
        given = self._settings.trust
        return given if given.closed else given | self._saved_trust()

    @property
    def scorer(self) -> Scorer:
        self.trust.require([function_path(metric := self._ledger.sweep.metric)])
        return Scorer(metric, self.schema.transform)

    def trial_folder(self, trial_id: int) -> Path:
        return self.root / "trials" / str(trial_id)

    def save_table(self, table: Table, schema: "Schema") -> None:
        def write(scratch: Path) -> Path:
            (folder := scratch / "table").mkdir()
            table.save(folder)
            (folder / "schema.json").write_text(schema.model_dump_json(), "utf-8")
            return folder

        self._provide(self.table_folder, write)

    @cached_property
    def schema(self) -> "Schema":
        from hpo.data.schema import Schema

        local = self.table_folder / "schema.json"
        if not local.exists():
            local = self._fetch(self._sweep_run(), "table/schema.json", self.root / "schema.json")
        return Schema.model_validate_json(local.read_bytes())

    @cached_property
    def table(self) -> Table:
        if self.table_folder.exists():
            return Table.load(self.table_folder)
        folder = self._fetch(self._sweep_run(), "table", self.table_folder, in_place=False)
        if data_hash(table := Table.load(folder), self.schema) != self._ledger.sweep.data_hash:
            shutil.rmtree(folder)
            raise HpoError(f"The table of {self._ledger.name!r} in MLflow does not match the sweep's hash.")
        return table

    def predictions(self, trial: Trial) -> dict[str, Array]:
        return load_file(self._fetch(trial.run_id, PREDICTIONS, self.trial_folder(trial.id) / PREDICTIONS))

    def checkpoint(self, trial: Trial) -> Path:
        """One that this version can load, with code that is allowed here."""
        if trial.dropped:
            raise InputError(f"`hpo gc` has dropped the checkpoint of {trial.name}.")
        place = self.fetched_checkpoint(trial) if trial.run_id else self.trial_folder(trial.id) / CHECKPOINT
        try:
            label = pipeline.read_label(folder := self._fetch(trial.run_id, CHECKPOINT, place))
        except pipeline.NewerFormatError as error:
            raise InputError(str(error)) from None
        self.trust.require([label.family.partition(":")[2]])
        return folder

    def fetched_checkpoint(self, trial: Trial) -> Path:
        return self.root / "checkpoints" / str(trial.id)

    def _sweep_run(self) -> str | None:
        return runs.sweep if (runs := self._ledger.runs) else None

    def _fetch(self, run_id: str | None, artifact: str, target: Path, *, in_place: bool = True) -> Path:
        if target.exists():
            return target
        if run_id is None:
            raise HpoError(f"A file of {self._ledger.name!r} ({artifact}) has not reached MLflow yet. Try again later.")
        # Reading the home's own artifacts directly is faster, and still works after the home is moved.
        stored = self._settings.home / "artifacts" / self._ledger.name / run_id / "artifacts" / artifact
        if stored.exists():
            if in_place:
                return stored
            return self._provide(target, lambda scratch: Path(shutil.copytree(stored, scratch / "copy")))
        return self._provide(target, lambda scratch: _download(self._settings, run_id, artifact, scratch))

    def _provide(self, target: Path, make: Callable[[Path], Path]) -> Path:
        """Others see `target` whole or not at all."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.root / "files.lock"), tempfile.TemporaryDirectory(dir=self.root) as scratch:
            if not target.exists():
                make(Path(scratch)).rename(target)
        return target
