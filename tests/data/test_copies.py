"""Copies of a row stay in one fold, unless the columns' few combinations explain them."""

import numpy as np
import pandas as pd
import pytest

from hpo.display import views
from hpo.tabular.data.report import describe_table
from hpo.tabular.metrics import Scorer
from hpo.tabular.results.estimate import build_ensemble
from tests.helpers import make_frame, prepared, train
from trainers import find_family


def repeated(frame, times):
    """Each row `times` over, shuffled, with new ids. `original` says which row each one copies."""
    copies = pd.concat([frame.assign(original=range(len(frame)))] * times).sample(frac=1, random_state=0)
    return copies.assign(id=range(len(copies))).reset_index(drop=True)


@pytest.mark.parametrize("task", ["regression", "binary"])
@pytest.mark.parametrize("method", ["kfold", "repeated_kfold", "split", "leave_one_out"])
def test_no_row_is_validated_or_held_out_while_its_copy_trains(tmp_path, task, method):
    frame = repeated(make_frame(task, 80), 3)
    found = prepared(tmp_path, frame, validation__method=method, validation__holdout=0.2, data__drop=["original"])
    original = frame["original"].to_numpy()[found.table.row_numbers - 1]
    assert (found.copies.count, len(found.table.test_y)) == (160, 48)
    assert (np.bincount(original)[original] == 3).all()
    for fold in found.table.folds:
        assert not set(original[fold.train]) & set(original[fold.valid])
    assert found.table.pooled == (method == "leave_one_out")


def test_a_group_that_is_a_copy_of_another_shares_its_fold(tmp_path):
    frame = make_frame(n=200).assign(patient=np.arange(200) // 10)
    frame = pd.concat([frame, frame.assign(patient=frame["patient"] + 100)]).drop(columns="id")
    fold = prepared(tmp_path, frame, validation__method="group", validation__column="patient").table.fold[0]
    assert fold[:200].tolist() == fold[200:].tolist()


def few_combinations(kind, n=3000):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(3, size=(n, 3)), columns=list("abc"))
    if kind == "shops":  # twenty shops, each with its own measurements
        frame = pd.DataFrame(rng.normal(size=(20, 3))[rng.integers(20, size=n)], columns=list("abc"))
    signal = frame["a"] - frame["b"] + (0 if kind == "exact" else rng.normal(size=n))
    return frame.assign(y=signal.round(6) if kind == "amounts" else signal > 0)


@pytest.mark.parametrize("kind", ["noisy", "exact", "shops"])
def test_repeats_among_few_combinations_are_separate_rows(tmp_path, kind):
    found = prepared(tmp_path, few_combinations(kind))
    assert found.copies.expected
    assert not len(found.table.groups)
    assert f"Rows that repeat another: {found.copies.count:,}." in views.columns(describe_table(found))


def test_copies_are_found_among_few_combinations_if_the_target_tells_them_apart(tmp_path):
    found = prepared(tmp_path, repeated(few_combinations("amounts", 500), 2), data__drop=["original"])
    assert "Rows that are copies of another: 500. Copies stay in one fold." in views.columns(describe_table(found))


def test_test_rows_that_copy_training_rows_are_counted(tmp_path):
    frame = make_frame()
    frame[190:].to_csv(tmp_path / "test.csv", index=False)
    found = prepared(tmp_path, frame[:200], data__test=str(tmp_path / "test.csv"))
    assert found.notices == ("Test rows that are copies of training rows, and so flatter the test score: 10.",)


def estimate_and_score_on_new_rows(folder, times, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(3300, 4)).astype(np.float32)
    y = x[:, 0] + rng.normal(size=3300)
    frame = pd.DataFrame(x[:300], columns=list("abcd")).assign(y=y[:300])
    found = prepared(folder, repeated(frame, times), data__drop=["original"])
    scorer = Scorer("rmse")
    problem = found.table.problem(found.shape, scorer)
    training = train("lightgbm", problem, folder / str(seed), {"num_leaves": 16, "n_estimators": 300})
    crossfit = found.table.out_of_fold([monitor.crossfit for monitor in training.monitors])
    _, estimate = build_ensemble(scorer, found.table.rows, [1], lambda _: crossfit)
    return estimate, scorer.score(y[300:], find_family("lightgbm").load(training.folder)(x[300:]))


@pytest.mark.parametrize("times", [2, 3])
@pytest.mark.slow
def test_the_interval_covers_the_score_on_new_rows_when_every_row_is_repeated(tmp_path, times):
    """The folds' mean model beats each fold's own, so the estimate errs a little on the cautious side."""
    results = [estimate_and_score_on_new_rows(tmp_path, times, seed) for seed in range(20)]
    assert sum(score > estimate.high for estimate, score in results) <= 1
    assert sum(estimate.low < score < estimate.high for estimate, score in results) >= 15
    assert np.mean([estimate.score / score for estimate, score in results]) == pytest.approx(1, abs=0.05)
