"""scikit-learn's decision tree, random forest, extra trees and gradient boosting, under its parameter names."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trainers import boosting, checkpoint, encoding, tree_arrays
from trainers.contract import Family, FitContext, Shape
from trainers.monitor import Array
from trainers.space import Param, Params, Range, Space
from trainers.target_stats import State

DOUBT = 1e-3  # probability spread over all classes: one pure leaf that is wrong would swamp the log loss
_TREE = {
    "max_depth": Param(0),  # 0: no limit, here and for max_leaf_nodes
    "max_leaf_nodes": Param(0),
    "min_samples_leaf": Param(1, 1),
    "min_samples_split": Param(2, 2),
    "max_features": Param(1.0, 0, 1, exclude_low=True),
    "ccp_alpha": Param(0.0),
    "target_stats": Param(False),
}
_FOREST = _TREE | {"kind": Param("random", choices=("random", "extra")), "n_estimators": Param(100, 1)}
_GBDT = _TREE | boosting.PARAMS | {"max_depth": Param(3), "learning_rate": Param(0.1, exclude_low=True)}
_GBDT["subsample"] = Param(1.0, 0, 1, exclude_low=True)
# (training, fold, dense rows) -> the model as arrays, and the trees in it
Grow = Callable[[FitContext, int, Array], tuple[State, list[Any]]]


def _options(training: FitContext, fold: int, *, fits_signs: bool = False) -> Params:
    """Return scikit-learn's arguments. `ccp_alpha` is a squared error, unless the trees fit only the errors' signs."""
    options = {name: training.params[name] for name in _TREE if name != "target_stats"}
    if not fits_signs:
        options = training.problem.target_scale(fold).convert(options, {"ccp_alpha": 2})
    limits = {name: options[name] or None for name in ("max_depth", "max_leaf_nodes")}
    return options | limits | {"random_state": training.seed + fold}


def _examples(training: FitContext, fold: int, dense: Array) -> tuple[Array, Array, Array | None]:
    problem = training.problem
    rows = problem.folds[fold].train
    return dense[rows], problem.targets(fold, rows), problem.train_weights(fold)


def _averaged(training: FitContext, fold: int, dense: Array, model: Any, trees: list[Any]) -> tuple[State, list[Any]]:
    n_classes, monitor = training.problem.n_classes, training.monitors[fold]
    columns = [model.classes_ if n_classes else [0]] * len(trees)
    doubt = DOUBT if n_classes else 0.0
    state = tree_arrays.flatten(
        trees, columns, (1 - doubt) / len(trees), np.full(n_classes or 1, doubt / (n_classes or 1))
    )
    predictions = tree_arrays.predict(state, dense[training.problem.folds[fold].valid])
    monitor.update(len(trees), predictions, lambda: tree_arrays.predict(state, dense[monitor.train_rows]))
    return state, trees


def _grow_tree(training: FitContext, fold: int, dense: Array) -> tuple[State, list[Any]]:
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    kind = DecisionTreeClassifier if training.problem.n_classes else DecisionTreeRegressor
    model = kind(**_options(training, fold)).fit(*_examples(training, fold, dense))
    return _averaged(training, fold, dense, model, [model.tree_])


def _grow_forest(training: FitContext, fold: int, dense: Array) -> tuple[State, list[Any]]:
    from sklearn import ensemble

    name = "RandomForest" if training.params["kind"] == "random" else "ExtraTrees"
    kind = getattr(ensemble, name + ("Classifier" if training.problem.n_classes else "Regressor"))
    model = kind(warm_start=True, n_jobs=training.n_threads, **_options(training, fold))
    examples, wanted, n_trees = _examples(training, fold, dense), training.params["n_estimators"], 0
    started, ends, more = time.time(), training.fold_deadline(fold), training.n_threads
    while more > 0:
        n_trees = min(wanted, n_trees + more)
        model.set_params(n_estimators=n_trees).fit(*examples)
        affordable = 0.8 * (ends - started) * n_trees / (time.time() - started)  # the rest is to predict and save
        more = int(min(wanted - n_trees, affordable - n_trees, 4 * n_trees))
    training.shrunk |= n_trees < wanted
    return _averaged(training, fold, dense, model, [each.tree_ for each in model.estimators_])


def _grow_boosted(training: FitContext, fold: int, dense: Array) -> tuple[State, list[Any]]:
    from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor

    problem = training.problem
    params = training.params
    monitor = training.monitors[fold]
    options = _options(training, fold, fits_signs=problem.objective == "absolute")
    options |= {name: params[name] for name in ("learning_rate", "subsample", "n_estimators")}
    if problem.n_classes:
        model = GradientBoostingClassifier(**options)
    else:
        model = GradientBoostingRegressor(loss=f"{problem.objective}_error", **options)
    should_stop = boosting.Stopper(training, fold, training.fold_deadline(fold))
    n_valid = len(problem.folds[fold].valid)
    watched = dense[np.concatenate([problem.folds[fold].valid, monitor.train_rows])]
    bias = np.full(problem.n_classes or 1, -30.0)  # a class may be absent from this fold
    raw = np.zeros((len(watched), len(bias)))
    columns = [0]

    def current(rows: slice) -> Array:
        return tree_arrays.decode(raw[rows] + bias, logits=problem.n_classes > 0)

    def after_round(i: int, *_: object) -> bool:
        if i == 0 and problem.n_classes:
            bias[model.classes_] = np.log(np.maximum(model.init_.class_prior_, 1e-13))
            columns[:] = model.classes_[-model.estimators_.shape[1] :]  # two classes share one tree
        elif i == 0:
            bias[:] = model.init_.predict(watched[:1])
        for column, tree in zip(columns, model.estimators_[i], strict=True):
            raw[:, column] += params["learning_rate"] * tree.predict(watched, check_input=False)
        return should_stop(i + 1, partial(current, slice(n_valid)), partial(current, slice(n_valid, None)))

    model.fit(*_examples(training, fold, dense), monitor=after_round)
    trees = [tree.tree_ for tree in model.estimators_[: monitor.best_step].ravel()]
    outputs = [[column] for column in columns] * monitor.best_step
    return tree_arrays.flatten(trees, outputs, params["learning_rate"], bias, logits=problem.n_classes > 0), trees


def _fit(training: FitContext, grow: Grow) -> None:
    problem, training.device = training.problem, "cpu"
    for fold in range(len(problem.folds)):
        state, dense = encoding.fit_plain(problem, fold, stats=training.params["target_stats"])
        model, trees = grow(training, fold, dense)
        training.on_stage(fold < len(problem.folds) - 1)
        gains = np.sum([tree.compute_feature_importances(normalize=False) for tree in trees], 0)
        importance = encoding.by_feature([owner for owner, _ in encoding.sources(state)], gains, len(problem.features))
        checkpoint.save_fold(training.folder, fold, state | model | {checkpoint.IMPORTANCE: importance})


def _space(shape: Shape, **own: Any) -> Space:
    leaf = Range(1, max(2, min(100, shape.n_rows // 30)), log=True)
    return {"min_samples_leaf": leaf, "target_stats": (False, True) if shape.has_codes else False, **own}


def _cost(params: Params, shape: Shape) -> float:
    depth = min(params["max_depth"] or 99, max(1, math.log2(shape.n_rows / params["min_samples_leaf"])))
    cells = shape.n_rows * encoding.count_inputs(shape.features) * params["max_features"] * depth
    n_trees = params.get("n_estimators", 1)
    if "learning_rate" in params:
        n_trees = boosting.expected_rounds(params, shape) * shape.n_outputs
    return float(shape.n_folds * n_trees * (5e-4 + cells * (6e-9 if params.get("kind") == "extra" else 2e-8)))


TREE = Family(
    _TREE,
    partial(_space, max_depth=Range(2, 24, log=True)),
    lambda shape: [{"max_depth": 12, "min_samples_leaf": round(shape.n_rows**0.3), "target_stats": True}],
    _cost,
    cost_parameter=None,
    fit=partial(_fit, grow=_grow_tree),
    load=tree_arrays.load,
    modules=("sklearn.ensemble",),
    stops_early=False,
)
FOREST = replace(
    TREE,
    params=_FOREST,
    space=partial(
        _space, kind=("random", "extra"), max_features=Range(0.1, 1.0), n_estimators=Range(20, 200, log=True)
    ),
    portfolio=lambda shape: [
        {"kind": "extra", "max_features": 0.6, "min_samples_leaf": 2, "target_stats": True},
        {"kind": "random", "max_features": 0.33, "min_samples_leaf": 2, "target_stats": True},
    ],
    cost_parameter=("n_estimators", 0.8),
    fit=partial(_fit, grow=_grow_forest),
)
GBDT = replace(
    TREE,
    params=_GBDT,
    space=partial(
        _space,
        learning_rate=Range(0.01, 0.3, log=True),
        max_depth=Range(2, 8),
        subsample=Range(0.5, 1.0),
        max_features=Range(0.1, 1.0),
    ),
    portfolio=lambda shape: [
        {"max_depth": 4, "subsample": 0.8, "max_features": boosting.feature_share(shape), "min_samples_leaf": 5}
    ],
    cost_parameter=("learning_rate", 1.2),
    fit=partial(_fit, grow=_grow_boosted),
    stops_early=True,
)
