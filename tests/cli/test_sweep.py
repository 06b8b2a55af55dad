"""One finished sweep, seen through every command and through both stores' own APIs."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from hpo.errors import InputError
from tests.helpers import QUICK_MODELS, Place, make_frame


def test_run_reports_its_budget_its_best_trial_and_an_estimate(finished):
    summary = finished.summary
    assert (summary["sweep"], summary["task"], summary["metric"]) == ("s", "regression", "rmse")
    assert summary["trials"]["complete"] + summary["trials"]["pruned"] == 18
    assert summary["trials"]["failed"] == summary["trials"]["running"] == 0
    assert all(model["trials"]["complete"] for model in summary["models"])
    assert 1 < summary["estimate"]["low"] < summary["estimate"]["score"] < summary["estimate"]["high"] < 8
    assert json.loads(finished.call("status", "s", "--json")) == summary | {"seconds_left": None}


def test_the_reading_commands_agree(finished):
    trials, best = json.loads(finished.call("trials", "s", "--json")), json.loads(finished.call("best", "s", "--json"))
    assert (
        best["score"]
        == min(t["score"] for t in trials if t["state"] == "complete")
        == finished.summary["best"]["score"]
    )
    assert json.loads(finished.call("list", "--json")) == json.loads(finished.call("compare", "s", "--json"))
    name = f"{best['model']}/{best['number']}"
    assert all(
        name in finished.call(*command) for command in (["list"], ["best", "s"], ["trials", "s"], ["compare", "s"])
    )
    assert "95% interval" in finished.call("status", "s")
    with pytest.raises(InputError, match=r"no sweep 'S'.* Did you mean 's'"):
        finished.call("status", "S")


def test_optuna_reads_back_every_trial_with_its_curve_and_its_link(finished):
    ours = {(t["model"], t["number"]): t for t in json.loads(finished.call("trials", "s", "--json"))}
    for model in QUICK_MODELS:
        for trial in finished.optuna_trials(model):
            mine = ours.pop((model, trial.number))
            assert (trial.state.name.lower(), trial.value) == (mine["state"], mine["score"])
            assert trial.params
            assert trial.params.items() <= mine["params"].items()
            assert trial.intermediate_values
            assert f"/runs/{mine['run_id']}" in trial.user_attrs["mlflow_run"]
            assert trial.datetime_start < trial.datetime_complete
    assert not ours


def test_mlflow_has_every_trial_under_its_study_with_curves_and_checkpoints(finished, tmp_path):
    client, runs = finished.mlflow, {run.info.run_id: run for run in finished.mlflow_runs()}
    studies = {run.info.run_id: run.info.run_name for run in finished.mlflow_runs(kind="study")}
    y, folds = make_frame()["y"].to_numpy(), np.load(next(finished.folder.glob("mlruns/work/*/table/fold.npy")))[0]
    for trial in json.loads(finished.call("trials", "s", "--json")):
        run = runs.pop(trial["run_id"])
        assert studies[run.data.tags["mlflow.parentRunId"]] == trial["model"]
        assert (run.data.tags["state"], run.data.tags["device"]) == (trial["state"], "cpu")
        assert run.data.params["learning_rate"] == str(trial["params"]["learning_rate"])
        assert len(client.get_metric_history(trial["run_id"], "fold0/train_loss")) > 3
        curve = client.get_metric_history(trial["run_id"], "fold0/valid_loss")
        assert min(point.value for point in curve) == pytest.approx(run.data.metrics["fold0/score"])
        if trial["state"] == "pruned":
            assert (run.info.status, "score" in run.data.metrics) == ("KILLED", False)
            continue
        assert "checkpoint/fold2.safetensors" in {
            file.path for file in client.list_artifacts(trial["run_id"], "checkpoint")
        }
        # The score is in the target's own units, though the models trained on its log.
        stored = load_file(client.download_artifacts(trial["run_id"], "predictions.safetensors", str(tmp_path)))
        by_fold = [np.sqrt(((np.exp(stored["out_of_fold"]) - y)[folds == k] ** 2).mean()) for k in range(3)]
        assert run.data.metrics["score"] == trial["score"] == pytest.approx(np.mean(by_fold))
    assert not runs


def test_the_sweep_records_its_spec_hash_seed_versions_and_estimate(finished, tmp_path):
    (run,) = finished.mlflow_runs(kind="sweep")
    assert (run.data.params["seed"], run.data.params["data_hash"]) == ("0", finished.summary["data_hash"])
    assert run.data.tags["version.numpy"] == np.__version__
    assert run.data.metrics["estimate/score"] == finished.summary["estimate"]["score"]
    with open(finished.mlflow.download_artifacts(run.info.run_id, "sweep.json", str(tmp_path))) as file:  # noqa: PTH123
        assert json.load(file)["spec"]["metric"] == "rmse"


def predict(place, folder, *options):
    make_frame(seed=1).drop(columns="y").to_csv(folder / "new.csv", index=False)
    place.call("predict", "s", folder / "new.csv", "-o", folder / "out.csv", *options)
    return pd.read_csv(folder / "out.csv", dtype={"id": str})


def test_predictions_are_good_and_the_ensemble_is_its_members_blend(finished, tmp_path):
    out, truth = predict(finished, tmp_path), make_frame(seed=1)
    assert list(out) == ["id", "y"]
    assert list(out["id"]) == list(truth["id"])
    assert np.sqrt(((out["y"] - truth["y"]) ** 2).mean()) < finished.summary["estimate"]["high"] * 1.2
    members = finished.summary["ensemble"]
    blend = sum(m["weight"] * np.log(predict(finished, tmp_path, "--model", m["trial"])["y"]) for m in members)
    np.testing.assert_allclose(out["y"], np.exp(blend))
    best = finished.summary["best"]
    named = predict(finished, tmp_path, "--model", f"{best['model']}/{best['number']}")
    assert predict(finished, tmp_path, "--model", "best").equals(named)


def test_a_home_that_was_moved_and_lost_its_working_files_predicts_the_same(finished, tmp_path):
    shutil.copytree(finished.folder / "mlruns", tmp_path / "mlruns", ignore=shutil.ignore_patterns("work"))
    assert predict(Place(tmp_path), tmp_path).equals(predict(finished, tmp_path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--proba"], "is a regression"),
        (["--model", "mlp/999"], "no complete trial mlp/999"),
        (["--model", "xgbost"], "Did you mean 'xgboost'"),
        (["--decimal", "x"], "--decimal: expected"),
    ],
)
def test_predict_explains_bad_options(finished, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        predict(finished, tmp_path, *options)
