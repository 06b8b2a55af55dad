"""What a report is about: a sweep, one choice of model, and that model's out-of-fold predictions."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from hpo.data.roles import unpack_ids
from hpo.results.conclude import choose_recipe, conclude, stored_blend
from hpo.results.estimate import lead
from hpo.results.interval import Interval
from hpo.results.summary import find_trial
from hpo.stores.files import Files
from hpo.stores.ledger import Ledger
from hpo.stores.records import Result, Trial
from trainers.watch import Array


class Subject:
    def __init__(self, ledger: Ledger, choice: str) -> None:
        files = Files(ledger)
        self.ledger = ledger
        self.files = files
        self.choice = choice
        self.trial = find_trial(ledger, "best" if choice == "ensemble" else choice)  # the one whose training is shown
        self.table = files.table
        self.schema = files.schema
        self.scorer = files.scorer
        self.result: Result = ledger.result or conclude(ledger, files)
        self.recipe = self.result.recipe if choice == "ensemble" else choose_recipe(ledger, files, choice)
        self.rows = self.table.validated_rows

    @cached_property
    def leaders(self) -> list[Trial]:
        """Each model's best trial, best first; the chosen trial stands in for its model's."""
        found = {trial.model: trial for trial in self.ledger.ranked()[::-1]} | {self.trial.model: self.trial}
        return [trial for trial in self.ledger.ranked() if found[trial.model] is trial]

    @cached_property
    def predictions(self) -> Array:
        """In training units, or probabilities."""
        return stored_blend(self.ledger, self.files, self.recipe, "crossfit")

    def lead_over(self, other: Trial) -> Interval:
        """Of the first of the `leaders`."""
        recipes = (choose_recipe(self.ledger, self.files, trial.name) for trial in (self.leaders[0], other))
        judged = self.table.judged
        first, second = (r.decided(stored_blend(self.ledger, self.files, r, "crossfit"))[judged] for r in recipes)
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
            if not self.recipe.why_no_labels:
                columns.append(("predicted", labels.take(self.recipe.labels(self.predictions))))
            columns += [(f"p({label})", p) for label, p in zip(schema.labels, self.predictions.T, strict=True)]
        else:
            actual = self.scorer.to_original(self.rows.y)
            actual = actual if schema.transform == "none" else np.char.mod("%.12g", actual).astype(float)  # as written
            columns += [(schema.target, actual), ("predicted", self.scorer.to_original(self.predictions))]
        return pa.table([values for _, values in columns], [name for name, _ in columns])
