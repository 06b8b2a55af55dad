"""LightGBM, under its own parameter names."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainers import boosting
from trainers.contract import SMALL_TABLE, Family, FitContext, Predict, Problem, Shape
from trainers.monitor import Array
from trainers.space import Param, Params, Range, Space
from trainers.target_stats import State

_OBJECTIVES = {"squared": "regression", "absolute": "regression_l1", "classes": "binary"}
# These parameters are measured in the target's unit, raised to this power.
_TARGET_POWERS = {"min_gain_to_split": 2, "lambda_l1": 1, "max_delta_step": 1}
_HEADER_LENGTH = 500  # characters; a model file names its objective within these

PARAMS = {
    **boosting.PARAMS,
    "learning_rate": Param(0.1, exclude_low=True, aliases=("eta", "shrinkage_rate")),
    "num_leaves": Param(31, low=2, high=131_072, aliases=("max_leaves",)),
    "max_depth": Param(-1, low=-1),
    "min_data_in_leaf": Param(20, aliases=("min_child_samples", "min_samples_leaf", "min_data")),
    "min_sum_hessian_in_leaf": Param(1e-3, aliases=("min_child_weight",)),
    "min_gain_to_split": Param(0.0, aliases=("min_split_gain",)),
    "feature_fraction": Param(1.0, low=0, high=1, exclude_low=True, aliases=("colsample_bytree", "sub_feature")),
    "feature_fraction_bynode": Param(1.0, low=0, high=1, exclude_low=True, aliases=("colsample_bynode",)),
    "bagging_fraction": Param(1.0, low=0, high=1, exclude_low=True, aliases=("subsample", "sub_row")),
    "bagging_freq": Param(1, aliases=("subsample_freq",)),  # LightGBM's own 0 would ignore the fraction
    "lambda_l1": Param(0.0, aliases=("reg_alpha",)),
    "lambda_l2": Param(0.0, aliases=("reg_lambda",)),
    "extra_trees": Param(False),
    "path_smooth": Param(0.0),
    "max_delta_step": Param(0.0),
    "max_bin": Param(255, low=2, high=65_535),
    "min_data_in_bin": Param(3, low=1),
    "cat_smooth": Param(10.0),
    "cat_l2": Param(10.0),
    "max_cat_threshold": Param(32, low=1),
    "max_cat_to_onehot": Param(4, low=1),
    "min_data_per_group": Param(100, low=1),
    "scale_pos_weight": Param(1.0, exclude_low=True),
}


def _space(shape: Shape) -> Space:
    has_large_category = any(feature.n_levels > 4 for feature in shape.features)
    return {
        "learning_rate": Range(0.01, 0.3, log=True),
        "num_leaves": Range(4, max(8, min(511, shape.n_rows // 16)), log=True),
        "min_data_in_leaf": Range(1, max(2, min(100, shape.n_rows // 16)), log=True),
        "feature_fraction": Range(0.15, 1.0),
        "bagging_fraction": Range(0.6, 1.0),
        "lambda_l2": Range(1e-3, 30.0, log=True),
        "extra_trees": (False, True),
        "max_delta_step": 2.0 if shape.n_classes > 2 else 0.0,  # unbounded, softmax diverges at high rates
        "max_bin": (255, 1023) if shape.n_rows > 5000 else 255,
        "max_cat_to_onehot": (4, 32) if has_large_category else 4,
        "min_data_per_group": max(5, min(100, shape.n_rows // 100)),
        "target_stats": (False, True) if shape.has_codes else False,
    }


def _portfolio(shape: Shape) -> list[Params]:
    rows_divisor = 12 if shape.n_classes else 5
    n_leaves = round(shape.n_rows**0.6 / rows_divisor)
    feature_share = boosting.feature_share(shape)
    quick: Params = {
        "learning_rate": 0.06,
        "num_leaves": n_leaves,
        "min_data_in_leaf": 10,
        "feature_fraction": feature_share,
        "bagging_fraction": 0.9,
        "lambda_l2": 1.0,
        "extra_trees": False,
        "max_bin": 255,
        "max_cat_to_onehot": 32,
        "target_stats": True,
    }
    extra_trees: Params = {
        "learning_rate": 0.04,
        "num_leaves": n_leaves * 2,
        "min_data_in_leaf": 3,
        "feature_fraction": feature_share * 1.5,
        "bagging_fraction": 1.0,
        "lambda_l2": 0.1,
        "extra_trees": True,
        "max_bin": 255,
        "max_cat_to_onehot": 4,
        "target_stats": False,
    }
    small_trees: Params = {
        "learning_rate": 0.03,
        "num_leaves": n_leaves // 2,
        "min_data_in_leaf": 3,
        "feature_fraction": feature_share * 0.8,
        "bagging_fraction": 1.0,
        "lambda_l2": 0.1,
        "extra_trees": False,
        "max_bin": 1023,
        "max_cat_to_onehot": 32,
        "target_stats": False,
    }
    large_trees: Params = {
        "learning_rate": 0.02,
        "num_leaves": n_leaves * 3,
        "min_data_in_leaf": 10,
        "feature_fraction": feature_share,
        "bagging_fraction": 0.8,
        "lambda_l2": 3.0,
        "extra_trees": False,
        "max_bin": 1023,
        "max_cat_to_onehot": 4,
        "target_stats": True,
    }
    if shape.n_rows < SMALL_TABLE:
        return [quick, extra_trees, small_trees, large_trees]
    return [quick, small_trees, large_trees, extra_trees]  # extra trees pay less here, and take many more rounds


def _cost(params: Params, shape: Shape) -> float:
    """Return rough seconds on one core. Each tree scans the rows into histograms, and searches those for splits."""
    n_features = len(shape.features) * params["feature_fraction"]
    n_leaves = params["num_leaves"]
    bin_factor = (params["max_bin"] / 255) ** 0.5
    scan_seconds = shape.n_rows * (8 + n_features * 0.25) * math.log2(n_leaves) * 0.6e-9
    split_seconds = 1e-4 + n_leaves * (6 + n_features * bin_factor) * 1e-6
    n_trees = shape.n_folds * shape.n_outputs * boosting.expected_rounds(params, shape)
    return float(n_trees * (scan_seconds + split_seconds))


class _Booster:
    """A `lightgbm.Booster` as a `boosting.Booster`."""

    def __init__(self, model: Any, *, is_classifier: bool, train_positions: Array) -> None:
        self._model = model
        self._is_classifier = is_classifier
        self._train_positions = train_positions

    def grow(self) -> None:
        self._model.update()

    def predict_valid(self) -> Array:
        output = _running_output(self._model.eval_valid)
        return boosting.as_predictions(output, self._is_classifier)

    def predict_train(self) -> Array:
        output = _running_output(self._model.eval_train)
        return boosting.as_predictions(output[self._train_positions], self._is_classifier)

    def save(self, stem: Path, n_rounds: int) -> Array:
        # Python writes the file because it reports a full disk, which LightGBM does not.
        stem.with_suffix(".txt").write_text(self._model.model_to_string(num_iteration=n_rounds))
        return np.asarray(self._model.feature_importance("gain", n_rounds))


def _running_output(evaluate: Callable[..., object]) -> Array:
    """Return the predictions that LightGBM keeps up to date as it trains. It hands them only to a custom metric."""
    outputs = []

    def metric(output: Array, _: object) -> tuple[str, float, bool]:
        outputs.append(output)
        return "", 0.0, False  # a name, a value and a direction, which nothing reads

    evaluate(metric)
    return outputs[0]


def _start(context: FitContext, fold: int) -> tuple[State, boosting.Booster]:
    """Return the state of the fold's inputs, and a booster with no trees yet."""
    import lightgbm as lgb

    problem = context.problem
    context.device = "cpu"
    dataset_params = {
        "verbosity": -1,
        "num_threads": context.n_threads,
        "feature_pre_filter": False,  # lets trials with another min_data_in_leaf reuse the bins
        "data_random_seed": 0,  # the bins do not depend on which trial builds them
        "max_bin": context.params["max_bin"],
        "min_data_in_bin": context.params["min_data_in_bin"],
    }
    state, train, valid = _datasets(problem, fold, dataset_params, stats=context.params["target_stats"])
    booster_params = {
        **boosting.library_params(context, fold, _TARGET_POWERS),
        **dataset_params,
        **_objective_params(problem),
        "metric": "None",  # the fold's monitor does the scoring
        "seed": context.seed + fold,
        "deterministic": True,
        "force_col_wise": True,  # or else LightGBM chooses a layout by timing both
    }
    model = lgb.Booster(booster_params, train)
    model.add_valid(valid, "valid")
    train_positions = context.monitors[fold].train_positions
    return state, _Booster(model, is_classifier=problem.n_classes > 0, train_positions=train_positions)


