"""XGBoost, under its own parameter names."""

import threading
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainers import boosting
from trainers.contract import Family, FitContext, Predict, Problem, Shape
from trainers.monitor import Array
from trainers.space import Param, Params, Range, Space
from trainers.target_stats import State

_OBJECTIVES = {"squared": "reg:squarederror", "absolute": "reg:absoluteerror", "classes": "binary:logistic"}
# These parameters are measured in the target's unit, raised to this power.
_TARGET_POWERS = {"gamma": 2, "reg_alpha": 1, "max_delta_step": 1}
# A round takes hundreds of kernel launches whatever the table's size. This limit is reasoned, not measured.
_MIN_GPU_CELLS = 3_000_000
_UNLIMITED_DEPTH = 12  # what the cost estimate assumes when max_depth is 0

PARAMS = {
    **boosting.PARAMS,
    "learning_rate": Param(0.1, exclude_low=True, aliases=("eta",)),
    "max_depth": Param(6, low=0, high=64),
    "max_leaves": Param(0),
    "grow_policy": Param("depthwise", choices=("depthwise", "lossguide")),
    "min_child_weight": Param(1.0),
    "gamma": Param(0.0, aliases=("min_split_loss",)),
    "subsample": Param(1.0, low=0, high=1, exclude_low=True),
    "colsample_bytree": Param(1.0, low=0, high=1, exclude_low=True),
    "colsample_bylevel": Param(1.0, low=0, high=1, exclude_low=True),
    "colsample_bynode": Param(1.0, low=0, high=1, exclude_low=True),
    "reg_alpha": Param(0.0, aliases=("alpha",)),
    "reg_lambda": Param(1.0, aliases=("lambda",)),
    "max_delta_step": Param(0.0),
    "max_bin": Param(256, low=2, high=65_535),
    "max_cat_threshold": Param(64, low=1),
    "max_cat_to_onehot": Param(4, low=1),
    "scale_pos_weight": Param(1.0, exclude_low=True),
}


def _gains_from_gpu(n_rows: int, n_features: int) -> bool:
    return n_rows * n_features >= _MIN_GPU_CELLS


def _space(shape: Shape) -> Space:
    has_large_category = any(feature.n_levels > 4 for feature in shape.features)
    return {
        "learning_rate": Range(0.01, 0.3, log=True),
        "max_depth": Range(2, 8 if shape.n_rows < 2000 else 11),
        "min_child_weight": Range(0.01, 20.0, log=True),
        "subsample": Range(0.6, 1.0),
        "colsample_bytree": Range(0.2, 1.0),
        "colsample_bynode": Range(0.4, 1.0),
        "reg_lambda": Range(1e-3, 30.0, log=True),
        "max_cat_to_onehot": (4, 32) if has_large_category else 4,
        "target_stats": (False, True) if shape.has_codes else False,
    }


def _portfolio(shape: Shape) -> list[Params]:
    depth = round(shape.n_rows**0.2)
    if shape.n_classes == 2:
        depth -= 2
    feature_share = min(0.9, boosting.feature_share(shape) * 1.5)
    has_many_levels = any(feature.n_levels > boosting.MAX_NATIVE_LEVELS for feature in shape.features)
    quick: Params = {
        "learning_rate": 0.07,
        "max_depth": depth - 1,
        "min_child_weight": 0.5,
        "subsample": 0.85,
        "colsample_bytree": feature_share,
        "colsample_bynode": 0.7,
        "reg_lambda": 1.0,
        "max_cat_to_onehot": 32,
        "target_stats": shape.n_classes > 0 or has_many_levels,
    }
    shallow: Params = {
        "learning_rate": 0.03,
        "max_depth": depth - 2,
        "min_child_weight": 0.1,
        "subsample": 0.8,
        "colsample_bytree": feature_share,
        "colsample_bynode": 0.8,
        "reg_lambda": 0.1,
        "max_cat_to_onehot": 4,
        "target_stats": False,
    }
    deep: Params = {
        "learning_rate": 0.03,
        "max_depth": depth + 1,
        "min_child_weight": 2.0,
        "subsample": 0.8,
        "colsample_bytree": feature_share,
        "colsample_bynode": 0.5,
        "reg_lambda": 3.0,
        "max_cat_to_onehot": 32,
        "target_stats": True,
    }
    return [quick, shallow, deep]


def _cost(params: Params, shape: Shape) -> float:
    """Return rough seconds on one core. Each tree scans the rows into histograms, and searches those for splits."""
    n_features = len(shape.features)
    depth = params["max_depth"] or _UNLIMITED_DEPTH
    n_leaves = min(1.8**depth, shape.n_rows / 8)  # not every branch grows to the full depth
    scan_seconds = shape.n_rows * (8 + n_features * 0.3) * depth * 0.6e-9
    split_seconds = 1e-4 + n_leaves * (4 + n_features * params["colsample_bytree"]) * 1.2e-6
    n_trees = shape.n_folds * shape.n_outputs * boosting.expected_rounds(params, shape)
    return float(n_trees * (scan_seconds + split_seconds))


