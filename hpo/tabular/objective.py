"""Tuning models on a table, as the service's `Objective`."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from hpo.runtime.workload import Resources
from hpo.search.plan import StudyPlan
from hpo.storage.records import Result, StoredEnsemble
from hpo.storage.sweep_storage import SweepStorage
from hpo.storage.trials import Goal, Trial
from hpo.tabular import finalize, verdict
from hpo.tabular.imports import missing_library
from hpo.tabular.plans import plan_studies
from hpo.tabular.shares import ShareEstimator
from hpo.tabular.stored import StoredTable, goal_of
from hpo.tabular.trial import TableTrialFunction
from hpo.trust import NotAllowedError
from trainers.contract import HUGE_TABLE

_MIN_ROWS_FOR_THREADS = 25_000
_TRIALS_ON_HUGE_TABLE = 2  # at once, since each needs a working copy of the table
_FINALIZE_SECONDS_PER_ROW = 3e-6


def resources_for(n_rows: int) -> Resources:
    """Return how trials use a machine: threads pay on a large table, and memory is the limit on a huge one."""
    return Resources(
        gains_from_threads=n_rows >= _MIN_ROWS_FOR_THREADS,
        max_on_cpu=_TRIALS_ON_HUGE_TABLE if n_rows >= HUGE_TABLE else None,
    )


class TableObjective:
    """A stored sweep on a table. `hpo.runtime.objective.Objective` says what each method must do."""

    def __init__(self, storage: SweepStorage) -> None:
        self.stored = StoredTable(storage)
        self.storage = storage
        self.folder = self.stored.folder

    # Running trials

    @property
    def goals(self) -> list[Goal]:
        """The sweep's metric."""
        return [goal_of(self.stored.sweep.spec)]

    @property
    def resources(self) -> Resources:
        """These follow from the table's size."""
        return resources_for(self.stored.sweep.n_rows)

    def plans(self) -> list[StudyPlan]:
        """Describe each model's study."""
        stored = self.stored
        return plan_studies(stored.sweep.spec, stored.shape, len(stored.table.validated))

    def skipped_models(self) -> dict[str, str]:
        """Return the models whose code is not allowed here, or whose library is not installed."""
        spec = self.stored.sweep.spec
        trust = self.folder.trust
        skipped = {}
        for model, given in spec.models.items():
            try:
                trust.require([given.path])
            except NotAllowedError as error:
                skipped[model] = str(error)
                continue
            if package := missing_library(spec.family_key(model)):
                skipped[model] = f"{model} needs {package}, which is not installed here."
        return skipped

    def trial_function(self, model: str) -> TableTrialFunction:
        """Return what trains this model on the table."""
        stored = self.stored
        spec = stored.sweep.spec
        return TableTrialFunction(
            table=self.folder.inputs,
            shape=stored.shape,
            scorer=stored.scorer,
            family=spec.family_key(model),
            candidates=stored.schema.candidates(spec.selection),
            trust=self.folder.trust,
        )

    @cached_property
    def _share_estimator(self) -> ShareEstimator:
        return ShareEstimator(self.stored)

    def weigh(self, leaders: Mapping[str, Sequence[Trial]]) -> Mapping[str, float]:
        """Return each model's weight in a quick blend of the leaders."""
        return self._share_estimator.shares(leaders)

    # The result

    @property
    def finalize_seconds(self) -> float:
        """Building the ensemble takes time in proportion to the validated rows."""
        return len(self.stored.table.validated) * _FINALIZE_SECONDS_PER_ROW

    def finalize(self) -> Result:
        """Build the ensemble, and estimate its score."""
        return finalize.build_result(self.stored)

    def choose_model(self, choice: str) -> StoredEnsemble:
        """Return the ensemble, or one trial as an ensemble of one."""
        return finalize.to_stored(finalize.choose_ensemble(self.stored, choice))

    def save_model(self, ensemble: StoredEnsemble, folder: Path) -> None:
        """Write an MLflow pyfunc that runs without hpo."""
        from hpo.tabular.results.pyfunc import save_model

        save_model(finalize.open_model(self.stored, finalize.from_stored(ensemble)), folder)

    # Describing the sweep

    def facts(self) -> dict[str, Any]:
        """Return what the summary says about the table."""
        sweep = self.stored.sweep
        return {
            "task": sweep.spec.task,
            "target": sweep.spec.data.target,
            "rows": sweep.n_rows,
            "baseline": sweep.baseline,
            "data_hash": sweep.data_hash,
        }

    def run_params(self) -> dict[str, object]:
        """Return what the sweep's MLflow run says about the table."""
        sweep = self.stored.sweep
        return {
            "target": sweep.spec.data.target,
            "task": sweep.spec.task,
            "folds": sweep.n_folds,
            "data_hash": sweep.data_hash,
        }

    def judge(self, trial: Trial, best: Trial) -> str | None:
        """Call a trial underfit, a good fit or overfit."""
        sweep = self.stored.sweep
        return verdict.judge(trial, best, sweep.metric, sweep.baseline)
