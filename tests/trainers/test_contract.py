"""What every model family must do."""

import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

from hpo.tabular.metrics import Scorer
from tests.helpers import ROOT, make_problem, train
from trainers import FAMILIES, find_family, pipeline
from trainers.contract import FitContext, PrunedError, Shape
from trainers.selection import Candidates
from trainers.space import Range, grid_values

pytestmark = pytest.mark.slow
QUICK = {
    "lightgbm": {"n_estimators": 40, "min_data_in_leaf": 5, "bagging_fraction": 0.8},
    "xgboost": {"n_estimators": 40, "max_depth": 3, "subsample": 0.8},
    "mlp": {"epochs": 15, "width": 32, "batch_size": 32, "learning_rate": 0.01, "dropout": 0.1,
            "embedding": "periodic", "category_embedding": 4, "averaging": 0.1},
    "linear": {},
    "tree": {"min_samples_leaf": 25, "max_features": 0.9},
    "forest": {"n_estimators": 10, "min_samples_leaf": 4, "max_features": 0.5},
    "gbdt": {"n_estimators": 30, "subsample": 0.8},
    "estimator:sklearn.ensemble.RandomForestRegressor": {"n_estimators": 10, "min_samples_leaf": 4},
    "estimator:sklearn.ensemble.RandomForestClassifier": {"n_estimators": 10, "min_samples_leaf": 4},
    "trainer:own_net.Net": {"width": 32, "epochs": 15, "learning_rate": 0.01},
}  # fmt: skip
TASKS = ["regression", "binary", "multiclass"]
ESTIMATOR = "estimator:sklearn.ensemble.RandomForestRegressor"


@pytest.fixture(params=[*FAMILIES, ESTIMATOR, "trainer:own_net.Net"])
def model(request, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "sweeps")
    classes = request.node.callspec.params.get("task", "regression") != "regression"
    return request.param.replace("Regressor", "Classifier") if classes else request.param


def with_stats(model):
    return QUICK[model] | ({"target_stats": True} if model in FAMILIES else {})


def fit(model, problem, folder, **options):
    return train(model, problem, folder, with_stats(model), **options)


@pytest.mark.parametrize("task", TASKS)
def test_it_beats_a_constant_and_its_checkpoint_is_the_mean_of_its_best_fold_models(model, task, tmp_path):
    problem = make_problem(tmp_path, task, validation__folds=3)
    context = fit(model, problem, tmp_path / "all")
    constant = np.tile(np.bincount(problem.y) / 300, (300, 1)) if problem.n_classes else np.full(300, problem.y.mean())
    assert np.mean([monitor.best_loss for monitor in context.monitors]) < 0.7 * problem.loss(problem.y, constant)
    each = []
    for k, (fold, monitor) in enumerate(zip(problem.folds, context.monitors, strict=True)):
        alone = tmp_path / f"fold{k}"
        alone.mkdir()
        for file in context.folder.iterdir():
            if not file.name.startswith("fold") or file.stem == f"fold{k}":
                (alone / file.name.replace(f"fold{k}", "fold0")).write_bytes(file.read_bytes())
        each.append(find_family(model).load(alone)(problem.x))
        np.testing.assert_allclose(each[-1][fold.valid], monitor.predictions, rtol=1e-4, atol=1e-5)
        assert monitor.best_loss == min(monitor.valid_curve.values())
        assert monitor.train_curve
    np.testing.assert_allclose(
        find_family(model).load(context.folder)(problem.x), np.mean(each, 0), rtol=1e-4, atol=1e-5
    )
    assert {file.suffix for file in context.folder.iterdir()} <= {".safetensors", ".json", ".txt", ".ubj", ".skops"}


def test_the_same_seed_gives_the_same_result(model, tmp_path):
    runs = [fit(model, make_problem(tmp_path), tmp_path / str(i), seed=seed) for i, seed in enumerate((1, 1, 9))]
    first, again, other = (run.monitors[0].predictions for run in runs)
    assert np.array_equal(first, again)
    assert np.array_equal(first, other) == (model == "linear")


