"""Get a sweep's files from wherever they are: its working folder, the home's own artifacts, or MLflow."""

import shutil
import sys
import uuid
from pathlib import Path

from hpo.errors import HpoError, InputError, MissingFileError
from hpo.processes.calls import run_in_subprocess
from hpo.settings import ARTIFACTS, Settings
from hpo.storage.folder import SweepFolder, folder_in_home, temporary_folder
from hpo.storage.layout import CHECKPOINT, INPUTS
from hpo.storage.sweep_storage import SweepStorage
from hpo.storage.trials import Trial


class ArtifactStore:
    """Gives each file of a sweep a path on this machine. Where a method takes `what`, that names the file in errors."""

    def __init__(self, folder: SweepFolder) -> None:
        self._folder = folder
        self._storage = folder.storage
        self._settings = folder.storage.database.settings

    def input_file(self, name: str, what: str) -> Path:
        """Return one file of the sweep's inputs, without fetching the others."""
        path = self._folder.inputs / name
        if path.exists():
            return path
        return self._fetch(self._sweep_run(), f"{INPUTS}/{name}", what)

    def inputs(self, what: str) -> Path:
        """Return the folder of the sweep's inputs. It is the working folder's own unless the home is read-only."""
        if self._folder.inputs.exists():
            return self._folder.inputs
        run_id = self._sweep_run()
        target = self._folder.writable_root / INPUTS
        self._folder.provide(target, lambda scratch: self._copy(run_id, INPUTS, what, scratch))
        return target

    def trial_file(self, trial: Trial, name: str, what: str) -> Path:
        """Return a file that a complete trial wrote beside its checkpoint."""
        path = self._folder.trial_folder(trial.id) / name
        if self._folder.holds(trial) and path.exists():
            return path
        return self._fetch(trial.run_id, name, what)

    def checkpoint(self, trial: Trial) -> Path:
        """Return the folder of a complete trial's checkpoint."""
        if trial.dropped:
            raise InputError(f"`hpo gc` or `mlflow gc` has dropped the checkpoint of {trial.name}.")
        if trial.run_id is None and (copy := self._unpublished_checkpoint(trial)):
            return copy
        run_id = trial.run_id or self._run_id_now(trial)
        return self._fetch(run_id, CHECKPOINT, f"the checkpoint of {trial.name}")

    def is_purged(self, trial: Trial) -> bool:
        """Return whether a trial's checkpoint has gone from the home's artifacts, as after `mlflow gc`."""
        if trial.run_id is None or self._in_home(trial.run_id, CHECKPOINT):
            return False
        runs = self._storage.runs
        tracked_here = runs is not None and runs.tracking == "home" and self._settings.uses_only_home
        return tracked_here or folder_in_home(self._storage) is not None

    def clear_fetched(self) -> None:
        """Remove the copies of MLflow's files."""
        for name in ("fetched", "checkpoints"):  # the second is format 1's
            shutil.rmtree(self._folder.root / name, ignore_errors=True)

    def _unpublished_checkpoint(self, trial: Trial) -> Path | None:
        """Return a private copy, since a publisher removes the original as soon as MLflow has it."""
        original = self._folder.trial_folder(trial.id) / CHECKPOINT
        with self._folder.lock():
            if not (self._folder.holds(trial) and original.exists()):
                return None
            return Path(shutil.copytree(original, temporary_folder() / uuid.uuid4().hex))

    def _run_id_now(self, trial: Trial) -> str | None:
        """Return the run that a trial has gained since the sweep was read, leaving the caller's view as it is."""
        fresh = SweepStorage(self._storage.database, self._storage.name).refresh()
        current = fresh.trials.get(trial.id)
        return current.run_id if current and current.study == trial.study else None

    def _sweep_run(self) -> str | None:
        runs = self._storage.runs
        return runs.sweep if runs else None

    def _in_home(self, run_id: str | None, artifact: str) -> Path | None:
        """Return a run's file if it is among the home's own artifacts, which can be read without importing MLflow."""
        if run_id is None:
            return None
        paths = (root / self._storage.name / run_id / ARTIFACTS / artifact for root in self._settings.artifact_roots)
        return next((path for path in paths if path.exists()), None)

    def _fetch(self, run_id: str | None, artifact: str, what: str) -> Path:
        """Return the path of a run's file or folder on this machine."""
        if path := self._in_home(run_id, artifact):
            return path
        target = self._folder.writable_root / "fetched" / str(run_id) / artifact
        if not target.exists():
            self._folder.provide(target, lambda scratch: self._copy(run_id, artifact, what, scratch))
        return target

    def _copy(self, run_id: str | None, artifact: str, what: str, scratch: Path) -> Path:
        name = self._storage.name
        if run_id is None:
            raise HpoError(f"MLflow does not have {what} of the sweep {name!r} yet. Try again later.")
        if folder := self._in_home(run_id, artifact):
            return Path(shutil.copytree(folder, scratch / "copy"))
        try:
            # Importing the client changes a process's logging and environment, and this may be a user's notebook.
            if f"{__package__}.client" in sys.modules:
                return _download(self._settings, run_id, artifact, scratch)
            return run_in_subprocess(_download, self._settings, run_id, artifact, scratch)
        except MissingFileError as error:
            raise MissingFileError(
                f"Cannot find {what} of the sweep {name!r}: {error}. Check --home and --tracking-uri. "
                "If it was purged from MLflow, run the sweep again to build a model from what is left."
            ) from None


def _download(settings: Settings, run_id: str, artifact: str, folder: Path) -> Path:
    from hpo.storage.artifacts import download

    return download(settings, run_id, artifact, folder)
