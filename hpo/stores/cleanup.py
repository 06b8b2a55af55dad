"""Drop a sweep's spare checkpoints, or the whole sweep."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from hpo.errors import InputError
from hpo.results.conclude import choose_recipe
from hpo.stores.client import MlflowClient, MlflowException, connected
from hpo.stores.files import Files
from hpo.stores.ledger import Ledger
from hpo.stores.registry import RECIPE_TAG
from hpo.work.trial import CHECKPOINT


def refuse_if_running(ledger: Ledger) -> None:
    if ledger.workers:
        raise InputError(f"Workers are running {ledger.name!r}. End it first with `hpo stop {ledger.name}`.")


def _repository(client: MlflowClient, uri: str) -> Any:
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(uri, tracking_uri=client.tracking_uri)


def _size(repository: Any, path: str) -> int:
    entries = repository.list_artifacts(path)
    return sum(_size(repository, entry.path) if entry.is_dir else entry.file_size for entry in entries)


def collect_garbage(ledger: Ledger, n_leaders: int, *, dry_run: bool) -> tuple[int, int]:
    """The number of checkpoints dropped, and their bytes. Each model's leaders and the ensemble's members stay."""
    refuse_if_running(ledger)
    files, n_dropped, n_bytes = Files(ledger), 0, 0
    kept = set(choose_recipe(ledger, files, "ensemble").members)
    kept |= {trial.id for model in ledger.studies for trial in ledger.ranked(model)[:n_leaders]}
    spare = [trial for trial in ledger.ranked() if trial.run_id and (trial.dropped or trial.id not in kept)]
    if not spare:
        return 0, 0
    with connected(ledger.database.settings) as client:
        # An experiment's runs keep their files side by side, and asking for each run would take most of the time.
        known = str(spare[0].run_id)
        uri = client.get_run(known).info.artifact_uri
        places = [_repository(client, uri.replace(known, str(trial.run_id))) for trial in spare]
        if not dry_run:
            with ledger.locked():  # first, so that nothing picks a trial whose files are half gone
                refuse_if_running(ledger)
                for trial in spare:
                    ledger.write(trial.id, trial.model_copy(update={"dropped": True}))
        for trial, repository in zip(spare, places, strict=True):
            size = _size(repository, CHECKPOINT)
            n_dropped, n_bytes = n_dropped + (size > 0), n_bytes + size
            if size and not dry_run:
                repository.delete_artifacts(CHECKPOINT)
                shutil.rmtree(files.fetched_checkpoint(trial), ignore_errors=True)
    return n_dropped, n_bytes


def _runs(client: MlflowClient, experiment: str, key: str) -> Iterator[Any]:
    """The sweep's runs, for as long as the caller keeps deleting them."""
    while found := client.search_runs([experiment], f"tags.`hpo.key` LIKE '{key}/%'"):
        yield from found


def delete_sweep(ledger: Ledger) -> list[str]:
    """Others' runs in its experiment stay, and so do models that were registered. Returns those models' URIs."""
    refuse_if_running(ledger)
    key, registered, root = ledger.sweep.key, [], Files(ledger).root
    if runs := ledger.runs:
        with connected(ledger.database.settings) as client:
            client.get_run(runs.sweep)  # in another MLflow, the experiment's id would be some other experiment's
            if client.get_experiment(runs.experiment).lifecycle_stage == "deleted":  # in the UI, which left its files
                client.restore_experiment(runs.experiment)
            versions = client.search_model_versions(f"run_id = '{runs.sweep}'")
            registered = [f"models:/{version.name}/{version.version}" for version in versions]
            for model in client.search_logged_models([runs.experiment], f"tags.`{RECIPE_TAG}` LIKE '{key}/%'"):
                if not versions:
                    _repository(client, model.artifact_location).delete_artifacts()
                    client.delete_logged_model(model.model_id)
            for run in _runs(client, runs.experiment, key):
                with suppress(MlflowException):  # a server has no folder for a run without artifacts
                    _repository(client, run.info.artifact_uri).delete_artifacts()
                client.delete_run(run.info.run_id)
            if not versions and not client.search_runs([runs.experiment], max_results=1):
                client.rename_experiment(runs.experiment, f"{ledger.name} (deleted {key})")  # or it would hold the name
                client.delete_experiment(runs.experiment)
    ledger.delete_studies()
    shutil.rmtree(root, ignore_errors=True)
    return registered
