"""One sweep's studies and trials in Optuna's database.

Optuna makes the schema and the studies, and fails and retries stale trials. A trial's own rows are read and
written here in plain SQL, one transaction for each change: Optuna's API takes one for each parameter, which
costs more than a small trial, and cannot make counting and claiming atomic.
"""

import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from typing import Any, TypeVar

import sqlalchemy as sa
from pydantic import BaseModel, ValidationError

from hpo.errors import InputError, hint
from hpo.metrics import as_loss, find_metric
from hpo.stores.database import Database
from hpo.stores.records import FORMAT, Clock, Presence, Record, Result, Runs, State, Sweep, Trial

M = TypeVar("M", bound=BaseModel)
_STATES: dict[str, State] = {
    "COMPLETE": "complete", "PRUNED": "pruned", "FAIL": "failed", "RUNNING": "running", "WAITING": "waiting"
}  # fmt: skip
_OPTUNA_STATES = {ours: theirs for theirs, ours in _STATES.items()}
_sql = cache(sa.text)
_TRIALS = """SELECT t.trial_id, t.study_id, t.number, t.state, a.value_json FROM trials t
    JOIN trial_system_attributes a ON a.trial_id = t.trial_id AND a.key = 'hpo' WHERE """
_NEW_TRIALS = _sql(_TRIALS + "t.study_id = :study AND t.trial_id > :after AND a.trial_id > :after")
_THESE_TRIALS = _sql(_TRIALS + "t.trial_id IN :ids").bindparams(sa.bindparam("ids", expanding=True))


def _upsert(table: str, owner: str) -> sa.TextClause:
    return _sql(
        f"INSERT INTO {table} ({owner}, key, value_json) VALUES (:id, :key, :value) "
        f"ON CONFLICT ({owner}, key) DO UPDATE SET value_json = excluded.value_json"
    )


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S.%f")


def sweep_names(database: Database) -> list[str]:
    if "study_system_attributes" not in database.tables():
        return []
    with database.transaction() as connection:
        query = """SELECT s.study_name FROM studies s JOIN study_system_attributes a
            ON a.study_id = s.study_id AND a.key = 'hpo.sweep' ORDER BY s.study_id"""
        return list(dict.fromkeys(name.split("/")[0] for name in connection.scalars(_sql(query))))


