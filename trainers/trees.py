"""scikit-learn's decision tree, random forest, extra trees and gradient boosting, under its parameter names.

scikit-learn grows the trees, and `tree_arrays` stores them and predicts with them.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trainers import boosting, checkpoint, encoding, tree_arrays
from trainers.contract import ABSENT_CLASS_LOGIT, Family, FitContext, Shape
from trainers.monitor import Array
from trainers.space import Param, Params, Range, Space
from trainers.target_stats import State

SMOOTHING = 1e-3  # probability spread over all classes: one pure leaf that is wrong would swamp the log loss
_GROWING_SHARE = 0.8  # of a forest's time; the rest is to predict and save
_MAX_BATCH_GROWTH = 4  # a batch adds at most this many trees for each one already timed
_MIN_PRIOR = 1e-13  # keeps the logarithm of a class's share finite

_TREE_PARAMS = {
    "max_depth": Param(0),  # 0: no limit, here and for max_leaf_nodes
    "max_leaf_nodes": Param(0),
    "min_samples_leaf": Param(1, low=1),
    "min_samples_split": Param(2, low=2),
    "max_features": Param(1.0, low=0, high=1, exclude_low=True),
    "ccp_alpha": Param(0.0),
    "target_stats": Param(False),
}
_FOREST_PARAMS = {
    **_TREE_PARAMS,
    "kind": Param("random", choices=("random", "extra")),
    "n_estimators": Param(100, low=1),
}
_GBDT_PARAMS = {
    **_TREE_PARAMS,
    **boosting.PARAMS,
    "max_depth": Param(3),
    "learning_rate": Param(0.1, exclude_low=True),
    "subsample": Param(1.0, low=0, high=1, exclude_low=True),
}

Grown = tuple[State, list[Any]]  # one fold's model as `tree_arrays`, and scikit-learn's trees in it
Grow = Callable[[FitContext, int, Array], Grown]  # takes the context, the fold and the table's dense encoding


def _tree_options(context: FitContext, fold: int, *, fits_signs: bool = False) -> Params:
    """Return scikit-learn's arguments. `ccp_alpha` is a squared error, unless the trees fit only the errors' signs."""
    options = {name: context.params[name] for name in _TREE_PARAMS if name != "target_stats"}
    if not fits_signs:
        options = context.problem.target_scale(fold).convert(options, powers={"ccp_alpha": 2})
    return {
        **options,
        "max_depth": options["max_depth"] or None,
        "max_leaf_nodes": options["max_leaf_nodes"] or None,
        "random_state": context.seed + fold,
    }


def _training_data(context: FitContext, fold: int, dense: Array) -> tuple[Array, Array, Array | None]:
    """Return the inputs, targets and weights of the fold's training rows, as scikit-learn's `fit` takes them."""
    problem = context.problem
    rows = problem.folds[fold].train
    return dense[rows], problem.targets(fold, rows), problem.train_weights(fold)


def _average_and_score(context: FitContext, fold: int, dense: Array, model: Any, trees: list[Any]) -> Grown:
    """Return the mean of a fitted model's trees, after reporting its predictions to the fold's monitor."""
    n_classes = context.problem.n_classes
    if n_classes:
        columns = model.classes_
        scale = (1 - SMOOTHING) / len(trees)
        bias = np.full(n_classes, SMOOTHING / n_classes)
    else:
        columns = [0]
        scale = 1 / len(trees)
        bias = np.zeros(1)
    state = tree_arrays.flatten(trees, [columns] * len(trees), scale, bias)

    monitor = context.monitors[fold]
    predictions = tree_arrays.predict(state, dense[context.problem.folds[fold].valid])
    monitor.update(len(trees), predictions, lambda: tree_arrays.predict(state, dense[monitor.train_rows]))
    return state, trees


def _grow_tree(context: FitContext, fold: int, dense: Array) -> Grown:
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    model_class = DecisionTreeClassifier if context.problem.n_classes else DecisionTreeRegressor
    model = model_class(**_tree_options(context, fold))
    model.fit(*_training_data(context, fold, dense))
    return _average_and_score(context, fold, dense, model, [model.tree_])


def _forest_class(context: FitContext) -> Any:
    from sklearn import ensemble

    is_classifier = context.problem.n_classes > 0
    if context.params["kind"] == "random":
        return ensemble.RandomForestClassifier if is_classifier else ensemble.RandomForestRegressor
    return ensemble.ExtraTreesClassifier if is_classifier else ensemble.ExtraTreesRegressor


def _grow_forest(context: FitContext, fold: int, dense: Array) -> Grown:
    """Grow a forest in batches of trees, for as long as the pace so far says that the next batch fits in the time."""
    model_class = _forest_class(context)
    model = model_class(warm_start=True, n_jobs=context.n_threads, **_tree_options(context, fold))
    data = _training_data(context, fold, dense)
    n_wanted = context.params["n_estimators"]
    started = time.time()
    allowed_seconds = _GROWING_SHARE * (context.fold_deadline(fold) - started)

    n_trees = 0
    batch_size = context.n_threads
    while batch_size > 0:
        n_trees = min(n_wanted, n_trees + batch_size)
        model.set_params(n_estimators=n_trees)
        model.fit(*data)
        n_affordable = allowed_seconds * n_trees / (time.time() - started)
        batch_size = int(min(n_wanted - n_trees, n_affordable - n_trees, _MAX_BATCH_GROWTH * n_trees))
    if n_trees < n_wanted:
        context.shrunk = True
    trees = [estimator.tree_ for estimator in model.estimators_]
    return _average_and_score(context, fold, dense, model, trees)


class _RunningPredictions:
    """Follows a gradient boosting model's predictions for the rows that the monitor scores, round by round."""

    def __init__(self, model: Any, valid: Array, train: Array, n_classes: int) -> None:
        self._model = model
        self._is_classifier = n_classes > 0
        self._x = np.concatenate([valid, train])
        self._n_valid = len(valid)
        self.bias = np.full(n_classes or 1, ABSENT_CLASS_LOGIT)
        self.columns = [0]  # the output that each tree of a round adds to
        self._sums = np.zeros((len(self._x), len(self.bias)))

    def add_round(self, index: int) -> None:
        """Add the trees of the round that has just been grown."""
        if index == 0:
            self._read_initial_guess()
        for column, tree in zip(self.columns, self._model.estimators_[index], strict=True):
            self._sums[:, column] += self._model.learning_rate * tree.predict(self._x, check_input=False)

    def predict_valid(self) -> Array:
        return tree_arrays.decode(self._sums[: self._n_valid] + self.bias, logits=self._is_classifier)

    def predict_train(self) -> Array:
        return tree_arrays.decode(self._sums[self._n_valid :] + self.bias, logits=self._is_classifier)

    def _read_initial_guess(self) -> None:
        """Take the constant that boosting starts from, which the model has only once its `fit` is under way."""
        model = self._model
        if self._is_classifier:
            self.bias[model.classes_] = np.log(np.maximum(model.init_.class_prior_, _MIN_PRIOR))
            n_trees_per_round = model.estimators_.shape[1]  # two classes share one tree, which is the second's
            self.columns = list(model.classes_[-n_trees_per_round:])
        else:
            self.bias[:] = model.init_.predict(self._x[:1])


