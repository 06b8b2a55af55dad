"""Drop a sweep's spare checkpoints, or the whole sweep."""

import json
import re
import shutil
from contextlib import suppress

from hpo.errors import InputError
from hpo.settings import ARTIFACTS, Settings
from hpo.storage import artifacts, trial_rows
from hpo.storage.artifact_store import ArtifactStore
from hpo.storage.client import MlflowClient, MlflowException, checkpoint, connected, require_writable
from hpo.storage.database import Database
from hpo.storage.folder import SweepFolder
from hpo.storage.layout import CHECKPOINT
from hpo.storage.records import KEY_PATTERN
from hpo.storage.studies import delete_from_optuna
from hpo.storage.sweep_storage import SweepStorage
from hpo.storage.trial_writer import TrialWriter
from hpo.storage.trials import Trial
from hpo.tracking import experiments
from hpo.tracking.experiments import Experiment, Run
from hpo.tracking.objective import TrackedObjective
from hpo.tracking.registry import ENSEMBLE_TAG


def refuse_if_running(storage: SweepStorage) -> None:
    """Raise if any worker is on the sweep."""
    if storage.workers:
        raise InputError(f"Workers are running {storage.name!r}. End it first with `hpo stop {storage.name}`.")


def collect_garbage(objective: TrackedObjective, n_leaders: int, *, dry_run: bool) -> tuple[int, int]:
    """Drop the checkpoints outside the ensemble and each model's leaders. Return their number and their bytes."""
    storage = objective.storage
    refuse_if_running(storage)
    result = storage.result
    kept = set(objective.choose_model("ensemble").members)
    for model in storage.studies:
        kept |= {trial.id for trial in storage.ranked(model)[:n_leaders]}
    spare = [trial for trial in storage.ranked() if trial.run_id and (trial.dropped or trial.id not in kept)]
    if not spare:
        return 0, 0

    settings = storage.database.settings
    if not dry_run:
        storage.database.require_writable()
    with connected(settings) as client:
        repositories = _trial_repositories(client, storage, spare)
        sizes = [artifacts.size(repository, CHECKPOINT) for repository in repositories]
        if not dry_run:
            with storage.locked():  # first, so that nothing picks a trial whose files are half gone
                refuse_if_running(storage)
                if storage.result != result:
                    raise InputError(f"The ensemble of {storage.name!r} has just changed. Run `hpo gc` again.")
                TrialWriter(storage).drop(trial for trial in spare if trial.id in storage.trials)
            for repository, size in zip(repositories, sizes, strict=True):
                if size:
                    repository.delete_artifacts(CHECKPOINT)
            ArtifactStore(objective.folder).clear_fetched()
    return sum(size > 0 for size in sizes), sum(sizes)


def _trial_repositories(client: MlflowClient, storage: SweepStorage, trials: list[Trial]) -> list[artifacts.Repository]:
    experiment = experiments.recorded_experiment(client, storage)
    if experiment is None:
        return []
    # An experiment's runs keep their files side by side, and asking for each run would take most of the time.
    uris = [f"{experiment.artifact_location}/{trial.run_id}/{ARTIFACTS}" for trial in trials]
    return [artifacts.deletable_repository(storage, uri) for uri in uris]


def open_for_deletion(settings: Settings, name: str) -> SweepStorage:
    """Return the sweep of this name, or an empty view if only remains of one are left.

    A sweep in format 1 leaves remains when its first study is deleted in the dashboard.
    """
    storage = SweepStorage(Database(settings), name).refresh()
    if storage.exists or storage.orphaned_studies() or _keys_in_home(storage):
        return storage
    return SweepStorage.open(storage.database, name)  # which says that there is none


def delete_sweep(storage: SweepStorage) -> list[str]:
    """Delete a sweep and the remains of earlier ones of its name. Return the URIs of its registered models.

    Those models stay, and so do other people's runs in its experiment.
    """
    refuse_if_running(storage)
    settings = storage.database.settings
    storage.database.require_writable()
    require_writable(settings)
    keys = _keys_in_home(storage)
    if storage.exists:
        keys.add(storage.sweep.key)
    registered = []
    with connected(settings) as client:
        places = _places(client, storage, keys)
        for key, experiment in places.items():
            registered += _delete_from_mlflow(client, storage, experiment, key)
    checkpoint(settings)
    for key in {*keys, *places}:
        shutil.rmtree(SweepFolder(storage, key).root, ignore_errors=True)
    delete_from_optuna(storage)
    return registered


def _keys_in_home(storage: SweepStorage) -> set[str]:
    """Return the keys of the sweeps of this name whose files are in the home, if both databases are the home's own.

    With another database in use, those files may belong to a sweep that is alive in the home's.
    """
    settings = storage.database.settings
    if not settings.uses_only_home or "/" in storage.name or storage.name.startswith("."):
        return set()
    descriptions = (settings.home / ARTIFACTS / storage.name).glob(f"*/{ARTIFACTS}/sweep.json")
    keys = {str(json.loads(path.read_text("utf-8")).get("key")) for path in descriptions}
    return {key for key in keys if re.fullmatch(KEY_PATTERN, key)}


