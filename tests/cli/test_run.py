"""Starting, stopping and resuming `hpo run`."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import torch

from hpo.errors import InputError
from hpo.runtime.connect import connect
from hpo.tabular.submission import submit_table
from tests.helpers import PATIENCE, QUICK_MODELS, ROOT, Place, alive, children, make_frame, prepared, until


def test_one_worker_and_a_trial_budget_repeat_exactly(place):
    sweep = place.sweep_file(models=QUICK_MODELS, budget={"trials": 16})
    runs = [place.start("run", sweep, "--workers", 1, "--name", name) for name in ("a", "b")]
    assert [run.wait(120) for run in runs] == [0, 0]
    first, second = (
        [(t.name, t.state, t.params, t.score) for t in place.storage(name).trials.values()] for name in "ab"
    )
    assert first == second
    assert place.storage("a").result.estimate == place.storage("b").result.estimate


def test_ctrl_c_keeps_finished_trials_and_the_same_command_resumes(place):
    place.env = {"PYTHONPATH": str(ROOT / "tests/stand_in"), "STAND_IN": "0"}
    command = ("run", place.sweep_file(budget={"trials": 8}), "--workers", 2, "--json")
    process = place.start(*command, STAND_IN_HANG_AFTER="2")
    before = place.wait_for(lambda storage: len(found := storage.trials.having("complete")) >= 2 and found)
    started = children(process.pid)
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE) == 130
    assert json.load(process.stdout)["trials"]["running"] == 0
    until(lambda: not any(map(alive, started)))
    assert len(place.storage().trials.having("complete", "pruned")) < 8
    assert "Wrote 300 rows" in place.run("predict", "s", "t.csv", "-o", "out.csv").stdout

    place.run(*command)
    storage = place.storage()
    assert len(storage.trials.having("complete", "pruned")) == len(storage.trials) == len(place.mlflow_runs()) == 8
    assert all(storage.trials[trial.id].score == trial.score for trial in before)
    place.run(*command)
    assert len(place.storage().trials) == 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"metric": "mae"}, "metric was rmse and is now mae"),
        ({"validation__folds": 3}, "folds was 5 and is now 3"),
        ({"target": "a"}, "target was y and is now a"),
        ({"seed": 1}, "seed .* was 0 and is now 1"),
        ({"data__drop": ["b"]}, "the data differs"),
        ({"content": make_frame(n=299)}, "300 rows then, 299 now"),
        ({"content": make_frame(seed=1)}, "other values"),
    ],
)
def test_resuming_with_something_else_is_refused_and_names_it(bare, change, message):
    database = connect(bare.settings)
    submit_table(database, prepared(bare.folder, make_frame()), None)
    submit_table(database, prepared(bare.folder, make_frame().to_csv(index=False, sep=";"), budget__trials=9), None)
    with pytest.raises(InputError, match=message):
        submit_table(database, prepared(bare.folder, **{"content": make_frame()} | change), None)


def test_when_the_first_trials_all_fail_the_run_stops_and_shows_why(place):
    (place.folder / "lightgbm.py").write_text("raise OSError('libgomp.so.1: cannot open shared object file')")
    said = place.run("run", place.sweep_file(budget={"time": "10m"}), code=1, PYTHONPATH=str(place.folder)).stderr
    assert "No trial of 's' completed" in said
    assert "OSError: libgomp" in said
    runs = place.mlflow_runs()
    assert 3 <= len(runs) <= 4 + os.cpu_count()
    assert {run.info.status for run in runs} == {"FAILED"}
    assert [file.path for file in place.mlflow.list_artifacts(runs[0].info.run_id)] == ["traceback.txt"]


def test_a_grid_runs_to_its_end_and_a_diverged_cell_is_pruned_with_its_reason(place):
    models = {"mlp": {"space": {"optimizer": "sgd", "learning_rate": [0.01, 1e5], "layers": ["8", "8-4"], "epochs": 9}}}
    summary = place.json("run", place.sweep_file(models=models, search={"method": "grid"}), "--workers", 1)
    assert summary["trials"] == {"complete": 2, "pruned": 2, "failed": 0, "running": 0}
    pruned = [trial for trial in place.optuna_trials("mlp") if trial.state.name == "PRUNED"]
    assert [(t.params["learning_rate"], t.user_attrs["reason"][:8]) for t in pruned] == [(1e5, "diverged")] * 2


def test_a_trial_too_long_for_the_budget_is_cut_short_and_delivered(place):
    summary = place.json("run", place.sweep_file(models={"mlp": {"space": {"epochs": 10**7}}}), "--time", "5s")
    assert summary["best"]["shrunk"]
    assert summary["estimate"]


def test_even_a_budget_shorter_than_start_up_delivers_a_model(place):
    assert place.json("run", place.sweep_file(), "--time", "0.1s")["trials"]["complete"] == 1


def test_classes_come_back_as_given_and_test_rows_choose_nothing(place):
    sweep = place.sweep_file("binary", metric="f1", budget={"trials": 3}, data={"test": "test.csv"})
    test = make_frame("binary", seed=1)
    test.to_csv("test.csv", index=False)
    summary = place.json("run", sweep, "--workers", 1)
    place.call("predict", "s", "test.csv", "-o", "labels.csv")
    place.call("predict", "s", "test.csv", "-o", "p.parquet", "--proba")
    said, right = pd.read_csv("labels.csv")["y"] == "yes", test["y"] == "yes"
    assert summary["test"]["score"] == pytest.approx(2 * (said & right).sum() / (said.sum() + right.sum()))
    assert summary["test"]["score"] > 0.8
    probabilities = pd.read_parquet("p.parquet")
    assert list(probabilities) == ["id", "no", "yes"]
    np.testing.assert_allclose(probabilities["no"] + probabilities["yes"], 1)

    test.assign(y=np.where(right, "no", "yes")).to_csv("test.csv", index=False)
    flipped = place.json("run", sweep, "--workers", 1, "--name", "flipped")
    assert (flipped["ensemble"], flipped["estimate"]) == (summary["ensemble"], summary["estimate"])
    assert flipped["test"]["score"] < 0.2


def test_a_terminal_gets_the_live_table_and_a_pipe_gets_plain_lines(place):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "hpo", "run", place.sweep_file("multiclass"), "--time", "10m", "--trials", "2"]
    with subprocess.Popen(command, stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        screen, give_up = b"", time.time() + PATIENCE
        while b"Next: hpo predict" not in screen and time.time() < give_up:
            screen += os.read(ours, 65536)
    os.close(ours)
    assert all(part in screen for part in (b"\x1b[", b"s left", b"best log_loss"))
    piped = place.run("run", "s.yaml", "--trials", 3).stderr
    assert "best log_loss: lightgbm" in piped
    assert "\x1b" not in piped


def test_user_errors_exit_2_and_leave_nothing_behind(bare):
    bare.sweep_file()
    assert "Did you mean 'colour'" in bare.run("run", "t.csv", "--target", "color", code=2).stderr
    (bare.folder / "header.csv").write_text("a,y\n")
    assert "has no rows" in bare.run("run", "header.csv", "--target", "y", code=2).stderr
    assert "--target" in bare.run("run", "t.csv", code=2).stderr
    assert "no sweep 'x'" in bare.run("status", "x", code=2).stderr
    assert not (bare.folder / "mlruns").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_an_error(bare):
    assert "no usable GPU" in bare.run("run", bare.sweep_file(), "--device", "cuda", code=2).stderr


def test_init_writes_a_file_that_check_accepts_and_never_overwrites(bare):
    bare.sweep_file("binary")
    bare.run("init", "t.csv", "--target", "Y")
    found = bare.json("check", "t.yaml")
    assert (found["rows"], found["task"], found["target"]) == (300, "binary", "y")
    assert {name: column["kind"] for name, column in found["columns"].items()} == {
        "id": "ignored", "a": "numeric", "b": "numeric", "colour": "categorical", "shop": "categorical"
    }  # fmt: skip
    assert "exists" in bare.run("init", "t.csv", "--target", "y", code=2).stderr


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_workers_respect_affinity():
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    code += "from hpo.runtime.pool import ProcessPool, Workload\n"
    code += "with ProcessPool(None, 'cpu', Workload()) as pool: print(len(pool.slots))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "1\n"


def test_help_loads_no_heavy_library():
    code = "import sys, hpo.cli; print(*{'numpy', 'pydantic', 'sqlalchemy', 'optuna', 'mlflow'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_an_empty_home_lists_nothing(tmp_path):
    assert Place(tmp_path).call("list", "--json") == "[]\n"


def test_a_resumed_sweep_restores_its_deleted_experiment_and_never_writes_to_another_mlflow(place, empty_mlflow):
    sweep = place.sweep_file()
    place.run("run", sweep, "--trials", 1)
    place.mlflow.delete_experiment(place.storage().runs.experiment)
    other = f"sqlite:///{shutil.copy(empty_mlflow, place.folder / 'other.db')}"
    assert "tracked in another MLflow" in place.run("run", sweep, "--trials", 2, "--tracking-uri", other).stderr
    place.run("run", sweep, "--trials", 2)
    assert len(place.mlflow_runs()) == 2
