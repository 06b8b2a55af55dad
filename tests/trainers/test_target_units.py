"""Parameters and estimators that depend on the target's units keep their meaning, though models train without them."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn import ensemble, linear_model, tree

from tests.helpers import make_problem, train
from trainers import encoding, find_family, pipeline
from trainers.contract import FitContext
from trainers.selection import Candidates


@pytest.fixture
def problem(tmp_path):
    return make_problem(tmp_path, validation__method="split", data__drop=["shop"])


def fit(model, problem, folder, params):
    """Return the predictions of a trial's checkpoint for the validation rows."""
    folder.mkdir()
    defaults = {name: param.default for name, param in find_family(model).params.items()}
    pipeline.fit(model, FitContext(problem, defaults | params, folder), Candidates())
    return pipeline.load(folder)(problem.x[problem.folds[0].valid])


def bounded(problem, predictions):
    y = problem.y[problem.folds[0].train]
    return np.clip(predictions, y.min(), y.max())


def by_scikit_learn(estimator, problem):
    fold = problem.folds[0]
    _, x = encoding.fit_plain(problem, 0)
    return estimator.fit(x[fold.train], problem.y[fold.train]).predict(x[fold.valid])


@pytest.mark.parametrize("metric", ["rmse", "mae"])
@pytest.mark.parametrize(
    ("model", "params"),
    [
        ("lightgbm", {"n_estimators": 9, "lambda_l1": 20.0, "min_gain_to_split": 2.0, "max_delta_step": 9.0}),
        ("xgboost", {"n_estimators": 9, "reg_alpha": 20.0, "gamma": 2.0, "max_delta_step": 9.0, "max_depth": 3}),
        ("tree", {"ccp_alpha": 2.0}),
        ("gbdt", {"n_estimators": 9, "ccp_alpha": 0.05, "max_depth": 2}),
        ("linear", {"penalty": "lasso", "alpha": 1.0}),
        ("linear", {"penalty": "elastic_net", "alpha": 1.0}),
    ],
)
def test_a_penalty_means_what_it_does_on_the_target_as_written(model, params, metric, tmp_path):
    problem = make_problem(tmp_path, validation__method="split", data__drop=["shop"], metric=metric)
    as_written = train(model, problem, tmp_path / "raw", params).monitors[0].predictions
    np.testing.assert_allclose(fit(model, problem, tmp_path / "m", params), as_written, atol=0.02)


def test_a_relative_alpha_has_no_unit(problem, tmp_path):
    params = {"penalty": "lasso", "alpha": 0.1, "relative_alpha": True}
    small = fit("linear", replace(problem, y=problem.y * 1e-4), tmp_path / "small", params)
    np.testing.assert_allclose(small * 1e4, fit("linear", problem, tmp_path / "m", params))


@pytest.mark.parametrize(
    ("path", "theirs"),
    [
        ("sklearn.linear_model.PoissonRegressor", linear_model.PoissonRegressor()),
        ("sklearn.linear_model.GammaRegressor", linear_model.GammaRegressor()),
        ("sklearn.linear_model.Lasso", linear_model.Lasso(alpha=2.0)),
        ("sklearn.tree.DecisionTreeRegressor", tree.DecisionTreeRegressor(ccp_alpha=2.0)),
        (
            "sklearn.ensemble.HistGradientBoostingRegressor",
            ensemble.HistGradientBoostingRegressor("poisson", max_iter=9),
        ),
    ],
)
def test_an_estimator_that_depends_on_the_unit_gives_its_own_result(path, theirs, problem, tmp_path):
    defaults = type(theirs)().get_params()
    params = {name: value for name, value in theirs.get_params().items() if value != defaults[name]}
    ours = fit(f"estimator:{path}", problem, tmp_path / "m", params)
    np.testing.assert_allclose(ours, bounded(problem, by_scikit_learn(theirs, problem)), rtol=1e-3)


@pytest.mark.parametrize(("path", "params"), [("sklearn.svm.SVR", {}), ("sklearn.linear_model.Ridge", {"alpha": 3.0})])
def test_another_estimator_is_freed_of_the_unit(path, params, problem, tmp_path):
    plain = fit(f"estimator:{path}", problem, tmp_path / "m", params)
    for i, (shift, factor) in enumerate([(0, 1e-4), (1.7e9, 100), (0, 1e300)]):
        changed = fit(f"estimator:{path}", replace(problem, y=shift + factor * problem.y), tmp_path / str(i), params)
        np.testing.assert_allclose((changed - shift) / factor, plain, rtol=1e-3)


def test_a_class_can_ask_for_the_target_as_it_is_and_to_extrapolate(problem, tmp_path, monkeypatch):
    (tmp_path / "doubling.py").write_text(
        "from sklearn.dummy import DummyRegressor\n"
        "class Twice(DummyRegressor):\n"
        "    standardise_target = False\n"
        "    extrapolates = True\n"
        "    def fit(self, x, y):\n"
        "        return super().fit(x, 2 * y)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    expected = 2 * problem.y[problem.folds[0].train].mean()
    np.testing.assert_allclose(fit("estimator:doubling.Twice", problem, tmp_path / "m", {}), expected)


def test_each_fold_keeps_its_own_scale_among_many_folds(tmp_path):
    problem = make_problem(tmp_path, n=60, validation__folds=12)
    params = {name: param.default for name, param in find_family("linear").params.items()}
    folder = tmp_path / "m"
    folder.mkdir()
    context = FitContext(problem, params | {"select_by": "none", "select_top": 1}, folder)
    pipeline.fit("linear", context, Candidates(kept=(0, 1)))
    each = []
    for k, fold in enumerate(problem.folds):
        with pipeline.one_fold(folder, k) as alone:
            each.append(pipeline.load(alone)(problem.x))
        np.testing.assert_allclose(each[k][fold.valid], context.monitors[k].predictions)
    np.testing.assert_allclose(pipeline.load(folder)(problem.x), np.mean(each, 0))
    pipeline.keep_folds(folder, [3, 11])
    np.testing.assert_allclose(pipeline.load(folder)(problem.x), (each[3] + each[11]) / 2)
