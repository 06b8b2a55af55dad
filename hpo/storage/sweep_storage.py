"""Read one sweep from Optuna's database, and lock it for changes."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import sqlalchemy as sa
from pydantic import BaseModel, ValidationError

from hpo.errors import InputError, hint
from hpo.storage import catalog, format_1, trial_rows
from hpo.storage.catalog import StoredSweep, StudyRow
from hpo.storage.database import Database
from hpo.storage.records import FORMAT, Clock, Presence, Result, Runs, Sweep, SweepIndex
from hpo.storage.trial_index import TrialIndex
from hpo.storage.trial_reader import TrialReader
from hpo.storage.trials import Goal, Trial

M = TypeVar("M", bound=BaseModel)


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
    """A view of one sweep. `refresh` updates it, and a change is made inside `locked`, which refreshes first."""

    def __init__(self, database: Database, name: str) -> None:
        self.database = database
        self.name = name
        self._stored = StoredSweep()
        self._parsed: dict[tuple[str, type], tuple[str, Any]] = {}  # by key and kind: the text, and its document
        self._clock_offset = time.time() - time.monotonic()
        self._locked: sa.Connection | None = None
        self._revision = 0
        self._reader = TrialReader()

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
        revision = self.index.revision
        if not studies_kept or revision != self._revision:
            self._revision = revision
            self._reader = TrialReader()
        self._reader.read(connection, stored)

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
        cached = self._parsed.get((key, kind))
        if cached is None or cached[0] != text:
            cached = (text, self._parse(key, text, kind))
            self._parsed[key, kind] = cached
        document: M = cached[1]
        return document

    def _parse(self, key: str, text: str, kind: type[M]) -> M:
        if key == "sweep" and json.loads(text)["format"] > FORMAT:
            raise InputError(f"The sweep {self.name!r} was stored by a newer version of hpo. Upgrade to open it.")
        try:
            return kind.model_validate_json(text)
        except ValidationError as error:
            problem = error.errors()[0]
            message = f"The stored sweep {self.name!r} is not valid: {problem['loc']}: {problem['msg']}"
            raise InputError(message) from None

    @property
    def exists(self) -> bool:
        """Whether the database had the sweep when it was last read."""
        return "sweep" in self._stored.attributes

    @property
    def sweep(self) -> Sweep:
        """The sweep as it was last submitted."""
        return self.sweep_as(Sweep)

    def sweep_as(self, kind: type[M]) -> M:
        """Return the document behind `sweep`, read with an objective's own type."""
        sweep = self.get("sweep", kind)
        if sweep is None:
            raise NoSweepError(f"The sweep {self.name!r} is no longer in the database.")
        return sweep

    @property
    def goal(self) -> Goal:
        """The score that ranks the trials."""
        return Goal(self.sweep.metric, maximise=any(study.maximise for study in self.studies.values()))

    @property
    def index(self) -> SweepIndex:
        """The identities that the sweep has given out."""
        return self.get("index", SweepIndex) or SweepIndex(position=self.now())

    @property
    def studies(self) -> dict[str, StudyRow]:
        """The studies that are in the database, by model."""
        return self._stored.studies

    @property
    def missing_studies(self) -> list[str]:
        """The original names of the studies that someone has deleted."""
        return [f"{self.name}/{model}" for model in self.index.studies if model not in self.studies]

    @property
    def clock(self) -> Clock:
        """The time budget of the latest run."""
        return self.get("clock", Clock) or Clock()

    @property
    def runs(self) -> Runs | None:
        """The sweep's place in MLflow, once it has one."""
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
        is_latest = all(result.counts.get(key, 0) == self.trials.count_complete(key) for key in keys)
        return result if is_latest else None

    def has_members(self, result: Result) -> bool:
        """Return whether every trial in an ensemble is still there, with its checkpoint."""
        members = [self.trials.get(member) for member in result.ensemble.members]
        return all(trial and trial.state == "complete" and not trial.dropped for trial in members)

    @property
    def workers(self) -> dict[str, Presence]:
        """The workers heard from within the grace period, by name."""
        since = self.now() - self.database.settings.grace
        keys = [key for key in self._stored.attributes if key.startswith("worker.")]
        presences = {key.removeprefix("worker."): self.get(key, Presence) for key in keys}
        return {name: presence for name, presence in presences.items() if presence and presence.seen > since}

    # The sweep's trials

    @property
    def trials(self) -> TrialIndex:
        """The trials by id. This becomes another object when a study is deleted or published trials change."""
        return self._reader.trials

    def ranked(self, model: str | None = None) -> list[Trial]:
        """Return the complete trials of one model or of all, best first."""
        goal = self.goal
        trials = [trial for trial in self.trials.having("complete") if model in (None, trial.model)]
        return sorted(trials, key=lambda trial: (goal.loss(trial.score or 0.0), trial.id))

    def row_of(self, trial: Trial) -> int:
        """Return a trial's row in Optuna's tables."""
        return self._reader.rows[trial.id]

    # Inside `locked`

    @property
    def connection(self) -> sa.Connection:
        """The transaction that holds the sweep's lock."""
        assert self._locked is not None, "changes are made inside SweepStorage.locked"
        return self._locked

    def put(self, key: str, value: BaseModel | None) -> None:
        """Store one of the sweep's documents, or remove it if `value` is None."""
        if key != "sweep" and not self.exists:
            raise NoSweepError(f"The sweep {self.name!r} is no longer in the database.")
        text = None if value is None else value.model_dump_json()
        catalog.put(self.connection, self.name, key, text)
        if text is None:
            self._stored.attributes.pop(key, None)
        else:
            self._stored.attributes[key] = text

    def stale(self, trials: Iterable[Trial]) -> list[Trial]:
        """Return the trials that have had no heartbeat for the grace period."""
        beating = trial_rows.beating(self.connection, self.database.settings.grace)
        return [trial for trial in trials if self.row_of(trial) not in beating]

    # Changes that take no lock

    def beat(self, trial_ids: Sequence[int], worker: str, *, slots: int, device: str) -> None:
        """Record that a worker and its trials are alive. This is safe to call from another thread."""
        rows = self._reader.rows
        with self.database.transaction() as connection:
            presence = Presence(seen=self.database.now(connection), slots=slots, device=device)
            catalog.put_if_exists(connection, self.name, f"worker.{worker}", presence.model_dump_json())
            trial_rows.beat(connection, [rows[trial_id] for trial_id in trial_ids if trial_id in rows])

    def sign_off(self, worker: str) -> None:
        """Record that a worker has left the sweep."""
        with self.database.transaction() as connection:
            catalog.put(connection, self.name, f"worker.{worker}", None)