class _Booster:
    """An `xgboost.Booster` and its two matrices as a `boosting.Booster`."""

    def __init__(self, model: Any, train: Any, valid: Any, *, is_classifier: bool, train_positions: Array) -> None:
        self._model = model
        self._train = train
        self._valid = valid
        self._is_classifier = is_classifier
        self._train_positions = train_positions
        self._n_rounds = 0

    def grow(self) -> None:
        self._model.update(self._train, self._n_rounds)
        self._n_rounds += 1

    def predict_valid(self) -> Array:
        output = self._model.predict(self._valid, validate_features=False)
        return boosting.as_predictions(output, self._is_classifier)

    def predict_train(self) -> Array:
        output = self._model.predict(self._train, validate_features=False)
        return boosting.as_predictions(output[self._train_positions], self._is_classifier)

    def save(self, stem: Path, n_rounds: int) -> Array:
        best = self._model[:n_rounds]
        best.set_param("device", "cpu")
        best.set_attr(classes=str(self._is_classifier))
        stem.with_suffix(".ubj").write_bytes(best.save_raw("ubj"))
        gains = best.get_score(importance_type="total_gain")  # it leaves out the inputs that no tree splits on
        return np.array([gains.get(f"f{i}", 0.0) for i in range(best.num_features())])


def _start(context: FitContext, fold: int) -> tuple[State, boosting.Booster]:
    """Return the state of the fold's inputs, and a booster with no trees yet."""
    import xgboost as xgb

    problem = context.problem
    has_cuda = xgb.build_info()["USE_CUDA"]  # a build without it would train on the CPU without saying so
    if not has_cuda or not _gains_from_gpu(len(problem.y), len(problem.features)):
        context.device = "cpu"

    state, train, valid = _matrices(context, fold)
    booster_params = {
        **boosting.library_params(context, fold, _TARGET_POWERS),
        **_objective_params(problem),
        "seed": context.seed + fold,
        "nthread": context.n_threads,
        "verbosity": 0,
        "tree_method": "hist",
        "device": context.device,
    }
    model = xgb.Booster(booster_params, cache=[train, valid])
    train_positions = context.monitors[fold].train_positions
    return state, _Booster(model, train, valid, is_classifier=problem.n_classes > 0, train_positions=train_positions)


def _matrices(context: FitContext, fold: int) -> tuple[State, Any, Any]:
    """Return the state of the fold's inputs, and its training and validation matrices. All three are cached."""
    import xgboost as xgb

    problem = context.problem
    stats = context.params["target_stats"]
    max_bin = context.params["max_bin"]

    def build() -> tuple[State, Any, Any]:
        inputs = boosting.fold_inputs(problem, fold, stats)
        options: Params = {
            "feature_types": ["c" if is_category else "q" for is_category in inputs.categorical],  # q: quantitative
            "enable_categorical": True,
            "nthread": context.n_threads,
        }
        y = problem.targets(fold, problem.folds[fold].train)
        train = xgb.QuantileDMatrix(inputs.train, y, weight=problem.train_weights(fold), max_bin=max_bin, **options)
        valid = xgb.DMatrix(inputs.valid, **options)
        return inputs.state, train, valid

    # A matrix moves to the GPU as it is first used, so trials that run at once cannot share one.
    name = f"xgboost {stats} {context.device} {threading.get_ident()}"
    return problem.remember(name, max_bin, fold, build)


def _objective_params(problem: Problem) -> Params:
    if problem.n_classes > 2:
        return {"objective": "multi:softprob", "num_class": problem.n_classes}
    return {"objective": _OBJECTIVES[problem.objective]}


def _load_fold(stem: Path) -> Predict:
    import xgboost as xgb

    model = xgb.Booster(model_file=bytearray(stem.with_suffix(".ubj").read_bytes()))
    is_classifier = model.attr("classes") == "True"
    return lambda x: boosting.as_predictions(model.inplace_predict(x), is_classifier)


FAMILY = Family(
    params=PARAMS,
    space=_space,
    portfolio=_portfolio,
    cost=_cost,
    cost_parameter=("learning_rate", 1.2),
    fit=partial(boosting.fit, start=_start),
    load=partial(boosting.load, load_fold=_load_fold),
    modules=("xgboost",),
    loads=("xgboost",),
    gains_from_gpu=lambda shape: _gains_from_gpu(shape.n_rows, len(shape.features)),
)
