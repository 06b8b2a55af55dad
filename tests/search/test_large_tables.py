"""Screening on a sample of the rows, and what keeps time and memory bounded on a large table."""

import math
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from hpo.runtime.pool import ProcessPool
from hpo.search import pruners
from hpo.tabular import trial
from hpo.tabular.data.table import Table
from hpo.tabular.metrics import Scorer
from hpo.trust import Trust
from tests.helpers import make_frame, make_problem, prepared
from trainers import FAMILIES, contract, pipeline
from trainers.contract import FitContext
from trainers.selection import Candidates


def defaults(model, **params):
    return {name: param.default for name, param in FAMILIES[model].params.items()} | params


def make_job(folder, found, model="lightgbm", **fields):
    (folder / "table").mkdir()
    found.table.save(folder / "table")
    known = {"params": defaults(model, n_estimators=20), "max_seconds": math.inf, "sample_limit": None}
    return trial.Job(
        folder / "table", found.shape, Scorer(found.spec.metric), folder / "trial", model, candidates=Candidates(),
        trust=Trust(), seed=0, device="cpu", n_threads=1, deadline=math.inf, limits=[], **known | fields,
    )  # fmt: skip


def test_the_best_third_is_promoted():
    assert [pruners.promotion(losses) for losses in ([], [5], [5, 4], [9, 8, 7, 6, 5, 4])] == [math.inf, 5, 4, 6]