def _grow_boosted(context: FitContext, fold: int, dense: Array) -> Grown:
    """Boost until the fold should stop, and keep the trees up to its best round."""
    from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor

    problem = context.problem
    params = context.params
    monitor = context.monitors[fold]
    options = _tree_options(context, fold, fits_signs=problem.objective == "absolute")
    options |= {name: params[name] for name in ("learning_rate", "subsample", "n_estimators")}
    if problem.n_classes:
        model = GradientBoostingClassifier(**options)
    else:
        model = GradientBoostingRegressor(loss=f"{problem.objective}_error", **options)
    should_stop = boosting.Stopper(context, fold, context.fold_deadline(fold))
    running = _RunningPredictions(model, dense[problem.folds[fold].valid], dense[monitor.train_rows], problem.n_classes)

    def after_round(index: int, *_: object) -> bool:
        running.add_round(index)
        return should_stop(index + 1, running.predict_valid, running.predict_train)

    model.fit(*_training_data(context, fold, dense), monitor=after_round)

    n_rounds = monitor.best_step
    trees = [estimator.tree_ for estimator in model.estimators_[:n_rounds].ravel()]
    columns = [[column] for column in running.columns] * n_rounds
    state = tree_arrays.flatten(trees, columns, params["learning_rate"], running.bias, logits=problem.n_classes > 0)
    return state, trees


