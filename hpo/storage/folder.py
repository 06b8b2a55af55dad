"""A sweep's files on this machine: its table, and each trial's output until MLflow has it.

    HOME/work/owner                   names this folder among the homes that share a sweep
    HOME/work/KEY/trust.json          the code that whoever ran or submitted the sweep here named
    HOME/work/KEY/table/              the arrays, and schema.json
    HOME/work/KEY/trials/ID/          curves.json, predictions.safetensors, checkpoint/
    HOME/work/KEY/fetched/RUN/        copies of an MLflow run's files

Anything missing is read from MLflow. If the home is read-only, what is fetched goes to a temporary folder.
"""

import atexit
import hashlib
import json
import pkgutil
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from safetensors.numpy import load_file

from hpo.errors import HpoError, InputError
from hpo.processes.calls import run_in_subprocess
from hpo.settings import ARTIFACTS
from hpo.storage.records import Trial
from hpo.storage.sqlite_files import is_writable
from hpo.storage.sweep_storage import SweepStorage
from hpo.tabular.data.table import Table
from hpo.tabular.metrics import Scorer, function_path
from hpo.tabular.trial import CHECKPOINT, PREDICTIONS
from hpo.trust import Trust
from trainers import pipeline
from trainers.monitor import Array

if TYPE_CHECKING:
    from hpo.tabular.data.schema import Schema


class MissingFileError(InputError):
    """A file that a sweep once stored in MLflow is not there."""


def data_hash(table: Table, schema: "Schema") -> str:
    """The same for any file that reads to the same table, whatever its set-aside columns hold."""
    meaning = [(column.name, column.levels, column.offset) for column in schema.used], schema.labels
    return hashlib.sha256(f"{table.digest()}{meaning}".encode()).hexdigest()


def folder_in_home(storage: SweepStorage) -> Path | None:
    """Return the folder that holds the files of the sweep's MLflow runs, if it is in the home."""
    runs = storage.runs
    if runs is None:
        return None
    folders = (root / storage.name for root in storage.database.settings.artifact_roots)
    return next((folder for folder in folders if (folder / runs.sweep).is_dir()), None)


def _download(*arguments: object) -> Path:
    """Importing MLflow changes a process's logging and environment, and this one may be a user's notebook."""
    if "hpo.storage.client" not in sys.modules:
        return Path(run_in_subprocess("hpo.storage.artifacts:download", *arguments))
    return Path(pkgutil.resolve_name("hpo.storage.artifacts:download")(*arguments))


