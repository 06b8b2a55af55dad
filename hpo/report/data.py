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
    def __init__(self, objective: TableObjective, choice: str) -> None:
        storage = objective.storage
        stored = objective.stored
        self.objective = objective
        self.storage = storage
        self.stored = stored
        self.choice = choice
        self.trial = find_trial(storage, "best" if choice == "ensemble" else choice)  # the one whose training is shown
        self.table = stored.table
        self.schema = stored.schema
        self.scorer = stored.scorer
        self.result: Result = storage.result or build_result(stored)
        self.ensemble = from_stored(self.result.ensemble) if choice == "ensemble" else choose_ensemble(stored, choice)
        self.rows = self.table.validated_rows

    @cached_property
    def leaders(self) -> list[Trial]:
        """Each model's best trial, best first; the chosen trial stands in for its model's."""
        found = {trial.model: trial for trial in self.storage.ranked()[::-1]} | {self.trial.model: self.trial}
        return [trial for trial in self.storage.ranked() if found[trial.model] is trial]

    @cached_property
    def predictions(self) -> Array:
        """In training units, or probabilities."""
        return stored_blend(self.stored, self.ensemble, "crossfit")

    def lead_over(self, other: Trial) -> Interval:
        """Of the first of the `leaders`."""
        ensembles = (choose_ensemble(self.stored, trial.name) for trial in (self.leaders[0], other))
        judged = self.table.judged
        first, second = (r.decided(stored_blend(self.stored, r, "crossfit"))[judged] for r in ensembles)
        return lead(self.scorer, self.rows[judged], first, second)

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
            actual = actual if schema.transform == "none" else np.char.mod("%.12g", actual).astype(float)  # as written
            columns += [(schema.target, actual), ("predicted", self.scorer.to_original(self.predictions))]
        return pa.table([values for _, values in columns], [name for name, _ in columns])
