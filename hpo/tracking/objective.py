"""What tracking needs to know about whatever a sweep tunes."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from hpo.storage.folder import SweepFolder
from hpo.storage.records import StoredEnsemble
from hpo.storage.sweep_storage import SweepStorage
from hpo.storage.trials import Trial


class TrackedObjective(Protocol):
    """The part of `hpo.runtime.objective.Objective` that describes a sweep and delivers its model."""

    @property
    def storage(self) -> SweepStorage:
        """The sweep that it was opened on."""

    @property
    def folder(self) -> SweepFolder:
        """That sweep's working folder."""

    def facts(self) -> Mapping[str, Any]:
        """Return the objective's own keys for the sweep's summary. This must fetch nothing."""

    def run_params(self) -> Mapping[str, object]:
        """Return the objective's own parameters for the sweep's MLflow run."""

    def judge(self, trial: Trial, best: Trial) -> str | None:
        """Return a word on how well a trial fits, such as `overfit`, or None if there is nothing to say."""

    def choose_model(self, choice: str) -> StoredEnsemble:
        """Return the trials behind `ensemble`, `best`, MODEL or MODEL/NUMBER."""

    def save_model(self, ensemble: StoredEnsemble, folder: Path) -> None:
        """Write an MLflow model to a new folder. Raise `InputError` if there is none, or none can be made here."""


# It is sent to other processes, so it must be a module's function or class.
OpenTracked = Callable[[SweepStorage], TrackedObjective]