class Ledger:
    """`refresh` updates the view; a change is made inside `locked`, which refreshes first."""

    def __init__(self, database: Database, name: str) -> None:
        self.database, self.name = database, name
        self.studies: dict[str, int] = {}
        self.trials: dict[int, Trial] = {}
        self.changes: list[int] = []  # trial ids, in the order that their changes were seen
        self._by_state: dict[State, dict[int, Trial]] = {state: {} for state in _OPTUNA_STATES}
        self._unsettled: dict[int, tuple[str, str]] = {}  # the trials that may still change, as last read
        self._newest: dict[int, int] = {}  # by study; Optuna commits a study's trials in the order of their ids
        self._attributes: dict[str, str] = {}
        self._parsed: dict[str, tuple[str, Any]] = {}
        self._locked: sa.Connection | None = None

    @classmethod
    def open(cls, database: Database, name: str) -> "Ledger":
        if name not in (names := sweep_names(database)):
            where = database.path or "this database"
            raise InputError(f"There is no sweep {name!r} in {where}. {hint(name, names)}")
        return cls(database, name).refresh()

    def refresh(self) -> "Ledger":
        with self.database.transaction() as connection:
            self._find_studies(connection, "")
            self._read(connection)
        return self

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self.database.transaction() as connection:
            if self.database.path:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            # Optuna takes the same row locks to number a new trial.
            self._find_studies(connection, "" if self.database.path else "FOR NO KEY UPDATE")
            self._read(connection)
            self._locked = connection
            try:
                yield
            finally:
                self._locked = None
        self.refresh()

    def _find_studies(self, connection: sa.Connection, lock: str) -> None:
        query = f"""SELECT study_name, study_id FROM studies WHERE substr(study_name, 1, :n) = :prefix
            ORDER BY study_id {lock}"""
        rows = connection.execute(_sql(query), {"n": len(self.name) + 1, "prefix": f"{self.name}/"})
        self.studies = {name.split("/", 1)[1]: study for name, study in rows}

    def _read(self, connection: sa.Connection) -> None:
        query = "SELECT key, value_json FROM study_system_attributes WHERE study_id = :id"
        self._attributes = {row.key: row.value_json for row in connection.execute(_sql(query), {"id": self._anchor})}
        models, unsettled = {study: model for model, study in self.studies.items()}, list(self._unsettled)
        rows: list[Any] = []
        for first in range(0, len(unsettled), 10_000):
            rows += connection.execute(_THESE_TRIALS, {"ids": unsettled[first : first + 10_000]})
        for study in models:
            rows += connection.execute(_NEW_TRIALS, {"study": study, "after": self._newest.get(study, 0)})
        for trial_id, study, number, state, text in sorted(map(tuple, rows)):
            if self._unsettled.get(trial_id) != (state, text) and study in models:
                known = {"id": trial_id, "model": models[study], "number": number, "state": _STATES[state]}
                self._note(trial := Trial(**json.loads(text), **known))
                self._newest[study] = max(trial_id, self._newest.get(study, 0))
                self._unsettled[trial_id] = state, text
                if trial.finished and trial.run_id is not None:
                    del self._unsettled[trial_id]

    def _note(self, trial: Trial) -> None:
        if before := self.trials.get(trial.id):
            del self._by_state[before.state][trial.id]
        self.trials[trial.id] = self._by_state[trial.state][trial.id] = trial
        self.changes.append(trial.id)

    @property
    def _anchor(self) -> int:
        """What concerns the whole sweep is kept on its oldest study."""
        return min(self.studies.values(), default=0)

    def _execute(self, statement: sa.TextClause | str, values: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> Any:
        assert self._locked is not None, "changes are made inside Ledger.locked"
        if values:
            return self._locked.execute(_sql(statement) if isinstance(statement, str) else statement, values)
        return None

    def get(self, key: str, kind: type[M]) -> M | None:
        if (text := self._attributes.get(f"hpo.{key}")) is None:
            return None
        if self._parsed.get(key, ("",))[0] != text:
            if kind is Sweep and json.loads(text)["format"] > FORMAT:
                raise InputError(f"The sweep {self.name!r} was stored by a newer version of hpo. Upgrade to open it.")
            try:
                self._parsed[key] = text, kind.model_validate_json(text)
            except ValidationError as error:
                problem = error.errors()[0]
                raise InputError(
                    f"The stored sweep {self.name!r} is not valid: {problem['loc']}: {problem['msg']}"
                ) from None
        return self._parsed[key][1]  # type: ignore[no-any-return]

    def put(self, key: str, value: BaseModel | None) -> None:
        row = {"id": self._anchor, "key": f"hpo.{key}"}
        if value is None:
            self._execute("DELETE FROM study_system_attributes WHERE study_id = :id AND key = :key", row)
        else:
            self._execute(_upsert("study_system_attributes", "study_id"), row | {"value": value.model_dump_json()})

    @property
    def sweep(self) -> Sweep:
        if (sweep := self.get("sweep", Sweep)) is None:
            raise InputError(f"The sweep {self.name!r} is no longer in the database.")
        return sweep

    @property
    def clock(self) -> Clock:
        return self.get("clock", Clock) or Clock()

    @property
    def runs(self) -> Runs | None:
        return self.get("runs", Runs)

    @property
    def result(self) -> Result | None:
        """The stored result, unless trials have completed since."""
        result = self.get("result", Result)
        return result if result and result.n_complete == self.count("complete") else None

    @property
    def workers(self) -> dict[str, Presence]:
        """Those heard from within the grace period."""
        names = [key.removeprefix("hpo.worker.") for key in self._attributes if key.startswith("hpo.worker.")]
        since = time.time() - self.database.settings.grace
        return {name: found for name in names if (found := self.get(f"worker.{name}", Presence)) and found.seen > since}

    def having(self, *states: State) -> list[Trial]:
        return [trial for state in states for trial in self._by_state[state].values()]

    def count(self, *states: State) -> int:
        return sum(len(self._by_state[state]) for state in states)

    def ranked(self, model: str | None = None) -> list[Trial]:
        """Complete trials, best first."""
        metric, trials = self.sweep.metric, [t for t in self.having("complete") if model in (None, t.model)]
        return sorted(trials, key=lambda trial: (as_loss(metric, trial.score or 0.0), trial.id))

    def unpublished(self, owner: str | None = None) -> list[Trial]:
        trials = (self.trials[trial_id] for trial_id in self._unsettled)
        return [t for t in trials if t.finished and t.run_id is None and owner in (None, t.owner)]

    def create_studies(self, sweep: Sweep) -> None:
        import optuna

        directions = optuna.study.StudyDirection
        direction = directions.MAXIMIZE if find_metric(sweep.metric).maximise else directions.MINIMIZE
        with self.database.translated():
            for model in sweep.spec.models:
                name, storage = f"{self.name}/{model}", self.database.optuna
                study = optuna.create_study(storage=storage, study_name=name, direction=direction, load_if_exists=True)
                study.set_metric_names([sweep.metric])
                study.set_user_attr("space", sweep.spec.models[model].space or "built-in")

    def delete_studies(self) -> None:
        """The oldest last: while it is there, so is the sweep, and deleting can be tried again."""
        with self.database.translated():
            for study in sorted(self.studies.values(), reverse=True):
                self.database.optuna.delete_study(study)

    def add_trial(self, model: str, record: Record, searched: Mapping[str, tuple[float, str]]) -> int:
        """Start a trial. `searched` holds Optuna's internal value and distribution for each searched parameter."""
        query = """INSERT INTO trials (number, study_id, state, datetime_start)
            VALUES ((SELECT count(*) FROM trials WHERE study_id = :study), :study, 'RUNNING', :now)
            RETURNING trial_id"""
        trial_id: int = self._execute(query, {"study": self.studies[model], "now": _now()}).scalar_one()
        self._execute(
            """INSERT INTO trial_params (trial_id, param_name, param_value, distribution_json)
            VALUES (:id, :name, :value, :json)""",
            [{"id": trial_id, "name": name, "value": value, "json": text} for name, (value, text) in searched.items()],
        )
        self.write(trial_id, record)
        self._execute(*_beat([trial_id]))
        return trial_id

    def write(self, trial_id: int, record: Record, shown: Mapping[str, object] = {}) -> None:
        """`shown` become user attributes, which the dashboard lists."""
        text = record.model_dump_json(include=set(Record.model_fields), exclude_defaults=True)
        self._execute(_upsert("trial_system_attributes", "trial_id"), {"id": trial_id, "key": "hpo", "value": text})
        rows = [{"id": trial_id, "key": key, "value": json.dumps(value)} for key, value in shown.items() if value]
        self._execute(_upsert("trial_user_attributes", "trial_id"), rows)

    def reset(self, trial: Trial, state: State, **claim: Any) -> None:
        """Put a trial back to before its training: `waiting` for any worker, or `running` under a new claim."""
        kept = trial.model_dump(include={"params", "worker", "owner", "started", "cost", "start"})
        row = {"id": trial.id, "state": _OPTUNA_STATES[state], "now": _now() if state == "running" else None}
        self._execute(
            "UPDATE trials SET state = :state, datetime_start = :now, datetime_complete = NULL WHERE trial_id = :id",
            row,
        )
        for table in ("trial_values", "trial_intermediate_values", "trial_user_attributes"):
            self._execute(f"DELETE FROM {table} WHERE trial_id = :id", {"id": trial.id})
        self.write(trial.id, Record(**kept | claim))
        if claim:
            self._execute(*_beat([trial.id]))

    def finish(self, trial_id: int, state: State, record: Record) -> bool:
        """False if the trial was failed meanwhile as stale."""
        query = "UPDATE trials SET state = :state, datetime_complete = :now WHERE trial_id = :id AND state = 'RUNNING'"
        if not self._execute(query, {"id": trial_id, "state": _OPTUNA_STATES[state], "now": _now()}).rowcount:
            return False
        if state == "complete":
            query = (
                "INSERT INTO trial_values (trial_id, objective, value, value_type) VALUES (:id, 0, :value, 'FINITE')"
            )
            self._execute(query, {"id": trial_id, "value": record.score})
        self._execute(
            """INSERT INTO trial_intermediate_values (trial_id, step, intermediate_value, intermediate_value_type)
            VALUES (:id, :step, :value, 'FINITE')""",
            [
                {"id": trial_id, "step": i, "value": v}
                for i, v in enumerate(record.stages)
                if v is not None and math.isfinite(v)
            ],
        )
        self.write(trial_id, record, {"reason": record.reason})
        return True

    def stale(self, trial_ids: Sequence[int]) -> set[int]:
        """Those with no heartbeat for the grace period, by the database's own clock."""
        grace = self.database.settings.grace
        since = f"datetime('now', '-{grace} seconds')" if self.database.path else f"now() - interval '{grace} seconds'"
        query = _sql(f"SELECT trial_id FROM trial_heartbeats WHERE trial_id IN :ids AND heartbeat < {since}")
        return set(self._execute(query.bindparams(sa.bindparam("ids", expanding=True)), {"ids": trial_ids}).scalars())

    def adopt(self, trial: Trial, owner: str) -> None:
        self.write(trial.id, trial.model_copy(update={"owner": owner}))
        self._execute(*_beat([trial.id]))

    def fail_stale(self, model: str) -> None:
        """Have Optuna fail the study's stale running trials, and queue them again."""
        import optuna

        with self.database.translated():
            optuna.storages.fail_stale_trials(self._study(model))

    def retry(self, trial: Trial) -> None:
        """Queue a failed trial again, counting the try as Optuna does for a stale one."""
        with self.database.translated():
            storage = self.database.optuna
            if callback := storage.get_heartbeat_stale_trial_callback():
                callback(self._study(trial.model), storage.get_trial(trial.id))

    def _study(self, model: str) -> Any:
        import optuna

        return optuna.load_study(study_name=f"{self.name}/{model}", storage=self.database.optuna)

    def beat(self, trial_ids: Sequence[int], worker: str, presence: Presence) -> None:
        """Safe to call from another thread."""
        row = {"id": self._anchor, "key": f"hpo.worker.{worker}", "value": presence.model_dump_json()}
        with self.database.transaction() as connection:
            connection.execute(_upsert("study_system_attributes", "study_id"), row)
            if trial_ids:
                connection.execute(*_beat(sorted(trial_ids)))


def _beat(trial_ids: Sequence[int]) -> tuple[sa.TextClause, list[dict[str, int]]]:
    query = """INSERT INTO trial_heartbeats (trial_id, heartbeat) VALUES (:id, CURRENT_TIMESTAMP)
        ON CONFLICT (trial_id) DO UPDATE SET heartbeat = CURRENT_TIMESTAMP"""
    return _sql(query), [{"id": trial_id} for trial_id in trial_ids]
