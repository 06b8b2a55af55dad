"""Installing the project and an exported model into new environments. These need pip's index."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import requests

from tests.helpers import PATIENCE, QUICK_LIGHTGBM, QUICK_MODELS, ROOT, free_port, make_frame, until


def call(*command, cwd=None):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(python, *arguments):
    return call(sys.executable, "-m", "pip", "--python", python, *arguments)


def environment(folder, *, borrow):
    """With `borrow` it sees the libraries installed here, but not this project, whose path hook is not run there."""
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    if borrow:
        (next(folder.glob("lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "bin/python"
    assert call(python, "-I", "-c", "import importlib.util as u; print(u.find_spec('hpo'))") == "None\n"
    return python


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("hpo", "trainers"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All"],
    ):
        call("git", *command, cwd=folder)
    return folder


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_it_installs_and_runs_a_sweep_outside_the_checkout(way, repository, place):
    python, source = environment(place.folder / "env", borrow=True), f"git+{repository.as_uri()}"
    if way == "wheel":
        pip(python, "wheel", "--no-deps", "--wheel-dir", place.folder, repository)
        source = next(place.folder.glob("hpo_sweeps-*.whl"))
    pip(python, "install", "--no-deps", "--ignore-installed", source)
    assert next(place.folder.glob("env/lib/*/site-packages/hpo/py.typed"))
    sweep = place.sweep_file(models=QUICK_MODELS, budget={"trials": 3})
    assert json.loads(call(python.with_name("hpo"), "run", sweep, "--json"))["trials"]["complete"] == 3
    assert "Wrote s.html" in call(python.with_name("hpo"), "report", "s")


def new_rows():
    rows = make_frame(n=40, seed=1).drop(columns="y").assign(a=np.arange(40) - 20)  # whole numbers where floats were
    rows.loc[0, "shop"], rows.loc[1, ["colour", "shop", "b"]] = "unseen", None
    rows.to_csv("new.csv", index=False)
    return rows


def test_a_lightgbm_winner_loads_and_serves_with_only_its_own_requirements(place):
    place.sweep(place.sweep_file("multiclass", models={"lightgbm": QUICK_LIGHTGBM}, budget={"trials": 3}))
    place.run("export", "s", "model")
    assert "not an empty folder" in place.run("export", "s", "model", code=2).stderr
    rows = new_rows()
    place.call("predict", "s", "new.csv", "-o", "labels.csv")
    place.call("predict", "s", "new.csv", "-o", "proba.csv", "--proba")
    labels, proba = pd.read_csv("labels.csv").y, pd.read_csv("proba.csv").drop(columns="id")
    shutil.rmtree(place.settings.home)

    python = environment(place.folder / "env", borrow=False)
    pip(python, "install", "--no-compile", "--requirement", "model/requirements.txt")
    installed = {package["name"].lower() for package in json.loads(pip(python, "list", "--format", "json"))}
    assert not installed & {"torch", "xgboost", "optuna", "hpo-sweeps"}
    code = "import mlflow, pandas; model = mlflow.pyfunc.load_model('model')\n"
    code += "print(model.predict(pandas.read_csv('new.csv'), params={'proba': True}).to_json(double_precision=15))"
    pd.testing.assert_frame_equal(pd.DataFrame(json.loads(place.script(code, python))).reset_index(drop=True), proba)

    port, env = free_port(), os.environ | {"PATH": f"{python.parent}:{os.environ['PATH']}"}
    command = [
        python.with_name("mlflow"),
        "models",
        "serve",
        "-m",
        "model",
        "--env-manager",
        "local",
        "-h",
        "127.0.0.1",
        "-p",
        str(port),
    ]
    server = subprocess.Popen(command, env=env, start_new_session=True)
    try:
        until(lambda: answers(f"http://127.0.0.1:{port}/ping"))
        records = {"dataframe_records": json.loads(rows.to_json(orient="records"))}
        for body in (
            {"json": records},
            {"data": Path("new.csv").read_bytes(), "headers": {"Content-Type": "text/csv"}},
        ):
            reply = requests.post(f"http://127.0.0.1:{port}/invocations", timeout=PATIENCE, **body).json()
            assert [row["y"] for row in reply["predictions"]] == list(labels), reply
    finally:
        os.killpg(server.pid, 9)
        server.wait()


def answers(url):
    try:
        return requests.get(url, timeout=2).ok
    except requests.RequestException:
        return False


def test_the_logged_model_and_each_kind_of_member_run_without_the_project(place):
    shutil.copy(ROOT / "sweeps/own_net.py", place.folder)
    own = {
        "net": {"trainer": "own_net.Net", "space": {"epochs": 2}},
        "near": {"estimator": "sklearn.neighbors.KNeighborsRegressor"},
    }
    sweep = place.sweep_file(
        models=QUICK_MODELS | own | {"tree": None}, search={"method": "grid"}, data={"target_transform": "log"}
    )
    place.run("run", sweep)
    new_rows()
    uris = {"ensemble": f"runs:/{place.storage().runs.sweep}/model"}
    needs = {
        "mlp": {"torch"},
        "xgboost": {"xgboost"},
        "tree": set(),
        "net": {"torch"},
        "near": {"scikit-learn", "skops"},
    }
    for model, expected in needs.items():
        place.call("export", "s", uris.setdefault(model, f"exported/{model}"), "--model", model)
        lines = Path(uris[model], "requirements.txt").read_text().split()
        assert {line.split("==")[0] for line in lines} == {
            "mlflow",
            "numpy",
            "pandas",
            "pyarrow",
            "pydantic",
            "safetensors",
            *expected,
        }
        assert not any("+" in line for line in lines)
    for model in uris:
        place.call("predict", "s", "new.csv", "-o", f"{model}.csv", "--model", model)
    Path("own_net.py").unlink()
    code = f"""
        import mlflow, numpy, pandas
        for model, uri in {uris}.items():
            predicted = mlflow.pyfunc.load_model(uri).predict(pandas.read_csv("new.csv"))
            numpy.testing.assert_allclose(predicted.y, pandas.read_csv(model + ".csv").y, rtol=1e-6)
            print(model)
        """
    python = environment(place.folder / "env", borrow=True)
    assert place.script(code, python, MLFLOW_TRACKING_URI=place.settings.tracking).split() == list(uris)
