"""Replace codes with many levels by their target mean and their count, learned on training rows only.

This is cross-fitted target encoding. Checkpoints store it under these keys:

    stats.columns   the features that get statistics
    stats.keys.N    the sorted values of feature N among the training rows
    stats.table.N   (keys, statistics): the log of each value's count, then its mean of each target
"""

import numpy as np

from trainers.contract import Problem
from trainers.monitor import Array

State = dict[str, Array]  # what one fold has learned, as named arrays that a checkpoint can store

_SMOOTHING = 5.0  # the overall mean counts as this many rows of every level
_N_PARTS = 10
_MAX_CLASSES = 4  # with more classes, only the commonest get a column


def fit(problem: Problem, fold: int) -> tuple[State, Array]:
    """Return the fitted statistics, and their columns by row of the table: zeros outside the fold.

    A training row's means come from other parts of the training rows, so it never sees its own target.
    A group lies in one part, and in time only earlier parts count.
    """
    return problem.remember("target_stats", None, fold, lambda: _fit(problem, fold))


def fit_if_wanted(problem: Problem, fold: int, *, wanted: bool) -> tuple[State, Array]:
    """Return what `fit` does, or an empty state and no columns if statistics are not wanted."""
    if wanted:
        return fit(problem, fold)
    return {}, _no_columns(problem.x)


def _fit(problem: Problem, fold: int) -> tuple[State, Array]:
    train = problem.folds[fold].train
    valid = problem.folds[fold].valid
    targets = _targets(problem.targets(fold, train), problem.n_classes)
    part = _parts(problem, train)

    def elsewhere(totals: Array) -> Array:
        """Return, for each cell of the (levels, parts) totals, the total of the other parts that it may use."""
        if problem.time_ordered:
            return np.asarray(totals.cumsum(axis=1) - totals)
        return np.asarray(totals.sum(axis=1, keepdims=True) - totals)

    columns = [i for i, feature in enumerate(problem.features) if feature.many_codes]
    state: State = {"stats.columns": np.array(columns, np.int64)}
    cross_fitted: list[Array] = []  # a (training rows,) array for each statistic
    for column in columns:
        keys, level = np.unique(_keys(problem.x[train, column]), return_inverse=True)
        cell = level * _N_PARTS + part  # each row's flat position in a (levels, parts) table
        n_cells = len(keys) * _N_PARTS
        cell_counts = np.bincount(cell, minlength=n_cells).reshape(-1, _N_PARTS)
        level_counts = cell_counts.sum(axis=1)
        n_usable = elsewhere(cell_counts).take(cell)
        n_others = level_counts[level] - 1 if problem.groups is None else n_usable
        table = [np.log1p(level_counts)]
        cross_fitted.append(np.log1p(n_others).astype(np.float32))
        for target in targets:
            cell_sums = np.bincount(cell, weights=target, minlength=n_cells).reshape(-1, _N_PARTS)
            table.append(cell_sums.sum(axis=1) / (level_counts + _SMOOTHING))
            means = elsewhere(cell_sums).take(cell) / (n_usable + _SMOOTHING)
            cross_fitted.append(means.astype(np.float32))
        state[f"stats.keys.{column}"] = keys
        state[f"stats.table.{column}"] = np.column_stack(table).astype(np.float32)

    values = np.zeros((len(problem.y), len(cross_fitted)), np.float32)
    values[valid] = transform(state, problem.x[valid])
    for i, statistic in enumerate(cross_fitted):
        values[train, i] = statistic
    return state, values


def _parts(problem: Problem, train: Array) -> Array:
    """Return the part, from 0 to _N_PARTS - 1, that each training row lies in."""
    rng = np.random.default_rng(0)
    if problem.groups is None:
        return rng.integers(_N_PARTS, size=len(train))
    groups = problem.groups[train]
    if problem.time_ordered:
        n_earlier_rows = np.searchsorted(np.sort(groups), groups)
        return np.asarray(n_earlier_rows * _N_PARTS // len(train))
    shuffled = rng.permutation(groups.max() + 1)
    return np.asarray(shuffled[groups] % _N_PARTS)


def sources(state: State) -> list[int]:
    """Return the feature behind each column that `transform` gives."""
    features = []
    for column in state.get("stats.columns", ()):
        n_statistics = state[f"stats.table.{column}"].shape[1]
        features += [column] * n_statistics
    return features


def transform(state: State, x: Array) -> Array:
    """Return the (rows, statistics) of new rows. An unseen level gets zeros: no count, and no shift from the mean."""
    blocks = [_no_columns(x)]
    for column in state.get("stats.columns", ()):
        keys = state[f"stats.keys.{column}"]
        wanted = _keys(x[:, column])
        positions = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        seen = keys[positions] == wanted
        blocks.append(state[f"stats.table.{column}"][positions] * seen[:, None])
    return np.hstack(blocks)


def _no_columns(x: Array) -> Array:
    return np.empty((len(x), 0), np.float32)


def _keys(values: Array) -> Array:
    """Return the values with -inf for NaN, so that a missing value can be looked up like any other level."""
    return np.where(np.isnan(values), np.float32(-np.inf), values)


def _targets(y: Array, n_classes: int) -> list[Array]:
    """Return what the means are taken of, standardised: the target itself, or an indicator of each common class."""
    if n_classes:
        n_indicators = min(n_classes - 1, _MAX_CLASSES)
        commonest = np.argsort(-np.bincount(y, minlength=n_classes), kind="stable")
        targets = [(y == label).astype(np.float64) for label in commonest[:n_indicators]]
    else:
        targets = [y]
    return [(target - target.mean()) / (target.std() or 1) for target in targets]
