"""A sweep's model as an MLflow pyfunc: saved to a folder, logged to the sweep's run, or registered."""

import hashlib
import tempfile
from pathlib import Path

from hpo.errors import HpoError, InputError
from hpo.results.conclude import choose_recipe, open_model
from hpo.results.pyfunc import save_model
from hpo.results.recipe import Recipe
from hpo.settings import Settings
from hpo.stores.client import MlflowClient, connected, database, mlflow
from hpo.stores.files import Files
from hpo.stores.ledger import Ledger

RECIPE_TAG = "hpo.recipe"


def log_model(client: MlflowClient, ledger: Ledger, files: Files, recipe: Recipe) -> str:
    """Its id among the logged models. The same recipe is logged once."""
    if (runs := ledger.runs) is None:
        raise HpoError(f"{ledger.name!r} has not reached MLflow yet.")
    key = f"{ledger.sweep.key}/{hashlib.sha256(recipe.model_dump_json().encode()).hexdigest()[:16]}"
    found = list(client.search_logged_models([runs.experiment], f"tags.`{RECIPE_TAG}` = '{key}'"))
    if not found or found[0].status != "READY":
        files.root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=files.root) as scratch:
            save_model(open_model(ledger, files, recipe), folder := Path(scratch, "model"))
            found = found or [client.create_logged_model(runs.experiment, "model", runs.sweep, {RECIPE_TAG: key})]
            client.log_model_artifacts(found[0].model_id, str(folder))
        client.finalize_logged_model(found[0].model_id, "READY")
        client.log_outputs(runs.sweep, [mlflow.entities.LoggedModelOutput(found[0].model_id, 0)])
    return str(found[0].model_id)


def export(settings: Settings, name: str, choice: str, folder: Path, register: str | None) -> str | None:
    """Returns the registered version's URI, if one was asked for."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Remove it, or choose another name.")
    if register is not None and (not register.strip() or set(register) & set("/:@")):
        raise InputError(f"--register: a model's name cannot be empty or hold '/', ':' or '@'; found {register!r}.")
    ledger = Ledger.open(database(settings), name)
    recipe = choose_recipe(ledger, files := Files(ledger), choice)
    (folder := folder.resolve()).parent.mkdir(parents=True, exist_ok=True)
    save_model(open_model(ledger, files, recipe), folder)
    if register is None:
        return None
    with connected(settings) as client:
        logged = client.get_logged_model(log_model(client, ledger, files, recipe))
        try:
            client.create_registered_model(register)
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        version = client.create_model_version(
            register, logged.artifact_location, logged.source_run_id, model_id=logged.model_id
        )
    return f"models:/{register}/{version.version}"
