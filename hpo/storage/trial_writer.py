"""Add and change a sweep's trials."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace

from pydantic import TypeAdapter

from hpo.storage import trial_rows
from hpo.storage.sweep_storage import SweepStorage
from hpo.storage.trial_rows import SearchedParams
from hpo.storage.trials import MAX_RETRIES, Claim, Configuration, Record, State, Trial, fields_of

_RECORD = TypeAdapter(Record)


class TrialWriter:
    """Changes one sweep's trials. Its methods are called inside `SweepStorage.locked`."""

    def __init__(self, storage: SweepStorage) -> None:
        self._storage = storage

    def start(self, model: str, configuration: Configuration, claim: Claim, searched: SearchedParams) -> int:
        """Add a running trial to a model's study, and return its id."""
        connection = self._storage.connection
        trial_id, row = self._insert(model, "running", _not_yet_run(configuration, claim))
        trial_rows.set_params(connection, row, searched)
        trial_rows.beat(connection, [row])
        return trial_id

    def restart(self, trial: Trial, claim: Claim) -> None:
        """Make a trial run from its beginning, under a new claim."""
        row = self._storage.row_of(trial)
        trial_rows.reset(self._storage.connection, row, "running")
        self._write(trial, _not_yet_run(trial, claim))
        trial_rows.beat(self._storage.connection, [row])

    def hand_back(self, trial: Trial) -> None:
        """Make a running trial wait for any worker."""
        trial_rows.reset(self._storage.connection, self._storage.row_of(trial), "waiting")
        self._write(trial, _not_yet_run(trial, trial))

    def finish(self, trial: Trial, state: State, record: Record) -> None:
        """End a trial, unless it is no longer running."""
        if trial_rows.finish(self._storage.connection, self._storage.row_of(trial), state, record):
            self._write(trial, record, {"reason": record.reason})

    def retry(self, trial: Trial) -> None:
        """Queue a failed trial's parameters as a new trial, unless they have had all their tries.

        Optuna's own retry would copy the record, and with it the id.
        """
        connection = self._storage.connection
        failed_row = self._storage.row_of(trial)
        history = [*trial_rows.retry_history(connection, failed_row), trial.number]
        if len(history) > MAX_RETRIES:
            return
        _, row = self._insert(trial.model, "waiting", _not_yet_run(trial, trial))
        trial_rows.copy_params(connection, failed_row, row)
        trial_rows.set_attributes(connection, row, system={"failed_trial": history[0], "retry_history": history})

    def fail_and_retry(self, trial: Trial) -> None:
        """Fail a trial whose worker or whose files are gone, and queue it again."""
        trial_rows.reset(self._storage.connection, self._storage.row_of(trial), "running")
        self.finish(trial, "failed", _not_yet_run(trial, trial))
        self.retry(trial)

    def adopt(self, trial: Trial, owner: str) -> None:
        """Make another home responsible for publishing a trial."""
        self._write(trial, replace(trial, owner=owner))
        trial_rows.beat(self._storage.connection, [self._storage.row_of(trial)])

    def link(self, trial: Trial, run_id: str, url: str) -> None:
        """Record that MLflow has a trial's whole run, at this address."""
        self._write(trial, replace(trial, run_id=run_id), {"mlflow_run": url, "reason": trial.why})

    def drop(self, trials: Iterable[Trial]) -> None:
        """Record that these trials no longer have checkpoints, and make every reader look at them again."""
        for trial in trials:
            self._write(trial, replace(trial, dropped=True))
        index = self._storage.index
        self._storage.put("index", index.model_copy(update={"revision": index.revision + 1}))

    def _insert(self, model: str, state: State, record: Record) -> tuple[int, int]:
        """Add a trial, and return its id and its row. The two are equal unless SQLite has reused the row."""
        storage = self._storage
        study = storage.studies[model]
        row = trial_rows.insert(storage.connection, study.row, state)
        trial_id = max(row, storage.index.last_trial + 1)
        storage.put("index", storage.index.model_copy(update={"last_trial": trial_id}))
        trial_rows.set_attributes(storage.connection, row, system=_as_attribute(record, trial_id, study.key))
        return trial_id, row

    def _write(self, trial: Trial, record: Record, shown: Mapping[str, str] = {}) -> None:
        """Replace a trial's record. Those of `shown` that are not empty are listed in the dashboard."""
        system = _as_attribute(record, trial.id, trial.study)
        user = {key: value for key, value in shown.items() if value}
        trial_rows.set_attributes(self._storage.connection, self._storage.row_of(trial), system=system, user=user)


def _not_yet_run(configuration: Configuration, claim: Claim) -> Record:
    return Record(**fields_of(Configuration, configuration), **fields_of(Claim, claim))


def _as_attribute(record: Record, trial_id: int, study_key: str) -> dict[str, object]:
    plain_record = Record(**fields_of(Record, record))  # a `Trial` has further fields, which Optuna keeps
    fields = json.loads(_RECORD.dump_json(plain_record, exclude_defaults=True))
    return {trial_rows.RECORD: fields | {"trial_id": trial_id, "study": study_key}}
