"""A sweep's working folder on this machine: its inputs, and each trial's output until MLflow has it.

HOME/work/owner                   names this home among those that share a sweep
HOME/work/KEY/trust.json          the code that whoever ran or submitted the sweep here named
HOME/work/KEY/table/              the inputs
HOME/work/KEY/trials/ID/          curves.json, checkpoint/, and whatever else the trial wrote
HOME/work/KEY/fetched/RUN/        copies of an MLflow run's files
"""

import atexit
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter

from hpo.storage.layout import CHECKPOINT, CURVES, INPUTS
from hpo.storage.sqlite_files import is_writable
from hpo.storage.sweep_storage import SweepStorage
from hpo.storage.trials import Trial
from hpo.trust import Trust

_TRUST = TypeAdapter(Trust)


def folder_in_home(storage: SweepStorage) -> Path | None:
    """Return the folder that holds the files of the sweep's MLflow runs, if it is in the home."""
    runs = storage.runs
    if runs is None:
        return None
    folders = (root / storage.name for root in storage.database.settings.artifact_roots)
    return next((folder for folder in folders if (folder / runs.sweep).is_dir()), None)


@cache
def temporary_folder() -> Path:
    """Return a folder that lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="hpo-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


class SweepFolder:
    """One sweep's working folder. `key` is needed only if the sweep is not in the database."""

    def __init__(self, storage: SweepStorage, key: str | None = None) -> None:
        self.storage = storage
        self.key = key or storage.sweep.key
        self.root = storage.database.settings.home / "work" / self.key
        self.inputs = self.root / INPUTS

    @cached_property
    def writable_root(self) -> Path:
        """Where fetched files go: the folder itself, or a temporary one if the home is read-only."""
        return self.root if is_writable(self.root) else temporary_folder() / self.key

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

    @property
    def can_get_inputs(self) -> bool:
        """Whether the inputs are here, or can be fetched from MLflow."""
        return self.inputs.exists() or self.storage.runs is not None

    def trial_folder(self, trial_id: int) -> Path:
        """Return the folder into which a trial writes."""
        return self.root / "trials" / str(trial_id)

    def holds(self, trial: Trial) -> bool:
        """Return whether this home has what a trial wrote. A copy of the home has its name, but not its later files."""
        if trial.owner != self.owner:
            return False
        return trial.state != "complete" or (self.trial_folder(trial.id) / CURVES).exists()

    def unpublished(self) -> list[Trial]:
        """Return the finished trials that are waiting in this home for MLflow."""
        return [trial for trial in self.storage.trials.unpublished() if self.holds(trial)]

    def release(self, trial: Trial) -> None:
        """Remove a published trial's files. A complete one loses only its checkpoint: the result needs the rest."""
        folder = self.trial_folder(trial.id)
        with self.lock():
            shutil.rmtree(folder / CHECKPOINT if trial.state == "complete" else folder, ignore_errors=True)

    @property
    def trust(self) -> Trust:
        """The code that this process may import for the sweep."""
        given = self.storage.database.settings.trust
        return given if given.closed else given | self._saved_trust()

    def save_trust(self, trust: Trust) -> None:
        """Remember that whoever uses this home has allowed this code."""
        if trust.modules:
            combined = replace(trust | self._saved_trust(), closed=False)
            (self.root / "trust.json").write_bytes(_TRUST.dump_json(combined))

    def _saved_trust(self) -> Trust:
        path = self.root / "trust.json"
        return _TRUST.validate_json(path.read_bytes()) if path.exists() else Trust()

    def lock(self) -> FileLock:
        """Return the lock under which files are moved in or removed."""
        self.writable_root.mkdir(parents=True, exist_ok=True)
        return FileLock(self.writable_root / "files.lock")

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield an empty folder on the same disk as the sweep's files."""
        self.writable_root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.writable_root) as folder:
            yield Path(folder)

    def provide(self, target: Path, make: Callable[[Path], Path]) -> None:
        """Create `target` unless it exists, so that others see it whole or not at all.

        `make` gets a scratch folder, and returns the file or folder that it has made there.
        """
        with self.lock(), self.scratch() as scratch:
            if not target.exists():
                made = make(scratch)
                target.parent.mkdir(parents=True, exist_ok=True)
                made.rename(target)
