"""gc, delete, resuming with more, and completion."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hpo.errors import InputError
from tests.helpers import QUICK_LIGHTGBM


@pytest.fixture(params=["files", "server"])
def stores(request, place):
    if request.param == "server":
        place.env["MLFLOW_TRACKING_URI"] = request.getfixturevalue("mlflow_server").url
    place.name = f"{request.node.originalname[:12]}-{request.param}"
    return place


def test_gc_frees_spare_checkpoints_and_the_sweep_still_predicts_and_resumes(stores):
    name, sweep = stores.name, stores.sweep_file(name=stores.name, search={"pruning": False})
    stores.sweep(sweep, "--trials", 12)
    stores.call("predict", name, "t.csv", "-o", "before.csv")
    storage = stores.storage(name)
    kept = {*storage.result.ensemble.members, storage.ranked()[0].id}
    planned, done, again = (
        json.loads(stores.call("gc", name, "--keep", 1, "--json", *more)) for more in (["--dry-run"], [], [])
    )
    assert planned == done
    assert (done["checkpoints"], again["checkpoints"]) == (12 - len(kept), 0)
    assert done["bytes"] > 1000 * done["checkpoints"] > 0
    assert {t.id for t in storage.ranked() if stores.mlflow.list_artifacts(t.run_id, "checkpoint")} == kept
    stores.call("predict", name, "t.csv", "-o", "after.csv")
    assert Path("before.csv").read_text() == Path("after.csv").read_text()
    spare = next(trial for trial in storage.ranked() if trial.id not in kept)
    with pytest.raises(InputError, match="has dropped the checkpoint"):
        stores.call("predict", name, "t.csv", "-o", "out.csv", "--model", spare.name)
    stores.sweep(sweep, "--trials", 13)
    assert set(stores.storage(name).result.ensemble.members) <= {*kept, max(stores.storage(name).trials)}


def test_delete_asks_then_frees_the_name_and_leaves_other_sweeps(stores):
    name, sweep = stores.name, stores.sweep_file(name=stores.name, budget={"trials": 1})
    stores.sweep(sweep)
    stores.sweep(sweep, "--name", f"{name}2")
    run_id = stores.storage(name).ranked()[0].run_id
    with pytest.raises(InputError, match="Nothing was deleted"):
        stores.call("delete", name)
    stores.call("delete", name, "--yes")
    assert [found["sweep"] for found in json.loads(stores.call("list", "--json"))] == [f"{name}2"]
    assert stores.mlflow.get_experiment_by_name(name) is None
    assert not stores.mlflow.list_artifacts(run_id)
    assert not [path for path in (stores.settings.home / "artifacts" / name).rglob("*") if path.is_file()]
    assert stores.sweep(sweep, "--metric", "mae")["trials"]["complete"] == 1
    assert len(stores.mlflow_runs(name)) == len(stores.mlflow_runs(f"{name}2")) == 1


def test_delete_spares_a_registered_model_and_other_peoples_runs(stores):
    name = stores.name + "-registered"
    stores.sweep(stores.sweep_file(name=name, budget={"trials": 1}))
    uri = json.loads(stores.call("export", name, "model", "--register", name, "--json"))["registered"]
    theirs = stores.mlflow.create_run(stores.storage(name).runs.experiment).info.run_id
    assert uri in stores.call("delete", name, "--yes")
    assert stores.mlflow.get_run(theirs).info.lifecycle_stage == "active"
    code = f"import mlflow, pandas; print(len(mlflow.pyfunc.load_model({uri!r}).predict(pandas.read_csv('t.csv'))))"
    assert stores.script(code, MLFLOW_TRACKING_URI=stores.settings.tracking) == "300\n"
    assert not (stores.folder / "mlflow.db").exists()


def test_resuming_with_a_wider_space_and_another_model_keeps_the_history(place):
    def space(leaves):
        return {"space": QUICK_LIGHTGBM["space"] | {"num_leaves": leaves}}

    place.sweep(place.sweep_file(models={"lightgbm": space([4, 8])}, search={"method": "grid"}))
    before = place.storage().ranked()
    place.sweep(place.sweep_file(models={"tree": None, "lightgbm": space([16, 8, 4])}, search={"method": "grid"}))
    assert all(trial in place.storage().ranked() for trial in before)
    assert [trial.params["num_leaves"] for trial in place.optuna_trials("lightgbm")] == [4, 8, 16]
    assert len(place.mlflow_runs()) == 4


def test_greedy_search_runs_to_its_end_across_workers(place):
    space = {"max_depth": [1, 3, 5], "min_samples_leaf": [1, 10, 60]}
    place.run("run", place.sweep_file(models={"tree": {"space": space}}, search={"method": "greedy"}), "--workers", 3)
    trials = sorted(place.storage().ranked(), key=lambda trial: trial.id)
    depth = min(trials[:3], key=lambda trial: trial.score).params["max_depth"]
    assert [(t.params["max_depth"], t.params["min_samples_leaf"]) for t in trials] == [
        (1, 1),
        (3, 1),
        (5, 1),
        (depth, 10),
        (depth, 60),
    ]


def test_a_sweep_from_a_newer_version_is_refused(place):
    place.run("submit", place.sweep_file())
    with (storage := place.storage()).locked():
        sweep = storage.sweep
        storage.put("sweep", sweep.model_copy(update={"format": sweep.format + 1}))
    assert "newer version" in place.run("status", "s", code=2).stderr


@pytest.mark.parametrize(
    ("words", "expected"), [("hpo rep", "report"), ("hpo status ", "s"), ("hpo run x --tri", "--trials")]
)
def test_bash_completes_commands_options_and_sweeps(finished, words, expected):
    script = f"""eval "$(_HPO_COMPLETE=source_bash hpo)"; COMP_WORDS=({words}); COMP_CWORD={words.count(" ")}
        _hpo_completion hpo; echo "${{COMPREPLY[@]}}" """
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-c", script], cwd=finished.folder, env=env, capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == [expected]