def _fit(context: FitContext, grow: Grow) -> None:
    problem = context.problem
    context.device = "cpu"
    for fold in range(len(problem.folds)):
        encoding_state, dense = encoding.fit_plain(problem, fold, stats=context.params["target_stats"])
        model_state, trees = grow(context, fold, dense)
        context.end_fold(fold)

        gains = np.sum([tree.compute_feature_importances(normalize=False) for tree in trees], axis=0)
        owners = [feature for feature, _ in encoding.sources(encoding_state)]
        importance = encoding.by_feature(owners, gains, len(problem.features))
        checkpoint.save_fold(context.folder, fold, {**encoding_state, **model_state, checkpoint.IMPORTANCE: importance})


def _shared_space(shape: Shape) -> Space:
    return {
        "min_samples_leaf": Range(1, max(2, min(100, shape.n_rows // 30)), log=True),
        "target_stats": (False, True) if shape.has_codes else False,
    }


def _tree_space(shape: Shape) -> Space:
    return {**_shared_space(shape), "max_depth": Range(2, 24, log=True)}


def _forest_space(shape: Shape) -> Space:
    return {
        **_shared_space(shape),
        "kind": ("random", "extra"),
        "max_features": Range(0.1, 1.0),
        "n_estimators": Range(20, 200, log=True),
    }


def _gbdt_space(shape: Shape) -> Space:
    return {
        **_shared_space(shape),
        "learning_rate": Range(0.01, 0.3, log=True),
        "max_depth": Range(2, 8),
        "subsample": Range(0.5, 1.0),
        "max_features": Range(0.1, 1.0),
    }


def _tree_portfolio(shape: Shape) -> list[Params]:
    return [{"max_depth": 12, "min_samples_leaf": round(shape.n_rows**0.3), "target_stats": True}]


def _forest_portfolio(shape: Shape) -> list[Params]:
    return [
        {"kind": "extra", "max_features": 0.6, "min_samples_leaf": 2, "target_stats": True},
        {"kind": "random", "max_features": 0.33, "min_samples_leaf": 2, "target_stats": True},
    ]


def _gbdt_portfolio(shape: Shape) -> list[Params]:
    return [{"max_depth": 4, "subsample": 0.8, "max_features": boosting.feature_share(shape), "min_samples_leaf": 5}]


def _cost(params: Params, shape: Shape) -> float:
    """Return rough seconds on one core, for any of the three families. Each level of a tree reads the table once."""
    full_depth = max(1, math.log2(shape.n_rows / params["min_samples_leaf"]))
    depth = min(params["max_depth"] or math.inf, full_depth)
    n_cells = shape.n_rows * encoding.count_inputs(shape.features) * params["max_features"] * depth
    seconds_per_cell = 6e-9 if params.get("kind") == "extra" else 2e-8  # extra trees do not sort
    seconds_per_tree = 5e-4 + n_cells * seconds_per_cell

    is_boosted = "learning_rate" in params
    n_trees = boosting.expected_rounds(params, shape) * shape.n_outputs if is_boosted else params.get("n_estimators", 1)
    return float(shape.n_folds * n_trees * seconds_per_tree)


TREE = Family(
    params=_TREE_PARAMS,
    space=_tree_space,
    portfolio=_tree_portfolio,
    cost=_cost,
    cost_parameter=None,
    fit=partial(_fit, grow=_grow_tree),
    load=tree_arrays.load,
    modules=("sklearn.ensemble",),
    stops_early=False,
)
FOREST = replace(
    TREE,
    params=_FOREST_PARAMS,
    space=_forest_space,
    portfolio=_forest_portfolio,
    cost_parameter=("n_estimators", 0.8),
    fit=partial(_fit, grow=_grow_forest),
)
GBDT = replace(
    TREE,
    params=_GBDT_PARAMS,
    space=_gbdt_space,
    portfolio=_gbdt_portfolio,
    cost_parameter=("learning_rate", 1.2),
    fit=partial(_fit, grow=_grow_boosted),
    stops_early=True,
)
