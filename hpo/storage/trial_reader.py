"""Keep a `TrialIndex` up to date with Optuna's tables, reading only what may have changed."""

import json

import sqlalchemy as sa
from pydantic import TypeAdapter

from hpo.storage import trial_rows
from hpo.storage.catalog import StoredSweep
from hpo.storage.trial_index import TrialIndex
from hpo.storage.trial_rows import TrialRow
from hpo.storage.trials import Trial

_TRIAL = TypeAdapter(Trial)


class TrialReader:
    """Reads one sweep's trials. It cannot follow a deleted study or a change to a published trial.

    A trial's id is stored with the trial, so it survives a rename of its study, and no other trial of the sweep ever
    gets it. Rows in Optuna's tables have neither property, so they do not leave this package.
    """

    def __init__(self) -> None:
        self.trials = TrialIndex()
        self.rows: dict[int, int] = {}  # by trial id
        self._unsettled: dict[int, TrialRow] = {}  # the trials that may still change, as last read, by id
        self._newest_row: dict[int, int] = {}  # by study row; a study's trials are committed in the order of their rows

    def read(self, connection: sa.Connection, sweep: StoredSweep) -> None:
        """Take in the trials that are new or have changed."""
        found = trial_rows.read_rows(connection, [trial.row for trial in self._unsettled.values()])
        for study in sweep.studies.values():
            found += trial_rows.read_after(connection, study.row, self._newest_row.get(study.row, 0))
        models = {study.row: model for model, study in sweep.studies.items()}
        unchanged = set(self._unsettled.values())
        for row in sorted(found):
            if row not in unchanged and row.study_row in models:
                self._take_in(row, sweep, models[row.study_row])

    def _take_in(self, row: TrialRow, sweep: StoredSweep, model: str) -> None:
        self._newest_row[row.study_row] = max(row.row, self._newest_row.get(row.study_row, 0))
        study_key = sweep.studies[model].key
        fields = json.loads(row.text)
        if sweep.in_format_1:
            fields |= {"trial_id": row.row, "study": study_key}

        # Optuna's API can copy a trial, and its record with it, into another study or into its own.
        if fields.get("study") != study_key:
            return
        trial_id = fields["trial_id"]
        first_row = self.rows.setdefault(trial_id, row.row)
        if first_row != row.row:
            return

        state = trial_rows.STATES[row.state]
        if state == "complete" and fields.get("score") is None:
            state = "failed"
            fields.setdefault("reason", "it was given a value by hand, and has no model")
        trial = _TRIAL.validate_python(fields | {"id": trial_id, "model": model, "number": row.number, "state": state})
        self.trials.put(trial)
        if trial.finished and trial.run_id is not None:
            self._unsettled.pop(trial.id, None)
        else:
            self._unsettled[trial.id] = row