@pytest.mark.parametrize("task", TASKS)
def test_missing_unseen_and_huge_values_work_and_a_row_predicts_the_same_alone(model, task, tmp_path):
    problem = make_problem(tmp_path, task, validation__folds=2)
    predict = find_family(model).load(fit(model, problem, tmp_path / "m").folder)
    x = np.vstack([problem.x[:5], np.full((1, 4), np.nan), [[1e30, -1e30, np.nan, 39]]]).astype(np.float32)
    together = predict(x)
    assert np.isfinite(together).all()
    np.testing.assert_allclose(np.concatenate([predict(x[i : i + 1]) for i in range(6)]), together[:6], 1e-4, 1e-6)


@pytest.mark.parametrize("task", TASKS)
def test_validation_rows_never_influence_their_folds_training(model, task, tmp_path):
    """Fold 0's validation rows get other features and targets. Its training curve must not move at all."""
    problem = make_problem(tmp_path, task, validation__folds=3)
    valid = problem.folds[0].valid
    x = problem.x.copy()
    y = problem.y.copy()
    x[valid, :2] = x[valid, :2] * 50 + 7
    x[valid, 2:] = x[valid[::-1], 2:]
    y[valid] = (y[valid] + 1) % problem.n_classes if problem.n_classes else y[valid] * 9
    params = with_stats(model) | ({"early_stopping_rounds": 99} if model in ("lightgbm", "xgboost", "gbdt") else {})
    before = train(model, problem, tmp_path / "a", params).monitors
    after = train(model, replace(problem, x=x, y=y), tmp_path / "b", params).monitors
    assert before[0].train_curve == after[0].train_curve
    assert before[1].train_curve != after[1].train_curve


def test_a_deadline_shrinks_it_and_still_leaves_a_model(model, tmp_path):
    problem = make_problem(tmp_path, "regression" if model == ESTIMATOR else "binary")
    endless = {"epochs": 10**7, "n_estimators": 10**7, "early_stopping_rounds": 10**7}
    params = {name: value for name, value in endless.items() if name in {*QUICK[model], *find_family(model).params}}
    whole = model in ("tree", ESTIMATOR)  # these cannot stop part of the way
    context = train(model, problem, tmp_path / "m", {} if whole else params, deadline=time.time())
    assert context.shrunk != whole
    assert find_family(model).load(context.folder)(problem.x).shape == ((300, 2) if problem.n_classes else (300,))


def test_pruning_stops_it_at_the_next_stage(model, tmp_path):
    stages = []

    def prune(prunable):
        stages.append(prunable)
        raise PrunedError

    with pytest.raises(PrunedError):
        fit(model, make_problem(tmp_path), tmp_path / "m", on_stage=prune)
    assert len(stages) == 1


@pytest.mark.parametrize("model", FAMILIES)
@pytest.mark.parametrize("n_rows", [8, 500, 50_000, 5_000_000])
def test_its_space_and_first_configurations_use_declared_parameters(model, n_rows, tmp_path):
    family = find_family(model)
    shape = Shape(n_rows, n_folds=5, n_classes=0, features=make_problem(tmp_path).features)
    for name, domain in family.space(shape).items():
        ends = (domain.low, domain.high) if isinstance(domain, Range) else grid_values(domain)
        assert [type(family.params[name].check(value)) for value in ends] == [type(value) for value in ends]
    assert all(set(start) <= set(family.params) for start in family.portfolio(shape))


def test_importing_trainers_loads_no_heavy_library():
    heavy = {"sklearn", "hpo", "optuna", "mlflow", "torch", "lightgbm", "xgboost"}
    code = f"import sys, trainers.pipeline; print(*{heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


@pytest.mark.parametrize("columns", [["shop"], ["a"]])
def test_one_column_of_either_kind_is_enough(model, columns, tmp_path):
    problem = make_problem(tmp_path, validation__folds=2, data__features=columns)
    context = train(model, problem, tmp_path / "m", QUICK[model])
    assert np.isfinite(find_family(model).load(context.folder)(problem.x)).all()


def test_weights_decide_which_rows_it_learns_from(model, tmp_path):
    problem = make_problem(tmp_path, validation__folds=2)
    heavy = np.arange(300) % 3 == 0
    problem = replace(problem, y=np.where(heavy, 100.0, 0) + problem.x[:, 0], weights=np.where(heavy, 1000.0, 1))
    assert np.median(train(model, problem, tmp_path / "m", QUICK[model]).monitors[0].predictions) > 85  # or else 33


