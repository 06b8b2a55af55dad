"""One sweep's documents, studies and trials in Optuna's database."""

import json
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import sqlalchemy as sa
from pydantic import BaseModel, ValidationError

from hpo.errors import InputError, hint
from hpo.storage import catalog, format_1, trial_rows
from hpo.storage.catalog import StoredSweep, StudyRow
from hpo.storage.database import Database
from hpo.storage.records import (
    FORMAT,
    MAX_RETRIES,
    Clock,
    Presence,
    Record,
    Result,
    Runs,
    State,
    Sweep,
    SweepIndex,
    Trial,
)
from hpo.storage.trial_rows import TrialRow
from hpo.tabular.metrics import as_loss, find_metric

M = TypeVar("M", bound=BaseModel)
_KEPT_FOR_ANOTHER_TRY = {"params", "worker", "owner", "started", "cost", "start"}


class NoSweepError(InputError):
    """The database has no sweep of this name."""


def sweep_names(database: Database) -> list[str]:
    """Return the names of the sweeps, oldest first."""
    if not database.has_schema:
        return []
    has_catalog = database.has_table(catalog.TABLE)
    with database.transaction() as connection:
        positions = format_1.positions(connection)
        if has_catalog:
            positions |= catalog.positions(connection)
    return sorted(positions, key=positions.__getitem__)


