"""A sweep's model as an MLflow pyfunc: saved to a folder, logged to the sweep's run, or registered."""

import hashlib
from pathlib import Path

from hpo.errors import HpoError, InputError
from hpo.storage.artifacts import repository
from hpo.storage.client import MlflowClient, checkpoint, connected, mlflow, require_writable
from hpo.storage.records import StoredEnsemble
from hpo.tracking.checks import check_tracking
from hpo.tracking.objective import TrackedObjective
from hpo.tracking.sweep_runs import open_runs

ENSEMBLE_TAG = "hpo.recipe"  # on a logged model: SWEEP_KEY/HASH_OF_ITS_ENSEMBLE


def log_model(client: MlflowClient, objective: TrackedObjective, ensemble: StoredEnsemble) -> str:
    """Log a model to the sweep's run, unless the same ensemble has been logged, and return its id."""
    storage = objective.storage
    runs = storage.runs
    if runs is None:
        raise HpoError(f"{storage.name!r} has not reached MLflow yet.")
    digest = hashlib.sha256(ensemble.model_dump_json().encode()).hexdigest()
    key = f"{storage.sweep.key}/{digest[:16]}"
    found = client.search_logged_models([runs.experiment], f"tags.`{ENSEMBLE_TAG}` = '{key}'")
    logged = next((model for model in found if model.source_run_id == runs.sweep), None)
    if logged and logged.status == "READY":
        return str(logged.model_id)

    with objective.folder.scratch() as scratch:
        folder = scratch / "model"
        objective.save_model(ensemble, folder)
        logged = logged or client.create_logged_model(runs.experiment, "model", runs.sweep, {ENSEMBLE_TAG: key})
        repository(storage, logged.artifact_location).log_artifacts(str(folder))
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(runs.sweep, [mlflow.entities.LoggedModelOutput(logged.model_id, 0)])
    return str(logged.model_id)


def export(objective: TrackedObjective, choice: str, folder: Path, register: str | None) -> str | None:
    """Save a sweep's model in `folder`. Return the registered version's URI, if one was asked for."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Remove it, or choose another name.")
    if register is not None:
        if not register.strip() or set(register) & set("/:@"):
            raise InputError(f"--register: a model's name cannot be empty or hold '/', ':' or '@'; found {register!r}.")
        settings = objective.storage.database.settings
        require_writable(settings)
        check_tracking(settings)

    ensemble = objective.choose_model(choice)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    objective.save_model(ensemble, folder)
    return None if register is None else _register(objective, ensemble, register)


def _register(objective: TrackedObjective, ensemble: StoredEnsemble, name: str) -> str:
    """Add a version of the registered model `name`, and return its URI."""
    settings = objective.storage.database.settings
    with connected(settings) as client:
        if objective.storage.runs:
            open_runs(client, objective)
        logged = client.get_logged_model(log_model(client, objective, ensemble))
        try:
            client.create_registered_model(name)
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        version = client.create_model_version(
            name, logged.artifact_location, logged.source_run_id, model_id=logged.model_id
        )
    checkpoint(settings)
    return f"models:/{name}/{version.version}"
