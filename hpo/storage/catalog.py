"""Which sweeps Optuna's database holds, and which studies belong to each.

The dashboard can delete any study. It renames one by copying its trials and user attributes to new rows, and SQLite
hands out the ids of deleted rows again. So nothing here depends on a study's name, its row or its survival:

- What concerns a whole sweep is kept in a table of our own, as JSON documents by name.
- A study belongs to the sweep whose index lists the key in the study's user attribute `hpo_study`.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from hpo.storage.database import Database, sql
from hpo.storage.records import FORMAT, SweepIndex
from hpo.storage.trials import Goal

TABLE = "hpo_sweep_attributes"
STUDY_KEY = "hpo_study"
_CREATE_TABLE = f"""CREATE TABLE IF NOT EXISTS {TABLE} (
    sweep VARCHAR(512) NOT NULL, key VARCHAR(512) NOT NULL, value_json TEXT NOT NULL, PRIMARY KEY (sweep, key))"""
_REPLACE = "ON CONFLICT (sweep, key) DO UPDATE SET value_json = excluded.value_json"


@dataclass(frozen=True)
class StudyRow:
    """A study as it is in the database now. Only its key survives a rename."""

    key: str
    row: int
    name: str
    maximise: bool  # its first goal


@dataclass
class StoredSweep:
    """A sweep's documents by name, and its studies by model. Both are empty if there is no such sweep."""

    attributes: dict[str, str] = field(default_factory=dict)
    studies: dict[str, StudyRow] = field(default_factory=dict)
    in_format_1: bool = False


def create_table(database: Database) -> None:
    """Add our table to Optuna's database, unless it is there."""
    if not database.has_table(TABLE):
        with database.exclusive("schema"), database.transaction() as connection:
            connection.exec_driver_sql(_CREATE_TABLE)


def positions(connection: sa.Connection) -> dict[str, float]:
    """Return each sweep's place in the order of creation, by name."""
    rows = connection.execute(sql(f"SELECT sweep, value_json FROM {TABLE} WHERE key = 'index'"))
    return {name: json.loads(text)["position"] for name, text in rows}


def read(connection: sa.Connection, name: str, *, lock_rows: bool) -> StoredSweep:
    """Read a sweep. With `lock_rows`, PostgreSQL keeps its studies from being deleted until the transaction ends."""
    rows = connection.execute(sql(f"SELECT key, value_json FROM {TABLE} WHERE sweep = :name"), {"name": name})
    attributes = {row.key: row.value_json for row in rows}
    if "index" not in attributes:
        return StoredSweep(attributes)
    keys = SweepIndex.model_validate_json(attributes["index"]).studies
    query = f"""SELECT a.value_json, s.study_id, s.study_name, d.direction FROM studies s
        JOIN study_directions d ON d.study_id = s.study_id AND d.objective = 0
        JOIN study_user_attributes a ON a.study_id = s.study_id AND a.key = '{STUDY_KEY}'
        WHERE a.value_json IN :keys ORDER BY s.study_id {"FOR NO KEY UPDATE OF s" if lock_rows else ""}"""
    found: dict[str, StudyRow] = {}
    stored_keys = [json.dumps(key) for key in keys.values()]
    for text, row, study_name, direction in connection.execute(sql(query, "keys"), {"keys": stored_keys}):
        study = StudyRow(json.loads(text), row, study_name, maximise=direction == "MAXIMIZE")
        found.setdefault(study.key, study)  # a later study with the same key is a copy
    return StoredSweep(attributes, {model: found[key] for model, key in keys.items() if key in found})


def put(connection: sa.Connection, name: str, key: str, text: str | None) -> None:
    """Store one of a sweep's documents, or remove it if `text` is None."""
    values = {"name": name, "key": key, "text": text}
    if text is None:
        connection.execute(sql(f"DELETE FROM {TABLE} WHERE sweep = :name AND key = :key"), values)
    else:
        connection.execute(sql(f"INSERT INTO {TABLE} VALUES (:name, :key, :text) {_REPLACE}"), values)


def put_if_exists(connection: sa.Connection, name: str, key: str, text: str) -> None:
    """Store a document without holding the sweep's lock. Nothing is stored if the sweep has been deleted."""
    query = f"""INSERT INTO {TABLE} SELECT sweep, :key, :text FROM {TABLE}
        WHERE sweep = :name AND key = 'sweep' {_REPLACE}"""
    connection.execute(sql(query), {"name": name, "key": key, "text": text})


def remove(connection: sa.Connection, name: str) -> None:
    """Remove all of a sweep's documents."""
    connection.execute(sql(f"DELETE FROM {TABLE} WHERE sweep = :name"), {"name": name})


def study_exists(connection: sa.Connection, study_name: str) -> bool:
    """Return whether any study has this name."""
    query = sql("SELECT study_id FROM studies WHERE study_name = :name")
    return connection.scalar(query, {"name": study_name}) is not None


def create_study(connection: sa.Connection, study_name: str, key: str, goals: Sequence[Goal]) -> StudyRow:
    """Add an empty study. Optuna's API would commit it before it has its key, and a crash would orphan it."""
    query = "INSERT INTO studies (study_name) VALUES (:name) RETURNING study_id"
    row = connection.execute(sql(query), {"name": study_name}).scalar_one()
    for position, goal in enumerate(goals):
        direction = "MAXIMIZE" if goal.maximise else "MINIMIZE"
        query = f"INSERT INTO study_directions (direction, study_id, objective) VALUES ('{direction}', :row, :position)"
        connection.execute(sql(query), {"row": row, "position": position})
    study = StudyRow(key, row, study_name, goals[0].maximise)
    mark_study(connection, study)
    return study


def mark_study(connection: sa.Connection, study: StudyRow) -> None:
    """Give a study its key, and the format number that keeps an older hpo from taking it for its own."""
    set_study_attributes(connection, study, user={STUDY_KEY: study.key}, system={"hpo.sweep": {"format": FORMAT}})


def set_study_attributes(
    connection: sa.Connection, study: StudyRow, *, user: Mapping[str, object], system: Mapping[str, object]
) -> None:
    """Set some of a study's user attributes and system attributes."""
    for table, attributes in (("study_user_attributes", user), ("study_system_attributes", system)):
        query = f"""INSERT INTO {table} (study_id, key, value_json) VALUES (:row, :key, :text)
            ON CONFLICT (study_id, key) DO UPDATE SET value_json = excluded.value_json"""
        for key, value in attributes.items():
            connection.execute(sql(query), {"row": study.row, "key": key, "text": json.dumps(value)})