def _places(client: MlflowClient, storage: SweepStorage, keys: set[str]) -> dict[str, Experiment]:
    """Return the experiment of each sweep that is to be deleted, by the sweep's key."""
    places = {}
    if storage.exists and (experiment := experiments.recorded_experiment(client, storage)):
        places[storage.sweep.key] = experiment
    for run in _runs_of_orphans(client, storage):
        key = run.data.tags.get(experiments.RUN_KEY_TAG, "").partition("/")[0]
        if re.fullmatch(KEY_PATTERN, key):
            places[key] = client.get_experiment(run.info.experiment_id)
    # A publisher may have been stopped after it uploaded the inputs, and before it recorded where.
    for key in keys - places.keys():
        for experiment in _candidates(client, storage, key):
            if experiment.tags.get(experiments.OWNER_TAG) == key or any(experiments.all_runs(client, experiment, key)):
                places[key] = experiment
    return places


def _candidates(client: MlflowClient, storage: SweepStorage, key: str) -> list[Experiment]:
    """Return the experiments that may hold the runs of a sweep that has no record of them."""
    tagged = client.search_experiments(experiments.ALL, filter_string=f"tags.`{experiments.OWNER_TAG}` = '{key}'")
    if storage.database.settings.tracking_name == "home":
        return list(tagged or client.search_experiments(experiments.ALL))
    named = client.get_experiment_by_name(storage.name)
    return [*tagged, named] if named else list(tagged)


def _runs_of_orphans(client: MlflowClient, storage: SweepStorage) -> list[Run]:
    """Return one run of each study that has outlived its sweep."""
    runs = []
    for study_row in storage.orphaned_studies():
        with storage.database.transaction() as connection:
            records = [json.loads(trial.text) for trial in trial_rows.read_after(connection, study_row, 0)]
        run_id = next((record["run_id"] for record in records if record.get("run_id")), None)
        if run_id and (run := experiments.find_run(client, run_id)):
            runs.append(run)
    return runs


def _delete_from_mlflow(client: MlflowClient, storage: SweepStorage, experiment: Experiment, key: str) -> list[str]:
    """Delete one sweep's runs and models, with their files. Return the URIs of its registered models."""
    experiment = client.get_experiment(experiment.experiment_id)  # deleting an earlier sweep may have changed it
    is_own = experiments.is_own(client, experiment, key)
    # Deleting a run in the UI only hides it, and leaves its files.
    runs = list(experiments.all_runs(client, experiment, f"{key}/"))
    sweep_runs = [run.info.run_id for run in runs if experiments.has_key(run, f"{key}/sweep")]
    versions = [version for run_id in sweep_runs for version in client.search_model_versions(f"run_id = '{run_id}'")]
    models = [] if versions else _model_ids(client, experiment, key, sweep_runs)

    uris = [run.info.artifact_uri for run in runs]
    uris += [f"{experiment.artifact_location}/models/{model}/{ARTIFACTS}" for model in models]
    repositories = [artifacts.deletable_repository(storage, uri) for uri in uris]
    for repository in repositories:
        if repository.list_artifacts():
            repository.delete_artifacts()
    for model in models:
        with suppress(MlflowException):  # it has been deleted in the UI
            client.delete_logged_model(model)
    for run in runs:
        if not experiments.is_deleted(run.info):
            client.delete_run(run.info.run_id)

    if is_own:
        in_use = versions or client.search_runs([experiment.experiment_id], max_results=1)
        if experiments.is_deleted(experiment) or not in_use:
            experiments.retire(client, experiment, key)
        else:
            client.set_experiment_tag(experiment.experiment_id, experiments.OWNER_TAG, experiments.VACANT)
    return [f"models:/{version.name}/{version.version}" for version in versions]


def _model_ids(client: MlflowClient, experiment: Experiment, key: str, sweep_runs: list[str]) -> list[str]:
    """Return the ids of the sweep's logged models. A search leaves out deleted ones, which their run still lists."""
    try:
        found = client.search_logged_models([experiment.experiment_id], f"tags.`{ENSEMBLE_TAG}` LIKE '{key}/%'")
    except MlflowException as error:
        if error.error_code != "ENDPOINT_NOT_FOUND":
            raise
        return []  # a server older than MLflow 3 has none, and the inputs must still go
    ids = {model.model_id for model in found}
    for run_id in sweep_runs:
        outputs = client.get_run(run_id).outputs
        ids |= {output.model_id for output in (outputs.model_outputs if outputs else ())}
    return sorted(ids)
