"""Select a table's columns, by ranking them on one fold's training rows.

A column of the user's table becomes one or more features, and a feature one or more dense inputs. A method scores
the inputs, and their scores are combined into one for each column.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trainers import encoding
from trainers.contract import Problem
from trainers.monitor import Array

_MAX_ROWS = 20_000
_MAX_CLASSES = 10  # with more classes, only the commonest count
_MIN_SPREAD = 1e-12  # an input that varies less counts as constant


@dataclass(frozen=True)
class Candidates:
    """The features that a selection chooses among, and those that it always keeps."""

    ranked: tuple[tuple[int, ...], ...] = ()  # the columns that compete, each as its features: a date has several
    kept: tuple[int, ...] = ()  # features that are kept whatever their rank


def _standardised(values: Array) -> Array:
    """Return each column with mean 0 and standard deviation 1. A constant column becomes zeros."""
    spread = values.std(axis=0)
    divisor = np.where(spread > _MIN_SPREAD, spread, np.inf)
    return np.asarray((values - values.mean(axis=0)) / divisor)


def _by_correlation(x: Array, targets: Array) -> Array:
    """Score each input by its largest absolute correlation with a target."""
    return np.asarray(np.abs(x.T @ targets).max(axis=1) / len(x))


def _by_lasso(x: Array, targets: Array) -> Array:
    """Score each input by how early it gets a coefficient as the penalty falls. Ties go to the larger coefficient."""
    from sklearn.linear_model import lasso_path

    paths = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the order needs no convergence
        for target in targets.T:
            _, coefficients, _ = lasso_path(x, target, eps=1e-3, max_iter=200)
            paths.append(coefficients)
    sizes = np.abs(paths).max(axis=0)  # (inputs, falling penalties)
    n_inputs, n_penalties = sizes.shape
    used = sizes > 0
    first_use = used.argmax(axis=1)
    tie_breaker = np.tanh(sizes[np.arange(n_inputs), first_use])  # below 1, so that it never outweighs a step
    return np.where(used.any(axis=1), n_penalties - first_use + tie_breaker, 0)


def _by_trees(x: Array, targets: Array) -> Array:
    """Score each input by its importance in a small forest of extra trees."""
    from sklearn.ensemble import ExtraTreesRegressor

    forest = ExtraTreesRegressor(
        n_estimators=40,
        min_samples_leaf=max(2, len(x) // 500),
        max_features=0.5,
        random_state=0,
    )
    forest.fit(x, targets.squeeze())
    return np.asarray(forest.feature_importances_)


# For each method: how to score the inputs, and how to combine the scores of one column's inputs.
METHODS: dict[str, tuple[Callable[[Array, Array], Array], Callable[..., float]]] = {
    "correlation": (_by_correlation, np.max),
    "lasso": (_by_lasso, np.max),
    "tree": (_by_trees, np.sum),
}


def choose(problem: Problem, fold: int, candidates: Candidates, method: str, top: int) -> list[int]:
    """Return the features of the `top` best columns together with the kept ones, in table order."""
    columns = list(candidates.ranked)
    if method != "none" and top < len(columns):
        scores = problem.remember(f"ranks {method}", candidates, fold, lambda: _score(problem, fold, columns, method))
        best = np.argsort(-scores, kind="stable")[:top]
        columns = [columns[i] for i in best]
    return sorted({*candidates.kept, *_features_of(columns)})


def _features_of(columns: list[tuple[int, ...]]) -> list[int]:
    return [feature for column in columns for feature in column]


def _score(problem: Problem, fold: int, columns: list[tuple[int, ...]], method: str) -> Array:
    """Return a score for each column. Higher is better."""
    state, dense = encoding.fit_plain(problem, fold)
    train = problem.folds[fold].train
    rows = train[:: math.ceil(len(train) / _MAX_ROWS)]
    owners = np.array([feature for feature, _ in encoding.sources(state)])
    competing = np.isin(owners, _features_of(columns))
    x = _standardised(dense[rows][:, competing].astype(np.float64))

    score_inputs, combine = METHODS[method]
    input_scores = score_inputs(x, _targets(problem, fold, rows))
    column_scores = []
    for column in columns:
        is_own = np.isin(owners[competing], column)
        column_scores.append(combine(input_scores[is_own], initial=0))
    return np.array(column_scores)


def _targets(problem: Problem, fold: int, rows: Array) -> Array:
    """Return standardised (rows, targets): the target itself, or an indicator of each common class."""
    targets = problem.targets(fold, rows)[:, None]
    if problem.n_classes:
        n_indicators = 1 if problem.n_classes == 2 else _MAX_CLASSES
        commonest = np.argsort(-np.bincount(problem.y[rows]), kind="stable")
        targets = targets == commonest[:n_indicators]
    return _standardised(targets * 1.0)  # the product turns indicators into floats
