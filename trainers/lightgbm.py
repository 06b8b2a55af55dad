"""LightGBM, under its own parameter names."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainers import boosting
from trainers.contract import SMALL_TABLE, Family, FitContext, Predict, Shape
from trainers.monitor import Array
from trainers.space import Param, Params, Range, Space
from trainers.target_stats import State

_OBJECTIVES = {"squared": "regression", "absolute": "regression_l1"}
_TARGET_POWERS = {"min_gain_to_split": 2, "lambda_l1": 1, "max_delta_step": 1}  # of the target's unit
PARAMS = {
    **boosting.PARAMS,
    "learning_rate": Param(0.1, exclude_low=True, aliases=("eta", "shrinkage_rate")),
    "num_leaves": Param(31, 2, 131_072, aliases=("max_leaves",)),
    "max_depth": Param(-1, -1),
    "min_data_in_leaf": Param(20, aliases=("min_child_samples", "min_samples_leaf", "min_data")),
    "min_sum_hessian_in_leaf": Param(1e-3, aliases=("min_child_weight",)),
    "min_gain_to_split": Param(0.0, aliases=("min_split_gain",)),
    "feature_fraction": Param(1.0, 0, 1, exclude_low=True, aliases=("colsample_bytree", "sub_feature")),
    "feature_fraction_bynode": Param(1.0, 0, 1, exclude_low=True, aliases=("colsample_bynode",)),
    "bagging_fraction": Param(1.0, 0, 1, exclude_low=True, aliases=("subsample", "sub_row")),
    "bagging_freq": Param(1, aliases=("subsample_freq",)),  # LightGBM's own 0 would ignore the fraction
    "lambda_l1": Param(0.0, aliases=("reg_alpha",)),
    "lambda_l2": Param(0.0, aliases=("reg_lambda",)),
    "extra_trees": Param(False),
    "path_smooth": Param(0.0),
    "max_delta_step": Param(0.0),
    "max_bin": Param(255, 2, 65_535),
    "min_data_in_bin": Param(3, 1),
    "cat_smooth": Param(10.0),
    "cat_l2": Param(10.0),
    "max_cat_threshold": Param(32, 1),
    "max_cat_to_onehot": Param(4, 1),
    "min_data_per_group": Param(100, 1),
    "scale_pos_weight": Param(1.0, exclude_low=True),
}


def _space(shape: Shape) -> Space:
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
        "max_cat_to_onehot": (4, 32) if any(f.n_levels > 4 for f in shape.features) else 4,
        "min_data_per_group": max(5, min(100, shape.n_rows // 100)),
        "target_stats": (False, True) if shape.has_codes else False,
    }


def _portfolio(shape: Shape) -> list[Params]:
    leaves = round(shape.n_rows**0.6 / (12 if shape.n_classes else 5))
    features = boosting.feature_share(shape)
    names = ("learning_rate", "num_leaves", "min_data_in_leaf", "feature_fraction", "bagging_fraction",
             "lambda_l2", "extra_trees", "max_bin", "max_cat_to_onehot", "target_stats")  # fmt: skip
    rows = [
        (0.06, leaves, 10, features, 0.9, 1.0, False, 255, 32, True),
        (0.04, leaves * 2, 3, features * 1.5, 1.0, 0.1, True, 255, 4, False),
        (0.03, leaves // 2, 3, features * 0.8, 1.0, 0.1, False, 1023, 32, False),
        (0.02, leaves * 3, 10, features, 0.8, 3.0, False, 1023, 4, True),
    ]
    if shape.n_rows >= SMALL_TABLE:  # extra trees pay less there, and take many more rounds
        rows.append(rows.pop(1))
    return [dict(zip(names, row, strict=True)) for row in rows]


def _cost(params: Params, shape: Shape) -> float:
    n_features, leaves = len(shape.features) * params["feature_fraction"], params["num_leaves"]
    scanning = shape.n_rows * (8 + n_features * 0.25) * math.log2(leaves) * 0.6e-9
    splitting = 1e-4 + leaves * (6 + n_features * (params["max_bin"] / 255) ** 0.5) * 1e-6
    return float(shape.n_folds * shape.n_outputs * boosting.expected_rounds(params, shape) * (scanning + splitting))


class _Booster:
    def __init__(self, model: Any, classes: bool, train_positions: Array) -> None:
        self._model, self._classes, self._train_positions = model, classes, train_positions

    def grow(self) -> None:
        self._model.update()

    def _current(self, evaluate: Any) -> Array:
        """LightGBM hands its running predictions only to a custom metric."""
        seen = []

        def keep(output: Array, _: object) -> tuple[str, float, bool]:
            seen.append(output)
            return "", 0.0, False

        evaluate(keep)
        return seen[0]

    def predict_valid(self) -> Array:
        return boosting.as_predictions(self._current(self._model.eval_valid), self._classes)

    def predict_train(self) -> Array:
        return boosting.as_predictions(self._current(self._model.eval_train)[self._train_positions], self._classes)

    def save(self, stem: Path, n_rounds: int) -> Array:
        # Python writes the file because it reports a full disk, which LightGBM does not.
        stem.with_suffix(".txt").write_text(self._model.model_to_string(num_iteration=n_rounds))
        return np.asarray(self._model.feature_importance("gain", n_rounds))


def _start(training: FitContext, fold: int) -> tuple[State, boosting.Booster]:
    import lightgbm as lgb

    problem = training.problem
    params = training.params
    training.device = "cpu"
    common = {"verbosity": -1, "num_threads": training.n_threads, "feature_pre_filter": False, "data_random_seed": 0}
    common |= {name: params[name] for name in ("max_bin", "min_data_in_bin")}

    def build_bins() -> tuple[State, Any, Any]:
        inputs = boosting.fold_inputs(problem, fold, params["target_stats"])
        rows = problem.folds[fold]
        categorical = [i for i, is_category in enumerate(inputs.categorical) if is_category]
        y = problem.targets(fold, rows.train)
        weights = problem.train_weights(fold)
        train = lgb.Dataset(inputs.train, y, weight=weights, categorical_feature=categorical, params=common)
        valid = train.create_valid(inputs.valid, problem.targets(fold, rows.valid), params=common)
        return inputs.state, train.construct(), valid.construct()

    # The built-in space has four binnings, and each keeps a place of its own.
    name = f"lightgbm {params['target_stats']} {params['max_bin'] > 255}"
    state, train, valid = problem.remember(name, tuple(common.values()), fold, build_bins)
    if problem.n_classes > 2:
        task = {"objective": "multiclass", "num_class": problem.n_classes}
    else:
        task = {"objective": _OBJECTIVES.get(problem.objective, "binary")}
    fixed = {"metric": "None", "seed": training.seed + fold, "deterministic": True, "force_col_wise": True}
    tuned = boosting.library_params(training, fold, _TARGET_POWERS)
    model = lgb.Booster({**tuned, **common, **task, **fixed}, train)
    model.add_valid(valid, "valid")
    return state, _Booster(model, problem.n_classes > 0, training.monitors[fold].train_positions)


def _load_fold(stem: Path) -> Predict:
    import lightgbm as lgb

    text = stem.with_suffix(".txt").read_text()
    model, classes = lgb.Booster(model_str=text), "\nobjective=regression" not in text[:500]
    return lambda x: boosting.as_predictions(model.predict(x), classes)  # type: ignore[arg-type]


FAMILY = Family(
    PARAMS,
    _space,
    _portfolio,
    _cost,
    cost_parameter=("learning_rate", 1.2),
    fit=partial(boosting.fit, start=_start),
    load=partial(boosting.load, load_fold=_load_fold),
    modules=("lightgbm",),
    loads=("lightgbm",),
)
