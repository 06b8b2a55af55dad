"""Rank a table's columns on one fold's training rows."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trainers import encoding
from trainers.contract import Problem
from trainers.monitor import Array

_MAX_ROWS = 20_000
_MAX_CLASSES = 10


@dataclass(frozen=True)
class Candidates:
    """Columns, each as its features: a date has several."""

    ranked: tuple[tuple[int, ...], ...] = ()
    kept: tuple[int, ...] = ()  # whatever their rank


def _standardised(values: Array) -> Array:
    spread = values.std(0)
    return np.asarray((values - values.mean(0)) / np.where(spread > 1e-12, spread, np.inf))


def _by_correlation(x: Array, targets: Array) -> Array:
    return np.asarray(np.abs(x.T @ targets).max(1) / len(x))


def _by_lasso(x: Array, targets: Array) -> Array:
    """How early an input gets a coefficient as the penalty falls; ties go to the larger one."""
    from sklearn.linear_model import lasso_path

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the order needs no convergence
        paths = np.abs([lasso_path(x, target, eps=1e-3, max_iter=200)[1] for target in targets.T]).max(0)
    used = paths > 0  # (inputs, falling penalties)
    first = used.argmax(1)
    return np.where(used.any(1), used.shape[1] - first + np.tanh(paths[np.arange(len(paths)), first]), 0)


def _by_trees(x: Array, targets: Array) -> Array:
    from sklearn.ensemble import ExtraTreesRegressor

    forest = ExtraTreesRegressor(40, min_samples_leaf=max(2, len(x) // 500), max_features=0.5, random_state=0)
    return np.asarray(forest.fit(x, targets.squeeze()).feature_importances_)


# How to score the inputs, and how to join those of one column.
METHODS: dict[str, tuple[Callable[[Array, Array], Array], Callable[..., float]]] = {
    "correlation": (_by_correlation, np.max),
    "lasso": (_by_lasso, np.max),
    "tree": (_by_trees, np.sum),
}


def choose(problem: Problem, fold: int, candidates: Candidates, method: str, top: int) -> list[int]:
    """The features of the `top` columns and of the kept ones, in table order."""
    ranked = list(candidates.ranked)
    if method != "none" and top < len(ranked):
        scores = problem.remember(f"ranks {method}", candidates, fold, lambda: _score(problem, fold, ranked, method))
        ranked = [ranked[i] for i in np.argsort(-scores, kind="stable")[:top]]
    return sorted({*candidates.kept, *(feature for column in ranked for feature in column)})


def _score(problem: Problem, fold: int, columns: list[tuple[int, ...]], method: str) -> Array:
    state, dense = encoding.fit_plain(problem, fold)
    train = problem.folds[fold].train
    rows = train[:: math.ceil(len(train) / _MAX_ROWS)]
    owners = np.array([owner for owner, _ in encoding.sources(state)])
    competing = np.isin(owners, [feature for column in columns for feature in column])
    targets = problem.targets(fold, rows)[:, None]
    if problem.n_classes:
        commonest = np.argsort(-np.bincount(problem.y[rows]), kind="stable")
        targets = targets == commonest[: 1 if problem.n_classes == 2 else _MAX_CLASSES]
    score, join = METHODS[method]
    each = score(_standardised(dense[rows][:, competing].astype(np.float64)), _standardised(targets * 1.0))
    return np.array([join(each[np.isin(owners[competing], column)], initial=0) for column in columns])
