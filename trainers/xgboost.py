"""XGBoost, under its own parameter names."""

import threading
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainers import boosting
from trainers.contract import Family, FitContext, Predict, Shape
from trainers.monitor import Array
from trainers.space import Param, Params, Range, Space
from trainers.target_stats import State

_OBJECTIVES = {"squared": "reg:squarederror", "absolute": "reg:absoluteerror"}
_TARGET_POWERS = {"gamma": 2, "reg_alpha": 1, "max_delta_step": 1}  # of the target's unit
PARAMS = {
    **boosting.PARAMS,
    "learning_rate": Param(0.1, exclude_low=True, aliases=("eta",)),
    "max_depth": Param(6, 0, 64),
    "max_leaves": Param(0),
    "grow_policy": Param("depthwise", choices=("depthwise", "lossguide")),
    "min_child_weight": Param(1.0),
    "gamma": Param(0.0, aliases=("min_split_loss",)),
    "subsample": Param(1.0, 0, 1, exclude_low=True),
    "colsample_bytree": Param(1.0, 0, 1, exclude_low=True),
    "colsample_bylevel": Param(1.0, 0, 1, exclude_low=True),
    "colsample_bynode": Param(1.0, 0, 1, exclude_low=True),
    "reg_alpha": Param(0.0, aliases=("alpha",)),
    "reg_lambda": Param(1.0, aliases=("lambda",)),
    "max_delta_step": Param(0.0),
    "max_bin": Param(256, 2, 65_535),
    "max_cat_threshold": Param(64, 1),
    "max_cat_to_onehot": Param(4, 1),
    "scale_pos_weight": Param(1.0, exclude_low=True),
}


def _gains_from_gpu(n_rows: int, n_features: int) -> bool:
    """A round takes hundreds of launches whatever the table's size. The limit is reasoned, not measured."""
    return n_rows * n_features >= 3_000_000


def _space(shape: Shape) -> Space:
    return {
        "learning_rate": Range(0.01, 0.3, log=True),
        "max_depth": Range(2, 8 if shape.n_rows < 2000 else 11),
        "min_child_weight": Range(0.01, 20.0, log=True),
        "subsample": Range(0.6, 1.0),
        "colsample_bytree": Range(0.2, 1.0),
        "colsample_bynode": Range(0.4, 1.0),
        "reg_lambda": Range(1e-3, 30.0, log=True),
        "max_cat_to_onehot": (4, 32) if any(f.n_levels > 4 for f in shape.features) else 4,
        "target_stats": (False, True) if shape.has_codes else False,
    }


def _portfolio(shape: Shape) -> list[Params]:
    depth = round(shape.n_rows**0.2) - (shape.n_classes == 2) * 2
    features = min(0.9, boosting.feature_share(shape) * 1.5)
    stats = shape.n_classes > 0 or any(feature.n_levels > boosting.MAX_NATIVE_LEVELS for feature in shape.features)
    names = ("learning_rate", "max_depth", "min_child_weight", "subsample", "colsample_bytree",
             "colsample_bynode", "reg_lambda", "max_cat_to_onehot", "target_stats")  # fmt: skip
    rows = [
        (0.07, depth - 1, 0.5, 0.85, features, 0.7, 1.0, 32, stats),
        (0.03, depth - 2, 0.1, 0.8, features, 0.8, 0.1, 4, False),
        (0.03, depth + 1, 2.0, 0.8, features, 0.5, 3.0, 32, True),
    ]
    return [dict(zip(names, row, strict=True)) for row in rows]


def _cost(params: Params, shape: Shape) -> float:
    n_features, depth = len(shape.features), params["max_depth"] or 12
    scanning = shape.n_rows * (8 + n_features * 0.3) * depth * 0.6e-9
    splitting = 1e-4 + min(1.8**depth, shape.n_rows / 8) * (4 + n_features * params["colsample_bytree"]) * 1.2e-6
    return float(shape.n_folds * shape.n_outputs * boosting.expected_rounds(params, shape) * (scanning + splitting))


class _Booster:
    def __init__(self, model: Any, train: Any, valid: Any, classes: bool, train_positions: Array) -> None:
        self._model, self._train, self._valid = model, train, valid
        self._classes, self._train_positions, self._n_rounds = classes, train_positions, 0

    def grow(self) -> None:
        self._model.update(self._train, self._n_rounds)
        self._n_rounds += 1

    def predict_valid(self) -> Array:
        return boosting.as_predictions(self._model.predict(self._valid, validate_features=False), self._classes)

    def predict_train(self) -> Array:
        output = self._model.predict(self._train, validate_features=False)
        return boosting.as_predictions(output[self._train_positions], self._classes)

    def save(self, stem: Path, n_rounds: int) -> Array:
        best = self._model[:n_rounds]
        best.set_param("device", "cpu")
        best.set_attr(classes=str(self._classes))
        stem.with_suffix(".ubj").write_bytes(best.save_raw("ubj"))
        gains = best.get_score(importance_type="total_gain")
        return np.array([gains.get(f"f{i}", 0.0) for i in range(best.num_features())])


def _start(training: FitContext, fold: int) -> tuple[State, boosting.Booster]:
    import xgboost as xgb

    problem = training.problem
    params = training.params
    if not (xgb.build_info()["USE_CUDA"] and _gains_from_gpu(len(problem.y), len(problem.features))):
        training.device = "cpu"  # a build without CUDA would train there without saying so

    def build_bins() -> tuple[State, Any, Any]:
        inputs = boosting.fold_inputs(problem, fold, params["target_stats"])
        kinds = ["c" if is_category else "q" for is_category in inputs.categorical]
        common: Params = {"feature_types": kinds, "enable_categorical": True, "nthread": training.n_threads}
        y = problem.targets(fold, problem.folds[fold].train)
        weights = problem.train_weights(fold)
        train = xgb.QuantileDMatrix(inputs.train, y, weight=weights, max_bin=params["max_bin"], **common)
        return inputs.state, train, xgb.DMatrix(inputs.valid, **common)

    # A matrix moves to the card as it is first used, so trials that run at once cannot share one.
    name = f"xgboost {params['target_stats']} {training.device} {threading.get_ident()}"
    state, train, valid = problem.remember(name, params["max_bin"], fold, build_bins)
    if problem.n_classes > 2:
        task = {"objective": "multi:softprob", "num_class": problem.n_classes}
    else:
        task = {"objective": _OBJECTIVES.get(problem.objective, "binary:logistic")}
    fixed = {"seed": training.seed + fold, "nthread": training.n_threads, "verbosity": 0, "tree_method": "hist"}
    fixed["device"] = training.device
    tuned = boosting.library_params(training, fold, _TARGET_POWERS)
    model = xgb.Booster({**tuned, **task, **fixed}, [train, valid])
    return state, _Booster(model, train, valid, problem.n_classes > 0, training.monitors[fold].train_positions)


def _load_fold(stem: Path) -> Predict:
    import xgboost as xgb

    model = xgb.Booster(model_file=bytearray(stem.with_suffix(".ubj").read_bytes()))
    classes = model.attr("classes") == "True"
    return lambda x: boosting.as_predictions(model.inplace_predict(x), classes)


FAMILY = Family(
    PARAMS,
    _space,
    _portfolio,
    _cost,
    cost_parameter=("learning_rate", 1.2),
    fit=partial(boosting.fit, start=_start),
    load=partial(boosting.load, load_fold=_load_fold),
    modules=("xgboost",),
    loads=("xgboost",),
    gains_from_gpu=lambda shape: _gains_from_gpu(shape.n_rows, len(shape.features)),
)