@pytest.mark.parametrize("method", ["kfold", "split", "group", "time"])
def test_a_sample_keeps_every_row_on_its_side_with_its_weight_and_keeps_a_rare_class(method, tmp_path):
    n = 6000
    frame = make_frame("binary", n).assign(row=np.arange(n), unit=np.arange(n) // 20, w=np.arange(n) % 7 + 1)
    frame.loc[::200, "y"] = "rare"
    flags = {"validation__method": method} | ({"validation__column": "unit"} if method in ("group", "time") else {})
    table = prepared(tmp_path, frame, data__features=["row"], data__weight="w", **flags).table
    whole, sample = table.folds[-1], table.sample()
    (fold,) = sample.folds
    rows = np.searchsorted(table.x[:, 0], sample.x[:, 0])
    assert set(rows[fold.train]) < set(whole.train)
    assert set(rows[fold.valid]) < set(whole.valid)
    assert len(fold.train) / len(whole.train) == pytest.approx(0.11, abs=0.02)
    assert np.array_equal(sample.y, table.y[rows])
    assert np.array_equal(sample.weights, table.weights[rows])
    assert {row for row in whole.train if frame.y[row] == "rare"} <= set(rows)


def test_a_promoted_trial_is_what_it_would_have_been_and_another_leaves_only_its_curves(tmp_path):
    job = make_job(tmp_path, prepared(tmp_path, make_frame(n=3000)))
    plain, promoted = (trial.run_trial(replace(job, sample_limit=limit)) for limit in (None, math.inf))
    assert (promoted.state, promoted.fold_scores) == ("complete", plain.fold_scores)
    assert (plain.sample_loss, promoted.sample_loss > promoted.score) == (None, True)
    behind = trial.run_trial(replace(job, sample_limit=promoted.sample_loss * 0.999))
    assert (behind.state, behind.score, behind.sample_loss) == ("pruned", None, promoted.sample_loss)
    assert "fold0/valid_loss" in (job.folder / trial.CURVES).read_text()
    assert not (job.folder / trial.PREDICTIONS).exists()


def test_a_sweep_on_a_large_table_screens_what_its_sampler_draws(place):
    rng = np.random.default_rng(0)
    sweep = place.sweep_file(models={"lightgbm": {"space": {"n_estimators": 3}}}, validation={}, budget={"trials": 14})
    frame = pd.DataFrame({"a": rng.normal(size=100_000), "b": rng.normal(size=100_000)}).round(3)
    frame.assign(y=frame.a * frame.b + frame.a).to_csv("t.csv", index=False)
    place.run("run", sweep, "--workers", 1)
    trials, seen = list(place.storage().trials.values()), []
    assert [t.sample_loss is None for t in trials] == [t.start is not None for t in trials] == [True] * 4 + [False] * 10
    for each in trials[4:]:
        among_best = sum(loss < each.sample_loss for loss in seen) <= len(seen) // 3
        assert each.state == ("complete" if among_best else "pruned")
        seen.append(each.sample_loss)
    pruned = next(t for t in trials if t.state == "pruned")
    run = place.mlflow.get_run(pruned.run_id).data
    assert (run.metrics["sample_loss"], run.tags["reason"]) == (pruned.sample_loss, "behind on a sample of the rows")


def test_where_encoding_would_take_the_time_a_trial_trains_on_fewer_rows_and_scores_them_all(tmp_path, monkeypatch):
    job = make_job(tmp_path, prepared(tmp_path, make_frame(n=2000)))
    monkeypatch.setattr(trial, "_MIN_ROWS", 100)
    monkeypatch.setattr(trial, "encoding_seconds", lambda n_rows, n_features: n_rows)
    training = trial._begin(job, time.time() + 10_000, sampled=False)  # 4,000 s to encode, and half are for validation
    for fold, whole in zip(training.problem.folds, Table.load(job.table).folds, strict=True):
        assert (len(fold.train), set(fold.train) < set(whole.train)) == (400, True)
        assert np.array_equal(fold.valid, whole.valid)
    cut, whole = trial.run_trial(replace(job, max_seconds=10_000)), trial.run_trial(job)
    assert (cut.shrunk, whole.shrunk) == (True, False)
    assert whole.score < cut.score < 1.5 * whole.score


@pytest.mark.parametrize("model", ["mlp", "lightgbm"])
def test_a_huge_table_is_encoded_for_one_fold_at_a_time(model, tmp_path, monkeypatch):
    monkeypatch.setattr(contract, "HUGE_TABLE", 300)
    problem, held, remember = make_problem(tmp_path), [], contract.Problem.remember

    def counting(self, *arguments):
        found = remember(self, *arguments)
        held.append((len(self.folds), max(len(kept) for _, kept in self._memory.values())))
        return found

    monkeypatch.setattr(contract.Problem, "remember", counting)
    (folder := tmp_path / "m").mkdir()
    pipeline.fit(model, training := FitContext(problem, defaults(model, target_stats=True), folder), Candidates())
    assert set(held[1:]) == {(1 if model == "mlp" else 5, 1)}  # the first is the target's form, for all folds
    for k, (fold, monitor) in enumerate(zip(problem.folds, training.monitors, strict=True)):
        with pipeline.one_fold(folder, k) as alone:
            np.testing.assert_allclose(pipeline.load(alone)(problem.x[fold.valid]), monitor.predictions, rtol=1e-2)
        assert monitor.best_loss < problem.y.std() / 2


@pytest.mark.parametrize(
    ("n_slots", "all_cores", "n_rows", "expected"),
    [
        (4, True, 1000, [1, 1, 1, 1]),
        (4, True, 500_000, [2, 2, 2, 2]),
        (4, True, 10**6, [4, 4, 0, 0]),
        (4, False, 10**6, [2, 2, 0, 0]),
        (1, False, 10**6, [1]),
        (1, True, 10**6, [8]),
    ],
)
def test_on_a_huge_table_more_workers_become_threads_of_two_trials(n_slots, all_cores, n_rows, expected):
    with ProcessPool(n_slots, "cpu", ["linear"], Trust(), n_cores=8, all_cores=all_cores) as pool:
        assert [pool.count_threads(slot, n_rows) for slot in pool.slots] == expected


@pytest.mark.parametrize("model", ["lightgbm", "mlp"])
def test_a_sample_of_a_few_large_groups_leaves_one_to_train_on_and_one_to_stop_on(model, tmp_path):
    frame = make_frame(n=1200).assign(site=np.arange(1200) % 6)
    found = prepared(tmp_path, frame, validation__method="group", validation__column="site")
    outcome = trial.run_trial(make_job(tmp_path, found, model, params=defaults(model), sample_limit=0))
    assert outcome.state == "pruned", outcome.reason
    assert outcome.sample_loss < frame.y.std() / 2
