import shutil

import pytest

from tests.helpers import ROOT, Place, warm_pool
from tests.storage.tools import Runner


@pytest.fixture(scope="package")
def run():
    return Runner(warm_pool())


@pytest.fixture(scope="package")
def template(tmp_path_factory, run):
    """A home that hpo made, with the finished sweep `s` and its registered model. Tests use copies of it."""
    place = Place(tmp_path_factory.mktemp("template"))
    run(place)
    place.call("export", "s", place.folder / "exported", "--register", "m")
    return place


@pytest.fixture
def home(template, tmp_path, monkeypatch):
    """A copy of the template, which has been used where it now is."""
    monkeypatch.chdir(tmp_path)
    place = template.copy(tmp_path / "a")
    place.call("list")
    yield place
    place.close()


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    """The home that version 0.1.0 wrote, somewhere else than where it wrote it."""
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(ROOT / "tests/stored/format-1.tar.xz", tmp_path / "old", filter="data")
    place = Place(tmp_path / "old")
    yield place
    place.close()


@pytest.fixture
def on_servers(bare, postgres, mlflow_server):
    """A place whose stores are an empty PostgreSQL database and an MLflow server."""
    bare.env = {"OPTUNA_STORAGE": postgres.new_database(), "MLFLOW_TRACKING_URI": mlflow_server.url}
    return bare
