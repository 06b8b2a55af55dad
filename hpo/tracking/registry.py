"""A sweep's model as an MLflow pyfunc: saved to a folder, logged to the sweep's run, or registered."""

import hashlib
from pathlib import Path

from hpo.errors import HpoError, InputError
from hpo.settings import Settings
from hpo.storage.artifacts import repository
from hpo.storage.client import MlflowClient, checkpoint, connected, mlflow, require_writable
from hpo.storage.database import Database
from hpo.storage.folder import Files
from hpo.storage.sweep_storage import SweepStorage
from hpo.tabular.finalize import choose_ensemble, open_model
from hpo.tabular.results.ensemble import Ensemble
from hpo.tabular.results.pyfunc import save_model
from hpo.tracking.checks import check_tracking
from hpo.tracking.sweep_runs import open_runs

RECIPE_TAG = "hpo.recipe"


def log_model(client: MlflowClient, storage: SweepStorage, files: Files, ensemble: Ensemble) -> str:
    """Log a model to the sweep's run, unless the same recipe has been logged, and return its id."""
    runs = storage.runs
    if runs is None:
        raise HpoError(f"{storage.name!r} has not reached MLflow yet.")
    key = f"{storage.sweep.key}/{hashlib.sha256(ensemble.model_dump_json().encode()).hexdigest()[:16]}"
    found = client.search_logged_models([runs.experiment], f"tags.`{RECIPE_TAG}` = '{key}'")
    logged = next((model for model in found if model.source_run_id == runs.sweep), None)
    if logged and logged.status == "READY":
        return str(logged.model_id)
    with files.scratch() as scratch:
        folder = scratch / "model"
        save_model(open_model(storage, files, ensemble), folder)
        logged = logged or client.create_logged_model(runs.experiment, "model", runs.sweep, {RECIPE_TAG: key})
        repository(storage, logged.artifact_location).log_artifacts(str(folder))
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(runs.sweep, [mlflow.entities.LoggedModelOutput(logged.model_id, 0)])
    return str(logged.model_id)


def export(settings: Settings, name: str, choice: str, folder: Path, register: str | None) -> str | None:
    """Save a sweep's model in `folder`. Return the registered version's URI, if one was asked for."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Remove it, or choose another name.")
    if register is not None and (not register.strip() or set(register) & set("/:@")):
        raise InputError(f"--register: a model's name cannot be empty or hold '/', ':' or '@'; found {register!r}.")
    storage = SweepStorage.open(Database(settings), name)
    if register is not None:
        require_writable(settings)
        check_tracking(settings)
    files = Files(storage)
    ensemble = choose_ensemble(storage, files, choice)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    save_model(open_model(storage, files, ensemble), folder)
    if register is None:
        return None
    with connected(settings) as client:
        if storage.runs:
            open_runs(client, storage, files)
        logged = client.get_logged_model(log_model(client, storage, files, ensemble))
        try:
            client.create_registered_model(register)
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        version = client.create_model_version(
            register, logged.artifact_location, logged.source_run_id, model_id=logged.model_id
        )
    checkpoint(settings)
    return f"models:/{register}/{version.version}"