def _datasets(problem: Problem, fold: int, dataset_params: Params, *, stats: bool) -> tuple[State, Any, Any]:
    """Return the state of the fold's inputs, and its binned training and validation sets. All three are cached."""
    import lightgbm as lgb

    def build() -> tuple[State, Any, Any]:
        inputs = boosting.fold_inputs(problem, fold, stats)
        rows = problem.folds[fold]
        train = lgb.Dataset(
            inputs.train,
            label=problem.targets(fold, rows.train),
            weight=problem.train_weights(fold),
            categorical_feature=[i for i, is_category in enumerate(inputs.categorical) if is_category],
            params=dataset_params,
        )
        valid = train.create_valid(inputs.valid, label=problem.targets(fold, rows.valid), params=dataset_params)
        return inputs.state, train.construct(), valid.construct()

    # The built-in space has four binnings, and each gets a cache entry of its own.
    fine_bins = dataset_params["max_bin"] > 255
    return problem.remember(f"lightgbm {stats} {fine_bins}", tuple(dataset_params.values()), fold, build)


def _objective_params(problem: Problem) -> Params:
    if problem.n_classes > 2:
        return {"objective": "multiclass", "num_class": problem.n_classes}
    return {"objective": _OBJECTIVES[problem.objective]}


def _load_fold(stem: Path) -> Predict:
    import lightgbm as lgb

    text = stem.with_suffix(".txt").read_text()
    model: Any = lgb.Booster(model_str=text)
    is_classifier = "\nobjective=regression" not in text[:_HEADER_LENGTH]
    return lambda x: boosting.as_predictions(model.predict(x), is_classifier)


FAMILY = Family(
    params=PARAMS,
    space=_space,
    portfolio=_portfolio,
    cost=_cost,
    cost_parameter=("learning_rate", 1.2),
    fit=partial(boosting.fit, start=_start),
    load=partial(boosting.load, load_fold=_load_fold),
    modules=("lightgbm",),
    loads=("lightgbm",),
)
