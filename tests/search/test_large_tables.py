"""What keeps time and memory bounded on a large table."""

from dataclasses import replace

import numpy as np
import pytest

from hpo.runtime.pool import ProcessPool
from hpo.runtime.trial import Job, run_trial
from hpo.runtime.workload import Workload
from hpo.tabular import trial
from hpo.tabular.metrics import Scorer
from hpo.tabular.objective import resources_for
from hpo.tabular.stored import goal_of
from hpo.trust import Trust
from tests.helpers import make_frame, make_problem, prepared
from trainers import FAMILIES, contract, pipeline
from trainers.contract import FitContext
from trainers.selection import Candidates


def defaults(model, **params):
    return {name: param.default for name, param in FAMILIES[model].params.items()} | params


def make_job(folder, found, model="lightgbm", params=None):
    (folder / "table").mkdir()
    found.table.save(folder / "table")
    function = trial.TableTrialFunction(
        table=folder / "table",
        shape=found.shape,
        scorer=Scorer(found.spec.metric),
        family=model,
        candidates=Candidates(),
        trust=Trust(),
    )
    params = params or defaults(model, n_estimators=20)
    return Job(function=function, goals=[goal_of(found.spec)], params=params, folder=folder / "trial", seed=0)


def test_a_trial_behind_the_leaders_is_pruned_and_leaves_its_curves_but_no_predictions(tmp_path):
    job = make_job(tmp_path, prepared(tmp_path, make_frame()))
    whole = run_trial(job)
    level = run_trial(replace(job, limits=whole.stages))
    assert (level.state, level.score) == ("complete", whole.score)
    behind = run_trial(replace(job, limits=[0.99 * score for score in whole.stages]))
    assert (behind.state, behind.score, behind.reason) == ("pruned", None, "behind the leaders at stage 0")
    assert behind.stages == whole.stages[:1]
    assert "fold0/valid_loss" in (job.folder / "curves.json").read_text()
    assert not (job.folder / trial.PREDICTIONS).exists()


def test_where_encoding_would_take_the_time_a_trial_trains_on_fewer_rows_and_scores_them_all(tmp_path, monkeypatch):
    found = prepared(tmp_path, make_frame(n=2000))
    job = make_job(tmp_path, found)
    monkeypatch.setattr(trial, "_MIN_ROWS_KEPT", 100)
    monkeypatch.setattr(trial, "encoding_seconds", lambda n_rows, n_features: 1000 * n_rows)
    folds_trained = []
    fit = pipeline.fit

    def noting(family, context, candidates):
        folds_trained.extend(context.problem.folds)
        fit(family, context, candidates)

    monkeypatch.setattr(pipeline, "fit", noting)
    # Training gets 1e7 s. Encoding may take 4e6 of them, and half of that goes on the validation rows.
    cut = run_trial(replace(job, max_seconds=1e7 / 0.95))
    for fold, whole_fold in zip(folds_trained, found.table.folds, strict=True):
        assert len(fold.train) == 400
        assert set(fold.train) < set(whole_fold.train)
        assert np.array_equal(fold.valid, whole_fold.valid)
    whole = run_trial(job)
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
    with ProcessPool(n_slots, "cpu", Workload(), n_cores=8, all_cores=all_cores) as pool:
        assert [pool.count_threads(slot, resources_for(n_rows)) for slot in pool.slots] == expected
