"""A home can be copied, moved or made read-only, and commands then use that folder and no other."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlparse

import numpy as np
import pandas as pd
import pytest
import requests

from hpo.errors import InputError
from hpo.storage.artifact_store import ArtifactStore
from hpo.storage.folder import SweepFolder
from hpo.storage.records import FORMAT
from hpo.storage.relocation import local_path
from tests.helpers import PATIENCE, Place, free_port, until
from tests.servers import answers, missing
from tests.storage.tools import check_tracked, contents, tables_in

LOAD_MODELS = """
import sys, mlflow, pandas
for uri in sys.argv[1:]:
    print(mlflow.pyfunc.load_model(uri).predict(pandas.read_csv("t.csv")).y.round(6).tolist())
"""


def addresses(place):
    """Return every path that MLflow holds for the sweep `s`."""
    client = place.mlflow
    experiment = client.get_experiment(place.storage().runs.experiment)
    uris = [experiment.artifact_location]
    uris += [run.info.artifact_uri for run in client.search_runs([experiment.experiment_id])]
    uris += [model.artifact_location for model in client.search_logged_models([experiment.experiment_id])]
    for version in client.search_model_versions():
        uris += [version.source, client.get_model_version_download_uri(version.name, version.version)]
    return [local_path(uri) for uri in uris]


def test_commands_on_a_copy_change_only_the_copy(home, tmp_path, run):
    before = contents(home)
    copy = home.copy(tmp_path / "b 100%")
    run(copy, trials=8)
    copy.call("export", "s", "model", "--register", "m")
    assert json.loads(copy.call("gc", "s", "--keep", 1, "--json"))["checkpoints"] > 0
    assert all(path.is_relative_to(copy.folder) for path in addresses(copy))
    copy.call("delete", "s", "--yes")
    assert not tables_in(copy.folder)
    assert contents(home) == before


def test_delete_as_the_first_command_on_a_copy_leaves_the_original(home, tmp_path):
    before = contents(home)
    copy = home.copy(tmp_path / "b")
    copy.call("delete", "s", "--yes")
    assert not tables_in(copy.folder)
    assert contents(home) == before


def test_a_copy_without_its_artifacts_never_falls_back_on_the_originals(home, tmp_path):
    before = contents(home)
    copy = home.copy(tmp_path / "b")
    shutil.rmtree(copy.settings.home / "artifacts")
    with pytest.raises(InputError, match="Cannot find the checkpoint of"):
        copy.predict()
    copy.call("delete", "s", "--yes")
    assert contents(home) == before


def test_with_mlflows_database_elsewhere_files_are_deleted_only_through_their_home(bare, postgres, tmp_path, run):
    stores = {"OPTUNA_STORAGE": postgres.new_database(), "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/db/mlflow.db"}
    (tmp_path / "a").mkdir()
    first = Place(tmp_path / "a", stores)
    run(first)
    with pytest.raises(InputError, match=r"Nothing was deleted.*outside the home"):
        Place(tmp_path / "other", stores).call("delete", "s", "--yes")
    moved = first.move(tmp_path / "b")
    run(moved, trials=5)
    assert all(path.is_relative_to(moved.folder) for path in addresses(moved))
    moved.call("delete", "s", "--yes")
    assert not tables_in(tmp_path)


def test_a_moved_home_resumes_and_leaves_nothing_at_the_old_path(home, tmp_path, run):
    predictions = home.predict()
    moved = home.move(tmp_path / "b")
    assert moved.predict() == predictions
    storage = run(moved, trials=6)
    check_tracked(moved)
    assert all(moved.mlflow.list_artifacts(trial.run_id, "checkpoint") for trial in storage.ranked())
    assert not home.folder.exists()


def test_a_moved_home_works_on_a_read_only_mount_for_hpo_and_for_mlflow(home, tmp_path):
    if subprocess.run(["sh", "-c", "unshare -rm true"], capture_output=True, check=False).returncode:
        missing("a mount namespace, for a read-only mount")
    home.call("predict", "s", home.folder / "t.csv", "-o", "expected.csv")
    model_uris = f"models:/m/1 runs:/{home.storage().runs.sweep}/model"
    moved = home.move(tmp_path / "b")
    moved.call("list")
    # This one is somewhere new, and has lost its working files and SQLite's index of its log.
    archive = moved.copy(tmp_path / "archive")
    shutil.rmtree(archive.settings.home / "work")
    for index in archive.folder.rglob("*-shm"):
        index.unlink()
    shutil.copy(moved.folder / "t.csv", tmp_path)
    Path("load.py").write_text(LOAD_MODELS)
    Path("use.py").write_text(
        """if True:
        import contextlib, hpo
        from hpo.cli import app
        for command in ("list", "predict s t.csv -o out.csv", "export s model", "report s", "gc s --dry-run"):
            app([*command.split(), "--home", "archive/mlruns"], standalone_mode=False)
        for command in ("delete s --yes", "stop s", "submit b/s.yaml", "export s other --register m"):
            try:
                app([*command.split(), "--home", "archive/mlruns"], standalone_mode=False)
            except hpo.HpoError as error:
                print("refused:", error)
        """
    )
    script = f"""for folder in b archive; do mount --bind $folder $folder; mount -o remount,bind,ro $folder; done
        {sys.executable} use.py
        MLFLOW_TRACKING_URI={moved.settings.tracking} {sys.executable} load.py {model_uris}"""
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-ec", script], capture_output=True, text=True, check=False, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    expected = pd.read_csv("expected.csv").y
    assert pd.read_csv("out.csv").y.equals(expected)
    assert Path("model/MLmodel").exists()
    assert Path("s.html").exists()
    assert ["is read-only" in line for line in lines if line.startswith("refused:")] == [True] * 4
    for line in lines[-2:]:
        np.testing.assert_allclose(json.loads(line), expected, atol=1e-5)


def test_the_uis_serve_a_home_mounted_read_only_elsewhere_and_end_when_hpo_is_killed(home, tmp_path):
    if subprocess.run(["sh", "-c", "unshare -rm true"], capture_output=True, check=False).returncode:
        missing("a mount namespace, for a read-only mount")
    run_id = home.storage().ranked()[0].run_id
    home.move(tmp_path / "b")
    script = f"""mkdir mounted; mount --bind b mounted; mount -o remount,bind,ro mounted
        exec {sys.executable} -m hpo ui --json --home mounted/mlruns --mlflow-port {free_port()} \
            --dashboard-port {free_port()} >urls.json"""
    process = subprocess.Popen(["unshare", "-rm", "sh", "-ec", script])
    try:
        announced = tmp_path / "urls.json"
        urls = json.loads(until(lambda: announced.exists() and announced.read_text(), 180))
        mlflow = f"http://{urlparse(urls['mlflow']).netloc}"
        wanted = {"run_id": run_id, "path": "checkpoint/checkpoint.json"}
        assert "family" in requests.get(f"{mlflow}/get-artifact", wanted, timeout=PATIENCE).json()
        assert len(requests.get(f"{urls['optuna']}/api/studies", timeout=PATIENCE).json()["study_summaries"]) == 2
    finally:
        process.kill()
        process.wait()
    until(lambda: not answers(f"{mlflow}/health") and not answers(f"{urls['optuna']}/api/studies"))


def test_a_checkpoint_stays_readable_while_another_process_publishes_it(home):
    storage = home.storage()
    folder = SweepFolder(storage)
    files = ArtifactStore(folder)
    trial = storage.ranked()[0]
    published = files.checkpoint(trial)
    shutil.copytree(published, folder.trial_folder(trial.id) / "checkpoint")
    as_last_seen = replace(trial, run_id=None)
    found_before = files.checkpoint(as_last_seen)
    folder.release(trial)
    assert sorted(path.name for path in found_before.iterdir()) == sorted(path.name for path in published.iterdir())
    assert files.checkpoint(as_last_seen) == published


def check_predicts_as_expected(place, models=None):
    expected = pd.read_csv(place.folder / "expected.csv")
    for model in models or expected:
        place.call("predict", "s", place.folder / "t.csv", "-o", "out.csv", "--model", model)
        np.testing.assert_allclose(pd.read_csv("out.csv").y, expected[model], rtol=1e-4)


def test_a_home_in_format_1_is_relocated_by_reading_and_upgraded_by_resuming(format_1):
    summary = json.loads(format_1.call("status", "s", "--json"))
    ensemble = format_1.predict()
    assert all(path.is_relative_to(format_1.folder) for path in addresses(format_1))
    assert "hpo_sweep_attributes" not in format_1.storage().database.tables()

    format_1.storage().upgrade()
    assert format_1.storage().sweep.format == FORMAT
    assert json.loads(format_1.call("status", "s", "--json")) == summary
    assert format_1.predict() == ensemble

    sweep = json.loads((format_1.folder / "s.yaml").read_text())
    sweep["models"] = {"linear": {"space": {"degree": [1, 2]}}}
    (format_1.folder / "s.yaml").write_text(json.dumps(sweep))
    assert format_1.json("run", "s.yaml", "--workers", 1)["trials"]["complete"] == 8
    check_tracked(format_1)
    check_predicts_as_expected(format_1, ["tree", "forest"])
    format_1.call("delete", "s", "--yes")
    assert not tables_in(format_1.folder)
    assert format_1.mlflow.get_experiment_by_name("s") is None