class SweepStorage:
    """A view of one sweep. `refresh` updates it, and a change is made inside `locked`, which refreshes first.

    A trial's id is stored with the trial, so it survives a rename of its study, and no other trial of the sweep ever
    gets it. Rows in Optuna's tables have neither property, and do not leave this class.
    """

    def __init__(self, database: Database, name: str) -> None:
        self.database = database
        self.name = name
        self.generation = 0  # goes up when `trials` and `changes` start afresh
        self._stored = StoredSweep()
        self._parsed: dict[str, tuple[str, Any]] = {}
        self._clock_offset = time.time() - time.monotonic()
        self._locked: sa.Connection | None = None
        self._revision = 0
        self._forget_trials()

    def _forget_trials(self) -> None:
        self.trials: dict[int, Trial] = {}
        self.changes: list[int] = []  # trial ids, in the order that their changes were seen
        self._by_state: dict[State, dict[int, Trial]] = {state: {} for state in trial_rows.STATES.values()}
        self._n_complete: Counter[str] = Counter()  # by study key
        self._rows: dict[int, int] = {}  # by trial id
        self._unsettled: dict[int, TrialRow] = {}  # the trials that may still change, as last read, by id
        self._newest_row: dict[int, int] = {}  # by study row; a study's trials are committed in the order of their rows

    @classmethod
    def open(cls, database: Database, name: str) -> "SweepStorage":
        """Return the sweep of this name, or raise `NoSweepError`."""
        storage = cls(database, name).refresh()
        if storage.exists:
            return storage
        if orphans := storage.orphaned_studies():
            raise NoSweepError(
                f"The sweep {name!r} lost its settings when its first study was deleted or renamed. "
                f"`hpo delete {name}` removes what is left: {', '.join(orphans.values())} and its files."
            )
        where = database.path or "this database"
        raise NoSweepError(f"There is no sweep {name!r} in {where}. {hint(name, sweep_names(database))}")

    # Reading from the database

    def refresh(self) -> "SweepStorage":
        """Read what has changed."""
        if not self.database.has_schema:
            return self
        # A sweep that is upgraded during the first read is found in neither format.
        for _ in range(2):
            has_catalog = self.database.has_table(catalog.TABLE)
            with self.database.transaction() as connection:
                self._read(connection, has_catalog=has_catalog, lock_rows=False)
            if self.exists:
                break
        return self

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the sweep's lock, and commit the changes made meanwhile as one transaction."""
        self.database.require_writable()
        catalog.create_table(self.database)
        with self.database.locked(f"sweep {self.name}") as connection:
            self._read(connection, has_catalog=True, lock_rows=not self.database.path)
            if self._stored.in_format_1:
                format_1.upgrade(connection, self.name, self._stored)
            self._locked = connection
            try:
                yield
            finally:
                self._locked = None
        self.refresh()

    def upgrade(self) -> None:
        """Store the sweep in the current format, if it is in an older one."""
        if self._stored.in_format_1:
            with self.locked():
                pass

    def _read(self, connection: sa.Connection, *, has_catalog: bool, lock_rows: bool) -> None:
        self._clock_offset = self.database.now(connection) - time.monotonic()
        stored = catalog.read(connection, self.name, lock_rows=lock_rows) if has_catalog else StoredSweep()
        if not stored.attributes:
            stored = format_1.read(connection, self.name)
        studies_kept = self._stored.studies.items() <= stored.studies.items()
        self._stored = stored
        revision = self._index.revision
        if not studies_kept or revision != self._revision:
            self._revision = revision
            self.generation += 1
            self._forget_trials()

        found = trial_rows.read_rows(connection, [trial.row for trial in self._unsettled.values()])
        for study in stored.studies.values():
            found += trial_rows.read_after(connection, study.row, self._newest_row.get(study.row, 0))
        models = {study.row: model for model, study in stored.studies.items()}
        unchanged = set(self._unsettled.values())
        for row in sorted(found):
            if row not in unchanged and row.study_row in models:
                self._note(row, models[row.study_row])

    def _note(self, row: TrialRow, model: str) -> None:
        self._newest_row[row.study_row] = max(row.row, self._newest_row.get(row.study_row, 0))
        study_key = self.studies[model].key
        fields = json.loads(row.text)
        if self._stored.in_format_1:
            fields |= {"trial_id": row.row, "study": study_key}
        if fields.get("study") != study_key or self._rows.setdefault(fields["trial_id"], row.row) != row.row:
            return  # someone copied it here through Optuna's API
        state = trial_rows.STATES[row.state]
        if state == "complete" and fields.get("score") is None:
            state = "failed"
            fields.setdefault("reason", "it was given a value by hand, and has no model")
        trial = Trial(**fields, id=fields["trial_id"], model=model, number=row.number, state=state)

        if before := self.trials.get(trial.id):
            del self._by_state[before.state][trial.id]
            self._n_complete[study_key] -= before.state == "complete"
        self.trials[trial.id] = trial
        self._by_state[trial.state][trial.id] = trial
        self._n_complete[study_key] += trial.state == "complete"
        self.changes.append(trial.id)
        if trial.finished and trial.run_id is not None:
            self._unsettled.pop(trial.id, None)
        else:
            self._unsettled[trial.id] = row

    def orphaned_studies(self) -> dict[int, str]:
        """Return the names, by row, of the studies left by a sweep of this name in format 1 that lost its first."""
        if not self.database.has_schema or self._stored.in_format_1:
            return {}
        with self.database.transaction() as connection:
            return format_1.find_studies(connection, self.name)

    # The sweep's documents

    def now(self) -> float:
        """Return the Unix time by the database's clock, which is the only one that all workers share."""
        return time.monotonic() + self._clock_offset

    def get(self, key: str, kind: type[M]) -> M | None:
        """Return one of the sweep's documents, or None if it has no such document."""
        text = self._stored.attributes.get(key)
        if text is None:
            return None
        if key not in self._parsed or self._parsed[key][0] != text:
            self._parsed[key] = (text, self._parse(text, kind))
        document: M = self._parsed[key][1]
        return document

    def _parse(self, text: str, kind: type[M]) -> M:
        if kind is Sweep and json.loads(text)["format"] > FORMAT:
            raise InputError(f"The sweep {self.name!r} was stored by a newer version of hpo. Upgrade to open it.")
        try:
            return kind.model_validate_json(text)
        except ValidationError as error:
            problem = error.errors()[0]
            message = f"The stored sweep {self.name!r} is not valid: {problem['loc']}: {problem['msg']}"
            raise InputError(message) from None

    @property
    def exists(self) -> bool:
        return "sweep" in self._stored.attributes

    @property
    def sweep(self) -> Sweep:
        sweep = self.get("sweep", Sweep)
        if sweep is None:
            raise NoSweepError(f"The sweep {self.name!r} is no longer in the database.")
        return sweep

    @property
    def _index(self) -> SweepIndex:
        return self.get("index", SweepIndex) or SweepIndex(position=self.now())

    @property
    def studies(self) -> dict[str, StudyRow]:
        """The studies that are in the database, by model."""
        return self._stored.studies

    @property
    def missing_studies(self) -> list[str]:
        """The original names of the studies that someone has deleted."""
        return [f"{self.name}/{model}" for model in self._index.studies if model not in self.studies]

    @property
    def clock(self) -> Clock:
        return self.get("clock", Clock) or Clock()

    @property
    def runs(self) -> Runs | None:
        return self.get("runs", Runs)

    @property
    def runs_are_current(self) -> bool:
        """Whether MLflow has the sweep's present settings, and a parent run for each of its studies."""
        runs = self.runs
        if runs is None or runs.spec != self.sweep.digest:
            return False
        return all(runs.study_keys.get(model) == study.key for model, study in self.studies.items())

    @property
    def result(self) -> Result | None:
        """The stored result, unless trials have completed since or one of its members is gone."""
        result = self._latest_result
        return result if result and self.has_members(result) else None

    @property
    def result_lost_members(self) -> bool:
        """Whether the sweep has no result only because some of its ensemble's trials are gone."""
        return self._latest_result is not None and self.result is None

    @property
    def _latest_result(self) -> Result | None:
        result = self.get("result", Result)
        if result is None:
            return None
        keys = [study.key for study in self.studies.values()]
        return result if all(result.counts.get(key, 0) == self._n_complete[key] for key in keys) else None

    def has_members(self, result: Result) -> bool:
        """Return whether every trial in an ensemble is still there, with its checkpoint."""
        complete = self._by_state["complete"]
        return all(member in complete and not complete[member].dropped for member in result.ensemble.members)

    @property
    def workers(self) -> dict[str, Presence]:
        """The workers heard from within the grace period, by name."""
        since = self.now() - self.database.settings.grace
        keys = [key for key in self._stored.attributes if key.startswith("worker.")]
        presences = {key.removeprefix("worker."): self.get(key, Presence) for key in keys}
        return {name: presence for name, presence in presences.items() if presence and presence.seen > since}

    # The sweep's trials

    def having(self, *states: State) -> list[Trial]:
        return [trial for state in states for trial in self._by_state[state].values()]

    def count(self, *states: State) -> int:
        return sum(len(self._by_state[state]) for state in states)

    def ranked(self, model: str | None = None) -> list[Trial]:
        """Return the complete trials, best first."""
        metric = self.sweep.metric
        trials = [trial for trial in self.having("complete") if model in (None, trial.model)]
        return sorted(trials, key=lambda trial: (as_loss(metric, trial.score or 0.0), trial.id))

    def unpublished(self) -> list[Trial]:
        """Return the finished trials that MLflow does not have yet."""
        trials = (self.trials[trial_id] for trial_id in self._unsettled)
        return [trial for trial in trials if trial.finished]

    # Changes, which are made inside `locked`

    @property
    def _connection(self) -> sa.Connection:
        assert self._locked is not None, "changes are made inside Ledger.locked"
        return self._locked

    def put(self, key: str, value: BaseModel | None) -> None:
        """Store one of the sweep's documents, or remove it if `value` is None."""
        if key != "sweep" and not self.exists:
            raise NoSweepError(f"The sweep {self.name!r} is no longer in the database.")
        text = None if value is None else value.model_dump_json()
        catalog.put(self._connection, self.name, key, text)
        if text is None:
            self._stored.attributes.pop(key, None)
        else:
            self._stored.attributes[key] = text

    def create_studies(self) -> None:
        """Give each of the sweep's models a study, and forget the studies that were deleted."""
        sweep = self.sweep
        keys = {model: study.key for model, study in self.studies.items()}
        for model, given in sweep.spec.models.items():
            study = self.studies.get(model) or self._create_study(model)
            keys[model] = study.key
            catalog.mark_study(self._connection, study)
            catalog.set_study_attributes(
                self._connection,
                study,
                user={"space": given.space or "built-in"},
                system={"study:metric_names": [sweep.metric]},
            )
        self.put("index", self._index.model_copy(update={"studies": keys}))

    def _create_study(self, model: str) -> StudyRow:
        study_name = f"{self.name}/{model}"
        if catalog.study_exists(self._connection, study_name):
            raise InputError(
                f"Optuna already has a study {study_name!r} that is not this sweep's study of {model}. "
                "Rename or delete it in the dashboard, or choose another --name."
            )
        key = f"{self.sweep.key}/{model}-{uuid.uuid4().hex[:8]}"
        return catalog.create_study(self._connection, study_name, key, maximise=find_metric(self.sweep.metric).maximise)

    def add_trial(self, model: str, record: Record, searched: Mapping[str, tuple[float, str]]) -> int:
        """Start a trial and return its id. `searched` holds Optuna's form of each searched parameter."""
        trial_id, row = self._insert(model, "running", record)
        trial_rows.set_params(self._connection, row, searched)
        trial_rows.beat(self._connection, [row])
        return trial_id

    def _insert(self, model: str, state: State, record: Record) -> tuple[int, int]:
        """Add a trial, and return its id and its row. The two are equal unless SQLite has reused the row."""
        study = self.studies[model]
        row = trial_rows.insert(self._connection, study.row, state)
        trial_id = max(row, self._index.last_trial + 1)
        self.put("index", self._index.model_copy(update={"last_trial": trial_id}))
        trial_rows.set_attributes(self._connection, row, system=_record_attribute(record, trial_id, study.key))
        return trial_id, row

    def write(self, trial_id: int, record: Record, shown: Mapping[str, object] = {}) -> None:
        """Replace a trial's record. `shown` become user attributes, which the dashboard lists."""
        system = _record_attribute(record, trial_id, self.trials[trial_id].study)
        user = {key: value for key, value in shown.items() if value}
        trial_rows.set_attributes(self._connection, self._rows[trial_id], system=system, user=user)

    def reset(self, trial: Trial, state: State, **claim: Any) -> None:
        """Put a trial back to before its training: `waiting` for any worker, or `running` under a new claim."""
        row = self._rows[trial.id]
        trial_rows.reset(self._connection, row, state)
        self.write(trial.id, _untrained(trial).model_copy(update=claim))
        if claim:
            trial_rows.beat(self._connection, [row])

    def finish(self, trial_id: int, state: State, record: Record) -> bool:
        """End a running trial. Return False if it was not running."""
        if not trial_rows.finish(self._connection, self._rows[trial_id], state, record):
            return False
        self.write(trial_id, record, {"reason": record.reason})
        return True

    def retry(self, trial: Trial) -> None:
        """Queue a failed trial's parameters as a new trial, unless they have had all their tries.

        Optuna's own retry would copy the record, and with it the id.
        """
        failed_row = self._rows[trial.id]
        history = [*trial_rows.retry_history(self._connection, failed_row), trial.number]
        if len(history) > MAX_RETRIES:
            return
        _, row = self._insert(trial.model, "waiting", _untrained(trial))
        trial_rows.copy_params(self._connection, failed_row, row)
        trial_rows.set_attributes(self._connection, row, system={"failed_trial": history[0], "retry_history": history})

    def fail_and_retry(self, trial: Trial) -> None:
        """Fail a trial whose worker or whose files are gone, and queue it again."""
        self.reset(trial, "running")
        self.finish(trial.id, "failed", _untrained(trial))
        self.retry(trial)

    def stale(self, trials: Iterable[Trial]) -> list[Trial]:
        """Return the trials that have had no heartbeat for the grace period."""
        beating = trial_rows.beating(self._connection, self.database.settings.grace)
        return [trial for trial in trials if self._rows[trial.id] not in beating]

    def adopt(self, trial: Trial, owner: str) -> None:
        """Make another home responsible for publishing a trial."""
        self.write(trial.id, trial.model_copy(update={"owner": owner}))
        trial_rows.beat(self._connection, [self._rows[trial.id]])

    def drop(self, trials: Iterable[Trial]) -> None:
        """Record that these trials no longer have checkpoints, and make every reader look at them again."""
        for trial in trials:
            self.write(trial.id, trial.model_copy(update={"dropped": True}))
        self.put("index", self._index.model_copy(update={"revision": self._index.revision + 1}))

    def reopen(self) -> None:
        """Discard the result, so that a worker builds another."""
        self.put("result", None)
        self.put("clock", self.clock.model_copy(update={"concluded": False}))

    # Changes that take no lock

    def beat(self, trial_ids: Sequence[int], worker: str, *, slots: int, device: str) -> None:
        """Record that a worker and its trials are alive. This is safe to call from another thread."""
        rows = self._rows
        with self.database.transaction() as connection:
            presence = Presence(seen=self.database.now(connection), slots=slots, device=device)
            catalog.put_if_exists(connection, self.name, f"worker.{worker}", presence.model_dump_json())
            trial_rows.beat(connection, [rows[trial_id] for trial_id in trial_ids if trial_id in rows])

    def sign_off(self, worker: str) -> None:
        """Record that a worker has left the sweep."""
        with self.database.transaction() as connection:
            catalog.put(connection, self.name, f"worker.{worker}", None)

    def delete(self) -> None:
        """Remove the sweep from the database. Its documents go last, so an interrupted deletion can be run again."""
        self.upgrade()
        rows = [*(study.row for study in self.studies.values()), *self.orphaned_studies()]
        with self.database.translated():
            for row in rows:
                self.database.optuna.delete_study(row)
        with self.locked():
            catalog.remove(self._connection, self.name)


def _untrained(trial: Trial) -> Record:
    return Record(**trial.model_dump(include=_KEPT_FOR_ANOTHER_TRY))


def _record_attribute(record: Record, trial_id: int, study_key: str) -> dict[str, object]:
    fields = json.loads(record.model_dump_json(include=set(Record.model_fields), exclude_defaults=True))
    return {trial_rows.RECORD: fields | {"trial_id": trial_id, "study": study_key}}
