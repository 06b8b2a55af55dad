"""The splitters against scikit-learn's, and that no group or future row leaks."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn import model_selection as sk
from sklearn.utils.class_weight import compute_sample_weight

from hpo.errors import InputError
from hpo.tabular.metrics import Scorer
from tests.helpers import make_frame, prepared, train
from trainers import target_stats
from trainers.monitor import FoldMonitor

GROUP = {"validation__method": "group", "validation__column": "shop"}
TIME = {"validation__method": "time", "validation__column": "day"}


def dated(task="regression", n=300, per_day=1):
    days = np.random.default_rng(1).permutation(n) // per_day
    return make_frame(task, n).assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"))


def problem_of(found, **options):
    return found.table.problem(found.shape, Scorer(found.spec.metric), **options)


@pytest.mark.parametrize("n", [50, 203])
def test_k_fold_has_scikit_learns_sizes_and_class_mix_and_repeats_differ(n, tmp_path):
    table = prepared(
        tmp_path, make_frame("multiclass", n), validation__method="repeated_kfold", validation__folds=4
    ).table
    theirs = [valid for _, valid in sk.RepeatedStratifiedKFold(n_splits=4, n_repeats=3).split(table.y, table.y)]
    ours = [fold.valid for fold in table.folds]
    assert sorted(map(len, ours)) == sorted(map(len, theirs))
    assert np.array_equal(*(np.sort([np.bincount(table.y[v]) for v in each], 0) for each in (ours, theirs)))
    assert len({tuple(valid) for valid in ours}) == 12
    assert all(sorted([*fold.train, *fold.valid]) == list(range(n)) for fold in table.folds)
    assert np.array_equal(table.out_of_fold(ours), np.tile(np.arange(n), 3))
    assert np.array_equal(table.rows[table.validated].groups, table.validated)  # a row's repeats count as one


def test_leave_one_out_and_time_are_scikit_learns_splits(tmp_path):
    frame = dated(n=53)
    order = frame.day.argsort().to_numpy()
    cases = [
        ({"validation__method": "leave_one_out"}, sk.LeaveOneOut(), np.arange(53)),
        (TIME, sk.TimeSeriesSplit(5), order),
    ]
    for flags, splitter, rows in cases:
        ours = [(set(fold.train), set(fold.valid)) for fold in prepared(tmp_path, frame, **flags).table.folds]
        assert ours == [(set(rows[train]), set(rows[valid])) for train, valid in splitter.split(rows)]


def test_a_split_has_scikit_learns_sizes_and_the_rows_that_a_holdout_would_have(tmp_path):
    frame = make_frame("binary", 200)
    table = prepared(tmp_path, frame, validation__method="split", validation__fraction=0.3).table
    _, theirs = sk.train_test_split(table.y, test_size=0.3, stratify=table.y)
    assert np.abs(np.bincount(table.y[table.folds[0].valid]) - np.bincount(theirs)).max() <= 1
    assert np.array_equal(
        prepared(tmp_path, frame, validation__holdout=0.3).table.test_x, table.x[table.folds[0].valid], equal_nan=True
    )


@pytest.mark.parametrize("task", ["regression", "binary"])
@pytest.mark.parametrize("seed", range(3))
def test_no_group_is_on_two_sides_of_anything(task, seed, tmp_path):
    found = prepared(tmp_path, make_frame(task), seed=seed, validation__holdout=0.2, **GROUP)
    table = found.table
    assert not set(table.groups) & set(table.test_groups)
    assert {column.name: column.note for column in found.schema.columns}["shop"] == "group"
    for fold in table.folds:
        sides = (fold.train, fold.valid[fold.second], fold.valid[~fold.second])
        assert sum(len(set(table.groups[rows])) for rows in sides) == len(set(table.groups))
        assert all(map(len, sides))
        some = table.part_of(fold.train, 0.3)
        assert not set(table.groups[some]) & set(table.groups[np.setdiff1d(fold.train, some)])
    if task == "regression":
        theirs = sk.GroupKFold(5).split(table.y, groups=table.groups)
        assert sorted(len(fold.valid) for fold in table.folds) == sorted(len(valid) for _, valid in theirs)


def test_nothing_trains_on_or_ties_with_the_future(tmp_path):
    found = prepared(tmp_path, dated(per_day=7), validation__holdout=0.2, **TIME)
    table = found.table
    times = found.table.groups
    assert times.max() < table.test_groups.min()
    assert table.delivered == [4]
    for fold in table.folds:
        assert times[fold.train].max() < times[fold.valid].min()
        assert times[fold.valid[~fold.second]].max() <= times[fold.valid[fold.second]].min()
        assert times[table.part_of(fold.train, 0.3)].max() == times[fold.train].max()


def test_in_time_later_rows_do_not_choose_the_step_of_crossfit_predictions(tmp_path):
    problem = problem_of(prepared(tmp_path, dated(), **TIME))
    fold = problem.folds[0]
    monitor = FoldMonitor(problem.loss, problem.y, fold)
    y = problem.y[fold.valid]
    for step, errors in enumerate([(0, 50), (1, 0)], 1):  # the earlier side's, then the later side's
        monitor.update(step, y + np.where(fold.second, errors[1], errors[0]), lambda: problem.y[monitor.train_rows])
    assert monitor.best_step == 2
    np.testing.assert_allclose(monitor.crossfit - y, 50 * fold.second)


@pytest.mark.parametrize("flags", [GROUP, TIME])
def test_a_rows_target_statistics_come_from_other_groups_or_earlier_times(flags, tmp_path):
    frame = dated(n=600).assign(code=[f"c{i % 20}" for i in range(600)])
    problem = problem_of(prepared(tmp_path, frame, data__features=["code"], **flags))
    rows = problem.folds[-1].train
    groups = problem.groups[rows]
    mine = rows[groups == np.sort(groups)[len(rows) // 2]]
    barred = rows[groups >= groups[rows == mine[0]]] if problem.time_ordered else mine
    y = problem.y.copy()
    y[barred] = y[barred[::-1]]  # the overall mean stays
    before, after = (target_stats.fit(p, 4)[1] for p in (problem, replace(problem, y=y)))
    np.testing.assert_allclose(before[mine], after[mine], atol=1e-6)
    assert not np.allclose(before[rows], after[rows], atol=1e-6)


@pytest.mark.parametrize("model", ["lightgbm", "mlp"])
@pytest.mark.parametrize(
    "flags", [{"validation__method": "leave_one_out"}, GROUP | {"validation__column": "colour", "validation__folds": 3}]
)
def test_a_fold_of_one_row_or_one_group_never_chooses_its_own_step(model, flags, tmp_path):
    found = prepared(tmp_path, make_frame(n=30), **flags)
    problem = problem_of(found)
    own = found.table.folds[0].valid
    problem.folds = problem.folds[:1]
    y = problem.y.copy()
    y[own] = y.mean()
    params = {"epochs": 30, "learning_rate": 0.02} if model == "mlp" else {"n_estimators": 30, "min_data_in_leaf": 2}
    first, second = (
        train(model, p, tmp_path / str(i), params).monitors[0] for i, p in enumerate([problem, replace(problem, y=y)])
    )
    assert len(first.predictions) == len(own)
    assert first.valid_curve == second.valid_curve
    assert np.array_equal(first.crossfit, second.predictions)


def test_weights_of_rows_and_classes(tmp_path):
    frame = make_frame("multiclass").assign(w=np.arange(300) % 3)
    found = prepared(tmp_path, frame, data__weight="w", data__class_weight={"top": 5})
    problem = problem_of(found)
    assert (len(problem.y), len(problem.features)) == (200, 4)  # a weight of 0 leaves the row out
    rows = problem.folds[0].train
    expected = problem.weights[rows] * np.where(problem.y[rows] == 2, 5, 1)
    np.testing.assert_allclose(problem.train_weights(0), expected / expected.mean())
    balanced = problem_of(prepared(tmp_path, frame, data__class_weight="balanced"))
    np.testing.assert_allclose(
        balanced.train_weights(1), compute_sample_weight("balanced", balanced.y[balanced.folds[1].train])
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"validation__method": "group"}, "--validation: validation by group needs its column"),
        ({"validation__column": "shop"}, "--by: this needs the validation method group or time"),
        ({"validation__method": "split", "validation__folds": 3}, "takes no number of folds"),
        (GROUP | {"validation__column": "shpo"}, "Did you mean 'shop'"),
        (GROUP | {"validation__column": "colour"}, "at least 5 groups; there are 3"),
        (GROUP | {"validation__column": "b"}, "column 'b'.*leaves the row's group unknown"),
        (TIME | {"validation__column": "colour"}, "neither a date nor a number"),
        (TIME, "3 distinct times"),
        ({"validation__method": "leave_one_out"}, "up to 1,000 rows"),
        ({"data__weight": "a"}, "column 'a'.*is not a weight"),
        ({"data__class_weight": "balanced"}, "needs classes"),
        ({"data__class_weight": {"yes": -1}}, "weights above 0"),
        ({"selection": {"keep": "colur"}}, "Did you mean 'colour'"),
    ],
)
def test_bad_settings_are_refused_by_name(flags, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, dated(n=1200, per_day=400), **flags)
