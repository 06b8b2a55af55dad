"""What a report is about: a sweep, one choice of model, and that model's out-of-fold predictions."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from hpo.scores import Interval
from hpo.storage.lookup import find_trial
from hpo.storage.records import Result
from hpo.storage.trials import Trial
from hpo.tabular.data.roles import unpack_ids
from hpo.tabular.finalize import build_result, choose_ensemble, from_stored, stored_blend
from hpo.tabular.objective import TableObjective
from hpo.tabular.results.estimate import lead
from trainers.monitor import Array


class ReportData:
    """A sweep's table and result, with the model that the report explains.

    `ensemble` makes the predictions that are shown. `trial` is the one whose training is shown: the chosen trial,
    or the best one if the choice is the sweep's ensemble.
    """

    def __init__(self, objective: TableObjective, choice: str) -> None:
        storage = objective.storage
        stored = objective.stored
        self.objective = objective
        self.storage = storage
        self.stored = stored
        self.choice = choice
        self.trial = find_trial(storage, "best" if choice == "ensemble" else choice)
        self.table = stored.table
        self.schema = stored.schema
        self.scorer = stored.scorer
        self.result: Result = storage.result or build_result(stored)
        self.ensemble = from_stored(self.result.ensemble) if choice == "ensemble" else choose_ensemble(stored, choice)
        self.rows = self.table.validated_rows

    @cached_property
    def leaders(self) -> list[Trial]:
        """Each model's best trial, best first. The chosen trial takes the place of its own model's best."""
        ranked = self.storage.ranked()
        by_model = {self.trial.model: self.trial}
        for trial in ranked:
            by_model.setdefault(trial.model, trial)
        return [trial for trial in ranked if by_model[trial.model] is trial]

    @cached_property
    def predictions(self) -> Array:
        """The ensemble's out-of-fold predictions: values in training units, or class probabilities."""
        return stored_blend(self.stored, self.ensemble, "crossfit")

    def lead_over(self, other: Trial) -> Interval:
        """Return how much better the first of the `leaders` scores than `other`, with a 95% interval."""
        judged = self.table.judged
        first = self._predictions_of(self.leaders[0])[judged]
        second = self._predictions_of(other)[judged]
        return lead(self.scorer, self.rows[judged], first, second)

    def _predictions_of(self, trial: Trial) -> Array:
        """Return one trial's out-of-fold predictions, in the form that the metric scores."""
        alone = choose_ensemble(self.stored, trial.name)
        return alone.decided(stored_blend(self.stored, alone, "crossfit"))

    def out_of_fold(self) -> pa.Table:
        """Return each validated row with its predictions. `predicted` is left out where the model gives no labels."""
        table = self.table
        schema = self.schema
        rows = table.validated
        columns: list[tuple[str, object]] = [("row", table.row_numbers[rows])]
        if schema.id:
            columns.append((schema.id, unpack_ids(table.ids).take(rows)))
        columns.append(("fold", table.validated_folds))
        if schema.labels:
            labels = pa.array(schema.labels)
            columns.append((schema.target, labels.take(self.rows.y)))
            if not self.ensemble.why_no_labels:
                columns.append(("predicted", labels.take(self.ensemble.labels(self.predictions))))
            columns += [(f"p({label})", p) for label, p in zip(schema.labels, self.predictions.T, strict=True)]
        else:
            actual = self.scorer.to_original(self.rows.y)
            if schema.transform != "none":
                # Undoing the transform leaves rounding errors. Twelve digits give the values as they were written.
                actual = np.char.mod("%.12g", actual).astype(float)
            columns.append((schema.target, actual))
            columns.append(("predicted", self.scorer.to_original(self.predictions)))
        # Lists, not a dict: the user's id or target may have the same name as another of these columns.
        return pa.table([values for _, values in columns], names=[name for name, _ in columns])
