"""Read and upgrade sweeps that were stored in format 1.

Such a sweep keeps its documents in the system attributes of its oldest study, knows its studies by their names, and
its trials by their rows. Reading converts it in memory, so a read-only database opens too. The first change to the
sweep stores the converted form.
"""

import json

import sqlalchemy as sa

from hpo.storage import catalog, trial_rows
from hpo.storage.catalog import StoredSweep, StudyRow
from hpo.storage.database import sql
from hpo.storage.records import FORMAT, SweepIndex

# The dashboard's rename drops system attributes, so a study that was renamed to look like ours has no metric names.
_STUDIES = f"""SELECT s.study_id, s.study_name FROM studies s
    WHERE substr(s.study_name, 1, :n_prefix) = :prefix
    AND s.study_id IN (SELECT study_id FROM study_system_attributes WHERE key = 'study:metric_names')
    AND s.study_id IN (SELECT study_id FROM study_user_attributes WHERE key = 'space')
    AND s.study_id NOT IN (SELECT study_id FROM study_user_attributes WHERE key = '{catalog.STUDY_KEY}')
    ORDER BY s.study_id"""


def positions(connection: sa.Connection) -> dict[str, float]:
    """Return each sweep's place in the order of creation, by name. All come before the sweeps of later formats."""
    query = """SELECT s.study_id, s.study_name, a.value_json FROM studies s
        JOIN study_system_attributes a ON a.study_id = s.study_id AND a.key = 'hpo.sweep'"""
    rows = connection.execute(sql(query))
    return {study_name.split("/")[0]: row for row, study_name, text in rows if "key" in json.loads(text)}


def find_studies(connection: sa.Connection, name: str) -> dict[int, str]:
    """Return the names of a sweep's studies by row, even if the study that held its documents is gone."""
    prefix = f"{name}/"
    rows = connection.execute(sql(_STUDIES), {"prefix": prefix, "n_prefix": len(prefix)})
    return {row.study_id: row.study_name for row in rows}


def read(connection: sa.Connection, name: str) -> StoredSweep:
    """Read a sweep as if it were in the current format."""
    study_names = find_studies(connection, name)
    if not study_names:
        return StoredSweep()
    oldest = min(study_names)
    query = "SELECT key, value_json FROM study_system_attributes WHERE study_id = :row AND key LIKE 'hpo.%'"
    rows = connection.execute(sql(query), {"row": oldest})
    documents = {key.removeprefix("hpo."): json.loads(text) for key, text in rows}
    sweep = documents.get("sweep", {})
    if "key" not in sweep:
        return StoredSweep()

    studies = {}
    for row, study_name in study_names.items():
        model = study_name.partition("/")[2]
        studies[model] = StudyRow(f"{sweep['key']}/{model}", row, study_name, _maximises(connection, row))
    tracked_models = documents.get("runs", {}).get("studies", {})
    keys = {model: f"{sweep['key']}/{model}" for model in (*studies, *sweep["spec"]["models"], *tracked_models)}
    if "runs" in documents:
        documents["runs"]["study_keys"] = {model: keys[model] for model in tracked_models}

    used_ids = [connection.scalar(sql("SELECT max(trial_id) FROM trials")) or 0]
    if result := documents.get("result"):
        used_ids += map(int, result["recipe"]["members"])
        counts = {study.key: _count_complete(connection, study) for study in studies.values()}
        concluded = documents.get("clock", {}).get("concluded")
        lost_a_study = len(studies) < len(keys)
        if sum(counts.values()) == result["n_complete"] or (concluded and lost_a_study):
            result["counts"] = counts
        else:
            del documents["result"]
    documents["index"] = SweepIndex(position=oldest, studies=keys, last_trial=max(used_ids)).model_dump()
    sweep["format"] = max(sweep["format"], FORMAT)
    attributes = {key: json.dumps(document) for key, document in documents.items()}
    return StoredSweep(attributes, studies, in_format_1=True)


def _maximises(connection: sa.Connection, study_row: int) -> bool:
    query = "SELECT direction FROM study_directions WHERE study_id = :row"
    return bool(connection.scalar(sql(query), {"row": study_row}) == "MAXIMIZE")


def _count_complete(connection: sa.Connection, study: StudyRow) -> int:
    query = """SELECT count(*) FROM trials t
        JOIN trial_system_attributes a ON a.trial_id = t.trial_id AND a.key = 'hpo'
        WHERE t.study_id = :row AND t.state = 'COMPLETE'"""
    return int(connection.execute(sql(query), {"row": study.row}).scalar_one())


def upgrade(connection: sa.Connection, name: str, stored: StoredSweep) -> None:
    """Store what `read` returned. Each trial's row becomes its id, so ensembles and folders stay valid."""
    for key, text in stored.attributes.items():
        catalog.put(connection, name, key, text)
    for study in stored.studies.values():
        query = "DELETE FROM study_system_attributes WHERE study_id = :row AND key LIKE 'hpo.%'"
        connection.execute(sql(query), {"row": study.row})
        catalog.mark_study(connection, study)
        for trial in trial_rows.read_after(connection, study.row, 0):
            document = json.loads(trial.text) | {"trial_id": trial.row, "study": study.key}
            trial_rows.set_attributes(connection, trial.row, system={trial_rows.RECORD: document})
