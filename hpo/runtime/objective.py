"""The boundary between the service and whatever it tunes.

The service knows spaces, trials, reported scores and files. What a trial does, and how trials become a result, is
behind these two protocols. Tuning models on a table is one implementation: see `hpo.tabular.objective`.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from hpo.runtime.trial import TrialFunction
from hpo.runtime.workload import Resources
from hpo.search.plan import StudyPlan
from hpo.spec.types import Spec
from hpo.storage.records import Result
from hpo.storage.sweep_storage import SweepStorage
from hpo.storage.trials import Goal, Trial
from hpo.tracking.objective import TrackedObjective


class Submission(Protocol):
    """A sweep that is about to be stored. It exists only in the command that submits it."""

    @property
    def spec(self) -> Spec:
        """The settings. They are stored whole, with the keys of any subclass."""

    @property
    def goals(self) -> Sequence[Goal]:
        """The scores that each trial returns. The first ranks the trials, and `spec.metric` is its name."""

    def facts(self) -> Mapping[str, Any]:
        """Return whatever else is to be stored with the sweep, as values that JSON can hold."""

    def save_inputs(self, folder: Path) -> None:
        """Write the files that every worker needs into an empty folder."""

    def check_resumes(self, stored: SweepStorage) -> None:
        """Raise `InputError` unless new trials can be compared with those of the stored sweep of this name."""

    def changed_settings(self, stored: SweepStorage) -> list[str]:
        """Return the settings that decide which trials run and have changed, other than `budget` and `search`."""


class Objective(TrackedObjective, Protocol):
    """A stored sweep, as a worker runs it.

    Each process that needs one opens its own, at any time, so all that it knows must come from the stores. It lasts
    while the sweep is submitted again with other settings, and must then answer for the new ones.
    """

    @property
    def goals(self) -> Sequence[Goal]:
        """The same as its submission's."""

    @property
    def resources(self) -> Resources:
        """How its trials use a machine."""

    @property
    def finalize_seconds(self) -> float:
        """Roughly how long `finalize` takes. That much of a time budget is kept back."""

    def plans(self) -> Sequence[StudyPlan]:
        """Describe the study of each model. With nothing else to go by, the earlier ones run first."""

    def skipped_models(self) -> Mapping[str, str]:
        """Return the models that this machine cannot or may not run, each with a sentence that says why."""

    def trial_function(self, model: str) -> TrialFunction:
        """Return what runs one of a model's trials."""

    def weigh(self, leaders: Mapping[str, Sequence[Trial]]) -> Mapping[str, float]:
        """Return each model's share of the result so far, from its complete trials, best first.

        The scheduler gives more time to the models with larger shares. One that is left out has none.
        """

    def finalize(self) -> Result:
        """Build the result from the complete trials, of which there is at least one. The caller stores it."""


# It is sent to other processes, so it must be a module's function or class.
OpenObjective = Callable[[SweepStorage], Objective]