def through_pipeline(model, problem, folder, params=None, **options):
    """Train as a trial does, and return the context."""
    folder.mkdir()
    defaults = {name: param.default for name, param in find_family(model).params.items()}
    context = FitContext(problem, defaults | with_stats(model) | (params or {}), folder, **options)
    pipeline.fit(model, context, Candidates())
    return context


@pytest.mark.parametrize(("metric", "logged"), [("rmse", False), ("mae", False), ("rmse", True)])
def test_the_targets_unit_makes_no_difference(model, metric, logged, tmp_path):
    problem = make_problem(tmp_path, validation__method="split", metric=metric)
    groups = [(0, 1), (0, 1e-4), (0, 1e300), (0, 1e-300)]
    if not logged:
        groups.append((1.7e9, 100))
    errors = []
    for i, (shift, factor) in enumerate(groups):
        changed = replace(problem, y=shift + factor * problem.y)
        context = through_pipeline(model, changed, tmp_path / str(i), {"log_target": logged})
        valid = problem.folds[0].valid
        delivered = pipeline.load(context.folder)(problem.x[valid])
        errors += [context.monitors[0].best_loss / factor, Scorer(metric).score(changed.y[valid], delivered) / factor]
    assert errors[0] < 0.6 * problem.y.std()
    assert errors == pytest.approx([errors[0]] * len(errors), rel=0.02)


def test_a_features_unit_makes_no_difference(model, tmp_path):
    problem = make_problem(tmp_path, validation__method="split")
    losses = []
    for i, (shift, factor) in enumerate([(0, 1), (0, 1e-6), (0, 1e11), (50, 1), (-4e-5, 1e-6)]):
        x = problem.x.copy()
        x[:, :2] = shift + factor * x[:, :2]
        losses.append(through_pipeline(model, replace(problem, x=x), tmp_path / str(i)).monitors[0].best_loss)
    assert losses == pytest.approx([losses[0]] * len(losses), rel=0.01)


@pytest.mark.parametrize("logged", [False, True])
def test_far_from_the_training_rows_predictions_are_bounded_as_in_validation(model, logged, tmp_path):
    problem = make_problem(tmp_path, validation__method="split")
    fold = problem.folds[0]
    x = problem.x.copy()
    y = problem.y.copy()
    x[fold.valid[:4], 0] = [1e4, -1e4, 1e30, -1e30]
    y[fold.valid[:2]] = [1e6, 1e-6]  # validation rows have no say in the bounds
    params = {"log_target": logged}
    if model in ("mlp", "linear"):
        params["scaling"] = "standard"
    context = through_pipeline(model, replace(problem, x=x, y=y), tmp_path / "m", params)
    delivered = pipeline.load(context.folder)(x[fold.valid])
    np.testing.assert_allclose(delivered, context.monitors[0].predictions, rtol=1e-4)
    low = y[fold.train].min()
    high = y[fold.train].max()
    if model != "linear":
        assert low * (1 - 1e-12) <= delivered.min() < delivered.max() <= high * (1 + 1e-12)
    elif logged:
        assert [delivered.min(), delivered.max()] == pytest.approx([low / 100, high * 100])
    else:
        assert delivered[0] == pytest.approx(1e5, rel=0.1)  # the true slope is 10
        assert np.isfinite(delivered).all()


def test_a_refit_takes_the_steps_that_it_is_given_whatever_the_loss_says(model, tmp_path):
    problem = make_problem(tmp_path, validation__method="split")
    valid = problem.folds[0].valid
    y = problem.y.copy()
    y[valid] = 100 - y[valid]  # every step makes these rows' loss worse
    context = through_pipeline(model, replace(problem, y=y), tmp_path / "m", refit_steps=7)
    (monitor,) = context.monitors
    if find_family(model).stops_early:
        assert monitor.best_step == max(monitor.valid_curve) == 7
    np.testing.assert_allclose(pipeline.load(context.folder)(problem.x[valid]), monitor.predictions, rtol=1e-4)
