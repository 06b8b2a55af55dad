"""Find, create and restore a sweep's experiment and runs in MLflow, and leave everyone else's alone.

People can rename and delete these in MLflow's UI, so they are known by id and by tag, never by name.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from hpo.errors import InputError
from hpo.redaction import redact
from hpo.settings import ARTIFACTS, Settings
from hpo.storage.client import MlflowClient, MlflowException, mlflow
from hpo.storage.relocation import local_path
from hpo.storage.sweep_storage import SweepStorage

Experiment = Any  # these are MLflow's entities
Run = Any

OWNER_TAG = "hpo.sweep"  # on an experiment: its sweep's key, or VACANT
VACANT = "none"  # hpo made the experiment, and the next sweep of its name may have it
RUN_KEY_TAG = "hpo.key"  # on a run: SWEEP_KEY/sweep, STUDY_KEY or STUDY_KEY/NUMBER. A study's key starts SWEEP_KEY/
ALL = mlflow.entities.ViewType.ALL  # deleted or not
_KIND_TAG = "mlflow.experimentKind"
_KIND = "custom_model_development"


def is_deleted(entity: Any) -> bool:
    """Return whether an experiment, or a run's `info`, has been deleted but can still be restored."""
    return bool(entity.lifecycle_stage == "deleted")


def find_run(client: MlflowClient, run_id: str) -> Run | None:
    """Return a run, deleted or not. None means that `mlflow gc` has purged it, or that this is another MLflow."""
    try:
        return client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def _find_experiment(client: MlflowClient, experiment_id: str) -> Experiment | None:
    try:
        return client.get_experiment(experiment_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def all_runs(client: MlflowClient, experiment: Experiment, key_prefix: str = "") -> Iterator[Run]:
    """Yield an experiment's runs, deleted ones too. With `key_prefix`, yield only those whose key starts with it."""
    # Only the sweep's key goes into the filter: `_` in a model's name would be a wildcard.
    condition = f"tags.`{RUN_KEY_TAG}` LIKE '{key_prefix.partition('/')[0]}%'" if key_prefix else ""
    token = None
    while True:
        page = client.search_runs([experiment.experiment_id], condition, ALL, page_token=token)
        yield from (run for run in page if has_key(run, key_prefix))
        token = page.token
        if not token:
            return


def is_own(client: MlflowClient, experiment: Experiment, sweep_key: str) -> bool:
    """Return whether an experiment is this sweep's to rename, delete or restore."""
    if OWNER_TAG in experiment.tags:
        return bool(experiment.tags[OWNER_TAG] == sweep_key)
    # Format 1 set no tag, and shared any experiment that had the sweep's name.
    if experiment.tags.get(_KIND_TAG) != _KIND:
        return False
    runs = list(all_runs(client, experiment))
    oldest = min(runs, key=lambda run: run.info.start_time, default=None)
    return oldest is not None and RUN_KEY_TAG in oldest.data.tags


def recorded_experiment(client: MlflowClient, storage: SweepStorage) -> Experiment | None:
    """Return the experiment that holds the sweep's runs, or None if there is none yet or it has been purged.

    Raises if the sweep is tracked in another MLflow, where the same id would be some other experiment's.
    """
    runs = storage.runs
    if runs is None:
        return None
    key = storage.sweep.key
    experiment = _find_experiment(client, runs.experiment)
    if experiment and (experiment.tags.get(OWNER_TAG) == key or find_run(client, runs.sweep)):
        return experiment
    if experiment and any(all_runs(client, experiment, f"{key}/")):
        return experiment
    settings = storage.database.settings
    # Format 1 did not record its MLflow. Every home's own has the name "home", so there the folder has to tell.
    recorded = runs.tracking or "home"
    if recorded == settings.tracking_name and (
        recorded != "home" or (settings.home / ARTIFACTS / storage.name).is_dir()
    ):
        return None
    where = "" if recorded == "home" else f": {recorded}"
    raise InputError(
        f"The sweep {storage.name!r} is tracked in another MLflow than {redact(settings.tracking)}{where}. "
        "Name that one with --tracking-uri."
    )


def available_experiment(client: MlflowClient, settings: Settings, name: str, sweep_key: str | None) -> Experiment:
    """Return the experiment in which a sweep can start, creating a vacant one if need be.

    It is called `name`, or `name (2)` and so on if someone else has that name, even for a deleted experiment.
    """
    titles = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
    while True:
        title = next(titles)
        found = client.get_experiment_by_name(title)
        if found is None:
            location = None if settings.tracking_server else (settings.home / ARTIFACTS / name).as_uri()
            created = client.create_experiment(title, location, {_KIND_TAG: _KIND, OWNER_TAG: VACANT})
            return client.get_experiment(created)
        owner = found.tags.get(OWNER_TAG)
        is_ours = sweep_key is not None and owner == sweep_key
        is_free = owner == VACANT and not _is_in_another_home(settings, found)
        if (is_ours or is_free) and not is_deleted(found):
            return found


def _is_in_another_home(settings: Settings, experiment: Experiment) -> bool:
    path = local_path(experiment.artifact_location)
    return path is not None and not settings.tracking_server and path.parent not in settings.artifact_roots


def open_experiment(client: MlflowClient, storage: SweepStorage) -> Experiment:
    """Return an active experiment for the sweep's runs. Its own is restored if it was deleted."""
    key = storage.sweep.key
    experiment = recorded_experiment(client, storage)
    if experiment and not is_deleted(experiment):
        return experiment
    if experiment and is_own(client, experiment, key):
        others = [run for run in all_runs(client, experiment) if not has_key(run, f"{key}/")]
        client.restore_experiment(experiment.experiment_id)
        for run in others:  # restoring an experiment restores every run in it
            client.delete_run(run.info.run_id)
        return experiment
    if experiment:
        raise InputError(
            f"The runs of {storage.name!r} are in someone else's experiment {experiment.name!r}, which is deleted. "
            f"Restore it with `mlflow experiments restore -x {experiment.experiment_id}`, or use another --name."
        )
    experiment = available_experiment(client, storage.database.settings, storage.name, key)
    client.set_experiment_tag(experiment.experiment_id, OWNER_TAG, key)
    return experiment


def retire(client: MlflowClient, experiment: Experiment, label: str) -> None:
    """Delete an experiment and free its name, which a deleted experiment would otherwise keep."""
    if is_deleted(experiment):
        client.restore_experiment(experiment.experiment_id)  # only an active one can be renamed
    client.rename_experiment(experiment.experiment_id, f"{experiment.name} (deleted {label})")
    client.delete_experiment(experiment.experiment_id)


def has_key(run: Run, key_prefix: str) -> bool:
    """Return whether a run's key starts with `key_prefix`."""
    return bool(run.data.tags.get(RUN_KEY_TAG, "").startswith(key_prefix))


def find_keyed_run(client: MlflowClient, experiment_id: str, key: str) -> Run | None:
    """Return the active run with this key. If interrupted attempts made several, all but one are deleted."""
    found = client.search_runs([experiment_id], f"tags.`{RUN_KEY_TAG}` = '{key}'", order_by=["end_time DESC"])
    for extra in found[1:]:
        client.set_terminated(extra.info.run_id, "KILLED")
        client.delete_run(extra.info.run_id)
    return found[0] if found else None


def create_keyed_run(
    client: MlflowClient, experiment_id: str, key: str, title: str, tags: Mapping[str, str], start: int | None = None
) -> Run:
    """Create a run that `find_keyed_run` can find again. `start` is in Unix milliseconds."""
    return client.create_run(experiment_id, start, {**tags, RUN_KEY_TAG: key}, title)
