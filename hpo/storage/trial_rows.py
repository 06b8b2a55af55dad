"""A trial's rows in Optuna's tables, read and written in plain SQL.

Optuna's API takes a transaction for each parameter, which costs more than a small trial, and it cannot make counting
and claiming atomic. `Database` checks that the tables have the revision that this module was written for.
"""

import json
import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import sqlalchemy as sa

from hpo.storage.database import sql
from hpo.storage.trials import Record, State

SearchedParams = Mapping[str, tuple[float, str]]  # by name: Optuna's internal value, and the distribution as JSON
RECORD = "hpo"  # the system attribute that holds a trial's `Record`
STATES: dict[str, State] = {
    "COMPLETE": "complete",
    "PRUNED": "pruned",
    "FAIL": "failed",
    "RUNNING": "running",
    "WAITING": "waiting",
}
_OPTUNA_STATES = {ours: theirs for theirs, ours in STATES.items()}
_MAX_BOUND_VALUES = 10_000
_SELECT = f"""SELECT t.trial_id, t.study_id, t.number, t.state, a.value_json FROM trials t
    JOIN trial_system_attributes a ON a.trial_id = t.trial_id AND a.key = '{RECORD}'"""


class TrialRow(NamedTuple):
    """A trial as the database holds it. `text` is its record as JSON."""

    row: int
    study_row: int
    number: int
    state: str
    text: str


def _timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S.%f")


def read_after(connection: sa.Connection, study_row: int, after: int) -> list[TrialRow]:
    """Return a study's trials whose rows come after the row `after`."""
    query = f"{_SELECT} WHERE t.study_id = :study AND t.trial_id > :after AND a.trial_id > :after"
    return [TrialRow(*found) for found in connection.execute(sql(query), {"study": study_row, "after": after})]


def read_rows(connection: sa.Connection, rows: Sequence[int]) -> list[TrialRow]:
    """Return the trials in these rows."""
    query = sql(f"{_SELECT} WHERE t.trial_id IN :rows", "rows")
    trials = []
    for first in range(0, len(rows), _MAX_BOUND_VALUES):
        batch = rows[first : first + _MAX_BOUND_VALUES]
        trials += [TrialRow(*found) for found in connection.execute(query, {"rows": batch})]
    return trials


def insert(connection: sa.Connection, study_row: int, state: State) -> int:
    """Add a running or waiting trial to a study, and return its row."""
    query = """INSERT INTO trials (number, study_id, state, datetime_start)
        VALUES ((SELECT count(*) FROM trials WHERE study_id = :study), :study, :state, :now) RETURNING trial_id"""
    values = {"study": study_row, "state": _OPTUNA_STATES[state], "now": _timestamp() if state == "running" else None}
    return int(connection.execute(sql(query), values).scalar_one())


def set_params(connection: sa.Connection, row: int, searched: SearchedParams) -> None:
    """Store Optuna's internal value and distribution for each searched parameter."""
    query = """INSERT INTO trial_params (trial_id, param_name, param_value, distribution_json)
        VALUES (:row, :name, :value, :json)"""
    values = [{"row": row, "name": name, "value": value, "json": text} for name, (value, text) in searched.items()]
    if values:
        connection.execute(sql(query), values)


def copy_params(connection: sa.Connection, source: int, target: int) -> None:
    """Give the trial in the row `target` the parameters of the one in `source`."""
    query = """INSERT INTO trial_params (trial_id, param_name, param_value, distribution_json)
        SELECT :target, param_name, param_value, distribution_json FROM trial_params WHERE trial_id = :source"""
    connection.execute(sql(query), {"source": source, "target": target})


def set_attributes(
    connection: sa.Connection, row: int, *, system: Mapping[str, object], user: Mapping[str, object] = {}
) -> None:
    """Set some of a trial's system attributes and user attributes. The dashboard lists the latter."""
    for table, attributes in (("trial_system_attributes", system), ("trial_user_attributes", user)):
        query = f"""INSERT INTO {table} (trial_id, key, value_json) VALUES (:row, :key, :text)
            ON CONFLICT (trial_id, key) DO UPDATE SET value_json = excluded.value_json"""
        values = [{"row": row, "key": key, "text": json.dumps(value)} for key, value in attributes.items()]
        if values:
            connection.execute(sql(query), values)


def retry_history(connection: sa.Connection, row: int) -> list[int]:
    """Return the numbers of a trial's earlier tries, which are stored as Optuna's own retries store them."""
    query = "SELECT value_json FROM trial_system_attributes WHERE trial_id = :row AND key = 'retry_history'"
    return list(json.loads(connection.scalar(sql(query), {"row": row}) or "[]"))


def reset(connection: sa.Connection, row: int, state: State) -> None:
    """Remove a trial's results, and make it running or waiting."""
    query = "UPDATE trials SET state = :state, datetime_start = :now, datetime_complete = NULL WHERE trial_id = :row"
    values = {"row": row, "state": _OPTUNA_STATES[state], "now": _timestamp() if state == "running" else None}
    connection.execute(sql(query), values)
    for table in ("trial_values", "trial_intermediate_values", "trial_user_attributes"):
        connection.execute(sql(f"DELETE FROM {table} WHERE trial_id = :row"), {"row": row})


def finish(connection: sa.Connection, row: int, state: State, record: Record) -> bool:
    """End a running trial with its score and stages. Return False if it was not running."""
    query = "UPDATE trials SET state = :state, datetime_complete = :now WHERE trial_id = :row AND state = 'RUNNING'"
    if not connection.execute(sql(query), {"row": row, "state": _OPTUNA_STATES[state], "now": _timestamp()}).rowcount:
        return False
    if state == "complete":
        query = (
            "INSERT INTO trial_values (trial_id, objective, value, value_type) VALUES (:row, :goal, :value, 'FINITE')"
        )
        scores = [record.score, *record.other_scores]
        connection.execute(sql(query), [{"row": row, "goal": i, "value": score} for i, score in enumerate(scores)])
    stages = [
        {"row": row, "step": step, "value": value}
        for step, value in enumerate(record.stages)
        if value is not None and math.isfinite(value)
    ]
    if stages:
        query = """INSERT INTO trial_intermediate_values (trial_id, step, intermediate_value, intermediate_value_type)
            VALUES (:row, :step, :value, 'FINITE')"""
        connection.execute(sql(query), stages)
    return True


def beat(connection: sa.Connection, rows: Sequence[int]) -> None:
    """Record a heartbeat, by the database's clock, for each of these trials that still exists."""
    query = """INSERT INTO trial_heartbeats (trial_id, heartbeat)
        SELECT trial_id, CURRENT_TIMESTAMP FROM trials WHERE trial_id = :row
        ON CONFLICT (trial_id) DO UPDATE SET heartbeat = CURRENT_TIMESTAMP"""
    if rows:
        connection.execute(sql(query), [{"row": row} for row in sorted(rows)])


def beating(connection: sa.Connection, grace: int) -> set[int]:
    """Return the rows of the trials that had a heartbeat in the last `grace` seconds."""
    if connection.dialect.name == "sqlite":
        since = f"datetime('now', '-{grace} seconds')"
    else:
        since = f"now() - interval '{grace} seconds'"
    return set(connection.scalars(sql(f"SELECT trial_id FROM trial_heartbeats WHERE heartbeat >= {since}")))
