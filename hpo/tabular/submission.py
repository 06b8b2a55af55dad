"""A sweep on a table as the service's `Submission`: what is stored, and when a stored sweep may be resumed."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from hpo.errors import InputError
from hpo.runtime.submit import submit
from hpo.storage.database import Database
from hpo.storage.sweep_storage import SweepStorage
from hpo.tabular.data.prepare import Prepared, prepare
from hpo.tabular.metrics import Scorer
from hpo.tabular.spec.types import TableSpec
from hpo.tabular.stored import SCHEMA, StoredTable, TableFacts, TableSweep, data_hash, goal_of

_MAX_SHARE_OF_COPIES = 0.02  # of the rows; real tables often have a few copies, which barely move a score
_MAX_BASELINE_ROWS = 100_000


def submit_table(
    database: Database, prepared: Prepared, started: float | None, worker: str | None = None
) -> SweepStorage:
    """Register or resume a sweep on a table. The last two arguments are those of `hpo.runtime.submit.submit`."""
    storage = SweepStorage(database, prepared.spec.name).refresh()
    if storage.exists:
        prepared = _as_stored(prepared, StoredTable(storage))
    return submit(database, TableSubmission(prepared), started, worker)


class TableSubmission:
    """A prepared table. `hpo.runtime.objective.Submission` says what each method must do."""

    def __init__(self, prepared: Prepared) -> None:
        self.spec = prepared.spec
        self.goals = [goal_of(prepared.spec)]
        self._prepared = prepared
        self._facts = TableFacts(
            data_hash=data_hash(prepared.table, prepared.schema),
            n_rows=len(prepared.table.y),
            n_folds=len(prepared.table.folds),
            baseline=_baseline(prepared),
        )

    def facts(self) -> dict[str, Any]:
        """Return the table's hash and size, and the score of a constant."""
        return self._facts.model_dump()

    def save_inputs(self, folder: Path) -> None:
        """Write the table's arrays and its schema."""
        self._prepared.table.save(folder)
        (folder / SCHEMA).write_text(self._prepared.schema.model_dump_json(), "utf-8")

    def check_resumes(self, stored: SweepStorage) -> None:
        """Raise unless the rows, the folds and the metric are the same, since only then are trials comparable."""
        before = stored.sweep_as(TableSweep)
        changes = self._incomparable_settings(before)
        if not changes and before.data_hash != self._facts.data_hash:
            what = "other values, columns or folds"
            if before.n_rows != self._facts.n_rows:
                what = f"{before.n_rows:,} rows then, {self._facts.n_rows:,} now"
            changes = [f"the data differs from {before.spec.data.path} as it was ({what})"]
        if changes:
            raise InputError(
                f"Cannot resume {self.spec.name!r}: {'; '.join(changes)}. Start a new sweep with another --name."
            )

    def _incomparable_settings(self, before: TableSweep) -> list[str]:
        old = _scoring_settings(before.spec, before.n_folds)
        new = _scoring_settings(self.spec, self._facts.n_folds)
        for model in before.spec.models:
            if model in self.spec.models:
                old[f"the model {model}"] = before.spec.family_key(model)
                new[f"the model {model}"] = self.spec.family_key(model)
        changes = [f"{name} was {old[name]} and is now {new[name]}" for name in old if old[name] != new[name]]

        was = before.spec.selection
        now = self.spec.selection
        if was and now and (was.keep != now.keep or was.among != now.among):
            changes.append("selection.keep or selection.among differs")
        return changes

    def changed_settings(self, stored: SweepStorage) -> list[str]:
        """Return the sections that differ. The data is compared by its hash, in `check_resumes`."""
        before = stored.sweep_as(TableSweep).spec
        changed = [name for name in ("models", "selection") if getattr(before, name) != getattr(self.spec, name)]
        if before.data.target_transform != self.spec.data.target_transform:
            changed.append("data.target_transform")
        return changed


def _scoring_settings(spec: TableSpec, n_folds: int) -> dict[str, object]:
    """Return the settings on which a trial's score depends, under the names that errors use."""
    return {
        "validation": spec.validation.model_dump(include={"repeats", "fraction", "column"}, exclude_none=True),
        "weight": spec.data.weight,
        "class_weight": spec.data.class_weight,
        "target": spec.data.target,
        "task": spec.task,
        "metric": spec.metric,
        "target_transform": spec.data.target_transform.replace("search", "none"),  # each trial records its own
        "holdout": spec.validation.holdout,
        "seed (which deals the folds)": spec.seed,
        "folds": n_folds,
    }


def _baseline(prepared: Prepared) -> float | None:
    """Return the score of the best constant prediction, or None if it is undefined."""
    step = math.ceil(len(prepared.table.y) / _MAX_BASELINE_ROWS)
    rows = prepared.table.rows[::step]
    scorer = Scorer(str(prepared.spec.metric), prepared.schema.transform)
    n_classes = len(prepared.schema.labels)
    if n_classes:
        counts = np.bincount(rows.y, rows.weights, n_classes)
        constant = counts / counts.sum()
    elif scorer.name == "mae":
        constant = np.median(rows.y)
    else:
        constant = np.average(rows.y, weights=rows.weights)
    try:
        score = scorer.score(rows.y, np.repeat([constant], len(rows.y), 0), rows.weights)
    except Exception as error:  # only a user's own function raises
        raise InputError(f"The metric {scorer.name} fails on this target: {type(error).__name__}: {error}") from None
    return score if math.isfinite(score) else None


def _as_stored(prepared: Prepared, stored: StoredTable) -> Prepared:
    """Return the table as format 1 prepared it, if that is how the stored sweep has this same data."""
    sweep = stored.sweep
    if data_hash(prepared.table, prepared.schema) == sweep.data_hash:
        return prepared
    roles = {"drop", "categorical", "features", "id"}
    if sweep.spec.data.model_dump(include=roles) != prepared.spec.data.model_dump(include=roles):
        return prepared
    schema = stored.schema
    if not schema.in_format_1 or set(schema.header) != set(prepared.schema.header):
        return prepared
    try:
        as_stored = prepare(prepared.spec, format_1=schema)
    except InputError:
        return prepared
    if data_hash(as_stored.table, as_stored.schema) != sweep.data_hash:
        return prepared
    copies = prepared.copies
    if not copies.expected and copies.count > _MAX_SHARE_OF_COPIES * sweep.n_rows:
        raise InputError(
            f"Cannot resume {sweep.spec.name!r}: {copies.count:,} rows are copies of others, and its folds put copies "
            "on both sides, which flatters its scores. Start a new sweep with another --name."
        )
    return as_stored
