"""Linear models and trees give scikit-learn's own results, from a checkpoint of plain arrays."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, linear_model, tree
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from hpo.tabular.metrics import Scorer
from tests.helpers import make_problem, prepared, train
from trainers import FAMILIES, checkpoint, encoding, linear, trees
from trainers.contract import PrunedError
from trainers.target_scale import TargetScale

TASKS = ["regression", "binary", "multiclass"]


def compare(model, params, theirs, problem, folder, tolerance):
    context = train(model, problem, folder, params)
    fold = problem.folds[0]
    x = encoding.fit_plain(problem, 0)[1].astype(float)
    if model == "gbdt":
        theirs.set_params(n_estimators=context.monitors[0].best_step)
    theirs.fit(x[fold.train], problem.y[fold.train], sample_weight=problem.train_weights(0))
    expected = (theirs.predict_proba if problem.n_classes else theirs.predict)(x[fold.valid])
    if problem.n_classes and model in ("tree", "forest"):
        expected = expected * (1 - trees.SMOOTHING) + trees.SMOOTHING / problem.n_classes
    np.testing.assert_allclose(FAMILIES[model].load(folder)(problem.x[fold.valid]), expected, atol=tolerance)
    np.testing.assert_allclose(context.monitors[0].predictions, expected, atol=tolerance)


def one_split(folder, task, weighted):
    problem = make_problem(folder, task, validation__method="split", data__drop=["shop"])
    if problem.n_classes:  # noisy labels, so that an unpenalised fit has one answer
        problem = replace(problem, y=np.where(np.arange(300) % 4, problem.y, problem.y[::-1]))
    return replace(problem, weights=np.random.default_rng(0).gamma(2, size=300)) if weighted else problem


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("penalty", ["none", "ridge", "lasso", "elastic_net"])
def test_linear_models(penalty, task, weighted, tmp_path):
    if task == "regression":
        theirs = {"none": linear_model.LinearRegression(), "ridge": linear_model.Ridge(0.5),
                  "lasso": linear_model.Lasso(0.5),
                  "elastic_net": linear_model.ElasticNet(0.5, l1_ratio=0.3)}[penalty]  # fmt: skip
    else:
        ratio = {"lasso": 1, "elastic_net": 0.3}.get(penalty, 0)
        c = np.inf if penalty == "none" else 2
        theirs = linear_model.LogisticRegression(
            C=c, l1_ratio=ratio, solver="saga" if ratio else "lbfgs", tol=1e-7, max_iter=5000
        )
    params = {"penalty": penalty, "alpha": 0.5, "l1_ratio": 0.3}
    compare("linear", params, theirs, one_split(tmp_path, task, weighted), tmp_path / "m", 5e-3)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    ("model", "params", "name"),
    [
        ("tree", {"max_depth": 5, "min_samples_leaf": 2}, "DecisionTree"),
        ("tree", {"min_samples_split": 1000}, "DecisionTree"),  # a single leaf
        ("forest", {"n_estimators": 12, "max_features": 0.5}, "RandomForest"),
        ("forest", {"n_estimators": 12, "max_features": 0.5, "kind": "extra"}, "ExtraTrees"),
        ("gbdt", {"n_estimators": 25, "subsample": 0.8, "max_depth": 2}, "GradientBoosting"),
    ],
)
def test_trees(model, params, name, task, weighted, tmp_path):
    kind = getattr(
        tree if model == "tree" else ensemble, name + ("Regressor" if task == "regression" else "Classifier")
    )
    theirs = kind(
        random_state=0, **{"max_features": 1.0} | {key: value for key, value in params.items() if key != "kind"}
    )
    compare(model, params, theirs, one_split(tmp_path, task, weighted), tmp_path / "m", 1e-5)


def test_polynomial_coefficients_are_in_the_columns_own_units(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(3, 2, 200), "b": rng.normal(-10, 0.5, 200), "y": rng.normal(size=200)})
    found = prepared(tmp_path, frame, validation__method="split")
    problem = found.table.problem(found.shape, Scorer("mse"))
    folder = train("linear", problem, tmp_path / "m", {"penalty": "none", "degree": 2}).folder
    rows = problem.folds[0].train
    theirs = make_pipeline(PolynomialFeatures(2, include_bias=False), linear_model.LinearRegression(tol=1e-12))
    theirs = theirs.fit(problem.x[rows].astype(float), problem.y[rows])[-1]
    ours = linear.coefficients(checkpoint.load_folds(folder)[0], [0, 0], [1, 1], TargetScale())
    assert list(ours) == [(), (0,), (1,), (0, 0), (0, 1), (1, 1)]
    np.testing.assert_allclose(np.concatenate([*ours.values()]), [theirs.intercept_, *theirs.coef_], rtol=1e-3)


def test_too_many_polynomial_terms_prune_the_trial_at_once(tmp_path):
    found = prepared(tmp_path, pd.DataFrame(np.random.default_rng(0).normal(size=(50, 40))).rename(columns={0: "y"}))
    with pytest.raises(PrunedError, match="degree 9 of 39 numbers has over 3,000 terms"):
        train("linear", found.table.problem(found.shape, Scorer("mse")), tmp_path / "m", {"degree": 9})
