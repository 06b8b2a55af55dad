from unittest.mock import Mock

import lightgbm
import numpy as np
import pytest

from tests.helpers import make_problem, train
from trainers import FAMILIES, boosting, target_stats
from trainers.contract import Feature, Fold, Problem
from trainers.monitor import FoldMonitor


def squared(y, predicted, weights=None):
    return float(((y - predicted) ** 2).mean())


def coded_problem(codes, y):
    folds = [Fold(np.arange(0, len(y), 2), np.arange(1, len(y), 2))]
    return Problem(codes[:, None].astype(np.float32), y, [Feature(many_codes=True)], folds, 0, "squared", squared)


def test_target_statistics_of_noise_say_nothing_about_a_rows_own_target():
    rng = np.random.default_rng(0)
    problem = coded_problem(rng.integers(2000, size=8000), rng.normal(size=8000))
    state, values = target_stats.fit(problem, 0)
    train_rows = problem.folds[0].train
    assert abs(np.corrcoef(values[train_rows, 1], problem.y[train_rows])[0, 1]) < 0.05
    # Applied naively to the same rows, the same table leaks.
    assert np.corrcoef(target_stats.transform(state, problem.x)[train_rows, 1], problem.y[train_rows])[0, 1] > 0.5


def test_target_statistics_find_a_real_effect_and_ignore_unseen_levels():
    rng = np.random.default_rng(0)
    codes = rng.integers(100, size=4000)
    effect = rng.normal(size=100)
    problem = coded_problem(codes, effect[codes] + rng.normal(size=4000))
    state, values = target_stats.fit(problem, 0)
    assert np.corrcoef(values[1::2, 1], effect[codes][1::2])[0, 1] > 0.9
    assert not target_stats.transform(state, np.array([[777], [np.nan]], np.float32)).any()


def test_crossfit_predictions_do_not_flatter_though_the_best_step_does():
    rng = np.random.default_rng(0)
    best, honest = [], []
    for _ in range(100):
        y = rng.normal(size=40)
        monitor = FoldMonitor(squared, y, Fold(np.arange(40), np.arange(40)))
        for step in range(1, 30):
            monitor.update(step, rng.normal(size=40), lambda: np.zeros(40))
        best.append(monitor.best_loss)
        honest.append(squared(y, monitor.crossfit))
    assert np.mean(best) < 1.5  # the truth is 2
    assert np.mean(honest) == pytest.approx(2, abs=0.12)


@pytest.mark.parametrize("model", ["lightgbm", "xgboost"])
def test_bins_are_built_once_per_fold_and_again_when_max_bin_changes(model, tmp_path, monkeypatch):
    fold_inputs = Mock(wraps=boosting.fold_inputs)
    monkeypatch.setattr(boosting, "fold_inputs", fold_inputs)
    problem = make_problem(tmp_path)
    quick = {"n_estimators": 10}
    train(model, problem, tmp_path / "a", quick)
    train(model, problem, tmp_path / "b", quick | {"learning_rate": 0.2})
    assert fold_inputs.call_count == 5
    reused = train(model, problem, tmp_path / "c", quick | {"max_bin": 4})
    fresh = train(model, make_problem(tmp_path), tmp_path / "d", quick | {"max_bin": 4})
    assert np.array_equal(reused.monitors[0].predictions, fresh.monitors[0].predictions)


def test_subsample_alone_takes_effect(tmp_path):
    problem = make_problem(tmp_path)
    runs = [
        train("lightgbm", problem, tmp_path / str(s), {"n_estimators": 5, "bagging_fraction": s}) for s in (1.0, 0.5)
    ]
    assert runs[0].monitors[0].best_loss != runs[1].monitors[0].best_loss


def test_every_declared_name_is_one_that_lightgbm_gives_the_same_meaning():
    known = lightgbm.basic._ConfigAliases._get_all_param_aliases()
    for name, param in FAMILIES["lightgbm"].params.items():
        assert name == "target_stats" or any({name, *param.aliases} <= set(group) for group in known.values())
