import os
import shutil

import optuna
import pytest

from hpo.settings import MLFLOW_ENVIRONMENT
from tests.helpers import QUICK_MODELS, Place
from tests.servers import MlflowServer, Postgres

os.environ.update(MLFLOW_ENVIRONMENT)
for name in ("HPO_HOME", "OPTUNA_STORAGE", "MLFLOW_TRACKING_URI", "HPO_GRACE", "FORCE_COLOR"):
    os.environ.pop(name, None)
optuna.logging.set_verbosity(optuna.logging.ERROR)

SLOW_FIXTURES = {"bare", "finished", "postgres", "mlflow_server", "run", "sweep", "format_1", "three_cards"}


def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def empty_mlflow(tmp_path_factory):
    from mlflow import MlflowClient

    folder = tmp_path_factory.mktemp("empty")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        MlflowClient(f"sqlite:///{folder}/mlflow.db").search_experiments()
    return folder / "mlflow.db"


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """A place with no stores yet."""
    monkeypatch.chdir(tmp_path)
    place = Place(tmp_path)
    yield place
    place.close()


@pytest.fixture
def place(bare, empty_mlflow):
    """With MLflow's schema ready, which saves each test two seconds."""
    (bare.folder / "mlruns").mkdir()
    shutil.copy(empty_mlflow, bare.folder / "mlruns")
    return bare


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A finished regression sweep of three models, from an empty home. Tests must not change it."""
    place = Place(tmp_path_factory.mktemp("finished"))
    sweep = place.sweep_file(models=QUICK_MODELS, budget={"trials": 18}, data={"target_transform": "log"})
    place.summary = place.json("run", sweep)
    return place


@pytest.fixture(scope="session")
def postgres():
    server = Postgres("-c", "fsync=off").start()
    yield server
    server.close()


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory, empty_mlflow):
    folder = tmp_path_factory.mktemp("mlflow")
    server = MlflowServer(folder, f"sqlite:///{shutil.copy(empty_mlflow, folder)}").start()
    yield server
    server.stop()