@cache
def _temporary_folder() -> Path:
    """Return a folder that lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="hpo-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


class Files:
    """One sweep's files. `key` is needed only if the sweep is not in the ledger."""

    def __init__(self, storage: SweepStorage, key: str | None = None) -> None:
        self._storage = storage
        self._settings = storage.database.settings
        self.key = key or storage.sweep.key
        self.root = self._settings.home / "work" / self.key
        self.table_folder = self.root / "table"

    @cached_property
    def _writable_root(self) -> Path:
        return self.root if is_writable(self.root) else _temporary_folder() / self.key

    @cached_property
    def owner(self) -> str:
        """The name of this home among those that share a sweep. A read-only home that has none holds no trials."""
        path = self.root.with_name("owner")
        if is_writable(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists() or not path.read_text():
                    path.write_text(uuid.uuid4().hex[:12])
        return path.read_text() if path.exists() else ""

    def holds(self, trial: Trial) -> bool:
        """Return whether this home has what a trial wrote. A copy of the home has its name, but not its later files."""
        if trial.owner != self.owner:
            return False
        return trial.state != "complete" or (self.trial_folder(trial.id) / PREDICTIONS).exists()

    def unpublished(self) -> list[Trial]:
        """Return the finished trials that are waiting in this home for MLflow."""
        return [trial for trial in self._storage.unpublished() if self.holds(trial)]

    def is_purged(self, trial: Trial) -> bool:
        """Return whether a trial's checkpoint has gone from the home's artifacts, as after `mlflow gc`."""
        if trial.run_id is None or self._in_home(trial.run_id, CHECKPOINT):
            return False
        runs = self._storage.runs
        tracked_here = runs is not None and runs.tracking == "home" and self._settings.uses_only_home
        return tracked_here or folder_in_home(self._storage) is not None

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
        self.trust.require([function_path(metric := self._storage.sweep.metric)])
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
        from hpo.tabular.data.schema import Schema

        path = self.table_folder / "schema.json"
        if not path.exists():
            path = self._fetch(self._sweep_run(), "table/schema.json", "the table")
        return Schema.model_validate_json(path.read_bytes())

    @cached_property
    def table(self) -> Table:
        """The table, which is then in `table_folder` unless the home is read-only."""
        if self.table_folder.exists():
            return Table.load(self.table_folder)
        run_id = self._sweep_run()
        folder = self._writable_root / "table"
        self._provide(folder, lambda scratch: self._copy(run_id, "table", "the table", scratch))
        table = Table.load(folder)
        if data_hash(table, self.schema) != self._storage.sweep.data_hash:
            shutil.rmtree(folder)
            raise HpoError(f"The table of {self._storage.name!r} in MLflow does not match the sweep's hash.")
        return table

    def predictions(self, trial: Trial) -> dict[str, Array]:
        """Return a complete trial's stored predictions and curves."""
        return load_file(self.predictions_path(trial))

    def predictions_path(self, trial: Trial) -> Path:
        """Return the file of a complete trial's predictions, fetching it if need be."""
        if self.holds(trial):
            return self.trial_folder(trial.id) / PREDICTIONS
        return self._fetch(trial.run_id, PREDICTIONS, f"the predictions of {trial.name}")

    def checkpoint(self, trial: Trial) -> Path:
        """Return a trial's checkpoint, if this version can load it and its code is allowed here."""
        if trial.dropped:
            raise InputError(f"`hpo gc` or `mlflow gc` has dropped the checkpoint of {trial.name}.")
        folder = self._unpublished_checkpoint(trial) if trial.run_id is None else None
        if folder is None:
            run_id = trial.run_id or self._run_id_now(trial)
            folder = self._fetch(run_id, CHECKPOINT, f"the checkpoint of {trial.name}")
        try:
            label = pipeline.read_label(folder)
        except pipeline.NewerFormatError as error:
            raise InputError(str(error)) from None
        self.trust.require([label.family.partition(":")[2]])
        return folder

    def _unpublished_checkpoint(self, trial: Trial) -> Path | None:
        """Return a private copy, since a publisher removes the original as soon as MLflow has it."""
        original = self.trial_folder(trial.id) / CHECKPOINT
        with self._lock():
            if not (self.holds(trial) and original.exists()):
                return None
            return Path(shutil.copytree(original, _temporary_folder() / uuid.uuid4().hex))

    def _run_id_now(self, trial: Trial) -> str | None:
        """Return the run that a trial has gained since the ledger was read, leaving the ledger as it is."""
        current = SweepStorage(self._storage.database, self._storage.name).refresh().trials.get(trial.id)
        return current.run_id if current and current.study == trial.study else None

    def release(self, trial: Trial) -> None:
        """Remove a published trial's files, apart from the predictions that the ensemble is built from."""
        folder = self.trial_folder(trial.id)
        with self._lock():
            shutil.rmtree(folder / CHECKPOINT if trial.state == "complete" else folder, ignore_errors=True)

    def clear_fetched(self) -> None:
        """Remove the copies of MLflow's files."""
        for name in ("fetched", "checkpoints"):  # the second is format 1's
            shutil.rmtree(self.root / name, ignore_errors=True)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield an empty folder on the same disk as the sweep's files."""
        self._writable_root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._writable_root) as folder:
            yield Path(folder)

    def _lock(self) -> FileLock:
        self._writable_root.mkdir(parents=True, exist_ok=True)
        return FileLock(self._writable_root / "files.lock")

    def _sweep_run(self) -> str | None:
        runs = self._storage.runs
        return runs.sweep if runs else None

    def _in_home(self, run_id: str | None, artifact: str) -> Path | None:
        """Return a run's file if it is among the home's own artifacts, which can be read without importing MLflow."""
        roots = self._settings.artifact_roots if run_id else []
        paths = (root / self._storage.name / str(run_id) / ARTIFACTS / artifact for root in roots)
        return next((path for path in paths if path.exists()), None)

    def _fetch(self, run_id: str | None, artifact: str, what: str) -> Path:
        """Return the path of a run's file or folder on this machine. `what` describes it in errors."""
        if path := self._in_home(run_id, artifact):
            return path
        target = self._writable_root / "fetched" / str(run_id) / artifact
        if not target.exists():
            self._provide(target, lambda scratch: self._copy(run_id, artifact, what, scratch))
        return target

    def _copy(self, run_id: str | None, artifact: str, what: str, scratch: Path) -> Path:
        name = self._storage.name
        if run_id is None:
            raise HpoError(f"MLflow does not have {what} of the sweep {name!r} yet. Try again later.")
        if folder := self._in_home(run_id, artifact):
            return Path(shutil.copytree(folder, scratch / "copy"))
        try:
            return _download(self._settings, run_id, artifact, scratch)
        except MissingFileError as error:
            raise MissingFileError(
                f"Cannot find {what} of the sweep {name!r}: {error}. Check --home and --tracking-uri. "
                "If it was purged from MLflow, run the sweep again to build a model from what is left."
            ) from None

    def _provide(self, target: Path, make: Callable[[Path], Path]) -> None:
        """Make `target` in a scratch folder and move it into place, so that others see it whole or not at all."""
        with self._lock(), self.scratch() as scratch:
            if not target.exists():
                made = make(scratch)
                target.parent.mkdir(parents=True, exist_ok=True)
                made.rename(target)
