"""Create and delete a sweep's Optuna studies."""

import uuid
from collections.abc import Sequence

from hpo.errors import InputError
from hpo.storage import catalog
from hpo.storage.catalog import StudyRow
from hpo.storage.sweep_storage import SweepStorage
from hpo.storage.trials import Goal


def create_studies(storage: SweepStorage, goals: Sequence[Goal]) -> None:
    """Give each of the sweep's models a study, and forget the studies that were deleted. Needs the sweep's lock."""
    keys = {model: study.key for model, study in storage.studies.items()}
    for model, given in storage.sweep.spec.models.items():
        study = storage.studies.get(model) or _create_study(storage, model, goals)
        keys[model] = study.key
        catalog.mark_study(storage.connection, study)
        catalog.set_study_attributes(
            storage.connection,
            study,
            user={"space": given.space or "built-in"},
            system={"study:metric_names": [goal.name for goal in goals]},
        )
    storage.put("index", storage.index.model_copy(update={"studies": keys}))


def _create_study(storage: SweepStorage, model: str, goals: Sequence[Goal]) -> StudyRow:
    study_name = f"{storage.name}/{model}"
    if catalog.study_exists(storage.connection, study_name):
        raise InputError(
            f"Optuna already has a study {study_name!r} that is not this sweep's study of {model}. "
            "Rename or delete it in the dashboard, or choose another --name."
        )
    key = f"{storage.sweep.key}/{model}-{uuid.uuid4().hex[:8]}"
    return catalog.create_study(storage.connection, study_name, key, goals)


def delete_from_optuna(storage: SweepStorage) -> None:
    """Remove a sweep's studies and documents. The documents go last, so an interrupted deletion can be run again."""
    storage.upgrade()
    rows = [study.row for study in storage.studies.values()]
    rows += storage.orphaned_studies()
    with storage.database.translated():
        for row in rows:
            storage.database.optuna.delete_study(row)
    with storage.locked():
        catalog.remove(storage.connection, storage.name)
