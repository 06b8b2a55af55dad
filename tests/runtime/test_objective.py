"""The service runs an objective that has no table, and decides each trial's outcome in one place."""

import json
import math
from pathlib import Path

import pytest
from optuna.trial import TrialState

from hpo.runtime.trial import Job, run_trial
from hpo.storage.trials import Goal
from tests.helpers import ROOT
from tests.runtime.toy import CENTRE, N_STEPS


def test_an_objective_with_no_table_runs_through_the_worker_into_optuna_and_mlflow(place):
    printed = json.loads(place.script("from tests.runtime.toy import main; main('mlruns')", PYTHONPATH=str(ROOT)))
    summary = printed["summary"]
    counts = summary["trials"]
    assert counts["complete"] + counts["pruned"] == 16
    assert counts["pruned"] > 0
    assert counts["failed"] == 1
    assert (summary["metric"], summary["shape"]) == ("distance", "round")

    in_optuna = [trial for trial in place.optuna_trials("walk", "bowl") if trial.state == TrialState.COMPLETE]
    assert len(in_optuna) == counts["complete"]
    for trial in in_optuna:
        x = trial.params["x"]
        assert trial.values == pytest.approx([abs(x - CENTRE), x])
        assert len(trial.intermediate_values) == N_STEPS
    best = summary["best"]
    assert best["score"] == min(trial.values[0] for trial in in_optuna) < 0.05
    assert summary["ensemble"] == [{"trial": f"walk/{best['number']}", "weight": 1.0}]

    client = place.mlflow
    runs = {run.info.run_name: run for run in place.mlflow_runs("bowl")}
    assert len(runs) == 17
    assert runs["walk/0"].data.tags["reason"] == "ValueError: fell off the rim"
    path = sorted((point.step, point.value) for point in client.get_metric_history(best["run_id"], "path"))
    assert path == [(step, pytest.approx(best["score"] * N_STEPS / step)) for step in (1, 2, 3)]
    [sweep_run] = place.mlflow_runs("bowl", "sweep")
    assert sweep_run.data.params["shape"] == "round"
    assert place.storage("bowl").result.published

    # Neither the worker nor its training process has loaded any code for tables.
    in_trial = Path(client.download_artifacts(best["run_id"], "modules.json", str(place.folder))).read_text()
    assert printed["table_modules"] == json.loads(in_trial) == []


class Returning:
    def __init__(self, scores):
        self.scores = scores

    def load(self):
        pass

    def __call__(self, trial):
        trial.report(0.5)
        return self.scores


@pytest.mark.parametrize("scores", [[], [1.0], [1.0, 2.0, 3.0], [1.0, math.nan], [math.inf, 1.0]])
def test_a_trial_fails_unless_it_returns_one_finite_score_for_each_goal(scores, tmp_path):
    job = Job(function=Returning(scores), goals=[Goal("a"), Goal("b")], params={}, folder=tmp_path / "t", seed=0)
    outcome = run_trial(job)
    assert (outcome.state, outcome.score, outcome.stages) == ("failed", None, [0.5])
    assert "a finite score for each of a, b" in outcome.reason
